"""Given two request bodies whose prompts differ early, shows the text that differs and names the likely cause."""

import json
import re
from typing import NamedTuple

from radix.tokens import common_length, unpack
from runtime.analysis.traces.item import TokenizedBody
from runtime.diagnosis.advice import BreakCause, cause_in_text, cause_in_tools
from runtime.diagnosis.images import changed_image, image_places
from runtime.prompt.conversation import Tool
from runtime.prompt.marks import common_ends
from runtime.prompt.tokenizer import Tokenizer

_LOOK_TOKENS = 2048  # how far beyond the break the two texts are compared
_LEAD_TOKENS = 64  # and how far ahead of it
_ANCHOR_CHARACTERS = 24  # so many equal characters mean that the texts are the same again
_CONTEXT_CHARACTERS = 32
_MAX_SHOWN_CHARACTERS = 80

_SPECIAL = r"<[|\uff5c][^<>\s]+[|\uff5c]>|</?s>|\[/?INST\]"


class Difference(NamedTuple):
    cause: BreakCause
    before: str = ""  # what both have just ahead of it
    old: str = ""
    new: str = ""
    after: str = ""


def compare(old: TokenizedBody, new: TokenizedBody) -> Difference:
    offset = common_length(old.prompt.tokens, new.prompt.tokens)
    was = _text_around(old, offset)
    now = _text_around(new, offset)
    if old.job.namespace != new.job.namespace or was == now:
        return Difference("namespace")
    if was.startswith(now) or now.startswith(was):
        return Difference("edit")

    # The texts differ in was[start:was_end] and now[start:now_end].
    start, _ = common_ends(was, now)
    was_end, now_end = _rejoin(was, now, start)
    cause = _tool_cause(old, new) or _text_cause(was, now, start, was_end, now_end, new.codec.tokenizer)
    if image := changed_image(image_places(new.prompt), image_places(old.prompt), offset, offset + 1):
        cause = image.cause
    elif _has_image_at(old, offset) or _has_image_at(new, offset):
        cause = "edit"
    if cause not in ("white_space", "special_token"):  # show whole words
        start -= _word_length(now[:start][::-1])
        rest_of_word = _word_length(now[now_end:])
        was_end += rest_of_word
        now_end += rest_of_word
    return Difference(
        cause,
        before=now[:start][-_CONTEXT_CHARACTERS:],
        old=_shortened(was[start:was_end]),
        new=_shortened(now[start:now_end]),
        after=now[now_end:][:_CONTEXT_CHARACTERS],
    )


def _text_around(body: TokenizedBody, offset: int) -> str:
    """An image is one word, which is the same only for the same image."""
    tokens = unpack(body.prompt.tokens)
    decode = body.codec.tokenizer.decode
    start = max(offset - _LEAD_TOKENS, 0)
    end = offset + _LOOK_TOKENS
    text = ""
    for image in body.prompt.images:
        if start < image.end and image.start < end:
            text += decode(tokens[start : image.start].tolist()) + f"[image:{image.digest[:4].hex()}]"
            start = image.end
    return text + decode(tokens[start:end].tolist())


def _has_image_at(body: TokenizedBody, offset: int) -> bool:
    return any(image.start <= offset < image.end for image in body.prompt.images)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else text[:_MAX_SHOWN_CHARACTERS] + "…"


def _word_length(text: str) -> int:
    """The length of the word that the text starts with."""
    return len(re.split(r"[^\w:-]", text[:_ANCHOR_CHARACTERS], maxsplit=1)[0])


def _rejoin(was: str, now: str, start: int) -> tuple[int, int]:
    """The nearest pair of offsets, from `start` on, at which the two texts are the same again."""
    best = len(was), len(now)
    for in_now in range(start, len(now) - _ANCHOR_CHARACTERS + 1):
        if start + in_now >= sum(best):  # no later pair can be nearer
            break
        in_was = was.find(now[in_now : in_now + _ANCHOR_CHARACTERS], start)
        if in_was >= 0 and in_was + in_now < sum(best):
            best = in_was, in_now
    return best


def _rendered_tools(body: TokenizedBody) -> list[Tool]:
    conversation = body.job.conversation
    return [tool for tool in conversation.tools if not tool.deferred] if conversation else []


def _tool_cause(old: TokenizedBody, new: TokenizedBody) -> BreakCause | None:
    old_tools = _rendered_tools(old)
    new_tools = _rendered_tools(new)
    if cause := cause_in_tools([tool.name for tool in old_tools], [tool.name for tool in new_tools]):
        return cause
    for one, other in zip(old_tools, new_tools, strict=True):
        if one.parameters == other.parameters and json.dumps(one.parameters) != json.dumps(other.parameters):
            return "key_order"
    return None


def _text_cause(was: str, now: str, start: int, was_end: int, now_end: int, tokenizer: Tokenizer) -> BreakCause:
    if "".join(was[start:was_end].split()) == "".join(now[start:now_end].split()):
        return "white_space"
    if _same_json(was, now, start):
        return "key_order"

    special = re.compile("|".join([*map(re.escape, tokenizer.control_ids), _SPECIAL]))
    first = max(start - _CONTEXT_CHARACTERS, 0)
    old_words = special.sub("", was[first : was_end + _ANCHOR_CHARACTERS]).split()
    new_words = special.sub("", now[first : now_end + _ANCHOR_CHARACTERS]).split()
    if old_words == new_words:
        return "special_token"

    cause = cause_in_text(now, start, start)
    return cause if cause == cause_in_text(was, start, start) else "edit"


def _same_json(was: str, now: str, start: int) -> bool:
    """Whether some JSON object around `start` has the same value in both texts."""
    decode = json.JSONDecoder().raw_decode
    for opening in re.finditer(r"\{", now[:start]):
        try:
            old_value, end = decode(was, opening.start())
            new_value, _ = decode(now, opening.start())
        except (ValueError, RecursionError):
            continue
        if end > start and old_value == new_value:
            return True
    return False
