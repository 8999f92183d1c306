"""Constrained output through the runner. The model is random, so whatever order there is comes from the mask."""

import json
import re
from functools import partial

import jsonschema
import pytest
from tokenizers import Tokenizer

from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.prompt.grammars.constraints import with_bans
from tests.support.driver import Driver, grammar_of, random_prompt
from tests.support.models import EOS, VOCAB_SIZE, make_checkpoint, make_config

PATTERN = r"[a-z]{20}-[0-9]{12}é"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2, 30]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Its vocabulary is padded beyond the tokenizer's, as Qwen's is, and not to a whole byte of mask."""
    folder = make_checkpoint(tmp_path_factory.mktemp("padded"), vocab_size=VOCAB_SIZE + 43, eos_token_id=[EOS, 0])
    return partial(Driver, load_runner(Config(device="cpu", max_total_tokens=2048), folder), folder)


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


def test_rows_follow_their_own_grammars_and_a_free_row_is_untouched(driver, text):
    grammars = grammar_of("regex", PATTERN), grammar_of("json_schema", SCHEMA), None
    jobs = [job(grammar, seed) for seed in range(4) for grammar in grammars]
    outcomes = driver(max_rows=4, steps_in_flight=2).batch(jobs)
    assert all(re.fullmatch(PATTERN, text(outcome)) for outcome in outcomes[0::3])
    for outcome in outcomes[1::3]:
        jsonschema.validate(json.loads(text(outcome)), SCHEMA)
    assert outcomes[2::3] == driver().batch(jobs[2::3])


@pytest.mark.parametrize("control", ["<|im_end|>", "<|im_start|>"])
def test_forced_text_that_spells_a_control_token_stays_text(driver, text, control):
    grammars = grammar_of("regex", re.escape(f"{control}a{control}")), grammar_of("json_schema", {"const": control})
    by_regex, by_schema = driver().batch([job(grammar) for grammar in grammars])
    assert (text(by_regex), json.loads(text(by_schema))) == (f"{control}a{control}", control)


@pytest.mark.slow
def test_a_retracted_request_resumes_its_grammar_where_it_was(driver):
    jobs = [job(grammar_of("regex", PATTERN), seed) for seed in (1, 2)]
    undisturbed = driver().batch(jobs)
    for capacity, step_tokens in (41, 3), (47, 512):
        outcomes = driver(capacity=capacity, context_length=41, step_tokens=step_tokens).batch(jobs)
        assert outcomes == undisturbed
        assert outcomes[1].retractions


def test_a_complete_grammar_ends_the_output_whatever_the_minimum_and_the_bias(driver, text):
    prompt, params = job(grammar_of("regex", "yes"), min_new_tokens=50, logit_bias=((EOS, -100), (0, -100)))
    assert text(driver().generate(prompt, **params)) == "yes"


@pytest.mark.slow
def test_wide_grammars_run_to_their_end(driver, text):
    """Each is beyond one of llguidance's default limits."""
    few = {f"p{i}": {"type": "boolean"} for i in range(5)}
    choices = [{"type": "object", "properties": few | {f"v{i}": {"const": i}}} for i in range(300)]
    schema = {"anyOf": [choice | {"additionalProperties": False} for choice in choices]}
    words = [f"w{i}" for i in range(3000)]
    ebnf = "root ::= " + " | ".join(f'"{word}" tail' for word in words) + '\ntail ::= "(" tail ")" | "!"'
    jobs = [
        job(grammar_of("json_schema", schema), max_new_tokens=200),
        job(grammar_of("ebnf", ebnf), max_new_tokens=200),
        job(grammar_of("regex", r"(\w+\s?){50,200}\."), max_new_tokens=200),
    ]
    objects, word, sentence = driver().batch(jobs)
    jsonschema.validate(json.loads(text(objects)), schema)
    assert text(word).rstrip("()!") in words
    assert sentence.reason == "length" or (len(text(sentence)) > 50 and text(sentence).endswith("."))


def chain_of_arrays(depth):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(depth)}
    return {"$defs": links | {f"d{depth}": {"type": "string"}}, "$ref": "#/$defs/d0"}


@pytest.mark.slow
def test_a_grammar_that_fails_or_crashes_llguidance_ends_only_its_own_request_with_the_cause(driver, text):
    cases = {
        "cannot be enforced": grammar_of("ebnf", "start: undefined"),
        "nested too deeply": grammar_of("json_schema", chain_of_arrays(50_000)),  # it overflows the stack
        "partway": grammar_of("ebnf", 'start: "ab" dead\ndead: dead "c"'),
    }
    healthy, *failed = driver().batch([job(grammar) for grammar in (grammar_of("regex", "ok"), *cases.values())])
    assert text(healthy) == "ok"
    for cause, outcome in zip(cases, failed, strict=True):
        assert outcome.reason == "invalid" and cause in outcome.message


@pytest.mark.slow
def test_a_grammar_that_takes_too_long_is_stopped(driver):
    rules = [f'r{i} ::= "a" r{i + 1}' for i in range(100_000)]  # the converter is quadratic in this
    (outcome,) = driver().batch([job(grammar_of("ebnf", "\n".join(["root ::= r0", *rules, 'r100000 ::= "b"'])))])
    assert outcome.reason == "invalid" and "took over 10 s" in outcome.message


def test_without_a_tokenizer_a_grammar_is_an_error(tmp_path):
    make_config(tmp_path)
    runner = load_runner(Config(device="cpu", load_format="dummy", max_total_tokens=256), tmp_path)
    (outcome,) = Driver(runner, tmp_path).batch([job(grammar_of("regex", "ok"))])
    assert outcome.reason == "error" and "tokenizer.json" in outcome.message


def test_a_tokenizer_with_more_ids_than_the_model_still_constrains(tmp_path, text):
    make_checkpoint(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    runner = load_runner(Config(device="cpu", max_total_tokens=256), tmp_path)
    jobs = [job(grammar_of("regex", "ok")), job(grammar_of("ebnf", "start: <image>"))]
    plain, impossible = Driver(runner, tmp_path).batch(jobs)
    assert text(plain) == "ok"
    assert impossible.reason == "invalid" and "cannot generate" in impossible.message


@pytest.mark.slow
def test_bad_words_hold_with_steps_in_flight(driver, text):
    grammar = with_bans(grammar_of("regex", "[xy ]{40}"), ["xx", "y y"], [])
    jobs = [job(each, seed) for seed in range(3) for each in (grammar, None)]
    outcomes = driver(max_rows=4, steps_in_flight=2).batch(jobs)
    assert not any(re.search("xx|y y", text(outcome)) for outcome in outcomes[0::2])
    assert outcomes == driver().batch(jobs)
