"""The layout of the KV pool, which is [planes, slots] of cells. It follows from the mixers' footprints.

A token's own slot has a plane for each cell of the layers that keep every token. Whatever else a model keeps, a
recurrent state or the KV of a window, is cut to fill more slots of that size. So one memory serves all of it.
The numbers of those slots are those of a single rank, whatever the layout: slot numbers are the same on every rank.
"""

import math
from itertools import accumulate
from typing import NamedTuple

from radix_kernels.cells import Cell
from runtime.model.decoder import Decoder
from runtime.model.layers.attention import Attention
from runtime.model.layers.base import Footprint
from runtime.model.place import WHOLE, Place


class Extent(NamedTuple):
    """Where the cells that a mixer uses lie among those of its rank."""

    before: Footprint
    own: Footprint


class PoolLayout:
    def __init__(self, decoder: Decoder, item_bytes: int) -> None:
        self._decoder = decoder
        self.cell = Cell.for_heads({attention.heads.size for attention in decoder.attentions}, item_bytes)
        whole = self._total(WHOLE)
        self._state_slots = math.ceil(whole.per_sequence / whole.per_token)
        self._window_slots = math.ceil(whole.per_window_token / whole.per_token)
        self.checkpoint_slots = self._state_slots + self._window_slots * decoder.window

    def num_planes(self, place: Place) -> int:
        """Those of the rank's KV, and spare ones if its share of a checkpoint would not fit into that many slots."""
        own = self._total(place)
        if own.per_sequence:
            return max(own.per_token, math.ceil(own.per_sequence / self._state_slots))
        if own.per_window_token:
            planes = max(own.per_token, math.ceil(own.per_window_token / self._window_slots))
            size = next(heads.size for heads in self._decoder.heads_at(place) if heads.window)
            return planes + -planes % self.cell.count_for(size)  # a head's key and value are in the same slot
        return own.per_token

    def extents(self, place: Place) -> list[Extent]:
        """One for each of the rank's layers. A layer that reads another's KV has that one's."""
        footprints = self._footprints(place)
        before = accumulate(footprints.values(), Footprint.plus, initial=Footprint())
        by_layer = dict(zip(footprints, map(Extent, before, footprints.values()), strict=True))
        sources = self._decoder.kv_sources
        return [by_layer[sources.get(layer, layer)] for layer in by_layer]

    def planes_among_all(self, place: Place) -> list[range]:
        """For a dense model: the planes of a single rank's pool that this rank holds, in the order of its own."""
        whole = self.extents(WHOLE)
        runs = []
        for layer in self._decoder.layers_at(place):
            mixer = self._decoder.blocks[layer].mixer
            assert isinstance(mixer, Attention)
            if mixer.reads_layer is None:
                before, own = whole[layer]
                heads = place.share(mixer.heads.num_kv)
                # Those of K and of V, or one for both where they share their cells.
                firsts = range(before.per_token, before.per_token + own.per_token, mixer.heads.num_kv)
                runs += [range(first + heads.start, first + heads.stop) for first in firsts]
        return runs

    def _total(self, place: Place) -> Footprint:
        return Footprint(*map(sum, zip(*self._footprints(place).values(), strict=True)))

    def _footprints(self, place: Place) -> dict[int, Footprint]:
        """By layer. A token needs a slot of its own, so if every layer slides, the first keeps all its KV there."""
        each = [block.mixer.footprint(place, self.cell) for block in self._decoder.blocks]
        if not any(footprint.per_token for footprint in each):
            each[0] = Footprint(per_token=each[0].per_window_token)
        return {layer: each[layer] for layer in self._decoder.layers_at(place)}
