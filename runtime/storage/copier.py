"""Carries out the tiers' orders in threads, and hands the outcomes back to the step loop.

- Each tier has one thread for its writes, deletes and notes. So a delete is done before the write that needs its room.
- Loads have a thread of their own, so that they never queue behind writes.
- A failure is logged as a warning, and at worst costs a miss.
"""

import logging
import math
import queue
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from radix.tiers.copies import Delete, LeaseNote, Load, Order, StoredChunk, TierSpec, Write
from runtime.config import Config
from runtime.scheduling.step import Runner, RunnerInfo
from runtime.storage.disk import DiskStore
from runtime.storage.fingerprint import fingerprint, hash_checkpoint
from runtime.storage.folder import Folder
from runtime.storage.host import HostStore

log = logging.getLogger("radixserve")

_MAX_CHUNK_BYTES = 32 << 20
_MAX_CHUNK_TOKENS = 1024
_WARNING_INTERVAL_S = 10.0  # between two of one kind, since a full disk fails every write
_NOUNS = {Write: "write", Delete: "delete", LeaseNote: "note"}  # for warnings


class Outcome(NamedTuple):
    """The arguments of `Tiers.done`."""

    order: Order
    num_done: int
    seconds: list[float]


class Copier:
    def __init__(self, config: Config, model_folder: Path) -> None:
        """Lock the cache folder and start on the fingerprint, while the caller loads the model."""
        self.num_pending = 0
        self.ready, self._wake = socket.socketpair()  # readable when `take_outcomes` has something
        self.ready.setblocking(False)
        self._config = config
        self._stores: dict[str, HostStore | DiskStore] = {}
        self._threads = {name: ThreadPoolExecutor(1, name) for name in ("host", "disk", "load")}
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._warned_at: dict[str, float] = {}
        self._folder = self._lock_folder()
        self._checkpoint_hash: Future[str]
        if self._folder:
            self._checkpoint_hash = self._threads["disk"].submit(hash_checkpoint, model_folder, config.load_format)

    def open(self, runner: Runner) -> tuple[list[TierSpec], list[StoredChunk]]:
        """Set up the tiers for a runner's pool. Returns them, the fastest first, and what the disk had."""
        config = self._config
        token_bytes = runner.info.kv_bytes_per_token
        chunk_tokens = _chunk_tokens(runner.info)
        found = []
        if config.host_cache_tokens:
            self._stores["host"] = HostStore(runner.mover, config.host_cache_tokens, token_bytes, chunk_tokens)
        if self._folder:
            kv_fingerprint = fingerprint(self._checkpoint_hash.result(), config, runner.info)
            max_bytes = int(config.cache_dir_gb * 1e9)
            try:
                disk = DiskStore(self._folder, kv_fingerprint, runner.mover, max_bytes, token_bytes, chunk_tokens)
            except OSError as error:
                self._warn_no_disk(error)
            else:
                self._stores["disk"] = disk
                found = disk.take_found()
        return [store.spec for store in self._stores.values()], found

    def start(self, order: Order) -> None:
        self.num_pending += 1
        thread = "load" if isinstance(order, Load) else order.chunk.tier
        self._threads[thread].submit(self._carry_out, order)

    def take_outcomes(self, *, wait: bool = False) -> list[Outcome]:
        """The orders that are done. With `wait`, block until there is at least one."""
        if not self._stores:
            return []
        with suppress(BlockingIOError):
            self.ready.recv(2**16)  # empty the socket first, so that any later outcome makes it readable again
        count = self._outcomes.qsize()
        if wait:
            count = max(count, 1)
        outcomes = [self._outcomes.get() for _ in range(count)]
        self.num_pending -= len(outcomes)
        return outcomes

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        if self._folder:
            self._folder.close()
        self.ready.close()
        self._wake.close()

    def _lock_folder(self) -> Folder | None:
        if self._config.cache_dir is None:
            return None
        try:
            return Folder(self._config.cache_dir)
        except OSError as error:
            self._warn_no_disk(error)
            return None

    def _carry_out(self, order: Order) -> None:
        outcome = self._load(order) if isinstance(order, Load) else self._change_store(order)
        self._outcomes.put(outcome)
        with suppress(BlockingIOError):  # if the socket is full, it is readable already
            self._wake.send(b"!", socket.MSG_DONTWAIT)

    def _load(self, order: Load) -> Outcome:
        seconds = []
        first = order.parts[0].start
        for part in order.parts:
            tier = part.chunk.tier
            slots = order.slots[part.start - first : part.end - first]
            started = time.monotonic()
            try:
                self._stores[tier].read(part, order.key, slots)
            except Exception as error:
                self._warn(f"load from {tier}", error)
                break
            seconds.append(time.monotonic() - started)
        return Outcome(order, len(seconds), seconds)

    def _change_store(self, order: Write | Delete | LeaseNote) -> Outcome:
        store = self._stores[order.chunk.tier]
        try:
            match order:
                case Write():
                    store.write(order)
                case Delete():
                    store.delete(order)
                case LeaseNote():
                    assert isinstance(store, DiskStore)  # only a durable tier is told of leases
                    store.note(order)
        except Exception as error:
            self._warn(f"{_NOUNS[type(order)]} on {order.chunk.tier}", error)
            return Outcome(order, 0, [])
        return Outcome(order, 1, [])

    def _warn(self, what: str, error: Exception) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(what, -math.inf) > _WARNING_INTERVAL_S:
            self._warned_at[what] = now
            log.warning("a cache %s failed, which may cost a miss: %s", what, error)

    def _warn_no_disk(self, error: OSError) -> None:
        log.warning("--cache-dir %s cannot be written, so there is no disk tier: %s", self._config.cache_dir, error)


def _chunk_tokens(info: RunnerInfo) -> int:
    """The length of the longest chunk. A write holds its slots, so one may take at most an eighth of the pool."""
    most = min(_MAX_CHUNK_TOKENS, _MAX_CHUNK_BYTES // info.kv_bytes_per_token, info.limits.capacity // 8)
    return max(most, 1)
