"""`/v1/chat/completions`. Streamed or not, a choice has the same text, reasoning, calls and finish reason."""

from msgspec import Raw
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job, Output
from runtime.prompt.alignment import TextToken
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta, ThinkingDelta
from runtime.protocols.batch import Choice
from runtime.protocols.bodies import refuse_fields
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.openai.chat_request import ChatBody, to_conversation
from runtime.protocols.openai.common import Completion, finish_reason
from runtime.protocols.replies import ReplyPart, call_id, encoded, join_deltas, text_of, token_text


async def chat_completions(call: Call) -> Json | Stream:
    body = await call.read(ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs: needs logprobs to be true")
    if call.service.codec.tokenizer.adds_tokens:
        refuse_fields(body, "add_special_tokens")
    limits = (body.max_completion_tokens, body.max_tokens, call.service.info.limits.context_length)

    def make_job() -> Job:
        job = body.to_job(
            call,
            f"chatcmpl-{call.id}",
            to_conversation(call, body),
            max_new_tokens=next(limit for limit in limits if limit is not None),
            top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        return replace(job, notices=body.notices)

    job = await call.compute(make_job)
    writer = _ChatWriter(call, bool(body.logprobs))
    if body.stream:
        return Completion(call, body, job.id, "chat.completion.chunk").stream([job], writer.update)
    return await Completion(call, body, job.id, "chat.completion").whole([job], writer.whole)


class _ChatWriter:
    """Writes the choices of one reply as JSON."""

    def __init__(self, call: Call, has_logprobs: bool) -> None:
        self._tokenizer = call.service.codec.tokenizer
        self._has_logprobs = has_logprobs
        self._num_calls: dict[int, int] = {}  # for each choice that has started

    def whole(self, choice: Choice) -> Json:
        parts = join_deltas(choice.deltas)
        calls = [_call(part, part.text) for part in parts if part.kind is CallStart]
        text = text_of(choice.deltas)
        message: Json = {"role": "assistant", "content": None if calls and not text else text}
        if reasoning := "".join(part.text for part in parts if part.kind is ThinkingDelta):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._logprobs(choice, choice.tokens, choice.deltas)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(choice)}

    def update(self, choice: Choice, output: Output) -> list[Json]:
        index = choice.index
        chunks = []
        if index not in self._num_calls:
            self._num_calls[index] = 0
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        delta = self._merge(index, output.deltas)
        logprobs = self._logprobs(choice, output.tokens, output.deltas)
        if delta or (logprobs and logprobs["content"]):
            chunks.append(_chunk(index, delta, logprobs))
        if output.finish:
            chunks.append(_chunk(index, {}) | {"finish_reason": finish_reason(choice)})
        return chunks

    def _merge(self, index: int, deltas: list[Delta]) -> Json:
        """The `delta` field of one chunk, for the choice with this index."""
        merged: Json = {}
        for delta in deltas:
            if isinstance(delta, CallStart):
                merged.setdefault("tool_calls", []).append({"index": self._num_calls[index]} | _call(delta, ""))
                self._num_calls[index] += 1
            elif isinstance(delta, CallDelta):
                # The call may have started in an earlier chunk.
                calls = merged.setdefault("tool_calls", [{"index": self._num_calls[index] - 1, "function": {}}])
                function = calls[-1]["function"]
                function["arguments"] = function.get("arguments", "") + delta.json
            else:
                key = "content" if isinstance(delta, TextDelta) else "reasoning_content"
                merged[key] = merged.get(key, "") + delta.text
        return merged

    def _logprobs(self, choice: Choice, tokens: list[int], deltas: list[Delta]) -> Json | None:
        """Only the tokens of `content` have an entry, so their bytes spell it."""
        if not self._has_logprobs:
            return None
        found = choice.aligner.feed(tokens, text_of(deltas), final=choice.finish is not None)
        return {"content": [self._entry(choice, each) for each in found], "refusal": None}

    def _entry(self, choice: Choice, token: TextToken) -> Raw:
        score = choice.logprobs[token.position]
        top = [_token(self._tokenizer.piece(other), logprob) for other, logprob in score.top]
        return encoded(_token(token.piece, score.logprob) | {"top_logprobs": top})


def _token(piece: bytes, logprob: float) -> Json:
    return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}


def _chunk(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _call(call: CallStart | ReplyPart, arguments: str) -> Json:
    return {"id": call_id("call", call), "type": "function", "function": {"name": call.name, "arguments": arguments}}
