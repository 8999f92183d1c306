"""The fields that all of OpenAI's routes share, with the spellings of vLLM, SGLang and llama.cpp."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt.conversation import Conversation
from runtime.prompt.grammars.constraints import choice_regex
from runtime.prompt.patterns import compile_linear
from runtime.protocols.bodies import Count, RequestId, convert, decode
from runtime.protocols.caller import Origin
from runtime.protocols.sampling import Sampling, joined_salt, texts_of, without_stops_if_json
from runtime.protocols.unsupported import Refused, Unsupported

T = TypeVar("T")
_Spacing: TypeAlias = Annotated[str, Meta(max_length=256)]

_MAX_SPACING_BYTES = 2**16  # of its compiled regex


class Schema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None
    description: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp has it


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's one field for all its constraints."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: _Spacing | None = None
    disable_any_whitespace: bool | None = None  # this and the next ask for what is always done
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None  # this and the rest are about vLLM's back ends
    _backend: Any = None
    _backend_was_auto: Any = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(Sampling, kw_only=True):
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    seed: int | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_cached_tokens_details: bool | None = None
    cache_salt: str | None = None
    no_store: bool | None = None
    extra_key: str | None = None  # this and the next are SGLang's
    rid: str | list[str] | None = None  # a list is for the prompts of a batch, which share one id here
    include_stop_str_in_output: bool | None = None  # vLLM's name for no_stop_trim
    structured_outputs: _StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None  # these are vLLM's older names for the constraints
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: _Spacing | None = None
    grammar: str | None = None  # llama.cpp's name for ebnf
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: int | None = None
    grammar_lazy: Unsupported = None  # this and the rest are vLLM's, SGLang's or llama.cpp's
    custom_logit_processor: Unsupported = None
    custom_params: Unsupported = None
    logits_processors: Unsupported = None
    logprob_token_ids: Unsupported = None
    lora_path: Unsupported = None
    repetition_detection: Unsupported = None
    return_hidden_states: Unsupported = None
    return_tokens_as_token_ids: Unsupported = None
    session_params: Unsupported = None
    structural_tag: Unsupported = None
    use_beam_search: Unsupported = None
    image_data: Annotated[Any, Refused("put images in a chat's messages, or use /generate", "not read here")] = None
    audio_data: Unsupported = None
    video_data: Unsupported = None

    def reply_id(self, default: str) -> str:
        """A `rid` that cannot serve as an id changes no answer, so it is no reason to refuse the request."""
        with suppress(InvalidRequestError):
            return convert(self.rid, RequestId, "rid")
        return default

    def to_job(self, origin: Origin, job_id: str, prompt: Conversation | str | list[int], **params: int | None) -> Job:
        sampling = replace(self._with_constraints(), no_stop_trim=self.no_stop_trim or self.include_stop_str_in_output)
        wanted = self.response_format.json_schema if self.response_format else None
        job = sampling.job(
            origin,
            job_id,
            prompt,
            seed=self.seed,
            cache_salt=joined_salt(self.cache_salt, self.extra_key),
            no_store=self.no_store,
            compare_with=None,
            strict=bool(wanted.strict) if wanted else None,
            min_new_tokens=self.min_tokens,
            **params,
        )
        job = replace(
            job,
            bad_words=texts_of(self.bad_words),
            allowed_token_ids=tuple(self.allowed_token_ids or ()),
            truncate_at=self.truncate_prompt_tokens,
        )
        return without_stops_if_json(job)

    def _with_constraints(self) -> Self:
        """Move each constraint from whichever field has it to SGLang's field for its kind."""
        outputs = self.structured_outputs or _StructuredOutputs()
        Refused("use tools").check("structured_outputs.structural_tag", outputs.structural_tag)
        _check_spacing("structured_outputs.whitespace_pattern", outputs.whitespace_pattern)
        _check_spacing("guided_whitespace_pattern", self.guided_whitespace_pattern)
        schema = _same(
            json_schema=self.json_schema,
            guided_json=self.guided_json,
            structured_outputs=outputs.json,
            response_format=self._format_schema(),
        )
        wants_object = outputs.json_object or (self.response_format and self.response_format.type == "json_object")
        if schema is None and wants_object:
            schema = {"type": "object"}
        choices = _same(guided_choice=self.guided_choice, structured_outputs=outputs.choice)
        regex = _same(
            regex=self.regex,
            guided_regex=self.guided_regex,
            structured_outputs=outputs.regex,
            choice=choice_regex(choices) if choices else None,
        )
        ebnf = _same(
            ebnf=self.ebnf, grammar=self.grammar, guided_grammar=self.guided_grammar, structured_outputs=outputs.grammar
        )
        return replace(self, json_schema=schema, regex=regex, ebnf=ebnf)

    def _format_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if schema is None and wanted.type == "json_schema":
            raise InvalidRequestError("response_format.json_schema.schema: required when the type is 'json_schema'")
        return schema


def _same(**fields: T | None) -> T | None:
    """A constraint may be given in several fields, if they agree."""
    given = None
    for name, value in fields.items():
        if given and value and _meaning(value) != _meaning(given):
            raise InvalidRequestError(f"{name}: another field gives a different constraint; give only one")
        given = given or (given if value in (None, "") else value)
    return given


def _meaning(constraint: object) -> object:
    """One field may have a schema as text, and another as an object."""
    if isinstance(constraint, str):
        with suppress(InvalidRequestError):
            return decode(constraint.encode(), dict[str, Any])
    return constraint


def _check_spacing(name: str, pattern: str | None) -> None:
    """A pattern for the white space in JSON changes nothing if it allows both a single space and none."""
    if pattern is None:
        return
    with suppress(ValueError):
        regex = compile_linear(pattern, _MAX_SPACING_BYTES)
        if regex.fullmatch(b"") and regex.fullmatch(b" "):
            return
    raise InvalidRequestError(
        f"{name}: leave it out; JSON here has one space after each comma and colon, and no others"
    )
