"""What to change, for each cause of a loss, and how a clock or an id is told from other text."""

import re
from collections.abc import Hashable, Sequence
from typing import Literal, TypeAlias

# What can be wrong with a prompt's text.
BreakCause: TypeAlias = Literal[
    "timestamp",
    "id",
    "tool_order",
    "tool_set",
    "key_order",
    "white_space",
    "special_token",
    "namespace",
    "image",
    "image_removed",
    "edit",
]

Cause: TypeAlias = (
    BreakCause
    | Literal[
        "tool_edit",
        "trimmed",
        "thinking_left_out",
        "rewritten",
        "respelt",
        "options",
        "date",
        "evicted",
        "flushed",
        "no_checkpoint",
        "new_marker",
        "other_replica",
    ]
)

ADVICE: dict[Cause, str] = {
    "timestamp": "A date or time changes here. Put it in the newest message instead, and leave older ones as sent.",
    "id": "An id or a counter changes here. Put it in the newest message instead, and leave older ones as sent.",
    "tool_order": "The same tools come in another order. Sort them by name.",
    "tool_set": "Tools come and go. Always send all of them, or defer those that vary.",
    "key_order": "The same JSON has its keys in another order. Serialize it with sorted keys.",
    "white_space": "Only white space differs. Strip the text, and use one kind of line ending.",
    "special_token": "A special token is in one prompt and not in the other. Leave those to the chat template.",
    "namespace": "The text is the same, but the betas, the cache salt or the global marker differ. Keep them fixed.",
    "image": (
        "The image here is not the file that was sent before: it is another picture, or was encoded or resized anew. "
        "Resend the same bytes on every turn, and put a new image in the newest message."
    ),
    "image_removed": (
        "An image is gone from here, or text has taken its place, so all that follows is computed again. Resend old "
        "images with the same bytes, which costs little while they are cached, or drop them seldom and many at once."
    ),
    "edit": "The text changes here. Move what varies behind what stays, and only ever append to a conversation.",
    "tool_edit": "A tool's description or schema changed, or the order of its keys. Never vary a tool.",
    "trimmed": "A message is gone from here, which moves all later ones. Keep each, or trim seldom and much at once.",
    "thinking_left_out": "A reply came back without its reasoning, which this template keeps. Send that back too.",
    "rewritten": (
        "The chat template writes earlier turns anew, for example without their reasoning. Leave prewarm on, which "
        "computes that while the server is idle, or use a template that keeps the history as it was."
    ),
    "respelt": (
        "The last reply came back in other tokens than the model wrote: its white space, its JSON or its split into "
        "tokens differs. Send replies back unchanged; if you do, there is nothing to change."
    ),
    "options": "The thinking, effort or template options changed, and the template prints them. Keep them fixed.",
    "date": "The chat template prints the date, which has changed. Start the server with --template-date.",
    "evicted": (
        "The conversation was pushed out of memory. Add memory with --max-total-tokens, --host-cache-tokens or "
        "--cache-dir. A cache_control marker or --auto-cache keeps a long enough prompt, but not its reply."
    ),
    "flushed": "The cache was flushed since the last turn. Flush only between conversations.",
    "no_checkpoint": (
        "This model resumes only from a checkpoint, and had none this far in. Put a cache_control marker, from the "
        "first turn on, where later requests branch off."
    ),
    "new_marker": (
        "A marker needs a checkpoint, and this one, rounded down to 16 tokens, lies inside text that was computed "
        "without one. Put markers in place from the first turn on, and not on a message shorter than 16 tokens."
    ),
    "other_replica": (
        "The last turn ran on another replica, which was busy, full or has stopped. A cache_control marker or "
        "--auto-cache binds a conversation to its replica."
    ),
}

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_TIME = re.compile(
    r"\b\d{4}[-/]\d\d?[-/]\d\d?(?:T[\d:.]+)?|\b\d\d?[/.]\d\d?[/.]\d{2,4}\b|\b\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
    rf"|\b1\d{{9}}(?:\d{{3}}|\.\d+)?\b|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
)
_ID = re.compile(r"[\w-]*\d[\w-]*")
_AROUND_CHARACTERS = 48  # a time or an id reaches no further than this


def cause_in_text(text: str, start: int, end: int) -> Literal["timestamp", "id", "edit"]:
    """What kind of text a change starts in, given that it starts somewhere from `start` to `end`."""
    first = max(start - _AROUND_CHARACTERS, 0)

    def touches(pattern: re.Pattern[str]) -> bool:
        matches = pattern.finditer(text, first, end + _AROUND_CHARACTERS)
        return any(match.start() <= end + 1 and match.end() > start for match in matches)

    if touches(_TIME):
        return "timestamp"
    return "id" if touches(_ID) else "edit"


def cause_in_tools(
    old_names: Sequence[Hashable], new_names: Sequence[Hashable]
) -> Literal["tool_order", "tool_set"] | None:
    """None if the same tools come in the same order."""
    if old_names == new_names:
        return None
    return "tool_order" if set(old_names) == set(new_names) else "tool_set"
