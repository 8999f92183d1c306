"""What the tests of the Triton kernels share. They run on the card if there is one, and else in the interpreter."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from radix_kernels import load_backend
from radix_kernels.reference import TorchBackend

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CARD else "cpu")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
REFERENCE = TorchBackend(DEVICE, torch.float32)

# The marks of a whole file. The interpreter warns because it also computes on padding.
TRITON_MARKS = [pytest.mark.gpu] if ON_CARD else [pytest.mark.filterwarnings("ignore::RuntimeWarning")]

needs_card = pytest.mark.skipif(not ON_CARD, reason="needs a CUDA card")
every_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE) if ON_CARD else [torch.float32], ids=str)
both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])

if not ON_CARD and find_spec("triton"):
    from bench.gpu import interpreter

    interpreter.skip_idle_work()


def order_products(monkeypatch):
    """For tests of equal bits. On a card it changes nothing."""
    if not ON_CARD and find_spec("triton"):
        monkeypatch.setattr(np, "matmul", interpreter.ordered_matmul)


def triton_backend(dtype, deterministic=False):
    return load_backend("triton", DEVICE, dtype, deterministic=deterministic)


def unsplit_backend(dtype):
    """It is deterministic, and plans for one multiprocessor, so that no tile of a prefill is split."""
    backend = triton_backend(dtype, deterministic=True)
    backend.launcher.chip = replace(backend.launcher.chip, num_processors=1)
    return backend


def random(*shape, dtype):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def assert_close(actual, expected, dtype):
    """Row by row, so that one wrong token cannot hide among many."""
    assert actual.shape == expected.shape
    error = (actual.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert error.max() < TOLERANCE[dtype]
