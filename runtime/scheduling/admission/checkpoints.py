"""Where a request leaves checkpoints, for a model that cannot resume without one.

- A granted breakpoint must have one. So a request resumes before the first of those that has none yet.
- A request gets the slots of a recurrent state and of its checkpoints when it starts, so none can be lacking later.
  A window takes its slots token by token, like KV, and its checkpoints need no others.
- Taking one costs no step: the runner copies a state as it passes that token, and a window is only held.
"""

from typing import NamedTuple

from radix.cache import latest_resume
from radix.contract.prompt_cache import PromptCache, owed_checkpoints
from radix.sequence import Sequence, recurrent_states_of, states_of
from radix.tokens import WIDTH, common_length
from runtime.scheduling.admission.deferral import WORTH_WAITING_TOKENS
from runtime.scheduling.image_spans import before_hash
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import MAX_SAVES, Limits

_MOST_ON_THE_WAY = 3
_LEAST_WAY_TOKENS = 1024  # between two of those, unless twice a checkpoint's slots are more


class Wishes(NamedTuple):
    """The positions beyond its hit where a request would leave a checkpoint."""

    required: list[int]  # it does not start without room for these
    wanted: list[int]  # nor for these, unless it would run alone. The most useful comes first


class Placement:
    def __init__(self, contract: PromptCache, limits: Limits) -> None:
        self._contract = contract
        self._cache = contract.cache
        self._limits = limits
        self._copy_slots = limits.state_slots  # what taking a checkpoint needs; for a window, nothing

    def needed_slots(self, ticket: Ticket, hit: int, fork: int, *, is_alone: bool) -> int:
        """What a request needs beside the KV of its tokens, to go on from `hit`."""
        if self._cache.window:
            num_leased = sum(position > hit for position in ticket.owed.writes)
            num_tokens = len(ticket.key) // WIDTH - hit
            for_windows = self.slots_for_windows(num_tokens, 1 + num_leased)
            for_image = self._longest_image(ticket, hit) * self._limits.window_slots
            return min(for_windows + for_image, num_tokens * self._limits.window_slots)
        required, wanted = self.wishes(ticket, hit, fork)
        return self._copy_slots * (1 + len(required) + (0 if is_alone else len(wanted)))

    def slots_after_a_load(self, num_tokens: int) -> int:
        """Estimates `needed_slots` for a request that is loading: a state, a checkpoint at its prompt, or a window."""
        return 2 * self._copy_slots + self.slots_for_windows(num_tokens)

    def slots_for_windows(self, num_tokens: int, num_windows: int = 1) -> int:
        """What so many windows among new tokens may take."""
        return min(num_tokens, num_windows * self._limits.window) * self._limits.window_slots

    def limit_hit(self, ticket: Ticket, now: float) -> None:
        """Bring `ticket.max_hit` up to date with what would be granted now, and with what the device has."""
        claim = ticket.claim
        if ticket.admitted:
            ticket.owed = ticket.owed._replace(writes=claim.unleased_writes)
        else:
            ticket.owed = owed_checkpoints(self._contract, claim, now, store=ticket.may_lease)
        ticket.latest_resume = latest_resume(self._cache, claim.key, claim.scope, ticket.owed.all)

    def wishes(self, ticket: Ticket, hit: int, fork: int) -> Wishes:
        if not ticket.stores:
            return Wishes([], [])
        public_length = ticket.claim.scope.public_length
        fork = min(fork, ticket.first_unscored - 1)  # the next prompt to score from there resumes no later
        fork = before_hash(ticket.request.images, fork)
        fork = fork if fork >= WORTH_WAITING_TOKENS else 0
        *earlier, message_end = ticket.likely_forks
        earlier = [position for position in earlier if position >= hit + WORTH_WAITING_TOKENS]

        # Inside a public prefix, a hit may end only at a breakpoint.
        required = list(ticket.owed.writes)
        if message_end >= public_length:
            required.append(message_end)
        wanted = [*ticket.owed.lost, public_length]
        wanted += [position for position in (fork, *reversed(earlier)) if position > public_length]

        required = _beyond(hit, required)
        wanted = [position for position in _beyond(hit, wanted) if position not in required]
        return Wishes(required, wanted[: MAX_SAVES - len(required)])

    def hold_for_leases(self, ticket: Ticket, sequence: Sequence) -> None:
        """Hold the checkpoints within the hit that it will lease as it starts, so that they do not pass for room."""
        for position in ticket.owed.all:
            if position <= sequence.hit:
                states_of(sequence).hold_at(ticket.claim.key, ticket.claim.scope, position)

    def take(self, ticket: Ticket, sequence: Sequence, promised: int) -> None:
        """Give a sequence that starts its state and its checkpoints. `promised` slots must stay available."""
        states = states_of(sequence)
        wishes = self.wishes(ticket, states.earliest_checkpoint - 1, sequence.fork)
        states.prompt_end = ticket.likely_forks[-1]
        states.expected = {*ticket.likely_forks, ticket.claim.scope.public_length}
        if self._copy_slots:
            recurrent_states_of(sequence).take_working()
        for position in wishes.required:
            sequence.checkpoint(position)
        for position in wishes.wanted:
            if self._cache.available - promised >= self._copy_slots:
                sequence.checkpoint(position)
        if not ticket.stores:
            return
        images = ticket.request.images
        extras = [before_hash(images, position) for position in self._on_the_way(sequence)]
        fork = before_hash(images, sequence.fork)
        if states.earliest_checkpoint <= fork < WORTH_WAITING_TOKENS and fork not in states.pending:
            extras.append(fork)  # unrelated chats share their first few tokens, too
            states.unlikely.add(fork)
        for position in extras:
            if self._is_free(promised) and len(states.pending) < MAX_SAVES:
                sequence.checkpoint(position)

    def add_fork(self, run: RunningRequest, ticket: Ticket, hit: int, promised: int) -> None:
        """Have a prompt in flight leave a checkpoint where a waiting one parts from it, for that one to wait for."""
        scope = ticket.claim.scope
        pending = states_of(run.sequence).pending
        publishes = run.ticket.stores and not run.sequence.flushed
        if not publishes or run.ticket.claim.scope != scope or len(pending) >= MAX_SAVES:
            return
        max_hit = ticket.max_hit_after(run.ticket)
        fork = common_length(run.ticket.key, ticket.key)
        if fork > ticket.max_hit:
            fork = min(fork - 1, max_hit)
        fork = before_hash(ticket.request.images, fork)
        if fork <= max(len(run.sequence), scope.public_length) or fork < hit + WORTH_WAITING_TOKENS:
            return
        if any(fork - WORTH_WAITING_TOKENS < position <= fork for position in pending):
            # That one saves nearly as much. An exact one is for later prompts that part here too.
            is_worth_it = fork < max_hit and self._is_free(promised)
        else:
            is_worth_it = self._cache.available - promised >= self._copy_slots
        if is_worth_it:
            run.sequence.checkpoint(fork)

    def _longest_image(self, ticket: Ticket, hit: int) -> int:
        """The most tokens of an image that one step must compute together, or 0."""
        if not self._limits.image_block_tokens:
            return 0
        return max([0, *(image.end - max(image.start, hit) for image in ticket.request.images)])

    def _is_free(self, promised: int) -> bool:
        """Could a checkpoint be taken without evicting anything, now or for the promised slots?"""
        return self._cache.stats().free - promised >= self._copy_slots

    def _on_the_way(self, sequence: Sequence) -> list[int]:
        """A few evenly spaced positions in a long prompt, for a later one that parts from it somewhere in between."""
        start = max(sequence.hit, sequence.scope.public_length)
        length = len(sequence.tokens) - start
        num_stretches = min(length // max(_LEAST_WAY_TOKENS, 2 * self._cache.checkpoint_slots), _MOST_ON_THE_WAY + 1)
        return [start + length * index // num_stretches for index in range(1, num_stretches)]


def _beyond(hit: int, positions: list[int]) -> list[int]:
    """Each once, in the order given."""
    return [position for position in dict.fromkeys(positions) if position > hit]
