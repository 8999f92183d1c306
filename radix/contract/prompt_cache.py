"""The prompt-cache contract: which breakpoints are granted, and what a prompt is billed.

- Grant, then bill: a breakpoint is written only if the budget and the quota have room for it now. Nobody waits.
- A bill depends on leases alone, never on what the cache happens to hold.
- A request's claim goes through `claim` (queued), `admit` (billed), `publish` (as its KV is committed) and `close`.
- If the cache has checkpoints, every entry has one, whose slots count against the budget and the quota like tokens.
  A new window is reserved in full. Once it is leased, it may count for less; see `Leases.charged`.

docs/get-hits.md has the rules. An *entry* is a breakpoint that was written, and whose lease has not ended.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from radix.cache import RadixCache, checkpoint_size, latest_resume
from radix.contract.billing import Breakpoint, Shortfall, Usage, effective, public_length
from radix.contract.budget import Budget
from radix.contract.claims import Claim, OwedCheckpoints
from radix.contract.entries import Entries, covers, deepest_readable, entries_on, is_within_lookback, usage_of
from radix.contract.leases import Leases, StoredLease
from radix.invariants import require
from radix.sequence import Sequence, fill
from radix.tokens import DEFAULT_SCOPE, WIDTH, Scope, Tokens, pack
from radix.tree.checkpoints import STATES_PER_SEQUENCE, is_lost
from radix.tree.nodes import Node, find_hit, walk
from radix.ttl import TTL


class _Quote(NamedTuple):
    usage: Usage
    entries: Entries  # those that its breakpoints can reach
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
        if budget_tokens is None:
            budget_tokens = cache.capacity // 2
        if not 0 <= budget_tokens <= cache.capacity:
            raise ValueError(f"budget_tokens must be between 0 and the capacity, {cache.capacity}")
        if not 0 < ttl_scale < math.inf:
            raise ValueError(f"ttl_scale must be a positive number, not {ttl_scale}")
        self.leases = Leases(cache.index, ttl_scale)  # a durable tier follows their deadlines
        self.budget = Budget(self.leases, budget_tokens, quotas or {})
        self.open_claims: dict[Claim, None] = {}  # those that have breakpoints, the oldest first
        self._index = cache.index
        self._working_slots = STATES_PER_SEQUENCE * cache.checkpoint_slots  # what a sequence needs beside its tokens

    @property
    def budget_tokens(self) -> int:
        """The most tokens that may be leased: the number that was set, or fewer while there is no room to keep them."""
        return self.budget.tokens

    @budget_tokens.setter
    def budget_tokens(self, tokens: int) -> None:
        self.budget.configured = tokens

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
            checkpoints = owed_checkpoints(self, claim, now, store=True).all
            max_hit = latest_resume(self.cache, claim.key, claim.scope, checkpoints) if checkpoints else None
            with self.cache.open(claim.key, claim.scope, max_hit=max_hit) as sequence:
                if self.cache.checkpoint_slots:
                    fill(sequence, checkpoints, wanted=[len(sequence.tokens), sequence.fork])
                else:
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
        claim = self._new_claim(tokens, breakpoints, tenant, namespace)
        return self._quote(claim, store=store).usage

    def claim(
        self, tokens: Tokens, breakpoints: Iterable[Breakpoint], tenant: str, namespace: str, now: float
    ) -> Claim:
        """Call this when a request is queued. It holds the entry that it would read, but renews nothing."""
        claim = self._new_claim(tokens, breakpoints, tenant, namespace)
        self.expire(now)
        if not claim.breakpoints:
            return claim
        self.open_claims[claim] = None
        quote = self._quote(claim)
        read = quote.usage.cache_read_input_tokens
        if read:
            claim.held_entry = {read: quote.entries[read]}
            # Waiting must not add to a tenant's quota, so the tenant pays for this pin only if it paid already.
            self._secure(claim, read, checkpoints=[read], charged=self._unpaid(claim, read) <= 0)
        return claim

    def admit(self, claim: Claim, now: float, *, store: bool = True) -> Usage:
        """Fix the bill, renew what is read, and reserve what is to be written."""
        if claim.breakpoints and claim not in self.open_claims:
            raise ValueError("this claim is closed, or belongs to another PromptCache; make a new one")
        self.expire(now)
        quote = self._quote(claim, store=store)
        claim.held_entry = {}
        claim.writes = quote.writes
        claim.leased_to = 0
        self._renew_what_is_read(claim, quote, store=store)
        self._secure(claim, min(quote.leased, claim.write_end))
        return quote.usage

    def publish(self, claim: Claim, sequence: Sequence, now: float) -> None:
        """Lease the granted breakpoints whose KV is in the tree. Call this after each commit.

        Each call renews the earlier ones too, so that all TTLs run from when the whole prompt is computed.
        """
        self._require_own(claim)
        self.expire(now)
        if sequence.flushed:  # its KV will never be in the tree
            self.close(claim)
            return
        computed = [point for point in claim.writes if point.position <= sequence.committed]
        if computed and find_hit(self._index.root, claim.key, claim.scope)[1] < computed[-1].position:
            raise ValueError("the claim's tokens are not cached; pass the open sequence with its tokens and its scope")
        if self._index.checkpoints:
            for point in computed:
                if not self._checkpoint_at(claim, point.position):
                    raise ValueError(f"the sequence has no checkpoint at {point.position}; each write needs one")
        for point in computed:
            self.leases.renew(claim.key, claim.scope, point.position, point.ttl)
        if computed:
            claim.leased_to = max(claim.leased_to, computed[-1].position)
            leased = [point.position for point in claim.writes if point.position <= claim.leased_to]
            self._secure(claim, max(claim.leased_to, claim.pinned_to), checkpoints=leased)
        if sequence.committed >= len(claim.key) // WIDTH:
            self.close(claim)

    def close(self, claim: Claim) -> None:
        """Give up whatever a claim still holds or reserves. Closing twice is harmless."""
        self._require_own(claim)
        claim.writes = ()
        self._secure(claim, 0)
        self.open_claims.pop(claim, None)

    def expire(self, now: float) -> None:
        """End the leases that are due. Every call that takes `now` does this too."""
        self.leases.advance(now)

    def release(self, tenant: str) -> int:
        """End a tenant's leases early. Returns how many."""
        return self.leases.release(tenant)

    def flush(self) -> None:
        """End all leases and forget all KV. Requests that are under way lease nothing."""
        self.leases.release(None)
        for claim in self.open_claims:
            claim.held_entry = {}
            claim.writes = ()
            self._secure(claim, 0)
        self.cache.flush()

    def check(self) -> None:
        """Raise AssertionError if an invariant of the contract or of the cache is broken."""
        self.cache.check()
        self.leases.check()
        self.budget.check(sum(claim.reserved for claim in self.open_claims))
        require(self.open_claims or len(self.leases) or not self._index.pinned, "a pin belongs to a lease or a claim")

    # Claims

    def _require_own(self, claim: Claim) -> None:
        """A closed claim holds nothing, so it can do no harm anywhere."""
        if (claim.pinned or claim.writes) and claim not in self.open_claims:
            raise ValueError("this claim belongs to another PromptCache")

    def _new_claim(self, tokens: Tokens, breakpoints: Iterable[Breakpoint], tenant: str, namespace: str) -> Claim:
        key = pack(tokens)
        num_tokens = len(key) // WIDTH
        at_most = num_tokens - 1 if self.cache.checkpoint_slots else None
        points = effective(breakpoints, num_tokens, self.min_cacheable_tokens, at_most=at_most)
        return Claim(key, points, Scope(tenant, namespace, public_length(points)))

    def _slots_of_checkpoints(self, positions: Iterable[int]) -> int:
        return sum(checkpoint_size(self.cache, position) for position in positions)

    def _checkpoint_at(self, claim: Claim, position: int) -> Node | None:
        checkpoints = self._index.checkpoints
        return checkpoints.at(self._index.root, claim.key, claim.scope, position) if checkpoints else None

    def _renew_what_is_read(self, claim: Claim, quote: _Quote, *, store: bool) -> None:
        points = claim.breakpoints if store else ()
        for position, ttl in self._renewals(points, quote.entries, quote.usage.cache_read_input_tokens):
            if self._unpaid(claim, position) <= self.budget.quota_left(claim.scope.tenant):
                self.leases.renew(claim.key, claim.scope, position, ttl)

    def _renewals(self, points: tuple[Breakpoint, ...], entries: Entries, read: int) -> list[tuple[int, TTL]]:
        """The entry that is read, and the breakpoints up to there, which become entries for free.

        With checkpoints they only renew: a new entry would need a checkpoint behind where the request resumes.
        """
        if not read:
            return []
        behind = [point for point in points if point.position <= read and covers(entries, point.position, point.ttl)]
        if self.cache.checkpoint_slots:
            behind = [point for point in behind if point.position in entries]
        return [(read, entries[read])] + [(point.position, point.ttl) for point in behind]

    def _secure(self, claim: Claim, position: int, *, checkpoints: Iterable[int] = (), charged: bool = True) -> None:
        """Pin the claim's path up to `position`, and these checkpoints. Reserve the rest of what it writes."""
        tenant = claim.scope.tenant
        payer = tenant if charged else None
        paths = [(claim.key, claim.scope, position)] if position else []
        if self.cache.checkpoint_slots:
            paths += [self.leases.path(claim.key, claim.scope, each) for each in checkpoints]
        old_pins = claim.pinned
        claim.pinned = [(self._index.pin(*path, payer), payer) for path in paths]
        claim.pinned_to = position
        for pin in old_pins:  # the new pins came first, so that no path was ever without one
            self._index.unpin(*pin)

        reserved = 0
        if claim.writes:
            reserved = claim.write_end - position + self._slots_of_checkpoints(claim.unleased_writes)
        if reserved != claim.reserved:
            self.budget.reserve(tenant, reserved - claim.reserved)
            claim.reserved = reserved

    # Quotes: none of these has an effect

    def _quote(self, claim: Claim, *, store: bool = True) -> _Quote:
        """What a claim would read, write and be billed now."""
        points = claim.breakpoints
        num_tokens = len(claim.key) // WIDTH
        if not points:
            return _Quote(Usage(0, 0, 0, num_tokens), {}, (), 0)
        path, length = walk(self._index.root, claim.key[: points[-1].position * WIDTH], claim.scope)
        live = entries_on(path, length, claim.held_entry, self._index.checkpoints)
        reachable = {position: ttl for position, ttl in live.items() if is_within_lookback(position, points)}
        leased = _leased_length(path, length)

        # Give up breakpoints from the last one on, until what is left to write fits.
        shortfalls: list[Shortfall] = []
        granted = points if store else ()
        while True:
            read = deepest_readable(reachable, granted)
            writes = tuple(point for point in granted if point.position > read)
            refusal = self._refusal(claim, reachable, read, writes, leased) if writes else None
            if not refusal:
                break
            if not shortfalls:
                shortfalls.append(refusal)
            granted = granted[:-1]
        if max(reachable, default=0) > read:
            shortfalls.append("ttl_changed")
        if max(live, default=0) > max(reachable, default=0):
            shortfalls.append("beyond_lookback")
        return _Quote(usage_of(num_tokens, read, writes, shortfalls), reachable, writes, leased)

    def _refusal(
        self, claim: Claim, entries: Entries, read: int, writes: tuple[Breakpoint, ...], leased: int
    ) -> Shortfall | None:
        """Why leases for these writes do not fit, if they do not."""
        write_end = writes[-1].position
        for_checkpoints = self._slots_of_checkpoints({point.position for point in writes})

        def cost(counted_already: int) -> int:
            counted_already = min(counted_already, write_end)
            # Public tokens beyond the read count as new, or a refusal would tell whether somebody has leased them.
            unread_public = max(min(counted_already, claim.scope.public_length) - read, 0)
            return write_end - counted_already + unread_public + for_checkpoints

        renewed = {position for position, _ in self._renewals(claim.breakpoints, entries, read)}
        for_renewals = sum(self._unpaid_checkpoint(claim, position) for position in renewed)
        if cost(self._paid_for(claim)) + for_renewals > self.budget.quota_left(claim.scope.tenant):
            return "over_quota"
        if cost(leased) > self.budget.left:
            return "over_budget"
        # A budget in a tier says nothing of the device, where the prompt and its checkpoints must fit all at once.
        on_device = len(claim.key) // WIDTH + self._working_slots + for_checkpoints
        if for_checkpoints and self._index.leases_spill and on_device > self.cache.capacity:
            return "over_budget"
        return None

    def _unpaid(self, claim: Claim, position: int) -> int:
        """What a lease on an entry that is there would add to the tenant's quota. It may be negative."""
        unpaid = position - self._paid_for(claim)
        for_checkpoint = self._unpaid_checkpoint(claim, position)
        return max(unpaid, 0) + for_checkpoint if for_checkpoint else unpaid

    def _unpaid_checkpoint(self, claim: Claim, position: int) -> int:
        """The slots of an entry's checkpoint, unless they count against the tenant's quota already."""
        checkpoint = self._checkpoint_at(claim, position)
        is_unpaid = checkpoint and claim.scope.tenant not in (checkpoint.pins or ())
        return checkpoint_size(self.cache, position) if is_unpaid else 0

    def _paid_for(self, claim: Claim) -> int:
        """How much of the claim's path counts against its tenant's quota already."""
        path, length = walk(self._index.root, claim.key, claim.scope)
        paid = [node for node in path if node.pins and claim.scope.tenant in node.pins]
        return _leased_length(paid, length)


def _leased_length(path: list[Node], length: int) -> int:
    """How many of the first `length` tokens of a path are pinned."""
    return max((min(node.end, length) for node in path if node.pins), default=0)


# For radixserve's own packages. These are functions, so that the public class does not have to keep them for ever.


def restore_leases(contract: PromptCache, leases: Iterable[StoredLease], now: float) -> None:
    """Take up the live leases of an earlier run. They were paid for, so today's budget and quotas end none of them."""
    contract.expire(now)
    for key, scope, ttl, deadline in sorted(leases, key=lambda lease: lease.deadline):
        if deadline > now:
            contract.leases.resume(key, scope, len(key) // WIDTH, ttl, deadline)
    contract.budget.allow_restored(contract._index.pinned)


def add_working_slots(contract: PromptCache, count: int) -> None:
    """A sequence may need so many more slots while it runs, so its leased checkpoints must leave room for them."""
    contract._working_slots += count


def set_quotas(contract: PromptCache, quotas: Mapping[str, int]) -> None:
    """No lease ends early. A tenant that is now over its quota gets no grant or renewal until enough have expired."""
    contract.budget.set_quotas(quotas)


def owed_checkpoints(contract: PromptCache, claim: Claim, now: float, *, store: bool) -> OwedCheckpoints:
    """Where a claim would need checkpoints, if it were admitted now."""
    if not contract.cache.checkpoint_slots or not claim.breakpoints or not store:
        return OwedCheckpoints()
    contract.expire(now)
    quote = contract._quote(claim)
    read = quote.usage.cache_read_input_tokens
    checkpoint = contract._checkpoint_at(claim, read)
    lost = frozenset([read] if checkpoint and is_lost(checkpoint) else [])
    return OwedCheckpoints(frozenset(point.position for point in quote.writes), lost)
