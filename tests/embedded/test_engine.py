"""`runtime.Engine`, as a script or a notebook uses it."""

import _thread
import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import runtime
from runtime import ConfigError, Engine, EngineError, InvalidRequestError, PromptTooLongError
from runtime.protocols.markers import SCOPE_BETA
from tests.support.chats import HELLO, MARK, prose, text
from tests.support.server import ROOT, wait_until

GREEDY = {"temperature": 0, "max_new_tokens": 8}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model, max_total_tokens=np.int64(4096), min_cacheable_tokens=64, threads=1) as engine:
        yield engine


def test_the_public_names_exist():
    assert all(hasattr(runtime, name) for name in runtime.__all__) and not hasattr(runtime, "Service")


def test_a_second_call_hits_the_cache_until_it_is_flushed(engine):
    cold, warm = (engine.generate("Once upon a time", GREEDY) for _ in range(2))
    assert cold["output_ids"] == warm["output_ids"] and len(cold["output_ids"]) == 8
    assert (cold["meta_info"]["cached_tokens"], warm["meta_info"]["cached_tokens"] + 1) == (
        0,
        cold["meta_info"]["prompt_tokens"],
    )
    assert warm["meta_info"]["spec_verify_ct"] + warm["meta_info"]["spec_num_correct_drafts"] == 8
    assert "Once upon" in repr(engine.tree()) and "Once upon" not in repr(engine.tree("other"))
    engine.flush_cache()
    assert engine.stats()["free"] == 4096


def test_batches_streams_arrays_and_threads_agree(engine):
    prompts = np.arange(10, 22).reshape(4, 3)
    expected = [reply["output_ids"] for reply in engine.generate(input_ids=prompts, sampling_params=GREEDY)]

    def last_chunk(prompt):
        return list(engine.generate(None, GREEDY, prompt, stream=True))[-1]["output_ids"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(last_chunk, prompts)) == expected
    assert len(engine.generate("a", GREEDY | {"n": 3})) == 3


def test_it_works_under_a_running_event_loop(engine):
    async def cell():
        return engine.generate("a", GREEDY, return_logprob=True)

    assert len(asyncio.run(cell())["meta_info"]["output_token_logprobs"]) == 8


def test_messages_takes_the_keywords_of_the_sdk(engine):
    params = {"model": "m", "system": [text(prose(1), **MARK, scope="global")], "messages": HELLO, "max_tokens": 4}
    first = engine.messages(**params, tenant="a", betas=[SCOPE_BETA], extra_body={"temperature": 0})
    written = first["usage"]["cache_creation_input_tokens"]
    assert engine.probe(**params, tenant="b")["cache_read_input_tokens"] == 0 < written
    headers = {"Anthropic-Beta": SCOPE_BETA}
    start, *events = engine.messages(**params, tenant="b", extra_headers=headers, temperature=0, stream=True)
    assert start["message"]["usage"]["cache_read_input_tokens"] == written
    deltas = [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"]
    assert "".join(deltas) == first["content"][0]["text"]


def test_a_wrong_request_raises_at_the_call(engine):
    with pytest.raises(PromptTooLongError):
        engine.generate("!" * 9000, stream=True)
    for wrong in ({"max_tokens": 1}, {"temperature": float("nan")}, {"stop": object()}):
        with pytest.raises(InvalidRequestError):
            engine.generate("a", wrong)
    with pytest.raises(InvalidRequestError, match="tenant"):
        engine.generate("a", tenant=7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_tokens_total": 1}, "no keyword 'max_tokens_total'; did you mean 'max_total_tokens'"),
        ({"max_total_tokens": "many"}, "max_total_tokens: Expected `int | null`, got `str`"),
        ({"dtype": "int3"}, "dtype: 'int3' is not one of auto, float32"),
        ({"auto_cache": "10m"}, "auto_cache: '10m' is not one of 5m, 1h"),
        ({"ttl_scale": 0}, "--ttl-scale must be a positive number"),
        ({"max_queued_requests": -1}, "--max-queued-requests must be between 0"),
        ({"tenants": "no/such.toml"}, "cannot read the tenants file"),
        ({"model_path": "/no/such/folder"}, "/no/such/folder"),
    ],
)
def test_a_wrong_keyword_is_named_and_leaves_nothing_behind(flags, message):
    def loops():
        return [thread for thread in threading.enumerate() if thread.name == "radixserve"]

    before = loops(), psutil.Process().children()
    with pytest.raises(ConfigError, match=message):
        Engine(**flags)
    assert (loops(), psutil.Process().children()) == before


def test_an_interrupt_aborts_the_request_and_spares_the_engine(slow_engine):
    def interrupt():
        wait_until(lambda: slow_engine.stats()["running"])
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor() as pool:
        pool.submit(interrupt)
        slow_engine.generate("a", ENDLESS)
    wait_until(lambda: not slow_engine.stats()["running"])
    assert len(slow_engine.generate("a", GREEDY)["output_ids"]) == 8


@pytest.mark.parametrize("num_read", [0, 2])
def test_a_dropped_stream_is_aborted(slow_engine, num_read):
    gc.disable()
    try:
        stream = slow_engine.generate("a", ENDLESS, stream=True)
        for _ in range(num_read):
            next(stream)
        wait_until(lambda: slow_engine.stats()["running"])
        del stream
        wait_until(lambda: not slow_engine.stats()["running"])
    finally:
        gc.enable()


def test_a_shutdown_ends_calls_in_flight_and_refuses_later_ones(slow_engine):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(slow_engine.generate, "a", ENDLESS)
        stream = slow_engine.generate("b", ENDLESS, stream=True)
        wait_until(lambda: slow_engine.stats()["running"] == 2)
        slow_engine.shutdown()
    for call in (running.result, slow_engine.stats, lambda: list(stream)):
        with pytest.raises(EngineError):
            call()


@pytest.mark.slow
def test_a_script_needs_no_guard_no_torch_and_no_shutdown(tiny_model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import psutil, sys\n"
        "from runtime import Engine\n"
        f"engine = Engine({str(tiny_model)!r}, max_total_tokens=64, attention_backend='torch', threads=1)\n"
        "stream = engine.generate('a', stream=True)\n"
        "next(stream)\n"
        "print('torch' in sys.modules, *(child.pid for child in psutil.Process().children()))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True, cwd=ROOT)
    has_torch, core = done.stdout.split()
    assert (has_torch, psutil.pid_exists(int(core)), done.stderr) == ("False", False, "")
