"""Carries out the tiers' orders in threads, and hands the outcomes back to the step loop.

- Each tier has one lane for its changes and one for its loads. So a load never queues behind writes, and a load from
  host memory never queues behind the disk.
- Every order gets its outcome within a bounded time, even if the disk hangs.
- A failure is logged as a warning, and at worst costs a recomputation.
"""

import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from radix.tiers.copies import Load, Order, Readable, Room, Stored, TierSpec
from runtime.config import Config
from runtime.scheduling.step import Runner, RunnerInfo
from runtime.storage.disk import DiskStore
from runtime.storage.fingerprint import hash_checkpoint, origin_of
from runtime.storage.folder import Folder
from runtime.storage.host import HostStore
from runtime.storage.lanes import ChangeLane, LoadLane
from runtime.storage.store import Outcome, Store

log = logging.getLogger("radixserve")

_MAX_CHUNK_BYTES = 32 << 20
_MAX_CHUNK_TOKENS = 1024
_WARNING_INTERVAL_S = 10.0  # between two of one kind, since a full disk fails every write
_TICK_S = 0.25


class Copier:
    def __init__(self, config: Config, model_folder: Path) -> None:
        """Lock the cache folder and start on the fingerprint, while the caller loads the model."""
        self.num_pending = 0
        self.ready, self._wake = socket.socketpair()  # readable when `take_outcomes` has something
        self.ready.setblocking(False)
        self._config = config
        self._stores: dict[str, Store] = {}
        self._change_lanes: dict[str, ChangeLane] = {}
        self._load_lanes: dict[str, LoadLane] = {}
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._warned_at: dict[str, float] = {}
        self._closed = threading.Event()
        self._folder = self._lock_folder()
        self._checkpoint_hash: Future[str]
        if self._folder:
            hasher = ThreadPoolExecutor(1)
            self._checkpoint_hash = hasher.submit(hash_checkpoint, model_folder, config.load_format)
            hasher.shutdown(wait=False)

    def open(self, runner: Runner, info: RunnerInfo) -> tuple[list[TierSpec], Stored | None]:
        """Set up the tiers for a runner's pool. Returns them, the fastest first, and what the disk had.

        `info` is the runner's own, with the arithmetic of the image encoder if there is one.
        """
        config = self._config
        if config.host_cache_tokens and not config.disable_radix_cache:
            host = HostStore(runner.mover, config.host_cache_tokens, info.kv_bytes_per_token, _chunk_tokens(info))
            self._stores["host"] = host
        stored = self._open_disk(self._folder, runner, info) if self._folder else None
        for name, store in self._stores.items():
            self._change_lanes[name] = ChangeLane(store, self._report, self._warn)
            self._load_lanes[name] = LoadLane(name, self._stores, self._report, self._warn)
        if self._stores:
            threading.Thread(target=self._keep_time, name="copier's clock", daemon=True).start()
        return [store.spec for store in self._stores.values()], stored

    def start(self, order: Order) -> None:
        assert not isinstance(order, Room | Readable)
        self.num_pending += 1
        if isinstance(order, Load):
            needs_the_disk = any(part.chunk.tier == "disk" for part in order.parts)
            self._load_lanes["disk" if needs_the_disk else "host"].start(order)
        else:
            self._change_lanes[order.tier].start(order)

    def take_outcomes(self, *, wait: bool = False) -> list[Outcome]:
        """The orders that are done, and the tiers' reports. With `wait`, block until there is at least one."""
        if not self._stores:
            return []
        with suppress(BlockingIOError):
            self.ready.recv(2**16)  # empty the socket first, so that any later outcome makes it readable again
        count = self._outcomes.qsize()
        if wait:
            count = max(count, 1)
        outcomes = [self._outcomes.get() for _ in range(count)]
        self.num_pending -= sum(not isinstance(outcome.order, Room | Readable) for outcome in outcomes)
        return outcomes

    def close(self) -> None:
        for lane in self._lanes():
            lane.close()
        self._closed.set()
        if self._folder:
            self._folder.close()
        self.ready.close()
        self._wake.close()

    def _lanes(self) -> list[ChangeLane | LoadLane]:
        return [*self._change_lanes.values(), *self._load_lanes.values()]

    def _lock_folder(self) -> Folder | None:
        config = self._config
        if config.disable_radix_cache and (config.cache_dir or config.host_cache_tokens):
            log.warning("--disable-radix-cache turns the host and disk tiers off; the cache folder is left as it is")
        if config.cache_dir is None or config.disable_radix_cache:
            return None
        try:
            with self._saying_if_slow():
                return Folder(config.cache_dir)
        except OSError as error:
            self._warn_no_disk(error)
            return None

    def _open_disk(self, folder: Folder, runner: Runner, info: RunnerInfo) -> Stored | None:
        config = self._config
        origin = origin_of(self._checkpoint_hash.result(), config, info)
        max_bytes = int(config.cache_dir_gb * 1e9)
        disk = DiskStore(folder, origin, runner.mover, max_bytes, info.kv_bytes_per_token, _chunk_tokens(info))
        try:
            with self._saying_if_slow():
                stored = disk.open()
        except OSError as error:
            self._warn_no_disk(error)
            return None
        if stored.room.limit < disk.spec.capacity // 2:
            log.warning(
                "--cache-dir %s has room for %.3g of the %g GB of --cache-dir-gb, so fewer leases may be granted",
                config.cache_dir,
                stored.room.limit / 1e9,
                config.cache_dir_gb,
            )
        self._stores["disk"] = disk
        return stored

    @contextmanager
    def _saying_if_slow(self) -> Iterator[None]:
        """Warn every few seconds while the disk is read. Start-up must wait for it, or its leases would be lost."""
        done = threading.Event()

        def complain() -> None:
            while not done.wait(_WARNING_INTERVAL_S):
                log.warning(
                    "still reading --cache-dir %s; if its disk hangs, repair it or start without the flag",
                    self._config.cache_dir,
                )

        threading.Thread(target=complain, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _keep_time(self) -> None:
        while not self._closed.wait(_TICK_S):
            for lane in self._lanes():
                lane.tick(_TICK_S)

    def _report(self, outcome: Outcome) -> None:
        self._outcomes.put(outcome)
        # If the socket is full, it is readable already. If it is closed, a call that hung has returned too late.
        with suppress(OSError):
            self._wake.send(b"!", socket.MSG_DONTWAIT)

    def _warn(self, what: str, cause: object) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(what, -math.inf) > _WARNING_INTERVAL_S:
            self._warned_at[what] = now
            log.warning("a cache %s failed, which may cost a miss: %s", what, cause)

    def _warn_no_disk(self, error: OSError) -> None:
        log.warning("--cache-dir %s cannot be opened, so there is no disk tier: %s", self._config.cache_dir, error)


def _chunk_tokens(info: RunnerInfo) -> int:
    """The length of the longest chunk. A write holds its slots, so one may take at most an eighth of the pool."""
    most = min(_MAX_CHUNK_TOKENS, _MAX_CHUNK_BYTES // info.kv_bytes_per_token, info.limits.capacity // 8)
    return max(most, info.limits.window_slots, 1)
