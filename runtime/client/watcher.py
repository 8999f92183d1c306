"""Notices when a turn gets less from the cache than the turn before it left there, and names the cause.

Where the server has diagnosed a loss, in `usage.engine.loss`, that is the answer. Other servers give only the bill, so
for them it compares the marked blocks of two requests. It keeps digests of one request, never its text.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypeAlias

from runtime.client.blocks import Json, as_blocks, as_messages, betas_of, digest, plain, rendered, take_marker

Section: TypeAlias = Literal["tools", "system", "messages"]
DropCause: TypeAlias = Literal[
    "model", "betas", "tools", "system", "messages", "template", "scope", "namespace", "expiry", "server"
]

_SECTIONS: tuple[Section, ...] = ("tools", "system", "messages")
_TTL_S = {"5m": 300, "1h": 3600}
_CHANGES: dict[str, DropCause] = {
    "tools_changed": "tools",
    "system_changed": "system",
    "messages_changed": "messages",
    "template_rewrote": "template",
}


@dataclass(frozen=True, slots=True)
class Drop:
    """`server` means that nothing on the caller's side explains it: an eviction, a restart or a refused lease."""

    cause: DropCause
    tokens_lost: int
    detail: str

    def __str__(self) -> str:
        return f"cache reads dropped by {self.tokens_lost} tokens: {self.detail}"


class _SentBlock(NamedTuple):
    section: Section
    path: str
    digest: bytes
    marker: Json | None


class _ObservedTurn(NamedTuple):
    model: str | None
    betas: frozenset[str]
    blocks: list[_SentBlock]  # through the last marker
    kept: int  # the tokens read or written
    at: float

    @property
    def num_global(self) -> int:
        """How many blocks the last global marker covers."""
        scopes = [(block.marker or {}).get("scope") for block in self.blocks]
        return max((index + 1 for index, scope in enumerate(scopes) if scope == "global"), default=0)


class Watcher:
    """Watches one conversation. Show it every turn, in order."""

    def __init__(self, *, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock  # by default the wall clock, which also runs while a laptop sleeps
        self._last: _ObservedTurn | None = None

    def observe(self, request: Mapping[str, Any], reply: Any) -> Drop | None:
        """`request` is the keywords of the SDK's `create`, and `reply` its result, as an SDK object or a dict."""
        message = plain(reply)
        usage = message.get("usage") if isinstance(message, dict) else None
        if not isinstance(usage, dict):
            raise TypeError("reply must be a message with usage; for a stream, pass stream.get_final_message()")
        loss = (usage.get("engine") or {}).get("loss")
        is_from_openai_api = "total_tokens" in usage
        drop = None if is_from_openai_api else self._drop_in_the_bill(request, usage)
        return drop or (_as_drop(loss) if loss else None)

    def _drop_in_the_bill(self, request: Mapping[str, Any], usage: Json) -> Drop | None:
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        betas = betas_of(request.get("betas") or (), request.get("extra_headers") or {})
        new = _ObservedTurn(request.get("model"), betas, _marked_prefix(request), read + written, self._clock())
        if not new.blocks:
            return None  # an unmarked request reads nothing by choice, and leaves the last turn's entries as they are
        old = self._last
        self._last = new
        if old is None or read >= old.kept:
            return None
        if read and not written and len(new.blocks) < len(old.blocks):
            return None  # it went back to an earlier turn, and read all of that
        engine_usage = usage.get("engine") or {}
        loss = engine_usage.get("loss") or {}
        cause = _CHANGES.get(loss.get("reason", ""))
        if cause is None:
            cause, detail = _cause(old, new, read, engine_usage.get("miss") or {})
        elif cause == "template":
            detail = loss["advice"]
        else:
            detail = f"{loss['block']} was changed, added or removed"
        return Drop(cause, old.kept - read, detail)


def _as_drop(loss: Json) -> Drop:
    reason = loss["reason"]
    cause = "namespace" if reason == "namespace_changed" else _CHANGES.get(reason, "server")
    return Drop(cause, loss["tokens_lost"], f"{reason} at {loss['block'] or 'the end'}. {loss['advice']}")


def _marked_prefix(request: Mapping[str, Any]) -> list[_SentBlock]:
    """The blocks of a request in wire order, through its last marker."""
    parts: list[tuple[Section, str, str, Json]] = []  # the section, path, role and content of each
    for index, tool in enumerate(as_blocks(request.get("tools") or ())):
        if rendered([tool]):
            parts.append(("tools", f"tools.{index}", "", tool))
    for index, block in enumerate(as_blocks(request.get("system") or ())):
        parts.append(("system", f"system.{index}", "", block))
    for number, message in enumerate(as_messages(request.get("messages") or ())):
        for index, block in enumerate(message["content"]):
            parts.append(("messages", f"messages.{number}.content.{index}", message["role"], block))

    blocks = []
    for section, path, role, block in parts:
        marker = take_marker(block)
        blocks.append(_SentBlock(section, path, digest(role, block), marker))
    if blocks and (automatic := request.get("cache_control")):
        blocks[-1] = blocks[-1]._replace(marker=automatic)
    while blocks and not blocks[-1].marker:
        blocks.pop()
    return blocks


def _cause(old: _ObservedTurn, new: _ObservedTurn, read: int, server_miss: Json) -> tuple[DropCause, str]:
    # Another model or other betas lose everything. So if something was read, they were not the cause.
    if not read and old.model != new.model:
        return "model", f"the model changed from {old.model} to {new.model}"
    if not read and old.betas != new.betas:
        return "betas", f"these betas were added or removed: {', '.join(sorted(old.betas ^ new.betas))}"

    for was, now in zip_longest(old.blocks, new.blocks):
        if was is None:
            break
        if now is None:
            return was.section, f"the last marker no longer covers {was.path}"
        if was.digest != now.digest:
            # A block that was removed shows only in the old request, so the earlier section is the one that changed.
            block = min(now, was, key=lambda block: _SECTIONS.index(block.section))
            return block.section, f"{block.path} was changed, added or removed"

    if old.num_global != new.num_global:
        return "scope", "the global marker was added, moved or removed"
    idle_s = new.at - old.at
    last_marker = old.blocks[-1].marker or {}
    ttl = last_marker.get("ttl") or "5m"
    if server_miss.get("reason") == "expired" or idle_s >= _TTL_S.get(ttl, float("inf")):
        return "expiry", f"the {ttl} entry expired in the {idle_s:.0f} s since the last turn"
    return "server", server_miss.get("detail") or "the prefix is unchanged and not yet due to expire"
