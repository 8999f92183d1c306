"""The benchmark's results, and how they are shown: as Markdown, and as a chart."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from bench.serving.limits import Machine
from bench.serving.rows import OURS

LLAMA = "llama.cpp"
RELEASED = "released"

_COLORS = {OURS: "#1f6feb", LLAMA: "#a8b1bb"}


@dataclass
class RowResult:
    """Rates are in tokens a second, and dictionaries are by side."""

    title: str
    runs: dict[str, list[float]]
    llama_flags: str = ""  # the fastest of those that it tried
    llama_runs: dict[str, list[float]] = field(default_factory=dict)  # by flags
    cached_share: dict[str, float] = field(default_factory=dict)
    limit: float = 0.0

    def rate(self, side: str) -> float:
        return median(self.runs[side])


@dataclass
class Results:
    model: str
    threads: int
    tile: str
    machine: Machine
    rows: dict[str, RowResult] = field(default_factory=dict)
    logprob_difference: float | None = None
    first_token: dict[str, dict[str, float]] = field(default_factory=dict)  # by side
    start: dict[str, dict[str, float]] = field(default_factory=dict)  # by side


def _table(rows: list[RowResult]) -> list[str]:
    peers = [side for side in (LLAMA, RELEASED) if side in rows[0].runs]
    header = ["Work", f"{OURS}, tok/s"]
    for peer in peers:
        header += [f"{peer}, tok/s", "Ratio"]
    header.append("Share of the limit")
    lines = [f"| {' | '.join(header)} |", "|---|" + "--:|" * (len(header) - 1)]
    for row in rows:
        cells = [row.title, f"{row.rate(OURS):.1f}"]
        for peer in peers:
            flags = f" (`{row.llama_flags}`)" if peer == LLAMA else ""
            cells += [f"{row.rate(peer):.1f}{flags}", f"{row.rate(OURS) / row.rate(peer):.2f}"]
        cells.append(f"{row.rate(OURS) / row.limit:.0%}")
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _notes(results: Results) -> list[str]:
    notes = []
    if results.logprob_difference is not None:
        notes.append(f"Logprobs differ from llama.cpp's by {results.logprob_difference:.1e} at the median.")
    for row in results.rows.values():
        if row.cached_share:
            listed = ", ".join(f"{side} {share:.0%}" for side, share in row.cached_share.items())
            notes.append(f"Prompt tokens of the chats that came from the cache: {listed}.")
    for side, first in results.first_token.items():
        notes.append(
            f"{side}: first token of a 2,080-token prompt: {first['cold_s'] * 1e3:.0f} ms cold, "
            f"{first['warm_s'] * 1e3:.0f} ms with 2,048 cached ({first['cold_s'] / first['warm_s']:.1f} times sooner)."
        )
    for side, start in results.start.items():
        notes.append(
            f"{side}: ready in {start['ready_s']:.1f} s. Peak memory beyond the KV pool: "
            f"{start['beyond_pool_mb']:.0f} MB, for a checkpoint of {start['checkpoint_mb']:.0f} MB."
        )
    return notes


def markdown(results: Results) -> str:
    machine = results.machine
    lines = [
        f"{results.model}, {results.threads} threads, {results.tile} tile. "
        f"Limits: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_s / 1e9:.1f} GB/s.",
        "",
    ]
    if results.rows:
        lines += [*_table(list(results.rows.values())), ""]
    return "\n".join(lines + _notes(results))


def draw_chart(results: Results, path: Path) -> None:
    """Each row's rates on radixserve and on llama.cpp, as shares of the machine's limit for that row."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = list(results.rows.values())
    figure = Figure(figsize=(8.5, 1.2 + 0.55 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for side, offset in ((OURS, -0.2), (LLAMA, 0.2)):
        if all(side in row.runs for row in rows):
            places = [index + offset for index in range(len(rows))]
            shares = [100 * row.rate(side) / row.limit for row in rows]
            bars = axes.barh(places, shares, 0.38, color=_COLORS[side], label=side)
            axes.bar_label(bars, [f"{row.rate(side):.0f} tok/s" for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set(xlim=(0, 112), xticks=range(0, 101, 20), xlabel="Share of the machine's limit, %")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{Path(results.model).name} on {results.threads} threads", loc="left")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "radixserve"}):
        figure.savefig(path, metadata={"Date": None})
