"""Turns a reply's deltas into output items, and into the events that open, fill and close them.

A reply that is not streamed goes through the same writer, so it has the same items.
"""

from collections import deque
from itertools import groupby

from msgspec import Raw

from runtime.front.job import Output
from runtime.prompt.conversation import CallDelta, CallStart, Delta, TextDelta, ThinkingDelta
from runtime.prompt.replies.alignment import TextToken
from runtime.prompt.tokenizer import Tokenizer
from runtime.protocols.batch import Choice
from runtime.protocols.bodies import decode_arguments
from runtime.protocols.call import Json
from runtime.protocols.caller import new_id
from runtime.protocols.replies import call_id, logprob_entry, text_of
from runtime.protocols.responses.custom_input import CustomInput
from runtime.protocols.responses.tools import Callee, Toolbox
from runtime.protocols.signatures import seal


def event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}


class _OpenItem:
    """An item whose text still grows."""

    def __init__(self, index: int, id_prefix: str, fields: Json) -> None:
        self.index = index
        self.json: Json = {"id": f"{id_prefix}_{new_id()}", "status": "in_progress"} | fields
        self._pieces: list[str] = []

    def _event(self, name: str, /, **fields: object) -> Json:
        return event(name, item_id=self.json["id"], output_index=self.index, **fields)


class _Thought(_OpenItem):
    def __init__(self, index: int, is_sealed: bool) -> None:
        super().__init__(index, "rs", {"type": "reasoning", "summary": [], "content": []})
        self._is_sealed = is_sealed

    def start(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("reasoning_text.delta", content_index=0, delta=text)]

    def end(self, status: str) -> list[Json]:
        text = "".join(self._pieces)
        part = {"type": "reasoning_text", "text": text}
        self.json |= {"status": status, "content": [part]}
        if self._is_sealed:
            self.json["encrypted_content"] = seal(text)
        return [
            self._event("reasoning_text.done", content_index=0, text=text),
            self._event("content_part.done", content_index=0, part=part),
        ]


class _Text(_OpenItem):
    def __init__(self, index: int) -> None:
        super().__init__(index, "msg", {"type": "message", "role": "assistant", "content": []})
        self._logprobs: list[Raw] = []

    def start(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=_text_part("", []))]

    def add(self, text: str, logprobs: list[Raw]) -> list[Json]:
        if not (text or logprobs):
            return []
        self._pieces.append(text)
        self._logprobs += logprobs
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)]

    def end(self, status: str) -> list[Json]:
        text = "".join(self._pieces)
        part = _text_part(text, self._logprobs)
        self.json |= {"status": status, "content": [part]}
        return [
            self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs),
            self._event("content_part.done", content_index=0, part=part),
        ]


class _Call(_OpenItem):
    """Its status depends only on its arguments: those that are whole can be run, however the reply has ended."""

    def __init__(self, index: int, start: CallStart, callee: Callee) -> None:
        fields: Json = {"type": callee.item_type, "call_id": call_id("call", start)}
        names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
        match callee.item_type:
            case "function_call":
                super().__init__(index, "fc", fields | names | {"arguments": ""})
            case "custom_tool_call":
                super().__init__(index, "ctc", fields | names | {"input": ""})
            case "tool_search_call":
                super().__init__(index, "tsc", fields | {"execution": "client", "arguments": {}})
        self._type = callee.item_type
        self._custom = CustomInput()

    def start(self) -> list[Json]:
        return []

    def add(self, arguments: str) -> list[Json]:
        text = self._custom.feed(arguments) if self._type == "custom_tool_call" else arguments
        self._pieces.append(text)
        if not text or self._type == "tool_search_call":
            return []
        name = "function_call_arguments" if self._type == "function_call" else "custom_tool_call_input"
        return [self._event(f"{name}.delta", delta=text)]

    def end(self, status: str) -> list[Json]:
        text = "".join(self._pieces)
        if self._type == "custom_tool_call":
            self.json |= {"status": _status(self._custom.is_complete), "input": text}
            return [self._event("custom_tool_call_input.done", input=text)]
        arguments = decode_arguments(text)
        self.json["status"] = _status(bool(text) and isinstance(arguments, dict))
        if self._type == "tool_search_call":
            self.json["arguments"] = arguments
            return []
        self.json["arguments"] = text
        return [self._event("function_call_arguments.done", name=self.json["name"], arguments=text)]


class OutputWriter:
    """Writes the output of one response."""

    def __init__(self, toolbox: Toolbox, tokenizer: Tokenizer, *, seals_thoughts: bool) -> None:
        self.items: list[Json] = []  # those that are closed
        self._toolbox = toolbox
        self._tokenizer = tokenizer
        self._seals_thoughts = seals_thoughts
        self._open: _Thought | _Text | _Call | None = None
        self._has_calls = False
        self._has_text = False
        self._text_length = 0  # of all the messages so far
        self._unsent: deque[tuple[TextToken, Raw]] = deque()  # the logprobs of text that is still to be written

    def write(self, choice: Choice, output: Output) -> list[Json]:
        if choice.job.params.top_logprobs is not None:
            self._align(choice, output)
        events = []
        for kind, run in groupby(output.deltas, type):
            for delta in run if kind is CallStart else [_joined(list(run))]:
                events += self._add(delta)
        if output.finish:
            events += self._finish(is_cut=output.finish.reason not in ("stop", "stop_string"))
        return events

    def _align(self, choice: Choice, output: Output) -> None:
        # A token that ends a message and starts a tag must be decided on before that message closes.
        is_last = output.finish is not None or any(isinstance(delta, CallStart) for delta in output.deltas)
        for token in choice.aligner.feed(output.tokens, text_of(output.deltas), final=is_last):
            self._unsent.append((token, logprob_entry(self._tokenizer, token.piece, choice.logprobs[token.position])))

    def _logprobs(self) -> list[Raw]:
        entries = []
        while self._unsent and self._unsent[0][0].text_offset < self._text_length:
            entries.append(self._unsent.popleft()[1])
        return entries

    def _add(self, delta: Delta) -> list[Json]:
        index = len(self.items) + (self._open is not None)
        match delta, self._open:
            case CallStart(name), _:
                self._has_calls = True
                return self._start(_Call(index, delta, self._toolbox.callee(name)))
            case CallDelta(arguments), _Call() as call:
                return call.add(arguments)
            case TextDelta(text), _Text() as message:
                self._text_length += len(text)
                return message.add(text, self._logprobs())
            case ThinkingDelta(text), _Thought() as thought if text:
                return thought.add(text)
            case TextDelta(text), _ if text:
                self._has_text = True
                return self._start(_Text(index)) + self._add(delta)
            case ThinkingDelta(text), _ if text:
                return self._start(_Thought(index, self._seals_thoughts)) + self._add(delta)
        return []

    def _start(self, item: _Thought | _Text | _Call) -> list[Json]:
        events = self._close("completed", "commentary")
        self._open = item
        return [*events, event("output_item.added", output_index=item.index, item=dict(item.json)), *item.start()]

    def _finish(self, *, is_cut: bool) -> list[Json]:
        events = []
        if not (is_cut or self._has_text or self._has_calls):  # clients look for a message, even in an empty answer
            events = self._start(_Text(len(self.items) + (self._open is not None)))
        return events + self._close(_status(not is_cut), "commentary" if self._has_calls else "final_answer")

    def _close(self, status: str, phase: str) -> list[Json]:
        item = self._open
        if item is None:
            return []
        self._open = None
        events = []
        if isinstance(item, _Text):
            item.json["phase"] = phase
            events = item.add("", self._logprobs())
        events += item.end(status)
        self.items.append(item.json)
        # Codex runs a call as soon as it is done, whatever its status, and half of a script would still run.
        if (item.json["type"], item.json["status"]) == ("custom_tool_call", "incomplete"):
            return []
        return [*events, event("output_item.done", output_index=item.index, item=item.json)]


def _joined(run: list[Delta]) -> Delta:
    """Deltas of one kind as one."""
    first = run[0]
    if isinstance(first, TextDelta | ThinkingDelta):
        return type(first)("".join(each.text for each in run if isinstance(each, TextDelta | ThinkingDelta)))
    return CallDelta("".join(each.json for each in run if isinstance(each, CallDelta)))


def _text_part(text: str, logprobs: list[Raw]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _status(is_complete: bool) -> str:
    return "completed" if is_complete else "incomplete"
