"""One chunk on disk: a safetensors file that stands alone. docs/tiers.md describes the format.

It is written by hand because the library copies a tensor, under the GIL, before it writes it.
"""

import os
import zlib
from typing import BinaryIO, NamedTuple

from msgspec import DecodeError, Struct, field, json

from radix.tokens import WIDTH, Scope
from runtime.scheduling.step import Buffer

FORMAT = "radixserve-kv/1"
_MAX_HEADER_BYTES = 2**16


class DamagedError(Exception):
    """The file is not what was written."""


class Head(NamedTuple):
    """All that a file says but its KV."""

    fingerprint: str
    key: bytes  # the tokens from the start of the path
    start: int  # the KV is that of the tokens from here on
    scope: Scope
    boundary: bool


class _Description(Struct):
    fingerprint: str
    namespace: str
    tenant: str | None
    public_length: int
    start: int
    boundary: bool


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
    scope, size = head.scope, len(head.key)
    tenant = scope.tenant if size > scope.public_length * WIDTH else None
    text = json.encode(
        _Description(head.fingerprint, scope.namespace, tenant, scope.public_length, head.start, head.boundary)
    )
    header = json.encode(
        _Header(
            _Metadata(FORMAT, text.decode(), _checksum(text + head.key), _checksum(kv.data)),
            _Tensor("I32", [size // WIDTH], (0, size)),
            _Tensor("U8", list(kv.shape), (size, size + kv.size)),
        )
    )
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header + head.key)
    file.write(kv.data)


def read_head(file: BinaryIO, token_bytes: int) -> tuple[Head, str]:
    """Check everything but the KV, and leave the file at its start. Returns the checksum that the KV must have."""
    header_bytes = int.from_bytes(file.read(8), "little")
    try:
        header = _decode_header(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
        metadata, num_tokens = header.metadata, header.tokens.data_offsets[1] // WIDTH
        chunk = _decode_description(metadata.chunk)
    except (DecodeError, UnicodeError) as error:
        raise DamagedError(f"its header is unreadable ({error})") from None
    size = 8 + header_bytes + num_tokens * WIDTH + (num_tokens - chunk.start) * token_bytes
    if metadata.format != FORMAT or not 0 <= chunk.start < num_tokens or os.fstat(file.fileno()).st_size != size:
        raise DamagedError("its size or format is not what its header says")
    key = file.read(num_tokens * WIDTH)
    if _checksum(metadata.chunk.encode() + key) != metadata.head_crc32:
        raise DamagedError("its tokens fail their checksum")
    scope = Scope(chunk.tenant or "", chunk.namespace, chunk.public_length)
    return Head(chunk.fingerprint, key, chunk.start, scope, chunk.boundary), metadata.kv_crc32


def read_kv(file: BinaryIO, kv: Buffer, checksum: str) -> None:
    if file.readinto(kv.data) != kv.size or _checksum(kv.data) != checksum:  # type: ignore[attr-defined]
        raise DamagedError("its KV fails its checksum")


def _checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"
