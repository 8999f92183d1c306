"""Turns a tile of a packed matrix into weights, in registers. `packing` describes what it reads.

Triton works out the registers' layout backwards from the product, so the reshapes here cost nothing. If it cannot, the
weights take a slow way through shared memory, which the compile tests notice. It can under two conditions:

- The weights are made of nothing but loads and constants: no `tl.arange`, and no scalar.
- The codes are loaded after the factors. The last load's layout is tried on all others, and only a plane's suits them.
"""

import math

import triton
import triton.language as tl

from radix_kernels.gpu import packing
from radix_kernels.gpu.chain import await_inputs, prefetch_once

PANEL_ROWS = tl.constexpr(packing.PANEL_ROWS)
BOTH_HALVES = tl.constexpr(0x10001)  # repeats a 16-bit constant
# No 16-bit number is as large as all of `_shortfall`. This part also keeps small scales from underflowing float16.
LEFT_TO_SCALES = tl.constexpr(512.0)


@triton.constexpr_function
def _gcd(first, second):
    return math.gcd(first, second)


@triton.constexpr_function
def _field(packing, number):
    """Triton 3.6 cannot pass on an attribute of a constant by itself."""
    return packing.fields[number]


@triton.jit
def locate_panels(words, number, first_row, N: tl.constexpr, PACKING: tl.constexpr, BLOCK_N: tl.constexpr):
    """[panels, 1] pointers into the matrix with this number. The last tile wraps around, as in `tile_columns`."""
    NUM_PANELS: tl.constexpr = (N + PANEL_ROWS - 1) // PANEL_ROWS
    panels = (first_row // PANEL_ROWS + tl.arange(0, BLOCK_N // PANEL_ROWS)) % NUM_PANELS
    return words + (number * NUM_PANELS + panels[:, None].to(tl.int64)) * PACKING.panel_words


@triton.jit
def prefetch_panels(panels, k, PACKING: tl.constexpr, COLUMNS: tl.constexpr):
    """Start moving so many columns, from number `k` on, into the L2 cache."""
    NUM_FIELDS: tl.constexpr = PACKING.num_fields
    for number in tl.static_range(NUM_FIELDS):
        _prefetch_field(panels, k, _field(PACKING, number), COLUMNS)


@triton.jit
def _prefetch_field(panels, k, FIELD: tl.constexpr, COLUMNS: tl.constexpr):
    COUNT: tl.constexpr = min((COLUMNS + FIELD.columns - 1) // FIELD.columns * FIELD.run_words, FIELD.size)
    first = tl.minimum(k // FIELD.columns * FIELD.run_words, FIELD.size - COUNT)
    prefetch_once(tl.reshape(panels, (panels.shape[0],)) + FIELD.start + first, 4 * COUNT)


@triton.jit
def _load_words(panels, offsets, FIELD: tl.constexpr, MAY_END: tl.constexpr):
    pointers = panels + FIELD.start + offsets[None, :]
    words = tl.load(pointers, offsets[None, :] < FIELD.size, 0) if MAY_END else tl.load(pointers)
    return words.to(tl.uint32, bitcast=True)


@triton.jit
def _load_plane(
    panels, k, PACKING: tl.constexpr, NUMBER: tl.constexpr, HALF: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
):
    """[rows, BLOCK_K] uint16, with this plane's bits of each code where `_load_codes` wants them."""
    FIELD: tl.constexpr = _field(PACKING, NUMBER)
    PANELS: tl.constexpr = panels.shape[0]
    RUNS: tl.constexpr = BLOCK_K // FIELD.columns
    offsets = k // FIELD.columns * FIELD.run_words + tl.arange(0, RUNS * FIELD.run_words)
    pairs = _load_words(panels, offsets, FIELD, K % BLOCK_K != 0)
    for level in tl.static_range(4):
        if 8 >> level >= FIELD.bits:
            pairs = tl.interleave(pairs, pairs >> (8 >> level))
    TOGETHER: tl.constexpr = PACKING.neighbours // 2
    TURNS: tl.constexpr = FIELD.columns // (4 * PACKING.neighbours)
    pairs = tl.reshape(pairs, (PANELS, RUNS, 8, 4, 2, TURNS, TOGETHER))  # row % 8, thread and row // 8 in the middle
    pairs = tl.reshape(tl.permute(pairs, (0, 4, 2, 1, 5, 3, 6)), (PANELS * PANEL_ROWS, BLOCK_K // 2))

    if PACKING.coding == "fp4" or PACKING.coding == "fp8":
        SIGN: tl.constexpr = FIELD.bits - 1
        FRACTION: tl.constexpr = 1 if PACKING.coding == "fp4" else 3
        signs = pairs & (BOTH_HALVES << SIGN)
        magnitudes = pairs & ((BOTH_HALVES << SIGN) - BOTH_HALVES)
        pairs = (signs << (15 - SIGN)) | (magnitudes << (HALF.fp_mantissa_width - FRACTION))
    else:
        pairs = (pairs & ((BOTH_HALVES << FIELD.bits) - BOTH_HALVES)) << (4 * NUMBER)
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))


@triton.jit
def _load_codes(panels, k, PACKING: tl.constexpr, HALF: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Writes each code into the bits of a 16-bit type, so no card has to convert one.

    A whole number becomes a subnormal one. A float keeps its exponent, under the wider type's bias.
    """
    bits = _load_plane(panels, k, PACKING, 0, HALF, K, BLOCK_K)
    if PACKING.first_scale == 2:
        bits |= _load_plane(panels, k, PACKING, 1, HALF, K, BLOCK_K)
    return bits.to(HALF, bitcast=True)


@triton.constexpr_function
def _shortfall(coding, half):
    """The factor by which the results of `_load_codes` are too small."""
    own_bias = {"fp4": 1, "fp8": 7}.get(coding, 1 - half.fp_mantissa_width)
    return 2.0 ** (half.exponent_bias - own_bias)


@triton.jit
def _decode_factor(bits, FIELD: tl.constexpr):
    """The value in the lowest bits of each word, in float32."""
    DTYPE: tl.constexpr = FIELD.dtype
    if DTYPE == "float32":
        values = bits.to(tl.float32, bitcast=True)
    elif DTYPE == "bfloat16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "int8":  # written into the last bits of 2 ** 23, because a card converts integers slowly
        values = (bits & 0xFF ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif DTYPE == "float8_e4m3fn":
        values = ((bits & 0x80) << 24 | (bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    else:  # a power of two, of which the smallest is a subnormal float32
        values = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _load_factor(panels, k, FIELD: tl.constexpr, TIMES: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """[rows, BLOCK_K] float32. The compiler keeps only one register for the columns that share a value."""
    PANELS: tl.constexpr = panels.shape[0]
    IS_WHOLE_ROW: tl.constexpr = FIELD.bits > 8 and FIELD.columns >= K
    PART: tl.constexpr = BLOCK_K if IS_WHOLE_ROW else _gcd(FIELD.columns, BLOCK_K)  # lies within one run
    PARTS: tl.constexpr = BLOCK_K // PART
    places = tl.arange(0, PARTS * FIELD.run_words)
    if IS_WHOLE_ROW:
        offsets = places
    elif FIELD.columns == PART:
        offsets = k // PART * FIELD.run_words + places
    else:
        runs = (k + places // FIELD.run_words * PART) // FIELD.columns
        offsets = runs * FIELD.run_words + places % FIELD.run_words
    bits = _load_words(panels, offsets, FIELD, K % BLOCK_K != 0)

    if FIELD.bits == 32:
        bits = tl.permute(tl.reshape(bits, (PANELS, PARTS, PANEL_ROWS)), (0, 2, 1))
    else:
        bits = tl.reshape(bits, (PANELS, PARTS, PANEL_ROWS // 2))
        bits = tl.permute(tl.join(bits, bits >> 16), (0, 3, 2, 1))
    if FIELD.bits == 8:
        bits = tl.join(bits, bits >> 8)
    SPANS: tl.constexpr = 2 * PARTS if FIELD.bits == 8 else PARTS
    values = _decode_factor(tl.reshape(bits, (PANELS * PANEL_ROWS, SPANS, 1)), FIELD) * TIMES
    spread = tl.broadcast_to(values, (PANELS * PANEL_ROWS, SPANS, BLOCK_K // SPANS))
    return tl.reshape(spread, (PANELS * PANEL_ROWS, BLOCK_K))


@triton.jit
def _load_product(
    panels, k, PACKING: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr, TIMES: tl.constexpr,
    K: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Of the factors in these fields, and a constant. That goes onto the first, which usually has the fewest values."""
    product = _load_factor(panels, k, _field(PACKING, FIRST), TIMES, K, BLOCK_K)
    for number in tl.static_range(FIRST + 1, END):
        product *= _load_factor(panels, k, _field(PACKING, number), 1, K, BLOCK_K)
    return product


@triton.jit
def _fma(a, b, c):
    """a * b + c. A card takes 16-bit numbers two at a time, but left alone, the compiler often does not."""
    if a.dtype.is_fp32():
        result = tl.fma(a, b, c)
    else:
        ASM: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@triton.jit
def unpack_tile(panels, k, PACKING: tl.constexpr, DTYPE: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """The [rows, BLOCK_K] weights from column `k` on. Those beyond the row's end are finite."""
    HALF: tl.constexpr = tl.float16 if DTYPE.is_fp32() else DTYPE
    scales = _load_product(panels, k, PACKING, PACKING.first_scale, PACKING.first_offset, LEFT_TO_SCALES, K, BLOCK_K)
    if PACKING.num_fields > PACKING.first_offset:
        addends = _load_product(panels, k, PACKING, PACKING.first_offset, PACKING.num_fields, -1, K, BLOCK_K)
    else:
        addends = tl.zeros(scales.shape, tl.float32)
    codes = _load_codes(panels, k, PACKING, HALF, K, BLOCK_K).to(DTYPE)
    growth = tl.full(codes.shape, _shortfall(PACKING.coding, HALF) / LEFT_TO_SCALES, DTYPE)
    levels = _fma(codes, growth, tl.full(codes.shape, -PACKING.zero / LEFT_TO_SCALES, DTYPE))  # this rounds nothing
    return _fma(levels, scales.to(DTYPE), addends.to(DTYPE))


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def look_up(
    tokens,
    words,
    inputs,  # [SIZE] int32 or None: see `Quantized.inputs`
    out,  # [tokens, SIZE]
    N: tl.constexpr,
    PACKING: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The rows of a packed matrix. A program unpacks a piece of its row's whole panel, and keeps only that row."""
    place = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK
    columns = k + tl.arange(0, BLOCK)[None, :]
    targets = columns if inputs is None else tl.load(inputs + columns, columns < SIZE, 0)
    await_inputs(CHAINED)
    row = tl.load(tokens + place)
    panel = locate_panels(words, 0, row, N, PACKING, PANEL_ROWS)
    weights = unpack_tile(panel, k, PACKING, out.dtype.element_ty, SIZE, BLOCK)
    is_wanted = (tl.arange(0, PANEL_ROWS)[:, None] == row % PANEL_ROWS) & (columns < SIZE)
    tl.store(tl.broadcast_to(out + place * SIZE + targets, weights.shape), weights, is_wanted)
