"""Reads the JSON values in a file, each with its line number, whatever the file's layout, encoding and compression.

A record that was cut short by a crash or a partial copy is skipped with a note. In JSON Lines, any other line that
is not JSON is passed on as `Damaged`, since the next line can still be read. In other layouts damage is an error.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from runtime.errors import TraceError

Numbered: TypeAlias = Iterator[tuple[int, Any]]

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_UNSUPPORTED = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd", b"PAR1": "a Parquet file"}
_BLANK = " \t\r\n\ufeff\x00\x1a\x1e"
_GAP = re.compile(f"[{_BLANK},]*")
_LOG_LINE = '{"v":'


@dataclass(frozen=True)
class Damaged:
    """Stands in place of a line's value."""

    error: TraceError


def read_values(path: Path, notes: list[str]) -> Numbered:
    """JSON Lines, a JSON array, or indented objects one after another."""
    try:
        with path.open("rb") as file:
            lines = _lines(file, notes)
            head = []  # up to the second line that is not blank
            texts = []
            for line in lines:
                head.append(line)
                if text := line.strip(_BLANK):
                    texts.append(text)
                if len(texts) == 2:
                    break
            if _is_json_lines(*texts):
                yield from _json_lines(chain(head, lines), notes)
            else:
                yield from _document("".join(chain(head, lines)), notes)
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise TraceError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _lines(file: io.BufferedReader, notes: list[str]) -> Iterator[str]:
    try:
        start = file.peek(8)
        for magic, kind in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise TraceError(f"is {kind}; give JSON Lines, plain or compressed with gzip, bzip2 or xz")
        for magic, unpack in _COMPRESSED.items():
            if start.startswith(magic):
                file = unpack(file)
        yield from io.TextIOWrapper(file, _encoding(file.peek(4)[:4]), errors="replace")
    except EOFError:
        notes.append("the compressed data is cut short, so the end of the file is missing")


def _encoding(start: bytes) -> str:
    return "utf-8" if start.startswith(codecs.BOM_UTF8) else json.detect_encoding(start)


def _is_json_lines(first: str = "", second: str = "") -> bool:
    if first.startswith("["):
        return bool(re.match(r"\[\s*\d", first))  # a prompt's token ids, and not an array of records
    if first.startswith(_LOG_LINE) or _is_json(first.rstrip(",")):
        return True
    # The first line is damaged, unless it opens an object or a list that the second goes on with.
    return not first.endswith(("[", ",", ":")) and second.startswith("{") and _is_json(second)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _json_lines(lines: Iterable[str], notes: list[str]) -> Numbered:
    cut_short = None  # such a line is expected at the end, and is damage if another follows
    for number, line in enumerate(lines, 1):
        text = line.strip(_BLANK + ",")
        if not text:
            continue
        if cut_short:
            yield cut_short
            cut_short = None
        try:
            yield number, json.loads(text)
        except (ValueError, RecursionError) as error:
            damaged = number, Damaged(_invalid(number, error))
            if not _is_cut_short(text, error):
                yield damaged
            elif text.startswith(_LOG_LINE[: len(text)]):  # a server that was killed appends to it after a restart
                notes.append(f"line {number} is cut short, and was skipped")
            else:
                cut_short = damaged
    if cut_short:
        notes.append(f"line {cut_short[0]} is cut short, and was skipped")


def _document(text: str, notes: list[str]) -> Numbered:
    """The values in a text where one may span several lines. The brackets of an array around them are skipped."""
    decoder = json.JSONDecoder()
    offset = 0
    number = 1  # of the line
    in_array = False
    while (start := _skip_gap(text, offset)) < len(text):
        number += text.count("\n", offset, start)
        if text[start] == ("]" if in_array else "["):
            offset = start + 1
            in_array = not in_array
            continue
        try:
            value, offset = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if not _is_cut_short(text, error):
                raise _invalid(getattr(error, "lineno", number), error) from None
            notes.append(f"the record at line {number} is cut short, and was skipped")
            return
        yield number, value
        number += text.count("\n", start, offset)
    if in_array:
        notes.append(f"the array is never closed, so the file may be cut short after line {number}")


def _skip_gap(text: str, offset: int) -> int:
    gap = _GAP.match(text, offset)
    assert gap  # it may be empty
    return gap.end()


def _is_cut_short(text: str, error: Exception) -> bool:
    """Whether the text ended inside a value. Then only part of a number, a word or an escape follows the error."""
    if not isinstance(error, json.JSONDecodeError) or not text.lstrip(_BLANK).startswith(("{", "[")):
        return False
    return error.msg.startswith("Unterminated") or bool(re.fullmatch(r"[\w.+\\-]{0,12}\s*", text[error.pos :]))


def _invalid(number: int, error: Exception) -> TraceError:
    cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
    return TraceError(f"line {number} is not valid JSON ({cause}); each request must be one JSON object")
