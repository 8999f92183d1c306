"""A cache folder: locked by one server, private to its owner, and written only by renaming whole files into place."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from runtime.errors import ConfigError

SUBFOLDER = "radixserve-v1"  # nothing outside it is touched, so later formats and other people's files are safe
UNFINISHED = ".tmp"
_LOCK_WAIT_S = 2.0  # a server that was just stopped may still be finishing its writes


def private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates files that only their owner can read."""
    return os.open(path, flags, 0o600)


class Folder:
    def __init__(self, cache_dir: str) -> None:
        """Create and lock the folder. Raises OSError if it cannot be written."""
        self.path = Path(cache_dir).expanduser() / SUBFOLDER
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = open(self.path / "lock", "ab", opener=private)  # noqa: SIM115
        deadline = time.monotonic() + _LOCK_WAIT_S
        while not self._try_lock():
            if time.monotonic() > deadline:
                self.close()
                raise ConfigError(f"another server is using --cache-dir {cache_dir}; stop it, or use another folder")
            time.sleep(0.05)

    def close(self) -> None:
        self._lock.close()

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Open a file for writing. It appears under its name whole, or not at all."""
        unfinished = self.path / (name + UNFINISHED)
        try:
            with open(unfinished, "wb", opener=private) as file:
                yield file
            unfinished.replace(self.path / name)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
