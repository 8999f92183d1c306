"""Turns sampled tokens into deltas: bytes to text, reasoning split off, stop strings, then tool calls.

Whatever has been given out is final: no part of a character, a stop string or a tag is ever sent ahead. Joined, the
deltas depend only on the reply's bytes and channel markers, and not on how the bytes fall into tokens.
"""

import codecs
from collections.abc import Container, Mapping, Sequence

from runtime.prompt.calls.parser import CallParser
from runtime.prompt.conversation import Delta, TextDelta, ThinkingDelta
from runtime.prompt.replies.alignment import Aligner, Passage
from runtime.prompt.replies.reasoning import Address, ThinkingSplitter
from runtime.prompt.replies.stops import stops_of
from runtime.prompt.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Turns tokens into text, and holds back the bytes of a character until it is complete."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_tail: Sequence[int],
        skipped: Container[int],
        signs: Mapping[int, str],
        *,
        starts_text: bool,
    ) -> None:
        """`signs` has the tokens that the splitter must tell from text, each with the character to give for it."""
        self._arguments = tokenizer, prompt_tail, skipped, signs
        self._signs = signs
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
        if token in self._signs:
            return self.flush() + self._signs[token]
        if token in self._skipped:
            return ""
        return self._decode(self._piece(token))

    def locate(self, token: int) -> tuple[bytes, list[int]]:
        """In place of `push`: the token's bytes, and for each the offset of its character. A dropped one has -1."""
        piece = self._piece(token)
        if token in self._skipped or token in self._signs:
            self._num_located += len(self.push(token))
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


class ReplyReader:
    """Reads one reply. Once `matched_stop` is set the reply is over, and everything has been given out."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        thinking: ThinkingSplitter | None,
        calls: CallParser | None,
        stop: Sequence[str],
        keep_stop: bool,
        stop_regex: Sequence[str] = (),
    ) -> None:
        self.matched_stop: str | None = None
        self._detokenizer = detokenizer
        self._thinking = thinking
        self._calls = calls
        self._calls_in_thinking: CallParser | None = None
        self._stops = stops_of(stop, stop_regex, keep=keep_stop)
        self._over = False

        # Where the text comes from. The answer is what the splitter leaves of the raw text. These count characters.
        self._passages: list[Passage] = []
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
        if not self._thinking:
            return self._read_answer(text, final=final)
        deltas: list[Delta] = []
        for piece in self._thinking.feed(text, final=final):
            if isinstance(piece, ThinkingDelta):
                deltas += self._read_thinking(piece.text)
                continue
            deltas += self._end_thinking(is_closed=True)
            deltas += self._address(piece) if isinstance(piece, Address) else self._read_answer(piece, final=False)
            if self._over:
                return deltas
        if not self._thinking.is_thinking:
            deltas += self._end_thinking(is_closed=True)
        if final:
            deltas += self._end_thinking(is_closed=False) + self._read_answer("", final=True)
        return deltas

    def _read_thinking(self, text: str) -> list[Delta]:
        """Models forget to close their reasoning before they call a tool."""
        if not self._calls:
            return [ThinkingDelta(text)]
        self._calls_in_thinking = self._calls_in_thinking or self._calls.for_reasoning()
        return _as_thinking(self._calls_in_thinking.feed(text))

    def _end_thinking(self, *, is_closed: bool) -> list[Delta]:
        parser = self._calls_in_thinking
        self._calls_in_thinking = None
        return _as_thinking(parser.flush(is_closed=is_closed)) if parser else []

    def _address(self, address: Address) -> list[Delta]:
        """A message to a tool begins, so all that was held back of the one before it is given out."""
        assert self._calls
        deltas = self._read_answer("", final=True)
        self._over = self.matched_stop is not None
        self._calls.address(address.tool, address.header)
        return deltas

    def _read_answer(self, text: str, *, final: bool) -> list[Delta]:
        deltas: list[Delta] = []
        if self._stops:
            text = self._stops.feed(text, final=final)
            self.matched_stop = self._stops.matched
            final = final or self.matched_stop is not None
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
        end = answer_offset + len(text)
        sources = self._thinking.sources(answer_offset, end) if self._thinking else [(answer_offset, len(text))]
        for raw_offset, length in sources:
            num_dropped = raw_offset - self._text_length
            if num_dropped != self._num_dropped:
                self._num_dropped = num_dropped
                self._passages.append(Passage(raw_offset, self._text_length))
            self._text_length += length


def _as_thinking(deltas: list[Delta]) -> list[Delta]:
    return [ThinkingDelta(delta.text) if type(delta) is TextDelta else delta for delta in deltas]
