"""What the simulation's callers have been promised, going by their bills alone, and how much of it a fault may void.

No fault voids a lease, but for a crash before it was settled. Faults only excuse the loss of some KV.
"""

from typing import NamedTuple

from radix import Breakpoint, pack
from radix.contract.billing import public_length
from radix.invariants import require
from radix.tokens import WIDTH, unpack
from runtime.scheduling.request import Request, SamplingParams

# The reasons why a lease's KV must be somewhere. Each is the name of an invariant.
GRANTED = "nothing is granted that cannot be kept"
REWRITTEN = "lost KV is recomputed once"
ON_THE_DEVICE = "a lease whose write failed stays on the device"
ON_THE_DISK = "the KV of a settled lease survives"

_LOWEST_KEY = -1 - 2**30  # of an image


class Prefix(NamedTuple):
    """Requests may share KV just where these are equal."""

    namespace: str
    tenant: str | None
    public_length: int
    key: bytes

    @property
    def length(self):
        return len(self.key) // WIDTH

    @property
    def breakpoints(self):
        """Those of a request that reads it."""
        public = (Breakpoint(self.public_length, scope="global"),) if self.public_length else ()
        return (*public, Breakpoint(self.length)) if self.length > self.public_length else public


def prefix_of(outcome, length):
    request = outcome.request
    public = min(public_length(request.breakpoints), length)
    tokens = outcome.prompt + [logprob.token for logprob in outcome.expected_output]
    return Prefix(request.namespace, request.tenant if length > public else None, public, pack(tokens[:length]))


class Promises:
    """A lease is a pair: a `Prefix`, and the tenant that paid for it."""

    def __init__(self):
        self.deadlines = {}  # by lease: the time until which it must be read
        self.settled = {}  # the same, as of the last moment when the disk had nothing pending
        self.kept = {}  # the leases whose KV must be somewhere, each with the reason
        self._lost = ()  # for each chunk that was lost, the prefix that ends with its first token
        self._lost_checkpoints = set()  # the prefixes that they belonged to

    def add(self, lease, deadline):
        self.deadlines[lease] = max(self.deadlines.get(lease, 0), deadline)

    def keep(self, lease, reason):
        if reason == GRANTED and (lease[0].key.startswith(self._lost) or lease[0].key in self._lost_checkpoints):
            reason = REWRITTEN
        if self.kept.get(lease) != ON_THE_DISK:
            self.kept[lease] = reason

    def end(self, has_ended):
        """Forget the leases for which `has_ended(lease, deadline)`."""
        self.deadlines = {lease: end for lease, end in self.deadlines.items() if not has_ended(lease, end)}
        self.settled = {lease: end for lease, end in self.settled.items() if not has_ended(lease, end)}
        self.kept = {lease: reason for lease, reason in self.kept.items() if lease in self.deadlines}

    def awaiting_the_disk(self):
        """The leases whose KV the disk must have by the time that it has nothing pending, and has not been seen to."""
        awaited = Promises()
        awaited.kept = {lease: reason for lease, reason in self.kept.items() if reason in (GRANTED, REWRITTEN)}
        awaited.deadlines = {lease: self.deadlines[lease] for lease in awaited.kept}
        return awaited

    def settle(self, *, with_kv):
        self.settled = self.deadlines.copy()
        if with_kv:
            self.kept |= {lease: ON_THE_DISK for lease, reason in self.kept.items() if reason != ON_THE_DEVICE}

    def fail_writes(self):
        """Whatever the disk does not have yet may never get there."""
        self.kept |= {lease: ON_THE_DEVICE for lease, reason in self.kept.items() if reason != ON_THE_DISK}

    def excuse(self, is_excused):
        """The KV may be lost of the leases for which `is_excused(prefix, reason)`."""
        self.kept = {lease: reason for lease, reason in self.kept.items() if not is_excused(lease[0], reason)}

    def lose(self, key, start):
        """A chunk is gone that began at position `start` of `key`."""
        tokens = unpack(key)
        if tokens[start] < _LOWEST_KEY:  # it was part of a checkpoint, which no other lease needs
            real = pack(tokens[tokens >= _LOWEST_KEY])
            self._lost_checkpoints.add(real)
            self.excuse(lambda prefix, _: prefix.key == real)
            return
        lost = key[: (start + 1) * WIDTH]
        self._lost += (lost,)
        self.excuse(lambda prefix, _: prefix.key.startswith(lost))

    def after_a_crash(self):
        survivors = Promises()
        survivors.deadlines = self.settled.copy()
        survivors.settled = self.settled.copy()
        survivors.kept = {lease: ON_THE_DISK for lease in self.settled if self.kept.get(lease) == ON_THE_DISK}
        return survivors

    def check(self, harness, invariant):
        """`invariant` is the name to give if a lease cannot be read."""
        for lease in self.deadlines:
            prefix, _ = lease
            admission = harness.scheduler.probe(_request_for(*lease), harness.now)
            require(admission.usage.cache_read_input_tokens == prefix.length, invariant)
            if lease in self.kept and not harness.storage.is_hung:
                require(admission.cached_tokens >= prefix.length, self.kept[lease])


def _request_for(prefix, tenant):
    return Request(
        id=-1,
        prompt=prefix.key + pack([0]),
        params=SamplingParams(max_new_tokens=1),
        tenant=tenant,
        namespace=prefix.namespace,
        breakpoints=prefix.breakpoints,
    )
