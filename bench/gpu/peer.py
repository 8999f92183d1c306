"""The chats on `transformers`' continuous batching, with its prefix sharing and CUDA graphs.

It is meant to run with flash attention, which is a separate package. Where that is missing, the peer is
given the FlashAttention-2 kernel inside torch.
"""

import queue
import threading
from collections import defaultdict
from itertools import count
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.gpu.models import LLAMA_8B
from bench.gpu.serving import NUM_CHATS, chat_throughput

_LENT = "paged|flash_in_torch"


def _flash_in_torch(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **step: Any) -> tuple[Tensor, None]:
    if "max_seqlen_q" in step:  # as `transformers` 5.17 calls it
        k, v = step["cache"].update(k, v, module.layer_idx, step["read_index"], step["write_index"])
        longest = step["max_seqlen_q"], step["max_seqlen_k"]
    else:
        k, v = (part[0].transpose(0, 1) for part in step["cache"].update(k, v, module.layer_idx, step))
        longest = step["max_length_q"], step["max_length_k"]
    bounds = step["cu_seq_lens_q"].int(), step["cu_seq_lens_k"].int()
    q = q[0].transpose(0, 1).contiguous()
    return torch.ops.aten._flash_attention_forward(q, k, v, *bounds, *longest, 0.0, True, False)[0], None


def _load(lend_flash: bool) -> Any:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if lend_flash and not (
        transformers.utils.is_flash_attn_2_available() or transformers.utils.is_flash_attn_3_available()
    ):
        for name in _LENT, _LENT.removeprefix("paged|"):  # later versions drop the prefix
            transformers.AttentionInterface.register(name, _flash_in_torch)
        model.config._attn_implementation = _LENT
    return model


def serve(lend_flash: bool) -> dict[str, Any]:
    model = _load(lend_flash)
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        transformers.ContinuousBatchingConfig(max_requests_per_batch=NUM_CHATS, max_memory_percent=0.8),
    )
    manager.warmup()
    manager.start()
    inboxes: dict[str, queue.SimpleQueue] = defaultdict(queue.SimpleQueue)
    ids = count()

    def deliver() -> None:
        for result in manager:
            inboxes[result.request_id].put(result)

    def generate(prompt: list[int], num_tokens: int) -> list[int]:
        inbox = inboxes[request_id := str(next(ids))]
        manager.add_request(prompt, request_id, num_tokens)
        result = inbox.get(timeout=120)
        if result.error:
            raise RuntimeError(result.error)
        return list(result.generated_tokens)

    threading.Thread(target=deliver, daemon=True).start()
    try:
        return {
            "chat_tokens_per_s": chat_throughput(generate),
            "attention": model.config._attn_implementation,
            "version": transformers.__version__,
        }
    finally:
        manager.stop(block=False)
