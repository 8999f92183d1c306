"""Compares a runner's logprobs with those of a `transformers` model."""

import torch

from tests.support.driver import Driver


def compare(oracle, runner, prompt, num_new, pad_to=0):
    """Our greedy tokens, the oracle's choices after the same tokens, and the largest error of any logprob.

    `pad_to` lengthens the oracle's input, for the kinds of RoPE that look at the length of the whole sequence.
    """
    outcome = Driver(runner).generate(prompt, max_new_tokens=num_new, score_from=1, top_logprobs=5)
    sequence = prompt + outcome.tokens
    padded = sequence + [3] * (pad_to - len(sequence))
    with torch.inference_mode():
        logits = oracle(torch.tensor([padded])).logits[0, : len(sequence) - 1]
    expected = logits.double().log_softmax(1)
    logprobs = outcome.scores + outcome.logprobs
    assert [each.token for each in logprobs] == sequence[1:]
    error = max(
        abs(value - row[token].item())
        for each, row in zip(logprobs, expected, strict=True)
        for token, value in [(each.token, each.logprob), *each.top]
    )
    return outcome.tokens, expected[-num_new:].argmax(1).tolist(), error
