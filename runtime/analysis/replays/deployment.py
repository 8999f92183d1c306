"""The settings of `simulate --timed`: the speeds, the tiers and the replicas of the simulated server."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self, TypeAlias, get_args

from runtime.errors import ConfigError

if TYPE_CHECKING:
    from runtime.front.log_format import LoggedServer

Routing: TypeAlias = Literal["prefix", "round-robin", "pooled"]

_MAX_REPLICAS = 4096
MOST_LOGGED_ROWS = 2**16  # a replay sets memory aside for each


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The server that a timed replay imagines. What is left out is as on a log's own server, or a round figure."""

    markers: Literal["trace", "none", "5m", "1h"] = "trace"
    """The trace's own markers, none, or those of a client that marks every prompt with this TTL."""
    load: float = 1.0
    """Requests arrive so many times as fast as in the trace."""
    step_ms: float | None = None
    """The time of a step, apart from that of its tokens. Default: what fits a log's times, or 25."""
    tokens_per_s: float | None = None
    """How fast a step gets through its tokens. Default: what fits a log's times, or 100,000."""
    chunked_prefill_size: int | None = None
    """The most tokens in one step. Default: as on a log's server, or 8,192."""
    max_running_requests: int | None = None
    """The most requests that run at once. Default: as on a log's server, or 256."""
    host_cache_tokens: int = 0
    """The size of the tier in host memory. Default: none."""
    host_tokens_per_s: float = 1_000_000.0
    """How fast that tier is read or written."""
    disk_cache_tokens: int = 0
    """The size of the tier on disk. Default: none."""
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
            if name in ("markers", "routing") or value is None:
                continue
            is_absent_tier = name.endswith("cache_tokens") and value == 0
            if not (0 < value < math.inf or is_absent_tier):
                raise ConfigError(f"--{name.replace('_', '-')} must be a positive number, not {value}")

    def completed(self, server: "LoggedServer | None", speeds: tuple[float, float] | None) -> Self:
        """With a value for each setting that was left out. The methods below need those."""
        step_ms, tokens_per_s = speeds or (25.0, 100_000.0)
        return replace(
            self,
            step_ms=self.step_ms or step_ms,
            tokens_per_s=self.tokens_per_s or tokens_per_s,
            chunked_prefill_size=self.chunked_prefill_size or (server.step_tokens if server else 8192),
            max_running_requests=self.max_running_requests
            or (min(server.max_rows, MOST_LOGGED_ROWS) if server else 256),
        )

    @property
    def has_logged_pace(self) -> bool:
        """Whether it leaves the speeds and the load as they were on a log's server."""
        return self.step_ms is None and self.tokens_per_s is None and self.load == 1

    @property
    def speeds(self) -> tuple[float, float]:
        assert self.step_ms and self.tokens_per_s
        return self.step_ms, self.tokens_per_s

    def step_s(self, num_tokens: float) -> float:
        step_ms, tokens_per_s = self.speeds
        return step_ms / 1000 + num_tokens / tokens_per_s

    def pooled(self) -> Self:
        """One server with the memory and the speed of all the replicas."""
        assert self.tokens_per_s and self.chunked_prefill_size and self.max_running_requests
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
