"""Reads text that is still arriving, so that a parser can be written as if it had all of it.

Such a parser is a generator. Wherever it needs text that has not come yet it yields, and it is resumed when there is
more. No result depends on the pieces in which the text came.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

from runtime.prompt.calls.format import words_of
from runtime.prompt.scanner import Scanner

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s+")
_SCANNED_CHARACTERS = 256  # at a time. After going back there may be much text, with a needle every few words


class MismatchError(Exception):
    """The text is not what the parser expects."""


class Cursor:
    def __init__(self) -> None:
        self.has_ended = False  # no more text will come
        self._passed: list[str] = []  # the text ahead of `_text`, to go back into
        self._text = ""
        self._index = 0
        self._length = 0

    @property
    def offset(self) -> int:
        return self._length - len(self._text) + self._index

    def feed(self, text: str) -> None:
        if self._index:
            self._passed.append(self._text[: self._index])
        self._text = self._text[self._index :] + text
        self._index = 0
        self._length += len(text)

    def seek(self, offset: int) -> None:
        index = self._index + offset - self.offset
        pieces = [self._text]
        while index < 0:
            piece = self._passed.pop()
            if len(piece) > -index:  # taking back more than is needed would make the pieces snowball
                self._passed.append(piece[:index])
                piece = piece[index:]
            pieces.append(piece)
            index += len(piece)
        self._text = "".join(reversed(pieces))
        self._index = index

    def since(self, start: int) -> str:
        """The text from an earlier offset to here."""
        end = self.offset
        self.seek(start)
        text = self._text[self._index : self._index + end - start]
        self.seek(end)
        return text

    def peek(self, length: int = 1) -> Reading[str]:
        """The next characters. There are fewer only at the end."""
        while len(self._text) - self._index < length and not self.has_ended:
            yield
        return self._text[self._index : self._index + length]

    def take(self, word: str) -> Reading[bool]:
        """Go past this text if it comes next. It waits no longer than it must to tell."""
        while not self._text.startswith(word, self._index):
            if self.has_ended or not word.startswith(self._text[self._index : self._index + len(word)]):
                return False
            yield
        self._index += len(word)
        return True

    def take_run(self, run: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Go past a run of characters of one class. `sink` gets it as it comes."""
        pieces = []
        while (yield from self.peek()) and (match := run.match(self._text, self._index)):
            self._index = match.end()
            pieces.append(match[0])
            if sink:
                sink(match[0])
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        return self.take_run(_SPACE)

    def expect(self, framing: str) -> Reading[None]:
        """Go past a format's own text, with any white space ahead of its words."""
        for word in words_of(framing):
            yield from self.skip_space()
            if not (yield from self.take(word)):
                raise MismatchError

    def accept(self, framing: str) -> Reading[bool]:
        """As `expect`, but if the text is another, stay here."""
        start = self.offset
        try:
            yield from self.expect(framing)
        except MismatchError:
            self.seek(start)
            return False
        return True

    def sees(self, framing: str) -> Reading[bool]:
        """As `accept`, but stay here in any case."""
        start = self.offset
        is_next = yield from self.accept(framing)
        self.seek(start)
        return is_next

    def until(self, needles: Iterable[str], sink: Sink) -> Reading[str | None]:
        """Give `sink` the text up to the first needle, stop ahead of that, and return it. None at the end."""
        scanner = Scanner(needles)
        while (yield from self.peek()):
            piece = self._text[self._index : self._index + _SCANNED_CHARACTERS]
            self._index += len(piece)
            before, needle, after = scanner.feed(piece)
            sink(before)
            if needle:
                self.seek(self.offset - len(after) - len(needle))
                return needle
        sink(scanner.flush())
        return None
