"""Launches Triton kernels on one device, and allocates their tensors. Nothing here waits for the device."""

from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from radix_kernels.gpu import tiles
from radix_kernels.interface import KernelTooLargeError

MAX_STEP_TOKENS = 1 << 18  # the buffers that hold a step's plan have room for so many


class Launcher:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the activations
        self.chip = tiles.Chip.of(device)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def place(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return weight.to(self.device, dtype or self.dtype).contiguous()

    def upload(self, array: NDArray[np.int32], buffer: Tensor) -> None:
        source = torch.from_numpy(array)
        if buffer.is_cuda:
            source = source.pin_memory()  # so that the copy does not wait for the card
        buffer[: len(source)].copy_(source, non_blocking=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
        try:
            kernel[grid](*arguments, **keywords, **self.options)
        except triton.OutOfResources as error:
            raise KernelTooLargeError(
                f"the kernel `{kernel.__name__}` needs more {error.name} than this card has "
                f"({error.required} > {error.limit})"
            ) from error

    def launch_product(
        self, kernel: Any, grid: tuple[int, ...], tile: tiles.ProductTile, *arguments: object, **constants: object
    ) -> None:
        self.launch(
            kernel,
            grid,
            *arguments,
            **constants,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # or the assembler spills to make room for more programs than shared memory allows
        )

    def launch_elementwise(self, kernel: Any, shape: torch.Size, *arguments: object) -> None:
        """One program for each block of each row."""
        num_tokens, size = shape
        block = 1024
        self.launch(kernel, (num_tokens, cdiv(size, block)), *arguments, SIZE=size, BLOCK=block)

    def launch_norm(self, kernel: Any, shape: torch.Size, *arguments: object) -> None:
        """One program for each row."""
        num_tokens, size = shape
        block = next_power_of_2(size)
        warps = min(max(block // 512, 1), 16)
        self.launch(kernel, (num_tokens,), *arguments, SIZE=size, BLOCK=block, num_warps=warps)

    @property
    def options(self) -> dict[str, bool]:
        """What every launch gets."""
        chained = self.chip.can_chain
        return {"CHAINED": chained, "launch_pdl": chained, "enable_fp_fusion": True}
