"""Tells the model what a step's images stand for: their inputs, their features, their positions and their masks.

All of it follows from a row's images and a token's index in its sequence, so none of it depends on where an entry
starts or ends. A step in which no row has an image is left as it is.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from radix.tokens import IntArray
from runtime.execution.rope_rows import RopeRows
from runtime.execution.transfer import upload, upload_ints
from runtime.model.decoder import Decoder
from runtime.model.layers.base import ImageFeatures
from runtime.model.layers.rope import Rope, RopeTables
from runtime.scheduling.image_spans import PromptImages, feature_positions, inputs_of
from runtime.scheduling.request import PromptImage
from runtime.scheduling.step import Binding, Limits, Step


class _Placed(NamedTuple):
    """Where an image's features lie."""

    features: range  # the indices from the first to the last
    grid: tuple[int, int] | None

    @classmethod
    def of(cls, image: PromptImage) -> Self:
        indices = feature_positions(image)
        return cls(range(indices[0], indices[-1] + 1), image.grid)

    @property
    def shift(self) -> int:
        """What it adds to the positions of all later tokens: a grid takes only as many as its longer side has."""
        return max(self.grid) - len(self.features) if self.grid else 0


class ImageTable:
    """The images of the request in each row."""

    def __init__(self, decoder: Decoder, limits: Limits, rope_tables: dict[Rope, RopeTables]) -> None:
        self._vocabulary = decoder.vocabulary
        self._sees_ahead = decoder.sees_ahead
        self._rope_rows: RopeRows | None = None
        if decoder.pair_axes:
            (tables,) = rope_tables.values()
            self._rope_rows = RopeRows(tables, decoder.pair_axes, limits.context_length)
        self._images: dict[int, PromptImages] = {}  # only for the rows that have some
        self._placed: dict[int, list[_Placed]] = {}
        self._ends = np.zeros(limits.max_rows, np.int32)  # of each row's last image
        self._shifts = np.zeros(limits.max_rows, np.int32)  # of all its images together

    def with_inputs(self, step: Step) -> Step:
        """Take over the step's bindings, and return the step with only ids of the vocabulary where it had keys."""
        for binding in step.bindings:
            self._bind(binding)
        if not self._has_any(step):
            return step
        tokens = step.tokens.copy()
        for own, start, row in self._entries(step):
            tokens[own] = inputs_of(self._images[row], tokens[own], start)
        for features in step.features:
            tokens[features.tokens] = self._vocabulary.pad_id
        bindings = []
        for binding in step.bindings:
            inputs = inputs_of(binding.images, binding.tokens, 0)
            bindings.append(replace(binding, tokens=self._in_vocabulary(inputs)))
        scorings = [replace(each, targets=self._in_vocabulary(each.targets)) for each in step.scorings]
        return replace(step, tokens=tokens, bindings=bindings, scorings=scorings)

    def features(self, step: Step, device: torch.device) -> ImageFeatures | None:
        """What some of the step's tokens get in place of their embeddings."""
        if not step.features:
            return None
        (tokens,) = upload_ints(device, np.concatenate([each.tokens for each in step.features]))
        values = np.concatenate([np.frombuffer(each.values, np.float32) for each in step.features])
        return ImageFeatures(tokens, upload(values.reshape(len(tokens), self._vocabulary.hidden_size), device))

    def rope_rows(self, step: Step, indices: IntArray, on_device: Tensor) -> Tensor:
        """Each token's row of the RoPE table: its index, unless the model places features by row and column."""
        if not self._rope_rows or not self._has_any(step):
            return on_device
        shifted = indices + self._shifts[step.rows].repeat(step.lengths)
        positions = shifted[:, None].repeat(3, axis=1)  # in time, row and column
        for own, start, row in self._entries(step):
            positions[own] = _axes(start, own.stop - own.start, self._placed[row])
        return self._rope_rows.prepare(positions)

    def last_visible(self, step: Step, indices: IntArray) -> IntArray | None:
        """As in `Batch`. Where attention runs both ways inside an image, a feature sees all features of its own."""
        if not self._sees_ahead or not step.features:
            return None
        last_visible = indices.astype(np.int32)
        for own, start, row in self._entries(step):
            seen = last_visible[own]
            for image in self._placed[row]:
                in_entry, _ = _overlap(start, len(seen), image.features)
                seen[in_entry] = image.features[-1]
            assert seen[-1] == indices[own][-1], "an entry ends inside an image whose features see each other"
        return last_visible

    def _bind(self, binding: Binding) -> None:
        row = binding.row
        if binding.images:
            self._images[row] = binding.images
            self._placed[row] = [_Placed.of(image) for image in binding.images]
            self._ends[row] = binding.images[-1].end
            self._shifts[row] = sum(image.shift for image in self._placed[row])
        elif row in self._images:
            del self._images[row], self._placed[row]
            self._ends[row] = self._shifts[row] = 0

    def _has_any(self, step: Step) -> bool:
        return bool(self._images and self._ends[step.rows].any())

    def _entries(self, step: Step) -> Iterator[tuple[slice, int, int]]:
        """For each entry that has not yet passed its last image: its tokens in the step, its start, and its row."""
        ends = step.lengths.cumsum()
        for entry in np.flatnonzero(step.starts < self._ends[step.rows]):
            own = slice(ends[entry] - step.lengths[entry], ends[entry])
            yield own, int(step.starts[entry]), int(step.rows[entry])

    def _in_vocabulary(self, tokens: IntArray) -> IntArray:
        """The feature token is never embedded, so a vocabulary need not have it. Penalties and scores need an id."""
        return np.where(tokens < self._vocabulary.size, tokens, self._vocabulary.pad_id)


def _overlap(start: int, length: int, run: range) -> tuple[slice, slice]:
    """What the `length` indices from `start` share with `run`, as a slice of each of the two. It may be empty."""
    first = max(start, run.start)
    end = max(min(start + length, run.stop), first)
    return slice(first - start, end - start), slice(first - run.start, end - run.start)


def _axes(start: int, length: int, images: list[_Placed]) -> IntArray:
    """Text counts on all three axes at once. A grid stands still in time, and counts rows and columns from there."""
    positions = np.arange(start, start + length, dtype=np.int32)[:, None].repeat(3, axis=1)
    shift = 0
    for image in images:
        if image.grid:
            in_entry, in_grid = _overlap(start, length, image.features)
            rows, columns = np.divmod(np.arange(in_grid.start, in_grid.stop), image.grid[1])
            origin = image.features.start + shift
            positions[in_entry] = origin + np.stack([np.zeros_like(rows), rows, columns], axis=1)
            positions[max(image.features.stop - start, 0) :] += image.shift
            shift += image.shift
    return positions
