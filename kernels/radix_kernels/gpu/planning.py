"""Cuts a step's attention into items of similar cost, on the host, and packs them into one int32 array.

A *span* is a tile of queries against a range of one table row: some tokens of an entry against its own keys, or
decodes against the prefix that they share. A long span is cut into several *items*, each of which writes a *part*
for every query. A token's parts lie side by side in the order of their keys, and a *merge* folds them.
With a window, a span starts at the tile of keys that holds its first query's oldest key.

A query sees the keys up to its own position or up to its span's *horizon*, whichever is later. The horizon is the last
key that the span's first query sees. So where heads see ahead, each image starts a new span.

The kernels learn all of this from the array and nothing from their launch, so a CUDA graph can replay any step.

    header   number of items, where they start, where the queries start, number of merges, where they start
    item     first query, number of queries, position of the first, table row, first key, end key, part (-1: none),
             horizon
    query    token, its first part
    merge    token, its first part, its end part
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from radix_kernels.interface import Batch

Ints: TypeAlias = NDArray[np.int64]

HEADER_FIELDS = 5
ITEM_FIELDS = 8
QUERY_FIELDS = 2
MERGE_FIELDS = 3
MAX_PARTS = 8192

# The positions where deterministic mode restarts its softmax. The pieces between them double in length whenever the
# position does, so a long context has few of them.
FIRST_PIECE = 512
PIECES_PER_DOUBLING = 8
CUTS = np.concatenate(
    [np.arange(PIECES_PER_DOUBLING) * FIRST_PIECE]
    + [np.arange(PIECES_PER_DOUBLING, 2 * PIECES_PER_DOUBLING) * (FIRST_PIECE << doubling) for doubling in range(18)]
)

SHORTEST_ITEM_KEYS = 128
# From this length on, an item's set-up costs little. So each program gets up to ROUNDS items, to even out the load.
LONG_ITEM_KEYS = 1024
ROUNDS = 4


def max_plan_size(num_tokens: int) -> int:
    items = ITEM_FIELDS * (num_tokens + MAX_PARTS)
    queries = QUERY_FIELDS * 2 * num_tokens  # a decode on a shared prefix is listed twice
    return HEADER_FIELDS + items + queries + MERGE_FIELDS * num_tokens


def _divide_up(numbers: Ints, divisor: int) -> Ints:
    return -(-numbers // divisor)


def _piece_of(positions: Ints) -> Ints:
    """The number of the last cut at or before each position."""
    return np.searchsorted(CUTS, positions, "right") - 1


def _offsets(counts: Ints) -> Ints:
    """Where each run starts if they lie end to end: [2, 3, 1] -> [0, 2, 5]"""
    return np.cumsum(counts) - counts


def _ragged(counts: Ints) -> tuple[Ints, Ints]:
    """For each element of such runs, its run and its rank within it: [2, 3] -> [0, 0, 1, 1, 1], [0, 1, 0, 1, 2]"""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - _offsets(counts)[runs]


class _Segments(NamedTuple):
    """The step's tokens in order, cut wherever a span must start."""

    entries: Ints
    positions: Ints  # of the first token
    lengths: Ints


def _segments(batch: Batch, last_visible: NDArray[np.int32] | None) -> _Segments:
    lengths = batch.lengths.astype(np.int64)
    if last_visible is None:
        return _Segments(np.arange(len(lengths)), batch.starts.astype(np.int64), lengths)
    entries, ranks = _ragged(lengths)
    positions = batch.starts[entries] + ranks
    opens_image = (last_visible > positions) & (np.diff(last_visible, prepend=0) > 0)
    firsts = np.flatnonzero((ranks == 0) | opens_image)
    return _Segments(entries[firsts], positions[firsts], np.diff(firsts, append=len(entries)))


@dataclass(frozen=True, slots=True)
class _Spans:
    """The *own* spans come first, and cover the step's tokens in order. The rest cover decodes that share a prefix."""

    tokens: Ints  # the queries of all spans, end to end
    is_own: NDArray[np.bool_]
    follows_prefix: NDArray[np.bool_]  # its earlier keys are in another span
    sizes: Ints  # numbers of queries
    positions: Ints  # of the first query
    horizons: Ints
    rows: Ints  # in the table
    starts: Ints  # of the keys
    ends: Ints

    def need_merge(self, counts: Ints) -> NDArray[np.bool_]:
        """Which spans write parts if they are cut into `counts` items. The others see all their keys in one item."""
        return ~self.is_own | self.follows_prefix | (counts > 1)

    def parts_per_query(self, counts: Ints) -> Ints:
        return np.where(self.need_merge(counts), counts, 0)


@dataclass(frozen=True, slots=True)
class ItemPlanner:
    tile_queries: int
    tile_keys: int
    width: int  # items that the chip runs at once
    deterministic: bool
    window: int | None = None
    sees_ahead: bool = False

    def plan(self, batch: Batch) -> NDArray[np.int32]:
        spans = self._spans(batch, *self._shared_prefixes(batch))
        counts = self._count_items(spans)
        if spans.parts_per_query(counts) @ spans.sizes > MAX_PARTS:
            # So many queries fill the chip without any sharing or cutting.
            spans = self._spans(batch, np.zeros(len(batch.rows), np.int64), [])
            counts = np.ones_like(spans.sizes)

        items = self._items(spans, counts)
        queries, merges = _queries_and_merges(spans, counts)
        queries_start = HEADER_FIELDS + items.size
        merges_start = queries_start + queries.size
        header = [len(items), HEADER_FIELDS, queries_start, len(merges), merges_start]
        return np.concatenate([header, items.ravel(), queries.ravel(), merges.ravel()], dtype=np.int32)

    def _shared_prefixes(self, batch: Batch) -> tuple[Ints, list[NDArray[np.int32]]]:
        """How many keys each entry reads together with others, and the groups of entries that do."""
        shared_keys = np.zeros(len(batch.rows), np.int64)
        groups = []
        for length, members in batch.shared_prefixes if self.window is None else ():
            length = min(length, batch.starts[members].min())  # a decode's newest key stays in its own span
            if self.deterministic:
                length = CUTS[np.searchsorted(CUTS, length, "right") - 1]
            if length >= self.tile_keys:
                shared_keys[members] = length
                groups.append(members)
        return shared_keys, groups

    def _spans(self, batch: Batch, shared_keys: Ints, groups: list[NDArray[np.int32]]) -> _Spans:
        """A group is tiled like one more segment, on the table row of its first member."""
        last_visible = batch.last_visible if self.sees_ahead else None
        segments = _segments(batch, last_visible)
        group_leaders = np.array([members[0] for members in groups], np.int64)
        group_sizes = np.array([len(members) for members in groups], np.int64)
        num_queries = np.concatenate([segments.lengths, group_sizes])
        runs, ranks = _ragged(_divide_up(num_queries, self.tile_queries))

        is_own = runs < len(segments.entries)
        entries = np.concatenate([segments.entries, group_leaders])[runs]
        queries_before = ranks * self.tile_queries
        sizes = np.minimum(num_queries[runs] - queries_before, self.tile_queries)
        positions = np.concatenate([segments.positions, batch.starts[group_leaders]])[runs] + queries_before
        tokens = np.concatenate([np.arange(batch.lengths.sum()), *groups])  # decode entry i is token i
        horizons = positions if last_visible is None else last_visible[tokens[_offsets(sizes)]]
        follows_prefix = is_own & (shared_keys[entries] > 0)
        return _Spans(
            tokens=tokens,
            is_own=is_own,
            follows_prefix=follows_prefix,
            sizes=sizes,
            positions=positions,
            horizons=horizons,
            rows=batch.rows[entries].astype(np.int64),
            starts=np.where(follows_prefix, shared_keys[entries], self._window_starts(positions)),
            ends=np.where(is_own, np.maximum(positions + sizes, horizons + 1), shared_keys[entries]),
        )

    def _window_starts(self, positions: Ints) -> Ints | int:
        """These are multiples of the tile, so that a key has the same place in its tile for every query."""
        if self.window is None:
            return 0
        oldest = np.maximum(positions + 1 - self.window, 0)
        return oldest - oldest % self.tile_keys

    def _count_items(self, spans: _Spans) -> Ints:
        """Into how many items each span is cut."""
        key_tiles = _divide_up(spans.ends - spans.starts, self.tile_keys)
        most_tiles = self._most_tiles_per_item(int(key_tiles.sum()))
        if not self.deterministic:
            return _divide_up(key_tiles, most_tiles)
        # Pieces must be folded from the left. So a span that starts after a shared prefix cannot fold its own pieces,
        # and hands each of them to the merge.
        pieces = np.searchsorted(CUTS, spans.ends) - _piece_of(spans.starts)
        return np.where((key_tiles > most_tiles) | spans.follows_prefix, pieces, 1)

    def _most_tiles_per_item(self, total_tiles: int) -> int:
        per_program = -(-total_tiles // self.width)
        shortest = max(SHORTEST_ITEM_KEYS // self.tile_keys, 1)
        long = LONG_ITEM_KEYS // self.tile_keys
        return max(shortest, min(per_program, long), per_program // ROUNDS)

    def _first_keys(self, spans: _Spans, counts: Ints, owners: Ints, ranks: Ints) -> Ints:
        """Where item number `ranks` of the span `owners` starts. The number after the last gives the span's end."""
        starts = spans.starts[owners]
        ends = spans.ends[owners]
        num_items = counts[owners]
        if self.deterministic:
            cuts = np.maximum(CUTS[_piece_of(starts) + ranks], starts)
        else:
            key_tiles = _divide_up(ends - starts, self.tile_keys)
            cuts = starts + key_tiles * ranks // num_items * self.tile_keys
        return np.where(ranks == num_items, ends, cuts)

    def _items(self, spans: _Spans, counts: Ints) -> Ints:
        """The longest come first, so that the last round is short."""
        owners, ranks = _ragged(counts)
        starts = self._first_keys(spans, counts, owners, ranks)
        ends = self._first_keys(spans, counts, owners, ranks + 1)
        parts = np.where(spans.need_merge(counts)[owners], ranks, -1)
        by_span = np.stack([_offsets(spans.sizes), spans.sizes, spans.positions, spans.rows], 1)
        items = np.column_stack([by_span[owners], starts, ends, parts, spans.horizons[owners]])
        return items[np.argsort(starts - ends, kind="stable")]


def _queries_and_merges(spans: _Spans, counts: Ints) -> tuple[Ints, Ints]:
    """Give each token a run of parts: first those of its shared prefix, then those of its own span."""
    num_tokens = int(spans.sizes[spans.is_own].sum())
    sharers = spans.tokens[num_tokens:]
    parts_by_query = np.repeat(spans.parts_per_query(counts), spans.sizes)
    own_parts = parts_by_query[:num_tokens]
    all_parts = own_parts.copy()
    all_parts[sharers] += parts_by_query[num_tokens:]
    end_parts = np.cumsum(all_parts)
    first_parts = end_parts - all_parts

    first_part_by_query = np.concatenate([end_parts - own_parts, first_parts[sharers]])
    queries = np.stack([spans.tokens, first_part_by_query], 1)
    merged = np.flatnonzero(all_parts)
    merges = np.stack([merged, first_parts[merged], end_parts[merged]], 1)
    return queries, merges
