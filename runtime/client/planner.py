"""Places the cache markers of one conversation.

- A request gets at most three markers, all with one TTL, and only the first can be global. So the API accepts it.
- The TTL and the betas of the first request are those of every later one.
"""

from collections.abc import Iterable
from typing import Any, Literal

from runtime.client.blocks import (
    BETA_HEADER,
    Content,
    Json,
    as_blocks,
    as_messages,
    betas_of,
    digest,
    first_difference,
    rendered,
    take_marker,
)

SCOPE_BETA = "prompt-caching-scope-2026-01-05"


class Planner:
    """Turns the parts of a prompt into keywords for `client.messages.create`. Use one for each conversation.

    `share=True` says that the static system text and `tools` are the same for all users and no secret,
    so that they may be cached once for every tenant.
    """

    def __init__(self, *, share: bool = False) -> None:
        self._share = share
        self._latched: tuple[str, frozenset[str]] | None = None  # the TTL and the betas
        self._history: list[list[bytes]] = []  # the blocks of each message of the last turn, as digests
        self._edited = 0  # the first message that the latest edit touched

    def plan(
        self,
        *,
        messages: Iterable[Any],
        system: Content = None,
        dynamic: Content = None,
        tools: Iterable[Any] = (),
        user_tools: Iterable[Any] = (),
        ttl: Literal["5m", "1h"] = "5m",
        betas: str | Iterable[str] = (),
        fork: bool = False,
        **params: Any,
    ) -> dict[str, Any]:
        """Build a request. Markers already in the input are dropped; `params` (model, max_tokens...) pass through.

        Args:
            system: The static system text. Its marker also covers the tools.
            dynamic: System text that changes, such as the folder or the date. It follows `system`, unmarked.
            user_tools: Tools that differ between users; they follow `tools`. A name that starts with `mcp__`
                says the same. Unless it is deferred, such a tool keeps the prefix from being shared.
            ttl: Latched, like `betas`: only the first call's value counts.
            fork: A side question that the conversation will not continue from. Its last message is not written.
        """
        if ttl not in ("5m", "1h"):
            raise ValueError(f"ttl must be '5m' or '1h', not {ttl!r}")
        if "cache_control" in params:
            raise ValueError("the planner places the markers; leave out cache_control, and pass ttl instead")
        static_system = _unmarked(system)
        dynamic_system = _unmarked(dynamic)
        history = as_messages(messages)
        for block in _blocks_of(history):
            take_marker(block)
        common_tools = _unmarked(tools)
        personal_tools = _unmarked(user_tools)
        all_tools = common_tools + personal_tools

        headers = dict(params.pop("extra_headers", None) or {})
        kept_ttl, kept_betas = self._latch(ttl, betas_of(betas, headers))
        headers = {name: value for name, value in headers.items() if name.lower() != BETA_HEADER}
        if kept_betas:
            headers[BETA_HEADER] = ",".join(sorted(kept_betas))

        # The three markers: after the static prefix, ahead of the latest edit, and at the end.
        marker = {"type": "ephemeral", "ttl": kept_ttl}
        has_mcp_tools = any(tool.get("name", "").startswith("mcp__") for tool in rendered(common_tools))
        is_shared = self._share and not has_mcp_tools and not rendered(personal_tools)
        scope = {"scope": "global"} if is_shared else {}
        _mark_last(rendered(all_tools) + static_system, marker | scope)
        num_unedited = self._note_edit(history, fork)
        _mark_last(_blocks_of(history[:num_unedited]), marker)
        _mark_last(_blocks_of(history[:-1] if fork else history), marker)

        parts = {"tools": all_tools, "system": static_system + dynamic_system, "extra_headers": headers}
        return params | {name: part for name, part in parts.items() if part} | {"messages": history}

    def _latch(self, ttl: str, betas: frozenset[str]) -> tuple[str, frozenset[str]]:
        """The TTL and the betas of the first request."""
        if self._latched is None:
            # The set of betas is part of every cache key, so the scope beta is sent even while nothing can be shared.
            if self._share:
                betas |= {SCOPE_BETA}
            self._latched = ttl, betas
        return self._latched

    def _note_edit(self, history: list[Json], fork: bool) -> int:
        """How many messages precede the latest edit. Their marker stays, as the next edit tends to be near."""
        digests = [[digest(message["role"], block) for block in message["content"]] for message in history]
        edited = first_difference(self._history, digests)
        if edited is None:
            edited = self._edited if self._edited < len(history) else 0
        if not fork:
            self._history = digests
            self._edited = edited
        return edited


def _blocks_of(messages: list[Json]) -> list[Json]:
    return [block for message in messages for block in message["content"]]


def _unmarked(content: Content) -> list[Json]:
    blocks = as_blocks(content)
    for block in blocks:
        take_marker(block)
    return blocks


def _mark_last(blocks: list[Json], marker: dict[str, str]) -> None:
    """Mark the last block that can be marked, if there is one."""
    for block in reversed(blocks):
        if block.get("type") not in ("thinking", "redacted_thinking") and block.get("text") != "":
            block["cache_control"] = dict(marker)
            return
