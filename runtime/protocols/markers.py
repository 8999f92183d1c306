"""`cache_control`, as every chat protocol carries it. The codec checks the markers' number and order."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from radix.contract.billing import MAX_BREAKPOINTS
from radix.ttl import TTL
from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import ContentBlock, Conversation, Marker, Message, Text, Thinking
from runtime.protocols.caller import Origin

SCOPE_BETA = "prompt-caching-scope-2026-01-05"


class CacheControl(Struct, frozen=True):
    type: Literal["ephemeral"]
    ttl: TTL | None = None
    scope: Literal["org", "global"] | None = None


class _AutoMarker(Marker, frozen=True):
    """One that the server set, and that the caller may know nothing of."""


def to_marker(origin: Origin, control: CacheControl | None) -> Marker | None:
    """The global scope needs both the beta and a tenant that may share; without them it means org."""
    if control is None:
        return None
    may_share = SCOPE_BETA in origin.betas and origin.caller.share_global
    is_global = control.scope == "global" and may_share
    return Marker(control.ttl or "5m", "global" if is_global else "org")


def mark_message(origin: Origin, message: Message, control: CacheControl | None) -> Message:
    """Apply a whole message's `cache_control`: it falls on the last block that can take one."""
    marker = to_marker(origin, control)
    if marker is None:
        return message
    return _mark_last(message, marker) or message


def mark_end(conversation: Conversation, marker: Marker | None) -> Conversation:
    """Apply a top-level `cache_control`: it falls on the last block that can take one, or else on the last tool."""
    if marker is None:
        return conversation
    messages = conversation.messages
    for index in reversed(range(len(messages))):
        if marked := _mark_last(messages[index], marker):
            return replace(conversation, messages=(*messages[:index], marked, *messages[index + 1 :]))
    tools = conversation.tools
    for index in reversed(range(len(tools))):
        if not tools[index].deferred:
            tool = replace(tools[index], marker=_merge(tools[index].marker, marker))
            return replace(conversation, tools=(*tools[:index], tool, *tools[index + 1 :]))
    return conversation


def mark_end_if_possible(conversation: Conversation, notices: list[str]) -> Conversation:
    """Mark the end for an hour, as OpenAI's cache options ask. Those are never an error, so they yield to markers."""
    marker = Marker("1h")
    if any(each.ttl == "5m" for each in _markers(conversation)):
        marker = Marker("5m")
        notices.append("the end of the prompt is kept for 5m, because no 1h marker may follow a 5m cache_control")
    marked = mark_end(conversation, marker)
    if len(_markers(marked)) > MAX_BREAKPOINTS:
        notices.append(f"the end of the prompt was not marked, because it has {MAX_BREAKPOINTS} markers already")
        return conversation
    return marked


def mark_end_by_default(origin: Origin, conversation: Conversation) -> Conversation:
    """Apply `--auto-cache`, or the tenant's setting. It never fails, since a lone marker breaks no rule."""
    ttl = origin.caller.auto_cache
    if ttl is None or _markers(conversation):
        return conversation
    return mark_end(conversation, _AutoMarker(ttl))


def is_auto_marked(conversation: Conversation) -> bool:
    return any(isinstance(marker, _AutoMarker) for marker in _markers(conversation))


def _mark_last(message: Message, marker: Marker) -> Message | None:
    """The message with a marker on its last block that can take one; None if there is no such block."""
    blocks: list[ContentBlock] = list(message.blocks)
    for index, block in reversed(list(enumerate(blocks))):
        is_empty_text = isinstance(block, Text) and not block.text
        if isinstance(block, Thinking) or is_empty_text:
            continue
        blocks[index] = replace(block, marker=_merge(block.marker, marker))
        return replace(message, blocks=tuple(blocks))
    return None


def _markers(conversation: Conversation) -> list[Marker]:
    blocks = [block for message in conversation.messages for block in message.blocks if not isinstance(block, Thinking)]
    markers = [*(tool.marker for tool in conversation.tools), *(block.marker for block in blocks)]
    return [marker for marker in markers if marker]


def _merge(own: Marker | None, outer: Marker) -> Marker:
    if own and own.ttl != outer.ttl:
        raise InvalidRequestError(
            f"cache_control: ttl={outer.ttl!r} falls on a block that is already marked with ttl={own.ttl!r}"
        )
    return own or outer
