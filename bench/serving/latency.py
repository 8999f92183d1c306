"""The measurements that are no rate: the time to the first token, and the time and memory that a start takes."""

import tempfile
from pathlib import Path
from statistics import median

from bench.serving.limits import ModelShape
from bench.serving.servers import Server
from bench.serving.sides import Checkout

_PREFIX_TOKENS = 2048
_NEW_TOKENS = 32
_POOL_TOKENS = 4096
_FILLING_REQUESTS = 16


def first_token(checkout: Checkout, repeats: int) -> dict[str, float]:
    """The seconds for a cold prompt, and then for one that has the same prefix and another end."""
    cold = []
    warm = []
    for _ in range(repeats):
        tokens = checkout.tokens(_PREFIX_TOKENS + _NEW_TOKENS)
        prefix = tokens[:_PREFIX_TOKENS]
        end = tokens[_PREFIX_TOKENS:]
        checkout.flush_cache()
        cold.append(checkout.generate_s([prefix + end], 1, cached=0))
        # A recurrent model leaves its checkpoint at the prefix's end only once a second prompt has parted there.
        checkout.generate_s([prefix + end[1:]], 1)
        warm.append(checkout.generate_s([prefix + end[::-1]], 1, cached=_PREFIX_TOKENS))
    return {"cold_s": median(cold), "warm_s": median(warm)}


def start(checkout: Checkout, model: ModelShape, repeats: int) -> dict[str, float]:
    """The time until `/health` answers, and the peak memory of all processes.

    The first start has an empty cache folder, so it compiles the kernels. In the last, a small pool is filled, and
    taken off the peak. Nothing is taken off a peak while loading, since the pool is untouched until then.
    """
    window_bytes = _POOL_TOKENS * model.window_layers * model.layer_kv_bytes
    pool_tokens = _POOL_TOKENS + (_FILLING_REQUESTS * model.state_bytes + window_bytes) // model.kv_bytes_per_token
    flags = f"--max-total-tokens {pool_tokens}"
    ready = []
    loading_bytes = []
    with tempfile.TemporaryDirectory() as cache:
        for number in range(1 + repeats):
            with checkout.serving(flags, Path(cache)) as server:
                ready.append(server.ready_s)
                loading_bytes.append(server.peak_bytes())
                if number == repeats:
                    _fill_pool(server)
                    serving_bytes = server.peak_bytes() - pool_tokens * model.kv_bytes_per_token
    return {
        "first_ready_s": ready[0],
        "first_loading_mb": loading_bytes[0] / 1e6,
        "ready_s": median(ready[1:]),
        "loading_mb": max(loading_bytes[1:]) / 1e6,
        "beyond_pool_mb": serving_bytes / 1e6,
        "checkpoint_mb": model.checkpoint_bytes / 1e6,
    }


def _fill_pool(server: Server) -> None:
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    prompt_tokens = _POOL_TOKENS // _FILLING_REQUESTS - params["max_new_tokens"]
    prompts = [[token] * prompt_tokens for token in range(_FILLING_REQUESTS)]
    server.post("/generate", {"input_ids": prompts, "sampling_params": params})
