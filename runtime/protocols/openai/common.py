"""What chat completions and completions share: their sampling fields, their envelope and their usage."""

import time
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job, Output
from runtime.prompt.conversation import Conversation
from runtime.protocols.batch import Choice, Submission, submit
from runtime.protocols.bodies import Count
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.caller import Origin
from runtime.protocols.fields import Sampling
from runtime.protocols.replies import engine_usage, hits_by_source

_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "length": "length", "context": "length", "abort": "abort"}


class _Schema(Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(Sampling, kw_only=True):
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    seed: int | None = None
    response_format: _ResponseFormat | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    return_cached_tokens_details: bool | None = None
    cache_salt: str | None = None
    no_store: bool | None = None

    def to_job(self, origin: Origin, job_id: str, prompt: Conversation | str | list[int], **params: int | None) -> Job:
        sampling = replace(self, json_schema=self._output_schema())
        return sampling.job(
            origin,
            job_id,
            prompt,
            seed=self.seed,
            cache_salt=self.cache_salt,
            no_store=self.no_store,
            compare_with=None,
            min_new_tokens=self.min_tokens,
            **params,
        )

    def _output_schema(self) -> str | dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return self.json_schema
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise InvalidRequestError("response_format.json_schema.schema: required when the type is 'json_schema'")
        return wanted.json_schema.schema


class Completion:
    """Runs the jobs of one reply, and wraps their choices in its envelope. The route says how to write a choice."""

    def __init__(self, call: Call, body: OpenAIBody, reply_id: str, kind: str, notice: str | None = None) -> None:
        self._call = call
        self._body = body
        self._notice = notice
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": call.model_name}

    async def whole(self, jobs: list[Job], write_choice: Callable[[Choice], Json]) -> Json:
        with await submit(self._call.service, jobs) as batch:
            await batch.finish()
        choices = await batch.write(write_choice)
        return self._head | {"choices": choices, "usage": self._usage(batch)} | self._extension(batch)

    async def stream(self, jobs: list[Job], write_update: Callable[[Choice, Output], list[Json]]) -> Stream:
        options = self._body.stream_options or _StreamOptions()
        head: Json = dict(self._head)
        if options.include_usage:
            head["usage"] = None
        with await submit(self._call.service, jobs) as batch:
            yield []
            while updates := await batch.next():
                chunks = []
                for choice, output in updates:
                    chunks += [head | {"choices": [each]} for each in write_update(choice, output)]
                if options.continuous_usage_stats:
                    usage = {"usage": self._usage(batch)}
                    chunks = [chunk | usage for chunk in chunks]
                if batch.finished:
                    chunks[-1] |= self._extension(batch)
                    if options.include_usage:
                        chunks.append(head | {"choices": [], "usage": self._usage(batch)})
                yield chunks

    def _usage(self, batch: Submission) -> Json:
        """A prompt counts once, however many choices continue it."""
        firsts = [group[0] for group in batch.groups]
        prompt_tokens = sum(first.generation.num_prompt_tokens for first in firsts)
        completion_tokens = sum(len(choice.tokens) for choice in batch.choices)
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
        if not batch.finished:
            return usage
        details = {"cached_tokens": sum(first.admission.cached_tokens for first in firsts)}
        if isinstance(firsts[0].job.prompt, Conversation):
            usage["engine"] = engine_usage(firsts[0].admission)
            if self._notice:
                usage["engine"]["notice"] = self._notice
        if firsts[0].generation.prompt.breakpoints:
            # A caller who sets markers is shown the bill, in place of the engine's hit.
            bill = firsts[0].admission.usage
            details = {
                "cached_tokens": bill.cache_read_input_tokens,
                "cache_write_tokens": bill.cache_creation_input_tokens,
            }
        return usage | {"prompt_tokens_details": details}

    def _extension(self, batch: Submission) -> Json:
        """Where SGLang's load client looks for the hit."""
        if not self._body.return_cached_tokens_details:
            return {}
        admissions = [group[0].admission for group in batch.groups]
        return {"sglext": {"cached_tokens_details": hits_by_source(*admissions)}}


def finish_reason(choice: Choice) -> str | None:
    if choice.finish is None:
        return None
    if choice.finish.reason == "stop" and choice.has_calls:
        return "tool_calls"
    return _FINISH_REASONS[choice.finish.reason]
