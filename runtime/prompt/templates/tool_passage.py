"""Finds the passage that a template writes for tools, moves it ahead of the system text, and marks each tool's end."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from runtime.prompt.marks import MARK, SLOT, Located, common_ends, end_mark, label_of, start_mark, unmarked
from runtime.prompt.templates.probes import QUESTION, SYSTEM, USER, probe_tool, turn
from runtime.prompt.templates.template import Turn
from runtime.prompt.tokenizer import Tokenizer

Attempt: TypeAlias = Callable[[list[Turn], list[Any] | None], str]  # renders turns and tools, or gives ""

_MAX_TAG_CHARACTERS = 64


class ToolPassage(NamedTuple):
    """What a template adds to a prompt for its tools."""

    text: str
    is_turn: bool  # it has control tokens of its own around it, so it cannot go inside the system message


def find_late_passage(tools: list[Located], attempt: Attempt, tokenizer: Tokenizer) -> ToolPassage | None:
    """The text that tools insert after the system text. None if they come first anyway, or cannot be cut out."""
    turns = [turn("system", SYSTEM), QUESTION]
    full = attempt(turns, tools)
    first_mark = MARK.search(full)
    if not first_mark or not 0 <= full.find(SYSTEM) < first_mark.start():
        return None
    # Compare what follows the system text, with and without tools. The tools must be one insertion.
    full = full.partition(SYSTEM)[2]
    bare = attempt(turns, None).partition(SYSTEM)[2]
    head, tail = common_ends(full, bare)
    if not bare or head + tail != len(bare):
        return None
    # An insertion that ends in the character before it could equally start one character earlier.
    # Try each such start, in case one makes it a whole turn.
    length = len(full) - len(bare)
    for start in range(head, -1, -1):
        text = full[start : start + length]
        runs, controls = tokenizer.split(text)
        if controls and not runs[0] and not runs[-1].strip():
            _, closing = tokenizer.split(full[:start])  # of the system turn; Gemma 4 has its tools inside it
            return ToolPassage(text, is_turn=bool(closing))
        if full[start - 1] != text[-1]:
            break
    return ToolPassage(_up_to_end_of_turn(full[head : head + length], bare, tokenizer), is_turn=False)


def _up_to_end_of_turn(text: str, bare: str, tokenizer: Tokenizer) -> str:
    """SmolLM3's template ends the system turn only if it has tools. That ending must stay behind the system text."""
    _, controls = tokenizer.split(bare.partition(USER)[2])
    ending = tokenizer.piece(controls[0]).decode() if controls else ""
    return text.rstrip().removesuffix(ending) if ending and text.rstrip().endswith(ending) else text


def move_ahead(passage: ToolPassage, text: str, tokenizer: Tokenizer) -> str:
    """A passage that is no turn goes where the text has its `SLOT`."""
    before, found, after = text.partition(passage.text)
    if not found:  # the passage's wording depends on the conversation, so it stays where it is
        return text.replace(f"{SLOT}\n\n", "").replace(SLOT, "")
    if not passage.is_turn:
        return (before + after).replace(SLOT, found.strip())
    bos = tokenizer.named_tokens.get("bos_token", "")
    # A BOS that opens every turn, as SmolLM2's does, belongs to the system turn.
    start = len(bos) if before.startswith(bos) and not found.startswith(bos) else 0
    return before[:start] + found + before[start:] + after


def mark_ends(text: str, tools: list[Located], attempt: Attempt, tokenizer: Tokenizer) -> str:
    """For a template that writes tools field by field, so that only their names have marks."""
    last = tools[-1]
    if ending := _ending(last, attempt, tokenizer):
        text = text.replace(ending, ending + end_mark(label_of(last)), 1)
    # Any other tool ends where the next one's name starts.
    end_before = {start_mark(label_of(later)): end_mark(label_of(tool)) for tool, later in pairwise(tools)}
    return MARK.sub(lambda mark: end_before.get(mark[0], "") + mark[0], text)


def _ending(tool: Located, attempt: Attempt, tokenizer: Tokenizer) -> str:
    """The tool's text from its last mark on: as far as it differs from another tool's."""
    turns = [QUESTION]
    rendering = attempt(turns, [tool])
    mark = end_mark(label_of(tool))
    start = rendering.rfind(mark)
    if start < 0:
        return ""
    rest = rendering[start:]
    shared, _ = common_ends(rest[::-1], attempt(turns, [probe_tool()])[::-1])
    whole = tokenizer.split(unmarked(rest))
    for end in range(len(rest) - shared, len(rest) - max(shared - _MAX_TAG_CHARACTERS, 0)):
        # A mark inside a control token, or inside the space that one swallows, would change the tokens.
        runs, controls = tokenizer.split(rest[:end] + mark + rest[end:])
        if (unmarked(runs), controls) == whole:
            return rest[:end]
    return ""
