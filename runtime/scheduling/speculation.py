"""Decides which decodes of a step get a draft, and how long each is.

A draft decides only how many tokens a step yields, never which. So nothing here can change an answer.
"""

from array import array
from itertools import accumulate
from typing import TypeAlias

from runtime.drafting.draft import NO_DRAFT, Draft
from runtime.drafting.drafter import Drafter
from runtime.drafting.row_cost import RowCost
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import MAX_SAVES, Limits

Drafts: TypeAlias = dict[RunningRequest, list[int]]

_MOST_DECODES = 64  # a larger batch keeps the device busy by itself, and guessing for all of it would hold up the host
_LEAST_SPEEDUP = 1.02

# What the host spends on drafts, roughly. It matters only where steps are short.
_GUESS_S = 20e-6  # for one request
_MASK_S = 150e-6  # for one drafted token under a grammar
_MOST_WASTED_SHARE = 0.02  # of the steps' time, for guesses that lead to no draft
_LONGEST_PAUSE_STEPS = 16


class Speculation:
    def __init__(self, max_draft_tokens: int, limits: Limits) -> None:
        self.drafter = Drafter()
        self.row_cost = RowCost(plans_ahead=limits.plans_ahead)
        self.num_drafts = 0  # these three count what completed steps have checked
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._limits = limits
        self._longest = min(max_draft_tokens, MAX_SAVES) if limits.state_slots else max_draft_tokens
        self._pause_steps = 0  # for so many more, only requests with a grammar get a guess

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
        return max(min(self._longest, tokens_left - 1, self._limits.max_samples - num_decodes), 0)

    def guess(self, run: RunningRequest, num_decodes: int) -> Draft:
        """What may follow the token that a run decodes next, as far as that could pay."""
        most = self.most_drafted(run, num_decodes)
        if not most:
            return NO_DRAFT
        assert run.ticket.guesser
        unknown = run.num_pending  # these are still being sampled, so the guess has to pass over them
        least_chance = self.row_cost.least(num_decodes)
        if run.ticket.masks:
            least_chance += self._share_of_a_step(_MASK_S * num_decodes)
        guess = run.ticket.guesser.propose(run.sequence.tokens, unknown + most, least_chance)
        return Draft(guess.tokens[unknown:], guess.chances[unknown:]) if unknown else guess

    def choose(self, decodes: list[RunningRequest], room: int) -> Drafts:
        """Take the likeliest of all guessed tokens: as many as give the most tokens per second, and at most `room`."""
        room = min(room, self._limits.max_samples - len(decodes))
        if not decodes or room <= 0 or not self._may_pay(len(decodes)):
            return {}
        # With a grammar, the guess was made before, so that its masks could be.
        guesses = {run: run.ticket.masked_draft for run in decodes if run.ticket.masks and run.ticket.guesser}
        if not self._pause_steps:
            guesses |= {run: self.guess(run, len(decodes)) for run in decodes if not run.ticket.masks}
        candidates = [(chance, run) for run, guess in guesses.items() for chance in guess.chances]
        candidates.sort(key=lambda candidate: -candidate[0])  # it is stable, so a guess is taken from its start

        count = self._best_count(len(decodes), [chance for chance, _ in candidates[:room]])
        drafts: Drafts = {}
        for _, run in candidates[:count]:
            draft = drafts.setdefault(run, [])
            draft.append(guesses[run].tokens[len(draft)])
        if self._pause_steps:
            self._pause_steps -= 1
        elif not drafts:
            wasted = self._share_of_a_step(_GUESS_S * len(decodes))
            self._pause_steps = min(int(wasted / _MOST_WASTED_SHARE), _LONGEST_PAUSE_STEPS)
        return drafts

    def _may_pay(self, num_decodes: int) -> bool:
        return self._longest > 0 and num_decodes <= _MOST_DECODES and self.row_cost.least(num_decodes) < 1

    def _best_count(self, num_decodes: int, chances: list[float]) -> int:
        best_count = 0
        best_speedup = _LEAST_SPEEDUP
        for count, expected_gain in enumerate(accumulate(chances), 1):
            speedup = (1 + expected_gain / num_decodes) / self.row_cost.slowdown(num_decodes, count)
            if speedup > best_speedup:
                best_count = count
                best_speedup = speedup
        return best_count

    def _share_of_a_step(self, seconds: float) -> float:
        step_s = self.row_cost.last_step_s
        return seconds / step_s if step_s > 0 else 0.0


def count_kept(draft: list[int], samples: list[int], stop_token_ids: frozenset[int]) -> int:
    """How many of a step's samples are output. One counts only if all before it were drafted, and none was a stop."""
    for index, drafted in enumerate(draft):
        if samples[index] != drafted or drafted in stop_token_ids:
            return index + 1
    return len(samples)
