"""The results as Markdown, and as a chart."""

from pathlib import Path
from typing import Any


def markdown(results: dict[str, Any]) -> str:
    machine = results["machine"]
    lines = [
        f"{results['model']}, {results['threads']} threads, {results['tile']} tile. "
        f"Limits: {machine['flops'] / 1e9:.0f} GFLOP/s, {machine['bytes_per_s'] / 1e9:.1f} GB/s.",
        "",
    ]
    if results["rows"]:
        lines += [
            "| Work | radixserve, tok/s | llama.cpp, tok/s | Ratio | Share of the limit |",
            "|---|--:|--:|--:|--:|",
        ]
    notes = []
    for row in results["rows"].values():
        peer = (
            f"{row['peer']:.1f} (`{row['peer_flags']}`) | {row['ours'] / row['peer']:.2f}" if "peer" in row else "- | -"
        )
        lines.append(f"| {row['title']} | {row['ours']:.1f} | {peer} | {row['ours'] / row['limit']:.0%} |")
        if shares := row.get("cached_share"):
            listed = ", ".join(f"{side} {share:.0%}" for side, share in shares.items())
            notes.append(f"Prompt tokens of the chats that came from the cache: {listed}.")
    if first := results.get("first_token"):
        notes.append(
            f"First token of a 2,080-token prompt: {first['cold_s'] * 1e3:.0f} ms cold, {first['warm_s'] * 1e3:.0f} ms "
            f"with 2,048 cached ({first['cold_s'] / first['warm_s']:.1f} times sooner)."
        )
    if start := results.get("start"):
        notes.append(
            f"Ready in {start['ready_s']:.1f} s. Peak memory beyond the KV pool: {start['beyond_pool_mb']:.0f} MB, "
            f"for a checkpoint of {start['checkpoint_mb']:.0f} MB."
        )
    return "\n".join([*lines, "", *notes])


def draw_chart(results: dict[str, Any], path: Path) -> None:
    """Each row's two rates, as shares of the machine's limit for that row."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = list(results["rows"].values())
    figure = Figure(figsize=(8.5, 1.2 + 0.55 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for side, name, color, offset in (("ours", "radixserve", "#1f6feb", -0.2), ("peer", "llama.cpp", "#a8b1bb", 0.2)):
        if all(side in row for row in rows):
            shares = [100 * row[side] / row["limit"] for row in rows]
            bars = axes.barh([i + offset for i in range(len(rows))], shares, 0.38, color=color, label=name)
            axes.bar_label(bars, [f"{row[side]:.0f} tok/s" for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
    axes.set(xlim=(0, 112), xticks=range(0, 101, 20), xlabel="Share of the machine's limit, %")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{Path(results['model']).name} on {results['threads']} threads", loc="left")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "radixserve"}):
        figure.savefig(path, metadata={"Date": None})
