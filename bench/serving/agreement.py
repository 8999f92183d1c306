"""Checks that a peer computes the same model as radixserve, by the logprobs that both give."""

import random
from statistics import median

from bench.serving.limits import ModelShape
from bench.serving.sides import Side

_PROMPTS = 8
_PROMPT_TOKENS = 48
_WINDOWS = 1.25  # a window model's prompts are longer by so many windows, or its windows would go unchecked
_COMPARED = 5  # the peer's likeliest next tokens after each prompt
_LISTED = 100  # ours, among which those must be

# The sides round differently, which now and then changes a token's last expert. So the median is judged.
_TOLERANCE = 0.02
# Each side rounds activations in its own way, and OpenVINO also Q4_K's weights. Another model is off by 1 and more.
_ROUNDED_TOLERANCE = 0.6


def logprob_difference(ours: Side, peer: Side, model: ModelShape) -> float:
    """The median difference between the two sides' logprobs. It ends the benchmark if that is too large."""
    rng = random.Random(1)
    length = _PROMPT_TOKENS + int(_WINDOWS * model.window)
    prompts = [rng.sample(range(model.vocab_size), length) for _ in range(_PROMPTS)]
    differences = []
    for own, theirs in zip(ours.likeliest(prompts, _LISTED), peer.likeliest(prompts, _COMPARED), strict=True):
        differences += [abs(logprob - own.get(token, float("-inf"))) for token, logprob in theirs.items()]
    difference = median(differences)
    if difference > (_ROUNDED_TOLERANCE if model.is_quantized or peer.may_round else _TOLERANCE):
        raise SystemExit(
            f"{peer.name} does not compute the same model: its logprobs differ by {difference:.3f} at the median; "
            "give --model the GGUF file, or convert the checkpoint again, with 16-bit weights"
        )
    return difference
