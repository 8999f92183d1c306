"""The threads that copy. A *lane* does its orders one after another, and gives them up if the disk hangs.

A call that hangs in the kernel cannot be ended, so giving up means only this: the order is reported as failed, and its
thread never touches the order's slots again. The threads are daemons, so that one that hangs does not keep the process.
Time is counted by `tick`, so a process that was suspended does not take that for a hang.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from radix.tiers.copies import Change, Clear, Delete, Load, Readable, Record, Room, Write
from radix.tree.nodes import Chunk
from runtime.storage.store import Outcome, Store

log = logging.getLogger("radixserve")

READ_PATIENCE_S = 5.0  # for one file, of at most 32 MiB; and for a whole load, unless recomputing takes longer
WRITE_PATIENCE_S = 10.0
READ_PAUSE_S = 30.0  # after that, a disk whose reads hang is tried again
SURVEY_INTERVAL_S = 1.0
_MAX_HUNG_READS = 16  # each keeps a thread and a buffer
_NOUNS = {Write: "write", Delete: "delete", Record: "record of leases", Clear: "flush"}  # for warnings

Report = Callable[[Outcome], None]
Warn = Callable[[str, object], None]  # gets what failed, and why


@dataclass(slots=True)
class _ChangeJob:
    order: Change | None  # None is a survey of the tier's room
    is_reported: bool = False

    @property
    def is_removal(self) -> bool:
        """A removal is carried out when the disk is back, even if it was reported as failed."""
        return isinstance(self.order, Delete | Clear)


class ChangeLane:
    """One tier's writes, deletes and records, in order. So a delete is done before the write that needs its room."""

    def __init__(self, store: Store, report: Report, warn: Warn) -> None:
        self._store = store
        self._report = report
        self._warn = warn
        self._room = Room(store.spec.name, store.spec.capacity)  # as last reported
        self._lock = threading.Condition()  # guards the rest
        self._jobs: deque[_ChangeJob] = deque()  # the first is being done
        self._on_disk_s: float | None = None  # how long it has been waiting for the disk, if it is
        self._since_survey_s = 0.0
        self._is_hung = False
        self._is_closed = False
        threading.Thread(target=self._work, name=store.spec.name, daemon=True).start()

    def start(self, order: Change) -> None:
        job = _ChangeJob(order)
        with self._lock:
            if self._is_hung:
                self._finish(job, num_done=0)
            if not self._is_hung or job.is_removal:
                self._jobs.append(job)
                self._lock.notify_all()

    def tick(self, seconds: float) -> None:
        with self._lock:
            self._since_survey_s += seconds
            if self._since_survey_s >= SURVEY_INTERVAL_S and not self._is_hung:
                self._since_survey_s = 0.0
                if all(job.order for job in self._jobs):
                    self._jobs.append(_ChangeJob(None))
                    self._lock.notify_all()
            if self._on_disk_s is None or self._is_hung:
                return
            self._on_disk_s += seconds
            if self._on_disk_s > WRITE_PATIENCE_S:
                self._give_up_all()

    def close(self) -> None:
        """Wait for the jobs that are left, unless they hang. `tick` must go on meanwhile."""
        with self._lock:
            self._lock.wait_for(lambda: self._is_hung or not self._jobs)
            self._is_closed = True
            self._lock.notify_all()

    def _give_up_all(self) -> None:
        self._is_hung = True
        self._warn(f"write on {self._room.tier}", f"the disk has not answered for {WRITE_PATIENCE_S:g} s")
        self._report_room(self._room._replace(is_writable=False))
        for job in self._jobs:
            self._finish(job, num_done=0)
        current, *waiting = self._jobs
        self._jobs = deque([current, *(job for job in waiting if job.is_removal)])
        self._lock.notify_all()

    def _finish(self, job: _ChangeJob, num_done: int) -> None:
        if job.order and not job.is_reported:
            job.is_reported = True
            self._report(Outcome(job.order, num_done, []))

    def _report_room(self, room: Room) -> None:
        if room.is_writable and not self._room.is_writable:
            log.info("the %s cache takes writes again", room.tier)
        elif self._room.is_writable and not room.is_writable:
            log.warning("the %s cache takes no writes for now, so it keeps no new lease", room.tier)
        self._room = room
        self._report(Outcome(room, 1, []))

    def _work(self) -> None:
        while job := self._next_job():
            succeeded = self._do(job.order)
            room = self._room
            if not (succeeded and isinstance(job.order, Delete)):  # a delete frees just what it was meant to
                with self._on_disk():
                    room = self._store.room()
            with self._lock:
                self._is_hung = False
                # The room comes first, so that whoever sees the order done also sees the budget that it has left.
                if room != self._room or job.order is None:
                    self._report_room(room)
                self._finish(job, int(succeeded))
                self._jobs.popleft()
                self._lock.notify_all()

    def _next_job(self) -> _ChangeJob | None:
        with self._lock:
            self._lock.wait_for(lambda: self._jobs or self._is_closed)
            return None if self._is_closed else self._jobs[0]

    def _do(self, order: Change | None) -> bool:
        try:
            if order:
                self._store.change(order, self._on_disk)
            else:
                with self._on_disk():
                    self._store.recover()
        except Exception as error:
            self._warn(f"{_NOUNS[type(order)] if order else 'repair'} on {self._room.tier}", error)
            return False
        return True

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        with self._lock:
            self._on_disk_s = 0.0
        try:
            yield
        finally:
            with self._lock:
                self._on_disk_s = None


class _GivenUpError(Exception):
    """The read came back too late. Its slots may be another request's by now."""


@dataclass(slots=True, eq=False)
class _LoadJob:
    order: Load
    seconds: list[float] = field(default_factory=list)  # for each part that has arrived
    on_disk_s: float | None = None  # how long it has been waiting for the disk, if it is
    waited_s: float = 0.0  # since it was ordered
    is_late: bool = False  # it is to stop, and its request recomputes
    is_given_up: bool = False  # its thread hangs, and another has taken over

    @property
    def current_chunk(self) -> Chunk:
        return self.order.parts[len(self.seconds)].chunk


class LoadLane:
    """The loads for which `tier` is the slowest source.

    If a read hangs, a new thread goes on with the other loads, since just one file may be at fault. If the next read
    hangs too, all are given up, and the tier is not read until one of those reads returns, or for a while.
    A disk may also be merely slow. So a load stops once it has taken longer than recomputing would.
    """

    def __init__(self, tier: str, stores: Mapping[str, Store], report: Report, warn: Warn) -> None:
        self._tier = tier
        self._stores = stores
        self._report = report
        self._warn = warn
        self._lock = threading.Condition()  # guards the rest
        self._jobs: deque[_LoadJob] = deque()  # the first is being done
        self._hung_chunks: list[Chunk] = []  # one for each thread that hangs
        self._hangs_in_a_row = 0
        self._paused_s: float | None = None  # how long the tier has not been read, if it is not
        self._is_closed = False
        self._start_thread()

    def start(self, order: Load) -> None:
        with self._lock:
            if self._paused_s is None:
                self._jobs.append(_LoadJob(order))
                self._lock.notify()
            else:
                self._report(Outcome(order, 0, [], is_late=True))

    def tick(self, seconds: float) -> None:
        with self._lock:
            if self._paused_s is not None:
                self._paused_s += seconds
                if self._paused_s > READ_PAUSE_S:
                    self._resume()
            if self._jobs and (job := self._jobs[0]).on_disk_s is not None:
                job.on_disk_s += seconds
                if job.on_disk_s > READ_PATIENCE_S:
                    self._give_up(job)
            self._stop_the_late(seconds)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._lock.notify()

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name=f"load from {self._tier}", daemon=True).start()

    def _stop_the_late(self, seconds: float) -> None:
        for position, job in enumerate(list(self._jobs)):
            job.waited_s += seconds
            if job.is_late or job.waited_s <= max(READ_PATIENCE_S, job.order.recompute_s):
                continue
            self._warn(f"load from {self._tier}", f"it took over {job.waited_s:.0f} s, so recomputing is faster")
            job.is_late = True
            if position > 0:  # the first stops by itself, after the file that it is reading
                self._finish(job)

    def _give_up(self, job: _LoadJob) -> None:
        self._warn(f"load from {self._tier}", f"the disk has not answered for {READ_PATIENCE_S:g} s")
        job.is_given_up = True
        self._hung_chunks.append(job.current_chunk)
        self._hangs_in_a_row += 1
        must_pause = self._hangs_in_a_row > 1 or len(self._hung_chunks) >= _MAX_HUNG_READS
        if must_pause:
            self._paused_s = 0.0
            self._report(Outcome(Readable(self._tier, False), 1, []))
        for each in list(self._jobs) if must_pause else [job]:
            each.is_late = True
            self._finish(each)
        self._start_thread()

    def _resume(self) -> None:
        if self._paused_s is not None and len(self._hung_chunks) < _MAX_HUNG_READS:
            self._paused_s = None
            self._report(Outcome(Readable(self._tier, True), 1, []))

    def _finish(self, job: _LoadJob) -> None:
        self._jobs.remove(job)
        self._report(Outcome(job.order, len(job.seconds), job.seconds, job.is_late))

    def _work(self) -> None:
        while job := self._next_job():
            self._load(job)
            with self._lock:
                if job.is_given_up:
                    self._hung_chunks.remove(job.current_chunk)
                    self._resume()
                    return
                self._hangs_in_a_row = 0
                self._finish(job)

    def _next_job(self) -> _LoadJob | None:
        with self._lock:
            self._lock.wait_for(lambda: self._jobs or self._is_closed)
            return None if self._is_closed else self._jobs[0]

    def _load(self, job: _LoadJob) -> None:
        order = job.order
        first = order.parts[0].start
        for part in order.parts:
            if job.is_late or part.chunk in self._hung_chunks:  # a file that still hangs counts as damaged
                return
            slots = order.slots[part.start - first : part.end - first]
            started = time.monotonic()
            try:
                self._stores[part.chunk.tier].read(part, order.key, slots, lambda: self._on_disk(job))
            except _GivenUpError:
                return
            except Exception as error:
                self._warn(f"load from {part.chunk.tier}", error)
                return
            job.seconds.append(time.monotonic() - started)

    @contextmanager
    def _on_disk(self, job: _LoadJob) -> Iterator[None]:
        """A job can be given up only in here. So once this is left without an error, its slots are still its own."""
        with self._lock:
            job.on_disk_s = 0.0
        try:
            yield
        finally:
            with self._lock:
                job.on_disk_s = None
        if job.is_given_up:
            raise _GivenUpError
