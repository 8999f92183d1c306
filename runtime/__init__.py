"""radixserve's engine and server. What `__all__` lists is public; every other name in this package is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runtime.errors import (
    ConfigError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    PromptTooLongError,
    RadixserveError,
    TraceError,
)

if TYPE_CHECKING:
    from runtime.analysis.explanation import explain
    from runtime.analysis.simulation import simulate
    from runtime.embedded.engine import Engine

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "Engine",
    "EngineError",
    "InvalidRequestError",
    "OverloadedError",
    "PromptTooLongError",
    "RadixserveError",
    "TraceError",
    "explain",
    "simulate",
]

_LAZY = {"Engine": "embedded.engine", "explain": "analysis.explanation", "simulate": "analysis.simulation"}


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that `--help` and `runtime.client` start at once."""
    if name in _LAZY:
        return getattr(import_module(f"runtime.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
