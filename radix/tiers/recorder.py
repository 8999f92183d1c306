"""Tells a durable tier of every change of a lease, so that the next run can take the leases up.

One order is in flight at a time. Changes gather meanwhile, and only the last of each lease is sent. So a slow disk
syncs once for many of them, and one that hangs makes nothing pile up.
"""

from collections.abc import Callable
from typing import TypeAlias

from radix.tiers.copies import Clear, LeaseNote, Order, Record
from radix.tree.nodes import Chunk, Node, path_to, scope_of
from radix.ttl import TTL

_Lease: TypeAlias = tuple[Node, int, str, TTL]  # with its position, since a node may be trimmed once a lease is over


class Recorder:
    def __init__(self, tier: str, order: Callable[[Order], None]) -> None:
        self.is_paused = False  # after a failure, until the tier's next report
        self.num_clears = 0  # in flight
        self.clear_failed = False  # the latest one
        self._tier = tier
        self._order = order
        self._waiting: dict[_Lease, LeaseNote] = {}
        self._sent: dict[_Lease, LeaseNote] = {}
        self._unsynced: dict[Chunk, None] = {}  # the chunks under those leases that a power cut could still lose
        self._is_recording = False

    @property
    def num_pending(self) -> int:
        return self._is_recording + self.num_clears + (0 if self.is_paused else len(self._waiting))

    def note(self, node: Node, tenant: str, ttl: TTL, deadline: float) -> None:
        path = path_to(node)
        scope = scope_of(path)._replace(tenant=tenant)
        lease = node, node.end, tenant, ttl
        self._waiting.pop(lease, None)  # the latest goes last, since two nodes may have had the same prefix in turn
        self._waiting[lease] = LeaseNote([each.key for each in path], scope, ttl, deadline)
        for each in path:
            chunk = each.copies.get(self._tier)
            if chunk and not chunk.synced:
                self._unsynced[chunk] = None

    def start_record(self) -> None:
        if self._waiting and not self._is_recording and not self.is_paused:
            self._sent = self._waiting
            self._waiting = {}
            self._is_recording = True
            self._unsynced = {chunk: None for chunk in self._unsynced if chunk.live and not chunk.synced}
            self._order(Record(self._tier, list(self._sent.values()), list(self._unsynced)))

    def finish_record(self, record: Record, *, failed: bool) -> None:
        if failed:
            self.is_paused = True
            unrecorded = {lease: note for lease, note in self._sent.items() if lease not in self._waiting}
            self._waiting = unrecorded | self._waiting
        else:
            for chunk in record.chunks:
                chunk.synced = True
        self._sent = {}
        self._is_recording = False

    def start_clear(self) -> None:
        self._waiting = {}
        self._sent = {}
        self.num_clears += 1
        self._order(Clear(self._tier))

    def finish_clear(self, *, failed: bool) -> None:
        self.num_clears -= 1
        self.clear_failed = failed
