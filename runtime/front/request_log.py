"""Writes `--request-log`: one line of JSON for each request.

- The key of its hashes lies beside the log in `FILE.key`, so lines from before and after a restart or a rotation match.
- Only a thread of its own touches the disk. If that is full, slow or hangs, lines are lost, never requests, and the
  server still starts and stops. The log on stderr says how many were lost.
"""

import logging
import os
import secrets
import string
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from radix.cache import auto_policy
from radix.tokens import WIDTH
from runtime import wire
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.front.generation import Record
from runtime.front.log_format import LoggedPrewarm, LoggedServer, to_line, to_prewarm
from runtime.scheduling.request import Prewarm

log = logging.getLogger("radixserve")

_KEY_BYTES = 32
_MAX_BACKLOG_BYTES = 256 << 20
_OPEN_S = 5.0


class _Ended(NamedTuple):
    record: Record
    server: LoggedServer | None


class _Prewarmed(NamedTuple):
    record: Record
    written: bytes
    history: bytes


class RequestLog:
    """An observer of the service. The file is opened anew for each line, so it may be rotated at any time."""

    def __init__(self, path: str, min_cacheable_tokens: int) -> None:
        self._path = Path(path).expanduser().absolute()
        self._min_cacheable_tokens = min_cacheable_tokens
        self._queue: SimpleQueue[_Ended | _Prewarmed | None] = SimpleQueue()
        self._server: LoggedServer | None = None
        self._before_flush: tuple[float, LoggedServer | None] = 0, None  # for the requests that arrived until then
        # The backlog is the difference of two counts. Each is written by one thread only, so they need no lock.
        self._queued_bytes = 0
        self._done_bytes = 0
        self._num_records = 0
        self._num_written = 0
        self._behind = False
        self._key: Future[bytes] = Future()
        self._thread = threading.Thread(target=self._work, name="request-log", daemon=True)
        self._thread.start()
        try:
            self._key.result(_OPEN_S)
        except TimeoutError:
            log.warning("%s has not opened within %g s; its lines wait in memory until it does", self._path, _OPEN_S)
            self._key.add_done_callback(self._report_late_failure)

    def serves(self, config: Config, ready: wire.Ready) -> None:
        """Say in each line from now on what server this is."""
        limits = ready.info.limits
        policy = config.radix_eviction_policy
        self._server = LoggedServer(
            cache="" if config.cache_dir else _new_name(),
            token_bytes=ready.info.kv_bytes_per_token,
            checkpoint_slots=limits.checkpoint_slots,
            window=limits.window,
            capacity=limits.capacity,
            context_length=limits.context_length,
            budget_tokens=ready.budget_tokens,
            step_tokens=limits.step_tokens,
            max_rows=limits.max_rows,
            overlaps_steps=limits.steps_in_flight > 1,
            policy=auto_policy(limits.checkpoint_slots) if policy == "auto" else policy,
            ttl_scale=config.ttl_scale,
            replicas=config.dp_size,
            has_tiers=bool(config.host_cache_tokens or config.cache_dir),
        )

    def flushed(self) -> None:
        if self._server:
            self._before_flush = time.time(), self._server
            self._server = replace(self._server, cache=_new_name())

    def prewarmed(self, record: Record, prewarm: Prewarm, reached: int) -> None:
        """The next line says so, since that of `record` may be written already."""
        self._enqueue(_Prewarmed(record, prewarm.written, prewarm.history[: reached * WIDTH]))

    def __call__(self, record: Record) -> None:
        self._num_records += 1
        flushed_at, earlier_server = self._before_flush
        self._enqueue(_Ended(record, earlier_server if record.time < flushed_at else self._server))

    def _enqueue(self, entry: _Ended | _Prewarmed) -> None:
        was_behind = self._behind
        # Once behind, it takes nothing until half is written. Otherwise a slow disk would warn for each line.
        limit = _MAX_BACKLOG_BYTES // 2 if was_behind else _MAX_BACKLOG_BYTES
        self._behind = self._queued_bytes - self._done_bytes > limit
        if not self._behind:
            self._queued_bytes += _memory_bytes(entry.record)
            self._queue.put(entry)
        elif not was_behind:
            log.warning("%s is written too slowly, so requests are missing from it", self._path)

    def close(self, timeout_s: float = 5.0) -> None:
        """Write what is queued, unless the disk hangs."""
        self._queue.put(None)
        self._thread.join(timeout_s)
        if num_missing := self._num_records - self._num_written:
            # A failed write has had its warning already, but lines that are still queued have had none.
            level = logging.WARNING if self._thread.is_alive() else logging.INFO
            log.log(level, "%d of %d requests are missing from %s", num_missing, self._num_records, self._path)

    def _report_late_failure(self, key: Future[bytes]) -> None:
        if error := key.exception():
            log.error("no request is logged: %s", error)

    def _open(self) -> bytes:
        """Returns the key."""
        try:
            self._append(b"")
            # No file can lie beside a device such as standard output, so its key lasts only as long as the process.
            on_disk = self._path.is_file() and not self._path.is_relative_to("/dev")
            return _load_key(Path(f"{self._path}.key")) if on_disk else secrets.token_bytes(_KEY_BYTES)
        except OSError as error:
            raise ConfigError(f"--request-log: cannot write {error.filename or self._path}: {error.strerror}") from None

    def _work(self) -> None:
        try:
            self._key.set_result(self._open())
        except Exception as error:
            self._key.set_exception(error)
            return
        failing = False
        key = self._key.result()
        prewarms: list[LoggedPrewarm] = []
        while entry := self._queue.get():
            try:
                if isinstance(entry, _Prewarmed):
                    prewarms.append(to_prewarm(*entry, key, self._min_cacheable_tokens))
                else:
                    line = to_line(entry.record, key, self._min_cacheable_tokens)
                    line = replace(line, prewarms=tuple(prewarms), server=entry.server)
                    prewarms.clear()
                    self._append(msgspec.json.encode(line) + b"\n")
                    self._num_written += 1
                    failing = False
            except Exception as error:
                if not failing:
                    log.warning("cannot write %s, so requests are missing from it: %s", self._path, error)
                failing = True
            self._done_bytes += _memory_bytes(entry.record)

    def _append(self, line: bytes) -> None:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o640)) as file:
            # A crash or a full disk may have cut the last line short; that must not spoil this one.
            if line and self._path.is_file() and file.tell() and _last_byte(self._path) != b"\n":
                line = b"\n" + line
            file.write(line)


def _new_name() -> str:
    return secrets.token_hex(4)


def _last_byte(path: Path) -> bytes:
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1)


def _memory_bytes(record: Record) -> int:
    """Roughly the memory that a queued record holds, with its text."""
    return 4096 + 3 * (len(record.prompt.tokens) + WIDTH * record.output_tokens)


def _load_key(path: Path) -> bytes:
    """Read the key, after making one if the file is new."""
    with open(path, "a+", errors="replace", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        if not file.tell():
            file.write(secrets.token_hex(_KEY_BYTES) + "\n")
        file.seek(0)  # two servers that start together may both write a key, and then both read the first
        text = file.readline().strip()
    if len(text) != 2 * _KEY_BYTES or not set(text) <= set(string.hexdigits):
        raise ConfigError(f"{path} must hold {2 * _KEY_BYTES} hexadecimal digits; delete it to get a new key")
    return bytes.fromhex(text)
