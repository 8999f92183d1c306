"""Turns a completed step's samples into each request's output, and takes back what its draft had wrong."""

from collections.abc import Callable, Iterator

from runtime.scheduling.masks import Masks
from runtime.scheduling.request import Event, FinishReason, Sampled
from runtime.scheduling.running import Running
from runtime.scheduling.speculation import Drafts, Speculation, count_kept
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import Limits, Step, StepResult


class Output:
    def __init__(
        self,
        *,
        limits: Limits,
        running: Running,
        masks: Masks,
        speculation: Speculation,
        report: Callable[[Event], None],
    ) -> None:
        self._limits = limits
        self._running = running
        self._masks = masks
        self._speculation = speculation
        self._report = report

    def take(
        self, step: Step, result: StepResult, runs: list[RunningRequest], drafts: Drafts
    ) -> Iterator[tuple[Ticket, FinishReason]]:
        """Report the new tokens, and yield each request that they end.

        `runs` has one for each entry. Those with a draft come last, and have several samples each.
        """
        first = len(step.sampled) - sum(1 + len(draft) for draft in drafts.values())
        for sample, entry in enumerate(step.sampled[:first].tolist()):
            run = runs[entry]
            if not run.live:
                continue
            event = Sampled(run.ticket.request.id, result.tokens[sample], result.logprobs.get(sample))
            if reason := self._append(run, [event]):
                yield run.ticket, reason
        for run, draft in drafts.items():
            if run.live:
                events = self._take_draft(run, draft, result, first)
                if reason := self._append(run, events):
                    yield run.ticket, reason
            first += 1 + len(draft)

    def _take_draft(self, run: RunningRequest, draft: list[int], result: StepResult, first: int) -> list[Sampled]:
        """Roll back what the draft had wrong, and return the samples that are kept."""
        samples = result.tokens[first : first + 1 + len(draft)]
        has_ended = run.stop_token is not None  # in the step before this one
        num_kept = 1 if has_ended else count_kept(draft, samples, run.params.stop_token_ids)
        run.take_draft(num_kept)
        self._running.trail_windows([run])
        self._speculation.checked(len(draft), num_kept - 1)
        id = run.ticket.request.id
        events = [Sampled(id, samples[0], result.logprobs.get(first), num_drafted=len(draft))]
        events += [Sampled(id, samples[i], result.logprobs.get(first + i), is_gained=True) for i in range(1, num_kept)]
        return events

    def _append(self, run: RunningRequest, events: list[Sampled]) -> FinishReason | None:
        """Add one step's tokens. Returns why the request ends, if the last of them ends it."""
        ticket = run.ticket
        tokens = run.sequence.tokens
        run.num_pending -= 1
        if run.stop_token is not None:
            return "stop"
        for event in events:
            tokens.append(event.token)
            self._report(event)
        if tokens[-1] in run.params.stop_token_ids:
            run.stop_token = tokens[-1]
            # The next step is changing its state already. To leave that as a checkpoint, it waits for the step.
            must_wait = run.num_pending and self._limits.state_slots
            return None if must_wait else "stop"
        if len(tokens) == ticket.max_length:
            return "context" if ticket.is_cut_by_context else "length"
        if ticket.masks:
            num_decodes = self._running.batch_size
            guess = self._speculation.guess(run, num_decodes)
            most_drafted = self._speculation.most_drafted(run, num_decodes)
            self._masks.sampled(ticket, tokens[-len(events) :].tolist(), guess, most_drafted)
        return None
