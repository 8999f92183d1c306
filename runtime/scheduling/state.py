"""The scheduler's state of one request, from its submission to its last event."""

from radix.cache import Sequence
from radix.contract.prompt_cache import Claim
from radix.tiers.copies import ChunkPart
from radix.tokens import WIDTH
from runtime.scheduling.request import Request


class Ticket:
    """A request and what outlives a retraction."""

    __slots__ = (
        "admitted",
        "arrival",
        "claim",
        "end",
        "key",
        "loaded",
        "num_prompt",
        "num_retractions",
        "request",
        "score_from",
        "stores",
    )

    def __init__(self, request: Request, claim: Claim, arrival: float, context_length: int, *, stores: bool) -> None:
        self.request = request
        self.claim = claim
        self.arrival = arrival
        self.key = request.prompt  # the tokens known when it last entered the queue
        self.num_prompt = len(request.prompt) // WIDTH
        self.end = min(self.num_prompt + request.params.max_new_tokens, context_length)  # its greatest length
        self.score_from = min(request.params.score_from or self.num_prompt, self.num_prompt)  # the next to score
        self.stores = stores
        self.loaded: list[ChunkPart] = []  # from lower tiers, for it
        self.admitted = False
        self.num_retractions = 0

    @property
    def max_hit(self) -> int:
        """Cached tokens have no logits, so the token before the first one to score or sample must be computed."""
        return (self.score_from if self.score_from < self.num_prompt else len(self.key) // WIDTH) - 1


class RunningRequest:
    """A ticket's stay in a row. A retraction ends it, and the results of its steps in flight are then ignored.

    `computed <= len(sequence) <= len(sequence.tokens) + num_pending`: written, planned, and known or being sampled.
    """

    __slots__ = ("bound", "computed", "live", "num_pending", "params", "row", "sequence", "stale_from", "ticket")

    def __init__(self, ticket: Ticket, sequence: Sequence, row: int) -> None:
        self.ticket = ticket
        self.params = ticket.request.params
        self.sequence = sequence
        self.row = row
        self.computed = sequence.hit
        self.num_pending = 0
        self.live = True
        self.bound = False  # the runner knows whose row this is
        self.stale_from: int | None = 0  # from here on, the runner's table differs from the sequence's slots

    @property
    def num_unplanned(self) -> int:
        return len(self.sequence.tokens) - len(self.sequence)
