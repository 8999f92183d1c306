"""Writes earlier calls into a prompt, where the template cannot, or where the model spelt them otherwise."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from runtime.prompt.calls.format import ARGUMENTS, ID, ID_LENGTH, JSON, NAME, Call, CallFormat, Listing
from runtime.prompt.calls.spelling import Spelling
from runtime.prompt.marks import END, MARK, end_mark, marked, start_mark


class PastCall(NamedTuple):
    label: str  # of its block
    call: Call  # defused, with its whole id


class Lead(NamedTuple):
    """What precedes calls in their reply, by the labels of its blocks."""

    opener: str | None = None  # the block with which the reply began, unless it had reasoning or calls before
    split_text: str | None = None  # text that the template takes only as a turn of its own


class _Rewrite(NamedTuple):
    label: str  # of the first call
    head_length: int  # the characters of `rendered` ahead of that call's name
    rendered: str  # the calls of one turn as the template writes them, without marks
    spelt: str  # what is to stand in their place, with marks
    gap: str | None
    lead: Lead  # it has an opener only if an empty thought stood ahead of that


def example_call(format: CallFormat) -> str:
    """For a description of the tools."""
    arguments = "<JSON object>" if format.arguments == JSON else format.arguments.write({"parameter_name": "value"})
    call = format.call.replace(f'"{NAME}"', NAME).replace(NAME, "<function name>").replace(ARGUMENTS, arguments)
    return format.opening + call.replace(f'"{ID}"', '"a1b2c3d4e"') + format.closing


def marked_calls(format: CallFormat, calls: Sequence[PastCall]) -> str:
    """Each call's block starts at its name, and ends with its arguments."""
    after = format.around_object[1] if format.around_object else ""
    texts = []
    for label, (name, arguments, id) in calls:
        if not isinstance(arguments, dict) and isinstance(format.arguments, Listing):
            arguments = {"arguments": arguments}  # those of a call that was cut short
        text = format.write_call(Call(marked(name, label), arguments, id[-ID_LENGTH:]))
        texts.append(text.removesuffix(after) + end_mark(label) + after)
    return format.opening + (format.separator or "").join(texts) + format.closing


class Respeller:
    """Rewrites the past calls in a rendered prompt as the model wrote them, so that the prompt hits their KV.

    Call `add_turn` for each turn with calls while the conversation is written, and `apply` on the template's text.
    """

    def __init__(self, own: CallFormat) -> None:
        self._own = own
        self._rewrites: list[_Rewrite] = []

    def add_turn(self, calls: Sequence[PastCall], lead: Lead) -> None:
        own = self._own
        label, first = calls[0]
        spelling = Spelling.of(first.id, own)
        format, gap, after_empty_thought = spelling or Spelling(own, None)
        if not after_empty_thought:  # so there is none to put back
            lead = lead._replace(opener=None)
        if not format.tag:  # such a call is only known at the start of a turn, so text ahead of it stays apart
            lead = lead._replace(split_text=None)
        # Only `tojson` marks the end of the arguments, so calls in another notation are rewritten for their marks.
        if spelling or lead.split_text or own.arguments != JSON:
            rendered = marked_calls(own, calls)
            head_length = rendered.find(start_mark(label))
            spelt = marked_calls(format, calls)
            self._rewrites.append(_Rewrite(label, head_length, MARK.sub("", rendered), spelt, gap, lead))

    def apply(self, text: str, dropped_thought: Callable[[], str]) -> str:
        """Calls that the template wrote in an unforeseen way stay as they are.

        `dropped_thought` gives the empty thought that the template has at the end of a prompt, but not in a history.
        """
        thought = dropped_thought() if any(rewrite.lead.opener for rewrite in self._rewrites) else ""
        pieces: list[str] = []
        copied = 0
        searched = 0
        for rewrite in self._rewrites:
            searched = text.find(start_mark(rewrite.label), searched)
            if searched < 0:
                break
            start = searched - rewrite.head_length
            end = _end_of(rewrite.rendered, text, start) if start >= copied else None
            if end is not None:
                before = _with_gap(_rejoined(text[copied:start], rewrite.lead.split_text), rewrite.gap)
                pieces += _with_thought(before, rewrite.lead.opener, thought), rewrite.spelt
                copied = end
        return "".join(pieces) + text[copied:]


def _rejoined(before: str, split_text: str | None) -> str:
    """Remove the template's end of turn between a reply's text and its calls, unless another block stands there."""
    if split_text is None:
        return before
    text, mark, between = before.partition(end_mark(split_text))
    return before if MARK.search(between) else text + mark


def _with_gap(before: str, gap: str | None) -> str:
    """Put the model's own white space between the reply's text and its calls, in place of the template's."""
    body = before.rstrip()
    ends_in_block = MARK.fullmatch(body, max(body.rfind(END), 0))
    return body + gap if gap is not None and ends_in_block else before


def _with_thought(before: str, opener: str | None, thought: str) -> str:
    """Put back the empty thought that the model was prompted with: ahead of the reply's text, or else of its calls."""
    if opener is None:
        return before
    header, mark, text = before.partition(start_mark(opener))
    return header.removesuffix(thought) + thought + mark + text


def _end_of(plain: str, text: str, start: int) -> int | None:
    """Where `plain` ends, with the end marks after it, if `text` has it at `start` but for marks."""
    matched = 0
    for run_start, run_end in _runs_between_marks(text, start):
        length = min(run_end - run_start, len(plain) - matched)
        if not text.startswith(plain[matched : matched + length], run_start):
            return None
        matched += length
        if matched == len(plain) and not text.startswith(END, run_start + length):
            return run_start + length
    return None


def _runs_between_marks(text: str, start: int) -> Iterator[tuple[int, int]]:
    for match in MARK.finditer(text, start):
        yield start, match.start()
        start = match.end()
    yield start, len(text)
