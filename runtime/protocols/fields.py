"""The request fields that several protocols share. A null is the same as a missing field."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from radix.tokens import WIDTH
from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt.conversation import Constraint, Conversation
from runtime.protocols.bodies import MAX_BATCH, MAX_BATCH_BYTES, MAX_SCHEMA_BYTES, check_count, schema_text
from runtime.protocols.call import Call
from runtime.scheduling.request import SamplingParams

_PASSED_ON = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_ENTRY_BYTES = 64  # what a logit bias or a stop id takes in memory


class Sampling(Struct, kw_only=True):
    """Sampling settings, under SGLang's names. Their ranges are checked by the service."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def job(
        self,
        call: Call,
        job_id: str,
        prompt: Conversation | str | list[int],
        *,
        seed: int | None = None,
        cache_salt: str | None = None,
        no_store: bool | None = None,
        compare_with: str | None = None,
        **params: int | None,
    ) -> Job:
        """`params` are the fields of `SamplingParams` that each protocol spells in its own way."""
        given: dict[str, Any] = {name: getattr(self, name) for name in _PASSED_ON} | params
        return Job(
            id=job_id,
            tenant=call.caller.tenant,
            prompt=prompt,
            params=SamplingParams(
                top_k=0 if self.top_k in (None, -1) else self.top_k,
                logit_bias=tuple((self.logit_bias or {}).items()),
                stop_token_ids=frozenset(self.stop_token_ids or ()),
                **{name: value for name, value in given.items() if value is not None},
            ),
            n=1 if self.n is None else self.n,
            seed=seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            ignore_eos=bool(self.ignore_eos),
            skip_special_tokens=self.skip_special_tokens is not False,
            keep_stop=bool(self.no_stop_trim),
            constraint=self._constraint(),
            betas=call.betas,
            cache_salt=cache_salt or "",
            store=not no_store,
            compare_with=compare_with,
        )

    def _constraint(self) -> Constraint | None:
        schema = (
            schema_text(self.json_schema, "json_schema") if isinstance(self.json_schema, dict) else self.json_schema
        )
        sources: dict[Literal["json_schema", "regex", "ebnf"], str | None]
        sources = {"json_schema": schema, "regex": self.regex, "ebnf": self.ebnf}
        given = [Constraint(kind, source) for kind, source in sources.items() if source]
        if len(given) > 1:
            raise InvalidRequestError("give at most one of a JSON schema, a regex and an EBNF grammar")
        for constraint in given:
            check_count(constraint.kind, len(constraint.source), MAX_SCHEMA_BYTES, "characters")
        return given[0] if given else None


def split_prompts(prompts: str | list[Any], path: str) -> list[str | list[int]]:
    """The prompts of a batch. A text, or a flat list of token ids, is a batch of one."""
    if not is_batch(prompts):
        return [prompts]
    check_count(path, len(prompts), MAX_BATCH, "prompts")
    if len(set(map(type, prompts))) > 1:
        raise InvalidRequestError(f"{path}: expected a text, token ids, or a list of either; this is a mix")
    return list(prompts)


def collect_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Every sequence gets a copy of its prompt and settings, so a small body could grow into gigabytes."""
    collected: list[Job] = []
    size = 0
    for job in jobs:
        assert not isinstance(job.prompt, Conversation)
        texts = [*job.stop, job.constraint.source if job.constraint else ""]
        num_entries = len(job.params.logit_bias) + len(job.params.stop_token_ids)
        prompt_bytes = len(job.prompt) * (1 if isinstance(job.prompt, str) else WIDTH)
        size += max(job.n, 1) * (prompt_bytes + sum(map(len, texts)) + num_entries * _ENTRY_BYTES)
        if collected and size > MAX_BATCH_BYTES:
            raise InvalidRequestError(
                f"the batch: with a copy of its prompt and settings for each sequence it may take "
                f"{MAX_BATCH_BYTES // 2**20} MiB; send it in parts"
            )
        collected.append(job)
    return collected


def is_batch(prompts: str | list[Any]) -> bool:
    return isinstance(prompts, list) and not set(map(type, prompts)) <= {int}
