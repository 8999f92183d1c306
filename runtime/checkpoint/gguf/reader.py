"""Parses the header of one GGUF file. No count or length in it is trusted.

The `gguf` package's reader is not used, because one wrong byte can make it fill the memory.
"""

import math
import os
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from msgspec.structs import replace

from runtime.checkpoint.gguf.index import Stored
from runtime.checkpoint.gguf.types import TYPE_NAMES
from runtime.checkpoint.keys import unsupported
from runtime.errors import ConfigError

_LFS_POINTER = b"version https://git-lfs"
_OLDER_FORMATS = b"lmgg", b"fmgg", b"tjgg"
_VERSIONS = 2, 3
_GOOD_TYPES = f"a file such as Q4_K_M, Q5_K_M, Q6_K or Q8_0, whose tensors are of {', '.join(TYPE_NAMES)}"

# Several times what the largest vocabularies need. Gemma 4's header has 16 MB.
_MAX_BYTES = 2**27
_MAX_VALUES = 2**23
_MAX_DIMENSIONS = 4
_MAX_NAME_LENGTH = 256  # of a key or a tensor

_Kind = gguf.GGUFValueType
_STRUCT_CODES = {
    _Kind.UINT8: "B",
    _Kind.INT8: "b",
    _Kind.UINT16: "H",
    _Kind.INT16: "h",
    _Kind.UINT32: "I",
    _Kind.INT32: "i",
    _Kind.UINT64: "Q",
    _Kind.INT64: "q",
    _Kind.FLOAT32: "f",
    _Kind.FLOAT64: "d",
    _Kind.BOOL: "?",
}


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    rope_factors: dict[str, list[float]]  # the values of the tensors that belong in a config


def read_part(path: Path, number: int) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(len(_LFS_POINTER)))
            return _Reader(path, file, number).header()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def check_types(tensors: Sequence[Stored]) -> None:
    if others := [tensor for tensor in tensors if tensor.type not in TYPE_NAMES]:
        types = ", ".join(name for name, _ in Counter(tensor.type for tensor in others).most_common())
        raise unsupported(f"the GGUF type {types} (as in {others[0].name})", _GOOD_TYPES)


def _check_start(path: Path, start: bytes) -> None:
    if start == _LFS_POINTER:
        raise ConfigError(f"{path} is a Git LFS pointer, and not the model; fetch that with `git lfs pull`")
    if start.startswith(_OLDER_FORMATS):
        raise unsupported(f"the GGML format of {path}, which came before GGUF,", "a GGUF file")
    if not start.startswith(b"GGUF"):
        raise ConfigError(f"{path} is not a GGUF file; download it again")
    version = start[4:8]
    if int.from_bytes(version, "big") in _VERSIONS and len(version) == 4:
        raise unsupported(f"the big-endian file {path}", "a little-endian one")
    if int.from_bytes(version, "little") not in _VERSIONS and len(version) == 4:
        raise unsupported(f"GGUF version {int.from_bytes(version, 'little')}, in {path},", "a file of version 2 or 3")


def damaged(path: Path, why: str) -> ConfigError:
    return ConfigError(f"{path} is truncated or damaged ({why}); download it again")


class _Reader:
    """Reads one file: two counts, the keys with their values, and then each tensor's name, shape, type and offset."""

    def __init__(self, path: Path, file: BinaryIO, part: int) -> None:
        self._path = path
        self._file = file
        self._part = part
        self._size = os.fstat(file.fileno()).st_size
        self._bytes_left = min(self._size, _MAX_BYTES)
        self._values_left = _MAX_VALUES
        self._place = "the start"  # what is being read, for messages

    def header(self) -> Header:
        self._file.seek(0)
        self._bytes(8)  # the magic and the version
        num_tensors = self._count()
        num_keys = self._count()
        metadata = self._metadata(num_keys)
        listed = [self._tensor() for _ in range(num_tensors)]
        tensors = self._placed(listed, metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT))
        ropes = [tensor for name, tensor in tensors.items() if name.startswith("rope_")]
        check_types(ropes)
        return Header(metadata, tensors, {tensor.name: self._factors(tensor) for tensor in ropes})

    def _metadata(self, num_keys: int) -> dict[str, Any]:
        metadata = {}
        for _ in range(num_keys):
            key = self._name("key")
            if key in metadata:
                raise self._refusal("is there twice")
            metadata[key] = self._value()
        return metadata

    def _value(self) -> Any:
        kind = self._number("I")
        if kind == _Kind.ARRAY:
            item_kind = self._number("I")
            return self._values(item_kind, self._count())
        (value,) = self._values(kind, 1)
        if kind == _Kind.FLOAT32:
            return float(str(np.float32(value)))  # the 1e-05 that was meant, and not 9.999999747e-06
        return value

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == _Kind.STRING:
            return [self._text() for _ in range(count)]
        if kind not in _STRUCT_CODES:  # llama.cpp does not read an array of arrays either
            raise self._refusal(f"has values of the type number {kind}")
        return self._numbers(_STRUCT_CODES[kind], count)

    def _tensor(self) -> Stored:
        """Its offset counts from the end of the header."""
        name = self._name("tensor")
        num_dimensions = self._number("I")
        if num_dimensions > _MAX_DIMENSIONS:
            raise self._refusal(f"has {num_dimensions:,} dimensions")
        shape = tuple(reversed(self._numbers("Q", num_dimensions))) or (1,)
        type_number = self._number("I")
        if type_number not in gguf.GGML_QUANT_SIZES:
            raise unsupported(f"the GGUF type number {type_number}, in {self._path},", _GOOD_TYPES)
        return Stored(name, self._part, self._number("Q"), gguf.GGMLQuantizationType(type_number).name, shape)

    def _placed(self, listed: list[Stored], alignment: Any) -> dict[str, Stored]:
        """The tensors with their offsets in the file. They must fit into it, and not overlap."""
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, "general.alignment is not a power of two")
        start = self._file.tell() + -self._file.tell() % alignment
        tensors = {each.name: replace(each, offset=start + each.offset) for each in listed}
        if len(tensors) < len(listed):
            raise damaged(self._path, "two tensors have one name")
        end = start
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
            self._place = f"the tensor {tensor.name!r}"
            num_bytes = _num_bytes(tensor)
            if tensor.offset < end or tensor.offset % alignment or not num_bytes:
                raise self._refusal("has an impossible place or size")
            end = tensor.offset + num_bytes
            if end > self._size:
                raise self._refusal(f"ends at byte {end:,}, but the file has {self._size:,}")
        return tensors

    def _factors(self, tensor: Stored) -> list[float]:
        self._place = f"the tensor {tensor.name!r}"
        self._spend(math.prod(tensor.shape))
        self._file.seek(tensor.offset)
        data = np.frombuffer(self._bytes(_num_bytes(tensor)), np.uint8)
        values: list[float] = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.type]).tolist()
        return values

    def _count(self) -> int:
        count = self._number("Q")
        self._spend(count)
        return count

    def _spend(self, num_values: int) -> None:
        self._values_left -= num_values
        if self._values_left < 0:
            raise self._refusal(f"has {num_values:,} entries, which is too many")

    def _name(self, kind: str) -> str:
        """That of a key or a tensor, which is then the place that messages speak of."""
        self._place = f"what follows {self._place}"
        name = self._text()
        if len(name) > _MAX_NAME_LENGTH:
            raise self._refusal(f"has a name of {len(name):,} characters")
        self._place = f"the {kind} {name!r}"
        return name

    def _text(self) -> str:
        length = int.from_bytes(self._bytes(8), "little")
        try:
            return self._bytes(length).decode()
        except UnicodeDecodeError:
            raise self._refusal("has a text that is not UTF-8") from None

    def _number(self, code: str) -> int:
        number: int = self._numbers(code, 1)[0]
        return number

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        return list(layout.unpack(self._bytes(layout.size)))

    def _bytes(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise self._refusal(f"needs {count:,} bytes, which is more than is left")
        return self._file.read(count)

    def _refusal(self, what: str) -> ConfigError:
        return damaged(self._path, f"{self._place} {what}")


def _num_bytes(tensor: Stored) -> int:
    """It is 0 if a row is not made of whole blocks."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]]
    if tensor.shape[-1] % block_weights:
        return 0
    return math.prod(tensor.shape) // block_weights * block_bytes
