"""Every value of a job is checked here, before it can become an index on the device or stall other requests."""

import math
from collections.abc import Collection

from runtime.errors import InvalidRequestError
from runtime.front.job import Job

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_NAME_LENGTH = 1024  # of a request id or a cache salt


def check_job(job: Job, vocab_size: int) -> None:
    params = job.params
    _within("n", job.n, 1, MAX_CHOICES)
    _within("the number of tokens to generate", params.max_new_tokens, 0, math.inf)
    _within("min_new_tokens", params.min_new_tokens, 0, params.max_new_tokens)
    _within("temperature", params.temperature, 0, 100)
    _within("top_k", params.top_k, -1, math.inf)
    _within("top_p", params.top_p, 0, 1)
    _within("min_p", params.min_p, 0, 1)
    _within("frequency_penalty", params.frequency_penalty, -2, 2)
    _within("presence_penalty", params.presence_penalty, -2, 2)
    _within("repetition_penalty", params.repetition_penalty, 0.01, 100)
    _within("the number of top logprobs", params.top_logprobs or 0, 0, min(MAX_TOP_LOGPROBS, vocab_size))
    _within("the start of prompt logprobs", params.score_from or 0, 0, math.inf)
    _within("the number of stop strings", len(job.stop), 0, MAX_STOP_STRINGS)
    _within("the number of stop token ids", len(params.stop_token_ids), 0, MAX_STOP_IDS)
    _within("the size of logit_bias", len(params.logit_bias), 0, MAX_LOGIT_BIASES)
    _within("the length of the request id", len(job.id), 1, MAX_NAME_LENGTH)
    _within("the length of cache_salt", len(job.cache_salt), 0, MAX_NAME_LENGTH)
    for name in (job.tenant, *job.betas):  # from Python, these two do not come through JSON
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InvalidRequestError(f"a tenant or a beta must be printable text, not {ascii(name)[:80]}")
    for stop in job.stop:
        _within("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
    for _, bias in params.logit_bias:
        _within("a logit_bias value", bias, -100, 100)
    check_token_ids("logit_bias", [token for token, _ in params.logit_bias], vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)


def check_token_ids(name: str, tokens: Collection[int], vocab_size: int) -> None:
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        wrong = next(token for token in tokens if not 0 <= token < vocab_size)
        raise InvalidRequestError(f"{name} has token id {_shown(wrong)}; this model's ids are 0 to {vocab_size - 1}")


def _within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {_shown(high)}"
        raise InvalidRequestError(f"{name} must be {allowed}, not {_shown(value)}")


def _shown(value: float) -> str:
    return "a huge number" if isinstance(value, int) and abs(value) > 2**64 else str(value)
