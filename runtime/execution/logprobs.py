"""Logprobs of the model's own distribution. Each is finite, and depends only on its own row of logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from runtime.execution.transfer import download
from runtime.scheduling.request import KEPT_TOP_LOGPROBS, Logprob

LOGIT_LIMIT = 1e30  # stands in for infinity, with room left in float32 to subtract and to divide by a temperature


def finite(logits: Tensor) -> Tensor:
    """As float32 within the limit, in place if they are float32 already. NaN becomes the least likely value."""
    return logits.float().nan_to_num_(-LOGIT_LIMIT).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)


def pick_logprobs(logprobs: Tensor, tokens: Tensor, num_top: int) -> Callable[[], list[Logprob]]:
    """Returns a function that reads, for each row of [n, vocab], its token's logprob and the `num_top` largest."""
    ids = tokens[:, None].long()
    if num_top:
        # The order of ties depends on how many are taken. This way, a kept list begins with any shorter one.
        num_ranked = min(max(num_top, KEPT_TOP_LOGPROBS), logprobs.shape[1])
        ids = torch.cat([ids, logprobs.topk(num_ranked).indices[:, :num_top]], 1)
    values = logprobs.gather(1, ids)
    read_ids = download(ids)
    read_values = download(values)
    read_ranks = download((logprobs >= values[:, :1]).sum(1, dtype=torch.int32))

    def read() -> list[Logprob]:
        return [
            Logprob(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True)), rank)
            for ids, values, rank in zip(read_ids(), read_values(), read_ranks(), strict=True)
        ]

    return read
