"""Given two request bodies whose prompts part early, shows the text that differs and names the likely cause."""

import json
import re
from typing import Literal, NamedTuple, TypeAlias

from radix.tokens import WIDTH, common_length, unpack
from runtime.analysis.bodies import Body
from runtime.prompt.conversation import Conversation

Cause: TypeAlias = Literal[
    "timestamp",
    "id",
    "tool_order",
    "tool_set",
    "key_order",
    "white_space",
    "special_token",
    "namespace",
    "edit",
]

ADVICE: dict[Cause, str] = {
    "timestamp": "A date or time changes here. Move it behind the text that stays, or into the last message.",
    "id": "An id or a counter changes here. Move it behind the text that stays, or into the last message.",
    "tool_order": "The same tools come in another order. Sort them by name.",
    "tool_set": "Tools come and go. Always send all of them, or defer those that vary.",
    "key_order": "The same JSON has its keys in another order. Serialize it with sorted keys.",
    "white_space": "Only white space differs. Strip the text, and use one kind of line ending.",
    "special_token": "A special token is in one prompt and not in the other. Leave those to the chat template.",
    "namespace": "The text is the same, but the betas, the cache salt or the global marker differ. Keep them fixed.",
    "edit": "The text changes here. Move what varies behind what stays, and only ever append to a conversation.",
}

_LOOK_TOKENS = 2048  # how far beyond the break the two texts are compared
_LEAD_TOKENS = 64
_ANCHOR = 24  # so many equal characters mean that the texts have met again
_CONTEXT = 32
_MAX_SHOWN = 80

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_TIME = re.compile(
    r"\b\d{4}[-/]\d\d?[-/]\d\d?(?:T[\d:.]+)?|\b\d\d?[/.]\d\d?[/.]\d{2,4}\b|\b\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
    rf"|\b1\d{{9}}(?:\d{{3}}|\.\d+)?\b|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
)
_ID = re.compile(r"[\w-]*\d[\w-]*")
_SPECIAL = r"<[|\uff5c][^<>\s]+[|\uff5c]>|</?s>|\[/?INST\]"


class Difference(NamedTuple):
    cause: Cause
    before: str = ""  # what both have just ahead of it
    old: str = ""
    new: str = ""
    after: str = ""


def compare(old: Body, new: Body) -> Difference:
    offset = common_length(old.prompt.tokens, new.prompt.tokens)
    window = slice(max(offset - _LEAD_TOKENS, 0) * WIDTH, (offset + _LOOK_TOKENS) * WIDTH)
    was, now = (body.tokenizer.decode(unpack(body.prompt.tokens[window]).tolist()) for body in (old, new))
    if old.job.namespace != new.job.namespace or was == now:
        return Difference("namespace")
    if was.startswith(now) or now.startswith(was):
        return Difference("edit")

    start = next(index for index, (one, other) in enumerate(zip(was, now, strict=False)) if one != other)
    was_end, now_end = _meet(was, now, start)
    cause = _tool_cause(old, new) or _text_cause(was, now, start, was_end, now_end, new)
    if cause not in ("white_space", "special_token"):  # show whole words
        start -= _word_length(now[:start][::-1])
        rest = _word_length(now[now_end:])
        was_end, now_end = was_end + rest, now_end + rest
    shown = (
        text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "…"
        for text in (was[start:was_end], now[start:now_end])
    )
    return Difference(cause, now[:start][-_CONTEXT:], next(shown), next(shown), now[now_end:][:_CONTEXT])


def _word_length(text: str) -> int:
    return len(re.split(r"[^\w:-]", text[:_ANCHOR], maxsplit=1)[0])


def _meet(was: str, now: str, start: int) -> tuple[int, int]:
    """The nearest pair of places, from `start` on, where the texts go on alike."""
    best = len(was), len(now)
    for index in range(start, len(now) - _ANCHOR + 1):
        if index + start >= sum(best):
            break
        if (found := was.find(now[index : index + _ANCHOR], start)) >= 0 and found + index < sum(best):
            best = found, index
    return best


def _tool_cause(old: Body, new: Body) -> Cause | None:
    was, now = (
        [tool for tool in body.job.prompt.tools if not tool.deferred]
        if isinstance(body.job.prompt, Conversation)
        else []
        for body in (old, new)
    )
    was_names, now_names = [tool.name for tool in was], [tool.name for tool in now]
    if was_names != now_names:
        return "tool_order" if sorted(was_names) == sorted(now_names) else "tool_set"
    for one, other in zip(was, now, strict=True):
        if one.parameters == other.parameters and json.dumps(one.parameters) != json.dumps(other.parameters):
            return "key_order"
    return None


def _text_cause(was: str, now: str, start: int, was_end: int, now_end: int, body: Body) -> Cause:
    def touches(pattern: re.Pattern[str], text: str, end: int) -> bool:
        first = max(start - _CONTEXT, 0)
        found = pattern.finditer(text, first, min(end, start + _MAX_SHOWN) + _CONTEXT)
        return any(match.start() <= start + 1 and match.end() > start for match in found)

    old, new = was[start:was_end], now[start:now_end]
    if "".join(old.split()) == "".join(new.split()):
        return "white_space"
    if _same_json(was, now, start):
        return "key_order"
    special = re.compile("|".join([*map(re.escape, body.tokenizer.control_ids), _SPECIAL]))
    around = max(start - _CONTEXT, 0)
    if (
        special.sub("", was[around : was_end + _ANCHOR]).split()
        == special.sub("", now[around : now_end + _ANCHOR]).split()
    ):
        return "special_token"
    if touches(_TIME, was, was_end) and touches(_TIME, now, now_end):
        return "timestamp"
    return "id" if touches(_ID, was, was_end) and touches(_ID, now, now_end) else "edit"


def _same_json(was: str, now: str, start: int) -> bool:
    """Does an object that opens shortly before `start`, and holds it, have the same value in both texts?"""
    decode = json.JSONDecoder().raw_decode
    for opening in re.finditer(r"\{", now[:start]):
        try:
            (one, end), (other, _) = decode(was, opening.start()), decode(now, opening.start())
        except (ValueError, RecursionError):
            continue
        if end > start and one == other:
            return True
    return False
