"""The progress of a batch, on stderr: a bar in a terminal or a notebook, and a line now and then in a pipe."""

import os
import sys
from typing import Any, TextIO

from tqdm import tqdm

_BAR_DELAY_S = 0.5  # a quick batch shows nothing
_LINE_INTERVAL_S = 30.0


class _Lines:
    """Ends each of tqdm's updates with a newline, in place of the carriage return that begins it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=self._stream, flush=True)


def progress_bar(title: str, total: int | None, noun: str, is_shown: bool) -> "tqdm[Any]":
    """Notebooks get the plain bar too, since the widget needs an extension and is not saved with the output."""
    stream = sys.stderr
    settings: dict[str, Any] = {"file": stream, "delay": _BAR_DELAY_S, "dynamic_ncols": True}
    if stream is None or not is_shown:
        settings = {"disable": True}
    elif not (stream.isatty() or type(stream).__module__.startswith("ipykernel")):
        settings = {"file": _Lines(stream), "delay": _LINE_INTERVAL_S, "mininterval": _LINE_INTERVAL_S, "ncols": 0}
    elif _has_no_size(stream):
        settings |= {"dynamic_ncols": False, "ncols": 80, "nrows": 24}
    return tqdm(desc=title, total=total, unit=f" {noun}s", miniters=0, smoothing=0, **settings)


def _has_no_size(stream: TextIO) -> bool:
    """The terminals of `script` and of some containers have 0 rows, so tqdm would find no room for the bar."""
    try:
        return os.get_terminal_size(stream.fileno()).lines == 0
    except OSError:  # a notebook
        return False
