"""int8 KV on every back end, against a transform that is written out as a matrix, and against a pool of float32."""

import math
from dataclasses import replace

import pytest
import torch

from radix_kernels import load_backend
from radix_kernels.cells import Cell, split_kv
from radix_kernels.interface import AttentionLayer, Heads, Windows
from radix_kernels.reference import TorchBackend
from tests.support.attention_cases import Sequences
from tests.support.triton_cases import DEVICE, ON_CARD, TOLERANCE, order_products

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter

LENGTHS = {"numba": 150, "torch": 30, "triton": 700 if ON_CARD else 20}  # several tiles of keys, where that is quick
RING = 768
WINDOW_SLOTS = 2
TRITON_MARKS = [pytest.mark.gpu] if ON_CARD else [pytest.mark.slow]
TRITON_TYPES = [torch.bfloat16, torch.float16] if ON_CARD else [torch.float32]
BACKENDS = [
    pytest.param(("numba", torch.float32), id="numba", marks=pytest.mark.slow),
    pytest.param(("torch", torch.float32), id="torch"),
    *(pytest.param(("triton", dtype), id=f"triton-{dtype}", marks=TRITON_MARKS) for dtype in TRITON_TYPES),
]
# name -> (the model's sizes of heads, the layer)
LAYERS = {
    "64": ({64}, AttentionLayer(heads=Heads(6, 2, 64))),
    "96": ({96}, AttentionLayer(heads=Heads(2, 2, 96))),
    "10": ({10}, AttentionLayer(heads=Heads(2, 1, 10))),
    "wide": ({64, 128}, AttentionLayer(heads=Heads(4, 2, 128), norms_values=True)),
    "window": ({64, 128}, AttentionLayer(heads=Heads(6, 3, 64, window=12), first_head=3, sinks=torch.arange(6.0))),
}


@pytest.fixture(params=BACKENDS)
def load(request, monkeypatch):
    name, dtype = request.param
    pytest.importorskip(name)
    order_products(monkeypatch)
    device = DEVICE if name == "triton" else torch.device("cpu")
    return lambda **options: load_backend(name, device, dtype, **options)


class Problem:
    """A long and a short sequence in one layer, whose pool begins as NaN."""

    def __init__(self, backend, name, dtype=torch.int8, length=None):
        sizes, layer = LAYERS[name]
        self.backend = backend
        self.length = length = length or LENGTHS[backend.name]
        self.entries = [(0, 0, length), (1, 0, 3)]
        self.heads = heads = layer.heads
        device = backend.device
        self.sequences = Sequences.make(heads, [length, 3], device, torch.float32)
        self.num_slots = self.sequences.pool.shape[2]
        cell = Cell.for_heads(sizes, dtype.itemsize)
        num_planes = (4 if heads.window else heads.num_kv) * cell.count_for(heads.size)
        shape = num_planes, WINDOW_SLOTS * self.num_slots, cell.size
        self.planes = torch.full(shape, -1 if cell.is_int8 else torch.nan, dtype=dtype, device=device)
        self.pool, scales = split_kv(self.planes, heads.size)
        self.layer = replace(layer, scales=scales, sinks=None if layer.sinks is None else layer.sinks.to(device))
        shape = 2, length, heads.num_query + 2 * heads.num_kv, heads.size
        qkv = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self.qkv = qkv.bfloat16().to(device, backend.activation_dtype)

    def plan(self, entries):
        batch = self.sequences.batch(entries)
        if self.heads.window:
            offsets = self.num_slots * torch.arange(WINDOW_SLOTS, dtype=torch.int32, device=self.pool.device)
            rings = torch.nn.functional.pad(batch.table, (0, RING - batch.table.shape[1]))
            batch = replace(batch, windows=Windows(rings[:, None] + offsets[:, None], batch.slots[:, None] + offsets))
        return self.backend.plan(batch, self.heads)

    def step(self, entries, stores=True):
        """RoPE turns by no angle, so that each number stays in its column."""
        rope = torch.zeros(self.length, 2, self.heads.size // 2, device=self.pool.device)
        rope[:, 0] = 1
        qkv = torch.cat([self.qkv[row, start : start + length] for row, start, length in entries])
        inputs = (qkv if stores else qkv[:, : self.heads.num_query]).flatten(1).contiguous()
        layer = replace(self.layer, stores=stores)
        plan = self.plan(entries)
        q = self.backend.rope_store(inputs, rope, None, 1e-6, self.pool, plan, None, layer)
        return self.backend.attend(q, self.pool, plan, layer).float()

    def whole(self):
        return self.step(self.entries)

    def in_float32(self, name):
        exact = Problem(TorchBackend(self.backend.device, torch.float32), name, torch.float32, self.length)
        exact.qkv = self.qkv.float()
        return exact


def hadamard_matrix(size):
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    run = torch.ones(1, 1)
    while size // 2 // len(run) % 2 == 0:
        run = torch.kron(pair, run)
    return torch.kron(pair, torch.block_diag(*[run] * (size // 2 // len(run))))


def largest_error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("name", ["64", "96", "10"])
def test_a_head_is_stored_as_its_nearest_codes_and_nothing_else_is_written(load, name):
    problem = Problem(load(), name)
    heads = problem.heads
    problem.qkv[0, 5] = 0
    problem.step([(0, 0, 8)])

    slots = problem.sequences.table[0, :8]
    k, v = problem.qkv[0, :8, heads.num_query :].float().cpu().transpose(0, 1).chunk(2)
    expected = torch.stack([k @ hadamard_matrix(heads.size), v])
    scales = problem.layer.scales[:, :, slots, None].cpu()
    torch.testing.assert_close(scales, expected.abs().amax(3, keepdim=True) / 127, rtol=1e-5, atol=1e-20)
    assert (problem.pool[:, :, slots].cpu() - expected / scales).abs().max() < 0.501
    problem.pool[:, :, slots] = -1
    problem.layer.scales.view(torch.int32)[:, :, slots] = -1
    assert (problem.planes == -1).all()


@pytest.mark.parametrize("name", LAYERS)
def test_attention_is_that_of_the_stored_numbers_and_close_to_that_of_float32(load, name):
    problem = Problem(load(), name)
    problem.qkv[0, :, -1] *= 2**-10  # in float16, such a head's scales are subnormal
    exact = problem.in_float32(name)
    tolerance = TOLERANCE[problem.backend.activation_dtype]
    actual = problem.whole()
    assert largest_error(actual, exact.whole()) < 0.03 + tolerance

    exact.pool.copy_(problem.pool * problem.layer.scales[..., None])
    exact.qkv = exact.qkv @ hadamard_matrix(problem.heads.size).to(actual.device)
    expected = exact.step(exact.entries, stores=False)
    by_head = -1, problem.heads.size
    assert largest_error(actual.view(by_head), expected.view(by_head)) < 2 * tolerance


def test_a_large_column_of_the_keys_leaves_the_others_their_digits(load):
    """Without the transform, the others would be rounded to whole numbers."""
    problem = Problem(load(), "wide")
    problem.qkv[:, :, :4, 7] = 0
    problem.qkv[:, :, 4:6, 7] = 128
    assert largest_error(problem.whole(), problem.in_float32("wide").whole()) < 0.1


@pytest.mark.parametrize("name", ["64", "window"])
def test_chunks_decodes_and_a_layer_that_only_reads_give_the_same_bits(load, name):
    whole = Problem(load(deterministic=True), name).whole()[:-3]
    problem = Problem(load(deterministic=True), name)
    cut = len(whole) - 6
    chunks = [problem.step([(0, 0, cut)]), problem.step([(0, cut, 1), (1, 0, 3)])[:1], problem.step([(0, cut + 1, 5)])]
    assert torch.equal(torch.cat(chunks), whole)
    assert torch.equal(problem.step([(0, cut, 6)], stores=False), whole[cut:])


@pytest.mark.parametrize("value", [-math.inf, math.nan])
@pytest.mark.parametrize("head", [0, 6, 8], ids=["query", "key", "value"])
def test_codes_hide_no_overflow(load, head, value):
    problem = Problem(load(), "64")
    entries = [(0, 0, 4), (1, 0, 2)]
    expected = problem.step(entries)
    problem.qkv[0, 1, head, 35] = value

    actual = problem.step(entries)

    spoiled = actual[1:4] if head else actual[1:2]
    assert not spoiled.isfinite().all(1).any()
    assert torch.equal(actual[4:], expected[4:])
