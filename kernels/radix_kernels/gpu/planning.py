"""Cuts a step's attention into items of similar cost, on the host, and packs them into one int32 array.

A *span* is a tile of queries against a range of one table row: some tokens of an entry against its own keys, or
decodes against the prefix that they share. A long span is cut into several *items*, each of which writes a *part*
for every query; a token's parts lie side by side in the order of their keys, and a *merge* folds them.

The kernels learn all of this from the array and nothing from their launch, so a CUDA graph can replay any step.

    header   number of items, where they start, where the queries start, number of merges, where they start
    item     first query, number of queries, position of the first, table row, first key, end key, part (-1: none)
    query    token, its first part
    merge    token, its first part, its end part
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from radix_kernels.interface import Batch

Ints: TypeAlias = NDArray[np.int64]

HEADER_FIELDS, ITEM_FIELDS, QUERY_FIELDS, MERGE_FIELDS = 5, 7, 2, 3
MAX_PARTS = 8192

# Where deterministic mode restarts its softmax. Pieces grow with the position, so a long context has few of them.
FIRST_PIECE, PIECES_PER_DOUBLING = 512, 8
CUTS = np.concatenate(
    [np.arange(PIECES_PER_DOUBLING) * FIRST_PIECE]
    + [np.arange(PIECES_PER_DOUBLING, 2 * PIECES_PER_DOUBLING) * (FIRST_PIECE << doubling) for doubling in range(18)]
)

SHORTEST_ITEM = 128  # keys
LONG_ITEM = 1024  # keys; from here on an item's set-up costs little, and several rounds of them even out the load
ROUNDS = 4


def max_plan_size(num_tokens: int) -> int:
    return HEADER_FIELDS + ITEM_FIELDS * (num_tokens + MAX_PARTS) + (2 * QUERY_FIELDS + MERGE_FIELDS) * num_tokens


def _ragged(counts: Ints) -> tuple[Ints, Ints]:
    """[2, 3] -> owners [0, 0, 1, 1, 1] and ranks [0, 1, 0, 1, 2]"""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


@dataclass(frozen=True, slots=True)
class _Spans:
    """The first `num_own` spans cover the step's tokens in order; the rest cover the decodes that share a prefix."""

    tokens: Ints  # of all spans, end to end
    num_own: int
    sizes: Ints
    positions: Ints
    rows: Ints
    starts: Ints
    ends: Ints


@dataclass(frozen=True, slots=True)
class Planner:
    tile_queries: int
    tile_keys: int
    width: int  # items that the chip runs at once
    deterministic: bool

    def plan(self, batch: Batch) -> NDArray[np.int32]:
        spans = self._spans(batch, share=True)
        counts = self._count_items(spans)
        if counts @ spans.sizes - spans.sizes[: spans.num_own] @ self._whole(spans, counts) > MAX_PARTS:
            spans = self._spans(batch, share=False)  # so many queries fill the chip without any cut
            counts = np.ones_like(spans.sizes)
        return self._pack(spans, counts)

    def _spans(self, batch: Batch, share: bool) -> _Spans:
        num_entries = len(batch.rows)
        skipped = np.zeros(num_entries, np.int64)
        groups = []
        for length, members in batch.shared_prefixes if share else ():
            length = min(length, batch.starts[members].min())  # each decode keeps its own key for itself
            if self.deterministic:
                length = CUTS[np.searchsorted(CUTS, length, "right") - 1]
            if length >= self.tile_keys:
                skipped[members] = length
                groups.append(members)

        # A group is tiled like one more entry, whose queries all come after its keys.
        leaders = np.array([members[0] for members in groups], np.int64)
        lengths = np.concatenate([batch.lengths, np.array([len(members) for members in groups], np.int64)])
        runs, ranks = _ragged(-(-lengths // self.tile_queries))
        sizes = np.minimum(lengths[runs] - ranks * self.tile_queries, self.tile_queries)
        own = runs < num_entries
        entries = np.concatenate([np.arange(num_entries), leaders])[runs]
        positions = batch.starts[entries] + ranks * self.tile_queries
        return _Spans(
            tokens=np.concatenate([np.arange(batch.lengths.sum()), *groups]),  # decode i is token i
            num_own=int(own.sum()),
            sizes=sizes,
            positions=positions,
            rows=batch.rows[entries].astype(np.int64),
            starts=np.where(own, skipped[entries], 0),
            ends=np.where(own, positions + sizes, skipped[entries]),
        )

    def _count_items(self, spans: _Spans) -> Ints:
        lengths = spans.ends - spans.starts
        tiles = -(-lengths // self.tile_keys)
        share = -(-int(tiles.sum()) // self.width)
        limit = max(SHORTEST_ITEM // self.tile_keys, min(share, LONG_ITEM // self.tile_keys), share // ROUNDS, 1)
        if not self.deterministic:
            return -(-tiles // limit)
        # One program may fold the leading pieces of a token, but later ones must reach the merge one by one.
        pieces = np.searchsorted(CUTS, spans.ends) - np.searchsorted(CUTS, spans.starts)
        return np.where((tiles > limit) | (spans.starts > 0), pieces, 1)

    @staticmethod
    def _whole(spans: _Spans, counts: Ints) -> NDArray[np.bool_]:
        """Which of the tokens' own spans need no merge."""
        return ((counts == 1) & (spans.starts == 0))[: spans.num_own]

    def _cut(self, spans: _Spans, counts: Ints, owners: Ints, ranks: Ints) -> Ints:
        """Where item number `ranks` of the span `owners` starts; one past the last gives the span's end."""
        starts, ends, counts = spans.starts[owners], spans.ends[owners], counts[owners]
        if self.deterministic:
            cuts = CUTS[np.searchsorted(CUTS, starts) + ranks]
        else:
            cuts = starts + -(-(ends - starts) // self.tile_keys) * ranks // counts * self.tile_keys
        return np.where(ranks == counts, ends, cuts)

    def _pack(self, spans: _Spans, counts: Ints) -> NDArray[np.int32]:
        whole = np.zeros(len(counts), np.bool_)
        whole[: spans.num_own] = self._whole(spans, counts)
        num_tokens = int(spans.sizes[: spans.num_own].sum())
        sharers = spans.tokens[num_tokens:]
        parts = np.repeat(np.where(whole, 0, counts), spans.sizes)  # by query
        token_parts = parts[:num_tokens].copy()
        token_parts[sharers] += parts[num_tokens:]
        end_parts = np.cumsum(token_parts)
        first_parts = end_parts - token_parts
        queries = np.stack([spans.tokens, np.concatenate([end_parts - parts[:num_tokens], first_parts[sharers]])], 1)
        merged = np.flatnonzero(token_parts)
        merges = np.stack([merged, first_parts[merged], end_parts[merged]], 1)

        owners, ranks = _ragged(counts)
        starts, ends = self._cut(spans, counts, owners, ranks), self._cut(spans, counts, owners, ranks + 1)
        by_span = np.stack([np.cumsum(spans.sizes) - spans.sizes, spans.sizes, spans.positions, spans.rows], 1)
        items = np.column_stack([by_span[owners], starts, ends, np.where(whole[owners], -1, ranks)])
        items = items[np.argsort(starts - ends, kind="stable")]  # longest first, so that the last round is short

        at_queries = HEADER_FIELDS + items.size
        header = [len(items), HEADER_FIELDS, at_queries, len(merges), at_queries + queries.size]
        return np.concatenate([header, items.ravel(), queries.ravel(), merges.ravel()], dtype=np.int32)
