"""Bounds the logprobs of one call, all of which stay in memory until it ends.

Their number is prompts times choices times tokens times alternatives, so it can be huge while each factor is modest.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.protocols.bodies import MAX_LOGPROBS


class LogprobBudget:
    def __init__(self, jobs: Sequence[Job], context_length: int) -> None:
        self._per_token = sum(map(_logprobs_per_token, jobs))
        self._context_length = context_length
        self._spent = 0

    def fit_output(self, job: Job) -> Job:
        """Charge a job's output. If it sets no limit of its own, as a chat by default, it gets its share as a limit."""
        params = job.params
        if _logprobs_per_token(job) and params.max_new_tokens >= self._context_length:
            share = max(MAX_LOGPROBS // max(self._per_token, 1), params.min_new_tokens, 1)
            params = replace(params, max_new_tokens=min(share, params.max_new_tokens))
            job = replace(job, params=params)
        self._spend(job, min(params.max_new_tokens, self._context_length))
        return job

    def add_prompt(self, job: Job, num_tokens: int) -> None:
        if job.params.score_from is not None:
            self._spend(job, num_tokens - job.params.score_from)

    def _spend(self, job: Job, num_tokens: int) -> None:
        self._spent += _logprobs_per_token(job) * max(num_tokens, 0)
        if self._spent > MAX_LOGPROBS:
            raise InvalidRequestError(
                f"a call may ask for at most {MAX_LOGPROBS:,} logprobs (sequences times tokens times alternatives); "
                "lower n, the number of top logprobs or of tokens, or send the batch in parts"
            )


def _logprobs_per_token(job: Job) -> int:
    if job.params.top_logprobs is None:
        return 0
    return job.n * (job.params.top_logprobs + 1)
