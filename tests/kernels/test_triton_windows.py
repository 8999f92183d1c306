"""Window layers in Triton against the reference: on the card if there is one, and else in the interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from radix_kernels.interface import AttentionLayer, Batch, Heads, Windows
from tests.support.triton_cases import (
    DEVICE,
    ON_CARD,
    REFERENCE,
    TRITON_MARKS,
    assert_close,
    both_modes,
    every_dtype,
    needs_card,
    order_products,
    random,
    triton_backend,
    unsplit_backend,
)

pytest.importorskip("triton")
pytestmark = [*TRITON_MARKS, pytest.mark.slow]

RING = 1024
HEADS_PER_SLOT = 3
OTHER_HEADS = Heads(5, 1, 16)  # every plan is also made for these, which come first


def sinks(count):
    return torch.linspace(-3, 9, count, device=DEVICE)


LAYERS = {
    "one-key": AttentionLayer(heads=Heads(2, 1, 16, window=1), first_head=0),
    "gpt-oss": AttentionLayer(heads=Heads(6, 2, 64, window=128), first_head=2, sinks=sinks(6)),
    "gpt-oss-full": AttentionLayer(heads=Heads(6, 1, 64), sinks=sinks(6)),
    "gemma": AttentionLayer(heads=Heads(2, 1, 256, window=600), first_head=5, norms_values=True),
    "gemma-full": AttentionLayer(heads=Heads(16, 1, 512), norms_values=True),
    "phi": AttentionLayer(heads=Heads(2, 2, 96, window=7), first_head=4),
    "own-slots": AttentionLayer(heads=Heads(3, 1, 24, window=300)),
}
every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


class Contexts:
    """Sequences of any length for one layer, whose K and V lie side by side in wider cells.

    Position p of a row has the KV of position p % `period`, so a long context takes no more memory than a short one.
    For each position that a step must not read, its tables name slot 0, which holds NaN.
    """

    def __init__(self, layer, num_rows, dtype, period=1200):
        heads = layer.heads
        self.layer = layer
        self.dtype = dtype
        planes = heads.num_kv if layer.first_head is None else HEADS_PER_SLOT
        per_token = math.ceil(((layer.first_head or 0) + heads.num_kv) / planes)
        order = torch.randperm(num_rows * per_token * period, generator=torch.Generator().manual_seed(0))
        self.slots = 1 + order.to(DEVICE, torch.int32).view(num_rows, per_token, period)
        cells = random(planes, 1 + len(order), 2, heads.size + 16, dtype=dtype)
        cells[:, 0] = cells[..., heads.size :] = torch.nan
        self.pool = cells[..., : heads.size].movedim(2, 0)
        self.queries = 2 * random(num_rows, period, heads.num_query, heads.size, dtype=dtype)

    def batch(self, entries, shared=()):
        """`entries` lists (row, start, length); `shared` lists (length, entries)."""
        num_rows, per_token, period = self.slots.shape
        rows, starts, lengths = np.array(entries, np.int32).T
        table = self.slots.new_zeros(num_rows, max(starts + lengths))
        rings = self.slots.new_zeros(num_rows, per_token, RING)
        for row, start, length in entries:
            seen = torch.arange(max(start + 1 - (self.layer.heads.window or math.inf), 0), start + length)
            if self.layer.first_head is None:
                table[row, seen] = self.slots[row, 0, seen % period]
            else:
                rings[row, :, seen % RING] = self.slots[row, :, seen % period]

        token_rows, positions = self._tokens(entries)
        windows = Windows(rings, rings[token_rows, :, positions % RING].contiguous())
        groups = [(length, np.array(members, np.int32)) for length, members in shared]
        num_decodes = int(np.argmax(np.append(lengths, 2) > 1))
        slots = table[token_rows, positions]
        return Batch(table, positions, slots, rows, starts, lengths, num_decodes, groups, windows=windows)

    def queries_of(self, entries):
        rows, positions = self._tokens(entries)
        return self.queries[rows, positions % self.queries.shape[1]]

    def attend(self, backend, entries, shared=()):
        plan = backend.plan(self.batch(entries, shared), OTHER_HEADS, self.layer.heads)
        return backend.attend(self.queries_of(entries).to(backend.activation_dtype), self.pool, plan, self.layer)

    def check(self, backend, entries, shared=()):
        assert_close(self.attend(backend, entries, shared), self.attend(REFERENCE, entries), self.dtype)

    def _tokens(self, entries):
        pairs = [(row, start + i) for row, start, length in entries for i in range(length)]
        return torch.tensor(pairs, dtype=torch.int32, device=DEVICE).T.contiguous()


@both_modes
@every_layer
@every_dtype
def test_a_mixed_step_matches_the_reference(layer, dtype, deterministic):
    """Entries end on either side of the window's first move, and one chunk wraps around the ring."""
    window = layer.heads.window
    if window:
        entries = [(0, window - 1, 1), (1, window, 1), (2, 9 * RING + 30, 1), (3, 0, 9), (4, 2 * RING - 20, 37)]
    else:
        entries = [(0, 0, 1), (1, 700, 1), (2, 509, 6)]
    Contexts(layer, len(entries), dtype).check(triton_backend(dtype, deterministic), entries)


@every_dtype
def test_a_prefill_of_several_windows_matches_the_reference(dtype):
    layer = AttentionLayer(heads=Heads(2, 1, 32, window=100), first_head=1)
    Contexts(layer, 1, dtype).check(triton_backend(dtype), [(0, 0, RING if ON_CARD else 330)])


@both_modes
@pytest.mark.parametrize("name", ["gpt-oss-full", "own-slots"])
@every_dtype
def test_a_shared_prefix_has_its_sink_once_and_a_window_ignores_it(name, dtype, deterministic):
    contexts = Contexts(LAYERS[name], 2, dtype)
    contexts.slots[1, :, :600] = contexts.slots[0, :, :600]
    contexts.check(triton_backend(dtype, deterministic), [(0, 610, 1), (1, 700, 1)], [(600, [0, 1])])


@every_dtype
def test_a_sink_far_above_all_scores_leaves_nothing_and_hides_no_overflow(dtype):
    extremes = torch.tensor([1000.0, -1000.0], device=DEVICE)
    contexts = Contexts(AttentionLayer(heads=Heads(2, 1, 16, window=5), first_head=0, sinks=extremes), 2, dtype)
    contexts.pool[1, 0, contexts.slots[1, 0, 8]] = torch.nan
    entries = [(0, 9, 1), (1, 9, 1)]
    actual = contexts.attend(triton_backend(dtype), entries)
    assert_close(actual[:1], contexts.attend(REFERENCE, entries)[:1], dtype)
    assert not actual[0, :16].any() and actual[1].isnan().all()


@pytest.mark.parametrize(("window", "cut"), [(600, 2048), (40, 9216)])
@every_dtype
def test_a_deterministic_window_gives_the_same_bits_however_a_token_is_reached(window, cut, dtype, monkeypatch):
    """The prefill's queries pass a cut of the softmax, or the start of their window does."""
    order_products(monkeypatch)
    layer = AttentionLayer(heads=Heads(2, 1, 256 if ON_CARD else 16, window), first_head=1, sinks=sinks(2))
    contexts = Contexts(layer, 2, dtype)
    backend = triton_backend(dtype, deterministic=True)
    for edge in cut, cut + window - 1:
        first = edge - 19
        prefill = contexts.attend(unsplit_backend(dtype), [(0, first, 40)])
        for position in edge - 1, edge, edge + 20:
            expected = prefill[position - first]
            assert torch.equal(contexts.attend(backend, [(0, position, 1)])[0], expected)
        assert torch.equal(contexts.attend(backend, [(1, 3, 1), (0, edge - 2, 6)])[1:], prefill[17:23])


@pytest.mark.skipif(ON_CARD, reason="only the interpreter can count loads")
@both_modes
@pytest.mark.parametrize(("start", "length"), [(300, 1), (200_077, 1), (200_077, 9)])
def test_a_step_reads_its_window_once_and_nothing_else(start, length, deterministic, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load
    counts = []

    def counting_load(builder, pointers, mask, *others):
        loaded = load(builder, pointers, mask, *others)
        if loaded.data.dtype == np.float16:  # nothing but the pool has this type
            counts.append(mask.data.sum())
        return loaded

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting_load)
    heads = Heads(2, 1, 16, window=200)
    contexts = Contexts(AttentionLayer(heads=heads, first_head=0), 1, torch.float16)
    contexts.attend(triton_backend(torch.float32, deterministic), [(0, start, length)])
    assert sum(counts) == 2 * heads.size * (heads.window - 1 + length)
    assert len(counts) <= 2 * 2  # the window lies in two tiles of keys at most


@every_layer
@pytest.mark.parametrize("has_gains", [False, True])
@every_dtype
def test_rope_store_writes_the_layers_cells_and_no_others(layer, has_gains, dtype):
    heads = layer.heads
    contexts = Contexts(layer, 2, dtype, period=64)
    batch = contexts.batch([(0, 40, 1), (1, 5, 2)])
    angles = random(64, heads.size // 2, dtype=torch.float32)
    rope = torch.stack([angles.cos(), angles.sin()], 1)
    qkv = 3 * random(3, (heads.num_query + 2 * heads.num_kv) * heads.size, dtype=dtype)
    gains = random(2, heads.size, dtype=dtype) if has_gains else None
    pool = contexts.pool.fill_(torch.nan)
    expected_pool = pool.float().clone()
    backend = triton_backend(dtype)
    plan = backend.plan(batch, OTHER_HEADS, heads)

    q = backend.rope_store(qkv, rope, gains, 1e-6, pool, plan, None, layer)
    only_q = qkv[:, : heads.num_query * heads.size].contiguous()
    q_alone = backend.rope_store(only_q, rope, gains, 1e-6, pool, plan, None, replace(layer, stores=False))

    plan = REFERENCE.plan(batch, heads)
    expected_q = REFERENCE.rope_store(qkv.float(), rope, gains, 1e-6, expected_pool, plan, None, layer)
    assert_close(q, expected_q, dtype)
    assert_close(q_alone, expected_q, dtype)
    assert torch.equal(pool.isnan(), expected_pool.isnan())
    written = expected_pool.isfinite().all(3)
    assert_close(pool[written], expected_pool[written], dtype)


@needs_card
def test_a_graph_replays_for_another_step_and_ignores_its_padding():
    dtype = torch.bfloat16
    layer = LAYERS["gpt-oss"]
    contexts = Contexts(layer, 3, dtype)
    backend = triton_backend(dtype)
    fixed = contexts.batch([(0, 0, 16)])
    q = contexts.queries_of([(0, 0, 16)])
    plan = backend.plan(fixed, OTHER_HEADS, layer.heads)
    backend.attend(q, contexts.pool, plan, layer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = backend.attend(q, contexts.pool, plan, layer)

    entries = [(2, 5000, 1), (1, 1020, 11)]
    batch = contexts.batch(entries)
    fixed.windows.table.copy_(batch.windows.table)
    q[:12] = contexts.queries_of(entries)
    backend.plan(replace(batch, positions=fixed.positions), OTHER_HEADS, layer.heads)
    graph.replay()
    assert_close(replayed[:12], contexts.attend(REFERENCE, entries), dtype)
