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
from runtime.protocols.detection import api_of
from runtime.protocols.openai.chat_request import ChatBody, to_conversation
from runtime.protocols.responses.request import Inputs, ResponsesBody, translate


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
    match api_of(fields, url):
        case "messages":
            return to_job(origin, decode(text, MessagesBody), tools_first=Config.prompt_order == "tools-first")
        case "chat":
            chat = decode(text, ChatBody)
            return chat.to_job(origin, origin.id, to_conversation(origin, chat))
        case "responses":
            body = decode(text, ResponsesBody)
            if body.previous_response_id:
                raise InvalidRequestError(
                    "previous_response_id: only the server has that response; analyse its --request-log instead"
                )
            return translate(origin, body, Inputs([], body.input_items)).job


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
