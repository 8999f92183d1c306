"""Reads the metadata and the list of tensors of a model's GGUF files, and refuses those that cannot be loaded."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from runtime.checkpoint.gguf.index import Stored
from runtime.checkpoint.gguf.types import TYPE_NAMES
from runtime.checkpoint.keys import unsupported
from runtime.errors import ConfigError

_LFS_POINTER = b"version https://git-lfs"
_OLDER_FORMATS = b"lmgg", b"fmgg", b"tjgg"
_VERSIONS = 2, 3
_GOOD_TYPES = f"a file such as Q4_K_M, Q5_K_M, Q6_K or Q8_0, whose tensors are of {', '.join(TYPE_NAMES)}"


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    rope_factors: dict[str, list[float]]  # the values of the tensors that belong in a config


class _Reader(gguf.GGUFReader):
    """It makes several views of `data` for each token. Those of a plain array take half the time and the memory."""

    @property
    def data(self) -> Any:
        return self._array

    @data.setter
    def data(self, mapped: Any) -> None:
        self._array = np.asarray(mapped)


def read_header(paths: Sequence[Path]) -> Header:
    parts = [_read_part(path, number) for number, path in enumerate(paths)]
    _check_split(paths, parts)
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    num_listed = sum(len(part.tensors) for part in parts)
    if not len(tensors) == num_listed == parts[0].metadata.get("split.tensors.count", num_listed):
        raise ConfigError(f"the parts of {paths[0]} do not belong together; download them all again")
    rope_factors = {name: values for part in parts for name, values in part.rope_factors.items()}
    return Header(parts[0].metadata, tensors, rope_factors)


def check_types(tensors: Sequence[Stored]) -> None:
    if others := [tensor for tensor in tensors if tensor.type not in TYPE_NAMES]:
        types = ", ".join(name for name, _ in Counter(tensor.type for tensor in others).most_common())
        raise unsupported(f"the GGUF type {types} (as in {others[0].name})", _GOOD_TYPES)


def _read_part(path: Path, number: int) -> Header:
    _check_start(path)
    try:
        reader = _Reader(path)
        metadata = {name: _plain(field) for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    except Exception as error:  # the reader checks little, and fails in whichever way the bytes lead it
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise unsupported(f"the GGUF type number {unknown[1]}, in {path},", _GOOD_TYPES) from None
        raise _damaged(path, str(error) or type(error).__name__) from None

    end = reader.data_offset
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
        if tensor.data_offset < end or tensor.data_offset % reader.alignment or not tensor.n_elements:
            raise _damaged(path, f"{tensor.name} has an impossible place or size")
        end = tensor.data_offset + tensor.n_bytes
    return Header(
        metadata,
        {tensor.name: _stored(tensor, number) for tensor in reader.tensors},
        {tensor.name: _numbers(tensor) for tensor in reader.tensors if tensor.name.startswith("rope_")},
    )


def _check_start(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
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


def _check_split(paths: Sequence[Path], parts: Sequence[Header]) -> None:
    for number, (path, part) in enumerate(zip(paths, parts, strict=True)):
        stated = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if stated != (number, len(paths)):
            raise ConfigError(
                f"{path} is part {stated[0] + 1} of {stated[1]} of a model, but its name does not say so; "
                "keep all parts in one folder, named like MODEL-00001-of-00003.gguf"
            )


def _damaged(path: Path, why: str) -> ConfigError:
    return ConfigError(f"{path} is truncated or damaged ({why}); download it again")


def _plain(field: gguf.ReaderField) -> Any:
    value = field.contents()
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(np.float32(value)))  # the 1e-05 that was meant, and not 9.999999747e-06
    return value


def _stored(tensor: gguf.ReaderTensor, part: int) -> Stored:
    shape = tuple(reversed(tensor.shape.tolist()))
    return Stored(tensor.name, part, tensor.data_offset, tensor.tensor_type.name, shape)


def _numbers(tensor: gguf.ReaderTensor) -> list[float]:
    values: list[float] = gguf.dequantize(tensor.data, tensor.tensor_type).flatten().tolist()
    return values
