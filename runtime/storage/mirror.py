"""Checksummed lines, kept in two files, so that damage to one of them loses nothing.

The files end in spare room, and are overwritten in place, one after the other. So they can be changed on a full disk,
and at any moment one of them is whole.
"""

import logging
import math
import os
import zlib
from pathlib import Path

from runtime.storage.folder import Folder, private, sync

log = logging.getLogger("radixserve")

_BLOCK_BYTES = 4096
_PADDING = b" "


class Mirror:
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._paths = [folder.path / name, folder.path / f"{name}.copy"]  # one that may not be whole is first
        self._sizes = dict.fromkeys(self._paths, 0)
        self._end = 0  # of the lines in each file

    @property
    def num_bytes(self) -> int:
        return sum(self._sizes.values())

    def read(self) -> list[bytes]:
        """The sound lines of one file, and then those of the other."""
        lines = {path: self._read(path) for path in self._paths}
        original, copy = self._paths
        if lines[copy] and not lines[original]:  # the other way round is normal: format 1 has no copy
            log.warning("%s is missing or empty, so only its twin counts", original)
        self._paths.sort(key=lambda path: len(lines[path]))
        return [line for path in self._paths for line in lines[path]]

    def append(self, lines: list[bytes]) -> bool:
        """False if the files have no room for them, or are gone. After an error, only `rewrite` may follow."""
        content = _format(lines)
        if self._end + len(content) > min(self._sizes.values()) or not all(map(Path.exists, self._paths)):
            return False
        for path in self._paths:
            with open(path, "r+b") as file:
                file.seek(self._end)
                file.write(content)
                sync(file)
        self._end += len(content)
        return True

    def rewrite(self, lines: list[bytes]) -> None:
        """Replace the content, and leave room to append at least as much again."""
        content = _format(lines)
        size = math.ceil(2 * len(content) / _BLOCK_BYTES + 0.5) * _BLOCK_BYTES
        for path in self._paths.copy():
            try:
                self._overwrite(path, content, size)
            except OSError:  # the room that the file has already may do
                self._overwrite(path, content, max(len(content), path.stat().st_size))
            self._paths.reverse()
        self._folder.sync()
        self._end = len(content)

    def remove(self) -> None:
        """For files that cannot be written. Only `rewrite` may follow."""
        for path in self._paths:
            path.unlink(missing_ok=True)
            self._sizes[path] = 0

    def _overwrite(self, path: Path, content: bytes, size: int) -> None:
        with open(path, "wb", opener=lambda path, flags: private(path, flags & ~os.O_TRUNC)) as file:
            file.write(content.ljust(size, _PADDING))
            file.truncate()
            sync(file)
        self._sizes[path] = size

    def _read(self, path: Path) -> list[bytes]:
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return []
        except OSError as error:
            log.warning("%s cannot be read, so only its twin counts: %s", path, error)
            return []
        self._sizes[path] = len(content)
        lines = [line.partition(b" ") for line in content.split(b"\n") if line.strip(_PADDING)]
        sound = [text for checksum, _, text in lines if checksum == _checksum(text)]
        if len(sound) < len(lines):
            log.warning("%d lines of %s are damaged, and are taken from its twin", len(lines) - len(sound), path)
        return sound


def _format(lines: list[bytes]) -> bytes:
    return b"".join([b"%s %s\n" % (_checksum(line), line) for line in lines])


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)
