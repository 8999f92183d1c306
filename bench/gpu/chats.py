"""Many chats at once, with everything on the clock: through `Engine`, and on `transformers`' continuous batching."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from bench.gpu.card import Card, Figures
from bench.gpu.models import Setup, random_tokens
from bench.gpu.shapes import Shapes
from runtime import Engine

Generate: TypeAlias = Callable[[list[int], int], list[int]]  # (prompt, number of new tokens) -> the greedy output

_NUM_SYSTEM_PROMPTS = 4


def on_engine(setup: Setup, shapes: Shapes, card: Card) -> Figures:
    """It makes no drafts: greedy output of random weights can loop, which would flatter them."""
    flags = {"load_format": "dummy", "speculative_algorithm": "none", "attention_backend": "triton"}
    with setup.folder() as folder, Engine(str(folder), device=card.device.type, **flags) as engine:

        def generate(prompt: list[int], count: int) -> list[int]:
            params = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
            return list(engine.generate(input_ids=prompt, sampling_params=params)["output_ids"])

        return _time_chats(generate, shapes)


def on_transformers(shapes: Shapes, use_flash: bool, card: Card) -> Figures:
    from bench.gpu.transformers_peer import serving  # it takes seconds to import

    with serving(shapes.llama, card, shapes.batch, use_flash) as (generate, description):
        return _time_chats(generate, shapes) | description


def _time_chats(generate: Generate, shapes: Shapes) -> Figures:
    _run_chats(generate, shapes, num_turns=1, seed=1)  # a warm-up on other text
    start = time.perf_counter()
    num_tokens = _run_chats(generate, shapes, shapes.chat_turns, seed=0)
    seconds = time.perf_counter() - start
    return {"chats_s": seconds, "tokens_per_s": num_tokens / seconds}


def _run_chats(generate: Generate, shapes: Shapes, num_turns: int, seed: int) -> int:
    """Each chat sends its whole history when its answer is in. Return the number of output tokens."""

    def chat(index: int) -> int:
        history = random_tokens(shapes.llama, shapes.prompt // 4, seed, 0, index % _NUM_SYSTEM_PROMPTS)
        generator = np.random.default_rng([seed, 1, index])
        lengths = generator.integers(shapes.reply, 3 * shapes.reply, (num_turns, 2), endpoint=True)
        for turn, (question, answer) in enumerate(lengths.tolist()):
            history += random_tokens(shapes.llama, question, seed, 2 + turn, index)
            output = generate(history, answer)
            assert len(output) == answer, f"asked for {answer} tokens, got {len(output)}"
            history += output
        return int(lengths[:, 1].sum())

    with ThreadPoolExecutor(shapes.batch) as threads:
        return sum(threads.map(chat, range(shapes.batch)))
