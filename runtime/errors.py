"""Failures that are expected, each with a message that names the cause and the fix."""

import difflib
from collections.abc import Iterable


class RadixserveError(Exception):
    """The base of every error that radixserve raises on purpose."""


class ConfigError(RadixserveError, ValueError):
    """The server cannot start with these flags, this model or this machine."""


class InvalidRequestError(RadixserveError, ValueError):
    """The request is wrong, and sending it again will not help."""


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit the context. Agents match on this wording to compact their history."""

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
