"""What the reader of a quantized safetensors format is written against: the tensors, or *parts*, of one matrix.

Readers use NumPy alone, because the front process needs them to check a config. NumPy has no bfloat16 and no 8-bit
floats, so those travel as integers of the same size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from radix_kernels.layouts import Factor, FactorType, Layout, whole_row
from runtime.checkpoint.files import TensorHeader
from runtime.errors import ConfigError
from runtime.model.layers.base import Weight

Array: TypeAlias = NDArray[Any]
ReadRows: TypeAlias = Callable[[Array], Array]  # takes row numbers of the matrix as [out, in]

FLOATS: dict[str, FactorType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
POWERS_OF_TWO: dict[str, FactorType] = {"U8": "float8_e8m0fnu", "F8_E8M0": "float8_e8m0fnu"}


class Packing(NamedTuple):
    """A `Quantized`, but in NumPy."""

    layout: Layout
    codes: ReadRows
    factors: tuple[ReadRows, ...]
    inputs: Array | None = None  # `codes` does not apply this order yet


class Reader(Protocol):
    def layout(self, depth: int) -> Layout:
        """The one that the config leads us to expect, for rows of this length."""

    def open(self, parts: Parts) -> Packing:
        """Refuse parts that are missing, or have the wrong type or shape. It reads small ones at most."""


class Files(Protocol):
    headers: Mapping[str, TensorHeader]

    def read(self, name: str, select: Callable[[Array], Array]) -> Array:
        """What `select` takes of a tensor. Only that is read."""


class Part(NamedTuple):
    name: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]  # for one expert
    read: Callable[[Callable[[Array], Array]], Array]

    def values(self) -> Array:
        return self.read(lambda array: array)

    def rows(self, numbers: Array) -> Array:
        return self.read(lambda array: array[numbers])

    def columns(self, numbers: Array) -> Array:
        """As rows."""
        return np.ascontiguousarray(self.read(lambda array: array.take(numbers, 1)).T)


class Parts:
    """`names` maps each part, such as `weight_scale`, to its tensor in the files."""

    def __init__(self, files: Files, names: Mapping[str, str], weight: Weight) -> None:
        self.shape = weight.matrix_shape
        self.weight = weight
        self._files = files
        self._names = names
        self._taken: set[str] = set()

    def __contains__(self, part: str) -> bool:
        return part in self._names

    def spelling(self, *parts: str) -> str:
        """Of several names for one part, the first that is there. With none, it is the first name."""
        return next((part for part in parts if part in self), parts[0])

    def dtype(self, part: str) -> str | None:
        return self._files.headers[self._names[part]].dtype if part in self else None

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...], as_stored: bool = False) -> Part:
        """Shapes are for one expert, and for a matrix of [out, in], unless they are `as_stored`."""
        name = self._take_name(part)
        _, dtype, shape = self._files.headers[name]
        if dtype not in dtypes:
            raise ConfigError(f"{name} is stored as {dtype}, but the quantization implies {' or '.join(dtypes)}")
        expert = self.weight.expert
        is_shared = shape in ((), (1,)) and shape in shapes  # one number may serve all experts
        stack = () if expert is None or is_shared else self.weight.shape[:1]
        order = -1 if self.weight.transposed and not as_stored else 1
        expected = [stack + each[::order] for each in shapes]
        if shape not in expected:
            raise ConfigError(f"{name} has the shape {shape}, but config.json implies {expected[0]}")

        def own(array: Array) -> Array:
            array = array[expert, ...] if stack else array
            return array.T if order < 0 else array

        def read(select: Callable[[Array], Array]) -> Array:
            return self._files.read(name, lambda array: select(own(array)))

        return Part(name, dtype, shapes[expected.index(shape)], read)

    def expect_zeros(self, part: str) -> None:
        """For a part that some writers store even where it has no effect."""
        if part in self:
            expect_zeros(self._files, self._take_name(part))

    def refuse_untaken(self) -> None:
        for part in self._names.keys() - self._taken:
            raise no_use_for(self._names[part])

    def _take_name(self, part: str) -> str:
        if part not in self:
            sibling, name = next(iter(self._names.items()))
            module = name.removesuffix(sibling) if name.endswith(sibling) else f"{name}_"
            raise ConfigError(f"the checkpoint lacks the tensor {module}{part}, which belongs to {name}")
        self._taken.add(part)
        return self._names[part]


def expect_zeros(files: Files, name: str) -> None:
    if files.read(name, lambda array: array).any():
        raise no_use_for(name)


def no_use_for(name: str) -> ConfigError:
    return ConfigError(
        f"the checkpoint holds the tensor {name}, for which its config.json has no use; "
        "check that the two belong together"
    )


class Blocks(NamedTuple):
    """The weights that share a scale. 0 stands for all rows, or all columns."""

    height: int = 1
    width: int = 0

    def factor(self, dtype: FactorType, depth: int) -> Factor:
        return Factor(dtype, self.width or whole_row(depth))

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        count, depth = shape
        return math.ceil(count / (self.height or count)), math.ceil(depth / (self.width or depth))

    def take(self, parts: Parts, name: str, dtypes: Collection[str]) -> tuple[str, ReadRows]:
        """A part with one number for each block, whichever axes of size 1 its writer gave it. Returns its type too."""
        down, across = self.grid(parts.shape)
        shapes: list[tuple[int, ...]] = [(down, across), (down, 1, across, 1)]
        if across == 1:
            shapes.append((down,))
        if not self.height and not self.width:
            shapes = [(), *shapes]
            if parts.weight.name.endswith("gate_up_proj") and not parts.weight.transposed:
                shapes.append((2, 1))  # the gate's, and then the up's
        part = parts.take(name, dtypes, *shapes)
        height = self.height or parts.shape[0] // (part.shape or (1,))[0]
        return part.dtype, lambda rows: part.read(lambda array: array.reshape(-1, across)[rows // height])


TENSOR = Blocks(0, 0)
CHANNEL = Blocks(1, 0)


def nibbles(packed: Array) -> Array:
    """The two codes in each byte of a row, the low one first."""
    pairs = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def take_nibbles(parts: Parts, name: str) -> ReadRows:
    """The codes of a part that is [out, in / 2] bytes."""
    count, depth = parts.shape
    packed = parts.take(name, ("U8",), (count, math.ceil(depth / 2)))
    return lambda rows: nibbles(packed.rows(rows))[:, :depth]


def fields(read_words: ReadRows, rows: Array, places: Sequence[int]) -> Array:
    """The rows of a matrix whose neighbouring rows share 32-bit words. `places` says which field each one has."""
    per_word = len(places)
    bits = 32 // per_word
    numbers, positions = np.unique(rows // per_word, return_inverse=True)
    words = read_words(numbers)
    planes = np.stack([(words >> bits * place).astype(np.uint8) for place in places])
    return planes[rows % per_word, positions] & (2**bits - 1)
