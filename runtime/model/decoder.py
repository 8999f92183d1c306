"""The description of a whole model, and what follows from it without a single tensor: sizes and names."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from radix_kernels.interface import Activation, Heads, Routing
from runtime.errors import ConfigError
from runtime.model.layers.attention import Attention
from runtime.model.layers.base import Cell, Footprint, Loader, Weight
from runtime.model.layers.block import Block, LoadedBlock
from runtime.model.layers.branch import Branch, LoadedBranch
from runtime.model.layers.rope import Rope
from runtime.model.layers.vocabulary import LoadedVocabulary, Vocabulary
from runtime.model.place import WHOLE, Place


class StoredTensor(NamedTuple):
    name: str  # in the checkpoint
    shape: tuple[int, ...]  # that it must have


class LoadedDecoder(NamedTuple):
    vocabulary: LoadedVocabulary
    blocks: list[LoadedBlock]
    final_norm: LoadedBranch | None  # only in the last stage


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocabulary: Vocabulary
    blocks: tuple[Block, ...]
    final_norm: Branch
    default_context: int
    window: int | None = None  # some layers should see only so many tokens; ours see all, so no context may be longer
    dual_chunks_beyond: int | None = None  # the same for dual chunk attention, which begins at this length
    renames: tuple[tuple[str, str], ...] = ()  # (pattern, replacement), from a stored tensor's name to the layers' one
    skipped: tuple[str, ...] = ()  # patterns of stored tensors that generating text does not need

    @property
    def attentions(self) -> list[Attention]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(attention.rope for attention in self.attentions))

    def blocks_at(self, place: Place) -> list[Block]:
        return [self.blocks[index] for index in place.layers(len(self.blocks))]

    def heads_at(self, place: Place = WHOLE) -> Heads:
        """The KV pool is one tensor, so all attention layers must have the same heads."""
        (heads,) = {attention.heads_at(place) for attention in self.attentions}
        return heads

    def footprints(self, place: Place, item_bytes: int) -> list[Footprint]:
        """What a rank's blocks keep in its pool, as running sums: that before each block, and then that of all."""
        cell = Cell(self.heads_at().size, item_bytes)
        each = (block.mixer.footprint(place, cell) for block in self.blocks_at(place))
        return list(accumulate(each, Footprint.plus, initial=Footprint()))

    def checkpoint_slots(self, item_bytes: int) -> int:
        """The slots that one state fills. Their number is that of a single rank, whatever the layout."""
        total = self.footprints(WHOLE, item_bytes)[-1]
        return math.ceil(total.per_sequence / total.per_token)

    def num_planes(self, place: Place, item_bytes: int) -> int:
        """Those of the rank's KV, and spare ones if its share of a state would not fit into that many slots."""
        own = self.footprints(place, item_bytes)[-1]
        if not own.per_sequence:
            return own.per_token
        return max(own.per_token, math.ceil(own.per_sequence / self.checkpoint_slots(item_bytes)))

    def load(self, loader: Loader) -> LoadedDecoder:
        place = loader.place
        indices = place.layers(len(self.blocks))
        return LoadedDecoder(
            vocabulary=self.vocabulary.load(loader),
            blocks=[self.blocks[index].load(loader, f"model.layers.{index}") for index in indices],
            final_norm=self.final_norm.load(loader, "model") if place.is_last else None,
        )

    def weights(self, place: Place = WHOLE) -> list[Weight]:
        """All that one rank keeps in memory."""
        listing = _Listing(place, None)
        self.load(listing)
        return listing.weights

    def match_tensors(self, stored_names: Iterable[str]) -> dict[str, StoredTensor]:
        """The tensors that are used, by the layers' names for them. None may be missing, and none left over."""
        names: dict[str, str] = {}
        for stored in stored_names:
            name = stored
            for pattern, replacement in self.renames:
                name = re.sub(pattern, replacement, name)
            if name in names:
                raise ConfigError(f"the checkpoint holds one tensor twice, as {names[name]} and as {stored}")
            names[name] = stored

        listing = _Listing(WHOLE, names)
        self.load(listing)
        shapes = {weight.name: weight.shape for weight in listing.weights + listing.copies}
        if missing := sorted(shapes.keys() - names.keys()):
            raise ConfigError(f"the checkpoint lacks the tensor {_some(missing)}, which its config.json calls for")
        left_over = [names[name] for name in sorted(names.keys() - shapes.keys())]
        if unused := [name for name in left_over if not any(re.search(skip, name) for skip in self.skipped)]:
            raise ConfigError(
                f"the checkpoint holds the tensor {_some(unused)}, for which its config.json has no use; "
                "check that the two belong together"
            )
        return {name: StoredTensor(names[name], shape) for name, shape in shapes.items()}


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"


class _Listing:
    """A loader that loads nothing, and only notes what the layers ask for."""

    def __init__(self, place: Place, stored_names: Collection[str] | None) -> None:
        self.place = place
        self.weights: list[Weight] = []
        self.copies: list[Weight] = []
        self._stored_names = stored_names

    def has(self, name: str) -> bool | None:
        return None if self._stored_names is None else name in self._stored_names

    def is_copy(self, weight: Weight, original: Weight) -> bool:
        self.copies.append(weight)
        return True

    def vector(self, *weights: Weight) -> Any:
        self.weights += weights

    def exact(self, *weights: Weight, convert: Callable[[Any], Any] | None = None) -> Any:
        self.weights += weights

    def matrix(self, *weights: Weight, bias: bool = False) -> None:
        self.weights += weights
        if bias:
            self.weights += [weight.bias for weight in weights]

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation, *, bias: bool) -> None:
        self.matrix(gate, up, bias=bias)

    def router(self, weight: Weight, bias: Weight | None, routing: Routing) -> None:
        self.weights += [weight, bias] if bias else [weight]

    def experts(self, weights: Sequence[Iterable[Weight]], activation: Activation) -> None:
        for matrices in weights:
            self.weights += matrices
