"""Real threads and files under the fake runner, which checks every slot that it reads."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors import safe_open

from radix import Breakpoint
from runtime.core.startup import core_around
from runtime.errors import ConfigError
from runtime.storage import folder, journal
from tests.support.fake_runner import FakeRunner
from tests.support.folders import MARKED, flip, read, text


def test_entries_come_back_with_their_tenant_and_scope(server):
    marked = [Breakpoint(32, "1h", "global"), Breakpoint(64)]
    with server() as first:
        first.ask(text(0), marked)
        first.ask(text(1), MARKED, tenant="ab", cache_salt="c")
    with server() as second:
        other = second.ask(text(0), marked, tenant="b")
        assert (read(other), other.cached_tokens, other.loaded_tokens) == (32, 32, {"disk": 32})
        own = second.ask(text(0), marked)
        assert (read(own), own.cached_tokens) == (64, 69)
        assert second.ask(text(0)).cached_tokens == second.ask(text(1), tenant="a", cache_salt="bc").cached_tokens == 0
        assert read(second.ask(text(1), MARKED, tenant="ab", cache_salt="c")) == 64


@pytest.mark.parametrize(("down_s", "reads"), [(290, [64, 64]), (310, [0, 64]), (3610, [0, 0])])
def test_a_ttl_runs_on_while_the_server_is_down(server, monkeypatch, down_s, reads):
    with server() as first:
        first.ask(text(0), MARKED)
        first.ask(text(1), [Breakpoint(64, "1h")])
    now = time.time
    monkeypatch.setattr(journal.time, "time", lambda: now() + down_s)
    with server() as second:
        admissions = [second.probe(text(seed), MARKED) for seed in (0, 1)]
        assert list(map(read, admissions)) == reads and admissions[0].cached_tokens == 69


def test_a_restored_lease_has_only_its_remaining_time(server, monkeypatch):
    with server() as first:
        first.ask(text(0), MARKED)
    wall, steady, later = time.time, time.monotonic, 0
    monkeypatch.setattr(time, "time", lambda: wall() + 200 + later)
    monkeypatch.setattr(time, "monotonic", lambda: steady() + later)
    with server() as second:
        later = 80
        assert read(second.probe(text(0), MARKED)) == 64
        later = 101
        assert read(second.probe(text(0), MARKED)) == 0


def test_a_release_and_a_flush_outlive_the_process(server, files):
    with server(host_cache_tokens=500) as first:
        first.ask(text(0), MARKED)
        first.wait(first.service.release("a"))
    with server(host_cache_tokens=500) as second:
        assert read(second.ask(text(0), MARKED)) == 0
        second.wait(second.service.flush())
        assert not files() and [tier.tokens for tier in second.settle().tiers] == [0, 0]
        assert second.ask(text(0), store=False).cached_tokens == 0
    assert not files()


def test_renewals_do_not_grow_the_journal(server, files):
    with server() as first:
        for _ in range(150):
            first.ask(text(0), MARKED)
    assert len(files("leases")[0].read_bytes().splitlines()) < 70


DAMAGE = {
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path, _: path.write_bytes(b""),
    "a bit of the length": lambda path, _: flip(path, 7),
    "a bit of the header": lambda path, _: flip(path, path.read_bytes().index(b"namespace") + 20),
    "a bit of the tokens": lambda path, _: flip(path, -32 * 8 - 4),
    "a bit of the KV": lambda path, _: flip(path, -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("when", ["stopped", "running"])
@pytest.mark.parametrize("damage", [*DAMAGE, "swapped"])
def test_a_damaged_file_costs_a_warning_and_a_miss(server, files, caplog, when, damage):
    def spoil():
        DAMAGE.get(damage, lambda path, other: shutil.copy(other, path))(files()[0], other)

    with server() as first:
        first.ask(text(0), MARKED)
        first.settle()
        before = len(files())
        first.ask(text(1), MARKED)
    other = files()[before]
    if when == "stopped":
        spoil()
    with server() as second:
        if when == "running":
            spoil()
        assert [second.ask(text(seed), MARKED).cached_tokens for seed in (0, 1)] == [0, 69]
    assert caplog.records or (when, damage) == ("stopped", "swapped")  # that one is a sound copy of another chunk
    with server() as third:
        assert third.ask(text(0), MARKED).cached_tokens == 69


def test_the_cap_holds_across_restarts_and_other_weights(server, tiny_model, tmp_path, files):
    other_model = shutil.copytree(tiny_model, tmp_path / "model")
    flip(other_model / "model.safetensors", -1)
    for life, (model, cap) in enumerate([(tiny_model, 200_000), (other_model, 200_000), (tiny_model, 60_000)]):
        with server(model, cache_dir_gb=cap / 1e9) as started:
            assert started.ask(text(100 * (life - 1) + 29)).cached_tokens < 3
            for seed in range(30):
                started.ask(text(100 * life + seed))
                started.settle()
                assert sum(max(path.stat().st_size, 4096) for path in files("*")) <= cap
            assert started.settle().tiers[0].tokens > 100


def test_a_file_that_cannot_be_deleted_does_not_stop_eviction(server, files, monkeypatch):
    with server(cache_dir_gb=1e-4) as started:
        started.ask(text(0))
        started.settle()
        stuck, unlink = files()[0], Path.unlink
        monkeypatch.setattr(Path, "unlink", lambda path, **kw: os.rmdir(path) if path == stuck else unlink(path, **kw))
        for seed in range(1, 30):
            started.ask(text(seed))
            started.settle()
        assert stuck.exists() and len(files()) * 4096 <= 1e5
        assert started.ask(text(25)).loaded_tokens


def test_a_folder_that_cannot_be_written_costs_a_warning(server, tmp_path, caplog):
    (tmp_path / "file").touch()
    with server(cache_dir=str(tmp_path / "file" / "cache")) as started:
        started.ask(text(0), MARKED)
        assert read(started.ask(text(0), MARKED)) == 64 and not started.settle().tiers
    assert "no disk tier" in caplog.text


def test_a_second_server_on_the_folder_is_refused(server, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_WAIT_S", 0)
    with server() as first, pytest.raises(ConfigError, match="another server"):
        first.wait(type(first.service).start(first.service.config, core=core_around(FakeRunner())))


def test_files_are_private_safetensors_and_others_are_left_alone(server, files, tmp_path):
    theirs = [tmp_path / "000000000000-0000000000000000.safetensors", tmp_path / folder.SUBFOLDER / "notes.tmp"]
    with server() as first:
        first.ask(text(0), MARKED)
    assert {path.stat().st_mode & 0o777 for path in files("*")} == {0o600}
    with safe_open(files()[0], "numpy") as file:
        assert file.get_tensor("tokens").tolist() == text(0)[:32] and file.get_tensor("kv").shape == (32, 8)
    for path in theirs:
        path.write_text("mine")
    with server() as second:
        second.wait(second.service.flush())
    assert [path.read_text() for path in theirs] == ["mine"] * 2


def test_a_folder_of_format_1_still_opens(server, tmp_path, monkeypatch):
    sample = Path(__file__).with_name("format1")
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(time, "time", lambda: 1_800_000_100.0)
    with server(tmp_path, load_format="dummy") as started:
        marked = [Breakpoint(16, "1h", "global"), Breakpoint(32)]
        admission = started.ask(list(range(40)), marked, tenant="acme")
        assert (read(admission), admission.loaded_tokens) == (32, {"disk": 39})
        assert read(started.ask(list(range(40)), marked, tenant="other")) == 16


@pytest.mark.slow
def test_fifty_kills_lose_no_completed_entry(tiny_model, tmp_path):
    command = [sys.executable, "-m", "tests.support.kills", tiny_model, tmp_path, "50"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    complaints = [line for line in run.stderr.splitlines() if "its twin" not in line]  # a kill may tear a line
    assert "none lost" in run.stdout and not complaints, run.stderr
    print(run.stdout)


def test_the_keys_of_an_image_come_back_from_the_folder(server, monkeypatch):
    """They pass for tokens here, since only the files and the journal are under test."""
    monkeypatch.setattr("runtime.front.preparation.check_token_ids", lambda *_: None)
    monkeypatch.setattr("tests.support.fake_runner.step_inputs", lambda step, *_, **__: step.tokens.tolist())
    prompt = [1, *range(-2, -22, -1), *range(-1 - 2**30, 19 - 2**30), 2]
    with server() as first:
        first.ask(prompt, [Breakpoint(32)])
    with server() as second:
        admission = second.ask(prompt, [Breakpoint(32)])
    assert (admission.usage.cache_read_input_tokens, admission.cached_tokens) == (32, len(prompt) - 1)
