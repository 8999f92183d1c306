"""int8 KV in real runners of every kind of model: close to float32, and a hit has the bits of a miss, from any tier."""

import json
import socket
from contextlib import ExitStack, closing
from functools import cache

import numpy as np
import pytest
import torch

from radix import Breakpoint
from radix.tiers.rate import Rate
from runtime import simulate
from runtime.analysis.inspection import inspect_model
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.model.config import ModelConfig
from runtime.parallel.coordinator import Coordinator
from tests.support.driver import Driver, random_prompt
from tests.support.engine import running
from tests.support.families import CASES, GEMMA4, QWEN3_5, WINDOW, changed, write_case
from tests.support.models import make_config

PROMPT = random_prompt(2 * WINDOW + 12)
SEEDED = {"temperature": 0.9, "seed": 5, "max_new_tokens": 3}
TOKENWISE = {"attention_backend": "torch", "enable_deterministic_inference": True}
CAPACITY = 1600
MODELS = {
    "dense": CASES["qwen2"],
    "two-sizes": CASES["gemma4-small"],  # with windows and shared KV
    "sinks": CASES["gpt_oss"],
    "all-slide": CASES["mistral-window"],
    "recurrent": CASES["qwen3_5_text-yarn"],
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_case(tmp_path_factory.mktemp(name), MODELS[name]))


def config(**flags):
    sizes = {"max_total_tokens": CAPACITY, "context_length": 100, "max_running_requests": 2, "threads": 1}
    return Config(**{"device": "cpu", "kv_cache_dtype": "int8"} | sizes | flags)


def scores(runner):
    return np.array([each.logprob for each in Driver(runner).generate(PROMPT, score_from=1, max_new_tokens=0).scores])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [*((name, {}) for name in MODELS), ("two-sizes", TOKENWISE), ("recurrent", TOKENWISE)], ids=str
)
def test_logprobs_are_close_to_those_of_float32_and_a_hit_gives_the_bits_of_a_miss(folder_of, name, flags):
    """Random models differ widely in how much any rounding moves them. With int8 it is about 3 times bfloat16's."""
    runner = load_runner(config(**flags), folder_of(name))
    exact, rounded = (
        scores(load_runner(config(attention_backend="torch", kv_cache_dtype=dtype), folder_of(name)))
        for dtype in ("float32", "bfloat16")
    )
    assert runner.pool.dtype == torch.int8
    assert abs(scores(runner) - exact).mean() < 6 * abs(rounded - exact).mean()

    cold = Driver(runner).generate(PROMPT, **SEEDED)
    driver = Driver(runner, poisons=True, step_tokens=7)
    driver.generate(PROMPT[: WINDOW + 5], max_new_tokens=0)
    warm = driver.generate(PROMPT, **SEEDED)
    assert (warm.cached, warm.reason, warm) == (WINDOW + 5, "length", cold)


def test_a_recurrent_state_is_not_quantized(tmp_path):
    """The first layer comes before any attention, so its state must have the bits that it has in a pool of float32."""
    folder = write_case(tmp_path, QWEN3_5)
    states = []
    for dtype in "int8", "float32":
        runner = load_runner(config(attention_backend="torch", kv_cache_dtype=dtype), folder)
        driver = Driver(runner)
        driver.generate(PROMPT[:9], max_new_tokens=0)
        cells = runner.pool[:, driver.steps[0].bindings[0].state].flatten(0, 1).view(torch.float32)
        heads = runner.model.config.decoder.blocks[0].mixer.heads
        matrix = cells.flatten()[: heads.num_value * heads.key_size * heads.value_size]
        inputs = cells[heads.matrix_cells(cells[0].nbytes) :].flatten()[: (heads.conv_width - 1) * heads.conv_channels]
        states.append(torch.cat([matrix, inputs]))
    assert torch.equal(*states)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [("recurrent", {}), ("dense", {"tp_size": 2}), ("two-sizes", {"pp_size": 2})],
    ids=str,
)
def test_kv_comes_back_from_the_disk_after_a_restart(folder_of, name, layout, tmp_path, monkeypatch):
    monkeypatch.setattr(Rate, "add", lambda *_: None)  # or so small a model might recompute
    folder = folder_of(name)
    one = load_runner(config(), folder)
    front, core = socket.socketpair()
    with front, core, ExitStack() as stack:
        runner = one
        if layout:
            runner = stack.enter_context(closing(Coordinator(config(**layout), folder, core)))
            runner.pool = torch.empty(0)  # for the driver to spoil; the real ones are out of its reach
            assert abs(scores(runner) - scores(one)).mean() < 0.01
        with running(folder, runner, cache_dir=str(tmp_path)) as server:
            _, cold = server.ask(PROMPT, [Breakpoint(48)])
        spoiled = runner.mover.buffer(1)
        spoiled[:] = 255
        runner.mover.load(np.arange(CAPACITY, dtype=np.int32), spoiled, np.zeros(CAPACITY, np.int32))
        with running(folder, runner, cache_dir=str(tmp_path)) as server:
            read, warm = server.ask(PROMPT, [Breakpoint(48)])
    assert warm == cold and read.loaded_tokens["disk"] >= 48


@pytest.mark.parametrize(
    "case",
    [
        *(changed(CASES["qwen2"], head_dim=size) for size in (64, 128)),
        changed(QWEN3_5, head_dim=256),
        changed(GEMMA4, head_dim=256, global_head_dim=512),
    ],
    ids=["64", "128", "recurrent", "two-sizes"],
)
def test_a_token_takes_17_of_32_bytes(tmp_path, case):
    (tmp_path / "config.json").write_text(json.dumps(case.config))
    model = ModelConfig.load(tmp_path)
    assert model.kv_bytes_per_token("int8") * 32 == model.kv_bytes_per_token("float16") * 17


@pytest.mark.parametrize("name", ["int8", "fp8", "fp8_e4m3", "fp8_e5m2"])
def test_inspect_and_simulate_count_int8_under_each_of_its_names(tmp_path, name):
    make_config(tmp_path)
    token_bytes = 2 * 2 * (2 * 64 + 8)  # layers, heads
    report = inspect_model(config(model_path=str(tmp_path), load_format="dummy", kv_cache_dtype=name))
    replay = simulate([PROMPT], "1GB", model=str(tmp_path), kv_cache_dtype=name)
    assert (report.kv_dtype, report.kv_bytes_per_token) == ("int8", token_bytes)
    assert replay.rows[0].capacity == 10**9 // token_bytes
    for notes in report.notes, replay.notes:
        assert any(f"{name} selects int8" in note for note in notes) == (name != "int8")


def test_simulate_refuses_a_type_that_it_cannot_apply(tiny_model):
    with pytest.raises(ConfigError, match="needs --model"):
        simulate([PROMPT], 1000, kv_cache_dtype="int8")
    with pytest.raises(ConfigError, match=r"must be one of .*int8"):
        simulate([PROMPT], 1000, model=str(tiny_model), kv_cache_dtype="int4")


def test_a_server_says_once_that_fp8_selects_int8(tiny_model, caplog):
    runner = load_runner(config(attention_backend="torch", kv_cache_dtype="fp8"), tiny_model)
    with running(tiny_model, runner, kv_cache_dtype="fp8") as server:
        assert server.service.info.kv_dtype == "int8"
    assert caplog.text.count("fp8 selects int8") == 1
