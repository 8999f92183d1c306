"""Writes the log. Every line of it has a time and a level, and a reader that stalls holds up nothing.

The later lines of a record begin with `|`, and control characters are escaped, so no text can pass for a record.
Child processes do not write to stderr themselves: `runtime.wire.relay` brings their records here.
"""

import logging
import os
import sys
import threading
from collections import deque
from contextlib import suppress
from types import TracebackType

log = logging.getLogger("radixserve")

_STDERR = 2
_MAX_BACKLOG_BYTES = 8 << 20
_FLUSH_S = 2.0


class LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname}"
        first, *others = map(printable, super().format(record).rstrip("\n").split("\n"))
        return "\n".join([f"{stamp} {first}", *(f"{stamp} | {line}" for line in others)])


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey or hide, for text that may come from anybody."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class BackgroundHandler(logging.Handler):
    """Writes to a file descriptor from a thread. While that is blocked or fails, records are dropped and counted."""

    def __init__(self, descriptor: int = _STDERR) -> None:
        super().__init__()
        self.setFormatter(LineFormatter())
        self._descriptor = descriptor
        self._changed = threading.Condition()  # guards the next three
        self._backlog: deque[bytes] = deque()  # the first is being written
        self._backlog_bytes = 0
        self._num_dropped = 0
        threading.Thread(target=self._work, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if self._backlog_bytes > _MAX_BACKLOG_BYTES:
                self._num_dropped += 1
            else:
                self.write(text)

    def write(self, text: str) -> None:
        """Queue a line as it is."""
        data = f"{text}\n".encode(errors="backslashreplace")
        with self._changed:
            self._backlog.append(data)
            self._backlog_bytes += len(data)
            self._changed.notify_all()

    def flush(self) -> None:
        """Python calls this as it exits, so it must not wait for ever."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_S)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                unwritten = self._backlog[0]
            # This avoids sys.stderr, whose lock a blocked thread would hold while Python exits.
            with suppress(OSError):
                while unwritten:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if unwritten:
                    self._num_dropped += 1
                elif self._num_dropped and not self._backlog:
                    self._report_dropped()
                self._changed.notify_all()

    def _report_dropped(self) -> None:
        message = f"{self._num_dropped} records are missing from this log, because it could not be written"
        self._num_dropped = 0
        self.write(self.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message})))


def take_over(handler: logging.Handler, level: str) -> None:
    """Give `handler` all that this process logs or warns of, and its uncaught exceptions. Not for an `Engine`."""
    log.setLevel(level.upper())
    handler.setLevel(log.level)
    # Below a warning, libraries log every connection, and some log its headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda args: _log_uncaught(args.exc_type, args.exc_value, args.exc_traceback)
    sys.unraisablehook = lambda args: log.warning("an exception was ignored", exc_info=args.exc_value)


def _log_uncaught(kind: type[BaseException], error: BaseException | None, _traceback: TracebackType | None) -> None:
    if kind is not SystemExit:
        log.critical("an exception was not caught", exc_info=error)


def redirect_library(name: str) -> None:
    """Remove the handler that a library set up for itself on import, so that its records reach ours."""
    logger = logging.getLogger(name)
    logger.handlers.clear()
    logger.propagate = True


def write_last_line(text: str) -> None:
    """Write a line with no time or level after all records, and give the log a moment to reach its reader."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, BackgroundHandler):
            handler.write(text)
            handler.flush()


class _LastResort(logging.Handler):
    """As Python's own last resort, it writes only what no other handler gets. But it adds the time and the level."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers != [self] or (log.propagate and logging.getLogger().handlers):
            return
        try:
            sys.stderr.write(LineFormatter().format(record) + "\n")
        except Exception:
            self.handleError(record)


_LAST_RESORT = _LastResort()


def share_with_host(level: str | None) -> None:
    """Log as a library in somebody's program: touch only our own logger, and its level only if one is given."""
    log.addHandler(_LAST_RESORT)
    if level:
        log.setLevel(level.upper())
