"""Turns sampled tokens into deltas: bytes to text, reasoning split off, stop strings, then tool calls.

Whatever has been given out is final: no part of a character, a stop string or a tag is ever sent ahead. Joined, the
deltas depend only on the reply's bytes, and not on how they fall into tokens.
"""

import codecs
from collections.abc import Container, Sequence

from runtime.prompt.alignment import Aligner, Passage
from runtime.prompt.calls import CallParser
from runtime.prompt.conversation import Delta, TextDelta, ThinkingDelta
from runtime.prompt.dialect import THINK_TAGS
from runtime.prompt.scanner import Scanner, Trimmer
from runtime.prompt.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Turns tokens into text, and holds back the bytes of a character until it is complete."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_tail: Sequence[int], skipped: Container[int], *, starts_text: bool
    ) -> None:
        self._arguments = tokenizer, prompt_tail, skipped
        self._starts_text = starts_text
        self._piece = tokenizer.piece
        self._skipped = skipped
        self._decoder = _Utf8Decoder("replace")
        self._decoder.decode(b"".join(map(tokenizer.piece, prompt_tail)))
        # If the prompt ends inside a character, that character belongs to the prompt.
        pending_bytes, _ = self._decoder.getstate()
        self._drops_character = bool(pending_bytes)
        # The space that SentencePiece puts ahead of a first word is not part of the text.
        self._drops_space = starts_text and tokenizer.pads_first_word
        self._num_located = 0  # characters

    def restarted(self) -> "Detokenizer":
        """Another one, at the start of the same reply."""
        return Detokenizer(*self._arguments, starts_text=self._starts_text)

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        return self._decode(self._piece(token))

    def locate(self, token: int) -> tuple[bytes, list[int]]:
        """In place of `push`: the token's bytes, and for each the offset of its character. A dropped one has -1."""
        piece = self._piece(token)
        if token in self._skipped:
            return piece, [-1] * len(piece)
        offsets = []
        for byte in piece:
            self._num_located += len(self._decode(bytes([byte])))
            is_unfinished = bool(self._decoder.getstate()[0]) and not self._drops_character
            offsets.append(self._num_located if is_unfinished else self._num_located - 1)
        return piece, offsets

    def flush(self) -> str:
        return self._trim_start(self._decoder.decode(b"", final=True))

    def _decode(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        if text and (self._drops_character or self._drops_space):
            return self._trim_start(text)
        return text

    def _trim_start(self, text: str) -> str:
        drops = self._drops_character or (self._drops_space and text.startswith(" "))
        self._drops_character = False
        self._drops_space = False
        return text[1:] if drops else text


class ThinkingSplitter:
    """Splits off the <think> block that opens a reply. The newlines around its tags are dropped."""

    def __init__(self, *, opened: bool) -> None:
        """With `opened`, the prompt has the opening tag already."""
        self._inside = opened
        self._undecided = not opened  # the reply may yet open with the tag
        self._space: list[str] = []  # held back while undecided
        self._tag = ""  # likewise: what has come of the opening tag
        self._after_tag = opened  # nothing but newlines has come since a tag
        self._scanner = Scanner([THINK_TAGS[1]])
        self._trimmer = Trimmer("\n")

    def feed(self, text: str) -> tuple[str, str]:
        """Returns more of the reasoning, and more of the answer."""
        if self._undecided:
            text = self._decide(text)
        thinking = ""
        if self._inside:
            before, tag, text = self._scanner.feed(self._skip_newlines(text))
            thinking = self._trimmer.feed(before)
            if tag:
                self._inside = False
                self._after_tag = True
        return thinking, self._skip_newlines(text)

    def flush(self) -> tuple[str, str]:
        if self._inside:
            return self._trimmer.feed(self._scanner.flush()), ""
        if self._undecided:
            return "", "".join(self._space) + self._tag
        return "", ""

    def _decide(self, text: str) -> str:
        """Find out whether the reply opens with the tag. Returns the text that can be passed on."""
        if not self._tag:
            body = text.lstrip()
            self._space.append(text[: len(text) - len(body)])
            text = body
        self._tag += text
        if self._tag.startswith(THINK_TAGS[0]):
            self._undecided = False
            self._inside = True
            self._after_tag = True
            return self._tag.removeprefix(THINK_TAGS[0])
        self._undecided = THINK_TAGS[0].startswith(self._tag)
        return "" if self._undecided else "".join(self._space) + self._tag

    def _skip_newlines(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


class ReplyReader:
    """Reads one reply. Once `matched_stop` is set the reply is over, and everything has been given out."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        thinking: ThinkingSplitter | None,
        calls: CallParser | None,
        stop: Sequence[str],
        keep_stop: bool,
    ) -> None:
        self.matched_stop: str | None = None
        self._detokenizer = detokenizer
        self._thinking = thinking
        self._calls = calls
        self._stops = Scanner(filter(None, stop)) if any(stop) else None
        self._keep_stop = keep_stop
        self._over = False

        # Where the text comes from. The answer is all that follows the reasoning. These count characters.
        self._passages: list[Passage] = []
        self._raw_length = 0
        self._answer_length = 0
        self._text_length = 0
        self._num_dropped: int | None = None  # ahead of the latest passage

    def aligner(self) -> Aligner:
        """It is given this reply's tokens and text again, at any later time and in any thread."""
        return Aligner(self._detokenizer.restarted().locate, self._passages)

    def push(self, token: int) -> list[Delta]:
        text = self._detokenizer.push(token)
        if self._over or not text:
            return []
        return self._read(text, final=False)

    def flush(self) -> list[Delta]:
        """What was held back, now that no more tokens will come."""
        return [] if self._over else self._read(self._detokenizer.flush(), final=True)

    def _read(self, text: str, *, final: bool) -> list[Delta]:
        deltas: list[Delta] = []
        self._raw_length += len(text)
        if self._thinking:
            thinking, text = self._thinking.feed(text)
            if final:
                held_thinking, held_text = self._thinking.flush()
                thinking += held_thinking
                text += held_text
            if thinking:
                deltas.append(ThinkingDelta(thinking))
        self._answer_length += len(text)
        if self._stops:
            text, self.matched_stop, _ = self._stops.feed(text)
            if self.matched_stop:
                final = True
                if self._keep_stop:
                    text += self.matched_stop
            elif final:
                text += self._stops.flush()
        self._over = final
        if self._calls:
            deltas += self._placed(self._calls.feed(text), self._calls.text_offsets)
            if final:
                deltas += self._placed(self._calls.flush(), self._calls.text_offsets)
        elif text:
            self._place(text, self._text_length)
            deltas.append(TextDelta(text))
        return deltas

    def _placed(self, deltas: list[Delta], answer_offsets: list[int]) -> list[Delta]:
        texts = [delta.text for delta in deltas if type(delta) is TextDelta]
        for text, answer_offset in zip(texts, answer_offsets, strict=True):
            self._place(text, answer_offset)
        return deltas

    def _place(self, text: str, answer_offset: int) -> None:
        """Note where more of the reply's text lies in the raw text."""
        raw_offset = self._raw_length - self._answer_length + answer_offset
        num_dropped = raw_offset - self._text_length
        if num_dropped != self._num_dropped:
            self._num_dropped = num_dropped
            self._passages.append(Passage(raw_offset, self._text_length))
        self._text_length += len(text)
