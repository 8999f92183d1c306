"""Who is admitted next.

Tenants take turns: the one with the fewest running requests goes first. Within a tenant, `lpm` gives a request a
head start that grows with its cached prefix but stays under `MAX_HEAD_START_S`, so that no request is ever passed
by one that came that much later. `fcfs` gives none.
"""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice

from radix.cache import RadixCache
from runtime.scheduling.state import Ticket

MAX_HEAD_START_S = 10.0
MAX_UNFAIR_WAIT_S = 1.0
_HALF_HEAD_START_TOKENS = 1024  # the hit that earns half of it
_WINDOW = 1024  # of each tenant's requests, only so many of the oldest are ranked


class WaitingQueue:
    def __init__(self, cache: RadixCache, *, by_prefix: bool) -> None:
        self._cache = cache
        self._by_prefix = by_prefix
        self._tenants: dict[str, dict[int, Ticket]] = {}  # each in order of arrival, the retracted first
        self._rankings: dict[str, list[Ticket]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._tenants.values()))

    def add(self, ticket: Ticket) -> None:
        tenant, entry = ticket.request.tenant, {ticket.request.id: ticket}
        if ticket.admitted:
            self._tenants[tenant] = entry | self._tenants.get(tenant, {})
        else:
            self._tenants.setdefault(tenant, {}).update(entry)
        self._rankings.pop(tenant, None)

    def remove(self, ticket: Ticket) -> None:
        tenant = ticket.request.tenant
        del self._tenants[tenant][ticket.request.id]
        if not self._tenants[tenant]:
            del self._tenants[tenant]
        self._rankings.pop(tenant, None)

    def rerank(self) -> None:
        """Call this when the tree has gained tokens."""
        self._rankings.clear()

    def to_shed(self, newcomer: Ticket) -> Ticket:
        """Whom a full queue refuses: the newcomer, unless another tenant has a larger share of it."""
        largest = max(self._tenants.values(), key=len, default={})
        if len(largest) > len(self._tenants.get(newcomer.request.tenant, ())) + 1:
            return next((ticket for ticket in reversed(largest.values()) if not ticket.admitted), newcomer)
        return newcomer

    def overdue(self, num_running: Mapping[str, int], now: float) -> Ticket | None:
        """A request that has waited too long while some tenant runs at least two more than its own does."""
        most = max(num_running.values(), default=0)
        firsts = (next(iter(each.values())) for tenant, each in self._tenants.items() if num_running[tenant] + 1 < most)
        return next((ticket for ticket in firsts if now - ticket.arrival >= MAX_UNFAIR_WAIT_S), None)

    def candidates(self, num_running: Mapping[str, int]) -> Iterator[Ticket]:
        """In the order of admission. The caller may remove each, and update `num_running`, as it goes."""
        turns = []
        for tenant in self._tenants:
            tickets = iter(self._ranking(tenant))
            ticket = next(tickets)
            turns.append((num_running[tenant], ticket.arrival, tenant, ticket, tickets))
        heapq.heapify(turns)
        while turns:
            _, _, tenant, ticket, tickets = heapq.heappop(turns)
            yield ticket
            if following := next(tickets, None):
                heapq.heappush(turns, (num_running[tenant], following.arrival, tenant, following, tickets))

    def _ranking(self, tenant: str) -> list[Ticket]:
        if tenant not in self._rankings:
            tickets = list(islice(self._tenants[tenant].values(), _WINDOW))
            if self._by_prefix and len(tickets) > 1:
                tickets.sort(key=self._rank)
            self._rankings[tenant] = tickets
        return self._rankings[tenant]

    def _rank(self, ticket: Ticket) -> tuple[bool, float]:
        hit = self._cache.peek(ticket.key, ticket.claim.scope).length
        return not ticket.admitted, ticket.arrival - MAX_HEAD_START_S * hit / (hit + _HALF_HEAD_START_TOKENS)
