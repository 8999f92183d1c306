"""The deadlines of leases, on disk: one checksummed line for each change, and the last line of a lease counts.

Lines hold wall-clock time, so that a TTL goes on running while the server is down. The rest of the engine has the
steady clock.
"""

import logging
import time
import zlib
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress

from msgspec import DecodeError, json

from radix.tiers.copies import LeaseNote, StoredLease
from radix.ttl import TTL
from runtime.storage.folder import Folder, private

log = logging.getLogger("radixserve")

_NAME = "leases"
_SPARE_LINES = 64  # it is rewritten when it has this many more than twice the lines that counted last time
_decode = json.Decoder(tuple[int, int, str, TTL, float]).decode  # chunk, position, tenant, ttl, deadline


class Journal:
    def __init__(self, folder: Folder, chunks: Container[int]) -> None:
        self._folder = folder
        self._leases: dict[int, dict[tuple[int, str, TTL], float]] = defaultdict(dict)  # by chunk
        self._lines_left = 0
        try:
            lines = (folder.path / _NAME).read_bytes().splitlines()
        except FileNotFoundError:
            lines = []
        num_damaged = 0
        for line in filter(None, lines):
            if not (lease := _parse(line)):
                num_damaged += 1
            elif lease[0] in chunks:
                self._leases[lease[0]][lease[1:4]] = lease[4]
        if num_damaged:
            log.warning("%d lines of %s are damaged; their leases are lost", num_damaged, folder.path / _NAME)
        self._rewrite()

    def leases(self, chunk: int) -> tuple[StoredLease, ...]:
        offset = time.monotonic() - time.time()
        return tuple(StoredLease(*lease, deadline + offset) for lease, deadline in self._leases.get(chunk, {}).items())

    def add(self, note: LeaseNote) -> None:
        lease, deadline = (note.position, note.tenant, note.ttl), note.deadline + time.time() - time.monotonic()
        self._leases[note.chunk.id][lease] = deadline
        self._lines_left -= 1
        if self._lines_left < 0:
            self._rewrite()
            return
        lines_left, self._lines_left = self._lines_left, 0  # after half a line, the next change rewrites the file
        with open(self._folder.path / _NAME, "ab", opener=private) as file:
            file.write(_line(note.chunk.id, *lease, deadline))
        self._lines_left = lines_left

    def forget(self, chunk: int) -> None:
        self._leases.pop(chunk, None)

    def _rewrite(self) -> None:
        now = time.time()
        for chunk, leases in self._leases.items():
            self._leases[chunk] = {lease: deadline for lease, deadline in leases.items() if deadline > now}
        lines = [_line(chunk, *lease, end) for chunk, leases in self._leases.items() for lease, end in leases.items()]
        with self._folder.create(_NAME) as file:
            file.write(b"".join(lines))
        self._lines_left = len(lines) + _SPARE_LINES


def _line(*fields: object) -> bytes:
    text = json.encode(fields)
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _parse(line: bytes) -> tuple[int, int, str, TTL, float] | None:
    with suppress(DecodeError):
        if line[:9] == b"%08x " % zlib.crc32(line[9:]):
            return _decode(line[9:])
    return None
