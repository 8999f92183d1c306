"""Finds the chunks in a cache folder at start-up."""

import logging
import os
import re
from typing import NamedTuple

from runtime.storage import chunkfile
from runtime.storage.chunkfile import DamagedError, Head
from runtime.storage.folder import UNFINISHED, Folder

log = logging.getLogger("radixserve")

CHUNK_NAME = re.compile(
    r"(?P<id>[0-9a-f]{12})-(?P<fingerprint>[0-9a-f]{16})\.safetensors" rf"(?P<unfinished>{re.escape(UNFINISHED)})?"
)


class FoundFile(NamedTuple):
    name: str
    num_bytes: int = 0
    head: Head | None = None  # if that much of it is sound
    is_usable: bool = False  # it has one of our fingerprints, and is sound as far as can be told without its KV
    is_damaged: bool = False


def chunk_name(id: int, fingerprint: str) -> str:
    return f"{id:012x}-{fingerprint[:16]}.safetensors"


def scan(folder: Folder, fingerprints: frozenset[str], token_bytes: int) -> tuple[dict[int, FoundFile], list[str]]:
    """The chunk files by id, and the names of the leftovers: unfinished files, and second ones with the same id."""
    files: dict[int, FoundFile] = {}
    leftovers = []
    for entry in sorted(os.scandir(folder.path), key=lambda entry: entry.name):
        match = CHUNK_NAME.fullmatch(entry.name)
        if not match:
            continue
        id = int(match["id"], 16)
        if match["unfinished"] or id in files:
            leftovers.append(entry.name)
        else:
            files[id] = _examine(entry, id, fingerprints, token_bytes)
    return files, leftovers


def _examine(entry: os.DirEntry[str], id: int, fingerprints: frozenset[str], token_bytes: int) -> FoundFile:
    head = None
    num_bytes = 0
    try:
        if not entry.is_file():
            raise DamagedError("it is not a regular file")
        num_bytes = entry.stat().st_size
        with open(entry.path, "rb") as file:
            head, _ = chunkfile.read_head(file)
            if entry.name != chunk_name(id, head.fingerprint):
                raise DamagedError("its name and its header give different fingerprints")
            if head.fingerprint not in fingerprints:
                return FoundFile(entry.name, num_bytes, head)
            chunkfile.check_size(file, head, token_bytes)
    except DamagedError as error:
        log.warning("dropping %s from the cache: %s", entry.path, error)
        return FoundFile(entry.name, num_bytes, head, is_damaged=True)
    except OSError as error:  # it may be readable another time, so it stays until its room is needed
        log.warning("%s cannot be read, so its KV will be recomputed: %s", entry.path, error)
        return FoundFile(entry.name, num_bytes)
    return FoundFile(entry.name, num_bytes, head, is_usable=True)
