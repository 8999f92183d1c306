"""Cards that are not in this machine, and the kernels for them."""

import ast
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import radix_kernels
from bench.gpu.shapes import SHARED_KIB


def properties_of(capability):
    """What `torch.cuda.get_device_properties` says of such a card."""
    return SimpleNamespace(
        name="Some Card",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_KIB[capability] * 1024,
    )


def chip_of(capability):
    from radix_kernels.gpu.tiles import Chip  # not at the top, since it needs Triton

    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties_of(capability)):
        return Chip.of(torch.device("cuda"))


def triton_kernel_names():
    """Found in the sources: the functions under `triton.jit` that no other such function calls."""
    sources = Path(radix_kernels.__file__).with_name("gpu").rglob("*.py")
    functions = [
        node
        for source in sources
        for node in ast.parse(source.read_text()).body
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    return {function.name for function in functions} - {ast.unparse(call.func) for call in calls}
