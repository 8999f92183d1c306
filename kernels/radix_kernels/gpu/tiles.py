"""The tile sizes of the kernels, by card and by the size of the step.

Hopper's tiles for attention with heads up to 128 and for dense products were measured on an H100.
The others are not tuned.

A tile from the tables shrinks until it fits the card's shared memory. What it needs there is an estimate from above,
which the tests compare with the compiler's figure.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from triton import next_power_of_2

from radix_kernels.interface import Heads

_LEAST_SIDE = 16  # of a tile that Triton can multiply
SLACK_BYTES = 2048  # of shared memory, for slot numbers, reductions and barriers
MOST_RESIDENT_PROGRAMS = 32  # that one multiprocessor holds, however small they are


@dataclass(frozen=True, slots=True)
class Chip:
    capability: int  # 80 is an A100, 90 an H100; 0 is Triton's interpreter
    num_processors: int
    shared_bytes: int  # the most shared memory that one program may have

    @staticmethod
    def of(device: torch.device) -> "Chip":
        if device.type != "cuda":
            return Chip(0, 4, 1 << 30)
        properties = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # not in torch's stubs
        return Chip(capability, properties.multi_processor_count, shared_bytes)

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def is_interpreter(self) -> bool:
        return self.capability == 0

    @property
    def can_chain(self) -> bool:
        """Whether a kernel may start before the previous one ends: see `chain`."""
        return self.capability >= 90

    @property
    def least_product_rows(self) -> int:
        """Blackwell's server chips multiply tiles of fewer rows by another instruction, which may round otherwise."""
        return 64 if 100 <= self.capability < 120 else _LEAST_SIDE

    @property
    def neighbours(self) -> int:
        """How many neighbouring weights Triton gives one thread in a quantized product. Only speed depends on it."""
        return 2 if 90 <= self.capability < 120 else 4

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton leaves those of older cards unused, and multiplies in float32 there."""
        return self.capability >= 80 and dtype.itemsize == 2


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
    splits: int = 1  # at most so many programs share a sum; only for a quantized matrix


class _AttentionTiles(NamedTuple):
    short_step: AttentionTile
    long_step: AttentionTile
    deterministic: AttentionTile  # for every step, since prefill and decode must run the very same code


LONG_STEP_TOKENS = 2048  # above this a step is mostly prefill, which may gain from more queries per tile
ANY = 1 << 31  # in a table, a bound that every size meets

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
_WIDE_HEAD_ATTENTION = AttentionTile(32, 32, 8, 5, 1)  # for heads beyond 128, where 64 rows would spill registers
_WIDEST_HEAD_ATTENTION = AttentionTile(32, 16, 8, 5, 1)  # beyond 256, if 32 keys find no room
_SMALL_ATTENTION = AttentionTile(32, 32, 8, 1, 1)  # without tensor cores
_INTERPRETED_ATTENTION = AttentionTile(64, 256, 4, 1, 1)

# (most rows, most columns, tile); the first that fits is taken. On Hopper a narrow matrix gets a tile that fills a
# multiprocessor's shared memory. Programs that start early would otherwise crowd onto the few that are free.
_HOPPER_PRODUCTS = (
    (16, 4096, ProductTile(16, 32, 256, 4, 6, prefetch=1024)),
    (16, ANY, ProductTile(16, 16, 512, 2, 3, prefetch=1024)),
    (64, 4096, ProductTile(64, 32, 256, 4, 4)),
    (64, 8192, ProductTile(64, 64, 128, 4, 6)),
    (64, ANY, ProductTile(64, 128, 128, 4, 4)),
    (128, 4096, ProductTile(64, 64, 128, 4, 6)),
    (128, 8192, ProductTile(128, 64, 128, 8, 4)),
    (128, ANY, ProductTile(128, 128, 64, 8, 5)),
    (256, 4096, ProductTile(128, 64, 128, 8, 4)),
    (256, 8192, ProductTile(128, 128, 64, 8, 5)),
    (512, 4096, ProductTile(128, 128, 64, 8, 5)),
    (ANY, ANY, ProductTile(128, 256, 64, 8, 3)),
)
_OTHER_PRODUCTS = (
    (16, ANY, ProductTile(16, 32, 256, 4, 4)),
    (128, ANY, ProductTile(64, 64, 64, 4, 4)),
    (ANY, ANY, ProductTile(128, 128, 32, 8, 4)),
)

# (most tokens, tile). A router has few columns, so its tiles are narrow to keep more multiprocessors busy.
_FEW_ROUTED_TOKENS = 256
_FLOAT32_ROUTER = ProductTile(16, 16, 64, 4, 4)
_HOPPER_ROUTERS = (
    (_FEW_ROUTED_TOKENS, ProductTile(16, 16, 256, 2, 8, prefetch=2048)),
    (ANY, ProductTile(64, 64, 128, 4, 4)),
)
_OTHER_ROUTERS = (
    (_FEW_ROUTED_TOKENS, ProductTile(16, 16, 256, 2, 4)),
    (ANY, ProductTile(64, 64, 64, 4, 4)),
)

# (most rows that an expert gets on average, tile)
_HOPPER_EXPERTS = (
    (8, ProductTile(16, 64, 128, 4, 4)),
    (48, ProductTile(64, 128, 64, 4, 4)),
    (ANY, ProductTile(128, 256, 64, 8, 4)),
)
_OTHER_EXPERTS = (
    (8, ProductTile(16, 64, 128, 4, 4)),
    (48, ProductTile(64, 64, 64, 4, 4)),
    (ANY, ProductTile(128, 128, 32, 8, 4)),
)

_FLOAT32_PRODUCT = ProductTile(32, 64, 32, 4, 2)
INTERPRETED_PRODUCT = ProductTile(64, 256, 128, 4, 1)


def padded_head_size(head_size: int) -> int:
    return max(next_power_of_2(head_size), _LEAST_SIDE)


def attention_tile(chip: Chip, dtype: torch.dtype, heads: Heads, num_tokens: int, deterministic: bool) -> AttentionTile:
    """The tile for a pool whose type is no wider than `dtype`. For any other, `fit_attention` shrinks it further."""
    group_rows = next_power_of_2(heads.num_query // heads.num_kv)  # a tile holds at least one token's heads
    tile = _listed_attention_tile(chip, dtype, heads.size, num_tokens, deterministic)
    tile = replace(tile, rows=max(tile.rows, group_rows))
    while tile.rows > max(group_rows, _LEAST_SIDE):
        leanest = replace(tile, keys=_LEAST_SIDE, stages=1)
        if attention_bytes(chip, leanest, dtype, dtype, heads.size) <= chip.shared_bytes:
            break
        tile = replace(tile, rows=tile.rows // 2)
    return fit_attention(chip, tile, dtype, dtype, heads.size)


def _listed_attention_tile(
    chip: Chip, dtype: torch.dtype, head_size: int, num_tokens: int, deterministic: bool
) -> AttentionTile:
    if chip.is_interpreter:
        return _INTERPRETED_ATTENTION
    if not chip.uses_tensor_cores(dtype):
        return _SMALL_ATTENTION
    if head_size > 256 and (deterministic or not chip.is_hopper):
        return _WIDEST_HEAD_ATTENTION
    if head_size > 128:
        return _WIDE_HEAD_ATTENTION
    table = _HOPPER_ATTENTION if chip.is_hopper else _OTHER_ATTENTION
    options = table[64 if head_size <= 64 else 128]
    if deterministic:
        return options.deterministic
    return options.long_step if num_tokens > LONG_STEP_TOKENS else options.short_step


@cache
def fit_attention(
    chip: Chip, tile: AttentionTile, dtype: torch.dtype, pool_dtype: torch.dtype, head_size: int
) -> AttentionTile:
    """Give up stages, and then keys, until the tile fits. Its rows stay, because a plan is made for them."""
    if pool_dtype == torch.int8:  # widening codes and loading scales take registers, so the largest tiles would spill
        keys = min(tile.keys, 32) if tile.rows > 64 else tile.keys
        tile = replace(tile, keys=keys, stages=min(tile.stages, 5))
    while attention_bytes(chip, tile, dtype, pool_dtype, head_size) > chip.shared_bytes:
        if tile.stages > 1:
            tile = replace(tile, stages=max(tile.stages - 2, 1))
        elif tile.keys > _LEAST_SIDE:
            tile = replace(tile, keys=tile.keys // 2)
        else:
            break  # the estimate may be too high; if not, the launch says what is missing
    return tile


def attention_bytes(
    chip: Chip, tile: AttentionTile, dtype: torch.dtype, pool_dtype: torch.dtype, head_size: int
) -> int:
    """The most shared memory that `attend` needs."""
    width = padded_head_size(head_size)
    operand_bytes = 2 if chip.uses_tensor_cores(dtype) else 4
    queries = tile.rows * width * operand_bytes
    # Slots are loaded before their keys, so a pair of buffers, for keys and for values, takes two stages.
    buffers = 2 * ((tile.stages + 1) // 2)
    if width > 256 and tile.rows < 64:
        # So few rows leave the last pair unused. With heads this wide, counting it would leave no room to load ahead.
        buffers = max(buffers - 2, 1)
    keys_and_values = buffers * tile.keys * width * max(operand_bytes, pool_dtype.itemsize)
    scores = tile.rows * tile.keys * 4
    results = tile.rows * width * 4  # on their way out, when the rest is no longer needed
    return max(queries + keys_and_values + scores, results) + SLACK_BYTES


def rope_block(head_size: int) -> int:
    """How many heads one program of `rope_store` holds in its registers."""
    return 16 if head_size <= 256 else 8


def merge_block(head_size: int) -> int:
    """How many heads one program of `merge` holds in its registers."""
    return 4 if head_size <= 256 else 2


@cache
def _fit_product(chip: Chip, dtype: torch.dtype, listed: ProductTile) -> ProductTile:
    """A table's tile, as this card can run it. No change here moves a bit of the result."""
    if chip.is_interpreter:
        return INTERPRETED_PRODUCT
    if not chip.uses_tensor_cores(dtype):
        return _FLOAT32_PRODUCT
    rows = max(listed.rows, chip.least_product_rows)
    warps = listed.warps if rows == listed.rows else 4  # as many as that instruction takes
    stage_bytes = (rows + listed.columns) * listed.depth * dtype.itemsize
    most_stages = max((chip.shared_bytes - SLACK_BYTES) // stage_bytes, 1)
    return replace(listed, rows=rows, warps=warps, stages=min(listed.stages, most_stages))


def product_tile(chip: Chip, dtype: torch.dtype, num_rows: int, num_columns: int) -> ProductTile:
    table = _HOPPER_PRODUCTS if chip.is_hopper else _OTHER_PRODUCTS
    suitable = (tile for rows, columns, tile in table if num_rows <= rows and num_columns <= columns)
    return _fit_product(chip, dtype, next(suitable))


def router_tile(chip: Chip, dtype: torch.dtype, num_tokens: int) -> ProductTile:
    if not chip.uses_tensor_cores(dtype) and num_tokens <= _FEW_ROUTED_TOKENS and not chip.is_interpreter:
        return _FLOAT32_ROUTER
    table = _HOPPER_ROUTERS if chip.is_hopper else _OTHER_ROUTERS
    suitable = (tile for tokens, tile in table if num_tokens <= tokens)
    return _fit_product(chip, dtype, next(suitable))


def expert_tile(chip: Chip, dtype: torch.dtype, rows_per_expert: float) -> ProductTile:
    table = _HOPPER_EXPERTS if chip.is_hopper else _OTHER_EXPERTS
    suitable = (tile for rows, tile in table if rows_per_expert <= rows)
    return _fit_product(chip, dtype, next(suitable))


def state_columns(chip: Chip) -> int:
    """The most columns of a head's matrix that one program of `recur` keeps. Its sums depend on this number.

    Eight float32 are one sector of memory. They make 256 programs of one sequence with 16 heads of 128.
    """
    return 128 if chip.is_interpreter else 8


def draw_block(chip: Chip, vocab_size: int) -> int:
    """How many logits `draw` reads at once. It holds two such blocks of float32 in shared memory."""
    block = min(next_power_of_2(vocab_size), 8192)
    while 2 * 4 * block + SLACK_BYTES > chip.shared_bytes:
        block //= 2
    return block


def sort_block(num_choices: int) -> tuple[int, int]:
    """How many choices `sort_choices` reads at once, and its number of warps."""
    return (256, 1) if num_choices <= 256 else (4096, 16)


def beats_cublas(chip: Chip, dtype: torch.dtype, num_rows: int) -> bool:
    """Where reading the weights is all the work, our product wins by starting early and fusing the activation."""
    return chip.is_hopper and dtype.itemsize == 2 and num_rows <= 64
