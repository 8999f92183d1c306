"""The GPU benchmark with no card: its rows at tiny shapes in Triton's interpreter, and its real ones on `meta`."""

import json
import os
import subprocess
import sys
import time
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

from bench.gpu import sglang
from bench.gpu.workers import run_tasks
from tests.support.cards import chip_of, triton_kernel_names
from tests.support.triton_cases import ON_CARD, order_products

pytest.importorskip("triton")
from bench.gpu import rows, shapes
from bench.gpu.card import Card, Work
from bench.gpu.launches import Pointer
from bench.gpu.run import list_variants
from radix_kernels.gpu.launcher import Launcher

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*fork:DeprecationWarning")
in_interpreter = pytest.mark.skipif(ON_CARD, reason="this process compiles its kernels")
FOREVER = 1e6
CPU = Card(torch.device("cpu"), per_second=Work(1, 1, 1))


def rows_of(sizes):
    return {row.name: row for stage in rows.stages(sizes) for row in stage.rows}


def outcomes(tasks, limit_s=FOREVER, total_s=FOREVER):
    ended = run_tasks(tasks, width=1, limit_s=limit_s, deadline=time.monotonic() + total_s)
    return [(outcome.status, outcome.result) for outcome in ended]


def test_a_task_that_raises_or_dies_costs_only_itself_and_its_process():
    first, second, raised, third, died, fourth = outcomes(
        [os.getpid, os.getpid, lambda: 1 / 0, os.getpid, partial(os._exit, 1), os.getpid]
    )
    assert raised == ("failed", "ZeroDivisionError: division by zero")
    assert died == ("failed", "its process died")
    assert first == second and len({first, third, fourth}) == 3
    assert {first[0], third[0], fourth[0]} == {"passed"}


def test_a_task_that_hangs_fails_and_those_beyond_the_deadline_are_named():
    hang = partial(time.sleep, FOREVER)
    assert outcomes([hang, hang], limit_s=0.05) == 2 * [("failed", "no result in 0.05 s")]
    assert [status for status, _ in outcomes([hang, os.getpid], total_s=0.05)] == 2 * ["not run"]


def test_each_baseline_is_an_earlier_row_and_no_name_repeats():
    listed = [row for stage in rows.stages(shapes.REAL) for row in stage.rows]
    names = [row.name for row in listed]
    assert len(set(names)) == len(names)
    assert names == list(rows_of(shapes.TINY))
    assert all(row.baseline in names[:index] for index, row in enumerate(listed) if row.baseline)


@pytest.mark.slow
def test_a_rehearsal_checks_and_times_every_kernel_and_names_what_did_not_run(tmp_path):
    timed = ["small", "decode-attention/qwen3", "delta/decode", "experts/qwen3-16bit-decode", "product/*[tq]-decode"]
    options = ["--rehearse", "--json", str(tmp_path / "out.json"), "--rows", *timed, "sglang/delta-decode"]
    output = subprocess.check_output([sys.executable, "-m", "bench.gpu", *options], cwd=Path(__file__).parents[2])

    results = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert results.pop("sglang/delta-decode")["status"] == "not run"
    assert b"NOT RUN (it needs --sglang): sglang/delta-decode" in output
    assert {name for row in results.values() for name in row["kernels"]} == triton_kernel_names()
    assert all(row["error"] < 1e-4 and row["of_limit"] > 0 for row in results.values())
    awq, plain = results["product/awq-decode"], results["product/16bit-decode"]
    assert awq["times product/16bit-decode"] == {"us": awq["us"] / plain["us"]}


@pytest.mark.slow
@in_interpreter
@pytest.mark.parametrize(
    ("row", "kernel"),
    [
        ("decode-attention/gemma4-window", "rope_store"),
        ("decode-attention/qwen3-int8", "attend"),
        ("delta/decode", "keep_inputs"),
        ("small/add-norm", "add_norm"),
    ],
)
def test_a_row_fails_if_a_kernel_does_nothing(row, kernel, monkeypatch):
    launch = Launcher.launch

    def skip_one(self, launched, *arguments, **keywords):
        if launched.__name__ != kernel:
            launch(self, launched, *arguments, **keywords)

    monkeypatch.setattr(Launcher, "launch", skip_one)
    with pytest.raises(AssertionError, match="differs from the reference"):
        rows_of(shapes.TINY)[row].measure(CPU)


@pytest.mark.slow
def test_at_the_real_shapes_the_first_stage_checks_every_kernel_on_an_h100():
    launched = set()
    for row in rows.stages(shapes.REAL)[0].rows:
        if any(part in row.name for part in ("qwen3-", "delta", "product-awq", "small")):  # the others repeat these
            launched |= {variant.name for variant in list_variants(row, chip_of(90))}
    assert launched == triton_kernel_names()


@pytest.mark.slow
@in_interpreter
def test_a_whole_model_launches_only_the_kernels_that_were_listed_for_it():
    def without_types(variant):  # the interpreter has other types than a card
        return variant.name, tuple(each for each in variant.arguments if not isinstance(each[1], Pointer))

    row = rows_of(shapes.TINY)["decode/qwen3.5-16bit"]
    with CPU.launcher.recording() as launches:
        figures = row.measure(CPU)

    assert figures["batch"] == 2
    listed = list_variants(row, CPU.launcher.chip)
    assert {without_types(launch.variant()) for launch in launches} == set(map(without_types, listed))


@pytest.mark.slow
@in_interpreter
def test_a_model_passes_its_check(monkeypatch):
    order_products(monkeypatch)
    figures = rows_of(shapes.TINY)["model-check/qwen3.5-16bit"].measure(CPU)
    assert figures["error"] == pytest.approx(figures["torch_error"], abs=1e-3)  # here only the weights are rounded


def test_only_the_kernels_are_taken_from_a_wheel_and_any_other_file_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "good.whl", "w") as wheel:
        for name in *sglang._FILES, "sglang/__init__.py":
            wheel.writestr(name, "")
    zipfile.ZipFile(tmp_path / "other.whl", "w").close()

    folder = sglang.as_folder(tmp_path / "good.whl", tmp_path / "kernels")

    assert sglang.as_folder(folder, tmp_path / "unused") == folder
    assert not (folder / "sglang/__init__.py").exists()
    for path, message in ("other.whl", "knows SGLang"), ("absent.whl", "is no wheel"), (".", "lacks SGLang's kernels"):
        with pytest.raises(SystemExit, match=message):
            sglang.as_folder(tmp_path / path, tmp_path / "unused")
