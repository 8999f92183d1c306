"""The encoder's process, through the handle that the core has."""

import select
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from runtime.config import Config
from runtime.encoder.handle import Encoder
from runtime.encoder.messages import Answer, Kind, receive_answer, send_answer
from runtime.errors import ConfigError, EngineError, InvalidRequestError
from runtime.images.sight import find_sight
from runtime.scheduling.image_encoding import EncodeOrder
from runtime.wire.process import spawn
from tests.support.encoding import prompt_image
from tests.support.pictures import cut_off, noise, png
from tests.support.server import wait_until
from tests.support.vision import VisionOracle

# The real worker around a tower that imports nothing, and does what an image's file says.
OBEDIENT_WORKER = """
import os, signal, sys, time, types
from runtime.encoder import worker

class FeatureMaker:
    arithmetic = "obedient"

    def __init__(self, load):
        if os.path.exists(f"{load.folder}/refuse"):
            raise OSError("the disk is gone")

    def encode(self, image):
        if image.data == b"crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if image.data == b"exhaust":
            raise MemoryError("no room")
        if image.data == b"stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        if image.data == b"linger":
            print("lingering", file=sys.stderr)
            time.sleep(600)
        return str(os.getpid()).encode() if image.data == b"pid" else image.data * 2

sys.modules["runtime.encoder.features"] = types.SimpleNamespace(FeatureMaker=FeatureMaker)
worker.main()
"""


class Orders:
    def __init__(self, encoder, sight):
        self.encoder = encoder
        self.image = prompt_image(sight, png(), "messages.3")

    def start(self, *files):
        for id, data in enumerate(files):
            self.encoder.start(EncodeOrder(id, replace(self.image, data=data)))

    def wait(self, count):
        outcomes = []
        while len(outcomes) < count:
            assert select.select([self.encoder.ready], [], [], 120)[0]
            outcomes += self.encoder.take_outcomes()
        assert [id for id, _ in outcomes] == list(range(count))
        return [outcome for _, outcome in outcomes]

    def run(self, *files):
        self.start(*files)
        return self.wait(len(files))

    def process(self):
        return psutil.Process(int(*self.run(b"pid")))


@contextmanager
def encoding(folder, **flags):
    config = Config(device="cpu", **flags)
    sight = find_sight(config, folder)
    with closing(Encoder(config, folder, sight)) as encoder:
        encoder.wait_until_loaded()
        yield Orders(encoder, sight)


@pytest.fixture
def obedient(folder_of, tmp_path, monkeypatch):
    """The folder of a model whose encoder is the obedient one."""
    (tmp_path / "obedient_worker.py").write_text(OBEDIENT_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("runtime.encoder.handle.spawn", lambda _, name: spawn("obedient_worker", name=name))
    return shutil.copytree(folder_of("qwen3_5"), tmp_path / "model")


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_an_image_gets_the_same_features_whatever_came_before(folder_of, caplog):
    with encoding(folder_of("qwen3_5")) as orders:
        first, damaged, other, again = orders.run(png(), cut_off(png()), png(seed=1), png())
    expected = VisionOracle(folder_of("qwen3_5")).features(noise())
    np.testing.assert_allclose(np.frombuffer(first, np.float32), expected.flatten(), atol=1e-4)
    assert first == again != other
    assert isinstance(damaged, InvalidRequestError) and str(damaged).startswith("messages.3 is a PNG file that is dam")
    assert not [record for record in caplog.records if record.levelname != "DEBUG" and record.name == "radixserve"]


@pytest.mark.slow
def test_a_failure_takes_only_its_own_image_along(obedient):
    with encoding(obedient) as orders:
        first, crashed, second, exhausted, third = orders.run(b"pid", b"crash", b"pid", b"exhaust", b"pid")
        assert len({int(first), int(second), int(third)}) == 3
        assert isinstance(crashed, EngineError) and "messages.3 could not be encoded: the encoder's" in str(crashed)
        assert isinstance(exhausted, EngineError) and "MemoryError: no room" in str(exhausted)

        idle = orders.process()
        idle.kill()
        wait_until(lambda: has_ended(idle) and idle.num_threads() == 1)
        assert orders.run(b"a") == [b"aa"]


@pytest.mark.slow
def test_a_process_that_cannot_load_again_fails_images_until_it_can(obedient):
    with encoding(obedient) as orders:
        (obedient / "refuse").touch()
        _, failed = orders.run(b"crash", b"a")
        assert isinstance(failed, EngineError) and "the disk is gone" in str(failed)
        (obedient / "refuse").unlink()
        assert orders.run(b"a") == [b"aa"]


@pytest.mark.slow
def test_a_stuck_process_is_replaced(obedient):
    with encoding(obedient, watchdog_timeout=1) as orders:
        pid, late = orders.run(b"pid", b"stop")
        assert isinstance(late, EngineError) and "over 1 s (--watchdog-timeout)" in str(late)
        assert not psutil.pid_exists(int(pid))
        assert orders.run(b"a") == [b"aa"]


@pytest.mark.slow
def test_no_call_waits_for_a_process_that_reads_nothing(obedient):
    large = bytes(range(256)) * 80_000
    with encoding(obedient) as orders:
        process = orders.process()
        assert process.nice() > psutil.Process().nice()
        process.suspend()
        orders.start(large, large)
        assert orders.encoder.take_outcomes() == []
        process.resume()
        assert orders.wait(2) == [large * 2] * 2

        process.suspend()
        orders.start(large, large)
    assert not process.is_running()


@pytest.mark.slow
def test_a_busy_process_ends_with_its_socket(obedient, caplog):
    with encoding(obedient) as orders:
        _, connection = orders.encoder._process
        process = orders.process()
        orders.start(b"linger")
        wait_until(lambda: "lingering" in caplog.text)
        with orders.encoder._lock:  # so the handle cannot kill it
            connection.shutdown(socket.SHUT_RDWR)
            wait_until(lambda: has_ended(process))


@pytest.mark.slow
def test_a_tower_that_cannot_load_names_the_way_out(obedient):
    (obedient / "refuse").touch()
    problem = "the disk is gone; pass --language-model-only"
    with pytest.raises(ConfigError, match=problem), encoding(obedient):
        pass


def test_an_answer_that_is_cut_off_is_not_taken_for_a_whole_one():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        send_answer(theirs, Answer(Kind.DONE, b"features"))
        whole = ours.recv(100)
        theirs.sendall(whole + whole[:-1])
        theirs.close()
        assert receive_answer(ours) == (Kind.DONE, b"features")
        with pytest.raises(ConnectionResetError):
            receive_answer(ours)


@pytest.mark.slow
def test_a_core_with_ranks_needs_no_torch():
    script = "import sys, runtime.core.startup; assert not {'torch', 'transformers', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
