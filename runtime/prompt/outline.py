"""Lists a conversation's blocks in wire order, and finds the token at which each block and each breakpoint ends.

A block's end should cover every earlier block, and no token of a later one. If a template reorders content, both cannot
hold, and the second rule wins: a breakpoint may fall short of its block, but never covers what was sent after it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from radix.contract.billing import MAX_BREAKPOINTS, Breakpoint
from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import (
    ContentBlock,
    Conversation,
    Image,
    Marker,
    Message,
    Section,
    Span,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolChange,
    ToolResult,
)
from runtime.prompt.marks import END, START

_ALLOWED_BLOCKS = {
    "system": (Text, ToolChange),
    "user": (Text, Image, ToolResult),
    "assistant": (Text, Thinking, ToolCall),
}
_WIRE_NAMES = {
    Image: "an image",
    Thinking: "a thinking",
    ToolCall: "a tool_use",
    ToolResult: "a tool_result",
    ToolChange: "a tool_addition",
}


class OutlineEntry(NamedTuple):
    section: Section
    path: str
    label: str  # names the block in its marks; it has only digits and dots, which no template filter changes
    block: ContentBlock | Tool
    marker: Marker | None


class OutlineImage(NamedTuple):
    path: str
    label: str
    block_label: str  # that of the tool result which holds it, or else its own
    image: Image


class Outline:
    """A conversation's blocks with their paths. Making one checks the conversation."""

    def __init__(self, conversation: Conversation) -> None:
        if not conversation.messages:
            raise InvalidRequestError("messages: at least one message is required")
        self.tools = [
            OutlineEntry("tools", f"tools.{index}", str(index), tool, tool.marker)
            for index, tool in enumerate(conversation.tools)
        ]
        self.messages = list(_outline_messages(conversation.messages))  # the role and the entries of each
        self._entries = self.tools + [entry for _, entries in self.messages for entry in entries]
        self.images = list(_outline_images(self._entries))
        _check_tool_names(conversation.tools)
        _check_markers([(entry, entry.marker) for entry in self._entries if entry.marker])

    def path_of(self, label: str) -> str:
        return next(entry.path for entry in self._entries if entry.label == label)

    def start_of(self, message: int, positions: dict[str, int]) -> int:
        """Where the content of the message with this index starts; 0 if it has none."""
        _, entries = self.messages[message]
        marks = [START + entry.label for entry in entries]
        return min((positions[mark] for mark in marks if mark in positions), default=0)

    def end_of(self, message: int, positions: dict[str, int]) -> int:
        """Where the content of the message with this index ends. If it has none, that of the one before it."""
        for _, entries in reversed(self.messages[: message + 1]):
            if end := max((positions.get(END + entry.label, 0) for entry in entries), default=0):
                return end
        return 0

    def locate(
        self, positions: dict[str, int], num_tokens: int, lookback_blocks: int | None
    ) -> tuple[tuple[Span, ...], tuple[Breakpoint, ...]]:
        """Returns the spans and the breakpoints, given the token position of each mark."""
        spans = []
        breakpoints = []
        lookback_ends: list[int] = []  # of the blocks that look-back counts
        previous_kind = None
        ends = self._ends(positions, num_tokens)
        for (section, path, _, block, marker), end in zip(self._entries, ends, strict=True):
            if not _is_absent(block):
                spans.append(Span(section, path, end))
                kind = type(block)
                # Look-back counts consecutive calls as one block, and consecutive results too.
                if kind is not previous_kind or kind not in (ToolCall, ToolResult):
                    lookback_ends.append(end)
                previous_kind = kind
            if marker:
                lookback_from = 0
                if lookback_blocks and len(lookback_ends) > lookback_blocks:
                    lookback_from = lookback_ends[-lookback_blocks]
                breakpoints.append(Breakpoint(end, marker.ttl, marker.scope, lookback_from))
        return tuple(spans), tuple(breakpoints)

    def _ends(self, positions: dict[str, int], num_tokens: int) -> list[int]:
        """Where each block ends. A template may have dropped any block, and its marks with it."""
        ends = []
        furthest_end = 0
        for entry in self._entries:
            furthest_end = max(furthest_end, positions.get(END + entry.label, 0))
            ends.append(furthest_end)
        earliest_later_start = num_tokens
        for index in reversed(range(len(ends))):
            ends[index] = min(ends[index], earliest_later_start)
            start = positions.get(START + self._entries[index].label, num_tokens)
            earliest_later_start = min(earliest_later_start, start)
        return ends


def _is_absent(block: ContentBlock | Tool) -> bool:
    """Whether the block adds nothing to the prompt."""
    if isinstance(block, Text):
        return not block.text
    return isinstance(block, Tool) and block.deferred


def _outline_messages(messages: tuple[Message, ...]) -> Iterator[tuple[str, list[OutlineEntry]]]:
    """Paths are those of the Messages API, where all leading system messages are one list of blocks."""
    num_system_blocks = 0
    num_messages = 0
    for message in messages:
        section: Section
        if message.role == "system" and num_messages == 0:
            section = "system"
            path = "system"
            label = ""
            first_number = num_system_blocks
            num_system_blocks += len(message.blocks)
        else:
            section = "messages"
            path = f"messages.{num_messages}.content"
            label = str(num_messages)
            first_number = 0
            num_messages += 1
        entries: list[OutlineEntry] = []
        for number, block in enumerate(message.blocks, first_number):
            if not isinstance(block, _ALLOWED_BLOCKS[message.role]):
                name = _WIRE_NAMES[type(block)]
                raise InvalidRequestError(f"{path}.{number}: a {message.role} message cannot hold {name} block")
            marker = None if isinstance(block, Thinking) else block.marker
            entries.append(OutlineEntry(section, f"{path}.{number}", f"{label}.{number}", block, marker))
        yield message.role, entries


def _outline_images(entries: list[OutlineEntry]) -> Iterator[OutlineImage]:
    for _, path, label, block, _ in entries:
        if isinstance(block, Image):
            yield OutlineImage(path, label, label, block)
        elif isinstance(block, ToolResult):
            for number, part in enumerate(block.content):
                if isinstance(part, Image):
                    yield OutlineImage(f"{path}.content.{number}", f"{label}.{number}", label, part)


def _check_tool_names(tools: tuple[Tool, ...]) -> None:
    names = set()
    for index, tool in enumerate(tools):
        if tool.name in names:
            raise InvalidRequestError(f"tools.{index}: tool names must be unique, but {tool.name!r} is used twice")
        names.add(tool.name)


def _check_markers(marked: list[tuple[OutlineEntry, Marker]]) -> None:
    if len(marked) > MAX_BREAKPOINTS:
        raise InvalidRequestError(
            f"A maximum of {MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(marked)}."
        )
    order = "Blocks are processed in this order: `tools`, `system`, `messages`."
    previous = Marker("1h", "global")  # any marker may follow this one
    for entry, marker in marked:
        if isinstance(entry.block, Text) and not entry.block.text:
            raise InvalidRequestError(f"{entry.path}: cache_control cannot be set for empty text blocks")
        if (previous.ttl, marker.ttl) == ("5m", "1h"):
            raise InvalidRequestError(
                f"{entry.path}.cache_control.ttl: a ttl='1h' cache_control block must not come after "
                f"a ttl='5m' cache_control block. {order}"
            )
        if (previous.scope, marker.scope) == ("org", "global"):
            raise InvalidRequestError(
                f"{entry.path}.cache_control.scope: a scope='global' cache_control block must not come after "
                f"a cache_control block of a narrower scope. {order}"
            )
        previous = marker
