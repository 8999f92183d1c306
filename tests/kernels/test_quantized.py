"""Cutting, joining and widening a quantized matrix must give the values that the same would give on the plain one."""

import pytest
import torch
from torch.nn import functional

from radix_kernels.layouts import Factor, Layout
from radix_kernels.quantized import SplitGroupError, is_alike, stack
from tests.support.quantized import LAYOUTS, in_memory, random_quantized

every_layout = pytest.mark.parametrize("name", LAYOUTS)


def test_a_weight_is_its_scale_times_its_level_less_its_offset():
    layout = Layout("uint4", (Factor("float16", 32), Factor("int8", 16)), (Factor("float32", 32),), zero=8)
    codes = torch.tensor([[9] * 16 + [5] * 16 + [15] * 4], dtype=torch.uint8)
    factors = torch.tensor([[0.5, 2]]).half(), torch.tensor([[3, -1, 2]]).char(), torch.tensor([[0.25, 1]])
    assert in_memory(layout, codes, factors).dequantize().tolist() == [[1.25] * 16 + [1.25] * 16 + [27] * 4]
    backwards = in_memory(layout, codes, factors, torch.arange(36).flip(0).int())
    assert backwards.dequantize()[0, :5].tolist() == [27] * 4 + [1.25]


@every_layout
def test_rows_can_be_picked_and_stacked(name):
    first, second = random_quantized(name, 5, 288), random_quantized(name, 3, 288, seed=1)
    whole = functional.pad(torch.cat([first.dequantize(), second.dequantize()]), (0, 0, 0, 2))
    order = [7, 0, 9, 5, 0, 4, 8]
    assert torch.equal(stack([first, second]).take_rows(order).dequantize(), whole[order])


@every_layout
@pytest.mark.parametrize("columns", [range(256, 512), range(48, 400), [*range(384, 512), *range(128)], range(3, 9)])
def test_columns_can_be_picked(name, columns):
    matrix = random_quantized(name, 3, 512)
    assert torch.equal(matrix.take_columns(columns).dequantize(), matrix.dequantize()[:, list(columns)])


def test_whole_spans_stay_as_compact_as_they_were():
    matrix = random_quantized("q4_k", 3, 1024)
    assert matrix.take_columns(range(512, 1024)).layout == matrix.layout


def test_a_cut_inside_a_group_is_refused():
    with pytest.raises(SplitGroupError, match="24 columns"):
        random_quantized("q8_0", 3, 64).take_columns(range(8, 64))
    with pytest.raises(SplitGroupError, match="lie apart"):
        random_quantized("awq", 3, 256, shuffled=True).take_columns(range(128))


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if layout.coding != "fp8"])
def test_widening_keeps_every_value(name):
    matrix = random_quantized(name, 4, 296)
    assert torch.equal(matrix.widened().dequantize(), matrix.dequantize())
    assert is_alike(matrix.widened(), random_quantized("widened", 4, 296))
