"""Who holds the memory of a cache, together with what their leases are charged."""

from dataclasses import dataclass

from radix.contract.prompt_cache import PromptCache
from radix.views.memory import MemoryView, memory_view


@dataclass(frozen=True, slots=True)
class Memory:
    view: MemoryView
    leased: int  # what leases take of the budget; a tenant is told 0
    leased_by: dict[str, int]  # what they take of each tenant's quota
    budget_tokens: int


def memory_of(contract: PromptCache, tenant: str | None, reply_opener: bytes) -> Memory:
    """As far as `tenant` may see it, or with None all of it."""
    index = contract.cache.index
    payers = [payer for payer, count in index.pinned_by.items() if payer and count and tenant in (payer, None)]
    return Memory(
        view=memory_view(index.root, index.panes, contract.cache.capacity, tenant, reply_opener),
        leased=contract.leases.charged() if tenant is None else 0,
        leased_by={payer: contract.leases.charged(payer) for payer in payers},
        budget_tokens=contract.budget_tokens,
    )
