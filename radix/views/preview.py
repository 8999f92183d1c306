"""The first tokens of a path, as people are shown them. An image's keys are no token ids, and are never shown."""

from collections.abc import Callable, Iterable
from itertools import groupby

from radix.image_keys import is_image_key
from radix.tokens import unpack

IMAGE = -2  # stands for any position of any image


def preview(key: bytes) -> tuple[int, ...]:
    return tuple(IMAGE if is_image_key(token) else token for token in unpack(key).tolist())


def as_ids(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def as_text(tokens: Iterable[int], decode: Callable[[list[int]], str]) -> str:
    runs = groupby(tokens, key=is_image_key)
    return "".join("[image]" if is_image else decode(list(run)) for is_image, run in runs)
