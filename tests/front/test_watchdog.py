"""A core or a rank that is stuck but alive is found, located and ended; nothing else is taken for one."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from runtime import Engine, EngineError
from runtime.front.watchdog import Watchdog
from tests.support.cluster import endless, wait_for_load
from tests.support.faults import freezable_environment, freeze, has_ended, unstamped
from tests.support.server import LiveServer, ScriptedRunner, server_process, wait_until

QUICK_START = "--device", "cpu", "--attention-backend", "torch", "--threads", 1


def pings_until_stuck(num_answered, stall_s=0.0):
    """Counts the pings of a watchdog whose first few are answered, each after its event loop has stalled."""

    async def watch():
        loop, is_stuck, pings = asyncio.get_running_loop(), asyncio.Event(), []

        def ping():
            pings.append(None)
            if len(pings) <= num_answered:
                loop.call_soon(time.sleep, stall_s)
                loop.call_later(0.003, watchdog.note_message)  # the next tick comes first

        watchdog = Watchdog(0.02, ping, is_stuck.set)
        await is_stuck.wait()
        return len(pings)

    return asyncio.run(watch())


def test_only_a_ping_that_gets_no_answer_trips_it():
    assert (pings_until_stuck(0), pings_until_stuck(20)) == (1, 21)


def test_a_stall_of_the_front_or_the_machine_is_not_held_against_the_core():
    assert pings_until_stuck(3, stall_s=0.1) == 4


def test_a_stuck_step_fails_health_and_every_request(tiny_model, caplog):
    runner, release = ScriptedRunner(), threading.Event()
    launch = runner.launch
    runner.launch = lambda step: release.wait() and launch(step)
    with LiveServer(runner, model=tiny_model, watchdog_timeout=0.5) as server:
        reply = server.http.post("/generate", json={"text": "a"})
        assert reply.status_code == 503 and "was stuck" in reply.text
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/generate", json={"text": "a"}).status_code == 503
        release.set()
    assert "core is stuck: no answer for 0.5 s" in caplog.text


@pytest.mark.slow
def test_a_long_load_a_long_prefill_and_idleness_do_not_trip_it(tiny_model):
    class SlowToLoad(ScriptedRunner):
        load_s = 3

        def __getattribute__(self, name):
            if name == "info":
                time.sleep(self.load_s)
                self.load_s = 0
            return super().__getattribute__(name)

    runner = SlowToLoad(step_tokens=4)
    runner.step_s = 0.03  # a prefill sends the front nothing until it is over
    with LiveServer(runner, model=tiny_model, watchdog_timeout=2) as server:
        body = {"input_ids": [5] * 400, "sampling_params": {"max_new_tokens": 1}}
        assert server.http.post("/generate", json=body).status_code == 200
        time.sleep(3)
        assert server.http.get("/health").status_code == 200


@contextmanager
def watched(model, folder, *flags):
    """Yields a client, the server's descendants, and a function that waits for the end and returns the log."""
    flags = "--model", model, "--watchdog-timeout", 4, *QUICK_START, *flags
    with (
        (folder / "log").open("w") as stderr,
        server_process(*flags, stderr=stderr, env=freezable_environment(folder)) as (server, url),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        family = psutil.Process(server.pid).children(recursive=True)

        def last_words(hurry=True):
            wait_until(lambda: http.get("/health").status_code == 503)
            if hurry:  # or it goes on failing health checks for some seconds
                server.terminate()
            assert server.wait(60) == 1
            wait_until(lambda: all(map(has_ended, family)))
            log = (folder / "log").read_text()
            (error,) = unstamped(log)
            assert error.startswith("radixserve: error: the engine was stuck") and log.endswith(error + "\n")
            return log

        try:
            yield http, sorted(family, key=lambda each: each.cmdline()[4]), last_words
        finally:
            for process in family:
                if not has_ended(process):
                    process.kill()


@pytest.mark.slow
def test_a_core_that_holds_the_interpreter_lock_is_located(tiny_model, tmp_path):
    with watched(tiny_model, tmp_path, "--log-level", "ERROR") as (http, (core,), last_words):
        with http.stream("POST", "/generate", json=endless(5, stream=True)) as response:
            lines = response.iter_lines()
            next(lines)
            freeze(core)
            assert any("was stuck" in line for line in lines)
        log = last_words()
    assert f"core (process {core.pid}) is" in log and "in deadlock_in_native_code" in log and " INFO " not in log


@pytest.mark.slow
def test_a_stopped_rank_is_told_from_the_one_that_waits_for_it(tiny_model, tmp_path):
    with watched(tiny_model, tmp_path, "--tp-size", 2) as (http, (_, first, second), last_words):
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(http.post, "/generate", json=endless(5))
            wait_for_load(http, 1)
            second.suspend()
            assert reply.result().status_code == 503
        log = last_words()
    assert f"rank 1 (process {second.pid}) is stopped, at:" in log
    assert f"rank 0 (process {first.pid}) is stopped" not in log and f"rank 0 (process {first.pid}) is" in log


@pytest.mark.slow
def test_a_rank_that_freezes_while_idle_is_found_too(tiny_model, tmp_path):
    with watched(tiny_model, tmp_path, "--pp-size", 2) as (_, (_, first, _), last_words):
        freeze(first)
        reports = last_words(hurry=False).split("ERROR core: rank ")
    assert [report[0] for report in reports if "deadlock_in_native_code" in report] == ["0"]


@pytest.mark.slow
def test_an_engine_raises_and_its_program_lives_on(tiny_model, caplog):
    with Engine(tiny_model, watchdog_timeout=2, device="cpu", attention_backend="torch", threads=1) as engine:
        core = psutil.Process(engine._service._link._process.pid)
        core.send_signal(signal.SIGSTOP)
        with pytest.raises(EngineError, match="was stuck"):
            engine.generate("a")
        wait_until(lambda: has_ended(core))  # with no shutdown
    assert f"core (process {core.pid}) is stopped, at:" in caplog.text and "core/startup.py" in caplog.text
