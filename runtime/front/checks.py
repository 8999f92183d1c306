"""Checks every value of a job, before it can become an index on the device or stall other requests."""

import math
from collections.abc import Collection

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt.replies.stops import compile_stops

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_REGEXES = 32
MAX_STOP_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_LOGIT_BIASES = 4096
MAX_NAME_LENGTH = 1024  # of a request id or a cache salt


def check_job(job: Job, vocab_size: int) -> None:
    params = job.params
    _check_range("n", job.n, 1, MAX_CHOICES)
    _check_range("the number of tokens to generate", params.max_new_tokens, 0, math.inf)
    _check_range("min_new_tokens", params.min_new_tokens, 0, params.max_new_tokens)
    _check_range("temperature", params.temperature, 0, 100)
    _check_range("top_k", params.top_k, -1, math.inf)
    _check_range("top_p", params.top_p, 0, 1)
    _check_range("min_p", params.min_p, 0, 1)
    _check_range("frequency_penalty", params.frequency_penalty, -2, 2)
    _check_range("presence_penalty", params.presence_penalty, -2, 2)
    _check_range("repetition_penalty", params.repetition_penalty, 0.01, 100)
    _check_range("the number of top logprobs", params.top_logprobs or 0, 0, min(MAX_TOP_LOGPROBS, vocab_size))
    _check_range("the start of prompt logprobs", params.score_from or 0, 0, math.inf)
    _check_range("the number of stop strings", len(job.stop), 0, MAX_STOP_STRINGS)
    _check_range("the size of stop_regex", len(job.stop_regex), 0, MAX_STOP_REGEXES)
    _check_range("the size of bad_words", len(job.bad_words), 0, MAX_BAD_WORDS)
    _check_range("the size of allowed_token_ids", len(job.allowed_token_ids), 0, vocab_size)
    _check_range("the number of stop token ids", len(params.stop_token_ids), 0, MAX_STOP_IDS)
    _check_range("the size of logit_bias", len(params.logit_bias), 0, MAX_LOGIT_BIASES)
    _check_range("the length of the request id", len(job.id), 1, MAX_NAME_LENGTH)
    _check_range("the length of cache_salt", len(job.cache_salt), 0, MAX_NAME_LENGTH)
    for name in (job.tenant, *job.betas):  # `Engine` passes these two without going through JSON
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InvalidRequestError(f"a tenant or a beta must be printable text, not {ascii(name)[:80]}")
    for stop in job.stop:
        _check_range("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
    for pattern in job.stop_regex:
        _check_range("the length of a stop_regex", len(pattern), 1, MAX_STOP_LENGTH)
    if job.stop_regex:
        compile_stops(job.stop, job.stop_regex)  # the reader then finds them compiled
    for word in job.bad_words:
        _check_range("the length of a word in bad_words", len(word), 1, MAX_BAD_WORD_LENGTH)
    for _, bias in params.logit_bias:
        _check_range("a logit_bias value", bias, -100, 100)
    check_token_ids("logit_bias", [token for token, _ in params.logit_bias], vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    check_token_ids("allowed_token_ids", job.allowed_token_ids, vocab_size)


def check_token_ids(name: str, tokens: Collection[int], vocab_size: int) -> None:
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        wrong = next(token for token in tokens if not 0 <= token < vocab_size)
        raise InvalidRequestError(f"{name} has token id {_shown(wrong)}; this model's ids are 0 to {vocab_size - 1}")


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {_shown(high)}"
        raise InvalidRequestError(f"{name} must be {allowed}, not {_shown(value)}")


def _shown(value: float) -> str:
    """JSON allows integers of any length, which are no use in a message."""
    return "a huge number" if isinstance(value, int) and abs(value) > 2**64 else str(value)
