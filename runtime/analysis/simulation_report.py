"""The result of `simulate`, and how it shows itself."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runtime.analysis.report import Report, table
from runtime.analysis.simulation_row import SimulationRow
from runtime.analysis.timed import Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, repr=False)
class Simulation(Report):
    rows: list[SimulationRow]
    ceiling: float  # the hit rate with unlimited memory
    num_requests: int
    num_tokens: int
    distinct_tokens: int  # the capacity that holds every prompt
    notes: list[str]  # what was odd about the file

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Hit rate against capacity. With a path, it is also saved there."""
        from runtime.analysis.plot import plot

        return plot(self.rows, self.ceiling, path)

    def parts(self) -> Iterator[RenderableType]:
        yield Text(
            f"{self.num_requests:,} requests with {self.num_tokens:,} prompt tokens. "
            f"A cache of all {self.distinct_tokens:,} distinct ones would hit {self.ceiling:.1%}."
        )
        yield self._hit_rates()
        bills = {row.capacity: row.bill for row in self.rows if row.bill}
        if bills:
            yield Text("The bill for the prompts, with half the capacity for leases:")
            rows = ([f"{capacity:,}", *(f"{cost:.1%}" for cost in bill.values())] for capacity, bill in bills.items())
            yield table(["capacity", "no markers", "5m markers", "1h markers"], rows)
        yield from (Text(f"Note: {note}.") for note in self.notes)

    def _hit_rates(self) -> Table:
        """A timed row is a line of its own. Otherwise a capacity is a line, with a column for each policy."""
        lines: dict[object, dict[str, str]] = {}
        for row in self.rows:
            key = (row.capacity, row.policy, row.routing) if row.timing else row.capacity
            cells = lines.setdefault(key, {"capacity": f"{row.capacity:,}"})
            if row.capacity_gb is not None:
                cells["GB"] = f"{row.capacity_gb:,.2f}"
            if row.timing:
                cells |= _timed_cells(row, row.timing)
            else:
                cells[row.policy] = f"{row.hit_rate:.1%}"
        header = list(next(iter(lines.values())))
        return table(header, (list(cells.values()) for cells in lines.values()))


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
