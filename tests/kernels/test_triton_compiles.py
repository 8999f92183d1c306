"""Every tile in the table, compiled to machine code for an A100 and an H100. No card is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KERNELS = {
    *("activate_multiply", "add", "add_norm", "norm_columns", "rope_store", "scale", "sigmoid_gate"),
    *("choose_experts", "sort_choices", "expert_matmul", "sum_choices"),
    *("attend", "merge", "matmul", "draw"),
}

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # an A100 has 163 KiB, but its tiles also serve the consumer cards


@pytest.fixture(scope="module")
def kernels():
    root = Path(__file__).parents[2]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    compilers = {
        capability: subprocess.Popen(
            [sys.executable, "-m", "tests.support.triton_compile", str(capability)],
            cwd=root,
            env=environment,
            stdout=subprocess.PIPE,
        )
        for capability in SHARED_BYTES
    }
    outputs = {capability: compiler.communicate()[0] for capability, compiler in compilers.items()}
    assert not any(compiler.returncode for compiler in compilers.values())
    return {capability: list(map(json.loads, output.splitlines())) for capability, output in outputs.items()}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_fits_the_card_without_spills(kernels, capability):
    names = {kernel["name"] for kernel in kernels[capability]}
    assert names == KERNELS
    assert [kernel for kernel in kernels[capability] if kernel["shared"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in kernels[capability] if kernel["spilled"]] == []


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_products_and_attention_use_tensor_cores_and_pipelined_loads(kernels, capability):
    for kernel in kernels[capability]:
        if kernel["name"] in ("attend", "matmul", "expert_matmul") and kernel["dtype"] == "torch.bfloat16":
            by_warp_groups = capability == 90 and kernel["constants"]["BLOCK_M"] >= 64
            assert kernel["instructions"] == ["wgmma.mma_async" if by_warp_groups else "mma.sync", "cp.async.cg"]
