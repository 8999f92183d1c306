"""Constrained output through the runner. The model is random, so whatever order there is comes from the mask."""

import json
import re

import jsonschema
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from runtime.config import Config
from runtime.execution.loading import load_runner
from tests.support.driver import Driver, random_prompt
from tests.support.models import EOS, VOCAB_SIZE, make_checkpoint, make_config

PATTERN = r"[a-z]{20}-[0-9]{12}é"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2, 30]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Its vocabulary is padded beyond the tokenizer's, as Qwen's is, and not to a whole byte of mask."""
    folder = make_checkpoint(tmp_path_factory.mktemp("padded"), vocab_size=VOCAB_SIZE + 43, eos_token_id=[EOS, 0])
    return load_runner(Config(device="cpu", max_total_tokens=1024), folder)


@pytest.fixture(scope="module")
def text(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    def text(outcome):
        assert outcome.reason == "stop" and max(outcome.tokens) < VOCAB_SIZE
        return tokenizer.decode(outcome.tokens[:-1], skip_special_tokens=False)

    return text


def job(grammar, seed=0, **params):
    defaults = {"temperature": 1, "max_new_tokens": 60, "stop_token_ids": frozenset({EOS, 0})}
    return random_prompt(5, seed), defaults | {"grammar": grammar, "seed": seed} | params


def test_rows_follow_their_own_grammars_and_a_free_row_is_untouched(runner, text):
    schema = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
    jobs = [
        job(grammar, seed) for seed in range(4) for grammar in (LLMatcher.grammar_from_regex(PATTERN), schema, None)
    ]
    outcomes = Driver(runner, max_rows=4, steps_in_flight=2).batch(jobs)
    assert all(re.fullmatch(PATTERN, text(outcome)) for outcome in outcomes[0::3])
    for outcome in outcomes[1::3]:
        jsonschema.validate(json.loads(text(outcome)), SCHEMA)
    assert outcomes[2::3] == Driver(runner).batch(jobs[2::3])


@pytest.mark.parametrize("step_tokens", [3, 512])
def test_a_retracted_request_resumes_its_grammar_where_it_was(runner, step_tokens):
    jobs = [job(LLMatcher.grammar_from_regex(PATTERN), seed) for seed in (1, 2)]
    undisturbed = Driver(runner).batch(jobs)
    for capacity in (41, 44, 47):
        outcomes = Driver(runner, capacity=capacity, context_length=41, step_tokens=step_tokens).batch(jobs)
        assert outcomes == undisturbed
        assert outcomes[1].retractions


def test_a_complete_grammar_ends_the_output_whatever_the_minimum_and_the_bias(runner, text):
    prompt, params = job(LLMatcher.grammar_from_regex("yes"), min_new_tokens=50, logit_bias=((EOS, -100), (0, -100)))
    assert text(Driver(runner).generate(prompt, **params)) == "yes"


def test_a_grammar_that_fails_ends_only_its_own_request(runner, text):
    broken, healthy = Driver(runner).batch([job("start: undefined"), job(LLMatcher.grammar_from_regex("ok"))])
    assert (text(broken), text(healthy)) == ("", "ok")


def test_without_a_tokenizer_a_grammar_ends_its_request_and_is_logged(tmp_path, caplog):
    make_config(tmp_path)
    runner = load_runner(Config(device="cpu", load_format="dummy", max_total_tokens=256), tmp_path)
    assert Driver(runner).batch([job(LLMatcher.grammar_from_regex("ok"))])[0].tokens == [EOS]
    assert "tokenizer.json" in caplog.text
