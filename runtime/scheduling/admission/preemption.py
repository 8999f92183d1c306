"""Preemption: which running requests must give way to one that has waited for a row or for memory.

- Those of a tenant that runs at least two more than the waiter's tenant. Long replies would keep theirs for minutes.
- Those whose turn came after the waiter's. They were let past because it did not fit yet, and must not keep it out.

Nobody gives way in vain: only if that lets the waiter start, and no more of them than it takes.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain

from radix.cache import RadixCache, is_kept_by_lease
from radix.sequence import held_nodes, num_own_slots
from radix.tree.nodes import Node, ancestry
from runtime.scheduling.state import HEADROOM_TOKENS, RunningRequest, Ticket

GRACE_S = 1.0  # they get this long to end by themselves, while nobody else is let past


def who_gives_way(
    waiter: Ticket, missing_slots: int, runs: Collection[RunningRequest], cache: RadixCache
) -> list[RunningRequest]:
    """Runs whose retraction frees a row and `missing_slots`, or none. `runs` has the oldest first."""
    chosen = []
    holds: Counter[Node] = Counter()  # those of the chosen
    for run in _must_yield(waiter, runs):
        chosen.append(run)
        missing_slots -= num_own_slots(run.sequence) + HEADROOM_TOKENS
        for node in chain.from_iterable(map(ancestry, held_nodes(run.sequence))):
            holds[node] += 1
            if holds[node] == node.ref_count and not is_kept_by_lease(cache, node):
                missing_slots -= node.length
        # With all runs gone, only copies can hold memory, and those end by themselves.
        if missing_slots <= 0 or len(chosen) == len(runs):
            return chosen
    return []


def _must_yield(waiter: Ticket, runs: Collection[RunningRequest]) -> Iterator[RunningRequest]:
    """The newest first."""
    own_tenant = waiter.request.tenant
    num_running = Counter(run.ticket.request.tenant for run in runs)
    num_own = num_running[own_tenant]
    num_own_earlier = sum(run.ticket.request.tenant == own_tenant and run.ticket.turn < waiter.turn for run in runs)
    for run in reversed(list(runs)):
        tenant = run.ticket.request.tenant
        is_later = run.ticket.turn > waiter.turn
        if tenant == own_tenant:
            must_yield = is_later
        elif is_later:
            must_yield = num_running[tenant] > num_own_earlier  # a tenant with no larger share passed by right
        else:
            must_yield = num_running[tenant] >= num_own + 2
        if must_yield:
            num_running[tenant] -= 1
            yield run
