"""Finds where each content block lands in the rendered prompt, by placeholders that are removed before tokenizing.

The placeholders around a block are its *marks*. They are made of lone surrogates, which `well_formed` removes from all
that a caller sends, so none can be forged. Every block is marked, whether or not it has a `cache_control`, so adding a
breakpoint never changes a token.
"""

import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

BREAK = "\ud800"  # put inside a control string that a caller sent, so that it is tokenized as plain text
CUT = "\ud801"  # where a prefilled reply ends
SLOT = "\ud802"  # where the tools go in the system text
OWN_SYSTEM = "\ud805"  # where the system text goes that the template writes if the caller gives none
STUB_START = "\ud806"  # these two go around an image's label, in the text of its turn
STUB_END = "\ud807"

# A mark is START or END, then a block's label, then _CLOSE.
# START and END have the same first character, because `re` finds one fixed character far faster than either of two.
START = "\ud803("
END = "\ud803)"
_CLOSE = "\ud804"

MARK = re.compile(f"(\ud803[()][0-9.]*){_CLOSE}")  # `split` gives text and marks in turns
_ESCAPED_MARK = re.compile(r"\\ud803[()]([0-9.]*)\\ud804")  # as `repr` writes it
_ESCAPE = re.compile(r"\\\\|\\u(d80[0-4])")  # a backslash or a placeholder, as `repr` writes them
_MARK_AS_ITEM = re.compile(rf',\s*"({re.escape(END)}[0-9.]*{_CLOSE})"')


class Located(dict[str, Any]):
    """A JSON object that is part of a block. `marked_json` and `repr` mark where it ends, if it has a label."""

    __slots__ = ("_label",)  # the sandbox hides names with an underscore from templates

    def __init__(self, items: dict[str, Any], label: str) -> None:
        super().__init__(items)
        self._label = label

    def __repr__(self) -> str:
        """SmolLM3's template prints tools as Python does, which would spell out the placeholders in them."""
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else escape[0], super().__repr__())
        return text + end_mark(self._label)


def label_of(value: Located) -> str:
    return value._label


def start_mark(label: str) -> str:
    return f"{START}{label}{_CLOSE}"


def end_mark(label: str) -> str:
    return f"{END}{label}{_CLOSE}" if label else ""


def plain_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def marked_json(value: Any, dumps: Callable[[Any], str] = plain_json) -> str:
    """JSON, with a mark after the value if it is `Located`, or after each item of a list that is."""
    if isinstance(value, Located):
        return dumps(value) + end_mark(value._label)
    if isinstance(value, list) and value and all(isinstance(item, Located) and item._label for item in value):
        # Each mark is dumped as an item of its own, so that any indentation is kept, and is then unquoted.
        text = dumps([part for item in value for part in (item, end_mark(item._label))])
        return _MARK_AS_ITEM.sub(r"\1", text)
    return dumps(value)


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can carry and UTF-8 cannot, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def marked(text: str, label: str) -> str:
    """Mark a block. The marks go inside its outer white space, so a template still trims it, or finds it empty."""
    body = text.strip()
    if not body:
        return text
    start = len(text) - len(text.lstrip())
    end = start + len(body)
    return f"{text[:start]}{start_mark(label)}{body}{end_mark(label)}{text[end:]}"


def unmarked(value: Any) -> Any:
    """A copy of a text, or of decoded JSON, without its marks."""
    if isinstance(value, str):
        return value if value.isascii() else "".join(MARK.split(value)[::2])
    if isinstance(value, dict):
        items = {key: unmarked(item) for key, item in value.items()}
        return Located(items, "") if isinstance(value, Located) else items
    if isinstance(value, list):
        return [unmarked(item) for item in value]
    return value


def absent_labels(labels: list[str], text: str) -> list[str]:
    """The labels of the blocks that left no mark in a rendering."""
    shown = {mark[len(START) :] for mark in MARK.findall(text)}
    if not shown.issuperset(labels):
        shown.update(_ESCAPED_MARK.findall(text))  # a template may print a whole message as a Python dict
    return [label for label in labels if label not in shown]


def common_ends(first: str, second: str) -> tuple[int, int]:
    """The lengths of the common prefix, and of the common suffix of what is left."""
    head = _common_length(first, second)
    tail = _common_length(first[head:][::-1], second[head:][::-1])
    return head, tail


def _common_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def transfer_marks(source: str, plain: str) -> str:
    """Copy the marks of the rendering `source` into the rendering `plain`, which had none and is the true one.

    They differ only if the template measures or rewrites content. Marks between the first and the last difference
    move back to the first, which costs cache hits but cannot pull later content ahead of a breakpoint.
    """
    parts = MARK.split(source)
    stripped = "".join(parts[::2])
    if stripped == plain:
        return source
    head, tail = common_ends(stripped, plain)
    pieces = []
    offset = 0  # in the stripped source
    copied = 0  # of the plain text
    for text, mark in zip(parts[:-1:2], parts[1::2], strict=True):
        offset += len(text)
        remaining = len(stripped) - offset
        position = len(plain) - remaining if remaining < tail else min(offset, head)
        pieces.append(f"{plain[copied:position]}{mark}{_CLOSE}")
        copied = position
    return "".join(pieces) + plain[copied:]
