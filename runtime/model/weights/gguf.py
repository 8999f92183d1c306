"""Weights in GGUF files, found through the index of their derived folder.

A tensor is mapped for one read at a time, so that the file's pages do not stay in the process.
"""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from radix_kernels.layouts import Layout
from radix_kernels.quantized import HostMatrix, Quantized, Rows, SplitGroupError, stack
from runtime.checkpoint.gguf.index import Mapped, Stored, read_index, stamp_of
from runtime.checkpoint.gguf.types import BLOCK_TYPES, FLOAT_TYPES
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.weights import ITEM_BYTES, Storage
from runtime.model.weights.gguf_blocks import Bytes, unpack
from runtime.model.weights.names import match_tensors
from runtime.model.weights.sizes import common_storage


class GgufWeights:
    """The constructor reads only the index, and refuses all that is wrong with names and shapes."""

    mixes_types = True  # norms are float32 in every file

    def __init__(self, folder: Path, decoder: Decoder, dtype: str) -> None:
        index = read_index(folder)
        self.dtype = dtype
        self._parts = index.parts
        self._tensors: dict[str, Mapped] = {}
        self._storages: dict[str, Storage] = {}
        for name, (indexed_name, shape) in match_tensors(decoder, index.tensors).items():
            tensor = index.tensors[indexed_name]
            if _squeezed(tensor.shape) != _squeezed(shape):
                stored = tensor.sources[0].name
                raise ConfigError(f"{stored} has the shape {tensor.shape}, but the file's metadata implies {shape}")
            self._tensors[name] = tensor
            self._storages[name] = self._storage(tensor, shape)

    def has(self, name: str) -> bool:
        return name in self._tensors

    def storage(self, weight: Weight) -> Storage:
        return self._storages[weight.name]

    def get(self, weight: Weight) -> HostMatrix:
        tensor = self._tensors[weight.name]
        storage = self.storage(weight)
        if isinstance(storage, Layout):
            return self._matrix(tensor, weight.expert, None if weight.transposed else weight.columns)
        values = self._values(tensor, weight.expert).reshape(weight.own_shape)
        if columns := weight.columns:
            values = values[:, columns.start : columns.stop : columns.step]
        return values.to(getattr(torch, storage), copy=True)

    def _storage(self, tensor: Mapped, shape: tuple[int, ...]) -> Storage:
        types = [source.type for source in tensor.sources]
        storage = common_storage([FLOAT_TYPES.get(name) or BLOCK_TYPES[name].layout for name in types])
        if not isinstance(storage, Layout):
            return "float32" if tensor.undo else storage
        is_matrix = len(shape) == 2 + tensor.stacked and shape == tensor.shape
        if tensor.undo or not is_matrix:
            return "float32"
        try:
            return self._matrix(tensor, 0 if tensor.stacked else None, None).layout
        except SplitGroupError:  # its columns are put in order in runs that are too short to share a scale
            return "float32"

    def _matrix(self, tensor: Mapped, expert: int | None, columns: range | None) -> Quantized:
        """Only the blocks with these columns are unpacked. Each layer of Gemma 4 wants a sliver of one huge table."""
        narrows = columns and columns.step == 1 and len(tensor.sources) == 1 and not tensor.columns
        parts = [self._quantized(source, expert, columns if narrows else None) for source in tensor.sources]
        if len({part.layout for part in parts}) > 1:
            parts = [part.widened() for part in parts]
        matrix = parts[0] if len(parts) == 1 else stack(parts)
        if tensor.rows:
            matrix = matrix.take_rows(tensor.rows)
        return matrix.take_columns(tensor.columns) if tensor.columns else matrix

    def _quantized(self, stored: Stored, expert: int | None, columns: range | None = None) -> Quantized:
        block_size, block_bytes, layout = BLOCK_TYPES[stored.type]
        *leading, depth = _own_shape(stored, expert)
        count = math.prod(leading)
        columns = columns or range(depth)
        first = columns.start // block_size
        end = math.ceil(columns.stop / block_size)

        def read(wanted: Tensor) -> Rows:
            blocks = self._map(stored, expert).reshape(count, -1, block_bytes)
            return unpack(stored.type, blocks[wanted.numpy(), first:end])

        matrix = Quantized(layout, (count, (end - first) * block_size), read)
        if matrix.shape[1] == len(columns):
            return matrix
        return matrix.take_columns(torch.arange(len(columns)) + columns.start % block_size)

    def _values(self, tensor: Mapped, expert: int | None) -> Tensor:
        """It may be a view of the file."""
        axis = int(tensor.stacked and expert is None)
        parts = [self._stored_values(source, expert) for source in tensor.sources]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
        if tensor.rows:
            values = values.index_select(axis, torch.tensor(tensor.rows))
        if tensor.columns:
            values = values.index_select(-1, torch.tensor(tensor.columns))
        if tensor.undo:
            values = values.float() - 1 if tensor.undo == "plus_one" else values.float().neg().log()
        return values.mT if tensor.transposed else values

    def _stored_values(self, stored: Stored, expert: int | None) -> Tensor:
        if stored.type in BLOCK_TYPES:
            values = self._quantized(stored, expert).dequantize()
        else:
            values = torch.from_numpy(self._map(stored, expert)).view(getattr(torch, FLOAT_TYPES[stored.type]))
        return values.view(_own_shape(stored, expert))

    def _map(self, stored: Stored, expert: int | None) -> Bytes:
        count = math.prod(_own_shape(stored, expert))
        if block := BLOCK_TYPES.get(stored.type):
            size = count // block.num_weights * block.num_bytes
        else:
            size = count * ITEM_BYTES[FLOAT_TYPES[stored.type]]
        part = self._parts[stored.part]
        try:
            if stamp_of(part.path) != part.stamp:
                raise ConfigError(f"{part.path} has changed since its metadata was read; start again")
            return np.asarray(np.memmap(part.path, mode="c", offset=stored.offset + (expert or 0) * size, shape=size))
        except OSError as error:
            raise ConfigError(f"cannot read {part.path}: {error.strerror}") from None


def _own_shape(stored: Stored, expert: int | None) -> tuple[int, ...]:
    return stored.shape if expert is None else stored.shape[1:]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Converters drop and add dimensions of one."""
    return [size for size in shape if size != 1]
