"""Shows results as Markdown, and as a chart: `python -m bench.serving.report FILE.json ... --chart FILE.svg`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from bench.serving.results import Results, RowResult
from bench.serving.rows import ROWS
from bench.serving.sides import OURS, RELEASED

_COLORS = "#1f6feb", "#6e7781", "#c2c9d1", "#9ec3f7"


def _cells(results: Results, name: str) -> dict[str, str]:
    """One row of the table, by column. A cell is empty where there is nothing to say."""
    row = results.rows[name]
    ours = row.sides[OURS].rate if OURS in row.sides else None

    def ratio(other: float | None, form: str = ".2f") -> str:
        return format(ours / other, form) if ours and other else ""

    cells = {"Work": ROWS[name].title}
    for side in results.sides:
        result = row.sides.get(side)
        flags = f" (`{result.flags}`)" if result and result.flags else ""
        cells[f"{side}, tok/s"] = f"{result.rate:.1f}{flags}" if result else ""
    cells["Ratio to the better peer"] = ratio(row.better_peer_rate)
    cells["Ratio to the release"] = ratio(row.sides[RELEASED].rate if RELEASED in row.sides else None)
    cells["Share of the bandwidth" if results.is_quantized else "Share of the limit"] = ratio(row.limit, ".0%")
    return cells


def _table(results: Results) -> list[str]:
    rows = [_cells(results, name) for name in ROWS if name in results.rows]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [f"| {' | '.join(row[column] for column in columns)} |" for row in rows]
    return [f"| {' | '.join(columns)} |", "|---|" + "--:|" * (len(columns) - 1), *lines]


def _cached_shares(chats: RowResult) -> list[str]:
    shares = []
    for side, result in chats.sides.items():
        turns = result.turns[result.flags]
        if cached := sum(turn.cached_tokens or 0 for turn in turns):
            shares.append(f"{side} {cached / sum(turn.prompt_tokens for turn in turns):.0%}")
    return shares


def _start_notes(side: str, start: dict[str, float]) -> list[str]:
    return [
        f"{side}: a second start is ready in {start['ready_s']:.1f} s, "
        f"and the first in {start['first_ready_s']:.0f} s.",
        f"{side}: peak memory beyond the KV pool: {start['beyond_pool_mb']:.0f} MB while serving, "
        f"{start['loading_mb']:.0f} MB while loading, and {start['first_loading_mb']:.0f} MB in the first start, "
        f"for a checkpoint of {start['checkpoint_mb']:.0f} MB.",
    ]


def _notes(results: Results) -> list[str]:
    notes = []
    for peer, difference in results.logprob_differences.items():
        notes.append(f"Logprobs differ from {peer}'s by {difference:.1e} at the median.")
    if shares := _cached_shares(results.rows.get("chats", RowResult())):
        notes.append(f"Prompt tokens of the chats that came from the cache: {', '.join(shares)}.")
    for side, first in results.first_token.items():
        notes.append(
            f"{side}: first token of a 2,080-token prompt: {first['cold_s'] * 1e3:.0f} ms cold, "
            f"{first['warm_s'] * 1e3:.0f} ms with 2,048 cached ({first['cold_s'] / first['warm_s']:.1f} times sooner)."
        )
    for side, start in results.start.items():
        notes += _start_notes(side, start)
    return notes


def markdown(results: Results) -> str:
    machine = results.machine
    lines = [
        f"{results.model}, {results.threads} threads, {results.tile} tile. "
        f"Limits: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_s / 1e9:.1f} GB/s.",
        "",
    ]
    if results.rows:
        lines += [*_table(results), ""]
    return "\n".join(lines + _notes(results))


def _draw_panel(axes: Any, results: Results, names: list[str], colors: dict[str, str]) -> None:
    height = 0.84 / len(colors)
    for place, name in enumerate(names):
        row = results.rows.get(name, RowResult())
        for number, (side, color) in enumerate(colors.items()):
            if side not in row.sides:
                continue
            rate = row.sides[side].rate
            ratio = rate / (row.better_peer_rate or rate)
            bars = axes.barh(place - 0.42 + (number + 0.5) * height, ratio, 0.92 * height, color=color)
            label = f"{rate:.{0 if rate >= 100 else 1}f}"
            if side == OURS:
                label += f" tok/s, {ratio:.1f} \N{MULTIPLICATION SIGN}" if row.peers else " tok/s"
            axes.bar_label(bars, [label], padding=3, fontsize=8, fontweight="bold" if side == OURS else "normal")
    axes.set_yticks(range(len(names)), [ROWS[name].title for name in names])
    axes.margins(x=0.45)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="Speed, where the better peer has 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{Path(results.model).name}, {results.threads} threads", loc="left", fontsize=10)


def draw_chart(runs: Sequence[Results], path: Path) -> None:
    """A panel for each run, in which each side's rate is a multiple of the better peer's."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    names = [name for name in ROWS if any(name in results.rows for results in runs)]
    if not names:
        raise SystemExit("there is no rate to draw; measure a row other than first-token and start")
    sides = dict.fromkeys(side for results in runs for side in results.sides)
    colors = dict(zip(sides, _COLORS, strict=False))
    figure = Figure(figsize=(4.5 + 3 * len(runs), 1.3 + 0.24 * len(colors) * len(names)), layout="constrained")
    (panels,) = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)
    for axes, results in zip(panels, runs, strict=True):
        _draw_panel(axes, results, names, colors)
    patches = [Patch(color=color, label=side) for side, color in colors.items()]
    figure.legend(handles=patches, loc="outside upper right", ncols=len(patches), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "radixserve"}):
        figure.savefig(path, metadata={"Date": None})


def main(files: list[Path], /, chart: Path | None = None) -> None:
    """Print the tables of files that `python -m bench.serving --json` wrote, and draw them into one SVG or PNG."""
    runs = [Results.read(path) for path in files]
    print("\n\n".join(map(markdown, runs)))
    if chart:
        draw_chart(runs, chart)


if __name__ == "__main__":
    tyro.cli(main, prog="python -m bench.serving.report")
