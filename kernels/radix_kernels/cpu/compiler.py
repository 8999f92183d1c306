"""Turns Python functions into native ones, and keeps them on disk.

Numba's cache notices a change in a function's own file only, and two processes that save different signatures at once
can mix them up. So each signature gets a folder of its own, named by all that its code depends on.
"""

import hashlib
import inspect
import operator
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from radix_kernels import cells, layouts
from radix_kernels.cpu import target
from radix_kernels.layouts import Layout

# What a kernel's parameter can be, besides `int`. Each is one 64-bit word; `p + n` and `p[n]` count elements.
Floats: TypeAlias = Any  # to float32
Ints: TypeAlias = Any  # to int32
Words: TypeAlias = Any  # to int64
Stored: TypeAlias = Any  # to weights or KV, in the format that the kernel is compiled for; quantized ones are bytes

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_ELEMENTS = {"float32": types.float32, "int32": types.int32, "int64": types.int64, "int8": types.int8}


def _short_name(storage: str | Layout) -> str:
    if isinstance(storage, str):
        return storage
    return f"{storage.coding}_{hashlib.sha256(repr(storage).encode()).hexdigest()[:12]}"


class Pointer(types.CPointer):
    """A pointer that knows its elements' format. Numba has no 16-bit floats, so `load` and `store` convert them."""

    def __init__(self, storage: str | Layout) -> None:
        super().__init__(types.uint8 if isinstance(storage, Layout) else _ELEMENTS.get(storage, types.uint16))
        self.storage = storage
        self.name = f"{_short_name(storage)}_pointer"

    @property
    def key(self) -> str | Layout:
        return self.storage


register_model(Pointer)(models.PointerModel)


def instruction(typer: Callable[..., Any]) -> Any:
    """Define an operation by LLVM IR. `typer` takes a context and types, and returns a signature and its emitter."""
    return intrinsic(typer)


@instruction
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda _c, builder, _s, args: builder.gep(args[0], [args[1]])


@instruction
def as_ints(_: Any, pointer: Any) -> Any:
    kind = Pointer("int32")
    return kind(pointer), lambda context, builder, _s, args: builder.bitcast(args[0], context.get_value_type(kind))


@instruction
def address_of(_: Any, pointer: Any) -> Any:
    """A pointer as an integer. It is zero for an optional argument that was left out."""
    return types.int64(pointer), lambda _c, builder, _s, args: builder.ptrtoint(args[0], ir.IntType(64))


@overload(operator.add, strict=False)
def _add_to_pointer(pointer: Any, count: Any) -> Any:
    """Teach Numba `pointer + count`. None tells it that this overload does not apply."""
    if not isinstance(pointer, Pointer):
        return None
    return lambda pointer, count: _advance(pointer, count)


def inline(function: Callable[..., Any]) -> Any:
    """A helper of kernels, which LLVM merges into its callers."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Any:
    """A helper of kernels that is too large to be worth merging."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@inline
def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@cache
def _cache_folder() -> Path | None:
    """The folder for compiled code. None if it cannot be written: the kernels are then compiled at each start."""
    host = numba.__version__, sys.version, binding.get_host_cpu_name(), numba.config.CPU_NAME, sorted(target.FEATURES)
    digest = hashlib.sha256(repr((host, target.TILE_NAME, target.DOT_NAME)).encode())
    for source in Path(cells.__file__), Path(layouts.__file__), *sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    try:
        root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(root, "radixserve", "cpu-kernels", digest.hexdigest()[:16])
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return None
    return folder


@cache
def native(function: Callable[..., None], storage: str | Layout = "float32") -> Any:
    """Compile `function`, or load it from disk. The result has an `address`.

    Its annotations give the types, and must be strings. `storage` is the format that `Stored` stands for.
    """
    pointers = {"Floats": "float32", "Ints": "int32", "Words": "int64", "Stored": storage}
    kinds = {name: Pointer(element) for name, element in pointers.items()} | {"int": types.int64}
    parameters = inspect.signature(function).parameters.values()
    signature = types.void(*(kinds[parameter.annotation] for parameter in parameters))
    folder = _cache_folder()
    if folder is None:
        return numba.cfunc(signature, **_OPTIONS)(function)
    before = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder / f"{function.__name__}-{_short_name(storage)}")
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = before
