"""The tile sizes of the products with quantized matrices, by card and by the size of the step.

None is tuned.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from triton import cdiv

from radix_kernels.gpu.packing import PANEL_ROWS, Packing
from radix_kernels.gpu.tiles import ANY, INTERPRETED_PRODUCT, SLACK_BYTES, Chip, ProductTile

# (most rows, tile)
_HOPPER_PRODUCTS = (
    (16, ProductTile(16, 64, 256, 4, 3, prefetch=1024, splits=8)),
    (64, ProductTile(64, 64, 128, 4, 4, splits=4)),
    (256, ProductTile(128, 128, 64, 8, 4, splits=2)),
    (ANY, ProductTile(256, 128, 64, 8, 4)),
)
_OTHER_PRODUCTS = (
    (16, ProductTile(16, 64, 128, 4, 4, splits=8)),
    (128, ProductTile(64, 64, 64, 4, 4, splits=4)),
    (ANY, ProductTile(128, 128, 64, 8, 3)),
)
_FLOAT32_PRODUCT = ProductTile(16, 32, 64, 4, 2, splits=4)
_PROGRAMS_PER_PROCESSOR = 4  # no sum is split to make more


def product_tile(
    chip: Chip, dtype: torch.dtype, packing: Packing, num_rows: int, num_columns: int, deterministic: bool
) -> ProductTile:
    tile = _tile(chip, dtype, packing, num_rows)
    num_tiles = cdiv(num_rows, tile.rows) * cdiv(num_columns, tile.columns)
    splits = 1 if deterministic else tile.splits
    while splits > 1 and splits * num_tiles > _PROGRAMS_PER_PROCESSOR * chip.num_processors:
        splits //= 2
    return replace(tile, splits=splits)


def expert_tile(chip: Chip, dtype: torch.dtype, packing: Packing, rows_per_expert: float) -> ProductTile:
    return _tile(chip, dtype, packing, min(2 * rows_per_expert, 256))


def _tile(chip: Chip, dtype: torch.dtype, packing: Packing, num_rows: float) -> ProductTile:
    table = _HOPPER_PRODUCTS if chip.is_hopper else _OTHER_PRODUCTS
    return _fit(chip, dtype, packing, next(tile for rows, tile in table if num_rows <= rows))


@cache
def _fit(chip: Chip, dtype: torch.dtype, packing: Packing, tile: ProductTile) -> ProductTile:
    if chip.is_interpreter:
        return replace(INTERPRETED_PRODUCT, splits=2)
    if not chip.uses_tensor_cores(dtype):
        tile = _FLOAT32_PRODUCT
    words = sum(tile.depth // math.gcd(field.columns, tile.depth) * field.run_words for field in packing.fields)
    stage_bytes = tile.rows * tile.depth * dtype.itemsize + tile.columns // PANEL_ROWS * 4 * words
    return replace(tile, stages=min(tile.stages, max((chip.shared_bytes - SLACK_BYTES) // stage_bytes, 1)))
