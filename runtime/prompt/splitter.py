"""Splits text at any of a set of strings, at a cost that neither the set nor the text can blow up."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix

_WINDOW_CHARACTERS = 1 << 16  # a search holds the GIL, so a long text is searched a window at a time


class Splitter:
    def __init__(self, strings: Iterable[str]) -> None:
        in_order = sorted(set(strings))
        self._pattern = re.compile(f"({_longest_of(in_order)})" if in_order else "(?!)")  # the latter matches nothing
        self._longest = max(map(len, in_order), default=0)

    def split(self, text: str) -> list[str]:
        """Runs of text and the strings between them, in turns. Of those that start at one place, the longest wins."""
        if len(text) <= _WINDOW_CHARACTERS:
            return self._pattern.split(text)
        parts: list[str] = []
        run_start = 0
        for window_start in range(0, len(text), _WINDOW_CHARACTERS):
            window_end = window_start + _WINDOW_CHARACTERS
            for match in self._pattern.finditer(text, max(window_start, run_start), window_end + self._longest):
                if match.start() >= window_end:
                    break
                parts += text[run_start : match.start()], match[0]
                run_start = match.end()
        parts.append(text[run_start:])
        return parts


def _longest_of(strings: list[str]) -> str:
    """A pattern for sorted strings, shaped as a trie. A flat one would try a thousand control tokens at every "<"."""
    shared = commonprefix(strings)  # noqa: RUF071 (these are no paths)
    if len(strings) == 1:
        return re.escape(shared)
    rests = [string[len(shared) :] for string in strings]
    branches = [_longest_of(list(group)) for _, group in groupby(rests, key=lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"  # an empty rest sorts first, and must be tried last
