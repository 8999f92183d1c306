"""Several raw prompts in one body, as completions and `/generate` take them."""

from collections.abc import Iterable
from typing import Any

from radix.tokens import WIDTH
from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.images.sight import Blindness
from runtime.prompt.conversation import Conversation
from runtime.protocols.bodies import MAX_BATCH, MAX_BATCH_BYTES, check_count
from runtime.protocols.caller import Origin
from runtime.protocols.sampling import with_notices

_ENTRY_BYTES = 64  # what a logit bias or a stop id takes in memory


def count_prompts(prompts: str | list[Any]) -> int:
    """By the first item alone, so that it is quick. `split_prompts` checks the others."""
    return len(prompts) if is_batch(prompts) else 1


def is_batch(prompts: str | list[Any]) -> bool:
    """A text is one prompt, and so is a flat list of token ids."""
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def split_prompts(prompts: str | list[Any], path: str) -> list[str | list[int]]:
    check_count(path, count_prompts(prompts), MAX_BATCH, "prompts")
    if isinstance(prompts, list) and len(set(map(type, prompts))) > 1:
        raise InvalidRequestError(f"{path}: expected a text, token ids, or a list of either; this is a mix")
    return list(prompts) if is_batch(prompts) else [prompts]


def collect_jobs(origin: Origin, jobs: Iterable[Job]) -> list[Job]:
    """Make a list of jobs, unless they take too much memory.

    Every sequence gets a copy of its prompt and settings, so a small body could grow into gigabytes.
    """
    collected: list[Job] = []
    size_bytes = 0
    for job in jobs:
        size_bytes += max(job.n, 1) * _sequence_bytes(job)
        if collected and size_bytes > MAX_BATCH_BYTES:
            raise InvalidRequestError(
                f"the batch: with a copy of its prompt and settings for each sequence it may take "
                f"{MAX_BATCH_BYTES // 2**20} MiB; send it in parts"
            )
        collected.append(_note_missing_image(origin, job))
    return collected


def _note_missing_image(origin: Origin, job: Job) -> Job:
    """It is no error, because a prompt of text alone may quote the placeholder."""
    if isinstance(origin.sight, Blindness) or job.images or not isinstance(job.prompt, str):
        return job
    placeholder = origin.sight.placeholder
    if placeholder not in job.prompt:
        return job
    notice = f"the prompt has {placeholder}, but the model sees no image there; send it as image_data, to /generate"
    return with_notices(job, [notice])


def _sequence_bytes(job: Job) -> int:
    assert not isinstance(job.prompt, Conversation)
    prompt_bytes = len(job.prompt) if isinstance(job.prompt, str) else len(job.prompt) * WIDTH
    stop_bytes = sum(map(len, (*job.stop, *job.stop_regex, *job.bad_words)))
    constraint_bytes = len(job.constraint.source) if job.constraint else 0
    num_entries = len(job.params.logit_bias) + len(job.params.stop_token_ids) + len(job.allowed_token_ids)
    image_bytes = sum(len(image.data) for image in job.images)
    return prompt_bytes + image_bytes + stop_bytes + constraint_bytes + num_entries * _ENTRY_BYTES
