"""The scheduler: a state machine with no clock, no I/O and no tensors.

- There are no phases. A run's computed tokens catch up with its known tokens, within a budget for each step.
- KV is committed only when the step that wrote it has completed. A failed step publishes nothing.
- Memory is never set aside for output. When it runs out, the newest run is retracted, so the oldest always ends.
- Every request gets exactly one `Finished`, and every run leaves through `_end`.
"""

from collections import Counter, deque

from radix.billing import Usage, public_length
from radix.cache import RadixCache
from radix.contract import PromptCache
from radix.tokens import WIDTH, Scope
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.scheduling.batching import StepBuilder, share_budget
from runtime.scheduling.request import Admitted, Event, Finished, FinishReason, Request, Sampled, Scored
from runtime.scheduling.run import Run, Ticket
from runtime.scheduling.step import Limits, Step, StepResult
from runtime.scheduling.waiting import WaitingQueue

_HEADROOM_TOKENS = 16  # left for each run at an admission, lest the newcomer be retracted at once
_WORTH_WAITING_TOKENS = 16  # a request waits for a prefix in flight if that saves it so many tokens
_OVERTAKE_FACTOR = 4  # a prompt need not queue behind one that has this many times its work left
_MAX_PASSED_OVER = 256  # bounds the work of one round of admissions


class Scheduler:
    """Call `plan` for a step, run it, and `complete` steps in the order planned. `take_events` has the outcome."""

    def __init__(self, config: Config, limits: Limits, quotas: dict[str, int] | None = None) -> None:
        self.limits = limits
        self.cache = RadixCache(limits.capacity)
        self.contract = PromptCache(
            self.cache,
            min_cacheable_tokens=config.min_cacheable_tokens,
            budget_tokens=_lease_budget(config, limits),
            quotas=quotas,
            ttl_scale=config.ttl_scale,
        )
        self.computed_tokens = 0
        self.num_retractions = 0
        self._config = config
        self._waiting = WaitingQueue(self.cache, by_prefix=config.schedule_policy == "lpm")
        self._builder = StepBuilder(self.cache)
        self._tickets: dict[int, Ticket] = {}
        self._runs: dict[int, Run] = {}  # in order of admission
        self._prefilling: dict[Run, None] = {}  # the runs whose known tokens are not all computed
        self._decoding: dict[Run, None] = {}  # the runs whose known tokens were all planned
        self._runs_by_tenant: Counter[str] = Counter()
        self._free_rows = list(reversed(range(min(limits.max_rows, limits.step_tokens))))
        self._in_flight: deque[tuple[Step, list[Run]]] = deque()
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
        ticket = Ticket(request, claim, now, self.limits.context_length)
        # A burst that the free rows are about to take is not a queue yet.
        full = self.num_waiting >= self._config.max_queued_requests + len(self._free_rows)
        shed = self._waiting.to_shed(ticket) if full else None
        self._tickets[request.id] = ticket
        self._waiting.add(ticket)
        if shed:
            self._finish(shed, "overloaded", "the queue is full; retry later, or raise --max-queued-requests")

    def probe(self, request: Request, now: float) -> tuple[int, Usage]:
        """The hit and the bill that a request would get now, with no effect."""
        scope = Scope(request.tenant, request.namespace, public_length(request.breakpoints))
        hit = min(self.cache.peek(request.prompt, scope).length, len(request.prompt) // WIDTH - 1)
        return hit, self.contract.probe(
            request.prompt,
            request.breakpoints,
            now=now,
            tenant=request.tenant,
            namespace=request.namespace,
            store=self._stores(request),
        )

    def abort(self, id: int, num_output_tokens: int | None = None) -> None:
        """End a request, if it has not ended. Output beyond `num_output_tokens` is not cached: nobody saw it."""
        if ticket := self._tickets.get(id):
            if num_output_tokens is not None and (run := self._runs.get(id)):
                run.computed = min(run.computed, ticket.num_prompt + max(num_output_tokens - 1, 0))
            self._finish(ticket, "abort")

    def plan(self, now: float) -> Step | None:
        """The next step, or None if nothing can run until a step completes or a request arrives."""
        self.contract.expire(now)
        if self._free_rows and self.num_waiting:
            self._admit(now)
        while True:
            decodes = [run for run in self._decoding if not run.num_pending or self._can_run_ahead(run)]
            prefills = [run for run in self._prefilling if run not in self._decoding and run.num_unplanned]
            if self.cache.available >= len(decodes) + bool(prefills):
                break
            assert len(self._runs) > 1, "the lease budget leaves room for one longest sequence"
            self._retract(next(reversed(self._runs.values())))
        chunks = share_budget(prefills, min(self.limits.step_tokens, self.cache.available) - len(decodes))
        if not decodes and not chunks:
            return None
        step = self._builder.build(decodes, chunks)
        self._decoding.update((run, None) for run, _ in chunks if run.num_pending)
        self._in_flight.append((step, decodes + [run for run, _ in chunks]))
        return step

    def complete(self, step: Step, result: StepResult | Exception, now: float) -> None:
        planned, runs = self._in_flight.popleft()
        assert planned is step
        if isinstance(result, Exception):
            self._fail(runs, result)
            return
        self.computed_tokens += len(step.tokens)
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

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        self.contract.check()
        assert self.num_waiting == len(self._waiting) and self._runs_by_tenant.total() == len(self._runs)
        assert {*self._prefilling, *self._decoding} == set(self._runs.values())
        rows = self._free_rows + [run.row for run in self._runs.values()]
        assert sorted(rows) == list(range(min(self.limits.max_rows, self.limits.step_tokens)))
        assert self._runs or not self.cache.stats().in_use, "slots are in use while nothing runs"

    @staticmethod
    def _can_run_ahead(run: Run) -> bool:
        """May it decode a token that is still being sampled? A grammar needs to see it first."""
        return len(run.sequence.tokens) + run.num_pending < run.ticket.end and run.params.grammar is None

    def _admit(self, now: float) -> None:
        passed_over = 0
        for ticket in self._waiting.candidates(self._runs_by_tenant):
            if not self._free_rows or passed_over == _MAX_PASSED_OVER:
                return
            if self._prefilling and self._should_wait(ticket):
                passed_over += 1
            elif not self._start(ticket, now):
                return  # smaller requests must not take the memory that this one waits for

    def _should_wait(self, ticket: Ticket) -> bool:
        """Is the next step full without it, or is some run about to publish what it would compute?"""
        hit = min(self.cache.peek(ticket.key, ticket.claim.scope).length, ticket.max_hit)
        rivals = _OVERTAKE_FACTOR * (len(ticket.key) // WIDTH - hit)
        backlog = sum(work for run in self._prefilling if 0 < (work := run.num_unplanned) <= rivals)
        return backlog >= self.limits.step_tokens or any(self._leads(run, ticket, hit) for run in self._prefilling)

    def _leads(self, run: Run, ticket: Ticket, hit: int) -> bool:
        theirs, ours = run.ticket.claim, ticket.claim
        if not self._stores(run.ticket.request) or run.sequence.flushed or theirs.scope[1:] != ours.scope[1:]:
            return False
        # The lengths that a wait would bring within reach: a longer hit, or an entry that is still to be leased.
        goals = [max(min(hit + _WORTH_WAITING_TOKENS, ticket.max_hit), min(ours.scope.public_length, ticket.max_hit))]
        if goals[0] <= hit:
            goals = []
        if ours.breakpoints and not ticket.admitted:
            goals += [point.position for point in theirs.writes if point.position <= ours.breakpoints[-1].position]
        if theirs.scope.tenant != ours.scope.tenant:
            goals = [goal for goal in goals if goal <= ours.scope.public_length]
        return any(
            goal > run.sequence.committed
            and run.ticket.key.startswith(ticket.key[: max(goal, ours.scope.public_length) * WIDTH])
            for goal in goals
        )

    def _start(self, ticket: Ticket, now: float) -> bool:
        # Hold the match before counting memory, or the hit itself would be counted as evictable.
        sequence = self.cache.open(ticket.key, ticket.claim.scope, max_hit=ticket.max_hit)
        promised = sum(max(run.num_unplanned, 0) for run in self._prefilling) + _HEADROOM_TOKENS * len(self._runs)
        if len(sequence.tokens) - sequence.hit + promised > self.cache.available:
            sequence.close()
            return False
        self._waiting.remove(ticket)
        run = self._runs[ticket.request.id] = Run(ticket, sequence, self._free_rows.pop())
        self._prefilling[run] = None
        self._runs_by_tenant[ticket.request.tenant] += 1
        if not ticket.admitted:
            ticket.admitted = True
            usage = self.contract.admit(ticket.claim, now, store=self._stores(ticket.request))
            self._events.append(Admitted(ticket.request.id, sequence.hit, usage))
        self.contract.publish(ticket.claim, sequence, now)
        return True

    def _stores(self, request: Request) -> bool:
        return request.store and not self._config.disable_radix_cache

    def _prefilled(self, run: Run, length: int, now: float) -> None:
        run.computed += length
        if self._stores(run.ticket.request):
            before = run.sequence.committed
            if run.sequence.commit(run.computed) and run.stale_from is None:
                run.stale_from = before
            self.contract.publish(run.ticket.claim, run.sequence, now)
            self._waiting.rerank()
        if run.computed == len(run.sequence.tokens):
            del self._prefilling[run]
            self._builder.regroup()
            if run.computed == run.ticket.end:
                self._finish(run.ticket, "length")

    def _fail(self, runs: list[Run], error: Exception) -> None:
        for run in runs:
            if run.live:
                self._finish(run.ticket, "error", f"the forward pass failed: {type(error).__name__}: {error}")
        # Later steps may have leant on this one, if only on its table writes.
        for _, later in self._in_flight:
            for run in later:
                if run.live:
                    self._retract(run)

    def _retract(self, run: Run) -> None:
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

    def _end(self, run: Run) -> None:
        if self._stores(run.ticket.request):
            run.sequence.commit(run.computed)
            self._waiting.rerank()
        run.sequence.close()
        run.live = False
        del self._runs[run.ticket.request.id]
        self._prefilling.pop(run, None)
        self._decoding.pop(run, None)
        self._runs_by_tenant[run.ticket.request.tenant] -= 1
        self._free_rows.append(run.row)
        self._builder.regroup()


def _lease_budget(config: Config, limits: Limits) -> int:
    """Leases must leave room for one longest sequence, or they could wedge the server."""
    most = limits.capacity - limits.context_length
    if config.lease_budget_tokens is None:
        return min(limits.capacity // 2, most)
    if config.lease_budget_tokens > most:
        raise ConfigError(
            f"--lease-budget-tokens {config.lease_budget_tokens} leaves no room for a sequence of "
            f"{limits.context_length} tokens in a pool of {limits.capacity}; use at most {most}, "
            "or raise --max-total-tokens, or lower --context-length"
        )
    return config.lease_budget_tokens
