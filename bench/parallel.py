"""Parallel layouts beside one rank: accuracy, exactness of hits, memory, speed, and how soon a death is noticed.

python -m bench.parallel [--model-path NAME] [--device cpu] [--layouts 1x2 3x1]
"""

import random
import time
from contextlib import suppress
from typing import Any

import psutil
import tyro
from rich.console import Console
from rich.table import Table

from runtime import Engine
from runtime.config import DEFAULT_MODEL
from runtime.errors import EngineError

_PROMPT = "A radix tree shares the tokens that several prompts start with, so a server computes them once. " * 5
_GREEDY = {"temperature": 0, "ignore_eos": True}
_SETTINGS: dict[str, Any] = {"max_total_tokens": 8192, "speculative_algorithm": "none"}


def logprobs(engine: Engine, start: int | None = None) -> tuple[list[Any], list[Any]]:
    """The prompt's logprobs from `start` on, and those of 32 greedy tokens. Each is [logprob, token, text].

    Without `start`, the prompt must be a full hit.
    """
    reply = engine.generate(_PROMPT, _GREEDY | {"max_new_tokens": 32}, return_logprob=True, logprob_start_len=start)
    meta = reply["meta_info"]
    assert start is not None or meta["cached_tokens"] == meta["prompt_tokens"] - 1
    return meta["input_token_logprobs"][1:], meta["output_token_logprobs"]


def tokens_per_second(engine: Engine, num_requests: int, num_prompt: int, num_output: int) -> str:
    prompts = [random.Random(i).choices(range(100, 500), k=num_prompt) for i in range(num_requests)]
    engine.flush_cache()
    started = time.perf_counter()
    engine.generate(input_ids=prompts, sampling_params=_GREEDY | {"max_new_tokens": num_output})
    return f"{num_requests * max(num_prompt, num_output) / (time.perf_counter() - started):.0f}"


def seconds_to_fail(engine: Engine, victim: psutil.Process) -> float:
    """Kill a rank in the middle of a stream, and time how long the stream takes to fail."""
    stream = engine.generate("Once upon", _GREEDY | {"max_new_tokens": 1000}, stream=True)
    next(stream)
    started = time.perf_counter()
    victim.kill()
    with suppress(EngineError):
        list(stream)
    return time.perf_counter() - started


def main(model_path: str = DEFAULT_MODEL, device: str = "auto", layouts: tuple[str, ...] = ("1x2", "3x1")) -> None:
    """A layout is TPxPP."""
    columns = {}
    reference = None  # the logprobs of one rank, which runs first
    for layout in "1x1", *layouts:
        tp_size, pp_size = map(int, layout.split("x"))
        with Engine(model_path, device=device, tp_size=tp_size, pp_size=pp_size, **_SETTINGS) as one:
            descendants = psutil.Process().children(recursive=True)
            ranks = [process for process in descendants if not process.children()]
            prompt, output = logprobs(one, 0)
            reference = reference or prompt + output
            pairs = list(zip(prompt + output, reference, strict=True))
            error = max(abs(our[0] - their[0]) for our, their in pairs)
            columns[f"TP {tp_size}, PP {pp_size}"] = {
                "Same greedy tokens": str(all(our[1] == their[1] for our, their in pairs)),
                f"Largest difference of {len(pairs)} logprobs": f"{error:.2g}",
                "A hit has the bits of a miss": str(logprobs(one)[1] == output),
                "Resident MB of the largest rank": f"{max(rank.memory_info().rss for rank in ranks) / 1e6:.0f}",
                "Prefill of 2,048, tokens/s": tokens_per_second(one, 1, 2048, 1),
                "Decode of 1 request, tokens/s": tokens_per_second(one, 1, 1, 32),
                "Decode of 16 requests, tokens/s": tokens_per_second(one, 16, 1, 32),
                "From kill -9 to the error, ms": f"{1000 * seconds_to_fail(one, ranks[-1]):.0f}",
            }
    table = Table("", *columns)
    for name in next(iter(columns.values())):
        table.add_row(name, *(column[name] for column in columns.values()))
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
