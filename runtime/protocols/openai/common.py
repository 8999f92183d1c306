"""What chat completions and completions share: their sampling fields, their envelope and their usage."""

import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import DecodeError, Raw, Struct, json
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job, Output
from runtime.prompt.conversation import CallStart, Conversation
from runtime.protocols.batch import Choice, SizeOf, Submission, submit, update_size
from runtime.protocols.bodies import Count, refuse_fields
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.caller import Origin
from runtime.protocols.fields import Sampling, spare_json
from runtime.protocols.replies import engine_usage, hits_by_source, join_deltas

T = TypeVar("T")

_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "length": "length", "context": "length", "abort": "abort"}

# vLLM's and SGLang's fields that would change the answer.
_CONSTRAINTS = ("structured_outputs", "guided_choice")
_UNSUPPORTED = (
    "allowed_token_ids",
    "bad_words",
    "custom_logit_processor",
    "logits_processors",
    "lora_path",
    "structural_tag",
    "use_beam_search",
)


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
    include_stop_str_in_output: bool | None = None  # vLLM's name for no_stop_trim
    guided_json: str | dict[str, Any] | None = None  # this and the next two are vLLM's names for the constraints
    guided_regex: str | None = None
    guided_grammar: str | None = None
    truncate_prompt_tokens: int | None = None
    structured_outputs: Any = None
    guided_choice: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    custom_logit_processor: Any = None
    logits_processors: Any = None
    lora_path: Any = None
    structural_tag: Any = None
    use_beam_search: Any = None

    def to_job(self, origin: Origin, job_id: str, prompt: Conversation | str | list[int], **params: int | None) -> Job:
        refuse_fields(self, *_CONSTRAINTS, advice="use response_format, regex or ebnf")
        refuse_fields(self, *_UNSUPPORTED)
        keeps_stop = self.no_stop_trim or self.include_stop_str_in_output
        sampling = replace(
            self,
            json_schema=self._output_schema(),
            regex=_same("guided_regex", self.guided_regex, self.regex),
            ebnf=_same("guided_grammar", self.guided_grammar, self.ebnf),
            no_stop_trim=keeps_stop,
        )
        job = sampling.job(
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
        return spare_json(replace(job, truncate_at=self.truncate_prompt_tokens))

    def _output_schema(self) -> str | dict[str, Any] | None:
        schema = _same("guided_json", self.guided_json, self.json_schema)
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return schema
        if wanted.type == "json_object":
            return schema or {"type": "object"}
        if wanted.json_schema is None or wanted.json_schema.schema is None:
            raise InvalidRequestError("response_format.json_schema.schema: required when the type is 'json_schema'")
        return _same("response_format", schema, wanted.json_schema.schema)


def _same(name: str, first: T | None, second: T | None) -> T | None:
    """A constraint may be given in two fields, if they agree."""
    if first and second and first != second:
        raise InvalidRequestError(f"{name}: another field gives a different constraint; give only one")
    return first or second


class Completion:
    """Runs the jobs of one reply, and wraps their choices in its envelope. The route says how to write a choice."""

    def __init__(self, call: Call, body: OpenAIBody, reply_id: str, kind: str) -> None:
        self._call = call
        self._body = body
        self._head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": call.model_name}

    async def whole(
        self, jobs: list[Job], write_choice: Callable[[Choice], Json], size_of: SizeOf = update_size
    ) -> Json:
        with await submit(self._call.service, jobs, size_of) as batch:
            await batch.finish()
        choices = await batch.write_choices(write_choice)
        return self._head | {"choices": choices, "usage": self._usage(batch)} | self._extension(batch)

    async def stream(
        self,
        jobs: list[Job],
        write_update: Callable[[Choice, Output], list[Json]],
        size_of: SizeOf = update_size,
    ) -> Stream:
        options = self._body.stream_options or _StreamOptions()
        head: Json = dict(self._head)
        if options.include_usage:
            head["usage"] = None
        with await submit(self._call.service, jobs, size_of) as batch:
            await batch.wait_for_grammar()
            yield []
            while updates := await batch.next():
                chunks = [head | {"choices": [each]} for each in await batch.write_updates(updates, write_update)]
                if options.continuous_usage_stats:
                    usage = {"usage": self._usage(batch)}
                    chunks = [chunk | usage for chunk in chunks]
                if batch.finished:
                    chunks[-1] |= self._extension(batch)
                    if options.include_usage:
                        chunks.append(head | {"choices": [], "usage": self._usage(batch)})
                yield chunks

    def _usage(self, batch: Submission) -> Json:
        usage: Json = {
            "prompt_tokens": batch.num_prompt_tokens,
            "completion_tokens": batch.num_output_tokens,
            "total_tokens": batch.num_prompt_tokens + batch.num_output_tokens,
        }
        if not batch.finished:
            return usage
        firsts = [group[0] for group in batch.groups]
        details = {"cached_tokens": sum(first.admission.cached_tokens for first in firsts)}
        if isinstance(firsts[0].job.prompt, Conversation):
            usage["engine"] = engine_usage(firsts[0].job, firsts[0].admission)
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
    reason = _FINISH_REASONS[choice.finish.reason]
    if reason != "stop" or choice.job.conversation is None:
        return reason
    arguments = [part.text for part in join_deltas(choice.deltas) if part.kind is CallStart]
    if not all(map(_is_json, arguments)):
        return "length"  # the reason for which clients discard a call
    return "tool_calls" if arguments and choice.finish.reason == "stop" else reason


def _is_json(text: str) -> bool:
    try:
        json.decode(text, type=Raw)
    except (DecodeError, RecursionError):
        return False
    return True
