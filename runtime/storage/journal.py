"""The leases, on disk. They are stored with their own tokens, so a lease outlives whatever happens to its KV.

Tokens are stored in segments, each named by a hash of all the tokens up to its end, so leases share their prefixes.
Deadlines are stored in wall-clock time, so that a TTL goes on running while the server is down. The rest of the engine
uses the steady clock, so they are converted here. The structs below are its lines.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple, TypeAlias

from msgspec import DecodeError, Struct, json

from radix.contract.leases import StoredLease
from radix.tiers.copies import LeaseNote
from radix.tokens import WIDTH, Scope
from radix.ttl import TTL
from runtime.storage.chunkfile import Head
from runtime.storage.fingerprint import Origin
from runtime.storage.folder import Folder
from runtime.storage.mirror import Mirror

_SEGMENT_BYTES = 256 * WIDTH
_NAME_DIGITS = 32


class _Segment(Struct, array_like=True, tag="tokens/2"):
    parent: str  # the name of the segment before it, or "" for the first
    tokens: bytes

    @property
    def name(self) -> str:
        return sha256(self.parent.encode() + b" " + self.tokens).hexdigest()[:_NAME_DIGITS]


class _Lease(Struct, array_like=True, tag="lease/2"):
    serial: int  # of two lines for one lease, the one with the higher serial counts
    fingerprint: str
    segment: str  # the name of its last one
    scope: Scope
    ttl: TTL
    deadline: float  # in wall-clock time


class _LeaseOfFormat1(NamedTuple):
    """It has no tokens, but names the chunk in which it ends."""

    chunk: int
    position: int
    tenant: str
    ttl: TTL
    deadline: float


_Identity: TypeAlias = tuple[str, str, Scope, TTL]  # a lease's fingerprint, last segment, scope and TTL

_decode = json.Decoder(_Segment | _Lease).decode
_decode_format_1 = json.Decoder(_LeaseOfFormat1).decode


class Journal:
    def __init__(self, folder: Folder, origin: Origin, head_of: Callable[[int], Head | None]) -> None:
        """Read the files, and write nothing yet. `head_of` finds a chunk by its id, for the lines of format 1."""
        self.is_behind = True  # the files lack a change, or may be damaged, so they must be rewritten
        self._origin = origin
        self._mirror = Mirror(folder, "leases")
        self._segments: dict[str, _Segment] = {}
        self._leases: dict[_Identity, _Lease] = {}  # also those of other fingerprints, which wait for their server
        for line in self._mirror.read():
            with suppress(DecodeError, UnicodeError):
                self._take_line(line, head_of)
        self._serial = max((lease.serial for lease in self._leases.values()), default=0)
        self._drop_the_dead()

    @property
    def num_bytes(self) -> int:
        return self._mirror.num_bytes

    def leases(self) -> list[StoredLease]:
        """Those of our fingerprint, with their deadlines on the steady clock."""
        to_steady = time.monotonic() - time.time()
        found = []
        for lease in self._leases.values():
            key = self._tokens(lease.segment)
            is_sound = key and not len(key) % WIDTH and 0 <= lease.scope.public_length <= len(key) // WIDTH
            if is_sound and lease.fingerprint == self._origin.fingerprint:
                found.append(StoredLease(key, lease.scope, lease.ttl, lease.deadline + to_steady))
        return found

    def record(self, notes: list[LeaseNote]) -> None:
        """Once this returns, the changes are durable. If it raises, the next `catch_up` stores them."""
        to_wall = time.time() - time.monotonic()
        lines: list[_Segment | _Lease] = []
        for note in notes:
            self._serial += 1
            segment = self._add_tokens(b"".join(note.runs), lines)
            deadline = note.deadline + to_wall
            lease = _Lease(self._serial, self._origin.fingerprint, segment, note.scope, note.ttl, deadline)
            self._add_lease(lease)
            lines.append(lease)
        if not self.is_behind:
            self.is_behind = True  # until the append is known to have worked
            if self._mirror.append([json.encode(line) for line in lines]):
                self.is_behind = False
        self.catch_up()

    def clear(self) -> None:
        self._leases.clear()
        self.is_behind = True
        try:
            self.catch_up()
        except OSError:
            self._mirror.remove()

    def catch_up(self) -> None:
        """If the files are behind, rewrite them with the live leases."""
        if self.is_behind:
            self._drop_the_dead()
            self._mirror.rewrite([json.encode(line) for line in (*self._segments.values(), *self._leases.values())])
            self.is_behind = False

    def _take_line(self, line: bytes, head_of: Callable[[int], Head | None]) -> None:
        if not line.startswith(b'["'):
            old = _decode_format_1(line)
            self._take_format_1(old, head_of(old.chunk))
        elif isinstance(record := _decode(line), _Segment):
            self._segments[record.name] = record
        else:
            self._add_lease(record)

    def _take_format_1(self, old: _LeaseOfFormat1, head: Head | None) -> None:
        if head is None or not head.start < old.position <= len(head.key) // WIDTH:
            return
        fingerprint = self._origin.fingerprint if head.fingerprint in self._origin.accepted else head.fingerprint
        segment = self._add_tokens(head.key[: old.position * WIDTH], [])
        scope = head.scope.up_to(old.position)._replace(tenant=old.tenant)
        self._add_lease(_Lease(0, fingerprint, segment, scope, old.ttl, old.deadline))

    def _add_lease(self, lease: _Lease) -> None:
        identity = lease.fingerprint, lease.segment, lease.scope, lease.ttl
        if identity not in self._leases or lease.serial >= self._leases[identity].serial:
            self._leases[identity] = lease

    def _add_tokens(self, key: bytes, lines: list[_Segment | _Lease]) -> str:
        """Returns the name of their last segment. The segments that are new are appended to `lines`."""
        name = ""
        for start in range(0, len(key), _SEGMENT_BYTES):
            segment = _Segment(name, key[start : start + _SEGMENT_BYTES])
            name = segment.name
            if name not in self._segments:
                self._segments[name] = segment
                lines.append(segment)
        return name

    def _tokens(self, name: str) -> bytes:
        """All the tokens up to the end of a segment. Empty if some were lost from both files."""
        runs = []
        while segment := self._segments.get(name):
            runs.append(segment.tokens)
            name = segment.parent
        return b"" if name else b"".join(reversed(runs))

    def _drop_the_dead(self) -> None:
        now = time.time()
        self._leases = {identity: lease for identity, lease in self._leases.items() if lease.deadline > now}
        needed: dict[str, _Segment] = {}
        for lease in self._leases.values():
            name = lease.segment
            while name in self._segments and name not in needed:
                needed[name] = self._segments[name]
                name = needed[name].parent
        self._segments = needed
