"""Weights in the safetensors files of a Hugging Face checkpoint, quantized or not."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from radix_kernels.quantized import HostMatrix, Quantized, Rows
from runtime.checkpoint.files import TensorHeader, tensor_headers
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.layers.vocabulary import EMBEDDING
from runtime.model.weights import Storage
from runtime.model.weights.names import match_parts
from runtime.model.weights.parts import FLOATS, Array, Packing, Parts, Reader, expect_zeros
from runtime.model.weights.scheme import Scheme

_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "I8": "i1"}
_NUMPY_TYPES |= dict.fromkeys(["U8", "F8_E4M3", "F8_E8M0"], "u1")
_REMAP_BYTES = 2**24


class StoredWeights:
    """The constructor reads no matrix, and refuses all that is wrong with names, types and shapes."""

    def __init__(self, folder: Path, decoder: Decoder, scheme: Scheme | None = None) -> None:
        self._files = _MappedFiles(tensor_headers(folder))
        self._scheme = scheme
        self._parts, spare_biases = match_parts(decoder, self._scheme, self._files.headers)
        self._readers: dict[str, Reader] = {}
        self._storages: dict[str, Storage] = {}
        for weight in decoder.all_weights(self.has):
            if weight.name not in self._storages:
                self._storages[weight.name] = self._check(weight)
        for name in spare_biases:
            expect_zeros(self._files, name)
        self.mixes_types = self._scheme is not None
        telling = self._storages[EMBEDDING], self._storages["model.norm.weight"]
        self.dtype = next(storage for storage in telling if isinstance(storage, str))

    def has(self, name: str) -> bool:
        return name in self._parts

    def storage(self, weight: Weight) -> Storage:
        return self._storages[weight.name]

    def get(self, weight: Weight) -> HostMatrix:
        if reader := self._readers.get(weight.name):
            return _to_torch(self._open(reader, weight), weight.matrix_shape)
        name = self._parts[weight.name]["weight"]
        values = self._files.read(name, lambda array: array if weight.expert is None else array[weight.expert])
        tensor = _tensor(values, FLOATS[self._files.headers[name].dtype])
        if columns := weight.columns:
            return tensor[:, columns.start : columns.stop : columns.step]
        return tensor

    def _check(self, weight: Weight) -> Storage:
        parts = self._parts[weight.name]
        name = parts.get("weight") or next(iter(parts.values()))
        _, dtype, shape = self._files.headers[name]
        if parts.keys() == {"weight"} and dtype in FLOATS:
            if shape != weight.shape:
                raise ConfigError(f"{name} has the shape {shape}, but config.json implies {weight.shape}")
            return FLOATS[dtype]
        if len(weight.own_shape) != 2:
            others = [stored for part, stored in parts.items() if part != "weight"]
            problem = f"the checkpoint holds the tensor {others[0]}" if others else f"{name} is stored as {dtype}"
            raise ConfigError(f"{problem}, but only matrices can be quantized; store {weight.name} as F32, F16 or BF16")

        refusals = []
        for reader in self._scheme.possible_readers(weight) if self._scheme else ():
            try:
                layout = self._open(reader, weight).layout
            except ConfigError as refusal:
                refusals.append(refusal)
            else:
                self._readers[weight.name] = reader
                return layout
        if refusals:
            raise refusals[0]
        raise ConfigError(f"{name} is stored as {dtype}; quantized weights need a quantization_config that has them")

    def _open(self, reader: Reader, weight: Weight) -> Packing:
        parts = Parts(self._files, self._parts[weight.name], weight)
        packing = reader.open(parts)
        parts.refuse_untaken()
        return packing


def _to_torch(packing: Packing, shape: tuple[int, int]) -> Quantized:
    layout, read_codes, read_factors, inputs = packing

    def read(wanted: Tensor) -> Rows:
        rows = wanted.numpy()
        codes = read_codes(rows) if inputs is None else read_codes(rows).take(inputs, 1)
        factors = zip(read_factors, layout.factors, strict=True)
        return Rows(_tensor(codes, "uint8"), tuple(_tensor(each(rows), factor.dtype) for each, factor in factors))

    return Quantized(layout, shape, read, None if inputs is None else torch.from_numpy(inputs))


def _tensor(values: Array, dtype: str) -> Tensor:
    """The same bits, as this type."""
    contiguous = np.require(values, requirements=("CONTIGUOUS", "ALIGNED"))
    return torch.from_numpy(contiguous).view(getattr(torch, dtype))


class _MappedFiles:
    """Pages that were read stay in the process for as long as their file is mapped. So it is mapped anew now and then.

    The `safetensors` package would parse the header each time, which takes too long with thousands of experts.
    It has checked the headers, though.
    """

    def __init__(self, headers: Mapping[str, TensorHeader]) -> None:
        self.headers = headers
        self._starts: dict[Path, dict[str, int]] = {}
        self._maps: dict[Path, Array] = {}
        self._bytes_read = 0

    def read(self, name: str, select: Callable[[Array], Array]) -> Array:
        path, dtype, shape = self.headers[name]
        if dtype not in _NUMPY_TYPES:
            raise ConfigError(f"{name} is stored as {dtype}, which no supported quantization uses")
        if self._bytes_read > _REMAP_BYTES:
            self._maps = {}
            self._bytes_read = 0
        if (content := self._maps.get(path)) is None:
            content = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8).numpy()
            self._maps[path] = content
        if path not in self._starts:
            self._starts[path] = _tensor_starts(content)
        stored = np.frombuffer(content, _NUMPY_TYPES[dtype], math.prod(shape), self._starts[path][name])
        values = select(stored.reshape(shape))
        self._bytes_read += values.nbytes
        return values


def _tensor_starts(content: Array) -> dict[str, int]:
    header_end = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:header_end].tobytes())
    header.pop("__metadata__", None)
    return {name: header_end + entry["data_offsets"][0] for name, entry in header.items()}
