"""Whole models, through `Engine`: with the front, the socket, the scheduler and sampling all on the clock."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numpy as np

from bench.gpu.models import LLAMA_8B, QWEN_06B, dummy_engine
from runtime import Engine

Generate = Callable[[list[int], int], list[int]]  # (prompt, number of new tokens) -> the greedy output

NUM_CHATS, NUM_TURNS, NUM_SYSTEM_PROMPTS, SYSTEM_TOKENS = 64, 4, 4, 1024
MESSAGE_TOKENS = 64, 192  # the range of a question's length, and of an answer's


def _random_tokens(count: int, *seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(1000, 100_000, count).tolist()


def _run_chats(generate: Generate, num_turns: int, seed: int) -> float:
    """Output tokens per second. All chats run at once, and each sends its whole history when its answer is in."""

    def chat(index: int) -> int:
        history = _random_tokens(SYSTEM_TOKENS, seed, 0, index % NUM_SYSTEM_PROMPTS)
        lengths = np.random.default_rng([seed, 1, index]).integers(*MESSAGE_TOKENS, (num_turns, 2), endpoint=True)
        for turn, (question, answer) in enumerate(lengths.tolist()):
            history += _random_tokens(question, seed, 2 + turn, index)
            output = generate(history, answer)
            assert len(output) == answer, f"asked for {answer} tokens, got {len(output)}"
            history += output
        return int(lengths[:, 1].sum())

    with ThreadPoolExecutor(NUM_CHATS) as threads:
        start = time.perf_counter()
        return sum(threads.map(chat, range(NUM_CHATS))) / (time.perf_counter() - start)


def chat_throughput(generate: Generate) -> float:
    _run_chats(generate, 1, seed=1)  # a warm-up on other text
    return _run_chats(generate, NUM_TURNS, seed=0)


def _greedy(count: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}


def _seconds_per_token(generate: Generate) -> float:
    """Of one sequence, from 128 to 384 tokens of context. The time of the prefill is taken off."""

    def seconds(count: int, seed: int) -> float:
        prompt, start = _random_tokens(128, count, seed), time.perf_counter()
        generate(prompt, count)
        return time.perf_counter() - start

    seconds(8, 0)
    return median(seconds(257, seed) - seconds(1, seed) for seed in range(3)) / 256


def serve(deterministic: bool) -> dict[str, float]:
    start = time.perf_counter()
    with dummy_engine(LLAMA_8B, enable_deterministic_inference=deterministic) as engine:

        def generate(prompt: list[int], count: int) -> list[int]:
            return list(engine.generate(input_ids=prompt, sampling_params=_greedy(count))["output_ids"])

        return {
            "start_s": time.perf_counter() - start,
            "pool_tokens": engine.stats()["capacity"],
            "decode_ms": 1000 * _seconds_per_token(generate),
            "chat_tokens_per_s": chat_throughput(generate),
        }


def _logprobs(engine: Engine, prompts: list[list[int]]) -> list[Any]:
    params = _greedy(12) | {"temperature": 0.8, "top_p": 0.9, "sampling_seed": 1}
    results = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    return [[entry[:2] for entry in result["meta_info"]["output_token_logprobs"]] for result in results]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def check_model() -> dict[str, float]:
    """Qwen3-0.6B's shapes: graphs against eager, a hit against a miss, and the kernels against torch in float32."""
    prefix = _random_tokens(1100, 0)
    prompts = [prefix + _random_tokens(1 + 37 * index, index + 1) for index in range(5)] + [prefix[:9]]

    def deterministic(eager: bool) -> list[Any]:
        flags = {"enable_deterministic_inference": True, "disable_cuda_graph": eager, "max_total_tokens": 20_000}
        with dummy_engine(QWEN_06B, **flags) as engine:
            cold = _logprobs(engine, prompts)
            _require([_logprobs(engine, [prompt])[0] for prompt in prompts] == cold, "a hit differs from a miss")
            return cold

    def fast() -> list[Any]:
        with dummy_engine(QWEN_06B, max_total_tokens=20_000) as engine:
            return _logprobs(engine, prompts)

    with ThreadPoolExecutor() as threads:
        runs = threads.submit(deterministic, False), threads.submit(deterministic, True), threads.submit(fast)
        with dummy_engine(QWEN_06B, attention_backend="torch", dtype="float32", max_total_tokens=20_000) as reference:
            replayed, eager, default = (run.result() for run in runs)
            _require(replayed == eager, "graphs differ from eager steps")
            error = 0.0
            for prompt, output in zip(2 * prompts, replayed + default, strict=True):
                logprobs, tokens = zip(*output, strict=True)
                scored = reference.generate(
                    input_ids=[*prompt, *tokens], sampling_params=_greedy(0), return_logprob=True, logprob_start_len=0
                )["meta_info"]["input_token_logprobs"][-len(tokens) :]
                error = max(error, float(np.abs(np.subtract([entry[0] for entry in scored], logprobs)).max()))
    _require(error < 0.15, f"a logprob differs from float32 by {error:.3f}")
    return {"logprob_error": error}
