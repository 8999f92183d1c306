"""The prompt-cache contract in the plainest terms: a dict of chained hashes, with no tree, slots or bookkeeping.

It was written from the rules, not from `radix`, and shares no code with it. Everything is recounted on each call.
"""

import hashlib
from typing import NamedTuple

BLOCK = 16
SECONDS = {"5m": 300, "1h": 3600}


class Bill(NamedTuple):
    read: int
    written_1h: int
    written_5m: int
    plain: int


class Lease(NamedTuple):
    ttl: str
    deadline: float
    path: tuple[str, ...]  # the name of each block up to the entry


def chain(tokens, tenant, namespace, public_length):
    names = [repr(namespace)]
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        owner = None if start < public_length else tenant
        names.append(hashlib.sha256(repr((names[-1], tokens[start : start + BLOCK], owner)).encode()).hexdigest())
    return tuple(names[1:])


class Oracle:
    def __init__(self, *, min_tokens, budget, quotas):
        self.min_tokens, self.budget, self.quotas = min_tokens, budget, quotas
        self.leases = {}  # (entry's name, holder) -> Lease
        self.refused = False  # of the latest bill

    def expire(self, now):
        self.leases = {key: lease for key, lease in self.leases.items() if now < lease.deadline}

    def release(self, tenant):
        self.leases = {key: lease for key, lease in self.leases.items() if key[1] != tenant}

    def flush(self):
        self.leases = {}

    def leased_blocks(self, tenant=None):
        return {name for key, lease in self.leases.items() if tenant in (None, key[1]) for name in lease.path}

    def bill(self, tokens, breakpoints, *, tenant, now, namespace=""):
        self.expire(now)
        points = [(point.position // BLOCK, point) for point in breakpoints]  # positions are in blocks from here on
        points = [(end, point) for end, point in points if end and end * BLOCK >= self.min_tokens]
        public = max((end for end, point in points if point.scope == "global"), default=0)
        path = chain(tokens, tenant, namespace, public * BLOCK)

        entries = {}  # the longest TTL of each live entry that some breakpoint can see
        for (name, _), lease in self.leases.items():
            if name in path:
                end = path.index(name) + 1
                if any(point.lookback_from // BLOCK <= end <= last for last, point in points):
                    entries[end] = max(entries.get(end, "5m"), lease.ttl, key=SECONDS.get)
        deepest = max(entries, default=0)
        deepest_1h = max((end for end, ttl in entries.items() if ttl == "1h"), default=0)

        for count in range(len(points), -1, -1):
            granted = points[:count]
            upgrades = any(point.ttl == "1h" and end > deepest_1h for end, point in granted)
            a = deepest_1h if upgrades else deepest
            b = max([a] + [end for end, point in granted if point.ttl == "1h"])
            c = max([b] + [end for end, _ in granted])
            if not granted or (self._fits_budget(path, a, c, public) and self._fits_quota(path[:c], tenant)):
                break
        self.refused = count < len(points)

        if a and self._fits_quota(path[:a], tenant):
            self._hold(path[:a], tenant, entries[a], now)
        for end, point in granted:
            self._hold(path[:end], tenant, point.ttl, now)
        return Bill(a * BLOCK, (b - a) * BLOCK, (c - b) * BLOCK, len(tokens) - c * BLOCK)

    def _fits_budget(self, path, read, end, public):
        leased = self.leased_blocks()
        new = [index for index in range(read, end) if index < public or path[index] not in leased]
        return (len(leased) + len(new)) * BLOCK <= self.budget

    def _fits_quota(self, path, tenant):
        return len(self.leased_blocks(tenant) | set(path)) * BLOCK <= self.quotas.get(tenant, float("inf"))

    def _hold(self, path, tenant, ttl, now):
        if held := self.leases.get((path[-1], tenant)):
            ttl = max(ttl, held.ttl, key=SECONDS.get)
        self.leases[path[-1], tenant] = Lease(ttl, now + SECONDS[ttl], path)
