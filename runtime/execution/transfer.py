"""Copies between host and device. On CUDA neither direction makes the host wait for work that is under way."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray, device: torch.device) -> Tensor:
    """On the CPU the result shares the array's memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_ints(device: torch.device, *arrays: NDArray[np.integer]) -> tuple[Tensor, ...]:
    """Several flat arrays as int32, in one copy."""
    packed = upload(np.concatenate(arrays, dtype=np.int32), device)
    return packed.split_with_sizes([len(array) for array in arrays])


def download(tensor: Tensor) -> Callable[[], list]:
    """Start a copy, and return a function that waits for it (and for no later work)."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> list:
        done.synchronize()
        return copy.tolist()

    return wait
