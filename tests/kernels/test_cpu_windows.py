"""Window attention on the Numba back end: against the torch reference, a naive float64 model, and its own bits."""

import math
import random
from dataclasses import replace

import pytest
import torch

from radix_kernels.interface import AttentionLayer, Heads, Windows
from tests.kernels.test_cpu_kernels import EPS, REFERENCE, Layer, assert_close, assert_same_bits, backend, each_dtype

RING = 512
HEADS_PER_SLOT = 2
LONGEST_CHUNK = 150

LAYERS = {
    "one-key": AttentionLayer(heads=Heads(2, 1, 16, 1), first_head=0),
    "narrow": AttentionLayer(heads=Heads(4, 2, 42, 7), first_head=1, norms_values=True),
    "one-block": AttentionLayer(heads=Heads(6, 3, 64, 128), first_head=3, sinks=torch.linspace(-3, 9, 6)),
    "several-blocks": AttentionLayer(heads=Heads(4, 1, 256, 300), first_head=2),
    "own-slots": AttentionLayer(heads=Heads(4, 2, 24, 130), sinks=torch.tensor([0.0, -200.0, 200.0, 2.0])),
    "many-kv-heads": AttentionLayer(heads=Heads(8, 8, 16, 130), sinks=torch.linspace(-3, 9, 8)),
    "full-and-wide": AttentionLayer(heads=Heads(2, 1, 512), norms_values=True),
}
QUICK = "narrow", "one-block"
each_layer = pytest.mark.parametrize(
    "spec",
    [pytest.param(spec, id=name, marks=() if name in QUICK else pytest.mark.slow) for name, spec in LAYERS.items()],
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class WindowLayer(Layer):
    """K and V lie side by side in wider cells. A step's tables name a slot of NaN for all that it must not see."""

    def __init__(self, spec, lengths, dtype=torch.float16, shared=()):
        super().__init__(spec.heads, lengths, dtype, shared, qk_norm=True)
        self.spec = spec
        heads = spec.heads
        planes = heads.num_kv if spec.first_head is None else HEADS_PER_SLOT
        per_token = math.ceil(((spec.first_head or 0) + heads.num_kv) / planes)
        capacity = self.pool.shape[2]
        cells = torch.full((planes, per_token * capacity, 2, heads.size + 3), torch.nan, dtype=dtype)
        self.pool = cells[..., : heads.size].permute(2, 0, 1, 3)
        self.offsets = torch.arange(per_token, dtype=torch.int32)[:, None] * capacity  # from own slots to window slots

    def batch(self, entries, groups=()):
        batch = self.sequences.batch(entries, groups)
        table = torch.zeros_like(batch.table)  # no token has slot 0
        rings = torch.zeros(len(table), len(self.offsets), RING, dtype=torch.int32)
        for row, start, n in entries:
            seen = torch.arange(max(start + 1 - (self.spec.heads.window or math.inf), 0), start + n)
            table[row, seen] = batch.table[row, seen]
            rings[row][:, seen % RING] = batch.table[row, seen] + self.offsets
        if self.spec.first_head is None:
            return replace(batch, table=table)
        windows = Windows(rings, (batch.slots + self.offsets).T.contiguous())
        return replace(batch, table=torch.zeros_like(table), slots=torch.zeros_like(batch.slots), windows=windows)

    def store(self, ops, entries, groups=()):
        plan = ops.plan(self.batch(entries, groups), Heads(1, 1, 8), self.spec.heads)
        qkv = torch.cat([self.qkv[row][start : start + n] for row, start, n in entries])
        return ops.rope_store(qkv, self.rope, self.qk_norm, EPS, self.pool, plan, None, self.spec), plan

    def step(self, ops, entries, groups=()):
        q, plan = self.store(ops, entries, groups)
        return ops.attend(q, self.pool, plan, self.spec).flatten(1).split([n for _, _, n in entries])

    def whole(self, ops, rng=None):
        """All sequences from an empty pool: in the longest chunks, or in random chunks and batches."""
        self.pool.fill_(torch.nan)
        results = [torch.empty(0) for _ in self.qkv]
        while rows := [row for row, qkv in enumerate(self.qkv) if len(results[row]) < len(qkv)]:
            entries = []
            for row in rng.sample(rows, rng.randint(1, len(rows))) if rng else rows:
                size = rng.choice((1, 1, 1, 2, 7, 9, 31, LONGEST_CHUNK)) if rng else LONGEST_CHUNK
                entries.append((row, len(results[row]), min(size, len(self.qkv[row]) - len(results[row]))))
            for (row, _, _), result in zip(entries, self.step(ops, entries), strict=True):
                results[row] = torch.cat([results[row], result])
        return results

    def naive(self, row):
        """One whole sequence by the definition, in float64, with no pool and no tables."""
        heads = self.spec.heads
        length = len(self.qkv[row])
        q, k, v = self.qkv[row].double().view(length, -1, heads.size).split([heads.num_query, *[heads.num_kv] * 2], 1)
        cos, sin = self.rope[:length, :, None].double().unbind(1)

        def normed(x):
            return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()

        def rotated(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        group = heads.num_query // heads.num_kv
        q = rotated(normed(q) * self.qk_norm[0])
        k = rotated(normed(k) * self.qk_norm[1]).repeat_interleave(group, 1)
        v = (normed(v) if self.spec.norms_values else v).repeat_interleave(group, 1)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        is_seen = (distance >= 0) & (distance < (heads.window or length))
        weights = (torch.einsum("qhd,khd->hqk", q, k) / heads.size**0.5).exp() * is_seen
        total = weights.sum(-1, keepdim=True)
        if self.spec.sinks is not None:
            total += self.spec.sinks.double().exp()[:, None, None]
        return torch.einsum("hqk,khd->qhd", weights / total, v).flatten(1).float()


@each_layer
def test_attention_matches_a_naive_model(spec):
    layer = WindowLayer(spec, [1, 129, 600], torch.float32)
    for row, actual in enumerate(layer.whole(backend(2))):
        assert_close(actual, layer.naive(row), 5e-5)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("name", ["narrow", "one-block", "own-slots"])
def test_rope_and_attention_match_the_reference(dtype, name):
    layer = WindowLayer(LAYERS[name], [9, 140, 530], dtype)
    layer.whole(backend(2))
    entries = [(0, 8, 1), (1, 0, 140), (2, 490, 40)]
    actual, stored = torch.cat(layer.step(backend(2), entries)), layer.pool.clone()
    q, plan = layer.store(REFERENCE, entries)
    torch.testing.assert_close(stored, layer.pool, equal_nan=True)
    assert_close(actual, REFERENCE.attend(q, stored, plan, layer.spec))


@each_layer
def test_attention_has_the_same_bits_for_any_chunks_batches_and_threads_fp16(spec):
    layer, rng = WindowLayer(spec, [700, 257, 40]), random.Random(0)
    expected = torch.cat(layer.whole(backend(1)))
    for threads in (2, 3):
        assert_same_bits(torch.cat(layer.whole(backend(threads), rng)), expected)


def test_a_window_that_is_not_full_has_the_bits_of_full_attention_fp16():
    layer = WindowLayer(LAYERS["several-blocks"], [301])
    (windowed,) = layer.whole(backend(2))
    layer.spec = replace(layer.spec, heads=replace(layer.spec.heads, window=None))
    (full,) = layer.whole(backend(2))
    assert_same_bits(windowed[:300], full[:300])
    assert not torch.equal(windowed[300], full[300])


@pytest.mark.parametrize("name", ["one-block", "own-slots", "full-and-wide"])
def test_shared_prefixes_change_no_bit_fp16(name):
    lengths, groups = [260, 300, 400], [(256, [0, 1, 2])]
    layer = WindowLayer(LAYERS[name], lengths, shared=groups)
    expected = torch.stack([outputs[-1] for outputs in layer.whole(backend(2))])
    entries = [(row, length - 1, 1) for row, length in enumerate(lengths)]
    assert_same_bits(torch.cat(layer.step(backend(2), entries, groups)), expected)


@pytest.mark.parametrize("name", ["narrow", "own-slots"])
def test_a_layer_that_stores_nothing_reads_the_kv_of_an_earlier_one_fp16(name):
    layer = WindowLayer(LAYERS[name], [200])
    (expected,) = layer.whole(backend(2))
    stored = layer.pool.clone()
    layer.spec = replace(layer.spec, stores=False)
    layer.qkv = [layer.qkv[0][:, : expected.shape[1]].contiguous()]
    assert_same_bits(layer.step(backend(2), [(0, 120, 80)])[0], expected[120:])
    torch.testing.assert_close(layer.pool, stored, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("column", [4 * 42, 7 * 42], ids=["key", "value"])
def test_an_overflow_spoils_the_tokens_that_see_it_and_then_passes(column):
    layer = WindowLayer(replace(LAYERS["narrow"], sinks=torch.zeros(4)), [30])
    layer.qkv[0][10, column] = 1e30
    results = [layer.step(backend(2), [(0, position, 1)])[0] for position in range(30)]
    assert [position for position, result in enumerate(results) if not result.isfinite().all()] == list(range(10, 17))


def test_a_sequence_of_nan_leaves_nothing_behind_for_the_next_one_fp16():
    """One thread takes both, so the second finds the first one's keys and values in the scratch memory."""
    layer = WindowLayer(LAYERS["narrow"], [128, 128])
    layer.qkv[0].fill_(torch.nan)
    layer.whole(backend(1))
    _, second = layer.step(backend(1), [(0, 0, 128), (1, 100, 28)])
    assert second.isfinite().all()


def test_a_replayed_step_with_two_kinds_of_heads_has_the_bits_of_a_plain_one():
    ops, lengths, groups = backend(2), [700, 290], [(140, [0, 1])]
    window, full = (WindowLayer(LAYERS[name], lengths, shared=groups) for name in ("one-block", "full-and-wide"))
    window.whole(ops)
    full.whole(ops)
    embeddings = [ops.pack(torch.randn(50, layer.qkv[0].shape[1])) for layer in (window, full)]
    projections = [ops.pack(torch.randn(8, width)) for width in (6 * 64, 2 * 512)]

    def forward(tokens, plan):
        outputs = []
        for layer, embedding, projection in zip((window, full), embeddings, projections, strict=True):
            q = ops.rope_store(ops.embed(embedding, tokens), layer.rope, None, EPS, layer.pool, plan, None, layer.spec)
            outputs.append(ops.linear(ops.attend(q, layer.pool, plan, layer.spec), projection))
        ops.add(*outputs)
        return outputs[0]

    fast = ops.replayable(forward)
    for entries, shared in [([(0, 5, 2)], ()), ([(0, 650, 1), (1, 200, 1)], groups), ([(0, 511, 2)], ())]:
        batch = replace(full.batch(entries, shared), windows=window.batch(entries).windows)
        plan = ops.plan(batch, full.spec.heads, window.spec.heads)
        tokens = torch.randint(50, (2,), dtype=torch.int32)
        assert_same_bits(fast(tokens, plan), forward(tokens, plan))
