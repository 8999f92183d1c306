"""The blocks of a conversation in wire order, and where they and their breakpoints end in the prompt.

A block's end covers every earlier block and no token of a later one. Where a template reorders content both cannot
hold, and the second wins: a breakpoint may fall short of its block, but never shares what comes after it.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from radix.contract.billing import MAX_BREAKPOINTS, Breakpoint
from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import (
    Block,
    Conversation,
    Marker,
    Message,
    Section,
    Span,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolResult,
)
from runtime.prompt.marks import END, START

_ALLOWED = {"system": (Text,), "user": (Text, ToolResult), "assistant": (Text, Thinking, ToolCall)}
_WIRE_NAMES = {Thinking: "thinking", ToolCall: "tool_use", ToolResult: "tool_result"}


class Item(NamedTuple):
    section: Section
    path: str
    label: str  # in marks; only digits and dots, which no filter of a template changes
    block: Block | Tool
    marker: Marker | None


class Outline:
    """A conversation's blocks with their paths. Making one checks the conversation."""

    def __init__(self, conversation: Conversation) -> None:
        if not conversation.messages:
            raise InvalidRequestError("messages: at least one message is required")
        self.tools = [
            Item("tools", f"tools.{i}", f"{i}", tool, tool.marker) for i, tool in enumerate(conversation.tools)
        ]
        self.messages = list(_messages(conversation.messages))
        self._items = self.tools + [item for _, items in self.messages for item in items]
        names = set()
        for item, tool in zip(self.tools, conversation.tools, strict=True):
            if tool.name in names:
                raise InvalidRequestError(f"{item.path}: tool names must be unique, but {tool.name!r} is used twice")
            names.add(tool.name)
        _check_markers([(item, item.marker) for item in self._items if item.marker])

    def locate(
        self, positions: dict[str, int], num_tokens: int, lookback_blocks: int | None
    ) -> tuple[tuple[Span, ...], tuple[Breakpoint, ...]]:
        """Spans and breakpoints, from the positions of the marks. A template may have dropped any block."""
        reach = accumulate((positions.get(END + item.label, 0) for item in self._items), max)
        starts = (positions.get(START + item.label, num_tokens) for item in reversed(self._items))
        limits = list(accumulate(starts, min, initial=num_tokens))[-2::-1]
        spans, breakpoints = [], []
        steps: list[int] = []  # the ends that look-back counts
        previous = None
        for (section, path, _, block, marker), end in zip(self._items, map(min, reach, limits), strict=True):
            kind = type(block)
            if not _is_absent(block):
                spans.append(Span(section, path, end))
                if kind is not previous or kind not in (ToolCall, ToolResult):
                    steps.append(end)
                previous = kind
            if marker:
                earliest = steps[-lookback_blocks] if lookback_blocks and len(steps) > lookback_blocks else 0
                breakpoints.append(Breakpoint(end, marker.ttl, marker.scope, earliest))
        return tuple(spans), tuple(breakpoints)


def _is_absent(block: Block | Tool) -> bool:
    return not block.text if isinstance(block, Text) else isinstance(block, Tool) and block.deferred


def _messages(messages: tuple[Message, ...]) -> Iterator[tuple[str, list[Item]]]:
    num_system_blocks = index = 0
    for message in messages:
        section: Section
        if message.role == "system" and index == 0:
            section, stem, label, first = "system", "system", "", num_system_blocks
            num_system_blocks += len(message.blocks)
        else:
            section, stem, label, first = "messages", f"messages.{index}.content", str(index), 0
            index += 1
        items = []
        for number, block in enumerate(message.blocks, first):
            if not isinstance(block, _ALLOWED[message.role]):
                name = _WIRE_NAMES[type(block)]
                raise InvalidRequestError(f"{stem}.{number}: a {message.role} message cannot hold a {name} block")
            marker = None if isinstance(block, Thinking) else block.marker
            items.append(Item(section, f"{stem}.{number}", f"{label}.{number}", block, marker))
        yield message.role, items


def _check_markers(marked: list[tuple[Item, Marker]]) -> None:
    if len(marked) > MAX_BREAKPOINTS:
        raise InvalidRequestError(
            f"A maximum of {MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(marked)}."
        )
    order = "Blocks are processed in this order: `tools`, `system`, `messages`."
    before = Marker("1h", "global")
    for item, marker in marked:
        if isinstance(item.block, Text) and not item.block.text:
            raise InvalidRequestError(f"{item.path}: cache_control cannot be set for empty text blocks")
        if (before.ttl, marker.ttl) == ("5m", "1h"):
            raise InvalidRequestError(
                f"{item.path}.cache_control.ttl: a ttl='1h' cache_control block must not come after "
                f"a ttl='5m' cache_control block. {order}"
            )
        if (before.scope, marker.scope) == ("org", "global"):
            raise InvalidRequestError(
                f"{item.path}.cache_control.scope: a scope='global' cache_control block must not come after "
                f"a cache_control block of a narrower scope. {order}"
            )
        before = marker
