"""Failures that are expected, each with a message that names the cause and the fix."""

import difflib
from collections.abc import Iterable
from typing import Any


class RadixserveError(Exception):
    """The base of every error that radixserve raises on purpose."""

    # If it is about one item of an `Engine`'s batch: which one, and the replies that the caller has not had, by item.
    index: int | None = None
    finished: dict[int, list[dict[str, Any]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """For process pools. Pickle would pass the message to `__init__`, which in a subclass may take other things."""
        return _unpickled, (type(self), self.args), vars(self)


def _unpickled(kind: type[RadixserveError], args: tuple[Any, ...]) -> RadixserveError:
    return kind.__new__(kind, *args)


class ConfigError(RadixserveError, ValueError):
    """The server cannot start with these flags, this model or this machine."""


class InvalidRequestError(RadixserveError, ValueError):
    """The request is wrong, and sending it again will not help."""

    code: str | None = None  # OpenAI's name for it, if clients act on that


class NotFoundError(InvalidRequestError):
    """The request names something that the server does not have."""


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit the context. Agents match on this wording to compact their history."""

    code = "context_length_exceeded"

    def __init__(self, num_tokens: int, max_tokens: int) -> None:
        super().__init__(f"prompt is too long: {num_tokens} tokens > {max_tokens} maximum")


class TraceError(RadixserveError, ValueError):
    """A log or a trace cannot be read, or lacks what the question needs."""


class OverloadedError(RadixserveError):
    """The queue is full. The same request may succeed later."""


class EngineError(RadixserveError):
    """A forward pass failed, or the engine has stopped."""


class NonFiniteError(EngineError):
    """The model's numbers overflowed for this request. The server is well, and a retry would end the same way."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""
