"""Finds strings in text that arrives in pieces. The results do not depend on where the pieces are cut."""

import re
from bisect import bisect_left
from collections.abc import Iterable


class Scanner:
    """Finds the needle that ends first, and of those the longest. It holds back only text that may begin a needle."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = sorted(set(needles))
        self._first_characters = re.compile("|".join({re.escape(needle[0]) for needle in self._needles}) or "(?!)")
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that is sure to precede any needle, the needle if there is one, and the text after it."""
        text = self.flush() + text
        candidate = self._first_characters.search(text)
        if candidate is None:
            return text, None, ""
        found = []
        for needle in self._needles:
            start = text.find(needle)
            if start >= 0:
                found.append((start + len(needle), start, needle))
        if found:
            end, start, needle = min(found)
            return text[:start], needle, text[end:]
        while candidate:
            tail = text[candidate.start() :]
            if self._begins_a_needle(tail):
                self._held = tail
                return text[: candidate.start()], None, ""
            candidate = self._first_characters.search(text, candidate.end())
        return text, None, ""

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _begins_a_needle(self, text: str) -> bool:
        """If any needle begins with the text, then so does the one that would follow it in a dictionary."""
        index = bisect_left(self._needles, text)
        return index < len(self._needles) and self._needles[index].startswith(text)


class Trimmer:
    """Holds back trailing white space, which is dropped if a tag follows it."""

    def __init__(self, characters: str | None = None) -> None:
        self._characters = characters
        self._held: list[str] = []

    @property
    def held(self) -> str:
        return "".join(self._held)

    def feed(self, text: str) -> str:
        body = text.rstrip(self._characters)
        released = (self.flush() + body) if body else ""
        if len(body) < len(text):
            self._held.append(text[len(body) :])
        return released

    def flush(self) -> str:
        held = self.held
        self._held.clear()
        return held
