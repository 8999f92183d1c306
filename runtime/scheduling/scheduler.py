"""The scheduler: a state machine with no clock, no I/O and no tensors.

A request has a `Ticket` from its submission to its end. While it has a row in the batch, it also has a
`RunningRequest`, or *run* for short.

- There are no phases. A run's computed tokens catch up with its known tokens, within a budget for each step.
- KV is committed only when the step that wrote it has completed. A failed step publishes nothing.
- Memory is never set aside for output. When it runs out, the newest run is retracted, so the oldest always ends.
- Every request gets exactly one `Finished`, and every run leaves through `_end_run`.
- A run's state becomes a checkpoint when it leaves, unless a step that has not completed may have changed it.
- A run's window follows its computed tokens, so the steps in flight keep all the window slots that they read.
- A drafted token is never among a sequence's tokens until it was sampled, so no commit can publish a wrong one.
- A prewarm runs only while there is no ticket and no other step, and is paused before anyone is admitted.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from radix.cache import RadixCache
from radix.contract.billing import MAX_BREAKPOINTS
from radix.contract.prompt_cache import PromptCache, add_working_slots
from radix.invariants import require
from radix.sequence import Sequence, pending_checkpoints, states_of, window_of
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import Load, Order, TierSpec
from radix.tokens import WIDTH
from runtime.config import Config
from runtime.errors import InvalidRequestError, RadixserveError
from runtime.scheduling.admission.checkpoints import Placement
from runtime.scheduling.admission.control import Admission
from runtime.scheduling.admission.hits import probe
from runtime.scheduling.admission.waiting import WaitingQueue
from runtime.scheduling.batching import StepBuilder
from runtime.scheduling.chunks import share_budget
from runtime.scheduling.image_encoding import EncoderQueue
from runtime.scheduling.lease_budget import lease_budget
from runtime.scheduling.masks import Masked, Masks
from runtime.scheduling.output import Output
from runtime.scheduling.pacing import MIN_BATCH, Pace
from runtime.scheduling.prewarm import Prewarms
from runtime.scheduling.request import Admitted, Event, Finished, FinishReason, Request
from runtime.scheduling.room import Room
from runtime.scheduling.running import Running
from runtime.scheduling.scores import Scores
from runtime.scheduling.speculation import Drafts, Speculation
from runtime.scheduling.state import RunningRequest, Ticket, tokens_by_tier
from runtime.scheduling.step import Limits, Step, StepResult

_MAX_COUNTED = 1024  # the waiting requests whose hits are looked up for the stats


class _StepInFlight(NamedTuple):
    step: Step
    runs: list[RunningRequest]  # one for each of its entries
    drafts: Drafts
    planned_at: float
    work: float  # as `Pace` counts it, or 0 if its time says little


class Scheduler:
    """Call `plan` for a step, run it, and `complete` steps in the order planned. `take_events` has the outcome."""

    def __init__(
        self, config: Config, limits: Limits, quotas: dict[str, int] | None = None, tiers: Iterable[TierSpec] = ()
    ) -> None:
        self.limits = limits
        self.cache = RadixCache(
            limits.capacity,
            config.radix_eviction_policy,
            checkpoint_slots=limits.checkpoint_slots,
            window=limits.window,
        )
        self.contract = PromptCache(
            self.cache,
            min_cacheable_tokens=config.min_cacheable_tokens,
            quotas=quotas,
            ttl_scale=config.ttl_scale,
        )
        add_working_slots(self.contract, limits.image_slots)
        with_breakpoints = limits.longest_sequence_slots + MAX_BREAKPOINTS * limits.checkpoint_slots
        self.tiers = Tiers(self.contract, list(tiers), with_breakpoints)
        wanted_budget = None if config.disable_radix_cache else config.lease_budget_tokens
        self.contract.budget_tokens = lease_budget(wanted_budget, limits, self.tiers.lease_capacity)
        self.masks = Masks()
        self.images = EncoderQueue(finish=self._finish)
        self.prewarms = Prewarms(self.cache, limits, self.images.store, report=self._report)
        self.speculation = Speculation(config.max_draft_tokens, limits)
        self.num_retractions = 0
        self._undrafted_tokens = 0
        self._config = config
        self._builder = StepBuilder(self.cache)
        self._room = Room(self.cache, limits)
        self._pace = Pace(0 if config.chunked_prefill_size else limits.doubling_position)
        self._events: list[Event] = []
        self._scores = Scores(limits.capacity, report=self._report)

        self._tickets: dict[int, Ticket] = {}  # of all requests, waiting or running
        self._waiting = WaitingQueue(self.cache, by_prefix=config.schedule_policy == "lpm")
        self._running = Running(limits)
        self._admission = Admission(
            cache=self.cache,
            tiers=self.tiers,
            placement=Placement(self.contract, limits) if limits.checkpoint_slots else None,
            masks=self.masks,
            images=self.images,
            waiting=self._waiting,
            running=self._running,
            step_tokens=limits.step_tokens,
            start=self._start,
            retract=self._retract,
            count_scores=self._scores.count_kept,
        )
        self._output = Output(
            limits=limits,
            running=self._running,
            masks=self.masks,
            speculation=self.speculation,
            report=self._report,
        )

        self._in_flight: deque[_StepInFlight] = deque()
        self._last_completed_at = -math.inf

    @property
    def num_running(self) -> int:
        return len(self._running.runs)

    @property
    def num_waiting(self) -> int:
        return len(self._tickets) - self.num_running

    @property
    def computed_tokens(self) -> int:
        """So far, without the drafted ones that were wrong."""
        return self._undrafted_tokens + self.speculation.accepted_tokens

    @property
    def num_scored_tokens(self) -> int:
        return self._scores.num_tokens

    def count_waiting_tokens(self) -> tuple[int, int]:
        """The known tokens of the requests that wait, and the tokens of all prompts that are still to be computed."""
        tickets = [ticket for id, ticket in self._tickets.items() if id not in self._running.runs]
        total = sum(len(ticket.key) for ticket in tickets) // WIDTH
        cached = sum(self._admission.hit(ticket, []) for ticket in tickets[:_MAX_COUNTED])
        return total, total - cached + self._running.num_unplanned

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
        is_full = self.num_waiting - self._running.num_free_rows >= self._config.max_queued_requests
        refused = self._waiting.to_shed(ticket) if is_full else None
        self._tickets[request.id] = ticket
        self._waiting.add(ticket)
        if refused:
            self._finish(refused, "overloaded", "the queue is full; retry later, or raise --max-queued-requests")
        if ticket.stores and refused is not ticket:
            self.prewarms.drop_overtaken(request)

    def probe(self, request: Request, now: float) -> Admitted:
        """The hit and the bill that a request would get now, with no effect."""
        return probe(self.contract, self.tiers, request, now, store=self._stores(request))

    def abort(self, id: int, num_output_tokens: int | None = None) -> None:
        """End a request, if it has not ended. Output beyond `num_output_tokens` is not cached: nobody saw it."""
        ticket = self._tickets.get(id)
        if ticket is None:
            return
        run = self._running.runs.get(id)
        if run and num_output_tokens is not None:
            output_with_kv = max(num_output_tokens - 1, 0)  # as if it had ended there, when the last token has none
            run.computed = min(run.computed, ticket.num_prompt + output_with_kv)
        self._finish(ticket, "abort")

    def abort_all(self) -> None:
        self.prewarms.drop()
        for id in list(self._tickets):
            self.abort(id)

    def flush(self) -> None:
        """Forget all KV, leases, scores, features and earlier output. Running requests go on."""
        self.prewarms.flush()
        self.tiers.flush()
        self.speculation.drafter.flush()
        self._scores.flush()
        self.images.store.flush()

    def plan(self, now: float) -> Step | None:
        """The next step, or None if nothing can run until a request arrives, or a step or an order is done."""
        self.contract.expire(now)
        if self.prewarms.step:
            return None
        if not self._tickets and not self._in_flight:
            return self.prewarms.plan(now, is_copying=self._is_copying()) if self.prewarms else None
        if self._in_flight and self._in_flight[-1].drafts and self.limits.plans_ahead:
            return None  # only that step's result tells where its runs go on
        self.prewarms.pause()
        if self.num_waiting:
            self._admission.admit(now)
        ready = self._make_room(now)
        return self._build_step(*ready, now) if ready else None

    def complete(self, step: Step, result: StepResult | Exception, now: float) -> None:
        """Take in the result of the oldest step in flight. What it has for runs that have ended since is dropped."""
        if step is self.prewarms.step:
            self.prewarms.complete(result, now)
            return
        planned, runs, drafts, planned_at, work = self._in_flight.popleft()
        assert planned is step
        seconds = now - max(planned_at, self._last_completed_at)  # it could not start before the step ahead had ended
        self._last_completed_at = now
        if isinstance(result, Exception):
            self._fail(runs, result)
            return

        self._take_failures(result, runs, drafts)
        if work:
            self._pace.measured(work, seconds)
        if step.scorings:
            self._scores.take(step, result, runs)
        num_decodes = step.num_decodes
        for run in runs[:num_decodes]:
            run.computed += 1
        self._running.trail_windows(runs[:num_decodes])
        if drafts or num_decodes == len(runs):
            self._undrafted_tokens += len(runs)
            self.speculation.row_cost.measured(len(runs), len(step.tokens) - len(runs), seconds)
        else:
            self._undrafted_tokens += len(step.tokens)
            self.tiers.compute_rate.add(len(step.tokens), seconds)
            for run, length in zip(runs[num_decodes:], step.lengths[num_decodes:].tolist(), strict=True):
                if run.live:
                    self._take_prefill(run, length, now)
        for ticket, reason in self._output.take(step, result, runs, drafts):
            self._finish(ticket, reason)

    def coast(self, most: int, output: Callable[[int, int, int], list[int]]) -> int:
        """For simulators: skip up to `most` decode steps in which nothing would happen. Returns how many.

        `output` gives a run's next tokens, from its id, the position of the first, and their number. There is no event.
        """
        runs = self._running.runs.values()
        if self.num_waiting or self._running.prefilling or self._in_flight or not runs:
            return 0
        to_first_end = min(run.ticket.max_length - len(run.sequence.tokens) for run in runs)
        count = min(most, to_first_end - 1, self._room.tokens // len(runs), self.limits.window or most)
        if count <= 0:
            return 0
        self.cache.grow_each([run.sequence for run in runs] * count)
        for run in runs:
            run.sequence.tokens.extend(output(run.ticket.request.id, len(run.sequence.tokens), count))
            run.computed += count
        self._running.trail_windows(runs)
        self._undrafted_tokens += count * len(runs)
        return count

    def copied(self, order: Order, num_done: int, seconds: list[float], now: float, *, is_late: bool = False) -> None:
        """Report an order of `tiers.take_orders` as done; see `Tiers.done`."""
        self.tiers.done(order, num_done, seconds, is_late=is_late)
        if isinstance(order, Load):
            self._admission.loaded(order, num_done, now, is_late=is_late)

    def masked(self, id: int, masked: Masked | RadixserveError) -> None:
        """Report the masks that `masks.take_orders` asked for, or why there are none."""
        ticket = self._tickets.get(id)
        if ticket is None:
            return
        if isinstance(masked, Masked):
            ticket.masks = masked.masks
            ticket.masked_draft = masked.draft
        else:
            self._finish(ticket, "invalid" if isinstance(masked, InvalidRequestError) else "error", str(masked))

    def encoded(self, id: int, outcome: bytes | RadixserveError) -> None:
        """Report the features that an order of `images.take_orders` asked for, or why there are none."""
        self.images.encoded(id, outcome)

    def check(self) -> None:
        """Raise AssertionError if an invariant is broken. This visits every node and slot."""
        self.contract.check()
        self.tiers.check()
        self._running.check()
        self.images.check(set(self._tickets.values()))
        claims = {ticket.claim for ticket in self._tickets.values()}
        is_idle = not self.num_running and not self._is_copying() and not self.prewarms.holds_slots
        require(self.num_waiting == len(self._waiting), "a request either waits or runs")
        require(claims.issuperset(self.contract.open_claims), "a request that has ended holds no entry or budget")
        require(not (is_idle and self.cache.stats().in_use), "only runs and copies have slots in use")
        require(not (self.num_running and self.prewarms.holds_slots), "a prewarm runs alone")

    def _stores(self, request: Request) -> bool:
        return request.store and not self._config.disable_radix_cache

    def _report(self, event: Event) -> None:
        self._events.append(event)

    # Planning

    def _build_step(self, decodes: list[RunningRequest], prefills: list[RunningRequest], now: float) -> Step | None:
        """Choose the decodes, drafts and chunks of a step from the runs that are ready, and note it as in flight."""
        # A large batch is split only for the sake of other tenants. Its own streams would gain nothing.
        may_split = len(decodes) > MIN_BATCH and self._running.has_several_tenants
        if may_split:
            decodes = self._running.take_turns(decodes, self._pace.most_decodes(decodes))
        chunks = share_budget(prefills, self._room.for_prompts(len(decodes)) if prefills else 0)
        if not decodes and not chunks:
            return None
        if chunks and self._running.decoding:
            chunks = self._pace.shorten(decodes, chunks)
        chunks = self._room.fit(chunks, len(decodes))
        work = self._pace.work(decodes, chunks) if chunks or may_split else 0.0
        # Drafts use arithmetic that a step has to spare. One with a prompt in it has none.
        drafts = {} if prefills or may_split else self._choose_drafts(decodes)
        if drafts:
            decodes = [run for run in decodes if run not in drafts]
        step = self._builder.build(decodes, drafts, chunks)
        for run, _ in chunks:
            if run.num_pending:  # this chunk ends its prompt, and samples
                self._running.decoding[run] = None
        runs = [*decodes, *drafts, *(run for run, _ in chunks)]
        self._in_flight.append(_StepInFlight(step, runs, drafts, now, work))
        return step

    def _choose_drafts(self, decodes: list[RunningRequest]) -> Drafts:
        if not self._config.max_draft_tokens:
            return {}
        return self.speculation.choose(decodes, self._room.for_drafts(len(decodes)))

    def _make_room(self, now: float) -> tuple[list[RunningRequest], list[RunningRequest]] | None:
        """Retract runs until a token of each decode fits, and a chunk of a prompt. Returns both, or None to wait."""
        while True:
            decodes = self._running.ready_decodes()
            prefills = self._running.ready_prefills()
            needed = self._room.least_needed(len(decodes), prefills)
            if self.limits.window and self._room.tokens < needed:
                self._running.tighten_windows()
            if self._room.tokens >= needed:
                return decodes, prefills
            if self.limits.window and self._in_flight:  # the windows slide when those steps complete
                return None
            newest = next(reversed(self._running.runs.values()))
            if self.num_running == 1 and self._lone_run_must_wait(newest):
                return None
            self._retract(newest)
            if not self.num_running:
                self._admission.admit(now)

    def _lone_run_must_wait(self, run: RunningRequest) -> bool:
        """Should the only run, which has no room, wait instead of being retracted?

        Leases leave room for one longest sequence, so what is in its way will soon be gone.
        The exception is a run with more checkpoints to take than that room is for. It starts again with fewer.
        """
        if pending_checkpoints(run.sequence):
            return bool(self._in_flight) or self._is_copying()
        require(self._is_copying(), "a lone request always has room")
        return True

    def _is_copying(self) -> bool:
        return self._admission.is_loading or any(tier.pending for tier in self.tiers.stats())

    # Starting

    def _start(self, ticket: Ticket, sequence: Sequence, now: float) -> None:
        request = ticket.request
        self._waiting.remove(ticket)
        self.masks.admitted(ticket)
        self.images.admitted(ticket, sequence.hit)
        run = self._running.add(ticket, sequence)
        ticket.num_loads = 0
        if not ticket.admitted:  # a retracted request has its bill already
            ticket.admitted = True
            self.speculation.admitted(ticket)
            usage = self.contract.admit(ticket.claim, now, store=ticket.may_lease)
            self._report(Admitted(request.id, sequence.hit, usage, tokens_by_tier(ticket.loaded, sequence.hit)))
        self._scores.report_kept(ticket)
        self._publish(run, now)

    # The results of a step

    def _take_failures(self, result: StepResult, runs: list[RunningRequest], drafts: Drafts) -> None:
        """These runs leave before the step's tokens count as computed, so those are not published."""
        for entry, message in result.failures.items():
            run = runs[entry]
            if not run.live:
                continue
            if run in drafts:  # a wrong token may have been what overflowed, so it tries again with no drafts
                run.ticket.guesser = None
                self._retract(run)
            else:
                self._finish(run.ticket, "non_finite", message)

    def _take_prefill(self, run: RunningRequest, length: int, now: float) -> None:
        run.take_prefill(length)
        self.images.computed(run)
        if run.ticket.stores:
            self._publish(run, now)
            self._waiting.rerank()
        elif self.limits.window:
            window_of(run.sequence).slide(run.computed)
        if run.computed == len(run.sequence.tokens):
            del self._running.prefilling[run]
            self._builder.regroup()
            if run.computed == run.ticket.max_length:  # it asked for no output
                self._finish(run.ticket, "length")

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
        if run.stop_token is not None:
            self._finish(run.ticket, "stop")
            return
        run.ticket.key = run.sequence.tokens.tobytes()
        run.ticket.num_retractions += 1
        self.num_retractions += 1
        self._end_run(run)
        self._waiting.add(run.ticket)

    def _finish(self, ticket: Ticket, reason: FinishReason, message: str = "") -> None:
        id = ticket.request.id
        token = None
        if run := self._running.runs.get(id):
            if self.limits.checkpoint_slots and not ticket.request.output_recurs:
                states_of(run.sequence).unlikely.add(run.computed)
            self.speculation.finished(ticket, run.sequence.tokens)
            self._end_run(run)
            token = run.stop_token
            if token is not None:  # its answer is whole, whatever has become of the step after it
                reason, message = "stop", ""
        else:
            self._waiting.remove(ticket)
        self.contract.close(ticket.claim)
        self.masks.finished(ticket)
        self.images.release(ticket)
        del self._tickets[id]
        self._report(Finished(id, reason, message, ticket.num_retractions, token, ticket.num_prefilled))

    def _end_run(self, run: RunningRequest) -> None:
        """Cache what it has computed, and give back its row and its other slots."""
        run.ticket.num_prefilled = max(run.ticket.num_prefilled, min(run.computed, run.ticket.num_prompt))
        if run.ticket.stores:
            run.commit_last()
            self.tiers.save(run.sequence)
            self._waiting.rerank()
        run.sequence.close()
        self._running.remove(run)
        self._builder.regroup()
