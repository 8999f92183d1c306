"""The prompt-cache contract in the plainest terms: a dict of chained hashes, with no tree, slots or bookkeeping.

It follows the rules in docs/get-hits.md and shares no code with `radix`. Everything is recounted on each call.
With checkpoints, an entry also takes that many names that no other entry has; before a window is full, fewer.
"""

import functools
import hashlib
from typing import NamedTuple

BLOCK = 16
SECONDS = {"5m": 300, "1h": 3600}


class Bill(NamedTuple):
    read: int
    written_1h: int
    written_5m: int
    plain: int


def floor(position):
    return position // BLOCK * BLOCK


@functools.lru_cache(256)
def chain(tokens, tenant, namespace, public_length):
    """A name for each prefix. Leases that part ways inside a block share tokens, so the chain goes token by token."""
    names = [namespace]
    for index, token in enumerate(tokens):
        owner = None if index < public_length else tenant
        names.append(hashlib.sha256(repr((names[-1], token, owner)).encode()).hexdigest())
    return tuple(names[1:])


class Oracle:
    def __init__(self, *, min_tokens, budget, quotas, checkpoint_slots=0, window=0):
        self.window = window
        self.checkpoint_slots = checkpoint_slots
        self.min_tokens = min_tokens
        self.budget = budget
        self.quotas = quotas
        self.deadlines = {}  # (the entry's name, holder, ttl) -> deadline
        self.paths = {}  # the entry's name -> the names of all its prefixes
        self.refused = False  # the latest bill wrote less than it asked to

    def expire(self, now):
        """This makes a new dict, so a bill on a shallow copy of the oracle leaves the original as it was."""
        self.deadlines = {lease: deadline for lease, deadline in self.deadlines.items() if now < deadline}

    def release(self, tenant):
        self.deadlines = {lease: deadline for lease, deadline in self.deadlines.items() if lease[1] != tenant}

    def flush(self):
        self.deadlines = {}

    def leased(self, tenant=None):
        paths = [self.paths[name] for name, holder, _ in self.deadlines if tenant in (None, holder)]
        return set().union(*paths, *map(self._checkpoint, paths))

    def position(self, point, tokens):
        return floor(min(point.position, len(tokens) - 1 if self.checkpoint_slots else len(tokens)))

    def bill(self, tokens, breakpoints, *, tenant, now, namespace=""):
        self.expire(now)
        points = [(self.position(point, tokens), point) for point in breakpoints]
        points = [(end, point) for end, point in points if end >= self.min_tokens]
        public = max((end for end, point in points if point.scope == "global"), default=0)
        path = chain(tokens, tenant, namespace, public)

        entries = {}  # the longest TTL of each live entry that some breakpoint can see
        for name, _, ttl in self.deadlines:
            end = len(self.paths[name])
            if name in path and any(min(floor(point.lookback_from), last) <= end <= last for last, point in points):
                entries[end] = max(entries.get(end, "5m"), ttl, key=SECONDS.get)
        deepest = max(entries, default=0)
        deepest_1h = max((end for end, ttl in entries.items() if ttl == "1h"), default=0)

        # Grant as many breakpoints as fit. A, B and C are those of the bill in the docs.
        for count in range(len(points), -1, -1):
            granted = points[:count]
            upgrades = any(point.ttl == "1h" and end > deepest_1h for end, point in granted)
            a = deepest_1h if upgrades else deepest
            b = max([a] + [end for end, point in granted if point.ttl == "1h"])
            c = max([b] + [end for end, _ in granted])
            # A write's checkpoint always counts as new. Those of the entries that it renews count once.
            written = {name for end, _ in granted if end > a for name in self._checkpoint(path[:end])}
            renewed = [end for end in {a, *dict(granted)} if end in entries and end <= a]
            names = {*path[:c], *(name for end in renewed for name in self._checkpoint(path[:end]))}
            if c == a or self._fits(names, tenant, always_new={*path[a : min(c, public)], *written}):
                break
        self.refused = count < len(points)

        wanted = [(a, entries[a])] if a else []
        wanted += [(end, point.ttl) for end, point in granted if end > a or end in entries or not self.checkpoint_slots]
        for end, ttl in wanted:
            if self._fits({*path[:end], *self._checkpoint(path[:end])}, tenant):
                self.paths[path[end - 1]] = path[:end]
                self.deadlines[path[end - 1], tenant, ttl] = now + SECONDS[ttl]
        return Bill(a, b - a, c - b, len(tokens) - c)

    def leased_slots(self, tenant=None):
        """What the leases really keep. Windows that overlap have the same slots."""
        if not self.window:
            return len(self.leased(tenant))
        paths = [self.paths[name] for name, holder, _ in self.deadlines if tenant in (None, holder)]
        in_windows = {name for path in paths for name in path[-self.window :]}
        return len(set().union(*paths)) + len(in_windows) * self.checkpoint_slots // self.window

    def _checkpoint(self, path):
        size = self.checkpoint_slots
        if len(path) < self.window:
            size = size // self.window * len(path)
        return {(path[-1], index) for index in range(size)}

    def _fits(self, path, tenant, always_new=()):
        limits = [(None, self.budget), (tenant, self.quotas.get(tenant, float("inf")))]
        return all(
            self.leased_slots(holder) + len(set(path) - self.leased(holder) | set(always_new)) <= limit
            for holder, limit in limits
        )
