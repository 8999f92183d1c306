"""The prompt-cache contract: which breakpoints are granted, and what a prompt is billed.

- Grant, then bill: `leased + reserved <= budget`, and likewise for each tenant's quota. Nobody waits for budget.
- A bill depends on leases alone, never on what the cache happens to hold.
- A request's claim goes through `claim` (queued), `admit` (billed), `publish` (as its KV is committed) and `close`.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from radix.cache import RadixCache, Sequence
from radix.contract.billing import Breakpoint, Shortfall, Usage, effective, public_length
from radix.contract.leases import Leases
from radix.tokens import DEFAULT_SCOPE, WIDTH, Scope, Tokens, pack
from radix.tree.nodes import Node, walk
from radix.ttl import TTL


class Claim:
    """One request's stake in the contract."""

    __slots__ = ("breakpoints", "entry", "key", "pin", "reserved", "scope", "writes")

    def __init__(self, key: bytes, breakpoints: tuple[Breakpoint, ...], scope: Scope) -> None:
        self.key = key
        self.breakpoints = breakpoints
        self.scope = scope
        self.entry: dict[int, TTL] = {}  # what it may read although that expires while it is queued
        self.writes: tuple[Breakpoint, ...] = ()  # granted, and leased as their KV is published
        self.pin: tuple[Node, str | None] | None = None  # keeps the part of its path that is in the budget already
        self.reserved = 0  # budget set aside for the rest


class _Quote(NamedTuple):
    usage: Usage
    entries: dict[int, TTL]  # the live ones within reach, by position
    writes: tuple[Breakpoint, ...]
    leased: int  # how much of the path is in the budget already


class PromptCache:
    """Breakpoints, TTLs and bills on top of a `RadixCache`. Time is an argument, in seconds on any steady clock."""

    def __init__(
        self,
        cache: RadixCache,
        *,
        min_cacheable_tokens: int = 1024,
        budget_tokens: int | None = None,
        quotas: Mapping[str, int] | None = None,
        ttl_scale: float = 1.0,
    ) -> None:
        self.cache = cache
        self.min_cacheable_tokens = min_cacheable_tokens
        self.budget_tokens = cache.capacity // 2 if budget_tokens is None else budget_tokens
        if not 0 <= self.budget_tokens <= cache.capacity:
            raise ValueError(f"budget_tokens must be between 0 and the capacity, {cache.capacity}")
        if not 0 < ttl_scale < float("inf"):
            raise ValueError(f"ttl_scale must be a positive number, not {ttl_scale}")
        self._quotas = dict(quotas or {})
        self._index = cache._index
        self._leases = Leases(cache._index, ttl_scale)
        self._claims: dict[Claim, None] = {}  # the open ones that have breakpoints
        self._reserved = 0
        self._reserved_by: Counter[str] = Counter()

    def bill(
        self,
        tokens: Tokens,
        breakpoints: Iterable[Breakpoint] = (),
        *,
        now: float,
        tenant: str = DEFAULT_SCOPE.tenant,
        namespace: str = "",
    ) -> Usage:
        """Take one whole request, as if its KV were computed at once, and return its bill."""
        claim = self.claim(tokens, breakpoints, tenant, namespace, now)
        try:
            with self.cache.open(claim.key, claim.scope) as sequence:
                sequence.grow()
                usage = self.admit(claim, now)
                sequence.commit()
                self.publish(claim, sequence, now)
                return usage
        finally:
            self.close(claim)

    def probe(
        self,
        tokens: Tokens,
        breakpoints: Iterable[Breakpoint] = (),
        *,
        now: float,
        tenant: str = DEFAULT_SCOPE.tenant,
        namespace: str = "",
        store: bool = True,
    ) -> Usage:
        """The bill that a request would get, with no effect. One that does not `store` can only read."""
        self.expire(now)
        return self._quote(self._draft(tokens, breakpoints, tenant, namespace), store=store).usage

    def expire(self, now: float) -> None:
        """End the leases that are due. Every call that takes `now` does this too."""
        self._leases.advance(now)

    def release(self, tenant: str) -> int:
        """End a tenant's leases early. Returns how many."""
        return self._leases.release(tenant)

    def flush(self) -> None:
        """End all leases and forget all KV. Requests that are under way lease nothing."""
        self._leases.release(None)
        for claim in self._claims:
            claim.entry, claim.writes = {}, ()
            self._secure(claim, 0)
        self.cache.flush()

    def check(self) -> None:
        """Raise AssertionError if an invariant of the contract or of the cache is broken."""
        self.cache.check()
        self._leases.check()
        assert self._reserved == self._reserved_by.total() == sum(claim.reserved for claim in self._claims)
        assert self._budget_left() >= 0 and all(self._quota_left(tenant) >= 0 for tenant in self._quotas)
        assert self._claims or len(self._leases) or not self._index.pinned, "a pin has outlived its holder"

    def _draft(self, tokens: Tokens, breakpoints: Iterable[Breakpoint], tenant: str, namespace: str) -> Claim:
        key = pack(tokens)
        points = effective(breakpoints, len(key) // WIDTH, self.min_cacheable_tokens)
        return Claim(key, points, Scope(tenant, namespace, public_length(points)))

    def claim(
        self, tokens: Tokens, breakpoints: Iterable[Breakpoint], tenant: str, namespace: str, now: float
    ) -> Claim:
        """A queued request holds the entry that it would read, but renews nothing."""
        claim = self._draft(tokens, breakpoints, tenant, namespace)
        if claim.breakpoints:
            self.expire(now)
            self._claims[claim] = None
            quote = self._quote(claim)
            if read := quote.usage.cache_read_input_tokens:
                claim.entry = {read: quote.entries[read]}
                self._secure(claim, read, charged=self._paid_for(claim) >= read)
        return claim

    def admit(self, claim: Claim, now: float, *, store: bool = True) -> Usage:
        """Fix the bill, renew what is read, and reserve what is to be written."""
        self.expire(now)
        usage, entries, writes, leased = self._quote(claim, store=store)
        read = usage.cache_read_input_tokens
        claim.entry, claim.writes = {}, writes
        renewals = [(read, entries[read])] if read else []
        renewals += [(point.position, point.ttl) for point in claim.breakpoints if store and point.position <= read]
        for position, ttl in renewals:
            affordable = position - self._paid_for(claim) <= self._quota_left(claim.scope.tenant)
            if affordable and _covers(entries, position, ttl):
                self._leases.renew(claim.key, claim.scope, position, ttl)
        self._secure(claim, min(leased, writes[-1].position) if writes else 0)
        return usage

    def publish(self, claim: Claim, sequence: Sequence, now: float) -> None:
        """Lease the granted breakpoints whose KV is in the tree. Their clocks start anew until the prompt's all is."""
        self.expire(now)
        if done := [point for point in claim.writes if point.position <= sequence.committed]:
            for point in done:
                self._leases.renew(claim.key, claim.scope, point.position, point.ttl)
            self._secure(claim, max(done[-1].position, claim.writes[-1].position - claim.reserved))
        if sequence.committed >= len(claim.key) // WIDTH:
            self.close(claim)

    def close(self, claim: Claim) -> None:
        claim.writes = ()
        self._secure(claim, 0)
        self._claims.pop(claim, None)

    def _restore(self, key: bytes, scope: Scope, ttl: TTL, deadline: float, now: float) -> None:
        """Take up a lease from an earlier run, if it is still live and today's budget and quota have room."""
        self.expire(now)
        end = len(key) // WIDTH
        path, _ = walk(self._index.root, key, scope)
        leased = max((min(node.end, end) for node in path if node.pins), default=0)
        if deadline > now and not self._refusal(Claim(key, (), scope), end, end, leased):
            self._leases.renew(key, scope, end, ttl, deadline)

    def _secure(self, claim: Claim, position: int, *, charged: bool = True) -> None:
        """Pin the claim's path up to `position`, and reserve from there to its last write."""
        before, payer = claim.pin, claim.scope.tenant if charged else None
        claim.pin = (self._index.pin(claim.key, claim.scope, position, payer), payer) if position else None
        if before:
            self._index.unpin(*before)
        if change := (claim.writes[-1].position - position if claim.writes else 0) - claim.reserved:
            claim.reserved += change
            self._reserved += change
            self._reserved_by[claim.scope.tenant] += change

    def _quote(self, claim: Claim, *, store: bool = True) -> _Quote:
        points, total = claim.breakpoints, len(claim.key) // WIDTH
        if not points:
            return _Quote(Usage(0, 0, 0, total), {}, (), 0)
        path, length = walk(self._index.root, claim.key[: points[-1].position * WIDTH], claim.scope)
        live = dict(claim.entry)
        for node in path:
            if node.entries and node.end <= length and live.get(node.end) != "1h":
                live[node.end] = "1h" if any(ttl == "1h" for _, ttl in node.entries) else "5m"
        entries = {
            position: ttl
            for position, ttl in live.items()
            if any(point.lookback_from <= position <= point.position for point in points)
        }
        leased = max((min(node.end, length) for node in path if node.pins), default=0)

        shortfalls: list[Shortfall] = []
        granted = points if store else ()
        while True:
            read = _deepest_readable(entries, granted)
            writes = tuple(point for point in granted if point.position > read)
            if not writes or not (refusal := self._refusal(claim, read, writes[-1].position, leased)):
                break
            shortfalls = shortfalls or [refusal]
            granted = granted[:-1]
        if max(entries, default=0) > read:
            shortfalls.append("ttl_changed")
        if max(live, default=0) > max(entries, default=0):
            shortfalls.append("beyond_lookback")

        end_1h = max([read, *(point.position for point in writes if point.ttl == "1h")])
        end = writes[-1].position if writes else read
        return _Quote(Usage(read, end_1h - read, end - end_1h, total - end, tuple(shortfalls)), entries, writes, leased)

    def _refusal(self, claim: Claim, read: int, end: int, leased: int) -> Shortfall | None:
        def cost(covered: int) -> int:
            # Public tokens beyond the read count as new, or a refusal would tell whether somebody has leased them.
            covered = min(covered, end)
            return end - covered + max(min(covered, claim.scope.public_length) - read, 0)

        if cost(self._paid_for(claim)) > self._quota_left(claim.scope.tenant):
            return "over_quota"
        return "over_budget" if cost(leased) > self._budget_left() else None

    def _paid_for(self, claim: Claim) -> int:
        """How much of the claim's path counts against its tenant's quota already."""
        path, length = walk(self._index.root, claim.key, claim.scope)
        tenant = claim.scope.tenant
        return max((min(node.end, length) for node in path if node.pins and tenant in node.pins), default=0)

    def _budget_left(self) -> int:
        return self.budget_tokens - self._index.pinned - self._reserved

    def _quota_left(self, tenant: str) -> float:
        return self._quotas.get(tenant, float("inf")) - self._index.pinned_by[tenant] - self._reserved_by[tenant]


def _covers(entries: dict[int, TTL], position: int, ttl: TTL) -> bool:
    return any(end >= position and held in (ttl, "1h") for end, held in entries.items())


def _deepest_readable(entries: dict[int, TTL], granted: tuple[Breakpoint, ...]) -> int:
    """A 5m entry is no read for a caller who is about to get an hour: that would give the hour away."""
    upgrading = any(point.ttl == "1h" and not _covers(entries, point.position, "1h") for point in granted)
    return max((end for end, ttl in entries.items() if ttl == "1h" or not upgrading), default=0)
