"""Names what made a turn's tokens leave those of the turn before: the caller, or else the chat template."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from radix.contract.billing import floor_to_block
from radix.tokens import BLOCK_TOKENS, unpack
from runtime.diagnosis.advice import Cause, cause_in_text, cause_in_tools
from runtime.diagnosis.answers import Reason
from runtime.diagnosis.images import changed_image
from runtime.diagnosis.losses.matching import Match
from runtime.diagnosis.losses.parts import Part, group_of
from runtime.diagnosis.losses.turns import Divergence, NewTurn, PastTurn
from runtime.diagnosis.subject import first_changed_tool

Decode: TypeAlias = Callable[[list[int]], str]


class Finding(NamedTuple):
    reason: Reason
    cause: Cause
    block: str | None


def find_change(match: Match, fork: Divergence, decode: Decode) -> Finding:
    new = match.new
    old = match.old
    cause: Cause
    if block := first_changed_tool(new.tools, old.tools):
        cause = cause_in_tools([tool.name for tool in old.tools], [tool.name for tool in new.tools]) or "tool_edit"
        return Finding("tools_changed", cause, block)
    if _differs(new.system, old.system, fork):
        cause = _cause_in(new, new.system, old.system, fork, decode)
        return Finding("system_changed", cause, _block_in(new, "system", fork.common))

    for index, (now, was) in enumerate(zip(new.messages, old.messages, strict=False)):
        if now.start >= fork.limit or (index == old.num_sent and _rewrites_reply(new, old, fork)):
            break
        is_shown = index >= new.shows_thinking_from
        if _differs(now, was, fork):
            is_trimmed = _is_trimmed(match, index, len(new.messages))
            if not is_trimmed and (image := changed_image(new.images, old.images, *fork)):
                return Finding("messages_changed", *image)
            cause = "trimmed" if is_trimmed else _cause_in(new, now, was, fork, decode)
        elif now.thinking != was.thinking and is_shown and now.end > fork.common:
            cause = "edit" if now.thinking else "thinking_left_out"
        else:
            continue
        return Finding("messages_changed", cause, _block_in(new, f"messages.{index}.content", fork.common))
    return Finding("template_rewrote", _cause_in_template(new, old, fork), block_at(new, fork.common))


def cause_at(new: NewTurn, fork: Divergence, decode: Decode) -> Cause:
    """A clock, an id or other text? The old text is gone, so this goes by what the new one has at the place."""
    tokens = unpack(new.prompt.tokens)
    before = decode(tokens[max(fork.common - 2 * BLOCK_TOKENS, 0) : fork.common].tolist())
    within = decode(tokens[fork.common : fork.limit - 1].tolist())
    after = decode(tokens[fork.limit - 1 : fork.limit + 2 * BLOCK_TOKENS].tolist())
    return cause_in_text(before + within + after, len(before), len(before) + len(within))


def block_at(new: NewTurn, position: int) -> str | None:
    return next((span.path for span in new.prompt.spans if span.end > position), None)


def _differs(now: Part, was: Part, fork: Divergence) -> bool:
    """A difference that changed no token does not count, such as an id that the template does not print."""
    if now.start < now.end == was.end <= fork.common:
        return False
    return now.content != was.content or was.spelling not in (0, now.spelling)


def _is_trimmed(match: Match, index: int, num_messages: int) -> bool:
    """Whether messages are gone from here: a later one has taken this one's place, or a summary of several has."""
    return index in match.moved or (bool(match.moved) and num_messages < match.old.num_sent)


def _cause_in(new: NewTurn, now: Part, was: Part, fork: Divergence, decode: Decode) -> Cause:
    cause = cause_at(new, fork, decode)
    if cause != "edit":
        return cause
    if now.content == was.content:
        return "white_space"
    # Another chat with the same time may have carried the hit a little past the clock.
    wider = Divergence(max(floor_to_block(fork.common), now.start), fork.limit)
    return "timestamp" if cause_at(new, wider, decode) == "timestamp" else "edit"


def _rewrites_reply(new: NewTurn, old: PastTurn, fork: Divergence) -> bool:
    """Whether the template has changed how the last reply starts, so that nothing that the client did to it matters."""
    drops_thinking = bool(old.messages[-1].thinking) and old.num_sent < new.shows_thinking_from
    return fork.limit <= old.num_prompt_tokens or drops_thinking


def _cause_in_template(new: NewTurn, old: PastTurn, fork: Divergence) -> Cause:
    is_ahead_of_replies = all(part.role != "assistant" or part.start >= fork.limit for part in new.messages)
    if new.setting.day != old.setting.day and is_ahead_of_replies:
        return "date"
    has_other_options = new.setting.options != old.setting.options or new.setting.tools_first != old.setting.tools_first
    if has_other_options and is_ahead_of_replies:
        return "options"
    return "rewritten" if _rewrites_reply(new, old, fork) else "respelt"


def _block_in(new: NewTurn, group: str, position: int) -> str:
    """The block of a message, or of the system prompt, that holds a position; its last block if none does."""
    spans = [span for span in new.prompt.spans if group_of(span.path) == group]
    last = spans[-1].path if spans else f"{group}.0"
    return next((span.path for span in spans if span.end > position), last)
