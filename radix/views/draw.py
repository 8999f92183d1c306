"""Draws the rows of a tree as text or as SVG.

Users' text and tenants' names pass through `printable`, so they cannot steer a terminal or break the XML.
"""

from html import escape
from typing import Literal, NamedTuple, TypeAlias
from unicodedata import east_asian_width

State: TypeAlias = Literal["in use", "leased", "evictable", "off the device"]

# Sizes in pixels. The font is monospaced, so the width of a character's cell is known.
_CELL = 7.3
_ROW = 26
_INDENT = 18
_MARGIN = 14
_GAP = 16  # between columns
_FIRST_ROW = 62
_BAR = 150
_MIN_TREE_WIDTH = 180
_LEGEND_ITEM = 96
_DIAMOND = 6  # from its centre to a corner

_INK = "#1f2937"
_FAINT = "#6b7280"
_STEM = "#c3c9d3"
_COLORS: dict[State, tuple[str, str]] = {  # a strong one for lines and bars, and a pale one to fill with
    "in use": ("#d97706", "#fef0d5"),
    "leased": ("#2563eb", "#e0ebfe"),
    "evictable": ("#8792a2", "#f1f3f6"),
    "off the device": ("#a855f7", "#fff"),
}
_ALIGN_RIGHT = 'text-anchor="end"'
_KEEP_SPACES = 'xml:space="preserve" style="white-space:pre"'


class Row(NamedTuple):
    """A node, or a *fold*: one row in place of all the children of a node that are not shown."""

    depth: int
    label: str
    size: str
    notes: str = ""
    state: State | None = None  # None for a fold
    start: int = 0  # where the node lies in its prefix, in tokens
    length: int = 0
    checkpoint: State | None = None  # of the one at its end


class _Columns(NamedTuple):
    """Where the columns of a picture lie, in pixels from its left edge."""

    size_right: float
    bar_left: float
    notes_left: float


def printable(string: str, cells: int) -> str:
    """`string` with control and invisible characters spelled out, cut to a width in terminal cells."""
    parts: list[str] = []
    used = 0
    for char in string:
        part = char if char.isprintable() else ascii(char)[1:-1]
        used += _cells(part)
        if used > cells:
            return "".join(parts[:-1]) + "…"
        parts.append(part)
    return "".join(parts)


def text(title: str, rows: list[Row]) -> str:
    branches = _branches(rows)
    branch_cells = max(map(_cells, branches), default=0)
    size_cells = max((len(row.size) for row in rows), default=0)
    lines = [title]
    for branch, row in zip(branches, rows, strict=True):
        padding = " " * (branch_cells - _cells(branch))
        lines.append(f"{branch}{padding}  {row.size:>{size_cells}}  {row.notes}".rstrip())
    return "\n".join(lines)


def _branches(rows: list[Row]) -> list[str]:
    """Each row's label, behind the lines that join it to the tree. Those depend on later rows, so go upwards."""
    branches = []
    continuing: set[int] = set()  # the depths at which a sibling is still to come
    for row in reversed(rows):
        stems = "".join("│  " if depth in continuing else "   " for depth in range(row.depth))
        fork = "├─ " if row.depth in continuing else "└─ "
        mark = " ◆" if row.checkpoint else ""
        branches.append(stems + fork + row.label + mark)
        continuing = {depth for depth in continuing if depth < row.depth} | {row.depth}
    return branches[::-1]


def svg(title: str, rows: list[Row]) -> str:
    """The tree on the left; on the right, each node's place in its prefix, to scale."""
    columns = _columns(rows)
    notes_right = columns.notes_left + _CELL * max((_cells(row.notes) for row in rows), default=0)
    title_right = _MARGIN + _CELL * _cells(title)
    width = max(notes_right, title_right) + _MARGIN
    height = _FIRST_ROW + _ROW * (len(rows) + 1)
    longest = max((row.start + row.length for row in rows), default=0)

    shapes = [_rect(0, 0, width, height, "#fff"), _text(_MARGIN, 20, title, _INK, 'font-weight="bold"')]
    headings_y = _FIRST_ROW - 22
    if rows:
        shapes.append(_text(columns.size_right, headings_y, "tokens", _FAINT, _ALIGN_RIGHT))
    if longest:
        shapes.append(_text(columns.bar_left, headings_y, "0", _FAINT))
        shapes.append(_text(columns.bar_left + _BAR, headings_y, f"{longest:,}", _FAINT, _ALIGN_RIGHT))
    stem_tops = {0: 30.0}  # by depth: where the line to the next row at that depth starts
    for index, row in enumerate(rows):
        y = _FIRST_ROW + _ROW * index
        shapes.append(_stem(_left(row), stem_tops[row.depth], y))
        shapes += _row_shapes(row, y, columns, longest)
        stem_tops[row.depth] = y
        stem_tops[row.depth + 1] = y + 10
    shapes += _legend(rows, height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="Menlo,DejaVu Sans Mono,Consolas,monospace" font-size="12">'
        f"{''.join(shapes)}</svg>"
    )


def _columns(rows: list[Row]) -> _Columns:
    tree_right = max([_MIN_TREE_WIDTH, *(_left(row) + _label_width(row) for row in rows)])
    size_cells = max([len("tokens"), *(len(row.size) for row in rows)])
    size_right = tree_right + _GAP + _CELL * size_cells
    bar_left = size_right + _GAP
    return _Columns(size_right, bar_left, notes_left=bar_left + _BAR + _GAP)


def _row_shapes(row: Row, y: float, columns: _Columns, longest: int) -> list[str]:
    shapes = []
    x = _left(row)
    if row.state:
        strong, pale = _COLORS[row.state]
        _, track_color = _COLORS["evictable"]
        bar_width = max(_BAR * row.length / longest, 1.5)
        bar_offset = min(_BAR * row.start / longest, _BAR - bar_width)
        shapes.append(_rect(x, y - 10, _label_width(row), 20, pale, f'rx="5" stroke="{strong}"'))
        shapes.append(_rect(columns.bar_left, y - 5, _BAR, 10, track_color))
        shapes.append(_rect(columns.bar_left + bar_offset, y - 5, bar_width, 10, strong))
        shapes.append(_text(columns.notes_left, y, row.notes, _INK))
        if row.checkpoint:
            shapes.append(_diamond(x + _label_width(row), y, row.checkpoint))
            shapes.append(_diamond(columns.bar_left + bar_offset + bar_width, y, row.checkpoint))
    color = _INK if row.state else _FAINT
    shapes.append(_text(x + 7, y, row.label, color, _KEEP_SPACES))
    shapes.append(_text(columns.size_right, y, row.size, color, _ALIGN_RIGHT))
    return shapes


def _legend(rows: list[Row], height: float) -> list[str]:
    shown = {row.state for row in rows} | {row.checkpoint for row in rows}
    shapes = []
    x = _MARGIN
    if any(row.checkpoint for row in rows):
        shapes.append(_diamond(x + _DIAMOND, height - 18, "evictable"))
        shapes.append(_text(x + 18, height - 18, "checkpoint", _FAINT))
        x += _LEGEND_ITEM + _GAP
    for state in [state for state in _COLORS if state in shown]:
        strong, pale = _COLORS[state]
        shapes.append(_rect(x, height - 24, 12, 12, pale, f'rx="3" stroke="{strong}"'))
        shapes.append(_text(x + 18, height - 18, state, _FAINT))
        x += _LEGEND_ITEM
    return shapes


def _cells(string: str) -> int:
    """Its width in a terminal, where East Asian characters take two cells."""
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in string)


def _left(row: Row) -> int:
    return _MARGIN + _INDENT * (row.depth + 1)


def _label_width(row: Row) -> float:
    room_for_mark = _DIAMOND if row.checkpoint else 0
    return _CELL * _cells(row.label) + 14 + room_for_mark


def _stem(x: int, top: float, y: int) -> str:
    """A line that comes down from `top`, and turns right to the row at (x, y)."""
    outline = f"M{x - _INDENT / 2:g} {top:g}V{y}H{x}"
    return f'<path d="{outline}" fill="none" stroke="{_STEM}" stroke-width="1.5"/>'


def _diamond(x: float, y: float, state: State) -> str:
    """The mark of a checkpoint. It is hollow if that is off the device."""
    strong, pale = _COLORS[state]
    fill, stroke = (pale, strong) if state == "off the device" else (strong, _INK)
    outline = f"M{x - _DIAMOND:.1f} {y:g}l{_DIAMOND} -{_DIAMOND}l{_DIAMOND} {_DIAMOND}l-{_DIAMOND} {_DIAMOND}z"
    return f'<path d="{outline}" fill="{fill}" stroke="{stroke}"/>'


def _rect(x: float, y: float, width: float, height: float, fill: str, attributes: str = "") -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}" {attributes}/>'


def _text(x: float, middle: float, content: str, fill: str, attributes: str = "") -> str:
    if not content:
        return ""
    return f'<text x="{x:.1f}" y="{middle + 4:.1f}" fill="{fill}" {attributes}>{escape(content)}</text>'
