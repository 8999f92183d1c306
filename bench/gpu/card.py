"""What the measurements of single kernels share: timing on the card, and a comparison with the reference."""

from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.testing import do_bench

DEVICE = torch.device("cuda")
DTYPE = torch.bfloat16
NUM_INPUTS = 4  # a measurement takes turns on so many inputs, so that a call does not find its data in the L2 cache
TOLERANCE = 1e-2

_CALLS_PER_GRAPH = 2 * NUM_INPUTS


def microseconds(call: Callable[[int], object]) -> float:
    """The median time of `call(number of an input)`. It is replayed from a graph, so that launching does not count."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(_CALLS_PER_GRAPH):
            call(index % NUM_INPUTS)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    replay_ms = median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return 1000 * replay_ms / _CALLS_PER_GRAPH


def compare(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any token, and raise if it is beyond the tolerance."""
    differences = (actual.float() - expected).flatten(1).norm(dim=1)
    error = float((differences / expected.flatten(1).norm(dim=1)).max())
    if not error < TOLERANCE:  # written this way so that NaN fails too
        raise AssertionError(f"a token differs from the reference by {error:.2g} of its norm")
    return error


def last_visible_with_images(num_rows: int, context: int, new: int) -> NDArray[np.int32]:
    """Each row's `new` tokens start with the last 20 of an image. Then come text, an image of 256, and text again."""
    last_visible = np.arange(context - new, context, dtype=np.int32)
    for image in last_visible[:20], last_visible[30:286]:
        image[:] = image[-1:]
    return np.tile(last_visible, num_rows)


def describe() -> dict[str, object]:
    """The card's name, the bandwidth of its fastest copy (bytes read plus bytes written), and its float32 speed."""
    source = torch.randn(1 << 29, dtype=DTYPE, device=DEVICE)
    target = torch.empty_like(source)
    # `copy_` is timed outside a graph. Inside one it goes to the copy engines, which are slower than a kernel.
    driver_us = 1000 * do_bench(lambda: target.copy_(source), return_mode="median")
    kernel_us = microseconds(lambda _: torch.neg(source, out=target))
    bytes_per_s = 2 * source.nbytes / min(driver_us, kernel_us) * 1e6
    square = torch.randn(8192, 8192, device=DEVICE)  # by default, torch multiplies float32 without tensor cores
    multiply_adds_per_s = len(square) ** 3 / do_bench(lambda: square @ square, return_mode="median") * 1e3
    name = torch.cuda.get_device_name()
    return {"name": name, "bytes_per_s": bytes_per_s, "multiply_adds_per_s": multiply_adds_per_s}
