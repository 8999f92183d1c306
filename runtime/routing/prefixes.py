"""What a router remembers: which replicas were sent which prefixes, and which hold leases on them. No tokens are kept.

- A *name* is a chained hash of a prefix, its owners and its namespace, so a router shares just what a tree would.
- Prompts are named every `SEGMENT_TOKENS`, and every block in their last segment. So a long prompt takes few names,
  and yet the next turn of a chat is told from its neighbours by a single block.
- A replica's names cover at most so many tokens as it can hold, and the least recently used go first, as there.
- A token is as *warm* as 1 when it is used, and cools with every prompt. A replica's sum is its working set.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from radix.contract.prompt_cache import PromptCache
from radix.hashing import SEGMENT_TOKENS, SegmentChain
from radix.tokens import BLOCK_TOKENS, WIDTH, Scope
from radix.tree.nodes import ancestry, descendants
from radix.ttl import TTL, TTL_S

_COOLING_PROMPTS = 16  # for each replica: so many leave a token 1/e as warm

Name: TypeAlias = bytes
ReplicaSet: TypeAlias = int  # bit i stands for replica i


def members(replicas: ReplicaSet) -> Iterator[int]:
    while replicas:
        yield (index := replicas.bit_length() - 1)
        replicas ^= 1 << index


class PromptPath(SegmentChain):
    """The names of one prompt. A public prefix is named only as a whole, since that is how it can be hit."""

    def __init__(self, key: bytes, scope: Scope) -> None:
        super().__init__(key, scope)
        self.scope = scope
        self.num_tokens = len(key) // WIDTH
        public = scope.public_length
        segment_ends = range(0, self.num_tokens + 1, SEGMENT_TOKENS)
        self.stops = [(public, self.name(public))] if public else []
        self.stops += [(end, name) for end, name in zip(segment_ends, self.links, strict=True) if end > public]
        self.stops += self.blocks_after(max(segment_ends[-1], public))

    def blocks_after(self, start: int) -> list[tuple[int, Name]]:
        """The blocks from `start` to the end of its segment."""
        end = min(start - start % SEGMENT_TOKENS + SEGMENT_TOKENS, self.num_tokens)
        return [(position, self.name(position)) for position in range(start + BLOCK_TOKENS, end + 1, BLOCK_TOKENS)]


class ReplicaMatch(NamedTuple):
    position: int
    name: Name
    holders: ReplicaSet


class Holdings(NamedTuple):
    """What a replica has when it starts, which is what its disk tier kept."""

    paths: list[list[tuple[int, Name]]]  # the stops of each
    leases: list[tuple[Name, Name, str, TTL, float]]  # name, anchor, tenant, TTL, and the seconds that are left


def holdings_of(contract: PromptCache, now: float) -> Holdings:
    holdings = Holdings([], [])
    for node in descendants(contract._index.root):
        if node.children and not node.entries:
            continue
        nodes = list(ancestry(node))[::-1]
        public = max((each.end for each in nodes if each.owner[1] is None), default=0)
        path = PromptPath(b"".join(each.key for each in nodes), Scope(node.owner[1] or "", node.owner[0], public))
        if not node.children:
            holdings.paths.append(path.stops)
        for tenant, ttl in node.entries or ():
            left_s = contract._leases.deadline(node, tenant, ttl) - now
            holdings.leases.append((path.name(node.end), path.anchor(node.end), tenant, ttl, left_s))
    return holdings


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[Name, ReplicaSet] = {}
        self._forks: Counter[Name] = Counter()
        self._names: dict[int, OrderedDict[Name, tuple[int, float]]] = {}  # oldest first: (own tokens, last use)
        self._room: dict[int, int] = {}
        self._warm: dict[int, float] = {}
        self._clock = 0.0

    def __len__(self) -> int:
        return len(self._holders)

    def add_replica(self, replica: int, capacity: int) -> None:
        self._names[replica], self._room[replica], self._warm[replica] = OrderedDict(), capacity, 0.0

    def remove_replica(self, replica: int) -> None:
        for name in self._names.pop(replica):
            self._drop(name, replica)
        del self._room[replica], self._warm[replica]

    def find(self, path: PromptPath) -> list[ReplicaMatch]:
        """The deepest first. Each replica is among the holders of at most one: its own deepest."""
        holders, stops = self._holders, path.stops
        count = 0
        while count < len(stops) and stops[count][1] in holders:
            count += 1
        stops = stops[:count]
        if count < len(path.stops) and (count or not path.scope.public_length):
            stops += path.blocks_after(stops[-1][0] if stops else 0)
        matches, seen = [], 0
        for position, name in reversed(stops):
            if new := holders.get(name, 0) & ~seen:
                matches.append(ReplicaMatch(position, name, new))
                seen |= new
        return matches

    def forks(self, name: Name) -> int:
        """How many prompts matched just this far. A chat moves on, so it adds one; a shared prefix gets many."""
        return self._forks[name]

    def add_fork(self, name: Name) -> None:
        self._forks[name] += 1

    def working_sets(self, matches: list[ReplicaMatch]) -> dict[int, float]:
        """Each replica's warm tokens, without those of the prompt that has these matches."""
        warm = dict(self._warm)
        for position, name, holders in matches:
            for replica in members(holders):
                own = position * math.exp(self._names[replica][name][1] - self._clock)
                warm[replica] = max(warm[replica] - own, 0)
        return warm

    def insert(self, stops: list[tuple[int, Name]], replica: int) -> None:
        tick = 1 / (_COOLING_PROMPTS * len(self._names))
        now, cooling = self._clock + tick, math.exp(-tick)
        self._clock, self._warm = now, {each: warm * cooling for each, warm in self._warm.items()}
        names, holders, bit = self._names[replica], self._holders, 1 << replica
        room, warm = self._room[replica], self._warm[replica]
        for index in reversed(range(len(stops))):  # so that a prefix outlives what follows it
            position, name = stops[index]
            if name in names:
                size, used = names.pop(name)
                warm -= size * math.exp(used - now)
            else:
                size = position - (stops[index - 1][0] if index else 0)
                holders[name] = holders.get(name, 0) | bit
                room -= size
            names[name] = size, now
            warm += size
        while room < 0:
            name, (size, used) = names.popitem(last=False)
            self._drop(name, replica)
            room += size
            warm -= size * math.exp(used - now)
        self._room[replica], self._warm[replica] = room, warm

    def _drop(self, name: Name, replica: int) -> None:
        if rest := self._holders[name] & ~(1 << replica):
            self._holders[name] = rest
        else:
            del self._holders[name]
            self._forks.pop(name, None)


class Lease:
    """An entry, on however many replicas it is leased."""

    __slots__ = ("anchor", "name", "reads", "terms")

    def __init__(self, name: Name, anchor: Name) -> None:
        self.name = name
        self.anchor = anchor
        self.terms: Counter[tuple[int, TTL]] = Counter()  # how many tenants hold it, by replica and TTL
        self.reads = 0

    @property
    def holders(self) -> ReplicaSet:
        return sum({1 << replica for replica, _ in self.terms})


class _Term(NamedTuple):
    replica: int
    tenant: str
    ttl: TTL


class LeaseIndex:
    """It holds only what replicas have granted, so their budgets bound it."""

    def __init__(self, ttl_scale: float) -> None:
        self._ttl_scale = ttl_scale
        self._segments: dict[Name, dict[Name, Lease]] = {}  # by anchor, then by name
        self._deadlines: dict[TTL, OrderedDict[tuple[Lease, _Term], float]] = {ttl: OrderedDict() for ttl in TTL_S}

    def __len__(self) -> int:
        return sum(map(len, self._deadlines.values()))

    def find(self, path: PromptPath, limit: int, now: float) -> Lease | None:
        """The deepest live one that ends at or before `limit`."""
        self._expire(now)
        for start in reversed(range(0, limit, SEGMENT_TOKENS)):
            if leases := self._segments.get(path.anchor(start + 1)):
                for position in range(min(start + SEGMENT_TOKENS, limit), start, -BLOCK_TOKENS):
                    if lease := leases.get(path.name(position)):
                        return lease
        return None

    def renew(self, path: PromptPath, position: int, replica: int, ttl: TTL | None, now: float) -> None:
        """With no `ttl`, as after a read, the entry keeps the longest that it has on this replica."""
        self._expire(now)
        lease = self._lease(path.name(position), path.anchor(position))
        ttl = ttl or ("1h" if (replica, "1h") in lease.terms else "5m")
        self._extend(lease, _Term(replica, path.scope.tenant, ttl), now + TTL_S[ttl] * self._ttl_scale)

    def adopt(self, replica: int, holdings: Holdings, now: float) -> None:
        for name, anchor, tenant, ttl, left_s in holdings.leases:
            self._extend(self._lease(name, anchor), _Term(replica, tenant, ttl), now + left_s)
        for ttl, deadlines in self._deadlines.items():
            self._deadlines[ttl] = OrderedDict(sorted(deadlines.items(), key=lambda item: item[1]))

    def release(self, *, tenant: str | None = None, replica: int | None = None) -> None:
        for deadlines in self._deadlines.values():
            for lease, term in list(deadlines):
                if tenant in (term.tenant, None) and replica in (term.replica, None):
                    self._end(lease, term)

    def _lease(self, name: Name, anchor: Name) -> Lease:
        return self._segments.setdefault(anchor, {}).setdefault(name, Lease(name, anchor))

    def _extend(self, lease: Lease, term: _Term, deadline: float) -> None:
        if (lease, term) not in self._deadlines[term.ttl]:
            lease.terms[term.replica, term.ttl] += 1
        self._deadlines[term.ttl][lease, term] = deadline
        self._deadlines[term.ttl].move_to_end((lease, term))

    def _expire(self, now: float) -> None:
        for deadlines in self._deadlines.values():
            while deadlines and deadlines[oldest := next(iter(deadlines))] <= now:
                self._end(*oldest)

    def _end(self, lease: Lease, term: _Term) -> None:
        del self._deadlines[term.ttl][lease, term]
        lease.terms[held := (term.replica, term.ttl)] -= 1
        if not lease.terms[held]:
            del lease.terms[held]
        if not lease.terms:
            del self._segments[lease.anchor][lease.name]
            if not self._segments[lease.anchor]:
                del self._segments[lease.anchor]
