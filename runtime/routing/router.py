"""Which replica gets a request. The server and the simulator run this same code, which has no clock and no I/O.

`choose` changes nothing, and depends only on the indexes and the loads:

1. A replica with a full queue is passed over, unless all are full.
2. The deepest live lease binds a request to its holders. Only a hot lease lets go, and only while they are all busy.
3. Of those left, the cheapest wins: its load, and what the prompt would push out of its memory, less what its cached
   prefix saves. All are counted in prefill tokens.

A prefix is *hot* once `HOT_FORKS` prompts have branched off it for each replica that has it. Another copy then pays
for itself, so what it saves counts for little, and new conversations go where there is room.
"""

from typing import NamedTuple

from radix.contract.billing import Usage, public_length
from radix.tokens import Scope
from runtime.routing.prefixes import Holdings, Lease, LeaseIndex, PrefixIndex, PromptPath, ReplicaMatch, members
from runtime.scheduling.request import Admitted, Event, Finished, Request, Sampled

HOT_FORKS = 4
BUSY_SEQUENCES = 4

_SAVING_WEIGHT = 16.0  # a token that is computed again also delays others, and evicts one
_HOME_TOKENS = 8192  # a conversation stays through the ups and downs of load, however little its own history saves
_SEQUENCE_TOKENS = 256  # what one more sequence in the batch is as bad as
_MEMORY_REQUESTS = 64  # for each replica: how far back `recent` looks
_TOLERANCE = 1.1  # a replica may have had this multiple of the mean, before that counts against it
_EXCESS_WEIGHT = 0.5


class _ReplicaLoad:
    __slots__ = ("capacity", "max_sequences", "queued", "recent", "sequences")

    def __init__(self, capacity: int, max_sequences: int, recent: float) -> None:
        self.capacity = capacity
        self.max_sequences = max_sequences
        self.sequences = 0  # running or waiting
        self.queued = 0  # tokens that are thought to be left to prefill
        self.recent = recent  # prompt tokens, fading with each request to any replica


class RouteDecision(NamedTuple):
    replica: int
    hit: int  # the tokens that it is thought to have
    match: ReplicaMatch | None  # the deepest anywhere
    lease: Lease | None


class _Trip:
    __slots__ = ("path", "queued", "replica", "request", "usage")

    def __init__(self, request: Request, path: PromptPath | None, replica: int, queued: int) -> None:
        self.request = request
        self.path = path  # until the prompt is computed; None for all but the first of a job's requests
        self.replica = replica
        self.queued = queued
        self.usage: Usage | None = None


def path_of(request: Request) -> PromptPath:
    return PromptPath(request.prompt, Scope(request.tenant, request.namespace, public_length(request.breakpoints)))


class ReplicaRouter:
    """Replicas are small numbers. `route` each job, and `observe` every event of its requests."""

    def __init__(self, ttl_scale: float = 1.0) -> None:
        self.prefixes = PrefixIndex()
        self.leases = LeaseIndex(ttl_scale)
        self._loads: dict[int, _ReplicaLoad] = {}
        self._trips: dict[int, _Trip] = {}

    def add(self, replica: int, capacity: int, max_sequences: int) -> None:
        """`capacity` is that of its largest tier, in tokens. It has room for `max_sequences`, running or waiting."""
        recent = min((load.recent for load in self._loads.values()), default=0)  # lest it get all that is new
        self._loads[replica] = _ReplicaLoad(capacity, max_sequences, recent)
        self._loads = dict(sorted(self._loads.items()))  # ties go to the lowest number, whichever was up first
        self.prefixes.add_replica(replica, capacity)

    def adopt(self, replica: int, holdings: Holdings, now: float) -> None:
        for stops in holdings.paths:
            self.prefixes.insert(stops, replica)
        self.leases.adopt(replica, holdings, now)

    def retire(self, replica: int) -> None:
        """Choose it no more."""
        self._loads[replica].max_sequences = 0

    def is_idle(self, replica: int) -> bool:
        return not self._loads[replica].sequences

    def remove(self, replica: int) -> list[int]:
        """Forget all about a replica. Returns the ids of the requests that were on it."""
        del self._loads[replica]
        self.prefixes.remove_replica(replica)
        self.leases.release(replica=replica)
        lost = [id for id, trip in self._trips.items() if trip.replica == replica]
        for id in lost:
            del self._trips[id]
        return lost

    def flush(self) -> None:
        self.prefixes = PrefixIndex()
        self.leases.release()
        for replica, load in self._loads.items():
            self.prefixes.add_replica(replica, load.capacity)
        for trip in self._trips.values():
            trip.path = None

    def replica_of(self, id: int) -> int | None:
        return trip.replica if (trip := self._trips.get(id)) else None

    def choose(self, request: Request, path: PromptPath, now: float) -> RouteDecision:
        """There must be a replica that is not retired."""
        loads = self._loads
        candidates = [replica for replica, load in loads.items() if load.sequences < load.max_sequences]
        candidates = candidates or [replica for replica, load in loads.items() if load.max_sequences]
        lease = self.leases.find(path, request.breakpoints[-1].position, now) if request.breakpoints else None
        if lease:
            candidates = self._bound_by(lease, candidates)

        matches = self.prefixes.find(path)
        hits = {replica: match.position for match in matches for replica in members(match.holders)}
        deepest, weight, home = matches[0] if matches else None, _SAVING_WEIGHT, 0
        if deepest:
            forks = self.prefixes.forks(deepest.name)
            if forks >= HOT_FORKS * deepest.holders.bit_count():
                weight /= forks
            else:
                home = deepest.holders
        fair = _TOLERANCE * sum([load.recent for load in loads.values()]) / len(loads)
        working_sets = self.prefixes.working_sets(matches)

        def cost(replica: int) -> tuple[float, float]:
            load, is_home = loads[replica], home >> replica & 1
            tokens = load.queued + _SEQUENCE_TOKENS * load.sequences - weight * hits.get(replica, 0)
            fullness = (working_sets[replica] + path.num_tokens / 2) / load.capacity
            tokens += _SAVING_WEIGHT * path.num_tokens * fullness**2  # the fuller, the warmer what it evicts
            if load.recent > fair and (load.sequences or not is_home):  # nobody is sent away from an idle replica
                tokens += _EXCESS_WEIGHT * (load.recent - fair)
            return tokens - _HOME_TOKENS * is_home, load.recent

        replica = min(candidates, key=cost)
        return RouteDecision(replica, hits.get(replica, 0), deepest, lease)

    def route(self, requests: list[Request], now: float) -> int:
        """Choose for the requests of one job, which share their prompt, and count them as sent."""
        first, path = requests[0], path_of(requests[0])
        replica, hit, match, lease = self.choose(first, path, now)
        if match:
            self.prefixes.add_fork(match.name)
        if lease:
            lease.reads += 1
        if first.store:
            self.prefixes.insert(path.stops, replica)
        fading = 1 - 1 / (_MEMORY_REQUESTS * len(self._loads))
        for load in self._loads.values():
            load.recent *= fading
        load = self._loads[replica]
        load.recent += path.num_tokens
        load.sequences += len(requests)
        load.queued += path.num_tokens - hit
        self._trips[first.id] = _Trip(first, path, replica, path.num_tokens - hit)
        self._trips.update((request.id, _Trip(request, None, replica, 0)) for request in requests[1:])
        return replica

    def observe(self, event: Event, now: float) -> None:
        trip = self._trips[event.id]
        if isinstance(event, Admitted):
            trip.usage = event.usage
            self._lease(trip, now)
        elif isinstance(event, Sampled):
            if trip.path or trip.queued:
                self._prefilled(trip, now)
        elif isinstance(event, Finished):
            self._prefilled(trip, now)
            self._loads[trip.replica].sequences -= 1
            del self._trips[event.id]

    def _prefilled(self, trip: _Trip, now: float) -> None:
        self._lease(trip, now)  # again, as a lease runs from when its KV is there
        self._loads[trip.replica].queued -= trip.queued
        trip.path, trip.queued = None, 0

    def _bound_by(self, lease: Lease, candidates: list[int]) -> list[int]:
        holders = lease.holders
        bound = [replica for replica in candidates if holders >> replica & 1]
        is_hot = lease.reads >= HOT_FORKS * holders.bit_count()
        if is_hot and all(self._loads[replica].sequences >= BUSY_SEQUENCES for replica in bound):
            return candidates
        return bound or candidates

    def _lease(self, trip: _Trip, now: float) -> None:
        """Note the leases that a bill proves: the one that was read, and each breakpoint up to the last one written."""
        if not (trip.path and trip.usage):
            return
        read = trip.usage.cache_read_input_tokens
        if read:
            self.leases.renew(trip.path, read, trip.replica, None, now)
        for point in trip.request.breakpoints:
            if trip.request.store and point.position <= read + trip.usage.cache_creation_input_tokens:
                self.leases.renew(trip.path, point.position, trip.replica, point.ttl, now)
