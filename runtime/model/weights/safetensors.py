"""Weights in the safetensors files of a Hugging Face checkpoint."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from runtime.checkpoint.files import tensor_headers
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import Weight
from runtime.model.layers.vocabulary import EMBEDDING
from runtime.model.weights import mxfp4

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_REOPEN_BYTES = 2**24


class StoredWeights:
    """The constructor reads only the files' headers, and refuses all that is wrong with names, types and shapes."""

    mixes_types = False

    def __init__(self, folder: Path, decoder: Decoder) -> None:
        self._headers = tensor_headers(folder)
        self._tensors = decoder.match_tensors(self._headers)
        for name, shape in self._tensors.values():
            if name.endswith(mxfp4.BLOCKS):
                mxfp4.check(self._headers, name, shape)
                continue
            header = self._headers[name]
            if header.dtype not in _TYPES:
                raise ConfigError(f"{name} is stored as {header.dtype}; quantized weights are not supported")
            if header.shape != shape:
                raise ConfigError(f"{name} has the shape {header.shape}, but config.json implies {shape}")
        embedding = self._tensors[EMBEDDING]
        self.dtype = _TYPES[self._headers[embedding.name].dtype]
        self._file: safe_open
        self._open_path: Path | None = None
        self._bytes_read = 0
        self._unpacked: dict[tuple[str, int | None], Tensor] = {}

    def has(self, name: str) -> bool:
        return name in self._tensors

    def storage(self, weight: Weight) -> str:
        return _TYPES.get(self._headers[self._tensors[weight.name].name].dtype, "bfloat16")

    def get(self, weight: Weight) -> Tensor:
        name = self._tensors[weight.name].name
        tensor = self._unpack(name, weight.expert) if name.endswith(mxfp4.BLOCKS) else self._read(name, weight.expert)
        if columns := weight.columns:
            return tensor[:, columns.start : columns.stop : columns.step]
        return tensor

    def _unpack(self, name: str, expert: int | None) -> Tensor:
        """The last matrix is kept, because its gate and its up columns are asked for in turn."""
        if (name, expert) not in self._unpacked:
            matrix = mxfp4.unpack(self._read(name, expert), self._read(mxfp4.scales_name(name), expert))
            self._unpacked = {(name, expert): matrix}
        return self._unpacked[name, expert]

    def _read(self, name: str, expert: int | None) -> Tensor:
        path = self._headers[name].path
        # Opening a file parses its whole header, which is too slow to do for each of thousands of experts. But the
        # pages that were read stay in the process for as long as it is open. So it is opened anew now and then.
        if path != self._open_path or self._bytes_read > _REOPEN_BYTES:
            self._file = safe_open(path, "pt")
            self._open_path = path
            self._bytes_read = 0
        if expert is None:
            tensor: Tensor = self._file.get_tensor(name)
        else:
            tensor = self._file.get_slice(name)[expert]
        self._bytes_read += tensor.nbytes
        return tensor
