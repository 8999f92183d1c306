"""Finds strings in text that arrives in pieces. Neither class's result depends on where the pieces are cut."""

import re
from collections.abc import Iterable


class Scanner:
    """Finds the needle that ends first, and of those the longest. It holds back only what may yet become one."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = sorted(set(needles), key=len, reverse=True)
        self._initial = re.compile("|".join({re.escape(needle[0]) for needle in self._needles}))
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """The text that is now certain to precede any needle, the needle if there is one, and the text after it."""
        text, self._held = self._held + text, ""
        initial = self._initial.search(text)
        if initial is None:
            return text, None, ""
        found = [(start + len(needle), start, needle) for needle in self._needles if (start := text.find(needle)) >= 0]
        if found:
            end, start, needle = min(found)
            return text[:start], needle, text[end:]
        while initial:
            tail = text[initial.start() :]
            if any(needle.startswith(tail) for needle in self._needles):
                self._held = tail
                return text[: initial.start()], None, ""
            initial = self._initial.search(text, initial.end())
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Trimmer:
    """Holds back trailing white space, which is dropped if a tag follows it."""

    def __init__(self, characters: str | None = None) -> None:
        self._characters = characters
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        body = text.rstrip(self._characters)
        released = self.flush() + body if body else ""
        if len(body) < len(text):
            self._held.append(text[len(body) :])
        return released

    def flush(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held
