"""Takes two kinds of idle work out of Triton's interpreter. They are half of its time, and change no result."""

import inspect
from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


def skip_idle_work():
    # It computes an overflow check for every integer operation, and then drops it unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps the language's functions for its own at a launch, and then again at every call inside the kernel.
    swap = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    swapped = set()

    def swap_once(function):
        modules = _language_modules(function)
        if modules in swapped:
            return None
        swapped.add(modules)
        return swap(function)

    def launch_afresh(*args, **kwargs):
        swapped.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = swap_once
    interpreter.GridExecutor.__call__ = launch_afresh


@cache
def _language_modules(function):
    return frozenset(filter(inspect.ismodule, function.__globals__.values())) & {tl, tl.core}
