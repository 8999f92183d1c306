"""Reads request bodies as a trace. They go through the server's own translators, chat template and tokenizer."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from radix.contract.billing import public_length
from radix.tokens import WIDTH, Scope
from runtime.analysis.sizes.model_costs import checkpoint_shape_of, is_config_file
from runtime.analysis.traces.cause_counter import CauseCounter
from runtime.analysis.traces.files import Numbered
from runtime.analysis.traces.item import MAX_LENGTH, TokenizedBody, TraceItem, convert, unwrap
from runtime.analysis.traces.times import Times
from runtime.checkpoint.gguf.folder import RefusedFileError
from runtime.checkpoint.hub import find_folder, find_tokenizer
from runtime.config import DEFAULT_MODEL, Config
from runtime.errors import ConfigError, InvalidRequestError, TraceError
from runtime.front.job import Job
from runtime.images.sight import Blindness, Sight, find_sight
from runtime.prompt.codec import Codec
from runtime.protocols.anthropic.request import MessagesBody, to_job
from runtime.protocols.bodies import decode
from runtime.protocols.caller import DEFAULT_TENANT, Caller, Origin, parse_betas
from runtime.protocols.detection import api_of
from runtime.protocols.openai import chat_request
from runtime.protocols.responses.request import Inputs, ResponsesBody, translate


class _Envelope(Struct):
    """What a body does not say. These keys may stand in the body itself, or in an object around it."""

    time: float | str | None = None  # usually in seconds
    timestamp: float | str | None = None  # usually in ms
    tenant: str = DEFAULT_TENANT
    betas: list[str] = []
    url: str = ""
    output_length: int = 0


def read_bodies(
    values: Numbered,
    times: Times,
    skipped: CauseCounter,
    notes: list[str],
    model: str | None,
    tokenizer_path: str | None,
) -> list[TraceItem]:
    codec, sight = _load_codec(model, tokenizer_path, notes)
    items = []
    for line, value in values:
        try:
            envelope = convert(line, value, _Envelope)
            item = _to_item(line, envelope, unwrap(value), codec, sight)
            if envelope.time is None:
                times.add(item, envelope.timestamp, "ms")
            else:
                times.add(item, envelope.time, "s")
        except (InvalidRequestError, TraceError, UnicodeError, TypeError, OverflowError, RecursionError) as error:
            skipped.add(line, str(error).removeprefix(f"line {line}: "))
        else:
            items.append(item)
    return items


def _load_codec(model: str | None, tokenizer_path: str | None, notes: list[str]) -> tuple[Codec, Sight | Blindness]:
    try:
        if model and is_config_file(model):
            raise RefusedFileError(f"{model} is only a config")
        folder = find_folder(model or DEFAULT_MODEL, with_weights=False)
    except RefusedFileError as refusal:
        if not tokenizer_path:
            raise ConfigError(f"request bodies need a tokenizer, so add --tokenizer-path: {refusal}") from None
        folder = find_tokenizer(tokenizer_path)
    has_config = (folder / "config.json").exists()  # a folder with only a tokenizer has none
    sight = find_sight(Config(tokenizer_path=tokenizer_path), folder) if has_config else Blindness("")
    codec = Codec.load(folder, None, None, tokenizer_path=tokenizer_path, sight=sight)
    if not tokenizer_path and not (folder / "tokenizer.json").exists():
        notes.append(
            "--model has no tokenizer.json, so each byte counts as a token; add --tokenizer-path for real counts"
        )
    if checkpoint_shape_of(model).slots:
        codec.enable_checkpoints()
    return codec, sight


def _to_item(
    line: int, envelope: _Envelope, fields: dict[str, Any], codec: Codec, sight: Sight | Blindness
) -> TraceItem:
    betas = envelope.betas or convert(line, fields.get("betas") or [], list[str])
    origin = Origin(caller=Caller(envelope.tenant), betas=parse_betas(betas), sight=sight)
    job = _job(origin, fields, envelope.url)
    assert job.conversation
    conversation = codec.measured_chat(job.conversation, None)  # so that the trace holds no image's file
    job = replace(job, prompt=conversation)
    prompt = codec.encode(conversation, job.tenant)
    markers = prompt.effective_breakpoints(Config.min_cacheable_tokens)
    return TraceItem(
        line=line,
        time_s=None,
        symbols=prompt.tokens,
        num_tokens=len(prompt.tokens) // WIDTH,
        output_tokens=min(max(envelope.output_length, 0), MAX_LENGTH),
        scope=Scope(job.tenant, job.namespace, public_length(markers)),
        markers=markers,
        checkpoints=prompt.checkpoints or (),
        store=job.store,
        body=TokenizedBody(job, prompt, codec),
    )


def _job(origin: Origin, fields: dict[str, Any], url: str) -> Job:
    text = msgspec.json.encode(fields)
    match api_of(fields, url):
        case "messages":
            return to_job(origin, decode(text, MessagesBody), tools_first=Config.prompt_order == "tools-first")
        case "chat":
            return chat_request.to_job(origin, decode(text, chat_request.ChatBody))
        case "responses":
            body = decode(text, ResponsesBody)
            if body.previous_response_id:
                raise InvalidRequestError(
                    "previous_response_id: only the server has that response; analyse its --request-log instead"
                )
            return translate(origin, body, Inputs([], body.input_items)).job
