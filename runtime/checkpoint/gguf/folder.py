"""Finds the folder that stands for a GGUF model in the user's cache, or has it made.

It is made by another process, as rebuilding a large tokenizer takes seconds and leaves hundreds of megabytes behind.
"""

import atexit
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from runtime import __version__
from runtime.checkpoint.gguf import names
from runtime.checkpoint.gguf.index import read_index, stamp_of
from runtime.errors import ConfigError

log = logging.getLogger("radixserve")

REFUSED = 3  # the exit status of a process that has printed the arguments of a `RefusedFileError`, as JSON


class RefusedFileError(ConfigError):
    """The file was read, and does not hold a model that we can run."""

    def __init__(self, message: str, config: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.config = config  # as much of a config.json as the file tells, for those who need only its sizes


def folder_for(file: Path) -> Path:
    """`file` may be any part of a split model."""
    paths = [file.absolute().with_name(name) for name in names.all_parts(file.name)]
    name = _folder_name(paths)
    with suppress(OSError, RuntimeError):  # there is no home, or it is read-only
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "radixserve", "gguf", name)
        return _complete(folder.absolute(), paths)
    return _complete(_temporary_root() / name, paths)


def folder_for_heads(paths: Sequence[Path]) -> Path:
    """From files that have only their headers yet. It is not kept."""
    folder = _temporary_root() / _folder_name(paths)
    _derive(folder, paths, "heads")
    return folder


def _folder_name(paths: Sequence[Path]) -> str:
    """It is new whenever the files, or the code that reads them, may have changed."""
    digest = hashlib.sha256(__version__.encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for path in paths:
        try:
            digest.update(repr((path, stamp_of(path))).encode())
        except OSError as error:
            advice = "; all parts of a split model must be in one folder" if len(paths) > 1 else ""
            raise ConfigError(f"cannot read {path}: {error.strerror}{advice}") from None
    return f"{paths[0].stem[:80]}-{digest.hexdigest()[:16]}"


def _complete(folder: Path, paths: Sequence[Path]) -> Path:
    if folder.exists():
        if _is_whole(folder):
            return folder
        shutil.rmtree(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder.parent).close()
    log.info("reading the metadata of %s, once, into %s", paths[0], folder)
    _derive(folder, paths, "whole")
    return folder


def _is_whole(folder: Path) -> bool:
    """A cleaner or a power cut may have taken some files, and a missing template would go unnoticed."""
    try:
        return all((folder / name).stat().st_size == size for name, size in read_index(folder).file_sizes.items())
    except (OSError, ConfigError):
        return False


def _derive(folder: Path, paths: Sequence[Path], extent: str) -> None:
    command = [sys.executable, "-P", "-m", "runtime.checkpoint.gguf", extent, str(folder), *map(str, paths)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode == REFUSED:
        raise RefusedFileError(*json.loads(done.stdout))
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"its reader ended with the status {done.returncode}"
        raise ConfigError(f"cannot read {paths[0]} ({cause}); it may be damaged, so download it again")


@cache
def _temporary_root() -> Path:
    try:
        root = tempfile.mkdtemp(prefix="radixserve-gguf-")
    except OSError:
        raise ConfigError("a GGUF model needs a folder to write to; set XDG_CACHE_HOME or TMPDIR to one") from None
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
