"""How many tokens may be under lease at once."""

from runtime.errors import ConfigError
from runtime.scheduling.step import Limits


def lease_budget(wanted: int | None, limits: Limits, tier_tokens: int | None) -> int:
    """Check `--lease-budget-tokens`, or choose it. `tier_tokens` is the size of the tier that keeps leases, if any."""
    if tier_tokens:
        return _budget_in_tier(wanted, tier_tokens)
    # Leases on the device must leave room for one longest sequence, or they could block it for good.
    most = limits.capacity - limits.longest_sequence_slots
    if wanted is None:
        return min(limits.capacity // 2, most)
    if wanted > most:
        raise ConfigError(
            f"--lease-budget-tokens {wanted} leaves no room for a sequence of {limits.context_length} tokens in a "
            f"pool of {limits.capacity}; use at most {most}, or raise --max-total-tokens, or lower --context-length"
        )
    return wanted


def _budget_in_tier(wanted: int | None, tier_tokens: int) -> int:
    if wanted is None:
        return tier_tokens // 2
    if wanted > tier_tokens:
        raise ConfigError(f"--lease-budget-tokens {wanted} exceeds the largest tier; use at most {tier_tokens}")
    return wanted
