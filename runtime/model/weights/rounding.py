"""Rounds 16-bit weights to codes and factors.

Every machine gets the same codes: loops are vectorized across independent sums, so none is ever reordered or fused.
A change that moves a code must raise `QUANTIZER_VERSION`.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from radix_kernels.layouts import GROUP
from runtime.model.weights.parts import Array

SPAN_GROUPS = 8  # in a grid's layout, so many groups share the float16 of their scales and of their offsets
LANES = 64  # the rows that are fitted side by side

_F = np.float32
_TINY = _F(1e-30)
_MOST_IMPORTANCE = 100

# The grids that are tried: by how many steps a group's least and its greatest weight lie outside of each. They were
# picked one by one, each for adding most to those before it.
_OVERHANGS = np.array([(0.15, 0.15), (0.45, -0.15), (-0.15, 0.3), (-0.75, 0.15), (0.3, 0), (0.15, 0.6)], _F)


def round_to_bytes(rows: Array) -> list[Array]:
    """Signed codes, and a scale for each group."""
    groups = _in_groups(rows)
    scales = _half_at_least(_largest(groups) / _F(127))
    codes = _encode(groups, scales.astype(_F), np.zeros(scales.shape, _F), -127, 127)
    return [codes[:, : rows.shape[1]], scales]


def round_to_grids(rows: Array, bits: int, importance: Array) -> list[Array]:
    """Unsigned codes, the two factors of their scales, and the two of their offsets."""
    groups = _in_groups(rows)
    top = 2**bits - 1
    scales, mean_codes, means = _fit(groups, importance, top)
    *scale_factors, scales = _in_two_levels(scales)
    *offset_factors, offsets = _in_two_levels(scales * mean_codes - means)
    codes = _encode(groups, scales, offsets, 0, top)
    return [codes[:, : rows.shape[1]], *scale_factors, *offset_factors]


def guess_importance(own_squares: Array, value_squares: Array | None) -> Array:
    """[groups, GROUP]: how much an error counts in each column, from sums of the columns' squared weights.

    It counts as much as the column's input is large, and two signs tell that without running the model. Training keeps
    the weights on a large input small, above all in the attention's values. And a few huge weights make the activations
    that the whole model leans on. A wrong guess costs little, as long as no column counts less than an ordinary one.
    """
    own = _relative(own_squares)
    least = own if value_squares is None else np.minimum(own, _relative(value_squares))
    return np.maximum(1 / (least * least), own * own * own).clip(1, _MOST_IMPORTANCE)


def _relative(squares: Array) -> Array:
    """To the median of their group."""
    groups = np.maximum(_in_groups(squares[None])[0], _TINY)
    medians = np.sort(groups, 1)[:, GROUP // 2, None]
    return (groups / medians).clip(1 / _MOST_IMPORTANCE, _MOST_IMPORTANCE)


def _in_groups(rows: Array) -> Array:
    """A short last group is filled up with its last weight."""
    if missing := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, missing)), "edge")
    return np.ascontiguousarray(rows).reshape(len(rows), -1, GROUP)


def _half_at_least(values: Array) -> Array:
    """Rounded up to float16, so that no quotient outgrows its byte."""
    halves = values.astype(np.float16)
    return (halves.view(np.uint16) + (halves < values)).view(np.float16)


def _in_two_levels(values: Array) -> tuple[Array, Array, Array]:
    """A float16 for each span, a byte for each group, and their product."""
    starts = np.arange(0, values.shape[1], SPAN_GROUPS)
    units = _half_at_least(np.maximum.reduceat(np.abs(values), starts, 1) / _F(127))
    spread = units.astype(_F).repeat(SPAN_GROUPS, 1)[:, : values.shape[1]]
    multiples = np.rint(values / np.maximum(spread, _TINY))
    return units, multiples.astype(np.int8), multiples * spread


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # Numba has found no folder that it can write to
        return numba.njit(function, nogil=True, error_model="numpy")


@_compiled
def sum_squares(rows: Array) -> Array:
    """Of each column."""
    sums = np.zeros(rows.shape[1], _F)
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            sums[column] += rows[row, column] * rows[row, column]
    return sums


@_compiled
def _largest(groups: Array) -> Array:
    """Without its sign, a float's bits sort as it does, and integers make a faster loop."""
    count, num_groups, size = groups.shape
    bits = groups.view(np.int32)
    largest = np.empty((count, num_groups), np.int32)
    for row in range(count):
        for group in range(num_groups):
            most = np.int32(0)
            for column in range(size):
                most = max(most, np.int32(bits[row, group, column] & 0x7FFFFFFF))
            largest[row, group] = most
    return largest.view(_F)


@_compiled
def _encode(groups: Array, scales: Array, offsets: Array, bottom: int, top: int) -> Array:
    count, num_groups, size = groups.shape
    codes = np.empty(groups.shape, np.uint8)
    for row in range(count):
        for group in range(num_groups):
            inverse = _F(1) / scales[row, group] if scales[row, group] else _F(0)
            offset = offsets[row, group]
            for column in range(size):
                code = np.rint((groups[row, group, column] + offset) * inverse)
                codes[row, group, column] = np.int32(min(max(code, _F(bottom)), _F(top)))
    return codes.reshape(count, num_groups * size)


@_compiled
def _fit(groups: Array, importance: Array, top: int) -> Array:
    """[3, rows, groups]: each group's best scale, the mean of its codes, and the mean of its weights.

    Each trial rounds to one grid, and fits a line to those codes by least squares. All means and squares are weighted.
    """
    count, num_groups, _ = groups.shape
    found = np.zeros((3, count, num_groups), _F)
    x = np.zeros((GROUP, LANES), _F)
    for first in range(0, count, LANES):
        num_lanes = min(LANES, count - first)
        for group in range(num_groups):
            for lane in range(num_lanes):
                for column in range(GROUP):
                    x[column, lane] = groups[first + lane, group, column]
            best = _fit_lanes(x, importance[group], _F(top))
            for result in range(3):
                for lane in range(num_lanes):
                    found[result, first + lane, group] = best[result, lane]
    return found


@_compiled
def _fit_lanes(x: Array, importance: Array, top: np.float32) -> Array:
    """The same as [3, LANES], for one group of many rows. It overwrites `x`."""
    best = np.zeros((3, LANES), _F)
    total = _F(0)
    for column in range(GROUP):
        total += importance[column]
    for column in range(GROUP):
        share = importance[column] / total
        for lane in range(LANES):
            best[2, lane] += share * x[column, lane]
    ends = np.zeros((2, LANES), _F)
    for column in range(GROUP):
        for lane in range(LANES):
            x[column, lane] -= best[2, lane]
            ends[0, lane] = min(ends[0, lane], x[column, lane])
            ends[1, lane] = max(ends[1, lane], x[column, lane])

    grid = np.empty((2, LANES), _F)  # code = weight * grid[0] + grid[1]
    means = np.empty((3, LANES), _F)  # of code, code * code, and code * weight
    most_explained = np.zeros(LANES, _F)
    for trial in range(len(_OVERHANGS)):
        below = _OVERHANGS[trial, 0]
        steps = top + below + _OVERHANGS[trial, 1]
        for lane in range(LANES):
            grid[0, lane] = steps / max(ends[1, lane] - ends[0, lane], _TINY)
            grid[1, lane] = -ends[0, lane] * grid[0, lane] - below
            means[0, lane] = means[1, lane] = means[2, lane] = 0
        for column in range(GROUP):
            share = importance[column] / total
            for lane in range(LANES):
                code = min(max(np.rint(x[column, lane] * grid[0, lane] + grid[1, lane]), _F(0)), top)
                means[0, lane] += share * code
                means[1, lane] += share * code * code
                means[2, lane] += share * code * x[column, lane]
        for lane in range(LANES):
            scale = means[2, lane] / max(means[1, lane] - means[0, lane] * means[0, lane], _TINY)
            explained = scale * means[2, lane]  # the squared error is the weights' variance less this
            if explained > most_explained[lane]:
                most_explained[lane] = explained
                best[0, lane] = scale
                best[1, lane] = means[0, lane]
    return best
