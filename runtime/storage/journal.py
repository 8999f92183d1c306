"""The deadlines of leases, on disk: one checksummed line for each change, and the last line of a lease counts.

Lines hold wall-clock time, so that a TTL goes on running while the server is down. The rest of the engine uses
the steady clock, so deadlines are converted here.
"""

import logging
import time
import zlib
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from msgspec import DecodeError, json

from radix.tiers.copies import LeaseNote, StoredLease
from radix.ttl import TTL
from runtime.storage.folder import Folder, private

log = logging.getLogger("radixserve")

_NAME = "leases"
_SPARE_LINES = 64  # a rewrite leaves room to append as many lines as it wrote, and this many more


class _Line(NamedTuple):
    chunk: int
    position: int
    tenant: str
    ttl: TTL
    deadline: float  # in wall-clock time


_decode = json.Decoder(_Line).decode


class Journal:
    def __init__(self, folder: Folder, chunks: Container[int]) -> None:
        """Read the file, and rewrite it with only the live leases on these chunks."""
        self._folder = folder
        self._path = folder.path / _NAME
        # The last line of each lease: by chunk, and then by (position, tenant, TTL).
        self._lines: dict[int, dict[tuple[int, str, TTL], _Line]] = defaultdict(dict)
        self._appends_left = 0  # before the next rewrite
        for line in self._read():
            if line.chunk in chunks:
                self._remember(line)
        self._rewrite()

    def leases(self, chunk: int) -> tuple[StoredLease, ...]:
        """The leases that end in a chunk, with their deadlines on the steady clock."""
        to_steady = time.monotonic() - time.time()
        lines = self._lines.get(chunk, {}).values()
        return tuple(StoredLease(line.position, line.tenant, line.ttl, line.deadline + to_steady) for line in lines)

    def add(self, note: LeaseNote) -> None:
        to_wall = time.time() - time.monotonic()
        line = _Line(note.chunk.id, note.position, note.tenant, note.ttl, note.deadline + to_wall)
        self._remember(line)
        if not self._appends_left:
            self._rewrite()
            return
        try:
            with open(self._path, "ab", opener=private) as file:
                file.write(_format(line))
        except BaseException:
            self._appends_left = 0  # the file may now end in half a line, so the next change rewrites it
            raise
        self._appends_left -= 1

    def forget(self, chunk: int) -> None:
        self._lines.pop(chunk, None)

    def _remember(self, line: _Line) -> None:
        self._lines[line.chunk][line.position, line.tenant, line.ttl] = line

    def _read(self) -> list[_Line]:
        try:
            texts = self._path.read_bytes().splitlines()
        except FileNotFoundError:
            return []
        parsed = [_parse(text) for text in texts if text]
        num_damaged = parsed.count(None)
        if num_damaged:
            log.warning("%d lines of %s are damaged; their leases are lost", num_damaged, self._path)
        return [line for line in parsed if line]

    def _rewrite(self) -> None:
        now = time.time()
        live: list[_Line] = []
        for chunk, lines in self._lines.items():
            self._lines[chunk] = {lease: line for lease, line in lines.items() if line.deadline > now}
            live += self._lines[chunk].values()
        with self._folder.create(_NAME) as file:
            file.write(b"".join(map(_format, live)))
        self._appends_left = len(live) + _SPARE_LINES


def _format(line: _Line) -> bytes:
    text = json.encode(line)
    return b"%s %s\n" % (_checksum(text), text)


def _parse(text: bytes) -> _Line | None:
    """None if the line is damaged."""
    checksum, _, fields = text.partition(b" ")
    if checksum != _checksum(fields):
        return None
    try:
        return _decode(fields)
    except DecodeError:
        return None


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
