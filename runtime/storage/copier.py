"""Carries out the tiers' orders in threads, and hands the outcomes back to the step loop.

Each tier has one thread for writes, deletes and notes, which keeps their order and so the size cap. Loads have a
thread of their own, so that they never queue behind writes. A failure is a warning, and costs a miss.
"""

import logging
import math
import queue
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from radix.tiers.copies import Delete, LeaseNote, Load, Order, StoredChunk, TierSpec, Write
from runtime.config import Config
from runtime.scheduling.step import Runner
from runtime.storage.disk import DiskStore
from runtime.storage.fingerprint import fingerprint, hash_checkpoint
from runtime.storage.folder import Folder
from runtime.storage.host import HostStore

log = logging.getLogger("radixserve")

_CHUNK_BYTES = 2**25
_MAX_CHUNK_TOKENS = 1024
_WARNING_INTERVAL_S = 10.0  # a full disk fails every write


class Outcome(NamedTuple):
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
        self._folder: Folder | None = None
        self._checkpoint_hash: Future[str]
        if config.cache_dir is not None:
            try:
                self._folder = Folder(config.cache_dir)
            except OSError as error:
                self._warn_no_disk(error)
            else:
                self._checkpoint_hash = self._threads["disk"].submit(hash_checkpoint, model_folder, config.load_format)

    def open(self, runner: Runner) -> tuple[list[TierSpec], list[StoredChunk]]:
        """Set up the tiers for a runner's pool. Returns them, the fastest first, and what the disk had."""
        config, token_bytes = self._config, runner.info.kv_bytes_per_token
        chunk_tokens = max(min(_CHUNK_BYTES // token_bytes, _MAX_CHUNK_TOKENS, runner.info.limits.capacity // 8), 1)
        found = []
        if config.host_cache_tokens:
            self._stores["host"] = HostStore(runner.mover, config.host_cache_tokens, token_bytes, chunk_tokens)
        if self._folder:
            name = fingerprint(self._checkpoint_hash.result(), config, runner.info)
            max_bytes = int(config.cache_dir_gb * 1e9)
            try:
                disk = DiskStore(self._folder, name, runner.mover, max_bytes, token_bytes, chunk_tokens)
            except OSError as error:
                self._warn_no_disk(error)
            else:
                self._stores["disk"], found, disk.found = disk, disk.found, []
        return [store.spec for store in self._stores.values()], found

    def start(self, order: Order) -> None:
        self.num_pending += 1
        self._threads["load" if isinstance(order, Load) else order.chunk.tier].submit(self._carry_out, order)

    def take_outcomes(self, *, wait: bool = False) -> list[Outcome]:
        if not self._stores:
            return []
        with suppress(BlockingIOError):
            self.ready.recv(2**16)
        outcomes = [self._outcomes.get() for _ in range(max(self._outcomes.qsize(), wait))]
        self.num_pending -= len(outcomes)
        return outcomes

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        if self._folder:
            self._folder.close()
        self.ready.close()
        self._wake.close()

    def _carry_out(self, order: Order) -> None:
        seconds: list[float] = []
        if isinstance(order, Load):
            first = order.parts[0].start
            for part in order.parts:
                started, slots = time.monotonic(), order.slots[part.start - first : part.end - first]
                if not self._attempt(
                    f"load from {part.chunk.tier}", self._stores[part.chunk.tier].read, part, order.key, slots
                ):
                    break
                seconds.append(time.monotonic() - started)
            num_done = len(seconds)
        else:
            method = {Write: "write", Delete: "delete", LeaseNote: "note"}[type(order)]
            action = getattr(self._stores[order.chunk.tier], method)
            num_done = int(self._attempt(f"{method} on {order.chunk.tier}", action, order))
        self._outcomes.put(Outcome(order, num_done, seconds))
        with suppress(BlockingIOError):  # a full socket is readable enough
            self._wake.send(b"!", socket.MSG_DONTWAIT)

    def _attempt(self, what: str, action: Callable[..., None], *args: object) -> bool:
        try:
            action(*args)
        except Exception as error:
            if time.monotonic() - self._warned_at.get(what, -math.inf) > _WARNING_INTERVAL_S:
                self._warned_at[what] = time.monotonic()
                log.warning("a cache %s failed, which may cost a miss: %s", what, error)
            return False
        return True

    def _warn_no_disk(self, error: OSError) -> None:
        log.warning("--cache-dir %s cannot be written, so there is no disk tier: %s", self._config.cache_dir, error)
