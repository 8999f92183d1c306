"""The disk tier. Nothing that it reads is trusted before its checksum, fingerprint and tokens have been compared.

`read` may be called from any thread; everything else belongs to one. Whatever may wait for the disk happens inside
`on_disk`, and whatever touches the pool's slots happens outside it. So a copy can be given up while it hangs.
"""

import errno
import logging
import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np

from radix.tiers.copies import Change, ChunkPart, Clear, Delete, Record, Room, Stored, StoredChunk, TierSpec, Write
from radix.tokens import WIDTH, IntArray, Scope
from runtime.scheduling.step import Mover
from runtime.storage import chunkfile
from runtime.storage.chunkfile import DamagedError, Head
from runtime.storage.fingerprint import Origin
from runtime.storage.folder import Folder, sync
from runtime.storage.journal import Journal
from runtime.storage.scan import CHUNK_NAME, FoundFile, chunk_name, scan
from runtime.storage.store import OnDisk

log = logging.getLogger("radixserve")

_FILE_BYTES = 4096  # allowed for each file's header and its last block
_FOLDER_BYTES = 16384  # allowed for a small journal
_MIN_HEADROOM_BYTES = 64 << 10  # left free on the disk, for the journal to grow
_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_MAX_TRIAL_GAP = 8  # surveys between two trial writes
_TRIAL_ID = 2**48 - 1


class _File(NamedTuple):
    name: str
    cost: int


class DiskStore:
    def __init__(
        self, folder: Folder, origin: Origin, mover: Mover, max_bytes: int, token_bytes: int, chunk_tokens: int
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
        self._origin = origin
        self._mover = mover
        self._write_buffer = mover.buffer(chunk_tokens)
        self._read_buffers = [mover.buffer(chunk_tokens)]  # those not in use; a read that hangs keeps its own
        self._files: dict[int, _File] = {}  # by chunk id
        self._stored = 0  # the cost of those
        self._undeleted: dict[str, int] = {}  # the files that could not be deleted, with their costs
        self._damaged: deque[int] = deque()  # the chunks that reads have found damaged, to be deleted

        # What failed writes have shown. Both last until a trial write succeeds.
        self._is_broken = False
        self._quota = math.inf  # it took no more than this, although the file system had room
        self._trial_gap = 0
        self._surveys_to_trial = 0

    def open(self) -> Stored:
        """Take over what is in the folder. This works on a disk that is full or read-only, too."""
        files, leftovers = scan(self._folder, self._origin.accepted, self.spec.token_cost)
        self._journal = Journal(self._folder, self._origin, lambda id: files[id].head if id in files else None)
        chunks = []
        for id, file in files.items():
            chunk = self._describe(id, file)
            chunks.append(chunk)
            self._add(id, _File(file.name, chunk.cost))
        try:
            self._journal.catch_up()
        except OSError as error:
            log.warning("%s cannot be written, so what it holds is only read for now: %s", self._folder.path, error)

        # Only now, since the journal may have needed the tokens of a damaged file.
        self._undeleted = dict.fromkeys(leftovers, _FILE_BYTES)
        self._damaged.extend(id for id, file in files.items() if file.is_damaged)
        self._tidy()
        return Stored(chunks, self._journal.leases(), self.room())

    def read(self, part: ChunkPart, key: bytes, slots: IntArray, on_disk: OnDisk) -> None:
        """Load a part of a chunk. The whole file is read, since its checksum covers all of it."""
        id = part.chunk.id
        buffer = self._read_buffers.pop() if self._read_buffers else self._mover.buffer(self.spec.chunk_tokens)
        try:
            with on_disk(), open(self._folder.path / self._name(id), "rb") as file:
                head, checksum = chunkfile.read_head(file)
                same_place = head.start <= part.start and len(head.key) == part.chunk.end * WIDTH
                same_tokens = head.key.startswith(key[: part.end * WIDTH])
                if not (same_place and same_tokens and head.fingerprint in self._origin.accepted):
                    raise DamagedError(f"{file.name} holds other tokens than it did")
                length = part.chunk.end - head.start
                if length > len(buffer):  # a server with a larger pool wrote it
                    buffer = self._mover.buffer(length)
                chunkfile.read_kv(file, buffer[:length], checksum)
            self._mover.load(slots, buffer, np.arange(part.start - head.start, part.end - head.start, dtype=np.int32))
        except (DamagedError, FileNotFoundError):
            self._damaged.append(id)
            raise
        finally:
            self._read_buffers.append(buffer)

    def change(self, order: Change, on_disk: OnDisk) -> None:
        match order:
            case Write():
                self._write(order, on_disk)
            case Delete():
                with on_disk():
                    self._delete(order.chunk.id)
            case Record():
                self._record(order, on_disk)
            case Clear():
                self._clear(on_disk)

    def room(self) -> Room:
        """The most that the chunks may cost: by `--cache-dir-gb`, by the free space, and by what writes have shown."""
        overheads = max(self._journal.num_bytes - _FOLDER_BYTES // 2, 0) + sum(self._undeleted.values())
        try:
            spare = self._spare_bytes()
        except OSError:
            return Room("disk", self._stored, is_writable=False)
        if not self._journal.is_behind:
            spare = max(spare, 0)  # chunks give way to our own journal, but not to others who fill the disk
        limit = int(min(self.spec.capacity - overheads, self._stored + spare, self._quota))
        return Room("disk", max(limit, 0), is_writable=not self._is_broken and not self._journal.is_behind)

    def recover(self) -> None:
        """Try again whatever has failed. This is called about once a second."""
        if not self._folder.path.exists():
            self._folder.open()
            self._journal.is_behind = True
            log.warning("the cache folder %s was removed, and has been made again with its leases", self._folder.path)
        self._tidy()
        with suppress(OSError):
            self._journal.catch_up()
        if not self._is_broken and self._quota == math.inf:
            return
        self._surveys_to_trial -= 1
        if self._surveys_to_trial <= 0:
            self._trial_gap = min(self._trial_gap + 1, _MAX_TRIAL_GAP)
            self._surveys_to_trial = self._trial_gap
            with suppress(OSError):
                self._try_a_write()

    def _describe(self, id: int, file: FoundFile) -> StoredChunk:
        head = file.head
        if file.is_damaged:
            return StoredChunk(id, cost=0)  # so that its id is not used again
        foreign = head is None or head.arithmetic != self._origin.arithmetic
        if head is None or not file.is_usable or (foreign and self._origin.needs_same_bits):
            return StoredChunk(id, cost=file.num_bytes + _FILE_BYTES)
        cost = self.spec.cost(head.start, len(head.key) // WIDTH)
        return StoredChunk(id, cost, head.key, head.start, head.scope, head.boundary, foreign)

    def _name(self, id: int) -> str:
        file = self._files.get(id)
        return file.name if file else chunk_name(id, self._origin.fingerprint)

    def _add(self, id: int, file: _File) -> None:
        self._files[id] = file
        self._stored += file.cost

    def _spare_bytes(self) -> int:
        return self._folder.free_bytes() - max(self._journal.num_bytes, _MIN_HEADROOM_BYTES)

    def _write(self, order: Write, on_disk: OnDisk) -> None:
        chunk = order.chunk
        kv = self._write_buffer[: chunk.length]
        self._mover.save(order.slots, kv, np.arange(chunk.length, dtype=np.int32))
        arithmetic = None if chunk.foreign else self._origin.arithmetic
        head = Head(self._origin.fingerprint, order.key, chunk.start, order.scope, order.boundary, arithmetic)
        name = self._name(chunk.id)
        with on_disk():
            self._delete_damaged()  # before what replaces them is written, so that a restart cannot prefer them
            with self._learning_from_failure(chunk.cost), self._folder.create(name, synced=chunk.synced) as file:
                chunkfile.write(file, head, kv)
        self._add(chunk.id, _File(name, chunk.cost))

    def _record(self, order: Record, on_disk: OnDisk) -> None:
        for chunk in order.chunks:
            with on_disk(), suppress(FileNotFoundError):  # its write may have failed
                self._folder.sync(self._name(chunk.id))
        with on_disk():
            if order.chunks:
                self._folder.sync()
            self._journal.record(order.notes)

    def _try_a_write(self) -> None:
        """Write a chunk of zeros, as long as a real one can be, and throw it away."""
        num_tokens = min(self._spare_bytes() // 2 // self.spec.token_cost, self.spec.chunk_tokens)
        if num_tokens < 1:
            return
        head = Head(self._origin.fingerprint, bytes(num_tokens * WIDTH), 0, Scope(), boundary=False, arithmetic=None)
        cost = self.spec.cost(0, num_tokens)
        quota = self._quota
        self._is_broken = False
        try:
            with self._learning_from_failure(cost), self._folder.scratch(self._name(_TRIAL_ID)) as file:
                chunkfile.write(file, head, np.zeros((num_tokens, self.spec.token_cost), np.uint8))
                sync(file)
        finally:
            if quota < math.inf:  # a chunk that is shorter than the trial's may still fit
                self._quota = quota
        self._quota = math.inf
        self._trial_gap = 0

    @contextmanager
    def _learning_from_failure(self, cost: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                self._is_broken = True
            elif self._spare_bytes() >= cost:  # the free space does not explain it
                self._quota = self._stored
            raise

    def _delete(self, id: int) -> None:
        file = self._files.pop(id, None) or _File(self._name(id), 0)  # a write may fail after its file is in place
        self._stored -= file.cost
        self._unlink(file.name, file.cost)

    def _unlink(self, name: str, cost: int) -> None:
        self._undeleted.setdefault(name, cost)
        (self._folder.path / name).unlink(missing_ok=True)
        del self._undeleted[name]

    def _delete_damaged(self) -> None:
        while self._damaged:
            with suppress(OSError):
                self._delete(self._damaged.popleft())

    def _tidy(self, on_disk: OnDisk = nullcontext) -> None:
        """Delete what is damaged, and what could not be deleted before."""
        with on_disk():
            self._delete_damaged()
        for name, cost in list(self._undeleted.items()):
            with on_disk(), suppress(OSError):
                self._unlink(name, cost)

    def _clear(self, on_disk: OnDisk) -> None:
        """Whatever cannot be removed now is removed as soon as it can be."""
        self._undeleted |= {file.name: file.cost for file in self._files.values()}
        self._files.clear()
        self._stored = 0
        self._tidy(on_disk)  # first, since the journal may need the room
        with on_disk():
            self._journal.clear()
            for name in filter(CHUNK_NAME.fullmatch, os.listdir(self._folder.path)):
                self._unlink(name, _FILE_BYTES)
            self._folder.sync()
