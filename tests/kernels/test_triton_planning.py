"""The host's plan of a step's attention, read back the way the kernels read it."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from radix_kernels.gpu import planning
from radix_kernels.gpu.planning import ItemPlanner
from radix_kernels.interface import Batch


def make_batch(contexts, prefills=(), shared=(), ahead=None):
    """`ahead` has for each token how far it asks to see. It sees no less than the token before it does."""
    starts = np.array([*contexts, *(start for start, _ in prefills)], np.int32)
    lengths = np.array([1] * len(contexts) + [length for _, length in prefills], np.int32)
    rows = np.arange(len(starts), dtype=np.int32)
    groups = [(length, np.array(entries, np.int32)) for length, entries in shared]
    batch = Batch(torch.empty(0), torch.empty(0), torch.empty(0), rows, starts, lengths, len(contexts), groups)
    if ahead is None:
        return batch
    last_visible = []
    for start, distances in zip(starts, np.split(ahead, lengths.cumsum()[:-1]), strict=True):
        last_visible.append(start + np.maximum.accumulate(np.arange(len(distances)) + distances))
    return replace(batch, last_visible=np.concatenate(last_visible, dtype=np.int32))


def unpack(plan):
    _, at_items, at_queries, _, at_merges = plan[: planning.HEADER_FIELDS]
    items = plan[at_items:at_queries].reshape(plan[0], planning.ITEM_FIELDS)
    return items, plan[at_queries:at_merges].reshape(-1, 2), plan[at_merges:].reshape(plan[3], planning.MERGE_FIELDS)


def key_ranges(plan):
    """For each token, the (first key, end key, table row) that it is given, in the order of their folding."""
    items, queries, merges = (part.tolist() for part in unpack(plan))
    ranges, parts = defaultdict(list), {}
    for first, count, position, row, start, end, part, horizon in items:
        for rank, (token, first_part) in enumerate(queries[first : first + count]):
            keys = start, max(min(end, max(position + rank, horizon) + 1), start), row
            if part < 0:
                ranges[token].append(keys)
            else:
                assert first_part + part not in parts and first_part + part < planning.MAX_PARTS
                parts[first_part + part] = token, keys
    for token, first_part, end_part in merges:
        assert token not in ranges
        owners, ranges[token] = zip(*(parts.pop(part) for part in range(first_part, end_part)), strict=True)
        assert set(owners) == {token}
    assert not parts
    return ranges


WINDOWS = st.none() | st.sampled_from([1, 128, 1024, 2047])


@st.composite
def batches(draw):
    contexts = draw(st.lists(st.integers(0, 20_000), max_size=40))
    prefills = draw(st.lists(st.tuples(st.integers(0, 20_000), st.integers(1, 200)), min_size=not contexts, max_size=3))
    labels = np.array([draw(st.integers(0, 2)) for _ in contexts])
    groups = [np.flatnonzero(labels == label) for label in (1, 2)]
    shared = [(draw(st.integers(1, min(contexts[i] for i in group) + 1)), group) for group in groups if len(group)]
    if draw(st.booleans()):
        return make_batch(contexts, prefills, shared)
    ahead = np.zeros(len(contexts) + sum(length for _, length in prefills), int)
    for token, distance in draw(st.lists(st.tuples(st.integers(0, len(ahead) - 1), st.integers(1, 150)), max_size=8)):
        ahead[token] = distance if token >= len(contexts) else 0
    return make_batch(contexts, prefills, shared, ahead)


@given(batches(), st.sampled_from([9, 16, 32]), st.sampled_from([1, 33, 400]), st.booleans(), WINDOWS)
@example(make_batch([900_000] * 300, shared=[(800_000, range(300))]), 16, 400, True, None)  # too many parts
def test_every_token_gets_each_of_its_keys_once_and_in_order(batch, tile_queries, width, deterministic, window):
    plan = ItemPlanner(tile_queries, 64, width, deterministic, window, sees_ahead=True).plan(batch)
    assert len(plan) <= planning.max_plan_size(batch.lengths.sum())
    ranges = key_ranges(plan)
    tokens = [(row, batch.starts[row] + i) for row in batch.rows for i in range(batch.lengths[row])]
    assert len(ranges) == len(tokens)
    cuts = planning.CUTS.tolist()
    for token, (own_row, position) in enumerate(tokens):
        pieces = [piece for piece in ranges[token] if piece[0] < piece[1]]
        oldest = max(position + 1 - window, 0) if window else 0
        assert max(oldest - tile_queries - 64, -1) < pieces[0][0] <= oldest
        assert pieces[-1][1] == 1 + (position if batch.last_visible is None else batch.last_visible[token])
        assert window is None or all(start % 64 == 0 and row == own_row for start, _, row in pieces)
        assert all(before[1] == after[0] for before, after in pairwise(pieces))
        for _, end, row in pieces:
            assert row == own_row or any(
                end <= n and {row, own_row} <= set(group) for n, group in batch.shared_prefixes
            )
        if deterministic:
            assert all(end <= cuts[cuts.index(start) + 1] for start, end, _ in pieces[1:])


def test_one_long_decode_is_spread_over_the_chip():
    items, _, _ = unpack(ItemPlanner(16, 64, 33, False).plan(make_batch([8191])))
    assert 30 <= len(items) <= 33


def test_a_window_is_spread_over_the_chip_and_costs_the_same_in_any_context():
    for context in 1023, 4095, 262_143:
        items, _, _ = unpack(ItemPlanner(16, 64, 33, False, window=1024).plan(make_batch([context])))
        assert (items[:, 5] - items[:, 4]).tolist() == [planning.SHORTEST_ITEM_KEYS] * 8


def test_a_shared_prefix_is_read_once_for_each_tile_of_queries():
    batch = make_batch([8192 + 99] * 64, shared=[(8192, range(64))])
    for deterministic in False, True:
        items, _, _ = unpack(ItemPlanner(16, 64, 33, deterministic).plan(batch))
        assert (items[:, 5] - items[:, 4]).sum() == 4 * 8192 + 64 * 100
