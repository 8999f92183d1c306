"""Decides which decodes of a step get a draft, and how long each is. docs/drafts.md has the reasons.

A draft decides only how many tokens a step yields, never which. So nothing here can change an answer.
"""

from array import array
from typing import TypeAlias

from runtime.drafting.draft import NO_DRAFT, Draft
from runtime.drafting.drafter import Drafter
from runtime.scheduling.row_cost import RowCost
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import MAX_SAVES, Limits

Drafts: TypeAlias = dict[RunningRequest, list[int]]

_MOST_DECODES = 64  # a larger batch keeps the device busy by itself, and guessing for all of it would hold up the host
_LEAST_SPEEDUP = 1.02
_LEAST_SPEEDUP_FOR_A_WAIT = 1.1  # where the next step could otherwise be planned while this one runs


class Speculation:
    def __init__(self, max_draft_tokens: int, limits: Limits) -> None:
        self.drafter = Drafter()
        self.row_cost = RowCost()
        self.num_drafts = 0  # these three count what completed steps have checked
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._limits = limits
        self._longest = min(max_draft_tokens, MAX_SAVES) if limits.state_slots else max_draft_tokens
        self._least_speedup = _LEAST_SPEEDUP_FOR_A_WAIT if limits.plans_ahead else _LEAST_SPEEDUP

    def admitted(self, ticket: Ticket) -> None:
        request = ticket.request
        if self._longest:
            ticket.guesser = self.drafter.open(request.tenant, request.namespace, ticket.num_prompt, request.prediction)

    def finished(self, ticket: Ticket, tokens: "array[int]") -> None:
        if ticket.guesser and ticket.stores and len(tokens) > ticket.num_prompt:
            ticket.guesser.remember(tokens)

    def checked(self, num_drafted: int, num_accepted: int) -> None:
        self.num_drafts += 1
        self.drafted_tokens += num_drafted
        self.accepted_tokens += num_accepted

    def most_drafted(self, run: RunningRequest, num_decodes: int) -> int:
        """The longest draft that a run may get now. The step's own token must still fit after it."""
        if not run.ticket.guesser or not self._may_pay(num_decodes):
            return 0
        tokens_left = run.ticket.max_length - len(run.sequence.tokens) - run.num_pending
        return max(min(self._longest, tokens_left - 1), 0)

    def guess(self, run: RunningRequest, num_decodes: int) -> Draft:
        """What may follow the token that a run decodes next, as far as that could pay."""
        most = self.most_drafted(run, num_decodes)
        if not most:
            return NO_DRAFT
        assert run.ticket.guesser
        unknown = run.num_pending  # these are still being sampled, so the guess has to pass over them
        guess = run.ticket.guesser.propose(run.sequence.tokens, unknown + most, self.row_cost.beside(num_decodes))
        return Draft(guess.tokens[unknown:], guess.chances[unknown:]) if unknown else guess

    def choose(self, decodes: list[RunningRequest], room: int) -> Drafts:
        """Take the likeliest of all guessed tokens, at most `room`, while each raises the step's tokens per second."""
        room = min(room, self._limits.max_samples - len(decodes))
        if room <= 0 or not self._may_pay(len(decodes)):
            return {}
        guesses = {run: self._candidate(run, len(decodes)) for run in decodes}
        candidates = [(chance, run) for run, guess in guesses.items() for chance in guess.chances]
        candidates.sort(key=lambda candidate: -candidate[0])  # it is stable, so a guess is taken from its start

        cost = self.row_cost.beside(len(decodes))
        expected_tokens = time = float(len(decodes))
        drafts: Drafts = {}
        for chance, run in candidates[:room]:
            if chance / cost <= expected_tokens / time:
                break
            expected_tokens += chance
            time += cost
            draft = drafts.setdefault(run, [])
            draft.append(guesses[run].tokens[len(draft)])
        return drafts if expected_tokens / time >= self._least_speedup else {}

    def _may_pay(self, num_decodes: int) -> bool:
        if not self._longest or num_decodes > _MOST_DECODES:
            return False
        return self.row_cost.beside(num_decodes) * self._least_speedup < 1

    def _candidate(self, run: RunningRequest, num_decodes: int) -> Draft:
        """With a grammar, the guess was made before, so that its masks could be."""
        if run.params.grammar is None:
            return self.guess(run, num_decodes)
        return run.ticket.masked_draft if run.ticket.guesser else NO_DRAFT


def count_kept(draft: list[int], samples: list[int], stop_token_ids: frozenset[int]) -> int:
    """How many of a step's samples are output. One counts only if all before it were drafted, and none was a stop."""
    for index, drafted in enumerate(draft):
        if samples[index] != drafted or drafted in stop_token_ids:
            return index + 1
    return len(samples)
