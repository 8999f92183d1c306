"""The parts of a Messages request in one normal form.

Every function returns fresh plain data, so a caller's objects are never changed or shared.
Key order is kept, since it reaches the prompt.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Content: TypeAlias = str | Iterable[Any] | None  # text, or blocks: strings, dicts and the SDK's own objects

BETA_HEADER = "anthropic-beta"


def plain(value: Any) -> Any:
    """A deep copy made of dicts and lists, also of the SDK's objects."""
    if hasattr(value, "model_dump"):
        local = getattr(value, "__api_exclude__", None)  # fields that the SDK adds to a reply and never sends back
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=local, warnings=False)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def as_blocks(content: Content) -> list[Json]:
    if isinstance(content, str):
        content = [content] if content else []
    blocks = [{"type": "text", "text": item} if isinstance(item, str) else plain(item) for item in content or ()]
    if isinstance(content, Mapping) or not all(isinstance(block, dict) for block in blocks):
        raise TypeError("content must be a string or a list of blocks, and tools a list of definitions")
    return blocks


def as_messages(messages: Iterable[Any]) -> list[Json]:
    """A whole reply may stand in for the assistant's message."""
    result = []
    for index, message in enumerate(map(plain, messages)):
        if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
            raise TypeError(f"messages.{index} must have a role and a content")
        is_reply = message.get("type") == "message"
        fields = {"role": message["role"]} if is_reply else message
        result.append(fields | {"content": as_blocks(message["content"])})
    return result


def take_marker(block: Json) -> Json | None:
    """Remove a block's `cache_control`, and those of the blocks in a tool result or a document. Returns the last."""
    source = block.get("source")
    inner = (source if isinstance(source, dict) else block).get("content")
    parts = [part for part in inner if isinstance(part, dict)] if isinstance(inner, list) else []
    markers = [*map(take_marker, parts), block.pop("cache_control", None)]
    return next(filter(None, reversed(markers)), None)


def rendered(tools: Iterable[Json]) -> list[Json]:
    """The tools that are part of the prefix."""
    return [tool for tool in tools if not tool.get("defer_loading")]


def betas_of(betas: str | Iterable[str], headers: Mapping[str, str]) -> frozenset[str]:
    lists = [betas] if isinstance(betas, str) else list(betas)
    lists += [value for name, value in headers.items() if name.lower() == BETA_HEADER]
    return frozenset(beta.strip() for text in lists for beta in text.split(",")) - {""}


def digest(role: str, block: Json) -> bytes:
    """A hash of an unmarked block. The order of its own fields does not count, but the order inside them does."""
    fields = sorted((name, value) for name, value in block.items() if value is not None)
    return hashlib.blake2b(json.dumps([role, fields], default=_spell).encode(), digest_size=16).digest()


def _spell(value: Any) -> str:
    """`Engine` takes PIL images. The repr of one has its address, and nothing of its pixels."""
    if hasattr(value, "getbands"):
        return f"{value.size} {hashlib.blake2b(value.convert('RGBA').tobytes()).hexdigest()}"
    return repr(value)


def first_difference(old: Iterable[object], new: Iterable[object]) -> int | None:
    """The first index at which the two differ, or None if one only extends the other."""
    return next((index for index, (was, now) in enumerate(zip(old, new, strict=False)) if was != now), None)
