"""The tile sizes of the kernels, by card and by the size of the step.

Hopper's tiles for attention and for dense products were measured on an H100. The others are not tuned. Those for
other cards fit the 99 KiB of shared memory of the smallest ones.
"""

from dataclasses import dataclass
from typing import NamedTuple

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

    @property
    def is_interpreter(self) -> bool:
        return self.capability == 0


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


class _AttentionTiles(NamedTuple):
    short_step: AttentionTile
    long_step: AttentionTile
    deterministic: AttentionTile  # for every step, since prefill and decode must run the very same code


LONG_STEP_TOKENS = 2048  # above this a step is mostly prefill, which may gain from more queries per tile
_ANY = 1 << 31

# By head size. Deterministic tiles have fewer keys, because a second accumulator takes up registers.
_HOPPER_ATTENTION = {
    64: _AttentionTiles(
        short_step=AttentionTile(64, 128, 4, 5, 2),
        long_step=AttentionTile(64, 128, 4, 5, 2),
        deterministic=AttentionTile(64, 64, 4, 5, 2),
    ),
    128: _AttentionTiles(
        short_step=AttentionTile(64, 64, 4, 5, 2),
        long_step=AttentionTile(128, 64, 8, 5, 1),
        deterministic=AttentionTile(64, 32, 4, 7, 2),
    ),
}
_OTHER_ATTENTION = {
    64: _AttentionTiles(
        short_step=AttentionTile(64, 64, 4, 5, 2),
        long_step=AttentionTile(128, 64, 8, 5, 1),
        deterministic=AttentionTile(64, 32, 4, 5, 2),
    ),
    128: _AttentionTiles(
        short_step=AttentionTile(64, 32, 4, 5, 2),
        long_step=AttentionTile(128, 32, 8, 5, 1),
        deterministic=AttentionTile(64, 16, 4, 7, 2),
    ),
}
_SMALL_ATTENTION = AttentionTile(32, 32, 8, 1, 1)  # for float32, and for heads beyond 128
_INTERPRETED_ATTENTION = AttentionTile(64, 256, 4, 1, 1)

# (most rows, most columns, tile); the first that fits is taken. On Hopper a narrow matrix gets a tile that fills a
# multiprocessor's shared memory. Programs that start early would otherwise crowd onto the few that are free.
_HOPPER_PRODUCTS = (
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
)
_OTHER_PRODUCTS = (
    (16, _ANY, ProductTile(16, 32, 256, 4, 4)),
    (128, _ANY, ProductTile(64, 64, 64, 4, 4)),
    (_ANY, _ANY, ProductTile(128, 128, 32, 8, 4)),
)

# (most tokens, tile). A router has few columns, so its tiles are narrow to keep more multiprocessors busy.
_FEW_ROUTED_TOKENS = 256
_FLOAT32_ROUTER = ProductTile(16, 16, 64, 4, 4)
_HOPPER_ROUTERS = (
    (_FEW_ROUTED_TOKENS, ProductTile(16, 16, 256, 2, 8, prefetch=2048)),
    (_ANY, ProductTile(64, 64, 128, 4, 4)),
)
_OTHER_ROUTERS = (
    (_FEW_ROUTED_TOKENS, ProductTile(16, 16, 256, 2, 4)),
    (_ANY, ProductTile(64, 64, 64, 4, 4)),
)

# (most rows that an expert gets on average, tile)
_HOPPER_EXPERTS = (
    (8, ProductTile(16, 64, 128, 4, 4)),
    (48, ProductTile(64, 128, 64, 4, 4)),
    (_ANY, ProductTile(128, 256, 64, 8, 4)),
)
_OTHER_EXPERTS = (
    (8, ProductTile(16, 64, 128, 4, 4)),
    (48, ProductTile(64, 64, 64, 4, 4)),
    (_ANY, ProductTile(128, 128, 32, 8, 4)),
)

_FLOAT32_PRODUCT = ProductTile(32, 64, 32, 4, 2)
_INTERPRETED_PRODUCT = ProductTile(64, 256, 128, 4, 1)


def attention_tile(
    chip: Chip, dtype: torch.dtype, head_size: int, num_tokens: int, deterministic: bool
) -> AttentionTile:
    if chip.is_interpreter:
        return _INTERPRETED_ATTENTION
    if dtype.itemsize > 2 or head_size > 128:
        return _SMALL_ATTENTION
    table = _HOPPER_ATTENTION if chip.is_hopper else _OTHER_ATTENTION
    options = table[64 if head_size <= 64 else 128]
    if deterministic:
        return options.deterministic
    return options.long_step if num_tokens > LONG_STEP_TOKENS else options.short_step


def _untuned_tile(chip: Chip, dtype: torch.dtype) -> ProductTile | None:
    """The one tile for all products where no tensor cores run them."""
    if chip.is_interpreter:
        return _INTERPRETED_PRODUCT
    return _FLOAT32_PRODUCT if dtype.itemsize > 2 else None


def product_tile(chip: Chip, dtype: torch.dtype, num_rows: int, num_columns: int) -> ProductTile:
    table = _HOPPER_PRODUCTS if chip.is_hopper else _OTHER_PRODUCTS
    fitting = (tile for rows, columns, tile in table if num_rows <= rows and num_columns <= columns)
    return _untuned_tile(chip, dtype) or next(fitting)


def router_tile(chip: Chip, dtype: torch.dtype, num_tokens: int) -> ProductTile:
    if dtype.itemsize > 2 and num_tokens <= _FEW_ROUTED_TOKENS and not chip.is_interpreter:
        return _FLOAT32_ROUTER
    table = _HOPPER_ROUTERS if chip.is_hopper else _OTHER_ROUTERS
    fitting = (tile for tokens, tile in table if num_tokens <= tokens)
    return _untuned_tile(chip, dtype) or next(fitting)


def expert_tile(chip: Chip, dtype: torch.dtype, rows_per_expert: float) -> ProductTile:
    table = _HOPPER_EXPERTS if chip.is_hopper else _OTHER_EXPERTS
    fitting = (tile for rows, tile in table if rows_per_expert <= rows)
    return _untuned_tile(chip, dtype) or next(fitting)


def sort_block(num_choices: int) -> tuple[int, int]:
    """How many choices `sort_choices` reads at once, and its number of warps."""
    return (256, 1) if num_choices <= 256 else (4096, 16)


def beats_cublas(chip: Chip, dtype: torch.dtype, num_rows: int) -> bool:
    """Where reading the weights is all the work, our product wins by starting early and fusing the activation."""
    return chip.is_hopper and dtype.itemsize == 2 and num_rows <= 64
