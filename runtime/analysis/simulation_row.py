"""What `simulate` finds for one capacity and one policy."""

from dataclasses import dataclass

from runtime.analysis.timed import Timing


@dataclass(frozen=True, kw_only=True)
class SimulationRow:
    capacity: int
    policy: str
    hit_rate: float  # 0 to 1, weighted by the prompts' tokens
    capacity_gb: float | None = None
    bill: dict[str, float] | None = None  # by markers (none, 5m, 1h), as a share of the bill with none
    timing: Timing | None = None
    routing: str | None = None  # with replicas: prefix, round-robin or pooled
    suggested: bool | None = None  # True in the row of a sweep that gives 95% of the possible hits
