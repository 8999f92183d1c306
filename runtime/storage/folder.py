"""A cache folder: locked by one server, and private to its owner. What is synced outlives a power cut."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from runtime.errors import ConfigError

SUBFOLDER = "radixserve-v1"  # nothing outside it is touched, so later formats and other people's files are safe
UNFINISHED = ".tmp"
_LOCK_WAIT_S = 2.0  # a server that was just stopped may still be finishing its writes


def private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates files that only their owner can read."""
    return os.open(path, flags, 0o600)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


class Folder:
    def __init__(self, cache_dir: str) -> None:
        """Create and lock the folder. One that exists also opens on a disk that is full or read-only."""
        self.path = Path(cache_dir).expanduser() / SUBFOLDER
        self._cache_dir = cache_dir
        self._locks: list[int] = []
        self.open()

    def open(self) -> None:
        """Call this again if somebody has removed the folder."""
        self.close()
        is_new = not self.path.is_dir()
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if is_new:
            _sync_path(self.path.parent)
        # Both are locked: the file cannot be made on a full disk, and a folder cannot be locked on NFS.
        self._locks = [os.open(self.path, os.O_RDONLY)]
        with suppress(OSError):
            self._locks.append(private(os.fspath(self.path / "lock"), os.O_WRONLY | os.O_CREAT))
        deadline = time.monotonic() + _LOCK_WAIT_S
        while any(map(_is_locked_by_another, self._locks)):
            if time.monotonic() > deadline:
                self.close()
                raise ConfigError(
                    f"another server is using --cache-dir {self._cache_dir}; stop it, or use another folder"
                )
            time.sleep(0.05)

    def close(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def free_bytes(self) -> int:
        """What the file system says is free. It does not know of quotas."""
        stats = os.statvfs(self.path)
        return stats.f_bavail * stats.f_frsize

    def sync(self, name: str = "") -> None:
        """Sync a file's content, or by default the folder's names: those that were added, and those removed."""
        _sync_path(self.path / name)

    @contextmanager
    def create(self, name: str, *, synced: bool) -> Iterator[BinaryIO]:
        """Open a file for writing. It appears under its name whole, or not at all."""
        with self.scratch(name) as file:
            yield file
            file.flush()
            if synced:
                sync(file)
            os.replace(file.name, self.path / name)
        if synced:
            self.sync()

    @contextmanager
    def scratch(self, name: str) -> Iterator[BinaryIO]:
        """Open a file for writing, which is removed afterwards."""
        unfinished = self.path / (name + UNFINISHED)
        try:
            with open(unfinished, "wb", opener=private) as file:
                yield file
        finally:
            unfinished.unlink(missing_ok=True)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_locked_by_another(descriptor: int) -> bool:
    """If not, it is now ours, as far as its file system has locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
