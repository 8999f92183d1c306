"""One kernel interface with three back ends: Triton (GPU), Numba (CPU) and torch (the reference).

Read `interface` first, and then `reference`, which is the same in plain torch. `cells` is the format of the KV pool,
and `layouts` and `quantized` are that of quantized weights.

In `cpu/`, `backend` turns each operation into tasks for the threads of `team`. The kernels are written with the types
of `compiler` and `vector`. Every product of floats is made of `tile`, and `integer/` has those of quantized weights.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from radix_kernels.interface import Backend

if TYPE_CHECKING:
    import torch


def load_backend(
    name: str, device: torch.device, dtype: torch.dtype, *, threads: int = 1, deterministic: bool = False
) -> Backend:
    """Import only the back end that is asked for: Numba and Triton each take a second to load."""
    if name == "numba":
        from radix_kernels.cpu.backend import NumbaBackend

        return NumbaBackend(threads)
    if name == "triton":
        if device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is first imported
        from radix_kernels.gpu.backend import TritonBackend

        return TritonBackend(device, dtype, deterministic)
    if deterministic:
        from radix_kernels.tokenwise import TokenwiseBackend

        return TokenwiseBackend(device, dtype)
    from radix_kernels.reference import TorchBackend

    return TorchBackend(device, dtype)
