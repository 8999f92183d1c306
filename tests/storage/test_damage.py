"""A lease outlives damage to the folder, and a crash at any moment."""

import os
import shutil
import stat
import time
from pathlib import Path

import pytest

from radix import Breakpoint
from runtime.storage import folder
from tests.support.folders import MARKED, flip, read, text, written

PROMPTS = [text(0, 32) + [200 + number] * 38 for number in range(12)]  # one chunk holds what they share

DAMAGE = {
    "cut in its KV": lambda path: os.truncate(path, path.stat().st_size - 9),
    "cut in its header": lambda path: os.truncate(path, 40),
    "empty": lambda path: os.truncate(path, 0),
    "deleted": Path.unlink,
    "a bit of the tokens": lambda path: flip(path, -32 * 8 - 4),
    "a bit of the KV": lambda path: flip(path, -1),
}


def lease_all(server, prompts=PROMPTS, **flags):
    with server(**flags) as first:
        for prompt in prompts:
            assert written(first.ask(prompt, MARKED))
            first.settle()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["shared prefix", "end of a lease"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_leases_outlive_a_damaged_chunk_which_is_recomputed_once(server, files, damage, place):
    lease_all(server)
    DAMAGE[damage](files()[0 if place == "shared prefix" else 1])
    with server():
        pass  # this start must not forget what the next one needs
    with server() as third:
        admissions = [third.ask(prompt, MARKED) for prompt in PROMPTS]
    assert list(map(read, admissions)) == [64] * 12
    assert [each.cached_tokens for each in admissions] == [0 if place == "shared prefix" else 32] + [69] * 11
    with server() as fourth:
        assert fourth.ask(PROMPTS[0], MARKED).loaded_tokens == {"disk": 69}


def test_leases_outlive_the_loss_of_every_chunk_and_stay_their_owners(server, files):
    marked = [Breakpoint(32, "1h", "global"), Breakpoint(64)]
    with server() as first:
        first.ask(text(0), marked)
    for path in files():
        path.unlink()
    with server() as second:
        assert [read(second.ask(text(0), marked, tenant=tenant)) for tenant in "ba"] == [32, 64]
        assert read(second.probe(text(0), marked, cache_salt="other")) == 0


@pytest.mark.parametrize("name", ["leases", "leases.copy"])
@pytest.mark.parametrize("damage", ["a bit of each line", "cut", "deleted"])
def test_a_damaged_journal_loses_no_lease_and_undoes_no_release(server, files, name, damage):
    with server() as first:
        first.ask(text(0), MARKED)
        first.ask(text(1), MARKED, tenant="b")
        first.settle()
        first.wait(first.service.release("b"))
    (path,) = files(name)
    *lines, release, padding = path.read_bytes().split(b"\n")
    if damage == "deleted":
        path.unlink()
    elif damage == "cut":
        path.write_bytes(b"\n".join([*lines, release[:-5]]))
    else:
        path.write_bytes(b"\n".join([line.replace(b"/2", b"/3") for line in (*lines, release)] + [padding]))
    for _ in range(2):
        with server() as later:
            assert [read(later.probe(text(0), MARKED)), read(later.probe(text(1), MARKED, tenant="b"))] == [64, 0]
        for other in set(files("leases*")) - {path}:
            other.unlink()  # the damaged one must have been repaired


@pytest.mark.parametrize(
    "flags", [{"cache_dir_gb": 5e-5}, {"cache_dir_gb": 1.8e-5}, {"lease_budget_tokens": 64}, {"quotas": {"a": 64}}]
)
def test_less_room_after_a_restart_ends_no_lease_and_grants_no_more(server, flags):
    prompts = [text(seed) for seed in range(8)]  # twice the pool
    lease_all(server, prompts)
    with server(**flags) as second:
        assert [read(second.ask(prompt, MARKED)) for prompt in prompts] == [64] * 8
        assert not written(second.ask(text(99, 120), MARKED))


def test_the_leases_of_other_weights_wait_for_them(server, tiny_model, tmp_path):
    other_model = shutil.copytree(tiny_model, tmp_path / "model")
    flip(other_model / "model.safetensors", -1)
    lease_all(server, [text(0)])
    with server(other_model) as other:
        assert read(other.probe(text(0), MARKED)) == 0
    with server() as again:
        assert read(again.probe(text(0), MARKED)) == 64


def test_a_lease_of_format_1_outlives_a_chunk_that_was_cut_in_its_kv(server, files, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(time, "time", lambda: 1_800_000_100.0)
    for path in files():
        DAMAGE["cut in its KV"](path)
    for _ in range(2):
        with server(tmp_path, load_format="dummy") as started:
            admission = started.probe(list(range(40)), [Breakpoint(16, "1h", "global"), Breakpoint(32)], tenant="acme")
            assert (read(admission), admission.cached_tokens) == (32, 0)


class PowerCuts:
    """Keeps what a power cut would leave after each sync or delete: only what was synced, less what was deleted."""

    def __init__(self, monkeypatch):
        self.states = []
        self._contents = {}  # by inode
        self._inodes = {}  # by name
        fsync = os.fsync
        unlink = Path.unlink

        def sync(descriptor):
            fsync(descriptor)
            path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
            if stat.S_ISDIR(path.stat().st_mode):
                self._inodes = {entry.name: entry.inode() for entry in os.scandir(path)}
            else:
                self._contents[path.stat().st_ino] = path.read_bytes()
            self._cut()

        def delete(path, **options):
            unlink(path, **options)
            self._inodes.pop(path.name, None)
            self._cut()

        monkeypatch.setattr(os, "fsync", sync)
        monkeypatch.setattr(Path, "unlink", delete)

    def _cut(self):
        state = {name: self._contents.get(inode, b"") for name, inode in self._inodes.items()}
        if state not in self.states[-1:]:
            self.states.append(state)


@pytest.mark.slow
def test_a_power_cut_while_a_chunk_is_split_loses_no_settled_lease(server, files, tmp_path, monkeypatch):
    marked = [Breakpoint(32, "1h"), Breakpoint(48)]
    steady = time.monotonic
    with monkeypatch.context() as patch:
        cuts = PowerCuts(patch)
        with server() as first:
            first.ask(text(0, 24))
            first.ask(text(0))  # now one chunk runs from 24 to 56, and is written before it is leased
            first.settle()
            straddling = files()[2]
            assert written(first.ask(text(0), marked)) == 48
            first.settle()
            del cuts.states[:-1]
            patch.setattr(time, "monotonic", lambda: steady() + 400)  # most of that chunk is no longer leased
            first.ask(text(0, 40) + text(2, 20))
    assert not straddling.exists() and len(cuts.states) > 2
    for number, state in enumerate(cuts.states):
        left = tmp_path / str(number) / folder.SUBFOLDER
        left.mkdir(parents=True)
        for name, content in state.items():
            (left / name).write_bytes(content)
        with server(cache_dir=str(left.parent)) as second:
            admission = second.ask(text(0, 33), marked[:1])
            assert read(admission) == admission.cached_tokens == 32
