"""Measures a request's images, and puts the keys of each in the place of its placeholder.

An image's file is read once, here. From then on the image is its `ImageTokens`, so what is kept of a request or
rendered again holds no file. Templates and the tokenizer see only a placeholder for it, however many tokens it has.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace

from radix.image_keys import image_keys
from radix.tokens import WIDTH, pack, unpack
from runtime.errors import InvalidRequestError, PromptTooLongError
from runtime.images.limits import MAX_IMAGES
from runtime.images.sight import Sight
from runtime.prompt.budget import MAX_COUNTED_TOKENS
from runtime.prompt.conversation import Conversation, Image, ImageTokens, ToolResult
from runtime.prompt.tokenizer import Tokenizer
from runtime.scheduling.request import PromptImage

T = TypeVar("T")


class Expanded(NamedTuple):
    tokens: bytes  # packed, with keys where the images are
    images: tuple[PromptImage, ...]
    positions: dict[str, int]  # of each mark


class ImageExpander:
    """Safe to use from several threads."""

    def __init__(self, sight: Sight, tokenizer: Tokenizer) -> None:
        self._sight = sight
        self._tokenizer = tokenizer
        self._placeholder_ids = self._ids_of(sight.placeholder)

    def measured(self, images: Sequence[Image], max_tokens: int | None) -> list[Image]:
        """Each with its tokens, and without its file. It stops as soon as the images alone overflow `max_tokens`."""
        if len(images) > MAX_IMAGES:
            raise InvalidRequestError(
                f"{images[MAX_IMAGES].name}: a request may have at most {MAX_IMAGES:,} images, and this one has "
                f"{len(images):,}; leave out the oldest"
            )
        max_tokens = max_tokens or MAX_COUNTED_TOKENS
        inputs_by_text: dict[str, bytes] = {}  # screenshots mostly have one size
        measured: list[Image] = []
        num_tokens = 0
        for image in images:
            if num_tokens > max_tokens:
                raise PromptTooLongError(num_tokens * len(images) // len(measured), max_tokens)
            tokens = image.tokens or self._measure(image, inputs_by_text)
            measured.append(replace(image, data=b"", tokens=tokens))
            num_tokens += len(tokens.inputs) // WIDTH
        return measured

    def measured_chat(self, conversation: Conversation, max_tokens: int | None) -> Conversation:
        images = images_in(conversation)
        if all(image.tokens for image in images):
            return conversation
        measured = iter(self.measured(images, max_tokens))
        messages = (replace(each, blocks=_with_images(each.blocks, measured)) for each in conversation.messages)
        return replace(conversation, messages=tuple(messages))

    def with_margins(self, text: str) -> str:
        """They go in as text, since they may merge into one token with the white space beside them."""
        margin = self._sight.margin
        return text.replace(self._sight.placeholder, margin + self._sight.placeholder + margin) if margin else text

    def with_margin_ids(self, tokens: bytes) -> bytes:
        """As `with_margins`, for a prompt that came as ids."""
        margin = self._ids_of(self._sight.margin)
        return (margin + self._placeholder_ids + margin).join(self._split(tokens))

    def expand(self, tokens: bytes, images: Sequence[Image], positions: dict[str, int]) -> Expanded:
        """The images are measured, and in the order of their placeholders. The marks move with their tokens."""
        texts = self._split(tokens)
        self._check_placeholders(texts, images)
        pieces = [texts[0]]
        placed = []
        start = len(texts[0]) // WIDTH
        for image, text in zip(images, texts[1:], strict=True):
            placed.append(self._placed(image, start))
            pieces += image_keys(placed[-1].digest, placed[-1].end - start), text
            start = placed[-1].end + len(text) // WIDTH

        placeholder_ends = list(accumulate((len(text) + len(self._placeholder_ids)) // WIDTH for text in texts[:-1]))
        shifts = [0, *(image.end - end for image, end in zip(placed, placeholder_ends, strict=True))]
        moved = {mark: at + shifts[bisect_right(placeholder_ends, at)] for mark, at in positions.items()}
        return Expanded(b"".join(pieces), tuple(placed), moved)

    def _measure(self, image: Image, inputs_by_text: dict[str, bytes]) -> ImageTokens:
        digest, text, num_features, grid = self._sight.measure(image.data, image.name)
        if text not in inputs_by_text:
            inputs_by_text[text] = self._ids_of(text)
        inputs = inputs_by_text[text]
        if np.count_nonzero(unpack(inputs) == self._sight.feature_id) != num_features:
            raise InvalidRequestError(
                f"{image.name}: the tokenizer lacks the model's tokens for images; serve it with its own tokenizer.json"
            )
        return ImageTokens(digest, inputs, grid)

    def _placed(self, image: Image, start: int) -> PromptImage:
        tokens = image.tokens
        assert tokens
        return PromptImage(
            start=start,
            inputs=tokens.inputs,
            feature_id=self._sight.feature_id,
            grid=tokens.grid,
            digest=tokens.digest,
            name=image.name,
        )

    def _ids_of(self, text: str) -> bytes:
        return pack(self._tokenizer.encode_part(text))

    def _split(self, tokens: bytes) -> list[bytes]:
        """The packed tokens around the placeholders."""
        candidates = np.flatnonzero(unpack(tokens) == unpack(self._placeholder_ids)[0]) * WIDTH
        starts = [start for start in candidates.tolist() if tokens.startswith(self._placeholder_ids, start)]
        ends = [start + len(self._placeholder_ids) for start in starts]
        return [tokens[end:start] for end, start in zip([0, *ends], [*starts, len(tokens)], strict=True)]

    def _check_placeholders(self, texts: list[bytes], images: Sequence[Image]) -> None:
        ids = unpack(self._placeholder_ids).tolist()
        fix = f"write {self._sight.placeholder} (as token ids, {ids}) once for each image, and the server expands it"
        if len(texts) - 1 != len(images):
            raise InvalidRequestError(
                f"the number of images is {len(images)}, but that of placeholders in the prompt is {len(texts) - 1}; "
                + fix
            )
        if self._sight.feature_id in unpack(b"".join(texts)):
            raise InvalidRequestError(f"the prompt has image tokens that are no placeholder; {fix}")


def images_in(conversation: Conversation) -> list[Image]:
    """In wire order."""
    return [
        part
        for message in conversation.messages
        for block in message.blocks
        for part in (block.content if isinstance(block, ToolResult) else (block,))
        if isinstance(part, Image)
    ]


def _with_images(parts: tuple[T, ...], images: Iterator[Image]) -> tuple[T | Image | ToolResult, ...]:
    """A message's blocks, or a result's content, with the next of `images` in the place of each image."""
    replaced: list[T | Image | ToolResult] = []
    for part in parts:
        if isinstance(part, Image):
            replaced.append(next(images))
        elif isinstance(part, ToolResult):
            replaced.append(replace(part, content=_with_images(part.content, images)))
        else:
            replaced.append(part)
    return tuple(replaced)
