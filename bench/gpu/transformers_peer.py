"""`transformers`' continuous batching, with its prefix sharing and CUDA graphs.

It is meant to run with flash attention, which is a separate package. Where that is missing, this file registers the
FlashAttention-2 kernel inside torch in its place, so that the peer is not measured on its slow fallback.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.gpu.card import Card, Figures

_TORCH_FLASH = "paged|flash_in_torch"


def _flash_in_torch(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **step: Any) -> tuple[Tensor, None]:
    cache = step["cache"]
    if "max_seqlen_q" in step:  # as `transformers` 5.17 calls it
        k, v = cache.update(k, v, module.layer_idx, step["read_index"], step["write_index"])
        longest = step["max_seqlen_q"], step["max_seqlen_k"]
    else:
        k, v = (part[0].transpose(0, 1) for part in cache.update(k, v, module.layer_idx, step))
        longest = step["max_length_q"], step["max_length_k"]
    bounds = step["cu_seq_lens_q"].int(), step["cu_seq_lens_k"].int()
    q = q[0].transpose(0, 1).contiguous()
    outputs = torch.ops.aten._flash_attention_forward(
        q, k, v, *bounds, *longest, dropout_p=0.0, is_causal=True, return_debug_mask=False
    )
    return outputs[0], None


def _load(shape: dict[str, Any], card: Card, use_flash: bool) -> Any:
    with card.device:
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=card.dtype)
    has_flash = transformers.utils.is_flash_attn_2_available() or transformers.utils.is_flash_attn_3_available()
    if use_flash and card.is_real and not has_flash:
        for name in _TORCH_FLASH, _TORCH_FLASH.removeprefix("paged|"):  # later versions drop the prefix
            transformers.AttentionInterface.register(name, _flash_in_torch)
        model.config._attn_implementation = _TORCH_FLASH
    return model


@contextmanager
def serving(
    shape: dict[str, Any], card: Card, batch: int, use_flash: bool
) -> Iterator[tuple[Callable[[list[int], int], list[int]], Figures]]:
    """Yield a function from a prompt and a number of tokens to the greedy output, and what it runs on."""
    model = _load(shape, card, use_flash)
    memory = {"max_memory_percent": 0.8} if card.is_real else {"num_blocks": 16, "max_batch_tokens": 64}
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        transformers.ContinuousBatchingConfig(max_requests_per_batch=batch, **memory),
    )
    manager.warmup()
    manager.start()
    inboxes: dict[str, queue.SimpleQueue] = defaultdict(queue.SimpleQueue)
    ids = count()

    def deliver() -> None:
        for result in manager:
            inboxes[result.request_id].put(result)

    def generate(prompt: list[int], num_tokens: int) -> list[int]:
        request_id = str(next(ids))
        inbox = inboxes[request_id]
        manager.add_request(prompt, request_id, num_tokens)
        result = inbox.get(timeout=120)
        if result.error:
            raise RuntimeError(result.error)
        return list(result.generated_tokens)

    threading.Thread(target=deliver, daemon=True).start()
    try:
        yield generate, {"attention": model.config._attn_implementation, "version": transformers.__version__}
    finally:
        manager.stop(block=False)
