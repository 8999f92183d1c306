"""Takes images through a chat template.

While turns are written, merged and moved, an image is a *stub* in its turn's text. The template gets an image part for
each stub, or the placeholder as text where it shows no such part. The placeholders that it writes then get the marks.
"""

import re
from collections.abc import Iterable
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.marks import STUB_END, STUB_START, end_mark, start_mark
from runtime.prompt.outline import OutlineImage

STUB = re.compile(f"({STUB_START}[0-9.]*{STUB_END})")  # `split` gives text and stubs in turns


def image_stub(label: str) -> str:
    return f"{STUB_START}{label}{STUB_END}"


def join_blocks(texts: Iterable[str]) -> str:
    """Join texts by a line break, but put nothing beside an image, as in the chats that models are trained on."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not pieces[-1].endswith(STUB_END) and not text.startswith(STUB_START):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def as_parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, STUB.split(content))
    return [{"type": "image"} if STUB.match(piece) else {"type": "text", "text": piece} for piece in pieces]


def as_text(content: str, placeholder: str) -> str:
    return placeholder.join(STUB.split(content)[::2])


def mark_placeholders(text: str, placeholder: str, turns: list[dict[str, Any]], images: list[OutlineImage]) -> str:
    """`text` is the rendering of `turns`. A caller's text is defused, so each placeholder in it is the template's."""
    by_stub = {image_stub(image.label): image for image in images}
    in_order = [by_stub[stub] for turn in turns for stub in STUB.findall(turn["content"])]
    first, *rest = text.split(placeholder)
    if len(rest) != len(images):
        raise InvalidRequestError(
            f"the number of images is {len(images)}, but the model's chat template writes {placeholder} "
            f"{len(rest)} times for them; move them into messages that the template shows, or start the server with "
            "another --chat-template"
        )
    pieces = [first]
    for image, after in zip(in_order, rest, strict=True):
        pieces += start_mark(image.block_label), placeholder, end_mark(image.label), end_mark(image.block_label), after
    return "".join(pieces)
