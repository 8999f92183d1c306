"""Ends a prompt inside the assistant's last message, so that the model continues it."""

from collections.abc import Callable

from runtime.errors import InvalidRequestError
from runtime.prompt.marks import CUT, unmarked
from runtime.prompt.replies.reasoning import ReasoningFormat
from runtime.prompt.templates.probes import QUESTION, REPLY, THOUGHT, shows, turn
from runtime.prompt.templates.template import REASONING_FIELDS, Turn


def with_cut(last: Turn) -> Turn:
    """The last turn, for the template to write. If the space survives, the template does not trim messages."""
    return last | {"content": f"{last['content']}{CUT} "}


def up_to_cut(text: str) -> str:
    """Drop what the template wrote after the prefilled reply, such as the end of the turn."""
    before, found, after = text.rpartition(CUT)
    if not found:
        raise InvalidRequestError("the model's chat template drops the final assistant message: it cannot be continued")
    before = before.replace(CUT, "")
    return before if after.startswith(" ") else before.rstrip()


def loses_some(turns: list[Turn], format: ReasoningFormat, render: Callable[[list[Turn]], str]) -> bool:
    """Whether the template would drop part of the last turn. Many drop a thought, as they do in earlier turns."""
    *history, last = turns
    thoughtful = []
    if _thought(last):
        thoughtful.append(turn("assistant", REPLY, **dict.fromkeys(REASONING_FIELDS, THOUGHT)))
    if format.closing in last["content"]:
        thoughtful.append(turn("assistant", f"{format.opening}{THOUGHT}{format.closing}{REPLY}"))
    # The history matters: Qwen3's keeps a thought only if a user has asked something.
    keeps_thought = all(shows(render([*history, probe]), THOUGHT, REPLY) for probe in thoughtful)
    keeps_text = shows(render([QUESTION, turn("assistant", REPLY)]), REPLY)
    return not (keeps_thought and keeps_text)


def appended(prompt: str, handover: str, last: Turn, format: ReasoningFormat) -> str:
    """A prompt that asks for a reply, and then the turn as the model would have written it.

    `handover` is what the template writes between a user's text and the reply.
    """
    content = last["content"]
    if thought := _thought(last):
        content = format.written(thought) + content
    elif format.closing not in content:
        return prompt + content
    elif not unmarked(content).lstrip().startswith(format.opening):  # it counts on the template to open the thought
        content = format.opening + format.padding + content
    # The template may have opened a thought too, or have written an empty one.
    start = handover.rfind(format.opening.strip())
    own_thought = handover[start:] if start >= 0 else format.closing + handover.rpartition(format.closing)[2]
    return prompt.removesuffix(own_thought) + content


def _thought(last: Turn) -> str:
    return last.get(REASONING_FIELDS[0], "").strip()
