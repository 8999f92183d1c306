"""The Triton kernels against the reference: on the card if there is one, and otherwise in Triton's interpreter."""

import dataclasses
from typing import get_args

import numpy as np
import pytest
import torch

from radix_kernels.interface import Activation, Heads
from runtime.execution.draw import draw_by_row
from tests.support.attention_cases import Sequences
from tests.support.triton_cases import (
    DEVICE,
    ON_CARD,
    REFERENCE,
    TRITON_MARKS,
    assert_close,
    both_modes,
    every_dtype,
    order_products,
    random,
    triton_backend,
    unsplit_backend,
)

pytest.importorskip("triton")
pytestmark = TRITON_MARKS

HEADS = [Heads(6, 2, 64), Heads(4, 1, 128), Heads(7, 1, 80), Heads(2, 2, 96), Heads(12, 1, 32), Heads(6, 1, 256)]
if ON_CARD:
    HEADS += [Heads(32, 8, 128), Heads(96, 8, 128), Heads(2, 2, 16), Heads(16, 2, 256)]


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("heads", HEADS, ids=str)
@every_dtype
def test_a_mixed_step_matches_the_reference(heads, dtype, deterministic):
    sequences = Sequences.make(heads, [1, 17, 33, 600, 70, 560], DEVICE, dtype)
    entries = [(0, 0, 1), (1, 16, 1), (2, 32, 1), (3, 599, 1), (4, 0, 70), (5, 500, 23)]
    actual = sequences.attend(triton_backend(dtype, deterministic), entries)
    assert_close(actual, sequences.attend(REFERENCE, entries), dtype)


@pytest.mark.slow
@every_dtype
def test_a_long_prefill_matches_the_reference(dtype):
    length = 2500 if ON_CARD else 300
    sequences = Sequences.make(Heads(4, 1, 128), [40, length], DEVICE, dtype)
    entries = [(0, 39, 1), (1, 10, length - 10)]
    assert_close(sequences.attend(triton_backend(dtype), entries), sequences.attend(REFERENCE, entries), dtype)


@pytest.mark.slow
@both_modes
@every_dtype
def test_decodes_on_shared_prefixes_match_the_reference(dtype, deterministic):
    lengths = [530 + 3 * row for row in range(14)]
    shared = [(525, [0, 2, 3, 4, 5, 6, 7, 8, 9, 12]), (533, [1, 13])]  # more than one tile; a prefix to the very end
    sequences = Sequences.make(Heads(8, 1, 64), lengths, DEVICE, dtype, shared)
    entries = [(row, length - 1, 1) for row, length in enumerate(lengths)]
    actual = sequences.attend(triton_backend(dtype, deterministic), entries, shared)
    assert_close(actual, sequences.attend(REFERENCE, entries), dtype)


@every_dtype
def test_a_pool_of_another_type_is_converted(dtype):
    sequences = Sequences.make(Heads(4, 2, 64), [90], DEVICE, dtype)
    sequences.pool = sequences.pool.half()
    entries = [(0, 80, 10)]
    assert_close(sequences.attend(triton_backend(dtype), entries), sequences.attend(REFERENCE, entries), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "heads", [Heads(4, 1, 128), Heads(3, 1, 64), Heads(6, 1, 256)] if ON_CARD else [Heads(4, 1, 16)], ids=str
)
@every_dtype
def test_deterministic_attention_gives_the_same_bits_however_a_token_is_reached(heads, dtype, monkeypatch):
    order_products(monkeypatch)
    length = 9400 if ON_CARD else 1050  # past several cuts
    sequences = Sequences.make(heads, [length, length, 40], DEVICE, dtype, [(length - 20, [0, 1])])
    backend = triton_backend(dtype, deterministic=True)
    first = 0 if ON_CARD else length - 64
    prefill = sequences.attend(unsplit_backend(dtype), [(0, first, length - first)])
    for position in [length - 1, 1024, 1023]:
        expected = prefill[position - first]
        assert torch.equal(sequences.attend(backend, [(0, position, 1)])[0], expected)
        assert torch.equal(sequences.attend(backend, [(2, 39, 1), (0, position - 5, 6)])[-1], expected)
        entries = [(1, length - 1, 1), (2, 39, 1), (0, position, 1)]
        assert torch.equal(sequences.attend(backend, entries, [(min(position, length - 20), [0, 2])])[2], expected)


@both_modes
@pytest.mark.parametrize("num_rows", [1, 70])
@every_dtype
def test_products_match_the_reference(num_rows, dtype, deterministic):
    backend = triton_backend(dtype, deterministic)
    x, bias = random(num_rows, 200, dtype=dtype), random(300, dtype=dtype)
    gate, up = random(600, 200, dtype=dtype).div(14).chunk(2)
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(gate, bias))
    assert_close(backend.linear(x, backend.pack(gate, bias)), expected, dtype)
    expected = REFERENCE.gated_linear(x.float(), REFERENCE.pack_gated(gate, up))
    assert_close(backend.gated_linear(x, backend.pack_gated(gate, up)), expected, dtype)


@both_modes
@every_dtype
def test_a_product_can_have_a_single_column(dtype, deterministic):
    """The gate of a shared expert is such a product. All terms are positive, so that no result is close to zero."""
    backend = triton_backend(dtype, deterministic)
    x = random(5, 256, dtype=dtype).abs()
    weight = random(1, 256, dtype=dtype).abs()
    assert_close(backend.linear(x, backend.pack(weight)), REFERENCE.linear(x.float(), REFERENCE.pack(weight)), dtype)


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("activation", get_args(Activation))
@every_dtype
def test_gated_products_take_biases_and_every_activation(activation, dtype, deterministic):
    backend = triton_backend(dtype, deterministic)
    x = random(70 if ON_CARD else 3, 64, dtype=dtype)
    gate, up = random(2 * 1100, 64, dtype=dtype).div(6).chunk(2)
    biases = random(2, 1100, dtype=dtype).unbind()
    expected = REFERENCE.gated_linear(x.float(), REFERENCE.pack_gated(gate, up, biases, activation))
    assert_close(backend.gated_linear(x, backend.pack_gated(gate, up, biases, activation)), expected, dtype)


@every_dtype
def test_deterministic_products_give_the_same_bits_at_every_batch_size(dtype, monkeypatch):
    order_products(monkeypatch)
    backend = triton_backend(dtype, deterministic=True)
    sizes, columns, depth = ([1, 16, 17, 64, 100, 200, 400, 1000], 12288, 2048) if ON_CARD else ([1, 70], 96, 256)
    x, weight = random(sizes[-1] + 600, depth, dtype=dtype), random(columns, depth, dtype=dtype) / 30
    for rows in weight, weight[: columns // 6]:
        plain = backend.linear, backend.pack(rows)
        gated = backend.gated_linear, backend.pack_gated(*rows.chunk(2))
        for product, matrix in plain, gated:
            whole = product(x, matrix)
            for size in sizes:
                assert torch.equal(product(x[-size:], matrix), whole[-size:])


@pytest.mark.parametrize("with_update", [False, True])
@every_dtype
def test_add_norm_matches_the_reference(with_update, dtype):
    residual, update, weight = random(11, 576, dtype=dtype).split(5)
    expected_residual = residual.float().clone()
    expected = REFERENCE.add_norm(expected_residual, update.float() if with_update else None, weight[0], 1e-5)
    actual = triton_backend(dtype).add_norm(residual, update if with_update else None, weight[0], 1e-5)
    assert_close(actual, expected, dtype)
    assert_close(residual, expected_residual, dtype)


@pytest.mark.parametrize(
    "operation", ["add", "scale", "sigmoid_gate", "sigmoid_gate wide", "gelu_gate", "soft_cap", "norm_columns"]
)
@every_dtype
def test_an_operation_in_place_matches_the_reference(operation, dtype):
    x = random(5, 1100, dtype=dtype)
    other = random(5, 1107, dtype=dtype)[:, 7:]
    arguments = {
        "add": [other],
        "scale": [0.22],
        "sigmoid_gate": [other[:, :1]],
        "sigmoid_gate wide": [other],
        "gelu_gate": [other],
        "soft_cap": [1.5],
        "norm_columns": [100, other[0, :600], 1e-5],
    }[operation]
    method = operation.split()[0]
    expected = x.float().clone()
    getattr(REFERENCE, method)(expected, *arguments)
    getattr(triton_backend(dtype), method)(x, *arguments)
    assert_close(x, expected, dtype)


@every_dtype
def test_a_soft_cap_bounds_every_finite_logit_and_no_other(dtype):
    x = torch.tensor([[6e4, -6e4, 0, torch.inf, -torch.inf, torch.nan]], dtype=dtype, device=DEVICE)
    triton_backend(dtype).soft_cap(x, 30.0)
    assert x[0, :5].tolist() == pytest.approx([30, -30, 0, torch.inf, -torch.inf], abs=1e-5)
    assert x[0, 5].isnan()


def rope_inputs(heads, num_tokens, dtype):
    angles = random(64, heads.size // 2, dtype=torch.float32)
    qkv = random(num_tokens, (heads.num_query + 2 * heads.num_kv) * heads.size, dtype=dtype)
    return qkv, torch.stack([angles.cos(), angles.sin()], 1)


@pytest.mark.parametrize(("normalize", "scale_queries"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    "heads", [Heads(15, 5, 64), Heads(8, 2, 128), Heads(7, 1, 80), Heads(3, 3, 96), Heads(8, 2, 256)], ids=str
)
@every_dtype
def test_rope_store_writes_its_slots_and_no_others(heads, normalize, scale_queries, dtype):
    sequences = Sequences.make(heads, [60, 9], DEVICE, dtype)
    batch = sequences.batch([(0, 59, 1), (1, 5, 4)])
    qkv, rope = rope_inputs(heads, 5, dtype)
    qk_norm = random(2, heads.size, dtype=torch.float32 if heads.size == 256 else dtype) if normalize else None
    scales = torch.linspace(1.1, 2, len(rope), device=DEVICE) if scale_queries else None
    pool = torch.full_like(sequences.pool, torch.nan)
    expected_pool = pool.float().clone()
    backend = triton_backend(dtype)

    q = backend.rope_store(qkv, rope, qk_norm, 1e-6, pool, backend.plan(batch, heads), scales)

    plan = REFERENCE.plan(batch, heads)
    expected_q = REFERENCE.rope_store(qkv.float(), rope, qk_norm, 1e-6, expected_pool, plan, scales)
    assert_close(q, expected_q, dtype)
    assert_close(pool[:, :, batch.slots].flatten(0, 2), expected_pool[:, :, batch.slots].flatten(0, 2), dtype)
    assert torch.equal(pool.isnan(), expected_pool.isnan())


@pytest.mark.slow
@pytest.mark.parametrize("slot_major", [False, True])
def test_slots_beyond_two_to_the_31_elements_give_the_same_result(slot_major):
    """Only the pages that are touched take memory, so this runs without a card too."""
    heads, capacity = Heads(4, 2, 128), (1 << 23) + 100
    dtype = torch.float16 if ON_CARD else torch.float32
    shape, order = ((capacity, 2, 2, 128), (1, 2, 0, 3)) if slot_major else ((2, 2, capacity, 128), (0, 1, 2, 3))
    try:
        pool = torch.empty(shape, dtype=torch.float16, device=DEVICE).permute(order)
    except RuntimeError:
        pytest.skip("needs 8 GiB of address space")
    backend, (qkv, rope) = triton_backend(dtype), rope_inputs(heads, 20, dtype)
    low = Sequences.make(heads, [20], DEVICE, dtype)
    low.pool = low.pool.half()
    high = dataclasses.replace(low, table=low.table + (capacity - 100), pool=pool)

    results = []
    for sequences in low, high:
        plan = backend.plan(sequences.batch([(0, 0, 20)]), heads)
        q = backend.rope_store(qkv, rope, None, 1e-6, sequences.pool, plan)
        results.append([backend.attend(q, sequences.pool, plan), sequences.attend(backend, [(0, 19, 1)])])
    assert torch.equal(torch.cat(results[0]), torch.cat(results[1]))
    assert torch.equal(low.pool[:, :, low.table[0, :20]], pool[:, :, high.table[0, :20]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.05), (2, 300, 0.9, 0.01), (1, 0, 0, 1)],
    ids=str,
)
def test_a_draw_matches_the_hosts(setting):
    """Logits are rounded, so that filters meet ties; the last rows have huge logits and banned tokens."""
    count, vocab_size = (200, 151_936) if ON_CARD else (5, 9000)
    logits = (4 * random(count, vocab_size, dtype=torch.float32)).bfloat16().float()
    logits[-1, 5:] = -torch.inf
    logits[-2, :3] = torch.tensor([-1e30, 1e30, 1e30])
    uniform = np.random.default_rng(0).random(count, np.float32)
    uniform[:2] = 0, 0.999 if setting == (1, 0, 1, 0) else 1 - 2**-24  # both ends of what a filter keeps
    settings = np.tile(np.float32(setting), (count, 1))
    packed = torch.from_numpy(np.column_stack([settings, uniform])).to(DEVICE)

    tokens = triton_backend(torch.float32).draw(logits, packed).cpu()

    # Sums round differently, so the token may be that of a number next to the given one.
    low, high = (
        draw_by_row(logits.cpu(), settings, (uniform + shift).clip(0, 1 - 1e-12)) for shift in np.float64([-2e-6, 2e-6])
    )
    assert ((low <= tokens) & (tokens <= high)).all()
    assert (low == high).float().mean() > 0.5
    assert logits.cpu()[range(count), tokens].isfinite().all()
