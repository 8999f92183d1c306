"""A request whose numbers overflow fails by itself, and leaves nothing in the cache."""

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from radix import Scope
from runtime.config import Config
from runtime.execution.loading import load_runner
from tests.support.drafters import Oracle
from tests.support.driver import Driver, random_prompt
from tests.support.models import make_checkpoint
from tests.support.server import LiveServer

LOUD = 1  # a token that `random_prompt` never gives


@pytest.fixture(scope="module", params=["k_proj", "v_proj"])
def folder(request, tmp_path_factory):
    """Only the loud token has anything in the first dimension, from which the first layer makes a huge key or value."""
    folder = make_checkpoint(tmp_path_factory.mktemp("loud"))
    weights = load_file(folder / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = 0
    embedding[LOUD, 0] = 10
    weights[f"model.layers.0.self_attn.{request.param}.weight"][0, 0] = 60_000
    save_file(weights, folder / "model.safetensors")
    return folder


def load(folder, **flags):
    return load_runner(Config(device="cpu", max_total_tokens=512, threads=1, **flags), folder)


@pytest.mark.parametrize("params", [{}, {"max_new_tokens": 0}, {"score_from": 1}], ids=["sampled", "warming", "scored"])
@pytest.mark.parametrize(("position", "kept"), [(3, 0), (20, 16), (39, 32)])
def test_an_overflow_in_the_prompt_fails_it_and_only_the_chunks_before_are_kept(folder, params, position, kept):
    prompt = random_prompt(40)
    prompt[position] = LOUD
    driver = Driver(load(folder), step_tokens=16, steps_in_flight=2)
    outcome = driver.generate(prompt, **params)
    assert (outcome.reason, outcome.tokens) == ("non_finite", [])
    assert "--kv-cache-dtype bfloat16" in outcome.message
    slots = driver.scheduler.cache.peek(prompt, Scope("t")).slots
    assert len(slots) == kept and driver.runner.pool[:, torch.tensor(slots)].isfinite().all()


def test_an_overflow_in_a_reply_changes_no_bit_of_the_others(folder):
    runner = load(folder)
    calm = random_prompt(9), {"logit_bias": ((LOUD, -100),)}
    loud = random_prompt(9), {"logit_bias": ((LOUD, 100),)}
    failed, neighbour = Driver(runner, steps_in_flight=2).batch([loud, calm])
    assert (failed.reason, failed.tokens) == ("non_finite", [LOUD])
    assert neighbour.reason == "length" and [neighbour] == Driver(runner).batch([calm])


def test_an_overflow_in_a_wrong_draft_changes_no_bit_of_the_reply(folder):
    runner = load(folder)
    prompt, params = random_prompt(9), {"logit_bias": ((LOUD, -100),), "max_new_tokens": 6}
    plain = Driver(runner).generate(prompt, **params)
    driver = Driver(runner, drafter=Oracle([[*prompt, *plain.tokens[:2], LOUD]], vocab=512))
    assert driver.generate(prompt, **params) == plain
    assert any(LOUD in step.tokens for step in driver.steps)


def test_the_flag_that_is_named_helps(folder):
    assert Driver(load(folder, kv_cache_dtype="bfloat16")).generate([5, LOUD, 7]).reason == "length"


def test_the_sdk_gets_a_500_that_it_does_not_retry(folder, caplog):
    with (
        LiveServer(load(folder), model=folder) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as sdk,
    ):
        with pytest.raises(openai.InternalServerError, match="--kv-cache-dtype") as caught:
            sdk.completions.create(model="m", prompt=[5, LOUD, 7])
        assert caught.value.status_code == 500
        assert sdk.completions.create(model="m", prompt=[5, 7], max_tokens=1).usage.completion_tokens == 1
    assert caplog.text.count("--kv-cache-dtype") == 1
