"""Which replica gets a request. The server and the simulator run this same code, which has no clock and no I/O.

`choose` changes nothing, and depends only on the indexes and the loads:

1. A replica with a full queue is passed over, unless all are full.
2. The deepest live lease binds a request to its holders. Only a hot lease lets go, and only while they are all busy.
3. Of those left, the cheapest wins: its load, and what the prompt would push out of its memory, less what its cached
   prefix saves. All are counted in prefill tokens.

A prefix is *hot* once `HOT_FORKS` prompts have branched off it for each replica that has it. Another copy then pays
for itself, so what it saves counts for little, and new conversations go where there is room. A prefix that is not hot
is taken for one conversation's history, and the replicas that have it are that conversation's *home*.

A request's conversation key is a weaker sign, since a client may give one key to all its conversations. The replica
that last had the key gets a small head start, unless another has more of the prompt.
"""

from typing import NamedTuple

from radix.contract.billing import Usage, public_length
from radix.tokens import Scope
from runtime.routing.keys import KeyIndex
from runtime.routing.leases import LeasedPrefix, LeaseIndex
from runtime.routing.paths import Holdings, PromptPath
from runtime.routing.prefixes import PrefixIndex, ReplicaMatch, ReplicaSet, contains, members
from runtime.scheduling.request import Admitted, Event, Finished, Request, Sampled

HOT_FORKS = 4
BUSY_SEQUENCES = 4

_SAVING_WEIGHT = 16.0  # a token that is computed again also delays other requests, and evicts another token
_HOME_TOKENS = 8192  # keeps a conversation at home as loads go up and down, however little its own history saves
_SEQUENCE_TOKENS = 256  # one more sequence in the batch costs as much as this many prefill tokens
_KEY_TOKENS = BUSY_SEQUENCES * _SEQUENCE_TOKENS  # the head start that a key gives; it is gone once the replica is busy
_MEMORY_REQUESTS = 64  # `recent` looks back over about this many requests for each replica
_TOLERANCE = 1.1  # a replica's `recent` may be this multiple of the mean before it counts against the replica
_EXCESS_WEIGHT = 0.5  # the cost of each token beyond that


class _ReplicaLoad:
    __slots__ = ("capacity", "has_checkpoints", "max_sequences", "queued", "recent", "sequences")

    def __init__(self, capacity: int, max_sequences: int, recent: float, has_checkpoints: bool) -> None:
        self.capacity = capacity
        self.has_checkpoints = has_checkpoints  # its model resumes only from those
        self.max_sequences = max_sequences  # 0 once it is retired
        self.sequences = 0  # running or waiting
        self.queued = 0  # tokens that are thought to be left to prefill
        self.recent = recent  # the prompt tokens that it was sent, fading with each request to any replica


class RouteDecision(NamedTuple):
    replica: int
    hit: int  # the tokens that it is thought to have
    match: ReplicaMatch | None  # the deepest on any replica
    lease: LeasedPrefix | None


class _Routed:
    """A request that was sent to a replica, and has not finished."""

    __slots__ = ("path", "queued", "replica", "request", "usage")

    def __init__(self, request: Request, path: PromptPath | None, replica: int, queued: int) -> None:
        self.request = request
        self.path = path  # only the first of a job's requests has one, and only until its prompt is computed
        self.replica = replica
        self.queued = queued  # its part of the replica's `queued`
        self.usage: Usage | None = None


def path_of(request: Request) -> PromptPath:
    return PromptPath(request.prompt, Scope(request.tenant, request.namespace, public_length(request.breakpoints)))


class ReplicaRouter:
    """Replicas are small numbers. `route` each job, and `observe` every event of its requests."""

    def __init__(self, ttl_scale: float = 1.0) -> None:
        self.prefixes = PrefixIndex()
        self.leases = LeaseIndex(ttl_scale)
        self.keys = KeyIndex()
        self._loads: dict[int, _ReplicaLoad] = {}
        self._routed: dict[int, _Routed] = {}  # by request id

    def add(self, replica: int, capacity: int, max_sequences: int, *, has_checkpoints: bool = False) -> None:
        """`capacity` is that of its largest tier, in tokens. It has room for `max_sequences`, running or waiting."""
        # With a `recent` of 0, a new replica would get every new conversation until it had caught up.
        recent = min((load.recent for load in self._loads.values()), default=0)
        self._loads[replica] = _ReplicaLoad(capacity, max_sequences, recent, has_checkpoints)
        self._loads = dict(sorted(self._loads.items()))  # ties go to the lowest number, whichever was up first
        self.prefixes.add_replica(replica, capacity)

    def adopt(self, replica: int, holdings: Holdings, now: float) -> None:
        """Learn what a replica has restored from its disk."""
        for stops in holdings.paths:
            self.prefixes.insert(stops, replica)
        self.leases.adopt(replica, holdings, now)

    def retire(self, replica: int) -> None:
        """Send it no more requests. Those that it has go on."""
        self._loads[replica].max_sequences = 0

    def is_idle(self, replica: int) -> bool:
        return not self._loads[replica].sequences

    def remove(self, replica: int) -> list[int]:
        """Forget all about a replica. Returns the ids of the requests that were on it."""
        del self._loads[replica]
        self.prefixes.remove_replica(replica)
        self.keys.remove_replica(replica)
        self.leases.release(replica=replica)
        lost = [id for id, routed in self._routed.items() if routed.replica == replica]
        for id in lost:
            del self._routed[id]
        return lost

    def flush(self) -> None:
        """Call this when every replica's cache is flushed."""
        self.prefixes = PrefixIndex()
        self.keys = KeyIndex()
        self.leases.release()
        for replica, load in self._loads.items():
            self.prefixes.add_replica(replica, load.capacity)
        for routed in self._routed.values():
            routed.path = None  # requests that are under way lease nothing

    def replica_of(self, id: int) -> int | None:
        routed = self._routed.get(id)
        return routed.replica if routed else None

    def choose(self, request: Request, path: PromptPath, now: float) -> RouteDecision:
        """There must be a replica that is not retired."""
        candidates = self._with_room()
        lease = self.leases.find(path, request.breakpoints[-1].position, now) if request.breakpoints else None
        if lease:
            candidates = self._bound_by(lease, candidates)

        matches = self.prefixes.find(path)
        hits = {replica: match.position for match in matches for replica in members(match.holders)}
        deepest = matches[0] if matches else None
        hit_weight, home = self._worth_of(deepest)
        hinted = self._hinted(request, hits)
        working_sets = self.prefixes.working_sets(matches)
        fair_share = _TOLERANCE * sum([load.recent for load in self._loads.values()]) / len(self._loads)

        def cost(replica: int) -> tuple[float, float]:
            load = self._loads[replica]
            is_home = contains(home, replica)
            tokens: float = load.queued + _SEQUENCE_TOKENS * load.sequences
            tokens -= hit_weight * hits.get(replica, 0)
            # The fuller a replica is, the warmer are the tokens that this prompt would evict.
            fullness = (working_sets[replica] + path.num_tokens / 2) / load.capacity
            tokens += _SAVING_WEIGHT * path.num_tokens * fullness**2
            is_hinted = replica == hinted
            is_idle_home = (is_home or is_hinted) and not load.sequences  # no conversation is sent away from there
            if load.recent > fair_share and not is_idle_home:
                tokens += _EXCESS_WEIGHT * (load.recent - fair_share)
            if is_home:
                tokens -= _HOME_TOKENS
            if is_hinted:
                tokens -= _KEY_TOKENS
            return tokens, load.recent

        replica = min(candidates, key=cost)
        return RouteDecision(replica, hits.get(replica, 0), deepest, lease)

    def route(self, requests: list[Request], now: float) -> int:
        """Choose for the requests of one job, which share their prompt, and count them as sent."""
        first = requests[0]
        path = path_of(first)
        replica, hit, match, lease = self.choose(first, path, now)
        if match:
            self.prefixes.add_fork(match.name)
        if lease:
            lease.reads += 1
        if first.store:
            self.prefixes.insert(path.stops_with(first.checkpoints), replica)
            self.keys.insert(first, replica)

        fading = 1 - 1 / (_MEMORY_REQUESTS * len(self._loads))
        for load in self._loads.values():
            load.recent *= fading
        to_prefill = path.num_tokens - hit
        load = self._loads[replica]
        load.recent += path.num_tokens
        load.sequences += len(requests)
        load.queued += to_prefill
        self._routed[first.id] = _Routed(first, path, replica, to_prefill)
        for request in requests[1:]:
            self._routed[request.id] = _Routed(request, None, replica, 0)
        return replica

    def observe(self, event: Event, now: float) -> None:
        routed = self._routed[event.id]
        if isinstance(event, Admitted):
            routed.usage = event.usage
            self._note_leases(routed, now)
        elif isinstance(event, Sampled):
            if routed.path or routed.queued:  # this is its first token
                self._end_prefill(routed, now)
        elif isinstance(event, Finished):
            self._end_prefill(routed, now)
            self._loads[routed.replica].sequences -= 1
            del self._routed[event.id]

    def _with_room(self) -> list[int]:
        """The replicas whose queue is not full, or else all that are not retired."""
        loads = self._loads.items()
        with_room = [replica for replica, load in loads if load.sequences < load.max_sequences]
        return with_room or [replica for replica, load in loads if load.max_sequences]

    def _bound_by(self, lease: LeasedPrefix, candidates: list[int]) -> list[int]:
        holders = lease.holders
        bound = [replica for replica in candidates if contains(holders, replica)]
        is_hot = lease.reads >= HOT_FORKS * holders.bit_count()
        if is_hot and all(self._loads[replica].sequences >= BUSY_SEQUENCES for replica in bound):
            return candidates
        return bound or candidates

    def _hinted(self, request: Request, hits: dict[int, int]) -> int | None:
        """The replica that last had the request's key, unless another has more of its prompt."""
        replica = self.keys.find(request)
        if replica is None or hits.get(replica, 0) < max(hits.values(), default=0):
            return None
        return replica

    def _worth_of(self, deepest: ReplicaMatch | None) -> tuple[float, ReplicaSet]:
        """What each cached token of a prompt with this match saves, and the prompt's home."""
        if deepest is None:
            return _SAVING_WEIGHT, 0
        forks = self.prefixes.forks(deepest.name)
        is_hot = forks >= HOT_FORKS * deepest.holders.bit_count()
        if is_hot:
            return _SAVING_WEIGHT / forks, 0
        return _SAVING_WEIGHT, deepest.holders

    def _end_prefill(self, routed: _Routed, now: float) -> None:
        self._note_leases(routed, now)  # a second time, since a TTL runs from when the KV is there
        self._loads[routed.replica].queued -= routed.queued
        routed.path = None
        routed.queued = 0

    def _note_leases(self, routed: _Routed, now: float) -> None:
        """Note the leases that a bill proves: the one that was read, and each breakpoint up to the last one written."""
        if not (routed.path and routed.usage):
            return
        read = routed.usage.cache_read_input_tokens
        if read:
            self.leases.renew(routed.path, read, routed.replica, None, now)
        if not routed.request.store:
            return
        kept = read + routed.usage.cache_creation_input_tokens
        # No checkpoint can be taken behind the read, so a breakpoint there can only renew an entry.
        creates_from = read if self._loads[routed.replica].has_checkpoints else 0
        for point in routed.request.breakpoints:
            if point.position > kept:
                continue
            if point.position >= creates_from or self.leases.is_held(routed.path, point.position, routed.replica, now):
                self.leases.renew(routed.path, point.position, routed.replica, point.ttl, now)
