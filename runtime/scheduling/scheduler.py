"""The scheduler: a state machine with no clock, no I/O and no tensors.

A request has a `Ticket` from its submission to its end. While it has a row in the batch, it also has a
`RunningRequest`, or *run* for short.

- There are no phases. A run's computed tokens catch up with its known tokens, within a budget for each step.
- KV is committed only when the step that wrote it has completed. A failed step publishes nothing.
- Memory is never set aside for output. When it runs out, the newest run is retracted, so the oldest always ends.
- Every request gets exactly one `Finished`, and every run leaves through `_end_run`.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from radix.cache import RadixCache
from radix.contract.billing import public_length
from radix.contract.prompt_cache import PromptCache
from radix.invariants import require
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import ChunkPart, Load, Order, TierSpec
from radix.tokens import WIDTH, Scope
from runtime.config import Config
from runtime.scheduling.batching import StepBuilder, share_budget
from runtime.scheduling.deferral import should_wait
from runtime.scheduling.lease_budget import lease_budget
from runtime.scheduling.request import Admitted, Event, Finished, FinishReason, Request, Sampled, Scored
from runtime.scheduling.state import RunningRequest, Ticket, tokens_by_tier
from runtime.scheduling.step import Limits, Step, StepResult
from runtime.scheduling.waiting import WaitingQueue

_HEADROOM_TOKENS = 16  # an admission leaves this much for each run, so that the newcomer is not retracted at once
_MAX_PASSED_OVER = 256  # bounds the work of one round of admissions


class _StepInFlight(NamedTuple):
    step: Step
    runs: list[RunningRequest]  # one for each of its entries
    planned_at: float


class Scheduler:
    """Call `plan` for a step, run it, and `complete` steps in the order planned. `take_events` has the outcome."""

    def __init__(
        self, config: Config, limits: Limits, quotas: dict[str, int] | None = None, tiers: Sequence[TierSpec] = ()
    ) -> None:
        self.limits = limits
        self.cache = RadixCache(limits.capacity, config.radix_eviction_policy)
        self.contract = PromptCache(
            self.cache,
            min_cacheable_tokens=config.min_cacheable_tokens,
            quotas=quotas,
            ttl_scale=config.ttl_scale,
        )
        self.tiers = Tiers(self.contract, list(tiers))
        self.contract.budget_tokens = lease_budget(config.lease_budget_tokens, limits, self.tiers.lease_capacity)
        self.computed_tokens = 0
        self.num_retractions = 0
        self._config = config
        self._builder = StepBuilder(self.cache)
        self._events: list[Event] = []

        self._tickets: dict[int, Ticket] = {}  # of all requests, waiting or running
        self._waiting = WaitingQueue(self.cache, by_prefix=config.schedule_policy == "lpm")
        self._loads: dict[Load, Ticket] = {}  # these tickets still wait, but each is promised a row and memory

        self._runs: dict[int, RunningRequest] = {}  # in order of admission
        # A run is in both of these while the step with the last of its prompt is in flight.
        self._prefilling: dict[RunningRequest, None] = {}  # the runs whose known tokens are not all computed
        self._decoding: dict[RunningRequest, None] = {}  # the runs whose known tokens have all been planned
        self._runs_by_tenant: Counter[str] = Counter()
        self._num_rows = min(limits.max_rows, limits.step_tokens)  # a step must have room for every run's decode
        self._free_rows = list(reversed(range(self._num_rows)))

        self._in_flight: deque[_StepInFlight] = deque()
        self._last_completed_at = -math.inf

    @property
    def num_running(self) -> int:
        return len(self._runs)

    @property
    def num_waiting(self) -> int:
        return len(self._tickets) - len(self._runs)

    def count_waiting_tokens(self) -> tuple[int, int]:
        """The known tokens of the requests that wait, and how many of those the pool does not hold."""
        tickets = [ticket for id, ticket in self._tickets.items() if id not in self._runs]
        total = sum(len(ticket.key) for ticket in tickets) // WIDTH
        cached = sum(min(self.cache.peek(ticket.key, ticket.claim.scope).length, ticket.max_hit) for ticket in tickets)
        return total, total - cached

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def submit(self, request: Request, now: float) -> None:
        assert request.id not in self._tickets
        assert 0 < len(request.prompt) // WIDTH < self.limits.context_length
        claim = self.contract.claim(request.prompt, request.breakpoints, request.tenant, request.namespace, now)
        ticket = Ticket(request, claim, now, self.limits.context_length, stores=self._stores(request))
        # Requests that the free rows are about to take do not count as queued.
        is_full = self.num_waiting - len(self._free_rows) >= self._config.max_queued_requests
        refused = self._waiting.to_shed(ticket) if is_full else None
        self._tickets[request.id] = ticket
        self._waiting.add(ticket)
        if refused:
            self._finish(refused, "overloaded", "the queue is full; retry later, or raise --max-queued-requests")

    def probe(self, request: Request, now: float) -> Admitted:
        """The hit and the bill that a request would get now, with no effect."""
        scope = Scope(request.tenant, request.namespace, public_length(request.breakpoints))
        max_hit = len(request.prompt) // WIDTH - 1
        parts = self.tiers.find(request.prompt, scope, max_hit)
        hit = min(self._hit_after_loading(request.prompt, scope, parts), max_hit)
        usage = self.contract.probe(
            request.prompt,
            request.breakpoints,
            now=now,
            tenant=request.tenant,
            namespace=request.namespace,
            store=self._stores(request),
        )
        return Admitted(request.id, hit, usage, tokens_by_tier(parts, hit))

    def abort(self, id: int, num_output_tokens: int | None = None) -> None:
        """End a request, if it has not ended. Output beyond `num_output_tokens` is not cached: nobody saw it."""
        ticket = self._tickets.get(id)
        if ticket is None:
            return
        run = self._runs.get(id)
        if run and num_output_tokens is not None:
            output_with_kv = max(num_output_tokens - 1, 0)  # as if it had ended there, when the last token has none
            run.computed = min(run.computed, ticket.num_prompt + output_with_kv)
        self._finish(ticket, "abort")

    def abort_all(self) -> None:
        for id in list(self._tickets):
            self.abort(id)

    def plan(self, now: float) -> Step | None:
        """The next step, or None if nothing can run until a step or a copy completes, or a request arrives."""
        self.contract.expire(now)
        if self._free_rows and self.num_waiting:
            self._admit(now)
        if self.num_waiting:
            self._retract_for_fairness(now)

        # Retract runs until there is a slot for each decode, and at least one for the prefills.
        while True:
            decodes = self._ready_decodes()
            prefills = [run for run in self._prefilling if run not in self._decoding and run.num_unplanned]
            available = self.cache.available
            if available >= len(decodes) + min(len(prefills), 1):
                break
            if len(self._runs) == 1:
                # Leases leave room for one longest sequence, so only copies can be in its way, and they will end.
                require(self._is_copying(), "a lone request always has room")
                return None
            self._retract(next(reversed(self._runs.values())))

        chunks = share_budget(prefills, min(self.limits.step_tokens, available) - len(decodes))
        if not decodes and not chunks:
            return None
        step = self._builder.build(decodes, chunks)
        for run, _ in chunks:
            if run.num_pending:  # this chunk ends its prompt, and samples
                self._decoding[run] = None
        self._in_flight.append(_StepInFlight(step, decodes + [run for run, _ in chunks], now))
        return step

    def complete(self, step: Step, result: StepResult | Exception, now: float) -> None:
        """Take in the result of the oldest step in flight. What it has for runs that have ended since is dropped."""
        planned, runs, planned_at = self._in_flight.popleft()
        assert planned is step
        started_at = max(planned_at, self._last_completed_at)  # it could not start before the step ahead of it ended
        self._last_completed_at = now
        if isinstance(result, Exception):
            self._fail(runs, result)
            return

        self.computed_tokens += len(step.tokens)
        if step.scorings:
            self._take_scores(step, result, runs)
        num_decodes = step.num_decodes
        for run in runs[:num_decodes]:
            run.computed += 1
        if num_decodes < len(runs):
            self.tiers.compute_rate.add(len(step.tokens), now - started_at)
            for run, length in zip(runs[num_decodes:], step.lengths[num_decodes:].tolist(), strict=True):
                if run.live:
                    self._take_prefill(run, length, now)
        self._take_samples(step, result, runs)

    def coast(self, most: int, token: int) -> int:
        """For simulators: skip up to `most` decode steps in which nothing would happen. Returns how many.

        Each run gets that many of `token`, and no event.
        """
        runs = self._runs.values()
        if self.num_waiting or self._prefilling or self._in_flight or not runs:
            return 0
        to_first_end = min(run.ticket.max_length - len(run.sequence.tokens) for run in runs)
        count = min(most, to_first_end - 1, self.cache.available // len(runs))
        if count <= 0:
            return 0
        self.cache.grow_each([run.sequence for run in runs] * count)
        for run in runs:
            run.sequence.tokens.extend([token] * count)
            run.computed += count
        self.computed_tokens += count * len(runs)
        return count

    def copied(self, order: Order, num_done: int, seconds: list[float], now: float) -> None:
        """Report an order of `tiers.take_orders` as done; see `Tiers.done`."""
        self.tiers.done(order, num_done, seconds)
        if not isinstance(order, Load):
            return
        ticket = self._loads.pop(order)
        self._waiting.rerank()
        if self._tickets.get(ticket.request.id) is not ticket:  # it was aborted meanwhile
            return
        ticket.loaded += order.parts[:num_done]
        if num_done == len(order.parts) and not self._should_wait(ticket, []):
            self._start(ticket, [], now)  # at once, before others can evict what was loaded

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        self.contract.check()
        self.tiers.check()
        runs = self._runs.values()
        rows = self._free_rows + [run.row for run in runs]
        claims = {ticket.claim for ticket in self._tickets.values()}
        require(self.num_waiting == len(self._waiting), "a request either waits or runs")
        require(self._runs_by_tenant.total() == len(runs), "the tenants' counts of runs are right")
        require({*self._prefilling, *self._decoding} == set(runs), "a run is prefilling or decoding")
        require(sorted(rows) == list(range(self._num_rows)), "a row is free, or belongs to one run")
        require(claims.issuperset(self.contract.open_claims), "a request that has ended holds no entry or budget")
        require(runs or self._is_copying() or not self.cache.stats().in_use, "only runs and copies have slots in use")

    def _stores(self, request: Request) -> bool:
        return request.store and not self._config.disable_radix_cache

    def _is_copying(self) -> bool:
        return bool(self._loads) or any(tier.pending for tier in self.tiers.stats())

    def _ready_decodes(self) -> list[RunningRequest]:
        if not self.limits.pipelined:
            return [run for run in self._decoding if not run.num_pending or run.can_run_ahead]
        # Micro-batches of equal size keep every stage busy. A run is in one at a time, so each gets its turn.
        size = math.ceil(len(self._decoding) / self.limits.steps_in_flight)
        return [run for run in self._decoding if not run.num_pending][:size]

    # Admission

    def _admit(self, now: float) -> None:
        passed_over = 0
        for ticket in self._waiting.candidates(self._runs_by_tenant):
            if len(self._free_rows) <= len(self._loads) or passed_over == _MAX_PASSED_OVER:
                return
            parts = self._parts_to_load(ticket)
            if self._should_wait(ticket, parts):
                passed_over += 1
            elif not self._start(ticket, parts, now):
                return  # smaller requests must not take the memory that this one waits for

    def _retract_for_fairness(self, now: float) -> None:
        """Long replies would keep their rows and memory for minutes, so the tenant with the most gives one up."""
        ticket = self._waiting.overdue(self._runs_by_tenant, now)
        if ticket is None or self._should_wait(ticket, self._parts_to_load(ticket)):
            return
        ((busiest, _),) = self._runs_by_tenant.most_common(1)
        newest = next(run for run in reversed(self._runs.values()) if run.ticket.request.tenant == busiest)
        self._retract(newest)

    def _parts_to_load(self, ticket: Ticket) -> list[ChunkPart]:
        return self.tiers.find(ticket.key, ticket.claim.scope, ticket.max_hit)

    def _hit_after_loading(self, key: bytes, scope: Scope, parts: list[ChunkPart]) -> int:
        return parts[-1].end if parts else self.cache.peek(key, scope).length

    def _should_wait(self, ticket: Ticket, parts: list[ChunkPart]) -> bool:
        """Is its prefix being loaded or computed already, or is the next step full without it?"""
        if ticket in self._loads.values():
            return True
        if parts and parts[0].chunk.num_readers:
            return True
        if not self._prefilling:
            return False
        hit = min(self._hit_after_loading(ticket.key, ticket.claim.scope, parts), ticket.max_hit)
        return should_wait(ticket, hit, self._prefilling, self.limits.step_tokens)

    def _start(self, ticket: Ticket, parts: list[ChunkPart], now: float) -> bool:
        """Give a ticket a row, or first load `parts` for it. False if the memory for all its tokens is not there."""
        # Hold the match before counting memory, or the hit itself would be counted as evictable.
        sequence = self.cache.open(ticket.key, ticket.claim.scope, max_hit=ticket.max_hit)
        needed = len(sequence.tokens) - sequence.hit
        if needed + self._promised_slots() > self.cache.available:
            sequence.close()
            return False
        if parts:
            load = self.tiers.load(ticket.key, ticket.claim.scope, parts)
            self._loads[load] = ticket
            sequence.close()
            return True

        request = ticket.request
        run = RunningRequest(ticket, sequence, self._free_rows.pop())
        self._waiting.remove(ticket)
        self._runs[request.id] = run
        self._prefilling[run] = None
        self._runs_by_tenant[request.tenant] += 1
        if not ticket.admitted:  # a retracted request has its bill already
            ticket.admitted = True
            usage = self.contract.admit(ticket.claim, now, store=ticket.stores and request.billed)
            self._events.append(Admitted(request.id, sequence.hit, usage, tokens_by_tier(ticket.loaded, sequence.hit)))
        self._publish(run, now)
        return True

    def _promised_slots(self) -> int:
        """The slots that those who were admitted still need for their known tokens, and some to go on with."""
        for_prefills = sum(max(run.num_unplanned, 0) for run in self._prefilling)
        after_loads = sum(len(ticket.key) - len(load.key) for load, ticket in self._loads.items()) // WIDTH
        return for_prefills + after_loads + _HEADROOM_TOKENS * len(self._runs)

    # The results of a step

    def _take_scores(self, step: Step, result: StepResult, runs: list[RunningRequest]) -> None:
        for scoring, logprobs in zip(step.scorings, result.scores, strict=True):
            run = runs[scoring.entry]
            if run.live:
                run.ticket.score_from += len(logprobs)
                self._events.append(Scored(run.ticket.request.id, logprobs))

    def _take_prefill(self, run: RunningRequest, length: int, now: float) -> None:
        run.computed += length
        if run.ticket.stores:
            committed_before = run.sequence.committed
            slots_changed = run.sequence.commit(run.computed)
            if slots_changed and run.stale_from is None:
                run.stale_from = committed_before
            self._publish(run, now)
            self._waiting.rerank()
        if run.computed == len(run.sequence.tokens):
            del self._prefilling[run]
            self._builder.regroup()
            if run.computed == run.ticket.max_length:  # it asked for no output
                self._finish(run.ticket, "length")

    def _take_samples(self, step: Step, result: StepResult, runs: list[RunningRequest]) -> None:
        for entry, token in zip(step.sampled.tolist(), result.tokens, strict=True):
            run = runs[entry]
            if not run.live:
                continue
            ticket = run.ticket
            tokens = run.sequence.tokens
            run.num_pending -= 1
            tokens.append(token)
            self._events.append(Sampled(ticket.request.id, token, result.logprobs.get(entry)))
            if token in run.params.stop_token_ids:
                self._finish(ticket, "stop", token=token)
            elif len(tokens) == ticket.max_length:
                self._finish(ticket, "context" if ticket.is_cut_by_context else "length")

    def _publish(self, run: RunningRequest, now: float) -> None:
        """Lease the breakpoints that a run has committed, and then write its tokens through to the tiers."""
        self.contract.publish(run.ticket.claim, run.sequence, now)
        if run.ticket.stores:
            self.tiers.save(run.sequence)

    def _fail(self, runs: list[RunningRequest], error: Exception) -> None:
        for run in runs:
            if run.live:
                self._finish(run.ticket, "error", f"the forward pass failed: {type(error).__name__}: {error}")
        # Later steps may depend on the failed one, if only on its table writes. So their work is done again.
        for later in self._in_flight:
            for run in later.runs:
                if run.live:
                    self._retract(run)

    # Leaving

    def _retract(self, run: RunningRequest) -> None:
        """Send a run back to the queue. It keeps its output so far, and resumes from whatever is still cached."""
        run.ticket.key = run.sequence.tokens.tobytes()
        run.ticket.num_retractions += 1
        self.num_retractions += 1
        self._end_run(run)
        self._waiting.add(run.ticket)

    def _finish(self, ticket: Ticket, reason: FinishReason, message: str = "", token: int | None = None) -> None:
        id = ticket.request.id
        if id in self._runs:
            self._end_run(self._runs[id])
        else:
            self._waiting.remove(ticket)
        self.contract.close(ticket.claim)
        del self._tickets[id]
        self._events.append(Finished(id, reason, message, ticket.num_retractions, token))

    def _end_run(self, run: RunningRequest) -> None:
        """Cache what it has computed, and give back its row and its other slots."""
        if run.ticket.stores:
            run.sequence.commit(run.computed)
            self.tiers.save(run.sequence)
            self._waiting.rerank()
        run.sequence.close()
        run.live = False
        del self._runs[run.ticket.request.id]
        self._prefilling.pop(run, None)
        self._decoding.pop(run, None)
        self._runs_by_tenant[run.ticket.request.tenant] -= 1
        self._free_rows.append(run.row)
        self._builder.regroup()
