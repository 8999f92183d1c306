"""`Backend.arithmetic` differs wherever the last bits may, and nowhere else."""

import os
import subprocess
import sys

import pytest
import torch

from radix_kernels import load_backend
from tests.support.cards import chip_of
from tests.support.triton_cases import triton_backend

CPU = torch.device("cpu")


def arithmetic(name, **options):
    return load_backend(name, CPU, torch.bfloat16, **options).arithmetic


def test_the_cpu_kernels_have_one_arithmetic_whatever_the_threads_and_the_mode():
    assert arithmetic("numba", threads=1) == arithmetic("numba", threads=2, deterministic=True)


@pytest.mark.slow
def test_a_cpu_with_other_instructions_has_another():
    script = "from radix_kernels.cpu.backend import NumbaBackend; print(NumbaBackend.arithmetic)"
    other_cpu = os.environ | {"RADIXSERVE_CPU_TILE": "generic"}
    other = subprocess.check_output([sys.executable, "-c", script], env=other_cpu, text=True).strip()
    assert other.startswith("numba/") and other != arithmetic("numba")


def test_each_back_end_card_and_mode_has_its_own(monkeypatch):
    tiles = pytest.importorskip("radix_kernels.gpu.tiles")
    names = [arithmetic("numba"), arithmetic("torch"), arithmetic("torch", deterministic=True)]
    for chip in chip_of(86), chip_of(90):
        monkeypatch.setattr(tiles.Chip, "of", lambda device, chip=chip: chip)
        names += [triton_backend(torch.bfloat16, deterministic).arithmetic for deterministic in (False, True)]
    assert len(set(names)) == len(names)
