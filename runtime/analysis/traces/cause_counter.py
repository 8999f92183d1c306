"""Counts by cause the request bodies that a report has to leave out, or could not take as they are."""

import re

from runtime.logs import printable

_MOST_CAUSES = 10
_MOST_LINES = 3  # that are named for one cause
_LONGEST_CAUSE = 240
_PATH = re.compile(r"[\w.]+: ")  # of a field, with which a translator's message starts


class CauseCounter:
    def __init__(self) -> None:
        self.count = 0
        self._causes: dict[str, tuple[str, list[int]]] = {}  # by the message without its path: the first, and the lines

    def add(self, line: int, message: str) -> None:
        self.count += 1
        path = _PATH.match(message)
        field = re.sub(r"\.\d+", "", path[0]).rpartition(".")[2] if path else ""
        cause = field + message[path.end() if path else 0 :]
        self._causes.setdefault(cause, (message, []))[1].append(line)

    def causes(self) -> list[str]:
        """The most frequent first, each with its first message."""
        ranked = sorted(self._causes.values(), key=lambda cause: -len(cause[1]))
        texts = []
        for message, lines in ranked[:_MOST_CAUSES]:
            where = f"line {lines[0]}" if len(lines) == 1 else f"lines {', '.join(map(str, lines[:_MOST_LINES]))}"
            if len(lines) > _MOST_LINES:
                where += ", ..."
            texts.append(f"{len(lines):,} at {where}: {printable(message[:_LONGEST_CAUSE])}")
        if others := sum(len(lines) for _, lines in ranked[_MOST_CAUSES:]):
            texts.append(f"{others:,} for other causes")
        return texts
