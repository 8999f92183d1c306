"""A whole reply: the parts that its deltas add up to, and the message that it is when a caller sends it back."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from runtime.prompt.conversation import (
    CallDelta,
    CallStart,
    ContentBlock,
    Delta,
    Message,
    Text,
    TextDelta,
    Thinking,
    ThinkingDelta,
    ToolCall,
)


class ReplyPart(Struct):
    """A run of text or thinking, or one tool call, whose text is then its arguments."""

    kind: type[TextDelta | ThinkingDelta | CallStart]
    pieces: list[str]
    name: str = ""
    id_suffix: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def join_deltas(deltas: Iterable[Delta]) -> list[ReplyPart]:
    """Join the deltas of a stream into the parts of a whole reply."""
    parts: list[ReplyPart] = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            parts.append(ReplyPart(CallStart, [], delta.name, delta.id_suffix))
        elif isinstance(delta, CallDelta):
            parts[-1].pieces.append(delta.json)
        elif parts and parts[-1].kind is type(delta):
            parts[-1].pieces.append(delta.text)
        elif delta.text:
            parts.append(ReplyPart(type(delta), [delta.text]))
    return parts


def as_message(parts: list[ReplyPart], id_stem: str) -> Message:
    """A protocol gives each call a random id. Here they are made from `id_stem` instead."""
    blocks: list[ContentBlock] = []
    for index, part in enumerate(parts):
        if part.kind is CallStart:
            blocks.append(ToolCall(f"{id_stem}{index}{id_stem}{part.id_suffix}", part.name, _arguments(part.text)))
        elif part.kind is ThinkingDelta:
            blocks.append(Thinking(part.text))
        else:
            blocks.append(Text(part.text))
    return Message("assistant", tuple(blocks) or (Text(""),))


def _arguments(text: str) -> dict[str, Any] | str:
    """Those of a call that was cut short are not JSON, and stay text."""
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return text
