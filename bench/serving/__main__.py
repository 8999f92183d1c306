"""Runs the rows. The two sides take turns, so that a change in the machine's speed falls on both."""

import json
import sys
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import tyro

from bench.serving.limits import Machine, Roofline
from bench.serving.report import draw_chart, markdown
from bench.serving.rows import ROWS, Chats, Ours, Peer, Row, first_token_s
from bench.serving.servers import measure_start
from radix_kernels.cpu.target import TILE_NAME
from runtime.config import DEFAULT_MODEL
from runtime.execution.machine import usable_cores
from runtime.model.config import ModelConfig, resolve

_NAMES = (*ROWS, "first-token", "start")


@dataclass(frozen=True)
class Options:
    """Measure serving on the CPU, beside llama.cpp if it is given. docs/performance.md has the method."""

    llama_cpp: Path | None = None
    """The folder of llama-bench, llama-batched-bench and llama-server."""
    gguf: Path | None = None
    """The same model for llama.cpp, with 16-bit weights."""
    model: str = DEFAULT_MODEL
    """A Hugging Face model name, or a folder."""
    rows: tuple[str, ...] = _NAMES
    """What to measure."""
    repeats: int = 3
    """Runs of each side for each row."""
    chat_repeats: int = 1
    """The same for the chats, which take minutes."""
    threads: int | None = None
    """For both sides. Default: the physical cores that this process may use."""
    json: Path | None = None
    """Write the results here, with every run."""
    chart: Path | None = None
    """Draw the table into this SVG or PNG file."""


def _check(options: Options) -> None:
    if unknown := set(options.rows) - set(_NAMES):
        raise SystemExit(f"there is no row {', '.join(sorted(unknown))}; choose from {', '.join(_NAMES)}")
    if min(options.repeats, options.chat_repeats, 1 if options.threads is None else options.threads) < 1:
        raise SystemExit("--repeats, --chat-repeats and --threads must be at least 1")
    if (options.llama_cpp is None) != (options.gguf is None):
        raise SystemExit("give both --llama-cpp and --gguf, or neither")
    if options.llama_cpp and options.gguf:
        tools = sorted({options.llama_cpp / row.peer_tool for name, row in ROWS.items() if name in options.rows})
        if missing := [str(path) for path in (options.gguf, *tools) if not path.is_file()]:
            raise SystemExit(f"not found: {', '.join(missing)}")


def _measure(row: Row, ours: Ours, peer: Peer | None, repeats: int) -> dict[str, Any]:
    """llama.cpp tries each set of flags in the first round, and keeps its best."""
    our_runs: list[float] = []
    peer_runs: dict[str, list[float]] = {flags: [] for flags in row.peer_flags}
    candidates = list(peer_runs)
    for _ in range(repeats):
        our_runs.append(row.ours(ours))
        print(f"{row.title}: radixserve {our_runs[-1]:.1f} tok/s", file=sys.stderr)
        if peer:
            for flags in candidates:
                peer_runs[flags].append(row.peer(peer, flags))
                print(f"{row.title}: llama.cpp {flags} {peer_runs[flags][-1]:.1f} tok/s", file=sys.stderr)
            candidates = [max(candidates, key=peer_runs.__getitem__)]
    result = {"title": row.title, "ours": median(our_runs), "our_runs": our_runs}
    best = max(peer_runs, key=lambda flags: median(peer_runs[flags] or [0]))
    if peer:
        result |= {"peer": median(peer_runs[best]), "peer_flags": best, "peer_runs": peer_runs}
    if isinstance(row, Chats):
        sides = {"radixserve": "ours"} | ({"llama.cpp": best} if peer else {})
        result["cached_share"] = {name: row.cached_share(side) for name, side in sides.items()}
    return result


def main(options: Options) -> None:
    _check(options)
    threads, folder = options.threads or usable_cores(), resolve(options.model, "auto")
    model, samples = ModelConfig.load(folder), [Machine.measure(threads)]
    peer = Peer(options.llama_cpp, options.gguf, threads) if options.llama_cpp and options.gguf else None
    results: dict[str, Any] = {"model": options.model, "threads": threads, "tile": TILE_NAME, "rows": {}}
    with closing(Ours(options.model, threads, model.vocab_size)) as ours:
        for name, row in ROWS.items():
            if name in options.rows:
                repeats = options.chat_repeats if isinstance(row, Chats) else options.repeats
                results["rows"][name] = _measure(row, ours, peer, repeats)
                samples.append(Machine.measure(threads))  # the best of all counts, since a shared machine varies
        if "first-token" in options.rows:
            results["first_token"] = first_token_s(ours, options.repeats)
    if "start" in options.rows:
        results["start"] = measure_start(options.model, folder, threads, options.repeats)
    roofline = Roofline(Machine.best_of(samples), model)
    results["machine"] = asdict(roofline.machine)
    for name, result in results["rows"].items():
        result["limit"] = ROWS[name].limit(roofline)
    print(markdown(results))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main(tyro.cli(Options, prog="python -m bench.serving"))
