"""Checks and times every Triton kernel and three whole models on a CUDA card, within ten minutes."""

import os
import sys
import time
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal

import numpy as np
import tyro

from bench.gpu import sglang

if TYPE_CHECKING:
    from bench.gpu.rows import Stage

_DAY_S = 86_400


@dataclass(frozen=True)
class Options:
    """Check and measure radixserve on a CUDA card of 80 GB. The weights are random, so it needs no network."""

    rows: tuple[str, ...] = ()
    """Only these rows: whole names, their parts before the slash, or patterns. '*' adds those that run on request."""
    json: Path = Path("bench-gpu.json")
    """Where the results go, after every row."""
    total_s: float | None = None
    """For the whole run, which names the rows that did not fit. 570 on a card, and no limit otherwise."""
    timeout_s: float | None = None
    """For each row. On a card, 20 to 540 by its kind."""
    sglang: Path | None = None
    """SGLang's wheel, or the folder that `python -m bench.gpu.sglang` makes of it, to time its kernels beside ours."""
    rehearse: bool = False
    """With no card: run the rows at tiny shapes in Triton's interpreter. The times then mean nothing."""
    compile_for: Literal[75, 80, 86, 89, 90, 100, 120] | None = None
    """With no card: only compile the rows' kernels for this compute capability. Spills and lack of memory fail."""
    list: bool = False
    """Only print the rows, in their order."""


def _select(stages: "list[Stage]", patterns: tuple[str, ...]) -> "list[Stage]":
    def matches(name: str, pattern: str) -> bool:
        return fnmatch(name, pattern) or name.partition("/")[0] == pattern

    if not patterns:
        return [stage for stage in stages if stage.is_default]
    for pattern in patterns:
        if not any(matches(row.name, pattern) for stage in stages for row in stage.rows):
            raise SystemExit(f"there is no row {pattern}; --list --rows '*' names them all")
    selected = []
    for stage in stages:
        if rows := [row for row in stage.rows if any(matches(row.name, pattern) for pattern in patterns)]:
            selected.append(stage._replace(rows=rows))
    return selected


def _prepare_interpreter() -> None:
    from bench.gpu import interpreter

    interpreter.skip_idle_work()
    np.matmul = interpreter.ordered_matmul  # type: ignore[assignment]
    np.seterr(all="ignore")  # it also computes on padding


def main(options: Options, scratch: Path) -> int:
    started = time.monotonic()
    if not options.json.parent.is_dir():
        raise SystemExit(f"--json: there is no folder {options.json.parent}")
    if options.rehearse and options.compile_for:
        raise SystemExit("Triton either interprets or compiles, so pass only one of --rehearse and --compile-for")
    sglang_folder = sglang.as_folder(options.sglang, scratch) if options.sglang else None

    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))  # Triton reads it when it is first imported
    import torch

    from bench.gpu import rows, shapes
    from bench.gpu.card import Card
    from bench.gpu.report import Report
    from bench.gpu.run import Run

    stages = _select(rows.stages(shapes.TINY if options.rehearse else shapes.REAL), options.rows)
    if options.list:
        for stage in stages:
            print(f"{stage.name}:", *(row.name for row in stage.rows), sep="\n  ")
        return 0

    has_card = not (options.rehearse or options.compile_for)
    deadline = started + (options.total_s or (570 if has_card else _DAY_S))
    report = Report(options.json, [] if options.compile_for else [row for stage in stages for row in stage.rows])
    run = Run(report, deadline, options.timeout_s or (None if has_card else _DAY_S))
    if options.compile_for:
        return 0 if run.compile_for(options.compile_for, stages) else 1

    if options.rehearse:
        _prepare_interpreter()
    run.measure(Card(torch.device("cpu" if options.rehearse else "cuda"), sglang=sglang_folder), stages)
    report.summarize()
    return 1 if report.named("failed") else 0


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.exit(main(tyro.cli(Options), Path(folder)))
