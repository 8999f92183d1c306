"""Reads request bodies as a trace. They go through the server's own translators, chat template and tokenizer."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from radix.contract.billing import public_length
from radix.tokens import WIDTH, Scope
from runtime.analysis.files import Numbered
from runtime.analysis.model_costs import DENSE, CheckpointShape, model_costs
from runtime.analysis.trace_item import TokenizedBody, TraceItem, convert, unwrap
from runtime.checkpoint.hub import find_folder
from runtime.config import DEFAULT_MODEL, Config
from runtime.errors import ConfigError, InvalidRequestError, TraceError
from runtime.front.job import Job
from runtime.prompt.codec import Codec
from runtime.protocols.anthropic.request import MessagesBody, to_job
from runtime.protocols.bodies import decode
from runtime.protocols.caller import DEFAULT_TENANT, Caller, Origin, parse_betas
from runtime.protocols.openai.chat_request import ChatBody, to_conversation

_CHAT_FIELDS = {"prompt_cache_options", "max_completion_tokens", "chat_template_kwargs", "reasoning_effort"}


class _Envelope(Struct):
    """What a body does not say. These keys may stand in the body itself, or in an object around it."""

    time: float | str | None = None  # in seconds, or as in ISO 8601
    timestamp: float | str | None = None  # the same, but a number is in ms unless it looks like seconds since 1970
    tenant: str = DEFAULT_TENANT
    betas: list[str] = []
    url: str = ""
    output_length: int = 0


def read_bodies(values: Numbered, model: str | None, tokenizer_path: str | None) -> list[TraceItem]:
    config = Config(model_path=model or DEFAULT_MODEL)
    folder = find_folder(config.model_path, with_weights=False)
    codec = Codec.load(folder, None, None, tokenizer_path=tokenizer_path)
    if checkpoint_shape_of(model).slots:
        codec.enable_checkpoints()
    items = []
    for line, value in values:
        envelope = convert(line, value, _Envelope)
        fields = unwrap(value)
        betas = envelope.betas or convert(line, fields.get("betas") or [], list[str])
        origin = Origin(caller=Caller(envelope.tenant), betas=parse_betas(betas))
        try:
            job = _job(origin, fields, envelope.url)
            assert not isinstance(job.prompt, list)
            prompt = codec.encode(job.prompt, job.tenant)
        except (InvalidRequestError, UnicodeError, TypeError) as error:
            raise TraceError(f"line {line}: {error}") from None
        num_tokens = len(prompt.tokens) // WIDTH
        markers = prompt.effective_breakpoints(config.min_cacheable_tokens)
        item = TraceItem(
            line=line,
            time_s=_seconds(line, envelope),
            symbols=prompt.tokens,
            num_tokens=num_tokens,
            output_tokens=max(envelope.output_length, 0),
            scope=Scope(job.tenant, job.namespace, public_length(markers)),
            markers=markers,
            checkpoints=prompt.checkpoints or (),
            store=job.store,
            body=TokenizedBody(job, prompt, codec.tokenizer),
        )
        items.append(item)
    return items


def checkpoint_shape_of(model: str | None) -> CheckpointShape:
    """A model that does not run here may still lend its template, and is then taken to need no checkpoints."""
    try:
        return model_costs(model)[1] if model else DENSE
    except ConfigError:
        return DENSE


def _job(origin: Origin, fields: dict[str, Any], url: str) -> Job:
    text = msgspec.json.encode(fields)
    if _is_chat(fields, url):
        body = decode(text, ChatBody)
        return body.to_job(origin, origin.id, to_conversation(origin, body))
    return to_job(origin, decode(text, MessagesBody), tools_first=Config.prompt_order == "tools-first")


def _is_chat(fields: dict[str, Any], url: str) -> bool:
    """Whether a body is OpenAI's. With no URL to tell, it must have something that only that protocol has.

    A body that both protocols accept is rendered alike by both.
    """
    if "chat/completions" in url:
        return True
    if "/messages" in url:
        return False

    def objects(value: object) -> list[dict[str, Any]]:
        return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    messages = objects(fields.get("messages"))
    return (
        not _CHAT_FIELDS.isdisjoint(fields)
        or isinstance(fields.get("tool_choice"), str)
        or any("function" in tool for tool in objects(fields.get("tools")))
        or any(message.get("role") in ("tool", "developer") or "tool_calls" in message for message in messages)
        or any("prompt_cache_breakpoint" in part for message in messages for part in objects(message.get("content")))
        or ("system" not in fields and any(message.get("role") == "system" for message in messages[:1]))
    )


def _seconds(line: int, envelope: _Envelope) -> float | None:
    given = envelope.timestamp if envelope.time is None else envelope.time
    if given is None:
        return None
    try:
        number = float(given)
    except ValueError:
        try:
            moment = datetime.fromisoformat(str(given))
        except ValueError:
            raise TraceError(f"line {line}: the time {given!a} is neither a number nor like 2026-01-31T12:00") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    is_epoch_ms = number >= 1e11
    is_relative_ms = envelope.time is None and number < 1e9
    return number / 1000 if is_epoch_ms or is_relative_ms else number
