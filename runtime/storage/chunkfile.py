"""One chunk on disk: a safetensors file that stands alone. docs/contributing.md describes the format.

The safetensors library is not used, because it copies a tensor under the GIL, which would stall the step loop.
"""

import os
import zlib
from typing import BinaryIO, NamedTuple

from msgspec import DecodeError, Struct, field, json

from radix.tokens import WIDTH, Scope
from runtime.scheduling.step import Buffer

FORMAT = "radixserve-kv/2"
_READABLE_FORMATS = "radixserve-kv/1", FORMAT  # the first names no arithmetic
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_MAX_HEADER_BYTES = 2**16


class DamagedError(Exception):
    """The file is not what was written."""


class Head(NamedTuple):
    """Everything in a file except its KV."""

    fingerprint: str
    key: bytes  # the tokens from the start of the path
    start: int  # the KV is that of the tokens from here on
    scope: Scope
    boundary: bool  # a public hit may end where the chunk does
    arithmetic: str | None  # what made the KV, and all that it was computed from; None if that is not known


class _Description(Struct):
    fingerprint: str
    namespace: str
    tenant: str | None
    public_length: int
    start: int
    boundary: bool
    arithmetic: str | None = None


class _Metadata(Struct):
    format: str
    chunk: str  # a _Description, as JSON
    head_crc32: str  # of that text, then the tokens
    kv_crc32: str


class _Tensor(Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class _Header(Struct):
    metadata: _Metadata = field(name="__metadata__")
    tokens: _Tensor
    kv: _Tensor


_decode_header = json.Decoder(_Header).decode
_decode_description = json.Decoder(_Description).decode


def write(file: BinaryIO, head: Head, kv: Buffer) -> None:
    scope = head.scope
    key_bytes = len(head.key)
    num_tokens = key_bytes // WIDTH
    description = _Description(
        fingerprint=head.fingerprint,
        namespace=scope.namespace,
        tenant=scope.tenant if num_tokens > scope.public_length else None,  # a public chunk does not name its writer
        public_length=scope.public_length,
        start=head.start,
        boundary=head.boundary,
        arithmetic=head.arithmetic,
    )
    text = json.encode(description)
    metadata = _Metadata(FORMAT, text.decode(), head_crc32=_checksum(text + head.key), kv_crc32=_checksum(kv.data))
    tokens_tensor = _Tensor("I32", [num_tokens], (0, key_bytes))
    kv_tensor = _Tensor("U8", list(kv.shape), (key_bytes, key_bytes + kv.size))
    header = json.encode(_Header(metadata, tokens_tensor, kv_tensor))
    header += b" " * (-len(header) % 8)  # so that the tensors are aligned
    file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header + head.key)
    file.write(kv.data)


def read_head(file: BinaryIO) -> tuple[Head, str]:
    """Read and check everything up to the KV. Also returns the checksum that the KV must have."""
    header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    try:
        header = _decode_header(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
        chunk = _decode_description(header.metadata.chunk)
    except (DecodeError, UnicodeError) as error:
        raise DamagedError(f"its header is unreadable ({error})") from None

    metadata = header.metadata
    num_tokens = header.tokens.data_offsets[1] // WIDTH
    key_bytes = num_tokens * WIDTH
    has_its_tokens = _LENGTH_BYTES + header_bytes + key_bytes <= os.fstat(file.fileno()).st_size
    if metadata.format not in _READABLE_FORMATS or not 0 <= chunk.start < num_tokens or not has_its_tokens:
        raise DamagedError("its size or format is not what its header says")
    key = file.read(key_bytes)
    if _checksum(metadata.chunk.encode() + key) != metadata.head_crc32:
        raise DamagedError("its tokens fail their checksum")
    scope = Scope(chunk.tenant or "", chunk.namespace, chunk.public_length)
    return Head(chunk.fingerprint, key, chunk.start, scope, chunk.boundary, chunk.arithmetic), metadata.kv_crc32


def check_size(file: BinaryIO, head: Head, token_bytes: int) -> None:
    """Check, without reading it, that the rest of a file whose head was just read is as long as its KV."""
    kv_bytes = (len(head.key) // WIDTH - head.start) * token_bytes
    if os.fstat(file.fileno()).st_size != file.tell() + kv_bytes:
        raise DamagedError("its size is not what its header says")


def read_kv(file: BinaryIO, kv: Buffer, checksum: str) -> None:
    """Fill `kv` from a file whose head was just read."""
    num_read = file.readinto(kv.data)  # type: ignore[attr-defined]
    if num_read != kv.size or _checksum(kv.data) != checksum:
        raise DamagedError("its KV fails its checksum")


def _checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"
