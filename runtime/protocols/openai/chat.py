"""`/v1/chat/completions`. Streamed or not, a choice has the same text, reasoning, calls and finish reason."""

from runtime.errors import InvalidRequestError
from runtime.front.job import Output
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta, ThinkingDelta
from runtime.protocols.batch import Choice
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.caller import new_id
from runtime.protocols.openai.chat_request import ChatBody, to_conversation
from runtime.protocols.openai.common import Completion, finish_reason
from runtime.protocols.replies import join_deltas, text_of, token_text
from runtime.scheduling.request import Logprob


async def chat_completions(call: Call) -> Json | Stream:
    body = await call.read(ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs: needs logprobs to be true")
    limits = (body.max_completion_tokens, body.max_tokens, call.service.info.limits.context_length)
    job = body.to_job(
        call,
        f"chatcmpl-{call.id}",
        await call.compute(to_conversation, call, body),
        max_new_tokens=next(limit for limit in limits if limit is not None),
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    writer = _ChatWriter(call, bool(body.logprobs))
    if body.stream:
        return Completion(call, body, job.id, "chat.completion.chunk", body.notice).stream([job], writer.update)
    return await Completion(call, body, job.id, "chat.completion", body.notice).whole([job], writer.whole)


class _ChatWriter:
    """Writes the choices of one reply as JSON."""

    def __init__(self, call: Call, has_logprobs: bool) -> None:
        self._tokenizer = call.service.codec.tokenizer
        self._has_logprobs = has_logprobs
        self._num_calls: dict[int, int] = {}  # for each choice that has started

    def whole(self, choice: Choice) -> Json:
        parts = join_deltas(choice.deltas)
        calls = [_call(part.name, part.text) for part in parts if part.kind is CallStart]
        text = text_of(choice.deltas)
        message: Json = {"role": "assistant", "content": None if calls and not text else text}
        if reasoning := "".join(part.text for part in parts if part.kind is ThinkingDelta):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._logprobs(choice.logprobs)
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(choice)}

    def update(self, choice: Choice, output: Output) -> list[Json]:
        index = choice.index
        chunks = []
        if index not in self._num_calls:
            self._num_calls[index] = 0
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        delta = self._merge(index, output.deltas)
        if delta or output.logprobs:
            chunks.append(_chunk(index, delta, self._logprobs(output.logprobs)))
        if output.finish:
            chunks.append(_chunk(index, {}) | {"finish_reason": finish_reason(choice)})
        return chunks

    def _merge(self, index: int, deltas: list[Delta]) -> Json:
        """The `delta` field of one chunk, for the choice with this index."""
        merged: Json = {}
        for delta in deltas:
            if isinstance(delta, CallStart):
                merged.setdefault("tool_calls", []).append({"index": self._num_calls[index]} | _call(delta.name, ""))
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

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        if not self._has_logprobs:
            return None
        content = [
            self._token(each.token, each.logprob) | {"top_logprobs": [self._token(*top) for top in each.top]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}


def _chunk(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _call(name: str, arguments: str) -> Json:
    return {"id": f"call_{new_id()}", "type": "function", "function": {"name": name, "arguments": arguments}}
