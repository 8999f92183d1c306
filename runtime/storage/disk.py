"""The disk tier. Nothing that it reads is trusted before its checksum, fingerprint and tokens have been compared."""

import logging
import os
import re
from contextlib import suppress

import numpy as np

from radix.tiers.copies import ChunkPart, Delete, LeaseNote, StoredChunk, TierSpec, Write
from radix.tokens import WIDTH, IntArray
from runtime.scheduling.step import Mover
from runtime.storage import chunkfile
from runtime.storage.chunkfile import DamagedError, Head
from runtime.storage.folder import UNFINISHED, Folder
from runtime.storage.journal import Journal

log = logging.getLogger("radixserve")

_NAME = re.compile(
    r"(?P<id>[0-9a-f]{12})-(?P<fingerprint>[0-9a-f]{16})\.safetensors" rf"(?P<unfinished>{re.escape(UNFINISHED)})?"
)
_FILE_BYTES = 4096  # allowed for each file's header, its last block, and its lines in the journal
_FOLDER_BYTES = 16384  # allowed for the journal's spare lines


class DiskStore:
    def __init__(
        self, folder: Folder, fingerprint: str, mover: Mover, max_bytes: int, token_bytes: int, chunk_tokens: int
    ) -> None:
        self.spec = TierSpec(
            "disk",
            max(max_bytes - _FOLDER_BYTES, 0),
            chunk_tokens,
            token_cost=token_bytes,
            prefix_token_cost=WIDTH,
            chunk_cost=_FILE_BYTES,
            durable=True,
        )
        self._folder = folder
        self._fingerprint = fingerprint
        self._mover = mover
        # Writes and reads are in different threads, so each has its own buffer.
        self._write_buffer = mover.buffer(chunk_tokens)
        self._read_buffer = mover.buffer(chunk_tokens)
        self._foreign: dict[int, str] = {}  # by id, the file names of the chunks with another fingerprint
        chunks = self._scan()
        self._journal = Journal(folder, {chunk.id for chunk in chunks})
        self._found = [chunk._replace(leases=self._journal.leases(chunk.id)) for chunk in chunks]

    def take_found(self) -> list[StoredChunk]:
        """The chunks that were in the folder at start-up. They hold whole prefixes, so no reference is kept here."""
        found = self._found
        self._found = []
        return found

    def write(self, order: Write) -> None:
        kv = self._write_buffer[: len(order.slots)]
        self._mover.save(order.slots, kv, np.arange(len(kv), dtype=np.int32))
        head = Head(self._fingerprint, order.key, order.chunk.start, order.scope, order.boundary)
        with self._folder.create(self._name(order.chunk.id)) as file:
            chunkfile.write(file, head, kv)

    def read(self, part: ChunkPart, key: bytes, slots: IntArray) -> None:
        """Load a part of a chunk. The whole file is read, since its checksum covers all of it."""
        chunk = part.chunk
        if chunk.length > len(self._read_buffer):  # a server with a larger pool wrote it
            self._read_buffer = self._mover.buffer(chunk.length)
        kv = self._read_buffer[: chunk.length]
        with open(self._folder.path / self._name(chunk.id), "rb") as file:
            head, checksum = chunkfile.read_head(file, self.spec.token_cost)
            same_place = head.start == chunk.start and len(head.key) == chunk.end * WIDTH
            same_tokens = head.key.startswith(key[: part.end * WIDTH])
            if not (same_place and same_tokens and head.fingerprint == self._fingerprint):
                raise DamagedError(f"{file.name} holds other tokens than it did")
            chunkfile.read_kv(file, kv, checksum)
        rows = np.arange(part.start - chunk.start, part.end - chunk.start, dtype=np.int32)
        self._mover.load(slots, kv, rows)

    def delete(self, order: Delete) -> None:
        self._journal.forget(order.chunk.id)
        with suppress(FileNotFoundError):
            (self._folder.path / self._name(order.chunk.id)).unlink()

    def note(self, order: LeaseNote) -> None:
        self._journal.add(order)

    def _name(self, id: int) -> str:
        return self._foreign.get(id) or f"{id:012x}-{self._fingerprint[:16]}.safetensors"

    def _scan(self) -> list[StoredChunk]:
        """The chunks in the folder, the oldest first. Those of other weights only count against the size."""
        chunks: dict[int, StoredChunk] = {}
        folder = os.fspath(self._folder.path)  # strings are faster than `Path`, and there may be many files
        for name in sorted(os.listdir(folder)):
            match = _NAME.fullmatch(name)
            if not match:
                continue
            id = int(match["id"], 16)
            path = f"{folder}/{name}"
            try:
                if match["unfinished"] or id in chunks:
                    os.unlink(path)
                elif self._fingerprint.startswith(match["fingerprint"]):
                    chunks[id] = self._examine(id, path)
                else:
                    chunks[id] = StoredChunk(id, cost=os.stat(path).st_size + _FILE_BYTES)
                    self._foreign[id] = name
            except (DamagedError, OSError) as error:
                log.warning("dropping %s from the cache: %s", path, error)
                try:
                    os.unlink(path)
                except OSError:
                    chunks.setdefault(id, StoredChunk(id, _FILE_BYTES))  # so that its name is not used again
        return list(chunks.values())

    def _examine(self, id: int, path: str) -> StoredChunk:
        with open(path, "rb") as file:
            head, _ = chunkfile.read_head(file, self.spec.token_cost)
        if head.fingerprint != self._fingerprint:
            raise DamagedError("its name and its header give different fingerprints")
        cost = self.spec.cost(head.start, len(head.key) // WIDTH)
        return StoredChunk(id, cost, head.key, head.start, head.scope, head.boundary)
