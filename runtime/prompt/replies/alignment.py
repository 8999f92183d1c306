"""Finds what each sampled token contributes to a reply's text, so that logprobs can be given for just that text.

The tokens spell a *raw* text. The reply's text is pieces of it, without reasoning, tool calls and a stop string.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple


class Passage(NamedTuple):
    """Where a piece of the raw text starts, in characters. It ends where the reply's next piece starts."""

    raw_offset: int
    text_offset: int


class TextToken(NamedTuple):
    """A token that has bytes in the reply's text. One that has no bytes at all, as with no tokenizer, counts too."""

    position: int  # among the reply's tokens
    piece: bytes  # those bytes; fewer than the token has, if a stop string or a tag begins or ends inside it
    text_offset: int  # of the first character that they belong to


_RAW_OFFSET = attrgetter("raw_offset")
_TEXT_OFFSET = attrgetter("text_offset")


class Aligner:
    """Follows one reply. Its results do not depend on how many tokens it is given at a time."""

    def __init__(self, locate: Callable[[int], tuple[bytes, Sequence[int]]], passages: Sequence[Passage]) -> None:
        """`locate` gives the next token's bytes, and each one's offset in the raw text. `passages` may still grow."""
        self._locate = locate
        self._passages = passages
        self._undecided: deque[tuple[bytes, Sequence[int]]] = deque()  # tokens whose text may only be held back
        self._num_decided = 0
        self._text_length = 0
        self._spelt_length = 0  # of the text, by the tokens found so far

    def feed(self, tokens: Iterable[int], text: str, *, final: bool) -> list[TextToken]:
        """Take more tokens, and the text that was given out for them. Returns those now known to be in the text."""
        self._undecided.extend(map(self._locate, tokens))
        self._text_length += len(text)
        raw_end = self._raw_end()
        found = []
        while self._undecided:
            piece, raw_offsets = self._undecided[0]
            if piece and raw_offsets[-1] >= raw_end and not final:
                break
            offsets = list(map(self._text_offset, raw_offsets))
            kept = [(byte, offset) for byte, offset in zip(piece, offsets, strict=True) if offset is not None]
            if kept:
                found.append(TextToken(self._num_decided, bytes(byte for byte, _ in kept), kept[0][1]))
                self._spelt_length = kept[-1][1] + 1
            elif not piece:
                found.append(TextToken(self._num_decided, b"", self._spelt_length))
            self._undecided.popleft()
            self._num_decided += 1
        return found

    def _raw_end(self) -> int:
        """Where the text that was given out ends in the raw text. All before it is either in the text, or dropped."""
        if not self._text_length:
            return 0
        last = self._passages[bisect_left(self._passages, self._text_length, key=_TEXT_OFFSET) - 1]
        return last.raw_offset + self._text_length - last.text_offset

    def _text_offset(self, raw_offset: int) -> int | None:
        """None if this character is not in the text that was given out."""
        following = bisect_right(self._passages, raw_offset, key=_RAW_OFFSET)
        if following == 0:
            return None
        passage = self._passages[following - 1]
        end = self._text_length
        if following < len(self._passages):
            end = min(end, self._passages[following].text_offset)
        offset = passage.text_offset + raw_offset - passage.raw_offset
        return offset if offset < end else None
