"""Checks the GPU path, then measures it. Each measurement has its own process, so a failure harms no other."""

import json
import multiprocessing
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import tyro

from bench.gpu.measurements import MEASUREMENTS
from bench.gpu.results import Figures
from bench.gpu.rows import ROWS, Row


@dataclass(frozen=True)
class Options:
    """Check and measure radixserve on a CUDA card."""

    rows: tuple[str, ...] = tuple(name for name in ROWS if name != "chats-sdpa")
    """What to measure. There is also chats-sdpa, which takes minutes."""
    json: Path = Path("bench-gpu.json")
    """Where the results go, with every figure."""
    timeout_s: float = 300
    """For each measurement."""


def _run_in_child(name: str, parent: Connection) -> None:
    module, function, arguments = MEASUREMENTS[name]
    try:
        measure = getattr(import_module(f"bench.gpu.{module}"), function)
        parent.send(measure(*arguments))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        parent.send({"error": f"{type(error).__name__}: {first_line}"})


def _receive(child: Connection, timeout_s: float) -> Figures:
    if not child.poll(timeout_s):
        return {"error": f"no result in {timeout_s:g} s"}
    try:
        return dict(child.recv())
    except EOFError:
        return {"error": "its process died"}


def _kill_with_children(process: psutil.Process) -> None:
    """After a timeout, an engine or a test worker would otherwise keep using the card."""
    for each in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def _measure(name: str, timeout_s: float) -> Figures:
    context = multiprocessing.get_context("fork")  # safe, because this process never touches the card
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_in_child, args=(name, sender))
    start = time.perf_counter()
    process.start()
    sender.close()
    try:
        figures = _receive(receiver, timeout_s)
    finally:
        _kill_with_children(psutil.Process(process.pid))
        process.join()
    print(f"{name} ({time.perf_counter() - start:.0f} s): {figures}", file=sys.stderr)
    return figures


def _verdict(row: Row, value: float) -> str:
    if row.target is None or row.aim is None:
        return "passed"
    progress = (value - row.target) / (row.aim - row.target)  # this also works where lower is better
    if progress >= 1:
        return "aim met"
    return "target met" if progress >= 0 else "MISSED"


def _judge(row: Row, figures: list[Figures]) -> Figures:
    result: Figures = {"title": row.title, "target": row.target, "aim": row.aim}
    errors = [each["error"] for each in figures if "error" in each]
    if errors:
        return result | {"value": None, "verdict": "FAILED", "detail": errors[0]}
    value, detail = row.evaluate(*figures)
    return result | {"value": value, "verdict": _verdict(row, value), "detail": detail}


def _table(results: dict[str, Figures]) -> str:
    lines = ["| | Result | Target | Aim | | From |", "|---|---|---|---|---|---|"]
    for name, result in results.items():
        cells = [result["title"]]
        for number in result["value"], result["target"], result["aim"]:
            cells.append("" if number is None else ROWS[name].style.format(number))
        cells += [result["verdict"], result["detail"]]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(options: Options) -> int:
    if unknown := set(options.rows) - set(ROWS):
        raise SystemExit(f"there is no row {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    if not options.json.parent.is_dir():
        raise SystemExit(f"--json: there is no folder {options.json.parent}")
    import_module("torch")  # imported before the forks, so that the children need not
    card = _measure("card", options.timeout_s)
    if "error" in card:
        raise SystemExit(f"this benchmark needs a CUDA card ({card['error']})")

    versions = {package: version(package) for package in ("torch", "triton")}
    measured = {"card": card}
    results = {}
    for name, row in ROWS.items():
        if name not in options.rows:
            continue
        for need in row.needs:
            if need not in measured:
                measured[need] = _measure(need, options.timeout_s)
        results[name] = _judge(row, [measured[need] for need in row.needs])
        # Written after every row, so that an interrupted run keeps what it has.
        options.json.write_text(json.dumps({"versions": versions, "rows": results, "figures": measured}, indent=2))

    print(f"{card['name']}, torch {versions['torch']}, Triton {versions['triton']}\n\n{_table(results)}")
    has_failure = any(result["verdict"] in ("FAILED", "MISSED") for result in results.values())
    return 1 if has_failure else 0


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options)))
