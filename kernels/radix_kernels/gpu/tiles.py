"""Tile sizes, by architecture. Hopper's were measured on an H100; the others fit the 99 KiB of the smallest cards."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Chip:
    capability: int  # 80 is an A100, 90 an H100; 0 is Triton's interpreter
    num_processors: int

    @staticmethod
    def of(device: torch.device) -> "Chip":
        if device.type != "cuda":
            return Chip(0, 4)
        properties = torch.cuda.get_device_properties(device)
        return Chip(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


@dataclass(frozen=True, slots=True)
class AttentionTile:
    rows: int  # tokens times the query heads of one KV head
    keys: int
    warps: int
    stages: int
    resident: int  # programs that one multiprocessor holds at once


@dataclass(frozen=True, slots=True)
class ProductTile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    prefetch: int = 0  # elements of each weight row


LONG_STEP_TOKENS = 2048  # above this a step is mostly prefill, which may gain from more queries per tile
_ANY = 1 << 31

# (Hopper, head size) -> the tile for short steps, for long steps, and for every step in deterministic mode,
# where prefill and decode must run the very same code, and a second accumulator takes up registers.
_ATTENTION = {
    (True, 64): (AttentionTile(64, 128, 4, 5, 2), AttentionTile(64, 128, 4, 5, 2), AttentionTile(64, 64, 4, 5, 2)),
    (True, 128): (AttentionTile(64, 64, 4, 5, 2), AttentionTile(128, 64, 8, 5, 1), AttentionTile(64, 32, 4, 7, 2)),
    (False, 64): (AttentionTile(64, 64, 4, 5, 2), AttentionTile(128, 64, 8, 5, 1), AttentionTile(64, 64, 4, 5, 2)),
    (False, 128): (AttentionTile(64, 32, 4, 5, 2), AttentionTile(128, 32, 8, 5, 1), AttentionTile(64, 16, 4, 7, 2)),
}
_SMALL_ATTENTION = AttentionTile(32, 32, 8, 1, 1)  # float32, and heads beyond 128
_INTERPRETED_ATTENTION = AttentionTile(64, 256, 4, 1, 1)

# Hopper -> (most rows, most columns, tile); the first that fits is taken. On Hopper a narrow matrix gets a tile whose
# shared memory allows one program per multiprocessor: started early, programs would otherwise crowd onto a few.
_PRODUCTS = {
    True: (
        (16, 4096, ProductTile(16, 32, 256, 4, 6, prefetch=1024)),
        (16, _ANY, ProductTile(16, 16, 512, 2, 3, prefetch=1024)),
        (64, 4096, ProductTile(64, 32, 256, 4, 4)),
        (64, 8192, ProductTile(64, 64, 128, 4, 6)),
        (64, _ANY, ProductTile(64, 128, 128, 4, 4)),
        (128, 4096, ProductTile(64, 64, 128, 4, 6)),
        (128, 8192, ProductTile(128, 64, 128, 8, 4)),
        (128, _ANY, ProductTile(128, 128, 64, 8, 5)),
        (256, 4096, ProductTile(128, 64, 128, 8, 4)),
        (256, 8192, ProductTile(128, 128, 64, 8, 5)),
        (512, 4096, ProductTile(128, 128, 64, 8, 5)),
        (_ANY, _ANY, ProductTile(128, 256, 64, 8, 3)),
    ),
    False: (
        (16, _ANY, ProductTile(16, 32, 256, 4, 4)),
        (128, _ANY, ProductTile(64, 64, 64, 4, 4)),
        (_ANY, _ANY, ProductTile(128, 128, 32, 8, 4)),
    ),
}
_SMALL_PRODUCT = ProductTile(32, 64, 32, 4, 2)  # float32
_INTERPRETED_PRODUCT = ProductTile(64, 256, 128, 4, 1)


def attention_tile(
    chip: Chip, dtype: torch.dtype, head_size: int, num_tokens: int, deterministic: bool
) -> AttentionTile:
    if chip.capability == 0:
        return _INTERPRETED_ATTENTION
    if dtype.itemsize > 2 or head_size > 128:
        return _SMALL_ATTENTION
    short, long, fixed = _ATTENTION[chip.is_hopper, 64 if head_size <= 64 else 128]
    return fixed if deterministic else long if num_tokens > LONG_STEP_TOKENS else short


def product_tile(chip: Chip, dtype: torch.dtype, num_rows: int, num_columns: int) -> ProductTile:
    if chip.capability == 0:
        return _INTERPRETED_PRODUCT
    if dtype.itemsize > 2:
        return _SMALL_PRODUCT
    return next(
        tile for rows, columns, tile in _PRODUCTS[chip.is_hopper] if num_rows <= rows and num_columns <= columns
    )


def beats_cublas(chip: Chip, dtype: torch.dtype, num_rows: int) -> bool:
    """Where reading the weights is all the work, our product wins by starting early and fusing the activation."""
    return chip.is_hopper and dtype.itemsize == 2 and num_rows <= 64
