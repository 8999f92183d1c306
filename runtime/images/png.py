"""Splits a PNG file into what holds its pixels and what tells its orientation, and leaves all else out.

Pillow finds the metadata behind the pixels only by decoding them. It also refuses a whole file for a comment or a
colour profile that is long or damaged, although neither changes a pixel.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_PIXEL_KINDS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")  # without the chunks of an animation, it is its first picture
_TEXT_KINDS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_START = struct.Struct(">I4s")  # of a chunk: the length of its content, and its kind
_CHECKSUM_BYTES = 4
_MAX_KEYWORD_BYTES = 80


def only_pixels(data: bytes) -> bytes:
    return _file(chunk for kind, chunk in _chunks(data) if kind in _PIXEL_KINDS)


def only_size(data: bytes) -> bytes:
    """A file that can be opened, but has no pixels."""
    return _file([_first_chunk(data), _empty(b"IDAT")])


def only_orientation(data: bytes) -> bytes:
    """As `only_size`, with the first chunk of each sort that can tell the orientation."""
    found: dict[bytes, memoryview] = {}
    for kind, chunk in _chunks(data):
        if kind == b"eXIf":
            found.setdefault(kind, chunk)
        elif kind in _TEXT_KINDS and (keyword := _keyword(chunk)) in _ORIENTATION_KEYWORDS:
            found.setdefault(keyword, chunk)
    return _file([_first_chunk(data), *found.values(), _empty(b"IDAT")])


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The kind of each chunk, and all its bytes. The last is short if the file is cut off."""
    view = memoryview(data)
    start = len(SIGNATURE)
    while start + _START.size <= len(data):
        length, kind = _START.unpack_from(data, start)
        if kind == b"IEND":
            return
        end = start + _START.size + length + _CHECKSUM_BYTES
        yield kind, view[start:end]
        start = end


def _first_chunk(data: bytes) -> bytes | memoryview:
    return next((chunk for _, chunk in _chunks(data)), b"")


def _keyword(chunk: memoryview) -> bytes:
    return bytes(chunk[_START.size :][:_MAX_KEYWORD_BYTES]).partition(b"\0")[0]


def _empty(kind: bytes) -> bytes:
    return _START.pack(0, kind) + zlib.crc32(kind).to_bytes(_CHECKSUM_BYTES)


def _file(chunks: Iterable[bytes | memoryview]) -> bytes:
    return b"".join([SIGNATURE, *chunks, _empty(b"IEND")])
