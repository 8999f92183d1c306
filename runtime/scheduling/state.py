"""The scheduler's state of one request, from its submission to its last event."""

import math
from collections import Counter

from radix.contract.claims import Claim, OwedCheckpoints
from radix.sequence import Sequence, pending_checkpoints, states_of, truncate
from radix.tiers.copies import ChunkPart
from radix.tokens import WIDTH
from runtime.drafting.draft import NO_DRAFT
from runtime.drafting.drafter import Guesser
from runtime.scheduling.image_spans import before_hash
from runtime.scheduling.request import KEPT_TOP_LOGPROBS, Request

HEADROOM_TOKENS = 16  # an admission leaves this much for each run, so that the newcomer is not retracted at once


class Ticket:
    """A request, with all of its state that outlives a retraction."""

    __slots__ = (
        "admitted",
        "arrival",
        "claim",
        "due_since",
        "features",
        "guesser",
        "key",
        "latest_resume",
        "loaded",
        "masked_draft",
        "masks",
        "max_length",
        "num_kept_scores",
        "num_loads",
        "num_prefilled",
        "num_prompt",
        "num_retractions",
        "owed",
        "request",
        "score_from",
        "skips_loads",
        "stores",
        "turn",
        "was_passed",
    )

    def __init__(self, request: Request, claim: Claim, arrival: float, context_length: int, *, stores: bool) -> None:
        params = request.params
        self.request = request
        self.claim = claim
        self.arrival = arrival
        self.stores = stores  # its KV goes into the cache
        self.key = request.prompt  # the tokens that were known when it last entered the queue
        self.num_prompt = len(request.prompt) // WIDTH
        self.max_length = min(self.num_prompt + params.max_new_tokens, context_length)  # with its output
        # The next prompt token whose logprob is wanted, or `num_prompt` if there is none.
        self.score_from = min(params.score_from or self.num_prompt, self.num_prompt)
        self.num_kept_scores = 0  # while it waits: of how many tokens from there on the cache has the logprobs
        self.loaded: list[ChunkPart] = []  # what was loaded from the tiers for it
        self.num_loads = 0  # since it last started, or had to wait for room
        self.skips_loads = False  # a load for it took too long, so it recomputes
        self.admitted = False  # it has had a row before, so its bill is fixed
        self.num_retractions = 0
        self.num_prefilled = 0  # the furthest that any of its ended runs got into its prompt
        self.guesser: Guesser | None = None  # from its admission on, if it may have drafts
        self.masks: list[bytes] = []  # this and the next are as in `Masked`, once its grammar has answered
        self.masked_draft = NO_DRAFT
        self.features: dict[bytes, bytes] = {}  # by digest: of the images that it had left to compute when it started
        self.turn = math.inf  # how many requests had been considered for admission before it first was
        self.was_passed = False  # it did not fit, and a later request of its tenant was let past
        self.due_since: float | None = None  # since when it would start, but for runs that must give way to it
        self.owed = OwedCheckpoints()
        self.latest_resume: int | None = None  # the first of those positions that has no checkpoint yet

    @property
    def may_lease(self) -> bool:
        return self.stores and self.request.billed

    @property
    def likely_forks(self) -> tuple[int, ...]:
        """Where it wants checkpoints. A prompt that scores its first token past a fork resumes one token earlier."""
        forks = self.request.checkpoints or (self.num_prompt - 1,)
        first_scored = self.request.params.score_from or self.num_prompt
        resumes = [fork - 1 if fork >= first_scored else fork for fork in forks]
        return tuple(before_hash(self.request.images, position) for position in resumes)

    @property
    def wants_scores(self) -> bool:
        return self.score_from < self.num_prompt

    @property
    def keeps_scores(self) -> bool:
        return self.stores and self.num_top <= KEPT_TOP_LOGPROBS

    @property
    def num_top(self) -> int:
        return self.request.params.top_logprobs or 0

    @property
    def first_unscored(self) -> int:
        """The first token whose logprob, or the token itself, must still come from the model."""
        position = self.score_from + self.num_kept_scores
        return position if position < self.num_prompt else len(self.key) // WIDTH

    @property
    def lacks_mask(self) -> bool:
        return not self.masks and self.request.params.grammar is not None

    @property
    def max_hit(self) -> int:
        """Cached tokens have no logits, so the token before the first one to score or sample must be computed."""
        return self._resume_before(self.first_unscored)

    def max_hit_after(self, other: "Ticket") -> int:
        """What `max_hit` may become once another request has computed its prompt and left its logprobs.

        For a hit beyond today's `max_hit`, the two prompts must also share the token after the hit.
        """
        is_scored_for_us = (
            other.wants_scores
            and other.keeps_scores
            and other.request.tenant == self.request.tenant
            and other.score_from <= self.first_unscored < self.num_prompt
            and other.num_top >= self.num_top
        )
        return self._resume_before(self.num_prompt - 1) if is_scored_for_us else self.max_hit

    @property
    def is_cut_by_context(self) -> bool:
        """Does the context end before all the output that it asked for?"""
        return self.max_length < self.num_prompt + self.request.params.max_new_tokens

    def _resume_before(self, position: int) -> int:
        return min(position - 1, self.latest_resume or position)


class RunningRequest:
    """A ticket's stay in a row. A retraction ends it, and the results of its steps in flight are then ignored.

    Three counts of its tokens follow one another:

    - `computed`: their KV is written.
    - `len(sequence)`: they have a slot, and their step is planned or done. Drafted tokens count here alone.
    - `len(sequence.tokens) + num_pending`: they are known, or are being sampled by a step in flight.
    """

    __slots__ = (
        "bound",
        "computed",
        "is_rolled_back",
        "live",
        "most_gained",
        "num_pending",
        "params",
        "row",
        "sequence",
        "stale_from",
        "stop_token",
        "ticket",
    )

    def __init__(self, ticket: Ticket, sequence: Sequence, row: int) -> None:
        self.ticket = ticket
        self.params = ticket.request.params
        self.sequence = sequence
        self.row = row
        self.computed = sequence.hit
        self.num_pending = 0
        self.live = True
        self.bound = False  # the runner has been told whose row this is
        self.stale_from: int | None = 0  # from here on, the runner's table differs from the sequence's slots
        self.is_rolled_back = False  # its state has moved to other slots, and the runner has yet to be told
        self.most_gained = 0  # the most drafted tokens that one step has kept
        self.stop_token: int | None = None  # it has sampled this, and only waits for its last step in flight

    @property
    def num_unplanned(self) -> int:
        """Its known tokens that no step has yet. This is negative once it decodes ahead of its samples."""
        return len(self.sequence.tokens) - len(self.sequence)

    @property
    def can_decode(self) -> bool:
        """It may decode a token that is still being sampled, unless that is its last or a grammar needs it first."""
        if self.params.grammar is not None:
            return not self.num_pending and bool(self.ticket.masks)
        return len(self.sequence.tokens) + self.num_pending < self.ticket.max_length and self.stop_token is None

    @property
    def is_resumable(self) -> bool:
        """Could a hit end where it is now?"""
        return before_hash(self.ticket.request.images, self.computed) == self.computed

    def take_prefill(self, length: int) -> None:
        """A step has written the KV of so many more of its known tokens. Publish them, if it stores any."""
        self.computed += length
        if self._has_states:
            states_of(self.sequence).release_held()
        if self.ticket.stores:
            committed_before = self.sequence.committed
            slots_changed = self.sequence.commit(self.computed)
            if slots_changed and self.stale_from is None:
                self.stale_from = committed_before

    def take_draft(self, num_kept: int) -> None:
        """A step has checked its draft, and so many of that entry's tokens were right. Forget the others."""
        self.computed += num_kept
        self.most_gained = max(self.most_gained, num_kept - 1)
        self.is_rolled_back = truncate(self.sequence, self.computed)

    def commit_last(self) -> None:
        """As it leaves: publish all that it has computed, with a checkpoint there if it can leave one."""
        if self._has_states and self.sequence.hit < self.computed and self.is_resumable:
            states_of(self.sequence).stop_at(self.computed, len(self.sequence))
        self.sequence.commit(self.computed)

    @property
    def _has_states(self) -> bool:
        return pending_checkpoints(self.sequence) is not None


def in_turns(tickets: list[Ticket]) -> list[Ticket]:
    """Every tenant's first, then every tenant's second, and so on."""
    seen: Counter[str] = Counter()
    ranks = {}
    for ticket in tickets:
        ranks[ticket] = seen[ticket.request.tenant]
        seen[ticket.request.tenant] += 1
    return sorted(tickets, key=ranks.__getitem__)


def tokens_by_tier(loaded: list[ChunkPart], hit: int) -> dict[str, int]:
    """How many tokens of a hit came from each tier. If some were evicted and loaded again, the last load counts."""
    counts: Counter[str] = Counter()
    uncounted = hit  # the tokens before this position are still to be attributed
    for part in reversed(loaded):
        end = min(part.end, uncounted)
        if end > part.start:
            counts[part.chunk.tier] += end - part.start
        uncounted = min(uncounted, part.start)
    return dict(counts)
