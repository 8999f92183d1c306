"""The Messages API. Streamed or not, a reply has the same blocks, stop reason and usage."""

from typing import Any

import msgspec

from runtime.errors import InvalidRequestError
from runtime.front.job import Admission, Job
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta, ThinkingDelta
from runtime.prompt.replies.parts import ReplyPart, join_deltas
from runtime.protocols.anthropic.edits import apply_edits
from runtime.protocols.anthropic.request import MessagesBody, to_job
from runtime.protocols.batch import Choice, submit
from runtime.protocols.bodies import decode
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.replies import call_id, engine_usage, refuse_if_aborted
from runtime.protocols.signatures import seal

_STOP_REASONS = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}


async def messages(call: Call) -> Json | Stream:
    body, job, edits = await _read_to_answer(call)
    if body.stream:
        return _stream(call, job, body.omits_thinking, edits)
    with await submit(call.service, [job]) as batch:
        await batch.finish()
    choice = batch.choices[0]
    ending = _ending(choice)
    content = [_block(part, body.omits_thinking) for part in join_deltas(choice.deltas)]
    return _message(call, job, choice.admission, content, len(choice.tokens)) | ending | _report(edits)


async def read_job(call: Call) -> Job:
    """What `messages` would run."""
    _, job, _ = await _read_to_answer(call)
    return job


async def count_tokens(call: Call) -> Json:
    _, job, edits = await _read(call)
    await call.compute(call.check_size_for_counting, job)  # prompts beyond the context are counted too
    num_tokens = await call.service.count_tokens(job)
    if edits is None:
        return {"input_tokens": num_tokens}
    num_unedited = num_tokens + sum(edit["cleared_input_tokens"] for edit in edits)
    return {"input_tokens": num_tokens, "context_management": {"original_input_tokens": num_unedited}}


async def probe(call: Call) -> Json:
    """The usage that a Messages body would get now, with no effect on the cache."""
    _, job, _ = await _read(call)
    return await probe_job(call, job)


async def probe_job(call: Call, job: Job) -> Json:
    admission = await call.service.probe(job)
    return _usage(job, admission, 0) | {"diagnostics": _diagnostics(admission)}


async def _read_to_answer(call: Call) -> tuple[MessagesBody, Job, list[Json] | None]:
    body, job, edits = await _read(call)
    if body.max_tokens is None:
        raise InvalidRequestError("max_tokens: required; 0 only fills the cache")
    return body, job, edits


async def _read(call: Call) -> tuple[MessagesBody, Job, list[Json] | None]:
    """Also returns the edits that were made to the context; None if the body asks for none."""
    body = await call.read(MessagesBody)
    tools_first = call.service.config.prompt_order == "tools-first"
    job = await call.compute(to_job, call, body, tools_first)
    if body.context_management is None:
        return body, job, None
    return body, *await apply_edits(call, job, body.context_management)


def _report(edits: list[Json] | None) -> Json:
    return {} if edits is None else {"context_management": {"applied_edits": edits}}


async def _stream(call: Call, job: Job, omits_thinking: bool, edits: list[Json] | None) -> Stream:
    with await submit(call.service, [job]) as batch:
        await batch.wait_for_refusal()
        yield []
        choice = batch.choices[0]
        admission = await choice.generation.admission()
        yield [{"type": "message_start", "message": _message(call, job, admission, [], 0)}]
        blocks = _BlockStream(omits_thinking)
        while updates := await batch.next():
            events = []
            for _, output in updates:
                for delta in output.deltas:
                    events += blocks.add(delta)
            yield events
        usage = _usage(job, admission, len(choice.tokens))
        last_delta = {"type": "message_delta", "delta": _ending(choice), "usage": usage} | _report(edits)
        yield [*blocks.close(), last_delta, {"type": "message_stop"}]


class _BlockStream:
    """Turns deltas into the events that open, fill and close content blocks."""

    def __init__(self, omits_thinking: bool) -> None:
        self._omits_thinking = omits_thinking
        self._index = -1
        self._open: ReplyPart | None = None

    def add(self, delta: Delta) -> list[Json]:
        if isinstance(delta, CallStart):
            return self._start(ReplyPart(CallStart, [], delta.name, delta.id_suffix))
        if isinstance(delta, CallDelta):
            return [self._delta({"type": "input_json_delta", "partial_json": delta.json})]
        if not delta.text:
            return []
        part = self._open
        events = []
        if part is None or part.kind is not type(delta):
            part = ReplyPart(type(delta), [])
            events = self._start(part)
        if isinstance(delta, TextDelta):
            events.append(self._delta({"type": "text_delta", "text": delta.text}))
        elif self._omits_thinking:
            part.pieces.append(delta.text)  # it is sent at the end, inside the signature
        else:
            events.append(self._delta({"type": "thinking_delta", "thinking": delta.text}))
        return events

    def close(self) -> list[Json]:
        part = self._open
        if part is None:
            return []
        self._open = None
        stop = {"type": "content_block_stop", "index": self._index}
        if part.kind is ThinkingDelta:
            return [self._delta({"type": "signature_delta", "signature": seal(part.text)}), stop]
        return [stop]

    def _start(self, part: ReplyPart) -> list[Json]:
        events = self.close()
        self._open = part
        self._index += 1
        block = _block(part, omits_thinking=False)
        if part.kind is ThinkingDelta:
            block["signature"] = ""  # it follows as a delta
        return [*events, {"type": "content_block_start", "index": self._index, "content_block": block}]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _block(part: ReplyPart, omits_thinking: bool) -> Json:
    if part.kind is TextDelta:
        return {"type": "text", "text": part.text}
    if part.kind is ThinkingDelta and omits_thinking:
        return {"type": "thinking", "thinking": "", "signature": seal(part.text)}
    if part.kind is ThinkingDelta:
        return {"type": "thinking", "thinking": part.text, "signature": seal("")}
    return {"type": "tool_use", "id": call_id("toolu", part), "name": part.name, "input": _arguments(part) or {}}


def _arguments(call: ReplyPart) -> Json | None:
    """None if the call was cut short or cannot be read. The stop reason then says so."""
    try:
        return decode(call.text.encode(), dict[str, Any])
    except InvalidRequestError:
        return None


def _message(call: Call, job: Job, admission: Admission, content: list[Json], num_output_tokens: int) -> Json:
    return {
        "id": job.id,
        "type": "message",
        "role": "assistant",
        "model": call.model_name,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(job, admission, num_output_tokens),
        "diagnostics": _diagnostics(admission),
    }


def _ending(choice: Choice) -> Json:
    assert choice.finish is not None
    reason = choice.finish.reason
    refuse_if_aborted(choice.finish)
    stop_reason = _STOP_REASONS[reason]
    if reason in ("stop", "stop_string"):
        calls = [part for part in join_deltas(choice.deltas) if part.kind is CallStart]
        if any(_arguments(call) is None for call in calls):
            stop_reason = "schema_enforcement_failed"
        elif calls and reason == "stop":
            stop_reason = "tool_use"
    matched = choice.finish.matched if stop_reason == "stop_sequence" else None
    return {"stop_reason": stop_reason, "stop_sequence": matched}


def _usage(job: Job, admission: Admission, num_output_tokens: int) -> Json:
    usage = admission.usage
    return {
        "input_tokens": usage.input_tokens,
        "cache_creation_input_tokens": usage.cache_creation_input_tokens,
        "cache_read_input_tokens": usage.cache_read_input_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.ephemeral_5m_input_tokens,
            "ephemeral_1h_input_tokens": usage.ephemeral_1h_input_tokens,
        },
        "output_tokens": num_output_tokens,
        "engine": engine_usage(job, admission),
    }


def _diagnostics(admission: Admission) -> Json | None:
    if admission.comparison is None:
        return None
    fields = msgspec.structs.asdict(admission.comparison)
    return {"cache_miss_reason": {name: value for name, value in fields.items() if value is not None}}
