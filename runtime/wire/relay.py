"""Brings what a child process writes to stderr into its parent's log, under the child's name.

So a child's records obey the parent's level and handlers, and what native code prints gets a time and a level too.
A record crosses the pipe as one line: a random mark, which no printed text can know, and then JSON.
"""

import json
import logging
import os
import secrets
import sys
import threading

log = logging.getLogger("radixserve")

_LAST_LINES_S = 1.0


class RecordFormatter(logging.Formatter):
    def __init__(self, mark: str) -> None:
        super().__init__()
        self._mark = mark

    def format(self, record: logging.LogRecord) -> str:
        return self._mark + json.dumps([record.levelno, super().format(record)])


def handler_for_parent(mark: str) -> logging.Handler:
    """The child's side."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(RecordFormatter(mark))
    return handler


class Relay:
    """The parent's side. Give the child `write_end` as its stderr, close that here, and tell the child `mark`."""

    def __init__(self, name: str) -> None:
        self.mark = secrets.token_hex(8)
        self._name = name
        read_end, self.write_end = os.pipe()
        self._thread = threading.Thread(target=self._read, args=(read_end,), name="relay", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait for the last lines of a child that has ended. One of its own children may keep the pipe open."""
        self._thread.join(_LAST_LINES_S)

    def _read(self, read_end: int) -> None:
        with open(read_end, encoding="utf-8", errors="backslashreplace") as lines:
            for line in lines:
                printed, _, record = line.partition(self.mark)
                self._log_printed(printed)
                if record:
                    self._log_record(record)

    def _log_record(self, record: str) -> None:
        try:
            level, text = json.loads(record)
        except ValueError:  # native code printed in the middle of it, or the child was killed
            self._log_printed(record)
        else:
            log.log(level, "%s: %s", self._name, text)

    def _log_printed(self, text: str) -> None:
        if text.strip():
            log.warning("%s printed: %s", self._name, text.rstrip())
