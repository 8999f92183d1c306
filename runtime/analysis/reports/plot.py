"""Draws a simulation. It uses no pyplot, so it needs no display and leaves no global state."""

from __future__ import annotations

import io
import os
from typing import TYPE_CHECKING

from runtime.analysis.replays.sweep import ENOUGH_SHARE
from runtime.errors import ConfigError

if TYPE_CHECKING:
    from runtime.analysis.reports.simulation import SimulationRow

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter
except ImportError:
    raise ConfigError("plots need matplotlib: pip install 'radixserve[notebook]'") from None

_MAX_TICKS = 10


def plot(rows: list[SimulationRow], ceiling: float, path: str | os.PathLike[str] | None) -> Figure:
    rows = sorted(rows, key=lambda row: row.capacity)
    capacities = list(dict.fromkeys(row.capacity for row in rows))
    suggested = next((row for row in rows if row.suggested), None)
    ticks = _ticks(capacities, suggested.capacity if suggested else None)
    bills = {row.capacity: row.bill for row in rows if row.bill}
    figure = _NotebookFigure(figsize=(10.5 if bills else 6.5, 4), layout="constrained")
    panels = figure.subplots(1, 2 if bills else 1, squeeze=False)[0]

    for policy, routing in dict.fromkeys((row.policy, row.routing) for row in rows):
        rates = [row.hit_rate for row in rows if (row.policy, row.routing) == (policy, routing)]
        label = f"{policy}, {routing}" if routing else policy
        style = "x:" if policy.startswith("block") else "o-"
        panels[0].plot(capacities, rates, style, label=label)
    panels[0].axhline(ceiling, color="grey", linestyle="--", label="unlimited memory")
    if suggested:
        label = f"{ENOUGH_SHARE:.0%} of the possible hits"
        panels[0].plot(suggested.capacity, suggested.hit_rate, "k*", markersize=13, label=label)
    panels[0].set_ylabel("hit rate, by prompt tokens")
    if bills:
        for markers, label in ("none", "no markers"), ("5m", "5m markers"), ("1h", "1h markers"):
            panels[1].plot(capacities, [bill[markers] for bill in bills.values()], "o-", label=label)
        panels[1].set_ylabel("bill for the prompts")

    for axes in panels:
        y_max = axes.get_ylim()[1] * 1.05 + 1e-3
        axes.set(xscale="log", xlabel="capacity in tokens", xticks=ticks, ylim=(0, y_max))
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", framealpha=0.9)
        if gb := rows[0].capacity_gb:
            top = axes.secondary_xaxis("top")
            top.set_xticks(ticks, [_three_digits(tick * gb / rows[0].capacity) for tick in ticks])
            top.xaxis.set_minor_formatter(NullFormatter())
            top.set_xlabel("GB of KV")
    if path is not None:
        try:
            figure.savefig(path, dpi=150)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot save the plot as {os.fspath(path)}: {error}") from None
    return figure


def _ticks(capacities: list[int], first_choice: int | None) -> list[int]:
    """Those that are far enough apart for their labels."""
    least_factor = (capacities[-1] / capacities[0]) ** (1 / _MAX_TICKS)
    ticks = [first_choice] if first_choice else []
    for capacity in capacities:
        if all(max(capacity / tick, tick / capacity) > least_factor for tick in ticks):
            ticks.append(capacity)
    return sorted(ticks)


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Jupyter shows an ordinary figure only once pyplot has been used."""
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=100)
        return file.getvalue()
