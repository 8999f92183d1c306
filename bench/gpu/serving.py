"""Whole models, through `Engine`: with the front, the socket, the scheduler and sampling all on the clock."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from bench.gpu.models import dummy_engine
from runtime import Engine

Generate = Callable[[list[int], int], list[int]]  # (prompt, number of new tokens) -> the greedy output
Output = list[Any]  # the logprob and the id of each sampled token

NUM_CHATS = 64
NUM_TURNS = 4
NUM_SYSTEM_PROMPTS = 4
SYSTEM_TOKENS = 1024
MESSAGE_TOKENS = 64, 192  # the range of a question's length, and of an answer's
LOGPROB_TOLERANCE = 0.15


def random_tokens(count: int, *seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(1000, 100_000, count).tolist()


def _run_chats(generate: Generate, num_turns: int, seed: int) -> float:
    """Output tokens per second. All chats run at once, and each sends its whole history when its answer is in."""

    def chat(index: int) -> int:
        history = random_tokens(SYSTEM_TOKENS, seed, 0, index % NUM_SYSTEM_PROMPTS)
        lengths = np.random.default_rng([seed, 1, index]).integers(*MESSAGE_TOKENS, (num_turns, 2), endpoint=True)
        for turn, (question, answer) in enumerate(lengths.tolist()):
            history += random_tokens(question, seed, 2 + turn, index)
            output = generate(history, answer)
            assert len(output) == answer, f"asked for {answer} tokens, got {len(output)}"
            history += output
        return int(lengths[:, 1].sum())

    with ThreadPoolExecutor(NUM_CHATS) as threads:
        start = time.perf_counter()
        num_tokens = sum(threads.map(chat, range(NUM_CHATS)))
        return num_tokens / (time.perf_counter() - start)


def chat_throughput(generate: Generate) -> float:
    _run_chats(generate, 1, seed=1)  # a warm-up on other text
    return _run_chats(generate, NUM_TURNS, seed=0)


def _greedy(count: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}


def _seconds_per_token(generate: Generate) -> float:
    """The decode time of one sequence, from 128 to 384 tokens of context. The time of the prefill is subtracted."""

    def seconds(count: int, seed: int) -> float:
        prompt = random_tokens(128, count, seed)
        start = time.perf_counter()
        generate(prompt, count)
        return time.perf_counter() - start

    seconds(8, 0)  # a warm-up
    return median(seconds(257, seed) - seconds(1, seed) for seed in range(3)) / 256


def serve(shape: dict[str, Any], flags: dict[str, Any] | None = None) -> dict[str, float]:
    start = time.perf_counter()
    with dummy_engine(shape, **flags or {}) as engine:

        def generate(prompt: list[int], count: int) -> list[int]:
            return list(engine.generate(input_ids=prompt, sampling_params=_greedy(count))["output_ids"])

        return {
            "start_s": time.perf_counter() - start,
            "pool_tokens": engine.stats()["capacity"],
            "decode_ms": 1000 * _seconds_per_token(generate),
            "chat_tokens_per_s": chat_throughput(generate),
        }


def _sample(engine: Engine, prompts: list[list[int]], least_hit: int = 0) -> list[Output]:
    params = _greedy(12) | {"temperature": 0.8, "top_p": 0.9, "sampling_seed": 1}
    results = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    hit = min(result["meta_info"]["cached_tokens"] for result in results)
    require(hit >= least_hit, f"a prompt hit {hit} tokens instead of {least_hit}")
    return [[entry[:2] for entry in result["meta_info"]["output_token_logprobs"]] for result in results]


def _logprob_error(reference: Engine, prompt: list[int], output: Output) -> float:
    """Let the reference score the same tokens, and return the largest difference."""
    logprobs, tokens = zip(*output, strict=True)
    result = reference.generate(
        input_ids=[*prompt, *tokens], sampling_params=_greedy(0), return_logprob=True, logprob_start_len=0
    )
    expected = [entry[0] for entry in result["meta_info"]["input_token_logprobs"][-len(tokens) :]]
    return float(np.abs(np.subtract(expected, logprobs)).max())


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def check_model(shape: dict[str, Any], pool_tokens: int) -> dict[str, float]:
    """Graphs against eager steps, a hit against a miss, and the kernels against torch in float32."""
    prefix = random_tokens(1100, 0)
    prompts = [prefix + random_tokens(1 + 37 * index, index + 1) for index in range(5)]
    prompts.append(prefix[:9])
    start_engine = partial(dummy_engine, shape, max_total_tokens=pool_tokens)

    def run_deterministic(eager: bool) -> list[Output]:
        with start_engine(enable_deterministic_inference=True, disable_cuda_graph=eager) as engine:
            misses = _sample(engine, prompts)
            hits = [_sample(engine, [prompt], least_hit=len(prompt) - 1)[0] for prompt in prompts]
            require(hits == misses, "a hit differs from a miss")
            next_turn = prompts[0] + [token for _, token in misses[0]]
            continued = _sample(engine, [next_turn], least_hit=len(next_turn) - 1)
            engine.flush_cache()
            require(continued == _sample(engine, [next_turn]), "a hit on what decodes left differs from a miss")
            return misses

    def run_default() -> list[Output]:
        with start_engine() as engine:
            return _sample(engine, prompts)

    with ThreadPoolExecutor() as threads:  # the four engines start side by side, to save time
        replayed = threads.submit(run_deterministic, eager=False)
        eager = threads.submit(run_deterministic, eager=True)
        default = threads.submit(run_default)
        with start_engine(attention_backend="torch", dtype="float32") as reference:
            require(replayed.result() == eager.result(), "graphs differ from eager steps")
            errors = [
                _logprob_error(reference, prompt, output)
                for run in (replayed, default)
                for prompt, output in zip(prompts, run.result(), strict=True)
            ]
    error = float(np.max(errors))
    require(error < LOGPROB_TOLERANCE, f"a logprob differs from float32 by {error:.3f}")
    return {"logprob_error": error}
