"""How many tokens may be under lease: the budget for all tenants together, and each tenant's quota.

- `leased + reserved <= budget`, and likewise for each quota. A grant is *reserved* until its KV is published.
- A limit may fall below what is leased, as when a disk fills up. No lease ends for that; nothing more is granted.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from radix.contract.leases import Leases
from radix.invariants import require


class Budget:
    def __init__(self, leases: Leases, tokens: int, quotas: Mapping[str, int]) -> None:
        self.configured = tokens
        # A tier that keeps the leases sets this. Given the configured budget, it says how many it can keep now.
        self.keepable: Callable[[int], int] = lambda configured: configured
        self._leases = leases
        self._quotas = dict(quotas)
        self._reserved = 0
        self._reserved_by: Counter[str] = Counter()

        # Only `check` needs these two.
        self._restored = 0  # tokens that an earlier run had leased, which may be more than today's budget
        self._excess: dict[str, float] = {}  # by tenant: how far it was over its quota when that was last changed

    @property
    def tokens(self) -> int:
        return min(self.configured, self.keepable(self.configured))

    @property
    def left(self) -> int:
        return self.tokens - self._leases.charged() - self._reserved

    def quota_left(self, tenant: str) -> float:
        return self._quotas.get(tenant, math.inf) - self._leases.charged(tenant) - self._reserved_by[tenant]

    def reserve(self, tenant: str, tokens: int) -> None:
        """A negative number gives tokens back."""
        self._reserved += tokens
        self._reserved_by[tenant] += tokens

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        self._quotas = dict(quotas)
        self._excess = {tenant: max(-self.quota_left(tenant), 0) for tenant in quotas}

    def allow_restored(self, tokens: int) -> None:
        """So many tokens were leased by an earlier run, under other limits."""
        self._restored = tokens
        self.set_quotas(self._quotas)

    def check(self, reserved_by_claims: int) -> None:
        is_counted = self._reserved == self._reserved_by.total() == reserved_by_claims
        require(is_counted, "the count of reserved tokens is right")
        granted = self._leases.charged() + self._reserved
        require(granted <= max(self.configured, self._restored), "leases and reservations fit in the budget")
        for tenant in self._quotas:
            require(self.quota_left(tenant) + self._excess.get(tenant, 0) >= 0, "each tenant keeps to its quota")
