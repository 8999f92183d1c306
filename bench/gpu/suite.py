"""Runs the tests that are marked `gpu`, in several processes, because most of their time goes into compiling."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from bench.gpu.card import Card, Figures

ROOT = Path(__file__).parents[2]
# The other folders have no such test, and need more packages.
FOLDERS = ("tests/kernels", "tests/model", "tests/storage", "tests/execution", "tests/encoder")
REHEARSED = "tests/kernels/test_triton_planning.py"  # without a card, all those are skipped
MAX_WORKERS = 12


def run(card: Card) -> Figures:
    workers = min(os.cpu_count() or 1, MAX_WORKERS)
    selection = ["-m", "gpu", f"--numprocesses={workers}", *FOLDERS] if card.is_real else [REHEARSED]
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *selection]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        status = subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.stderr).returncode
        if not report.exists():
            raise RuntimeError("pytest did not run; install the `dev` extra")
        totals = ElementTree.parse(report).getroot()[0].attrib

    num_failed = int(totals["failures"]) + int(totals["errors"])
    num_skipped = int(totals["skipped"])
    num_passed = int(totals["tests"]) - num_failed - num_skipped
    if status or not num_passed:
        raise AssertionError(f"{num_failed} tests failed, {num_passed} passed and {num_skipped} were skipped")
    return {"passed": num_passed, "skipped": num_skipped}
