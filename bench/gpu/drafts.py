"""Drafts through `Engine`, beside `--speculative-algorithm none`.

Random weights copy nothing from a prompt. So a reply is asked for twice, and the second is drafted from the first.
That needs a reply that repeats exactly, so all of this runs in deterministic mode.
"""

import time
from functools import partial
from typing import Any

from bench.gpu.models import dummy_engine
from bench.gpu.serving import random_tokens, require
from runtime import Engine

Reply = dict[str, Any]

_start_engine = partial(dummy_engine, enable_deterministic_inference=True)


def _ask(engine: Engine, prompts: list[list[int]], count: int, **params: Any) -> list[Reply]:
    params = {"temperature": 1, "sampling_seed": 1, "max_new_tokens": count, "ignore_eos": True} | params
    return list(engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True, progress=False))


def _bits(replies: list[Reply]) -> list[Any]:
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


def _total(replies: list[Reply], field: str) -> int:
    return sum(reply["meta_info"][field] for reply in replies)


def _converse(engine: Engine, prompts: list[list[int]], count: int) -> list[Reply]:
    """Replies that are new, repeated in a batch, and repeated up to a banned token. Then a turn after each of those."""
    ask = partial(_ask, engine, count=count, repetition_penalty=1.1)
    firsts = ask(prompts)
    replies = firsts + ask(prompts)
    for index, (prompt, first) in enumerate(zip(prompts, firsts, strict=True)):
        banned = first["output_ids"][count // 2 + index]
        (parted,) = ask([prompt], logit_bias={str(banned): -100})
        history = prompt + parted["output_ids"]
        (next_turn,) = ask([history], count=2)
        require(next_turn["meta_info"]["cached_tokens"] == len(history) - 1, "a turn did not hit the reply before it")
        replies += [parted, next_turn]
    return replies


def check(shape: dict[str, Any], pool_tokens: int, lengths: tuple[int, ...], count: int) -> dict[str, int]:
    """The same tokens and logprobs, bit for bit, with right and wrong drafts."""
    prompts = [random_tokens(length, length) for length in lengths]
    replies = {}
    for algorithm in "none", "auto":
        with _start_engine(shape, speculative_algorithm=algorithm, max_total_tokens=pool_tokens) as engine:
            replies[algorithm] = _converse(engine, prompts, count)
    require(_bits(replies["auto"]) == _bits(replies["none"]), "drafts have changed a token or a logprob")
    accepted = _total(replies["auto"], "spec_num_correct_drafts")
    rejected = _total(replies["auto"], "spec_num_proposed_drafts") - accepted
    require(accepted > 0 and rejected > 0, f"{accepted} drafted tokens were accepted and {rejected} rejected")
    return {"accepted": accepted, "rejected": rejected}


def decode(shape: dict[str, Any], algorithm: str, count: int) -> dict[str, float]:
    """The time of a token at batch 1, in a new reply and in the same reply again. The prompt is a hit in both."""
    figures = {}
    with _start_engine(shape, speculative_algorithm=algorithm) as engine:
        for _ in range(2):  # a warm-up on other text
            _ask(engine, [random_tokens(128, 0)], count // 4)
        prompt = random_tokens(128, 1)
        _ask(engine, [prompt], 1)
        for name in "new", "repeated":
            start = time.perf_counter()
            replies = _ask(engine, [prompt], count)
            figures[f"{name}_ms"] = 1000 * (time.perf_counter() - start) / count
            figures[f"{name}_tokens_per_step"] = count / _total(replies, "spec_verify_ct")
    return figures
