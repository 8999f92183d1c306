"""`/v1/chat/completions`. Streamed or not, a choice has the same text, reasoning, calls and finish reason."""

from contextlib import aclosing

from radix.tokens import unpack
from runtime.front.job import Output
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta, ThinkingDelta
from runtime.prompt.replies.parts import ReplyPart, join_deltas
from runtime.protocols.batch import Choice
from runtime.protocols.call import Call, Json, Stream
from runtime.protocols.openai.chat_request import ChatBody, to_job
from runtime.protocols.openai.envelope import Completion, finish_reason, prompt_logprobs
from runtime.protocols.openai.prediction import with_prediction
from runtime.protocols.replies import call_id, logprob_entry, text_of
from runtime.protocols.unsupported import Refused


async def chat_completions(call: Call) -> Json | Stream:
    body = await call.read(ChatBody)
    if call.service.codec.tokenizer.adds_tokens:
        Refused().check("add_special_tokens", body.add_special_tokens)
    job = await call.compute(to_job, call, body, call.context_length)
    job = await with_prediction(call.service, job, body.prediction)
    writer = _ChatWriter(call, body)
    if body.stream:
        return _stream(Completion(call, body, job.id, "chat.completion.chunk").stream([job], writer.update), writer)
    return await Completion(call, body, job.id, "chat.completion").whole([job], writer.whole) | writer.about_prompt


async def _stream(stream: Stream, writer: "_ChatWriter") -> Stream:
    """What was asked about the prompt goes into the first chunk."""
    is_first = True
    async with aclosing(stream):
        async for chunks in stream:
            if chunks and is_first:
                chunks[0] |= writer.about_prompt
                is_first = False
            yield chunks


class _ChatWriter:
    """Writes the choices of one reply as JSON."""

    def __init__(self, call: Call, body: ChatBody) -> None:
        self.about_prompt: Json = {}  # fields for the envelope; they are known once a choice has been written
        self._tokenizer = call.service.codec.tokenizer
        self._body = body
        self._has_reasoning = body.thinking_setting.is_shown
        self._num_calls: dict[int, int] = {}  # for each choice that has started

    def whole(self, choice: Choice) -> Json:
        parts = join_deltas(choice.deltas)
        calls = [_call(part, part.text) for part in parts if part.kind is CallStart]
        text = text_of(choice.deltas)
        message: Json = {"role": "assistant", "content": None if calls and not text else text}
        reasoning = "".join(part.text for part in parts if part.kind is ThinkingDelta)
        if reasoning and self._has_reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._logprobs(choice, choice.tokens, choice.deltas)
        self._describe_prompt(choice)
        whole = {"index": choice.index, "message": message, "logprobs": logprobs} | self._token_ids(choice.tokens)
        return whole | {"finish_reason": finish_reason(choice)}

    def update(self, choice: Choice, output: Output) -> list[Json]:
        index = choice.index
        chunks = []
        if index not in self._num_calls:
            self._num_calls[index] = 0
            self._describe_prompt(choice)
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        delta = self._merge(index, output.deltas)
        logprobs = self._logprobs(choice, output.tokens, output.deltas)
        token_ids = self._token_ids(output.tokens)
        if delta or token_ids or (logprobs and logprobs["content"]):
            chunks.append(_chunk(index, delta, logprobs) | token_ids)
        if output.finish:
            chunks.append(_chunk(index, {}) | {"finish_reason": finish_reason(choice)})
        return chunks

    def _describe_prompt(self, choice: Choice) -> None:
        if self.about_prompt:
            return
        if self._body.return_token_ids:
            self.about_prompt["prompt_token_ids"] = unpack(choice.generation.prompt.inputs).tolist()
        if self._body.prompt_logprobs is not None:
            self.about_prompt["prompt_logprobs"] = prompt_logprobs(self._tokenizer, choice, self._body.prompt_logprobs)

    def _token_ids(self, tokens: list[int]) -> Json:
        return {"token_ids": tokens} if self._body.return_token_ids else {}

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
            elif isinstance(delta, TextDelta) or self._has_reasoning:
                key = "content" if isinstance(delta, TextDelta) else "reasoning_content"
                merged[key] = merged.get(key, "") + delta.text
        return merged

    def _logprobs(self, choice: Choice, tokens: list[int], deltas: list[Delta]) -> Json | None:
        """Only the tokens of `content` have an entry, so their bytes spell it."""
        if not self._body.logprobs:
            return None
        found = choice.aligner.feed(tokens, text_of(deltas), final=choice.finish is not None)
        num_top = self._body.top_logprobs or 0  # prompt_logprobs may have asked the engine for more
        entries = [
            logprob_entry(self._tokenizer, each.piece, choice.logprobs[each.position], num_top) for each in found
        ]
        return {"content": entries, "refusal": None}


def _chunk(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _call(call: CallStart | ReplyPart, arguments: str) -> Json:
    return {"id": call_id("call", call), "type": "function", "function": {"name": call.name, "arguments": arguments}}
