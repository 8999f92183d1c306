"""Groups the pairs of a token and a chosen expert by expert, into the blocks that the experts' products work on."""

from __future__ import annotations

from typing import NamedTuple

from radix_kernels.cpu.compiler import Floats, Ints, as_ints, ceil_div

# The table of blocks is their number, followed by these fields for each. A block's rows are sorted pairs.
BLOCK_FIELDS = 3
EXPERT, FIRST_ROW, NUM_ROWS = range(BLOCK_FIELDS)


class Blocks(NamedTuple):
    """What Python knows of a step's blocks. Their number is found only when the tasks run."""

    table: int  # its address
    most: int


def sort_pairs(
    _: int,
    scratch: Floats,
    blocks: Ints,
    row_of_pair: Ints,
    token_of_row: Ints,
    rows_in_order: Ints,
    chosen: Ints,
    pairs: int,
    top_k: int,
    count: int,
    block_rows: int,
) -> None:
    """A counting sort, as one item."""
    sizes = as_ints(scratch)
    next_rows = sizes + count
    for expert in range(count):
        sizes[expert] = 0
    for pair in range(pairs):
        sizes[chosen[pair]] += 1

    num_blocks = 0
    row = 0
    for expert in range(count):
        next_rows[expert] = row
        cuts = ceil_div(sizes[expert], block_rows)
        for cut in range(cuts):
            block = blocks + 1 + num_blocks * BLOCK_FIELDS
            block[EXPERT] = expert
            block[FIRST_ROW] = row
            block[NUM_ROWS] = (sizes[expert] + cut) // cuts  # even shares, which add up to the size
            row += block[NUM_ROWS]
            num_blocks += 1
    blocks[0] = num_blocks

    for pair in range(pairs):
        row = next_rows[chosen[pair]]
        next_rows[chosen[pair]] += 1
        row_of_pair[pair] = row
        token_of_row[row] = pair // top_k
        rows_in_order[row] = row
