"""The description of a whole model, and what follows from it without a single tensor: sizes and names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from radix_kernels.interface import Heads
from runtime.checkpoint.keys import invalid, unsupported
from runtime.model.layers.attention import Attention
from runtime.model.layers.base import Loader, Weight
from runtime.model.layers.block import Block, LoadedBlock
from runtime.model.layers.branch import Branch, LoadedBranch
from runtime.model.layers.rope import Rope
from runtime.model.layers.vocabulary import LoadedVocabulary, Vocabulary
from runtime.model.listing import Use, WeightListing
from runtime.model.place import WHOLE, Place
from runtime.model.weights import Weights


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
    dual_chunks_beyond: int | None = None  # dual chunk attention begins at this length, so no context may be longer
    outgrows_float16: bool = False  # trained models of this kind may have a residual stream beyond 65,504
    # If features are placed by row and column: for each pair that RoPE turns, 0 (time), 1 (row) or 2 (column).
    pair_axes: tuple[int, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()  # (pattern, replacement), from a stored tensor's name to the layers' one
    skipped: tuple[str, ...] = ()  # patterns of stored tensors that generating text does not need

    def __post_init__(self) -> None:
        self._check_windows()
        self._check_shared_kv()

    def _check_windows(self) -> None:
        """A checkpoint is either one window or one state, and its slots are laid out for one size of head."""
        sliding = [attention.heads for attention in self.attentions if attention.heads.window]
        if len(windows := {heads.window for heads in sliding}) > 1:
            raise unsupported(f"a mix of sliding windows ({_listed(windows)})", "a model with one size of window")
        if len(sizes := {heads.size for heads in sliding}) > 1:
            raise unsupported(f"a mix of head sizes in sliding layers ({_listed(sizes)})", "a model with one size")
        if sliding and len(self.attentions) < len(self.blocks):
            raise unsupported("a sliding window together with recurrent layers", "a model with only one of the two")

    def _check_shared_kv(self) -> None:
        for reader, source in self.kv_sources.items():
            if not 0 <= source < reader or source in self.kv_sources:
                raise invalid(f"layer {reader} shares the KV of layer {source}, which is no earlier layer with KV")
            if self.blocks[reader].mixer.heads != self.blocks[source].mixer.heads:
                raise invalid(f"layer {reader} shares the KV of layer {source}, whose heads or window differ")

    @property
    def window(self) -> int:
        """That of the layers that slide, or 0."""
        return max(attention.heads.window or 0 for attention in self.attentions)

    @property
    def kv_sources(self) -> dict[int, int]:
        """For each layer that has no KV of its own, the layer whose KV it reads."""
        mixers = enumerate(block.mixer for block in self.blocks)
        sources = {index: mixer.reads_layer for index, mixer in mixers if isinstance(mixer, Attention)}
        return {reader: source for reader, source in sources.items() if source is not None}

    @property
    def attentions(self) -> list[Attention]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]

    @property
    def has_layer_inputs(self) -> bool:
        return any(block.layer_input for block in self.blocks)

    @property
    def sees_ahead(self) -> bool:
        """Whether attention runs both ways inside an image, in any layer."""
        return any(attention.heads.sees_ahead for attention in self.attentions)

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(attention.rope for attention in self.attentions))

    def without_window(self) -> Decoder:
        """The same model, for a context in which the window never slides."""
        return self.with_heads(lambda heads: replace(heads, window=None))

    def with_heads(self, change: Callable[[Heads], Heads]) -> Decoder:
        """The same model, with the heads of each attention layer changed."""
        blocks = list(self.blocks)
        for index, block in enumerate(blocks):
            if isinstance(mixer := block.mixer, Attention):
                blocks[index] = replace(block, mixer=replace(mixer, heads=change(mixer.heads)))
        return replace(self, blocks=tuple(blocks))

    def with_vocabulary(self, **changes: Any) -> Decoder:
        """The same model, with these fields of its `Vocabulary` changed."""
        return replace(self, vocabulary=replace(self.vocabulary, **changes))

    def skipping(self, *patterns: str) -> Decoder:
        """The same model, whose checkpoint may also hold unused tensors with names that match these."""
        return replace(self, skipped=(*self.skipped, *patterns))

    def renaming(self, *renames: tuple[str, str]) -> Decoder:
        """The same model, whose checkpoint names some tensors otherwise. Each is a pattern and its replacement."""
        return replace(self, renames=(*self.renames, *renames))

    def layers_at(self, place: Place) -> range:
        """KV never leaves its stage. So the last one begins no later than the first layer whose KV is shared."""
        return place.layers(len(self.blocks), latest_cut=min(self.kv_sources.values(), default=None))

    def heads_at(self, place: Place) -> list[Heads]:
        """Each kind that the attention layers have, once."""
        return list(dict.fromkeys(attention.heads_at(place) for attention in self.attentions))

    def load(self, loader: Loader) -> LoadedDecoder:
        place = loader.place
        indices = self.layers_at(place)
        return LoadedDecoder(
            vocabulary=self.vocabulary.load(loader, embeds=place.is_first or self.has_layer_inputs),
            blocks=[self.blocks[index].load(loader, f"model.layers.{index}") for index in indices],
            final_norm=self.final_norm.load(loader, "model") if place.is_last else None,
        )

    def weights(self, place: Place = WHOLE) -> list[Weight]:
        """All that one rank keeps in memory."""
        return [weight for use in self.uses(place) for weight in use.weights]

    def uses(self, place: Place = WHOLE, weights: Weights | None = None) -> list[Use]:
        """The same, by what they are for. With `weights`, they are the tensors that this checkpoint has."""
        listing = WeightListing(place, weights.has if weights else lambda _: None, weights)
        self.load(listing)
        return listing.uses

    def all_weights(self, has: Callable[[str], bool]) -> list[Weight]:
        """All that is read of a checkpoint with these tensors. That includes a head which may be only a copy."""
        listing = WeightListing(WHOLE, has)
        self.load(listing)
        return [weight for use in listing.uses for weight in use.weights] + listing.copies

    def skips(self, stored_name: str) -> bool:
        return any(re.search(pattern, stored_name) for pattern in self.skipped)


def _listed(sizes: Iterable[int | None]) -> str:
    return ", ".join(sorted(map(str, sizes)))
