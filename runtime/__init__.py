"""radixserve's engine and server. What `__all__` lists is public; every other name in this package is internal."""

from typing import TYPE_CHECKING, Any

from runtime.errors import (
    ConfigError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    PromptTooLongError,
    RadixserveError,
)

if TYPE_CHECKING:
    from runtime.api.engine import Engine

__all__ = [
    "ConfigError",
    "Engine",
    "EngineError",
    "InvalidRequestError",
    "OverloadedError",
    "PromptTooLongError",
    "RadixserveError",
]


def __getattr__(name: str) -> Any:
    """`Engine` is imported on first use, so that `--help` and `runtime.client` start at once."""
    if name == "Engine":
        from runtime.api.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
