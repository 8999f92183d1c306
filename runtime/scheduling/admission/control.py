"""Decides which waiting requests start, and loads their prefixes from the tiers first.

- A request starts when it has a row, and memory for its known tokens beside what the others were promised.
- It needs the features of the images beyond its hit, too. Until it has them, it is in nobody's way.
- One that does not fit yet is passed by those that do. They give way as soon as that would let it start.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable

from radix.cache import RadixCache, checkpoint_size
from radix.sequence import Sequence, states_of
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import ChunkPart, Load
from radix.tokens import WIDTH
from runtime.scheduling.admission.checkpoints import Placement
from runtime.scheduling.admission.deferral import is_prefix_in_flight, is_step_full
from runtime.scheduling.admission.hits import Hits
from runtime.scheduling.admission.preemption import GRACE_S, who_gives_way
from runtime.scheduling.admission.waiting import WaitingQueue
from runtime.scheduling.image_encoding import EncoderQueue
from runtime.scheduling.masks import Masks
from runtime.scheduling.running import Running
from runtime.scheduling.state import HEADROOM_TOKENS, RunningRequest, Ticket

_MAX_PASSED_OVER = 256  # bounds the work of one round of admissions; the tenants share it
_MIN_PASSED_OVER = 4  # for each tenant
_MAX_MISFITS = 64  # in one round: the tenants with a request that is tried and does not fit
_MAX_LOADS = 8  # for one start. Each breakpoint's checkpoint may take one, and a full pool may evict them in turn
_PASSING_FACTOR = 4  # a request passes one of its own tenant's that does not fit, if that is this many times as long


class Admission:
    """It acts through the scheduler's `start` and `retract`, which move a ticket out of `waiting` and back."""

    def __init__(
        self,
        *,
        cache: RadixCache,
        tiers: Tiers,
        placement: Placement | None,
        masks: Masks,
        images: EncoderQueue,
        waiting: WaitingQueue,
        running: Running,
        step_tokens: int,
        start: Callable[[Ticket, Sequence, float], None],
        retract: Callable[[RunningRequest], None],
        count_scores: Callable[[Ticket], int],
    ) -> None:
        self._cache = cache
        self._tiers = tiers
        self._placement = placement  # only for a model that resumes from checkpoints
        self._hits = Hits(cache, tiers)
        self._masks = masks
        self._images = images
        self._waiting = waiting
        self._running = running
        self._step_tokens = step_tokens
        self._start = start
        self._retract = retract
        self._count_scores = count_scores
        self._loads: dict[Load, Ticket] = {}  # these tickets still wait, but each is promised a row and memory
        self._turns = itertools.count()

    @property
    def is_loading(self) -> bool:
        return bool(self._loads)

    def admit(self, now: float) -> None:
        """Start the requests that fit, in their order, and order the images that others lack."""
        self._admit_round(now)
        while self._images.order(lambda ticket: self._hit_to_encode_from(ticket, now)) and self._waiting.tenants:
            self._admit_round(now)

    def loaded(self, load: Load, num_done: int, now: float, *, is_late: bool) -> None:
        """A load has ended. Its request starts now if it can."""
        ticket = self._loads.pop(load)
        self._waiting.rerank()
        if ticket not in self._waiting:  # it was aborted meanwhile
            return
        ticket.skips_loads = is_late
        ticket.loaded += [part for part in load.parts[:num_done] if part.start < load.hit]
        if num_done < len(load.parts):
            return
        self._find_scores(ticket)
        # With the checkpoint of one breakpoint on the device, it may go on to that of the next.
        parts = self._parts_to_load(ticket, now) if self._placement else []
        if not self._should_wait(ticket, parts):
            self._try_to_start(ticket, parts, now)  # at once, before others can evict what was loaded

    def hit(self, ticket: Ticket, parts: list[ChunkPart]) -> int:
        """What a request would hit, after loading `parts`."""
        return self._hits.after(parts, ticket.key, ticket.claim.scope, ticket.request.images, ticket.max_hit)

    def _admit_round(self, now: float) -> None:
        """Go through the queue once. A request starts, or is passed over because it waits or does not fit."""
        closed = self._without_claim_to_a_row()  # the tenants that this round is done with
        allowance = max(_MAX_PASSED_OVER // len(self._waiting.tenants), _MIN_PASSED_OVER)
        passed_over: Counter[str] = Counter()
        misfits: dict[str, Ticket] = {}  # by tenant: the last of its requests that did not fit
        unmasked = []
        for ticket in self._waiting.candidates(self._running.by_tenant, closed):
            tenant = ticket.request.tenant
            misfit = misfits.get(tenant)
            if self._images.is_in_line(ticket):
                continue
            is_next = not misfit or self._may_pass(ticket, misfit)
            if is_next and ticket.lacks_mask:
                # This uses no allowance. Otherwise enough of them would hide the requests whose grammars are compiled,
                # and which must start before more can be.
                unmasked.append(ticket)
                continue
            if is_next and not self._should_wait(ticket, parts := self._parts_to_load(ticket, now)):
                if self._try_to_start(ticket, parts, now, may_displace=not misfit):
                    if misfit:
                        misfit.was_passed = True
                    else:
                        self._waiting.send_to_back(tenant)
                    if not self._has_row():
                        break
                    continue
                misfits[tenant] = ticket
                if ticket.due_since is not None or len(misfits) == _MAX_MISFITS:
                    break
            if not self._images.is_in_line(ticket):  # it may have got in line just now
                passed_over[tenant] += 1
            if passed_over[tenant] == allowance:
                closed.add(tenant)
        if unmasked:
            self._masks.prepare(unmasked)

    def _has_row(self) -> bool:
        return self._running.num_free_rows > len(self._loads)

    def _without_claim_to_a_row(self) -> set[str]:
        """When all rows are taken, only a tenant that runs at least two fewer than another may get one."""
        if self._has_row():
            return set()
        num_running = self._running.by_tenant
        most = max(num_running.values(), default=0)
        return {tenant for tenant in self._waiting.tenants if num_running[tenant] + 2 > most}

    def _may_pass(self, ticket: Ticket, misfit: Ticket) -> bool:
        """May a request pass one of its own tenant that does not fit? One of like size would only take its memory."""
        if misfit.admitted:  # it was retracted, so its tenant runs too many for the memory already
            return False
        return self._waiting.by_prefix and _PASSING_FACTOR * len(ticket.key) <= len(misfit.key)

    def _find_scores(self, ticket: Ticket) -> None:
        """Bring `ticket.max_hit` up to date with the kept scores. They do not change until a step completes."""
        if ticket.wants_scores:
            ticket.num_kept_scores = self._count_scores(ticket)

    def _parts_to_load(self, ticket: Ticket, now: float) -> list[ChunkPart]:
        self._find_scores(ticket)
        if self._placement:
            self._placement.limit_hit(ticket, now)
        if ticket.skips_loads or (self._placement and ticket.num_loads >= _MAX_LOADS):
            return []
        return self._hits.parts_to_load(ticket.key, ticket.claim.scope, ticket.request.images, ticket.max_hit)

    def _should_wait(self, ticket: Ticket, parts: list[ChunkPart]) -> bool:
        """Does it wait for its prefix, for its images' features, or because the next step is full without it?"""
        if self._is_being_loaded(ticket, parts):
            return True
        prefilling = self._running.prefilling
        if not prefilling:
            return not self._has_features(ticket, parts)
        hit = self.hit(ticket, parts)
        self._add_forks(ticket, hit)
        is_full = is_step_full(ticket, hit, prefilling, self._step_tokens)
        if is_full and not ticket.request.images:  # images are encoded meanwhile
            return True
        return is_prefix_in_flight(ticket, hit, prefilling) or not self._has_features(ticket, parts) or is_full

    def _is_being_loaded(self, ticket: Ticket, parts: list[ChunkPart]) -> bool:
        return ticket in self._loads.values() or bool(parts and parts[0].chunk.num_readers)

    def _add_forks(self, ticket: Ticket, hit: int) -> None:
        """Have the prompts in flight leave checkpoints where this one parts from them."""
        if self._placement:
            promised = self._promised_slots()
            for run in self._running.prefilling:
                self._placement.add_fork(run, ticket, hit, promised)

    def _has_features(self, ticket: Ticket, parts: list[ChunkPart]) -> bool:
        """Are the images beyond its hit encoded? If not, it gets in line for the encoder."""
        return not ticket.request.images or self._images.hold(ticket, self._final_hit(ticket, parts))

    def _hit_to_encode_from(self, ticket: Ticket, now: float) -> int | None:
        """The hit beyond which its images must be encoded, or None while its prefix is being loaded or computed."""
        parts = self._parts_to_load(ticket, now)
        self._open(ticket).close()  # this counts as a use of its hit, as each try does for a request that does not fit
        if self._is_being_loaded(ticket, parts):
            return None
        hit = self.hit(ticket, parts)
        self._add_forks(ticket, hit)
        return None if is_prefix_in_flight(ticket, hit, self._running.prefilling) else self._final_hit(ticket, parts)

    def _final_hit(self, ticket: Ticket, parts: list[ChunkPart]) -> int:
        """Where it will start. `parts` may end at a breakpoint's checkpoint, and further loads go on from there."""
        if not parts or not self._placement:
            return self.hit(ticket, parts)
        max_hit = ticket.first_unscored - 1
        return self._hits.reach(ticket.key, ticket.claim.scope, ticket.request.images, max_hit, ticket.owed.all).hit

    def _open(self, ticket: Ticket) -> Sequence:
        max_hit = self.hit(ticket, []) if ticket.request.images else ticket.max_hit
        return self._cache.open(ticket.key, ticket.claim.scope, max_hit=max_hit)

    def _try_to_start(self, ticket: Ticket, parts: list[ChunkPart], now: float, *, may_displace: bool = False) -> bool:
        """Give a ticket a row, or first load `parts` for it. False if it lacks a row, or memory for its tokens."""
        if ticket.turn == math.inf:
            ticket.turn = next(self._turns)
        # Hold the match before counting memory, or the hit itself would be counted as evictable.
        sequence = self._open(ticket)
        if self._placement and parts:
            states_of(sequence).release_held()  # it will resume from the checkpoint that it loads
        elif self._placement:
            self._placement.hold_for_leases(ticket, sequence)
        needed = self._needed_slots(ticket, sequence, parts)
        if may_displace and not self._has_room(needed):
            self._make_room(ticket, needed, now)
            needed = self._needed_slots(ticket, sequence, parts)  # it may be alone now, and make do with less
        else:
            ticket.due_since = None
        if not self._has_room(needed):
            ticket.num_loads = 0  # it has to wait for others, who may evict what it has loaded, so it may load again
            sequence.close()
            return False
        if parts and parts != self._parts_to_load(ticket, now):  # a retraction has changed the tree
            sequence.close()
            parts = self._parts_to_load(ticket, now)
            return self._has_features(ticket, parts) and self._try_to_start(ticket, parts, now)
        if parts:
            load = self._tiers.load(ticket.key, ticket.claim.scope, parts)
            self._loads[load] = ticket
            ticket.num_loads += 1
            sequence.close()
            return True
        if self._placement:
            self._placement.take(ticket, sequence, self._promised_slots() + len(sequence.tokens) - sequence.hit)
        self._start(ticket, sequence, now)
        return True

    def _needed_slots(self, ticket: Ticket, sequence: Sequence, parts: list[ChunkPart]) -> int:
        """What it needs to start: for its tokens, its state, the checkpoints that it leaves, and one that it loads."""
        for_tokens = len(sequence.tokens) - sequence.hit
        if not self._placement:
            return for_tokens
        hit = self._tiers.hit_after(parts) if parts else sequence.hit
        for_load = checkpoint_size(self._cache, hit) if parts else 0
        is_alone = not self._running.runs and not self._loads
        return for_tokens + for_load + self._placement.needed_slots(ticket, hit, sequence.fork, is_alone=is_alone)

    def _has_room(self, needed: int) -> bool:
        return self._has_row() and self._missing_slots(needed) <= 0

    def _missing_slots(self, needed: int) -> int:
        return needed + self._promised_slots() - self._cache.available

    def _promised_slots(self) -> int:
        """What the requests that run or load will still take, so that a newcomer may not count on it."""
        after_loads = [len(ticket.key) // WIDTH - load.hit for load, ticket in self._loads.items()]
        promised = self._running.num_unplanned + HEADROOM_TOKENS * len(self._running.runs) + sum(after_loads)
        if placement := self._placement:
            promised += sum(map(placement.slots_after_a_load, after_loads))
            promised += sum(placement.slots_for_windows(max(run.num_unplanned, 0)) for run in self._running.prefilling)
            promised += placement.slots_for_windows(HEADROOM_TOKENS) * len(self._running.runs)
        return promised

    def _make_room(self, ticket: Ticket, needed: int, now: float) -> None:
        """Retract the runs that must give way to a ticket, once they have had their grace."""
        runs = who_gives_way(ticket, self._missing_slots(needed), self._running.runs.values(), self._cache)
        if not runs:
            ticket.due_since = None
        elif ticket.due_since is None:
            ticket.due_since = now
        elif now - ticket.due_since >= GRACE_S:
            ticket.due_since = None
            for run in runs:
                self._retract(run)
