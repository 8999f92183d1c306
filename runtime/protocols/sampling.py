"""The sampling fields that the protocols share, and the job that they make. A null is like a missing field."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.checks import MAX_STOP_IDS
from runtime.front.job import Job
from runtime.prompt.conversation import Constraint, Conversation
from runtime.prompt.grammars.schemas import remove_unknown_formats, unenforced
from runtime.prompt.marks import well_formed
from runtime.protocols.bodies import MAX_SCHEMA_BYTES, check_count, decode, schema_text
from runtime.protocols.caller import Origin
from runtime.scheduling.request import SamplingParams

# Python hashes a larger integer by its remainder, so a body could make all the keys of a dict collide.
_BiasedToken: TypeAlias = Annotated[int, Meta(ge=-(2**31), le=2**31)]

_PASSED_ON = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")


class Sampling(Struct, kw_only=True):
    """Sampling settings, under SGLang's names. Their ranges are checked by the service."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[_BiasedToken, float] | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_IDS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def job(
        self,
        origin: Origin,
        job_id: str,
        prompt: Conversation | str | list[int],
        *,
        seed: int | None = None,
        cache_salt: str | None = None,
        no_store: bool | None = None,
        compare_with: str | None = None,
        strict: bool | None = None,
        **params: int | None,
    ) -> Job:
        """`params` are the fields of `SamplingParams` that each protocol spells in its own way.

        `strict` is what the caller says of its JSON schema, or None if it gave that in a field with no such flag.
        """
        constraint, notices = self._constraint(strict)
        settings: dict[str, Any] = {name: getattr(self, name) for name in _PASSED_ON} | params
        given = {name: value for name, value in settings.items() if value is not None}
        return Job(
            id=job_id,
            tenant=origin.caller.tenant,
            prompt=prompt,
            params=SamplingParams(
                top_k=0 if self.top_k in (None, -1) else self.top_k,
                logit_bias=tuple((self.logit_bias or {}).items()),
                stop_token_ids=frozenset(self.stop_token_ids or ()),
                **given,
            ),
            left_open=frozenset(name for name in (*_PASSED_ON, "top_k") if getattr(self, name) is None),
            n=1 if self.n is None else self.n,
            seed=seed,
            stop=texts_of(self.stop),
            stop_regex=texts_of(self.stop_regex),
            ignore_eos=bool(self.ignore_eos),
            skip_special_tokens=self.skip_special_tokens is not False,
            keep_stop=bool(self.no_stop_trim),
            constraint=constraint,
            betas=origin.betas,
            cache_salt=cache_salt or "",
            store=not no_store,
            compare_with=compare_with,
            notices=(*notices, *_forced_tool_notices(prompt), *_clash_notices(prompt, constraint)),
        )

    def _constraint(self, strict: bool | None) -> tuple[Constraint | None, list[str]]:
        """The constraint, and notices of what is not enforced of it."""
        schema = self.json_schema
        if isinstance(schema, dict):
            schema = schema_text(schema, "json_schema")
        sources: dict[Literal["json_schema", "regex", "ebnf"], str | None]
        sources = {"json_schema": schema, "regex": self.regex, "ebnf": self.ebnf}
        given = [Constraint(kind, source) for kind, source in sources.items() if source]
        if not given:
            return None, []
        if len(given) > 1:
            raise InvalidRequestError("give at most one of a JSON schema, a regex and an EBNF grammar")
        [constraint] = given
        check_count(constraint.kind, len(constraint.source), MAX_SCHEMA_BYTES, "characters")
        if strict is False and isinstance(self.json_schema, dict):
            return replace(constraint, lenient=True), _notices("the reply's schema", unenforced(self.json_schema))
        if strict is None and schema and '"format"' in schema:
            copy = decode(well_formed(schema).encode(), object, "json_schema")
            if remove_unknown_formats(copy):
                constraint = replace(constraint, source=schema_text(copy, "json_schema"))
                return constraint, _notices("the reply's schema", ["format"])
        return constraint, []


def _forced_tool_notices(prompt: Conversation | str | list[int]) -> list[str]:
    """What is not enforced of a forced tool's schema. With several tools it would take too long to find out."""
    if not isinstance(prompt, Conversation) or prompt.tool_choice != "required":
        return []
    tools = [tool for tool in prompt.tools if prompt.forced_tool in (None, tool.name)]
    if len(tools) != 1 or tools[0].strict:
        return []
    return _notices(f"the schema of the tool {tools[0].name!r}", unenforced(tools[0].parameters))


def _clash_notices(prompt: Conversation | str | list[int], constraint: Constraint | None) -> list[str]:
    """Where tools and a regex or a grammar exclude each other. A JSON schema holds only for an answer in words."""
    if not isinstance(prompt, Conversation) or constraint is None or constraint.kind == "json_schema":
        return []
    if prompt.tool_choice == "required":
        return ["tool_choice forces a call, so the regex, the choices or the grammar did not apply"]
    if prompt.tools and prompt.tool_choice == "auto":
        return ["no tool could be called, since the whole reply follows the regex, the choices or the grammar"]
    return []


def _notices(subject: str, keywords: list[str]) -> list[str]:
    return [f"in {subject}, {', '.join(keywords)} could not be enforced in full"] if keywords else []


def with_notices(job: Job, notices: Iterable[str]) -> Job:
    """Tell the caller more of what was left out of its request. Each thing is said once."""
    return replace(job, notices=tuple(dict.fromkeys([*job.notices, *notices])))


def joined_salt(cache_salt: str | None, extra_key: str | None) -> str:
    """SGLang has two fields that keep requests from sharing KV."""
    salt = cache_salt or ""
    return f"{len(salt)}:{salt}{extra_key}" if extra_key else salt  # the length keeps ("ab", "c") from ("a", "bc")


def texts_of(field: str | list[str] | None) -> tuple[str, ...]:
    """The texts of a field that takes one or several. An empty one asks for nothing."""
    return tuple(filter(None, [field] if isinstance(field, str) else field or []))


def without_stops_if_json(job: Job) -> Job:
    """Take the caller's stops off a job whose whole answer is JSON by a grammar: a forced call, or one to a schema.

    The grammar ends such an answer. A stop could only cut it short, with a finish reason that looks like success.
    """
    is_forced_call = job.conversation is not None and job.conversation.tool_choice == "required"
    has_schema = job.constraint is not None and job.constraint.kind == "json_schema"
    if not (is_forced_call or has_schema):
        return job
    return replace(job, stop=(), stop_regex=(), params=replace(job.params, stop_token_ids=frozenset()))
