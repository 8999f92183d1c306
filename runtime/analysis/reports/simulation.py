"""The result of `simulate`, and how it shows itself."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runtime.analysis.replays.logged_server import Observed
from runtime.analysis.replays.sweep import ENOUGH_SHARE
from runtime.analysis.replays.timed import Timing
from runtime.analysis.reports.tables import Report, table
from runtime.analysis.traces.times import describe_span

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class SimulationRow:
    """The result for one capacity and one policy."""

    capacity: int
    policy: str
    hit_rate: float  # 0 to 1, weighted by the prompts' tokens
    capacity_gb: float | None = None
    bill: dict[str, float] | None = None  # by markers (none, 5m, 1h), as a share of the bill with none
    timing: Timing | None = None
    routing: str | None = None  # with replicas: prefix, round-robin or pooled
    suggested: bool | None = None  # True in the row of a sweep that gives 95% of the possible hits


@dataclass(frozen=True, kw_only=True, repr=False)
class Simulation(Report):
    rows: list[SimulationRow]
    ceiling: float  # the hit rate with unlimited memory
    num_requests: int
    num_tokens: int
    distinct_tokens: int  # the capacity that holds every prompt
    notes: list[str]  # what was odd about the file
    span_s: float | None = None  # from the first request to the last
    is_sweep: bool = False
    server: Observed | None = None  # of a log
    speeds: tuple[float, float] | None = None  # a step's ms and the tokens in a second, if a log's times gave either

    @property
    def suggested(self) -> SimulationRow | None:
        """In a sweep, the least capacity that gives 95% of the possible hits."""
        return next((row for row in self.rows if row.suggested), None)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Hit rate against capacity. With a path, it is also saved there."""
        from runtime.analysis.reports.plot import plot

        return plot(self.rows, self.ceiling, path)

    def parts(self) -> Iterator[RenderableType]:
        span = f", over {describe_span(self.span_s)}" if self.span_s else ""
        yield Text(f"{self.num_requests:,} requests with {self.num_tokens:,} prompt tokens{span}.")
        yield Text(f"A cache of all {self.distinct_tokens:,} distinct ones would hit {self.ceiling:.1%}.")
        yield self._hit_rates()
        bills = {row.capacity: row.bill for row in self.rows if row.bill}
        if bills:
            yield Text("The bill for the prompts, with half the capacity for leases:")
            rows = ([f"{capacity:,}", *(f"{cost:.1%}" for cost in bill.values())] for capacity, bill in bills.items())
            yield table(["capacity", "no markers", "5m markers", "1h markers"], rows)
        yield from map(Text, self.sentences())
        yield from (Text(f"Note: {note}.") for note in self.notes)

    def sentences(self) -> Iterator[str]:
        """What the rows do not say."""
        if self.speeds:
            step_ms, tokens_per_s = self.speeds
            yield f"By the log's times, a step takes {step_ms:.3g} ms, plus its tokens at {tokens_per_s:,.0f} a second."
        if server := self.server:
            setting = f", with {server.capacity:,} tokens and {server.policy}" if server.capacity else ""
            flushes = f" Restarts and flushes that emptied it: {server.num_flushes:,}." if server.num_flushes else ""
            yield f"The server's own cache hit {server.hit_rate:.1%}{setting}.{flushes}"
        if row := self.suggested:
            size = f"{row.capacity:,} tokens"
            if row.capacity_gb is not None:
                size = f"{_gigabytes(row.capacity_gb, 0)} GB ({size})"
            rates = f"{row.hit_rate:.1%} of the prompt tokens with {row.policy}, against {self.ceiling:.1%}"
            hint = " Add --model to see that in GB." if row.capacity_gb is None else ""
            yield f"{size} give {ENOUGH_SHARE:.0%} of the possible hits: {rates}.{hint}"
        elif self.is_sweep:
            yield "No capacity gives a hit, because no prompt starts with anything that the cache could have kept."

    def _hit_rates(self) -> Table:
        """A timed row is a line of its own. Otherwise a capacity is a line, with a column for each policy."""
        lines: dict[object, dict[str, str]] = {}
        for row in self.rows:
            key = (row.capacity, row.policy, row.routing) if row.timing else row.capacity
            cells = lines.setdefault(key, {"capacity": f"{row.capacity:,}"})
            if row.capacity_gb is not None:
                cells["GB"] = _gigabytes(row.capacity_gb, 2)
            if row.timing:
                cells |= _timed_cells(row, row.timing)
            else:
                cells[row.policy] = f"{row.hit_rate:.1%}"
        header = list(next(iter(lines.values())))
        return table(header, (list(cells.values()) for cells in lines.values()))


def _gigabytes(amount: float, least_decimals: int) -> str:
    """With three significant digits at least."""
    return f"{amount:,.{max(2 - math.floor(math.log10(amount)), least_decimals)}f}"


def _timed_cells(row: SimulationRow, timing: Timing) -> dict[str, str]:
    cells = {"policy": row.policy}
    if row.routing:
        cells["routing"] = row.routing
    cells["hit rate"] = f"{row.hit_rate:.1%}"
    if row.routing:
        cells["busiest"] = f"{max(timing.busiest.values()):.2f}" if timing.busiest else ""
    for tier, rate in timing.tier_hit_rates.items():
        cells[f"from {tier}"] = f"{rate:.1%}"
    return cells | {
        "bill": f"{timing.cost:.1%}",
        "TTFT p50": f"{timing.ttft_p50_s:,.2f} s",
        "p99": f"{timing.ttft_p99_s:,.2f} s",
        "retracted": f"{timing.retractions:,}",
        "refused": f"{timing.refused:,}",
    }
