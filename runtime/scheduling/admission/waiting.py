"""The queue of requests that have no row, and who is admitted next.

Tenants take turns: the one with the fewest running requests goes first, and among equals the one that was served
longest ago. Within a tenant, `lpm` gives a request a head start that grows with its cached prefix but stays under
`MAX_HEAD_START_S`, so that no request is ranked behind one that came that much later. `fcfs` gives none.
"""

import heapq
import math
from collections.abc import Container, Iterator, KeysView, Mapping
from itertools import count, islice

from radix.cache import RadixCache
from runtime.scheduling.state import Ticket

MAX_HEAD_START_S = 10.0
_HALF_HEAD_START_TOKENS = 1024  # the hit that earns half of the greatest head start
_MAX_RANKED = 1024  # of each tenant's requests, only this many of the oldest are ranked


class WaitingQueue:
    def __init__(self, cache: RadixCache, *, by_prefix: bool) -> None:
        self._cache = cache
        self.by_prefix = by_prefix
        self._queues: dict[str, dict[int, Ticket]] = {}  # by tenant: the retracted, then the others as they arrived
        self._rankings: dict[str, list[Ticket]] = {}  # by tenant, kept until its queue or the tree changes
        self._places: dict[str, int] = {}  # by tenant: its place in the line of tenants
        self._next_place = count()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __contains__(self, ticket: Ticket) -> bool:
        return self._queues.get(ticket.request.tenant, {}).get(ticket.request.id) is ticket

    @property
    def tenants(self) -> KeysView[str]:
        return self._queues.keys()

    def add(self, ticket: Ticket) -> None:
        request = ticket.request
        if request.tenant not in self._queues:
            self._places[request.tenant] = next(self._next_place)
        queue = self._queues.setdefault(request.tenant, {})
        if ticket.admitted:
            self._queues[request.tenant] = {request.id: ticket} | queue
        else:
            queue[request.id] = ticket
        self._rankings.pop(request.tenant, None)

    def remove(self, ticket: Ticket) -> None:
        tenant = ticket.request.tenant
        del self._queues[tenant][ticket.request.id]
        if not self._queues[tenant]:
            del self._queues[tenant]
            del self._places[tenant]
        self._rankings.pop(tenant, None)

    def send_to_back(self, tenant: str) -> None:
        """A tenant has had its turn."""
        if tenant in self._queues:
            self._places[tenant] = next(self._next_place)

    def rerank(self) -> None:
        """Call this when the tree has gained tokens."""
        self._rankings.clear()

    def to_shed(self, newcomer: Ticket) -> Ticket:
        """Whom a full queue refuses: the newcomer, unless another tenant has a larger share of it."""
        longest = max(self._queues.values(), key=len, default={})
        own_share = len(self._queues.get(newcomer.request.tenant, ())) + 1
        if len(longest) > own_share:
            for ticket in reversed(longest.values()):
                if not ticket.admitted:  # one that has begun its reply is never refused
                    return ticket
        return newcomer

    def candidates(self, num_running: Mapping[str, int], closed: Container[str]) -> Iterator[Ticket]:
        """In the order of admission. As it goes, the caller may remove each, count it as running, or close a tenant."""
        rankings = {tenant: iter(self._ranking(tenant)) for tenant in self._queues if tenant not in closed}
        turns: list[tuple[int, int, str, Ticket]] = []  # a heap, with each tenant's next request

        def enter_next(tenant: str) -> None:
            ticket = next(rankings[tenant], None)
            if ticket and tenant not in closed:
                heapq.heappush(turns, (num_running[tenant], self._places[tenant], tenant, ticket))

        for tenant in rankings:
            enter_next(tenant)
        while turns:
            _, _, tenant, ticket = heapq.heappop(turns)
            yield ticket
            enter_next(tenant)

    def _ranking(self, tenant: str) -> list[Ticket]:
        if tenant not in self._rankings:
            tickets = list(islice(self._queues[tenant].values(), _MAX_RANKED))
            if self.by_prefix and len(tickets) > 1:
                tickets.sort(key=self._rank)
            self._rankings[tenant] = tickets
        return self._rankings[tenant]

    def _rank(self, ticket: Ticket) -> tuple[float, float]:
        """Those that were retracted or passed come first, by turn. Others count as earlier by their head start."""
        if ticket.admitted or ticket.was_passed:
            return ticket.turn, 0.0
        hit = self._cache.peek(ticket.key, ticket.claim.scope).length
        head_start_s = MAX_HEAD_START_S * hit / (hit + _HALF_HEAD_START_TOKENS)
        return math.inf, ticket.arrival - head_start_s
