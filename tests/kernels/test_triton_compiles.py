"""Every kernel and tile compiled for Hopper, and a few for Ampere, or with ALL_CARDS=1 all. No card is needed."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.cards import SHARED_KIB, triton_kernel_names

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MAX_SPILLED_BYTES = 32 if triton.__version__.startswith("3.6.") else 0
MAX_INT8_KV_SPILLED_BYTES = 64  # before Hopper, the loads of the scales can take a few registers too many
RECURRENT_KERNELS = "convolve", "keep_inputs", "recur", "gated_norm"

# sm_80 and sm_89 share their tables and their instructions with sm_86.
FLAGS = {86: ["--few"], 90: []}
if os.environ.get("ALL_CARDS"):
    FLAGS = {capability: [] for capability in (80, 86, 89, 90)}


def compile_for(capability):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.triton_compile", str(capability), *FLAGS[capability]],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return list(map(json.loads, output.splitlines()))


# One test for each card, so that no two of pytest's workers compile the same kernels.
@pytest.mark.parametrize("capability", FLAGS)
def test_every_kernel_fits_the_card_and_uses_what_it_offers(capability):
    kernels = compile_for(capability)

    names = {kernel["name"] for kernel in kernels}
    assert names >= {"attend", "matmul", "recur"} if FLAGS[capability] else names == triton_kernel_names()
    # Steps of every size and all layers run the same machine code, so the compiler cannot round them differently.
    variants = Counter((kernel["name"], str(kernel["constants"])) for kernel in kernels)
    assert {count for (name, _), count in variants.items() if name in RECURRENT_KERNELS} <= {1}
    windowed = [kernel for kernel in kernels if kernel["constants"].get("WINDOW")]
    assert {variants["attend", str(kernel["constants"])] for kernel in windowed} <= {1}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[capability] * 1024, kernel
        may_spill = kernel.get("pool") == "torch.int8" and capability < 90
        assert kernel["spilled"] <= (MAX_INT8_KV_SPILLED_BYTES if may_spill else MAX_SPILLED_BYTES), kernel
        assert kernel["needs_hopper"] == (capability == 90), kernel
        if kernel["name"] == "recur":  # it must load the next tokens' inputs ahead
            assert kernel["instructions"] == ["cp.async.cg"], kernel
        if kernel["name"] == "attend":
            assert kernel["shared"] <= kernel["estimate"], kernel
        if kernel["name"] in ("attend", "matmul", "expert_matmul") and kernel["dtype"] == "torch.bfloat16":
            is_quantized = bool(kernel["constants"].get("PACKING"))
            assert not (is_quantized and kernel["stages_registers"]), kernel  # weights are unpacked where they are used
            by_warp_groups = capability == 90 and kernel["constants"]["BLOCK_N" if is_quantized else "BLOCK_M"] >= 64
            tensor_cores = "wgmma.mma_async" if by_warp_groups else "mma.sync"
            assert kernel["instructions"][0] == tensor_cores, kernel
            # float32 may leave no room to load ahead, and `cg` needs cells that are aligned to 16 bytes.
            if kernel.get("pool") != "torch.float32" and kernel["constants"].get("SLOT_STRIDE", 0) % 16 == 0:
                assert kernel["instructions"] == [tensor_cores, "cp.async.cg"], kernel
