"""The scheduler: a state machine with no clock, no I/O and no tensors.

- There are no phases. A run's computed tokens catch up with its known tokens, within a budget for each step.
- KV is committed only when the step that wrote it has completed. A failed step publishes nothing.
- Memory is never set aside for output. When it runs out, the newest run is retracted, so the oldest always ends.
- Every request gets exactly one `Finished`, and every run leaves through `_end`.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence

from radix.cache import RadixCache
from radix.contract.billing import public_length
from radix.contract.prompt_cache import PromptCache
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import ChunkPart, Load, Order, TierSpec
from radix.tokens import WIDTH, Scope
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.scheduling.batching import StepBuilder, share_budget
from runtime.scheduling.deferral import should_wait
from runtime.scheduling.request import Admitted, Event, Finished, FinishReason, Request, Sampled, Scored
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import Limits, Step, StepResult
from runtime.scheduling.waiting import WaitingQueue

_HEADROOM_TOKENS = 16  # left for each run at an admission, lest the newcomer be retracted at once
_MAX_PASSED_OVER = 256  # bounds the work of one round of admissions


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
        self.contract.budget_tokens = _lease_budget(config, limits, self.tiers.lease_capacity)
        self.computed_tokens = 0
        self.num_retractions = 0
        self._config = config
        self._waiting = WaitingQueue(self.cache, by_prefix=config.schedule_policy == "lpm")
        self._builder = StepBuilder(self.cache)
        self._tickets: dict[int, Ticket] = {}
        self._runs: dict[int, RunningRequest] = {}  # in order of admission
        self._prefilling: dict[RunningRequest, None] = {}  # the runs whose known tokens are not all computed
        self._decoding: dict[RunningRequest, None] = {}  # the runs whose known tokens were all planned
        self._runs_by_tenant: Counter[str] = Counter()
        self._free_rows = list(reversed(range(min(limits.max_rows, limits.step_tokens))))
        self._in_flight: deque[tuple[Step, list[RunningRequest], float]] = deque()
        self._completed_at = -math.inf
        self._loads: dict[Load, Ticket] = {}  # each has a row and memory promised, but its ticket still waits
        self._events: list[Event] = []

    @property
    def num_running(self) -> int:
        return len(self._runs)

    @property
    def num_waiting(self) -> int:
        return len(self._tickets) - len(self._runs)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def submit(self, request: Request, now: float) -> None:
        assert request.id not in self._tickets and 0 < len(request.prompt) // WIDTH < self.limits.context_length
        claim = self.contract.claim(request.prompt, request.breakpoints, request.tenant, request.namespace, now)
        ticket = Ticket(request, claim, now, self.limits.context_length, stores=self._stores(request))
        # A burst that the free rows are about to take is not a queue yet.
        full = self.num_waiting >= self._config.max_queued_requests + len(self._free_rows)
        shed = self._waiting.to_shed(ticket) if full else None
        self._tickets[request.id] = ticket
        self._waiting.add(ticket)
        if shed:
            self._finish(shed, "overloaded", "the queue is full; retry later, or raise --max-queued-requests")

    def abort_all(self) -> None:
        for id in list(self._tickets):
            self.abort(id)

    def probe(self, request: Request, now: float) -> Admitted:
        """The hit and the bill that a request would get now, with no effect."""
        scope = Scope(request.tenant, request.namespace, public_length(request.breakpoints))
        max_hit = len(request.prompt) // WIDTH - 1
        parts = self.tiers.find(request.prompt, scope, max_hit)
        hit = min(parts[-1].end if parts else self.cache.peek(request.prompt, scope).length, max_hit)
        usage = self.contract.probe(
            request.prompt,
            request.breakpoints,
            now=now,
            tenant=request.tenant,
            namespace=request.namespace,
            store=self._stores(request),
        )
        return Admitted(request.id, hit, usage, _by_tier(parts, hit))

    def abort(self, id: int, num_output_tokens: int | None = None) -> None:
        """End a request, if it has not ended. Output beyond `num_output_tokens` is not cached: nobody saw it."""
        if ticket := self._tickets.get(id):
            if num_output_tokens is not None and (run := self._runs.get(id)):
                run.computed = min(run.computed, ticket.num_prompt + max(num_output_tokens - 1, 0))
            self._finish(ticket, "abort")

    def plan(self, now: float) -> Step | None:
        """The next step, or None if nothing can run until a step or a copy completes, or a request arrives."""
        self.contract.expire(now)
        if self._free_rows and self.num_waiting:
            self._admit(now)
        if self.num_waiting:
            self._share(now)
        while True:
            decodes = self._ready_decodes()
            prefills = [run for run in self._prefilling if run not in self._decoding and run.num_unplanned]
            if self.cache.available >= len(decodes) + bool(prefills):
                break
            if len(self._runs) == 1:
                assert self._is_copying(), "the lease budget leaves room for one longest sequence"
                return None
            self._retract(next(reversed(self._runs.values())))
        chunks = share_budget(prefills, min(self.limits.step_tokens, self.cache.available) - len(decodes))
        if not decodes and not chunks:
            return None
        step = self._builder.build(decodes, chunks)
        self._decoding.update((run, None) for run, _ in chunks if run.num_pending)
        self._in_flight.append((step, decodes + [run for run, _ in chunks], now))
        return step

    def complete(self, step: Step, result: StepResult | Exception, now: float) -> None:
        planned, runs, planned_at = self._in_flight.popleft()
        assert planned is step
        seconds, self._completed_at = now - max(planned_at, self._completed_at), now
        if isinstance(result, Exception):
            self._fail(runs, result)
            return
        self.computed_tokens += len(step.tokens)
        if step.num_decodes < len(runs):
            self.tiers.compute_rate.add(len(step.tokens), seconds)
        for scoring, logprobs in zip(step.scorings, result.scores, strict=True):
            if (run := runs[scoring.entry]).live:
                run.ticket.score_from += len(logprobs)
                self._events.append(Scored(run.ticket.request.id, logprobs))
        for run in runs[: step.num_decodes]:
            run.computed += 1
        for run, length in zip(runs[step.num_decodes :], step.lengths[step.num_decodes :].tolist(), strict=True):
            if run.live:
                self._prefilled(run, length, now)
        for entry, token in zip(step.sampled.tolist(), result.tokens, strict=True):
            if (run := runs[entry]).live:
                run.num_pending -= 1
                run.sequence.tokens.append(token)
                self._events.append(Sampled(run.ticket.request.id, token, result.logprobs.get(entry)))
                if token in run.params.stop_token_ids:
                    self._finish(run.ticket, "stop", token=token)
                elif len(run.sequence.tokens) == run.ticket.end:
                    by_request = run.ticket.end == run.ticket.num_prompt + run.params.max_new_tokens
                    self._finish(run.ticket, "length" if by_request else "context")

    def coast(self, most: int, token: int) -> int:
        """For simulators: skip up to `most` decode steps in which nothing would happen. Returns how many.

        Each run gets that many of `token`, and no event.
        """
        runs = self._runs.values()
        if self.num_waiting or self._prefilling or self._in_flight or not runs:
            return 0
        to_first_end = min(run.ticket.end - len(run.sequence.tokens) for run in runs)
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
        if isinstance(order, Load):
            ticket = self._loads.pop(order)
            self._waiting.rerank()
            if self._tickets.get(ticket.request.id) is ticket:
                ticket.loaded += order.parts[:num_done]
                if num_done == len(order.parts) and not self._should_wait(ticket, []):
                    self._start(ticket, [], now)  # at once, before others can evict what was loaded

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        self.contract.check()
        self.tiers.check()
        assert self.num_waiting == len(self._waiting) and self._runs_by_tenant.total() == len(self._runs)
        assert {*self._prefilling, *self._decoding} == set(self._runs.values())
        rows = self._free_rows + [run.row for run in self._runs.values()]
        assert sorted(rows) == list(range(min(self.limits.max_rows, self.limits.step_tokens)))
        assert self._runs or self._is_copying() or not self.cache.stats().in_use, "slots are in use by nothing"

    def _is_copying(self) -> bool:
        return bool(self._loads) or any(tier.pending for tier in self.tiers.stats())

    def _ready_decodes(self) -> list[RunningRequest]:
        if not self.limits.pipelined:
            return [run for run in self._decoding if not run.num_pending or self._can_run_ahead(run)]
        # Even micro-batches keep every stage busy. Steps in flight hold different runs, so each run gets its turn.
        size = -(-len(self._decoding) // self.limits.steps_in_flight)
        return [run for run in self._decoding if not run.num_pending][:size]

    @staticmethod
    def _can_run_ahead(run: RunningRequest) -> bool:
        """May it decode a token that is still being sampled? A grammar needs to see it first."""
        return len(run.sequence.tokens) + run.num_pending < run.ticket.end and run.params.grammar is None

    def _admit(self, now: float) -> None:
        passed_over = 0
        for ticket in self._waiting.candidates(self._runs_by_tenant):
            if len(self._free_rows) <= len(self._loads) or passed_over == _MAX_PASSED_OVER:
                return
            parts = self.tiers.find(ticket.key, ticket.claim.scope, ticket.max_hit)
            if self._should_wait(ticket, parts):
                passed_over += 1
            elif not self._start(ticket, parts, now):
                return  # smaller requests must not take the memory that this one waits for

    def _share(self, now: float) -> None:
        """Long replies would keep their rows and memory for minutes, so the tenant with the most gives one up."""
        ticket = self._waiting.overdue(self._runs_by_tenant, now)
        if ticket and not self._should_wait(ticket, self.tiers.find(ticket.key, ticket.claim.scope, ticket.max_hit)):
            ((tenant, _),) = self._runs_by_tenant.most_common(1)
            self._retract(next(run for run in reversed(self._runs.values()) if run.ticket.request.tenant == tenant))

    def _should_wait(self, ticket: Ticket, parts: list[ChunkPart]) -> bool:
        if ticket in self._loads.values() or (parts and parts[0].chunk.num_readers):
            return True
        if not self._prefilling:
            return False
        hit = parts[-1].end if parts else self.cache.peek(ticket.key, ticket.claim.scope).length
        return should_wait(ticket, min(hit, ticket.max_hit), self._prefilling, self.limits.step_tokens)

    def _start(self, ticket: Ticket, parts: list[ChunkPart], now: float) -> bool:
        """Give a ticket a row, or first load `parts` for it. False if the memory for all its tokens is not there."""
        # Hold the match before counting memory, or the hit itself would be counted as evictable.
        sequence = self.cache.open(ticket.key, ticket.claim.scope, max_hit=ticket.max_hit)
        fits = len(sequence.tokens) - sequence.hit + self._promised() <= self.cache.available
        if fits and parts:
            self._loads[self.tiers.load(ticket.key, ticket.claim.scope, parts)] = ticket
        if parts or not fits:
            sequence.close()
            return fits
        self._waiting.remove(ticket)
        run = self._runs[ticket.request.id] = RunningRequest(ticket, sequence, self._free_rows.pop())
        self._prefilling[run] = None
        self._runs_by_tenant[ticket.request.tenant] += 1
        if not ticket.admitted:
            ticket.admitted = True
            usage = self.contract.admit(ticket.claim, now, store=ticket.stores and ticket.request.billed)
            self._events.append(Admitted(ticket.request.id, sequence.hit, usage, _by_tier(ticket.loaded, sequence.hit)))
        self._publish(run, now)
        return True

    def _promised(self) -> int:
        """The slots that those who were admitted still need for their known tokens, and some to go on with."""
        prefills = sum(max(run.num_unplanned, 0) for run in self._prefilling)
        loads = sum(len(ticket.key) - len(load.key) for load, ticket in self._loads.items()) // WIDTH
        return prefills + loads + _HEADROOM_TOKENS * len(self._runs)

    def _publish(self, run: RunningRequest, now: float) -> None:
        self.contract.publish(run.ticket.claim, run.sequence, now)
        if run.ticket.stores:
            self.tiers.save(run.sequence)

    def _stores(self, request: Request) -> bool:
        return request.store and not self._config.disable_radix_cache

    def _prefilled(self, run: RunningRequest, length: int, now: float) -> None:
        run.computed += length
        if run.ticket.stores:
            before = run.sequence.committed
            if run.sequence.commit(run.computed) and run.stale_from is None:
                run.stale_from = before
            self._publish(run, now)
            self._waiting.rerank()
        if run.computed == len(run.sequence.tokens):
            del self._prefilling[run]
            self._builder.regroup()
            if run.computed == run.ticket.end:
                self._finish(run.ticket, "length")

    def _fail(self, runs: list[RunningRequest], error: Exception) -> None:
        for run in runs:
            if run.live:
                self._finish(run.ticket, "error", f"the forward pass failed: {type(error).__name__}: {error}")
        # Later steps may have leant on this one, if only on its table writes.
        for _, later, _ in self._in_flight:
            for run in later:
                if run.live:
                    self._retract(run)

    def _retract(self, run: RunningRequest) -> None:
        run.ticket.key = run.sequence.tokens.tobytes()
        run.ticket.num_retractions += 1
        self.num_retractions += 1
        self._end(run)
        self._waiting.add(run.ticket)

    def _finish(self, ticket: Ticket, reason: FinishReason, message: str = "", token: int | None = None) -> None:
        id = ticket.request.id
        if run := self._runs.get(id):
            self._end(run)
        else:
            self._waiting.remove(ticket)
        self.contract.close(ticket.claim)
        del self._tickets[id]
        self._events.append(Finished(id, reason, message, ticket.num_retractions, token))

    def _end(self, run: RunningRequest) -> None:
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


def _by_tier(loaded: list[ChunkPart], hit: int) -> dict[str, int]:
    """Which tier each token of a hit came from. A later load covers what an earlier one lost again."""
    counts: Counter[str] = Counter()
    for chunk, start, end in reversed(loaded):
        counts[chunk.tier] += max(min(end, hit) - start, 0)
        hit = min(hit, start)
    return dict(+counts)


def _lease_budget(config: Config, limits: Limits, tier_tokens: int | None) -> int:
    """Leases on the device must leave room for one longest sequence, or they could wedge the server."""
    most = tier_tokens or limits.capacity - limits.context_length
    if config.lease_budget_tokens is None:
        return min((tier_tokens or limits.capacity) // 2, most)
    if config.lease_budget_tokens > most:
        raise ConfigError(
            f"--lease-budget-tokens {config.lease_budget_tokens} exceeds the largest tier; use at most {most}"
            if tier_tokens
            else f"--lease-budget-tokens {config.lease_budget_tokens} leaves no room for a sequence of "
            f"{limits.context_length} tokens in a pool of {limits.capacity}; use at most {most}, "
            "or raise --max-total-tokens, or lower --context-length"
        )
    return config.lease_budget_tokens
