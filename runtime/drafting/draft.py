"""A guess at the next tokens of a request."""

from msgspec import Struct


class Draft(Struct, frozen=True, array_like=True, gc=False):
    tokens: list[int] = []
    chances: list[float] = []  # for each token: that it and all before it are right. So they never rise


NO_DRAFT = Draft()
