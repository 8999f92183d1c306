"""A disk that is full, failing, read-only or hung."""

import builtins
import errno
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from radix.tiers.copies import ChunkPart, Load
from runtime.errors import EngineError
from runtime.storage import chunkfile, copier, folder, lanes
from runtime.storage.disk import DiskStore
from tests.support.folders import MARKED, push_out, read, text, written
from tests.support.server import wait_until


@pytest.fixture(autouse=True)
def quick_surveys(monkeypatch):
    """Nothing is given up until a test shortens the patience, so a slow machine changes no outcome."""
    monkeypatch.setattr(copier, "_TICK_S", 0.01)
    monkeypatch.setattr(lanes, "SURVEY_INTERVAL_S", 0.02)
    for name in "READ_PATIENCE_S", "WRITE_PATIENCE_S", "READ_PAUSE_S":
        monkeypatch.setattr(lanes, name, 1000)


def budget(server):
    return server.wait(server.service.stats()).budget_tokens


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def no_new_files(patch, number, allowed=lambda path: False):
    """Opening a file to write it fails."""
    real_open = builtins.open

    def opening(path, mode="r", *args, **kwargs):
        if mode != "rb" and folder.SUBFOLDER in str(path) and not allowed(Path(path)):
            fail_with(number)()
        return real_open(path, mode, *args, **kwargs)

    patch.setattr(builtins, "open", opening)


def fill_the_disk(patch):
    patch.setattr(folder.Folder, "free_bytes", lambda _: 0)
    no_new_files(patch, errno.ENOSPC, allowed=Path.exists)


def test_only_what_fits_in_the_free_space_is_granted(server, files, monkeypatch, caplog):
    size = 200_000
    monkeypatch.setattr(folder.Folder, "free_bytes", lambda _: size - 4096 * len(files("*")))
    with server() as started:
        admissions = [started.ask(text(seed), MARKED) for seed in range(30)]
        granted = [seed for seed, admission in enumerate(admissions) if written(admission)]
        assert 4 < len(granted) < 30  # more than the pool holds
        assert admissions[-1].usage.input_tokens == 70 and admissions[-1].usage.shortfalls == ("over_budget",)
        for seed in granted:
            again = started.ask(text(seed), MARKED)
            assert read(again) == 64 <= again.cached_tokens
        size = 10**9
        wait_until(lambda: budget(started) > 10_000)
        assert written(started.ask(text(99), MARKED)) == 64
    assert "fewer leases may be granted" in caplog.text


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS], ids=errno.errorcode.get)
def test_failed_writes_stop_grants_until_they_work_again(server, files, monkeypatch, caplog, number):
    with server() as started:
        with monkeypatch.context() as patch:
            patch.setattr(chunkfile, "write", fail_with(number))
            assert written(started.ask(text(0), MARKED)) == 64
            started.settle()
            assert started.ask(text(1), MARKED).usage.shortfalls == ("over_budget",)
            push_out(started)
            again = started.ask(text(0), MARKED)
            assert (read(again), again.loaded_tokens) == (64, {}) and again.cached_tokens >= 64
            assert not files() and os.strerror(number) in caplog.text
        wait_until(lambda: budget(started) > 10_000)
        assert written(started.ask(text(1), MARKED)) == 64
    with server() as second:
        assert second.ask(text(0), MARKED).loaded_tokens["disk"] >= 64


def test_a_restart_on_a_full_disk_keeps_the_tier_and_records_releases(server, files, monkeypatch):
    with server() as first:
        first.ask(text(0), MARKED)
        first.ask(text(1), MARKED, tenant="b")
    fill_the_disk(monkeypatch)
    with server() as second:
        admission = second.ask(text(0), MARKED)
        assert (read(admission), admission.loaded_tokens) == (64, {"disk": 69})
        assert second.wait(second.service.release("b")) == 1
    with server() as third:
        assert [read(third.probe(text(0), MARKED)), read(third.probe(text(1), MARKED, tenant="b"))] == [64, 0]
        third.wait(third.service.flush())
        assert not files()
    with server() as fourth:
        assert read(fourth.probe(text(0), MARKED)) == 0


def test_a_folder_that_cannot_be_written_is_still_read_and_flushed(server, files, monkeypatch):
    with server() as first:
        first.ask(text(0), MARKED)
    files("lock")[0].unlink()
    monkeypatch.setattr(folder, "private", fail_with(errno.ENOSPC))
    no_new_files(monkeypatch, errno.EIO)
    with server() as second:
        admission = second.ask(text(0), MARKED)
        assert (read(admission), admission.loaded_tokens) == (64, {"disk": 69})
        assert not written(second.ask(text(1), MARKED))
        second.wait(second.service.flush())
        assert not files() and not files("leases*")


class Hang:
    """Makes calls of a function wait until `end`."""

    def __init__(self, patch, owner, name, applies=lambda *args: True):
        self.calls = []
        self._over = threading.Event()
        real = getattr(owner, name)

        def hanging(*args):
            if applies(*args):
                self.calls.append(threading.current_thread())
                self._over.wait()
            return real(*args)

        patch.setattr(owner, name, hanging)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end()

    def end(self):
        self._over.set()


def give_up_at_once(patch, name):
    patch.setattr(lanes, name, 0)


def test_a_read_that_hangs_is_recomputed_and_its_late_return_harms_nothing(server, monkeypatch, caplog):
    with server() as first:
        first.ask(text(0), MARKED)
        first.ask(text(1), MARKED)
    with server() as second, Hang(monkeypatch, chunkfile, "read_kv", lambda *_: not hang.calls) as hang:
        with monkeypatch.context() as patch:
            generation = second.wait(second.service.submit(second.job(text(0), MARKED)))
            wait_until(lambda: hang.calls)
            give_up_at_once(patch, "READ_PATIENCE_S")
            with generation:
                admission = second.wait(generation.admission())
        assert (read(admission), admission.cached_tokens) == (64, 0) and "not answered" in caplog.text
        assert second.ask(text(1), MARKED).loaded_tokens == {"disk": 69}  # one file does not block the others

        occupants = [text(seed, 120) for seed in (7, 8)]  # between them, they get the slots of the load
        for prompt in occupants:
            second.ask(prompt)
        second.settle()
        before = second.pool.copy()
        hang.end()
        hang.calls[0].join()
        assert (second.pool == before).all()


def test_a_read_that_hung_for_a_moment_costs_no_other_request_its_hit(server, monkeypatch):
    with server() as first:
        first.ask(text(0), MARKED)
    with server() as second:
        with Hang(monkeypatch, chunkfile, "read_head") as hang, monkeypatch.context() as patch:
            give_up_at_once(patch, "READ_PATIENCE_S")
            assert second.ask(text(0)[:5] + text(1)).cached_tokens == 0
        hang.calls[0].join()
        assert second.ask(text(0), MARKED).cached_tokens == 69


def test_a_file_that_goes_on_hanging_is_not_waited_for_twice(server, monkeypatch):
    with server() as first:
        first.ask(text(0), MARKED)
    with server() as second, Hang(monkeypatch, chunkfile, "read_head") as hang:
        with monkeypatch.context() as patch:
            give_up_at_once(patch, "READ_PATIENCE_S")
            second.ask(text(0), MARKED, store=False)
        assert second.ask(text(0), MARKED).cached_tokens == 0
        assert len(hang.calls) == 1


def test_loads_on_a_slow_disk_stop_once_recomputing_would_have_been_faster():
    """No one read reaches the patience. The test is the lane's clock, and lets each read take 600 s."""
    outcomes = []
    reading = threading.Semaphore(0)
    go_on = threading.Semaphore(0)

    def read(part, key, slots, on_disk):
        with on_disk():
            reading.release()
            go_on.acquire()

    lane = lanes.LoadLane("disk", {"disk": SimpleNamespace(read=read)}, outcomes.append, lambda *_: None)
    parts = [ChunkPart(SimpleNamespace(tier="disk"), start, start + 1) for start in range(3)]
    current, queued, costly = [Load(None, b"", 3, parts, [0, 1, 2], recompute_s) for recompute_s in (1, 1, 10**6)]
    for load in current, queued, costly:
        lane.start(load)
    for _ in range(5):
        assert reading.acquire(timeout=60)
        lane.tick(600)
        go_on.release()
    wait_until(lambda: len(outcomes) == 3)
    lane.close()
    results = [(outcome.order, outcome.num_done, outcome.is_late) for outcome in outcomes]
    assert results == [(queued, 0, True), (current, 2, True), (costly, 3, False)]


def test_a_folder_that_is_removed_comes_back_with_its_leases(server, files, tmp_path, caplog):
    with server() as first:
        first.ask(text(0), MARKED)
        first.settle()
        full_budget = budget(first)
        (tmp_path / folder.SUBFOLDER).rename(tmp_path / "elsewhere")
        wait_until(lambda: "was removed" in caplog.text and len(files("leases*")) == 2)
        wait_until(lambda: budget(first) > full_budget / 2)
        assert written(first.ask(text(1), MARKED)) == 64
    with server() as second:
        assert [read(second.ask(text(seed), MARKED)) for seed in (0, 1)] == [64, 64]


def test_leases_that_the_disk_keeps_leave_the_pool_available(server):
    with server() as first:
        first.ask(text(0), MARKED)
        stats = first.settle()
        assert (stats.leased, stats.available) == (64, stats.capacity)


def test_a_disk_whose_reads_all_hang_is_left_alone_until_it_is_back(server, monkeypatch):
    with server() as first:
        for seed in range(5):
            first.ask(text(seed), MARKED)
    with server() as second, Hang(monkeypatch, chunkfile, "read_head") as hang:
        with monkeypatch.context() as patch:
            give_up_at_once(patch, "READ_PATIENCE_S")
            assert [read(second.ask(text(seed), MARKED)) for seed in range(4)] == [64] * 4
        wait_until(lambda: len(hang.calls) == 2)
        hang.end()
        wait_until(lambda: second.probe(text(4), MARKED).cached_tokens)
        assert second.ask(text(4), MARKED).cached_tokens == 69


def test_a_load_from_host_memory_passes_a_read_that_hangs(server, monkeypatch):
    with server() as first:
        first.ask(text(0))
    with server(host_cache_tokens=1000) as second, Hang(monkeypatch, chunkfile, "read_kv") as hang:
        second.ask(text(1))
        push_out(second)
        second.settle()
        with second.wait(second.service.submit(second.job(text(0)))):
            wait_until(lambda: hang.calls)
            assert second.ask(text(1)).loaded_tokens == {"host": 69}


def test_writes_that_hang_hold_up_neither_requests_nor_a_flush_nor_the_end(server, files, monkeypatch):
    with Hang(monkeypatch, chunkfile, "write") as hang, server() as started:
        assert written(started.ask(text(0), MARKED)) == 64
        wait_until(lambda: hang.calls)
        give_up_at_once(monkeypatch, "WRITE_PATIENCE_S")
        started.settle()  # the write is given up at the clock's next tick, which quick requests would not wait for
        push_out(started)
        assert started.ask(text(1), MARKED).usage.shortfalls == ("over_budget",)
        assert started.ask(text(0), MARKED).cached_tokens >= 64
        assert started.settle().in_use == 0
        with pytest.raises(EngineError, match="could not be removed"):
            started.wait(started.service.flush())


def test_a_disk_that_comes_back_gets_the_leases_that_it_missed(server, monkeypatch):
    with server() as started:
        with Hang(monkeypatch, chunkfile, "write") as hang, monkeypatch.context() as patch:
            started.ask(text(0), MARKED)
            wait_until(lambda: hang.calls)
            give_up_at_once(patch, "WRITE_PATIENCE_S")
            started.settle()
        wait_until(lambda: budget(started) > 10_000)
    with server() as second:
        admission = second.ask(text(0), MARKED)
        assert read(admission) == 64 <= admission.cached_tokens


def test_a_start_that_waits_for_the_disk_says_so(server, monkeypatch, caplog):
    monkeypatch.setattr(copier, "_WARNING_INTERVAL_S", 0.01)
    real_open = DiskStore.open

    def slow_open(store):
        wait_until(lambda: "still reading --cache-dir" in caplog.text)
        return real_open(store)

    monkeypatch.setattr(DiskStore, "open", slow_open)
    with server() as started:
        assert started.settle().tiers
