"""Arithmetic on where a prompt's images lie. The images of a prompt are in order, and never overlap."""

from bisect import bisect_left, bisect_right
from typing import TypeAlias

import numpy as np

from radix.image_keys import HASH_TOKENS
from radix.tokens import IntArray, unpack
from runtime.scheduling.request import PromptImage

PromptImages: TypeAlias = tuple[PromptImage, ...]


def image_around(images: PromptImages, position: int) -> PromptImage | None:
    """The image that a cut after `position` tokens would split."""
    num_before = bisect_left(images, position, key=lambda image: image.start)
    if num_before and position < images[num_before - 1].end:
        return images[num_before - 1]
    return None


def before_hash(images: PromptImages, position: int) -> int:
    """The last place up to `position` where a hit may end. A part of an image's hash does not tell it from another."""
    image = image_around(images, position) if images else None
    return image.start if image and position < image.start + HASH_TOKENS else position


def overlapping(images: PromptImages, start: int, end: int) -> PromptImages:
    first = bisect_right(images, start, key=lambda image: image.end)
    return images[first : bisect_left(images, end, key=lambda image: image.start)]


def feature_positions(image: PromptImage) -> IntArray:
    """In the prompt, ascending."""
    return (image.start + np.flatnonzero(unpack(image.inputs) == image.feature_id)).astype(np.int32)


def with_features_from(images: PromptImages, position: int) -> PromptImages:
    """The images whose features a sequence needs, to go on from `position`."""
    later = images[bisect_right(images, position, key=lambda image: image.end) :]
    is_only_frame_left = later and not np.any(feature_positions(later[0]) >= position)
    return later[1:] if is_only_frame_left else later


def inputs_of(images: PromptImages, tokens: IntArray, start: int) -> IntArray:
    """Some tokens of a prompt, from position `start` on, with the token ids that the keys among them hide."""
    inputs = tokens.copy()
    end = start + len(tokens)
    for image in overlapping(images, start, end):
        first = max(image.start, start)
        stop = min(image.end, end)
        inputs[first - start : stop - start] = unpack(image.inputs)[first - image.start : stop - image.start]
    return inputs
