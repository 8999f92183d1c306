"""Runs the stages within the time that there is. Each first compiles its kernels on all cores, into Triton's cache."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import triton

from bench.gpu.card import Card, Figures, measure_card
from bench.gpu.launches import Variant, resources, target_absent_card
from bench.gpu.report import Report
from bench.gpu.rows import Row, Stage
from bench.gpu.workers import Outcome, run_tasks
from radix_kernels.gpu.tiles import Chip

_COMPILE_LIMIT_S = 90  # to list one row's kernels, or to compile one
_BYTES_PER_CHECK = 13 * 10**9  # of the card's memory, for each of the checks that run side by side


class Run:
    def __init__(self, report: Report, deadline: float, row_limit_s: float | None) -> None:
        self._report = report
        self._deadline = deadline
        self._row_limit_s = row_limit_s
        self._cores = len(os.sched_getaffinity(0))
        self._compiled: set[Variant] = set()
        gc.freeze()  # so that no worker has to visit, and thereby copy, what the imports have made

    def measure(self, card: Card, stages: list[Stage]) -> None:
        (outcome,) = self._run([partial(measure_card, card)], 1, 120)
        if outcome.status != "passed":
            raise SystemExit(f"this benchmark needs a CUDA card, or --rehearse ({outcome.result})")
        found = outcome.result
        card = replace(card, per_second=found["per_second"], chip=found.get("chip"))
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        self._report.note("card", {"name": found["name"], **versions, "per_second": found["per_second"]._asdict()})

        most_checks = self._cores
        if card.is_real:
            most_checks = min(max(found["memory_bytes"] // _BYTES_PER_CHECK, 1), most_checks)
        for whole_stage in stages:
            for row in whole_stage.rows:
                if obstacle := row.obstacle(card):
                    self._report.add(row, Outcome(0, "not run", obstacle))
            stage = whole_stage._replace(rows=[row for row in whole_stage.rows if not row.obstacle(card)])
            if card.chip and any(row.launch for row in stage.rows) and time.monotonic() < self._deadline:
                self._compile(stage, card.chip, on_card=True)
                warm_ups = [partial(_warm_up, row.warm_up, card) for row in stage.rows if row.warm_up]
                list(self._run(warm_ups, most_checks, _COMPILE_LIMIT_S))  # a failure shows again in its row
            tasks = [partial(_measure, row, card) for row in stage.rows]
            width = most_checks if stage.side_by_side else 1
            for outcome in self._run(tasks, width, stage.limit_s, stage.reuses_process):
                self._report.add(stage.rows[outcome.number], outcome)

    def compile_for(self, capability: int, stages: list[Stage]) -> bool:
        """With no card. Return whether every kernel compiled, fits the shared memory, and spills no registers."""
        chip = target_absent_card(capability)
        faults = [fault for stage in stages for fault in self._compile(stage, chip, on_card=False)]
        print(f"== {len(self._compiled)} kernels for sm_{capability}, and {len(faults)} faults")
        return not faults

    def _compile(self, stage: Stage, chip: Chip, *, on_card: bool) -> list[str]:
        """Return the faults. They stop nothing: a kernel that is missing from the cache is compiled by its row."""
        start = time.monotonic()
        faults = []
        rows = [row for row in stage.rows if row.launch]
        variants: list[Variant] = []
        for outcome in self._run([partial(list_variants, row, chip) for row in rows], self._cores, _COMPILE_LIMIT_S):
            if outcome.status == "passed":
                variants += [variant for variant in outcome.result if variant not in self._compiled]
                self._compiled.update(outcome.result)
            else:
                faults.append(f"{rows[outcome.number].name}: {outcome.result}")

        tasks = [partial(_compile_one, variant, loads=on_card) for variant in variants]
        core_seconds = 0.0
        for outcome in self._run(tasks, self._cores, _COMPILE_LIMIT_S):
            usage = outcome.result
            core_seconds += usage["core_seconds"] if outcome.status == "passed" else 0
            if outcome.status != "passed" or usage["spilled"] or usage["shared"] > chip.shared_bytes:
                faults.append(f"{variants[outcome.number].describe()}: {usage}")
        figures = {"kernels": len(variants), "seconds": time.monotonic() - start, "core_seconds": core_seconds}
        self._report.note(f"compiled for {stage.name}", figures | ({"faults": faults} if faults else {}))
        return faults

    def _run(
        self, tasks: Sequence[Callable[[], object]], width: int, limit_s: float, reuses: bool = True
    ) -> Iterator[Outcome]:
        limit_s = self._row_limit_s or limit_s
        return run_tasks(tasks, width=width, limit_s=limit_s, deadline=self._deadline, reuses=reuses)


def list_variants(row: Row, chip: Chip) -> list[Variant]:
    assert row.launch
    card = Card(torch.device("meta"), chip)
    with card.launcher.recording() as launches:
        row.launch(card)
    return list(dict.fromkeys(launch.variant() for launch in launches))


def _compile_one(variant: Variant, *, loads: bool) -> Figures:
    before = sum(os.times()[:4])
    compiled = variant.compile()
    if loads:
        compiled[1, 1, 1]  # this launches nothing, but Triton 3.6 builds a launcher for it with the C compiler
    return resources(compiled) | {"core_seconds": sum(os.times()[:4]) - before}


def _warm_up(warm_up: Callable[[Card], object], card: Card) -> None:
    warm_up(card)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _measure(row: Row, card: Card) -> Figures:
    torch.manual_seed(0)
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # for the host's part of the weights and the reference
    figures = row.measure(card)
    gc.collect()
    if card.is_real:
        torch.cuda.synchronize()  # an error on the card belongs to this row, and not to the next
        torch.cuda.empty_cache()
    return figures
