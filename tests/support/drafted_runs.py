"""Runs jobs on a real runner with and without drafts. Outcomes are compared with ==, logprobs included."""

from tests.support.drafters import Oracle
from tests.support.driver import Driver, random_prompt
from tests.support.models import VOCAB_SIZE

PENALIZED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 5}


def oracle(jobs, outcomes, accuracy=0.7, lengths=(0, 1, 3, 8), seed=0):
    texts = [prompt + outcome.tokens for (prompt, _), outcome in zip(jobs, outcomes, strict=True)]
    return Oracle(texts, VOCAB_SIZE, accuracy, lengths, seed)


def count_drafted(driver):
    """How many drafted tokens were accepted, and how many rejected."""
    speculation = driver.scheduler.speculation
    return speculation.accepted_tokens, speculation.drafted_tokens - speculation.accepted_tokens


def assert_next_turns_hit_and_equal_cold_ones(driver, jobs, outcomes):
    """They read all the KV, and the last state, that the drafted steps have left in the tree."""
    turns = [
        (prompt + outcome.tokens + [7], {"max_new_tokens": 1})
        for (prompt, _), outcome in zip(jobs, outcomes, strict=True)
    ]
    warm = driver.batch(turns)
    driver.scheduler.check()
    assert all(outcome.cached >= len(prompt) - 2 for (prompt, _), outcome in zip(turns, warm, strict=True))
    assert warm == Driver(driver.runner).batch(turns)


def assert_drafts_change_nothing(runner, prompt_length=9, max_new_tokens=14, **options):
    """A short check, for runners that are slow or costly to start."""
    ways = {}, SEEDED | PENALIZED
    jobs = [
        (random_prompt(prompt_length, seed), way | {"max_new_tokens": max_new_tokens}) for seed, way in enumerate(ways)
    ]
    plain = Driver(runner).batch(jobs)
    driver = Driver(runner, drafter=oracle(jobs, plain, lengths=(2, 5)), **options)
    assert driver.batch(jobs) == plain
    assert all(count_drafted(driver))
    assert_next_turns_hit_and_equal_cold_ones(driver, jobs, plain)
