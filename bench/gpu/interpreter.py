"""Makes Triton's interpreter quicker, and its sums more like a card's. This is for the rehearsal and the tests."""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def ordered_matmul(a: Any, b: Any, dtype: Any = None) -> Any:
    """In place of `np.matmul`, whose sums depend on a row's place in its tile. A card's do not."""
    return np.einsum("ik,kj->ij", a, b, dtype=dtype)


def skip_idle_work() -> None:
    """Two kinds of it are half of the interpreter's time, and change no result."""
    # It computes an overflow check for every integer operation, and then drops it unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps the language's functions for its own at a launch, and then again at every call inside the kernel.
    swap = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    swapped: set[frozenset[object]] = set()

    def swap_once(function: Any) -> Any:
        modules = _language_modules(function)
        if modules in swapped:
            return None
        swapped.add(modules)
        return swap(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        swapped.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = swap_once
    interpreter.GridExecutor.__call__ = launch_afresh


@cache
def _language_modules(function: Any) -> frozenset[object]:
    return frozenset(filter(inspect.ismodule, function.__globals__.values())) & {tl, tl.core}
