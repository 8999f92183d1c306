"""What a trace would be billed: places markers as a client would, and sends each prompt through the contract."""

from collections.abc import Iterator

from radix.cache import RadixCache
from radix.contract.billing import MAX_BREAKPOINTS, Breakpoint, Usage
from radix.contract.prompt_cache import PromptCache
from radix.tree.checkpoints import STATES_PER_SEQUENCE
from radix.ttl import TTL
from runtime.analysis.sizes.model_costs import CheckpointShape
from runtime.analysis.traces.item import TraceItem
from runtime.analysis.traces.trace import Trace


def place_markers(trace: Trace, ttl: TTL) -> list[tuple[Breakpoint, ...]]:
    """Mark each prompt as a client would that knows its own traffic.

    The markers are at the prompt's end, where it branches off earlier prompts, and where later ones will branch off it.
    The client does not know whether anything comes back in time, so it always pays for the whole write.
    """
    markers = []
    next_uses = (uses for uses, visit in zip(trace.next_uses(), trace.visits, strict=True) if visit.is_prompt)
    for item, pieces, known, uses in zip(trace.items, trace.pieces, trace.known(), next_uses, strict=True):
        is_used_again = uses < len(trace.items)
        shared = int(trace.sizes[pieces] @ is_used_again)
        public = item.scope.public_length
        # A trace cannot tell how much of a partial block comes back.
        ends = {position - position % trace.grain for position in (known, shared, item.num_tokens)}
        points = [Breakpoint(public, ttl, "global")] if public else []
        points += [Breakpoint(end, ttl) for end in sorted(ends) if end > public]
        markers.append(tuple(points))
    return markers


def costs(trace: Trace, capacity: int, ttl: TTL, shape: CheckpointShape) -> Iterator[float]:
    """In tokens of plain input, with the server's default budget for leases. The prompts must be in order of time."""
    longest = trace.longest + (MAX_BREAKPOINTS + STATES_PER_SEQUENCE) * shape.slots
    everything = trace.distinct_tokens + len(trace.items) * MAX_BREAKPOINTS * shape.slots
    budget = min(capacity // 2, everything + longest)
    cache = RadixCache(budget + longest, checkpoint_slots=shape.slots, window=shape.window)
    contract = PromptCache(cache, min_cacheable_tokens=trace.min_cacheable_tokens, budget_tokens=budget)
    for index, (item, markers) in enumerate(zip(trace.items, place_markers(trace, ttl), strict=True)):
        yield bill(contract, item, trace.tokens(index), markers).cost()


def bill(contract: PromptCache, item: TraceItem, tokens: bytes, markers: tuple[Breakpoint, ...]) -> Usage:
    """Send one request of a trace through the contract. One that is not stored only reads."""
    tenant, namespace, _ = item.scope
    now = item.time_s or 0
    if item.store:
        return contract.bill(tokens, markers, now=now, tenant=tenant, namespace=namespace)
    return contract.probe(tokens, markers, now=now, tenant=tenant, namespace=namespace, store=False)
