"""`--request-log`: one line of JSON for each request, made of counts and keyed hashes and never of text.

- Without the key, nobody can test a guess at a prompt against the log. The key lies beside the log in `FILE.key`, so
  that lines from before and after a restart or a rotation still match. Analysis does not need it.
- Hashing and writing happen in a thread of their own. If that fails or falls behind, lines are lost, never requests.
- Fields may be added within a version. Changing the meaning of one, or a hash, takes a new version.
"""

import logging
import os
import secrets
import threading
from hashlib import blake2b
from pathlib import Path
from queue import SimpleQueue

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from radix.contract.billing import Breakpoint, Usage, effective, public_length
from radix.hashing import block_hashes, namespace, window_hashes
from radix.tokens import WIDTH, pad_to_block, unpack
from runtime.errors import ConfigError
from runtime.front.generation import Record
from runtime.front.job import Miss

log = logging.getLogger("radixserve")

VERSION = 1

_KEY_BYTES = 32
_PHRASE_TOKENS = 64  # on average
_WINDOW = 4  # the tokens that decide whether a phrase ends
_MAX_BACKLOG_BYTES = 256 << 20


class LogLine(Struct, frozen=True, kw_only=True, omit_defaults=True):
    v: int
    time: float  # of arrival, in seconds since the epoch
    tenant: str
    key: str  # names the key; hashes under different keys never match
    namespace: str  # a hash of the cache salt and the betas
    prompt_tokens: int
    output_tokens: int
    finish: str
    duration_s: float
    ttft_s: float | None = None
    cached_tokens: int = 0
    usage: Usage | None = None  # None if it never left the queue
    miss: Miss | None = None
    store: bool = True
    min_cacheable_tokens: int
    markers: tuple[Breakpoint, ...] = ()  # those that took effect
    spans: dict[str, int] = {}  # where each block of the conversation ends
    blocks: bytes  # a chained 32-bit hash for each 16 tokens, and one for the rest
    phrases: bytes  # little-endian uint32 pairs: a phrase's end, and a hash of that phrase alone


def to_line(record: Record, key: bytes, min_cacheable_tokens: int, phrase_tokens: int = _PHRASE_TOKENS) -> LogLine:
    job, tokens, admission = record.job, record.prompt.tokens, record.admission
    markers = effective(record.prompt.breakpoints, len(tokens) // WIDTH, min_cacheable_tokens)
    secret = job.keyed_namespace(key.hex())
    padded = pad_to_block(tokens)
    chain = block_hashes(padded, tenant=job.tenant, namespace=secret, public_length=public_length(markers))
    miss = admission.miss if admission else None
    return LogLine(
        v=VERSION,
        time=round(record.time, 4),
        tenant=job.tenant,
        key=namespace("key", key.hex())[:8],
        namespace=namespace("namespace", secret)[:8],
        prompt_tokens=len(tokens) // WIDTH,
        output_tokens=record.output_tokens,
        finish=record.finish,
        duration_s=round(record.duration_s, 4),
        ttft_s=record.ttft_s and round(record.ttft_s, 4),
        cached_tokens=admission.cached_tokens if admission else 0,
        usage=admission.usage if admission else None,
        miss=replace(miss, detail="") if miss else None,
        store=job.store,
        min_cacheable_tokens=min_cacheable_tokens,
        markers=markers,
        spans={span.path: span.end for span in record.prompt.spans},
        blocks=b"".join(digest[:WIDTH] for digest in chain),
        phrases=_phrases(tokens, bytes.fromhex(namespace("phrases", key.hex(), job.tenant)), phrase_tokens),
    )


def _phrases(tokens: bytes, key: bytes, mean: int) -> bytes:
    """Cut where the content says so. Then text is recognised even after an edit has shifted it, or broken its chain."""
    num_tokens = len(tokens) // WIDTH
    mixed = window_hashes(unpack(tokens)[:-1], _WINDOW, seed=int.from_bytes(key[:8]))
    cuts = np.flatnonzero(mixed % np.uint64(mean * 3 // 4) == 0) + _WINDOW
    parts, start = [], 0
    for cut in [*cuts.tolist(), num_tokens]:
        while cut - start >= (1 if cut == num_tokens else mean // 4):
            end = min(cut, start + 8 * mean)
            digest = blake2b(tokens[start * WIDTH : end * WIDTH], key=key[8:], digest_size=4).digest()
            parts += [end.to_bytes(4, "little"), digest]
            start = end
    return b"".join(parts)


class RequestLog:
    """An observer of the service. The file is opened anew for each line, so it may be rotated at any time."""

    def __init__(self, path: str, min_cacheable_tokens: int) -> None:
        self._path = Path(path).expanduser().absolute()
        self._min_cacheable_tokens = min_cacheable_tokens
        try:
            self._append(b"")
            # A device, such as standard output, has no place beside it; its key lasts as long as the process.
            on_disk = self._path.is_file() and not self._path.is_relative_to("/dev")
            self._key = _load_key(Path(f"{self._path}.key")) if on_disk else secrets.token_bytes(_KEY_BYTES)
        except OSError as error:
            raise ConfigError(f"--request-log: cannot write {error.filename or path}: {error.strerror}") from None
        self._queue: SimpleQueue[Record | None] = SimpleQueue()
        self._queued_bytes = self._done_bytes = 0  # each is written by one thread only
        self._behind = False
        self._thread = threading.Thread(target=self._work, name="request-log", daemon=True)
        self._thread.start()

    def __call__(self, record: Record) -> None:
        was_behind, self._behind = self._behind, self._queued_bytes - self._done_bytes > _MAX_BACKLOG_BYTES
        if not self._behind:
            self._queued_bytes += _weight(record)
            self._queue.put(record)
        elif not was_behind:
            log.warning("%s is written too slowly, so requests are missing from it", self._path)

    def close(self, timeout_s: float = 5.0) -> None:
        """Write what is queued, unless the disk hangs."""
        self._queue.put(None)
        self._thread.join(timeout_s)

    def _work(self) -> None:
        failing = False
        while record := self._queue.get():
            try:
                self._append(msgspec.json.encode(to_line(record, self._key, self._min_cacheable_tokens)) + b"\n")
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("cannot write %s, so requests are missing from it: %s", self._path, error)
                failing = True
            self._done_bytes += _weight(record)

    def _append(self, line: bytes) -> None:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o640)) as file:
            # A crash or a full disk may have cut the last line short; that must not spoil this one.
            if line and self._path.is_file() and file.tell():
                with open(self._path, "rb") as before:
                    before.seek(-1, os.SEEK_END)
                    line = line if before.read(1) == b"\n" else b"\n" + line
            file.write(line)


def _weight(record: Record) -> int:
    """Roughly the memory that a queued record holds, with its text."""
    return 4096 + 3 * len(record.prompt.tokens)


def _load_key(path: Path) -> bytes:
    with open(path, "a+", errors="replace", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        if not file.tell():
            file.write(secrets.token_hex(_KEY_BYTES) + "\n")
        file.seek(0)  # of two servers that start together, both read the first line
        text = file.readline().strip()
    if len(text) != 2 * _KEY_BYTES or not set(text) <= set("0123456789abcdefABCDEF"):
        raise ConfigError(f"{path} must hold {2 * _KEY_BYTES} hexadecimal digits; delete it to get a new key")
    return bytes.fromhex(text)
