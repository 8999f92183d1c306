"""The settings of `simulate --timed`: the speeds, the tiers and the replicas of the simulated server."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias, get_args

from runtime.errors import ConfigError

Routing: TypeAlias = Literal["prefix", "round-robin", "pooled"]

_MAX_REPLICAS = 4096


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The server that a timed replay imagines. The default speeds are round figures, not measurements."""

    markers: Literal["trace", "none", "5m", "1h"] = "trace"
    """The trace's own markers, none, or those of a client that marks every prompt with this TTL."""
    load: float = 1.0
    """Requests arrive so many times as fast as in the trace."""
    step_ms: float = 25.0
    """The time of a step, apart from that of its tokens."""
    tokens_per_s: float = 100_000.0
    """How fast a step gets through its tokens."""
    chunked_prefill_size: int = 8192
    """The most tokens in one step."""
    max_running_requests: int = 256
    """The most requests that run at once."""
    host_cache_tokens: int = 0
    """The size of the tier in host memory."""
    host_tokens_per_s: float = 1_000_000.0
    """How fast that tier is read or written."""
    disk_cache_tokens: int = 0
    """The size of the tier on disk."""
    disk_tokens_per_s: float = 200_000.0
    """How fast that tier is read or written."""
    replicas: int = 1
    """Divide the capacity and the tiers among so many replicas, each as fast as one server."""
    routing: Literal["all", "prefix", "round-robin", "pooled"] = "all"
    """With replicas: the server's policy, round-robin, one pooled cache of the same size, or all three."""

    @property
    def routings(self) -> tuple[Routing | None, ...]:
        if self.replicas == 1:
            return (None,)
        return get_args(Routing) if self.routing == "all" else (self.routing,)

    def __post_init__(self) -> None:
        if self.markers not in ("trace", "none", "5m", "1h"):
            raise ConfigError(f"--markers must be trace, none, 5m or 1h, not {self.markers!r}")
        if self.routing not in ("all", *get_args(Routing)):
            raise ConfigError(f"--routing must be all, {', '.join(get_args(Routing))}, not {self.routing!r}")
        if self.replicas not in range(1, _MAX_REPLICAS + 1):
            raise ConfigError(f"--replicas must be between 1 and {_MAX_REPLICAS}, not {self.replicas}")
        for name, value in vars(self).items():
            if name in ("markers", "routing"):
                continue
            is_absent_tier = name.endswith("cache_tokens") and value == 0
            if not (0 < value < math.inf or is_absent_tier):
                raise ConfigError(f"--{name.replace('_', '-')} must be a positive number, not {value}")

    def pooled(self) -> Self:
        """One server with the memory and the speed of all the replicas."""
        return replace(
            self,
            replicas=1,
            tokens_per_s=self.tokens_per_s * self.replicas,
            chunked_prefill_size=self.chunked_prefill_size * self.replicas,
            max_running_requests=self.max_running_requests * self.replicas,
            host_tokens_per_s=self.host_tokens_per_s * self.replicas,
            disk_tokens_per_s=self.disk_tokens_per_s * self.replicas,
        )

    def divided(self) -> Self:
        """With tiers of the size that each replica gets."""
        return replace(
            self,
            host_cache_tokens=self.host_cache_tokens // self.replicas,
            disk_cache_tokens=self.disk_cache_tokens // self.replicas,
        )
