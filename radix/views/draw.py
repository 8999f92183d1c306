"""Draws a `TreeView` as text or SVG: one row for each node and each fold.

Users' text and tenants' names pass through `printable`, so they cannot steer a terminal or break the XML.
"""

from html import escape
from typing import TYPE_CHECKING, NamedTuple
from unicodedata import east_asian_width

if TYPE_CHECKING:
    from radix.views.snapshot import NodeView, TreeView

_LABEL_CELLS = 46
_OWNER_CELLS = 20

# In pixels. The font is monospaced, so a cell's width is known.
_CELL, _ROW, _INDENT, _MARGIN, _TOP, _BAR = 7.3, 26, 18, 14, 62, 150
_INK, _FAINT, _LINE = "#1f2937", "#6b7280", "#c3c9d3"
_COLORS = {
    "in use": ("#d97706", "#fef0d5"),
    "leased": ("#2563eb", "#e0ebfe"),
    "evictable": ("#8792a2", "#f1f3f6"),
    "off the device": ("#a855f7", "#fff"),
}


class _Line(NamedTuple):
    depth: int
    label: str
    size: str
    notes: str = ""
    node: "NodeView | None" = None  # None for a fold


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


def text(view: "TreeView") -> str:
    rows = _rows(view)
    heads: list[str] = []
    continues: set[int] = set()  # the depths at which a later row is still to come
    for row in reversed(rows):
        stems = "".join("│  " if depth in continues else "   " for depth in range(row.depth))
        heads.append(stems + ("├─ " if row.depth in continues else "└─ ") + row.label)
        continues = {depth for depth in continues if depth < row.depth} | {row.depth}
    head_cells = max(map(_cells, heads), default=0)
    size_cells = max((len(row.size) for row in rows), default=0)
    lines = [
        f"{head}{' ' * (head_cells - _cells(head))}  {row.size:>{size_cells}}  {row.notes}".rstrip()
        for head, row in zip(reversed(heads), rows, strict=True)
    ]
    return "\n".join([_title(view), *lines])


def svg(view: "TreeView") -> str:
    """The tree on the left; on the right, each node's place in its prefix, to scale."""
    rows, title = _rows(view), _title(view)
    tree_right = max((_left(row.depth) + _label_width(row) for row in rows), default=0)
    size_right = max(tree_right, 180) + 16 + _CELL * max([6, *(len(row.size) for row in rows)])
    bar_left = size_right + 16
    notes_left = bar_left + _BAR + 16
    notes_width = _CELL * max((_cells(row.notes) for row in rows), default=0)
    width = max(notes_left + notes_width, _MARGIN + _CELL * _cells(title)) + _MARGIN
    height = _TOP + _ROW * len(rows) + 26
    longest = max((node.start + node.length for node in view.nodes), default=0)

    shapes = [_rect(0, 0, width, height, "#fff"), _text(_MARGIN, 20, title, _INK, 'font-weight="bold"')]
    if rows:
        shapes.append(_text(size_right, _TOP - 22, "tokens", _FAINT, 'text-anchor="end"'))
    if longest:
        shapes.append(_text(bar_left, _TOP - 22, "0", _FAINT))
        shapes.append(_text(bar_left + _BAR, _TOP - 22, f"{longest:,}", _FAINT, 'text-anchor="end"'))
    stem_tops = {0: 30.0}  # by depth: where the line to the next row at that depth starts
    for index, row in enumerate(rows):
        x, y = _left(row.depth), _TOP + _ROW * index
        stem = f"M{x - _INDENT / 2:g} {stem_tops[row.depth]:g}V{y}H{x}"
        shapes.append(f'<path d="{stem}" fill="none" stroke="{_LINE}" stroke-width="1.5"/>')
        stem_tops[row.depth], stem_tops[row.depth + 1] = y, y + 10
        if node := row.node:
            strong, pale = _COLORS[_state(node)]
            span = max(_BAR * node.length / longest, 1.5)
            shapes.append(_rect(x, y - 10, _label_width(row), 20, pale, f'rx="5" stroke="{strong}"'))
            shapes.append(_rect(bar_left, y - 5, _BAR, 10, _COLORS["evictable"][1]))
            shapes.append(_rect(bar_left + min(_BAR * node.start / longest, _BAR - span), y - 5, span, 10, strong))
            shapes.append(_text(notes_left, y, row.notes, _INK))
        color = _INK if node else _FAINT
        shapes.append(_text(x + 7, y, row.label, color, 'xml:space="preserve" style="white-space:pre"'))
        shapes.append(_text(size_right, y, row.size, color, 'text-anchor="end"'))
    states = {_state(node) for node in view.nodes}
    for index, (state, (strong, pale)) in enumerate(item for item in _COLORS.items() if item[0] in states):
        x = _MARGIN + 96 * index
        shapes.append(_rect(x, height - 24, 12, 12, pale, f'rx="3" stroke="{strong}"'))
        shapes.append(_text(x + 18, height - 18, state, _FAINT))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="Menlo,DejaVu Sans Mono,Consolas,monospace" font-size="12">'
        f"{''.join(shapes)}</svg>"
    )


def _title(view: "TreeView") -> str:
    whose = "Radix tree" if view.tenant is None else f"Radix tree as {printable(view.tenant, _OWNER_CELLS)} sees it"
    resident = view.evictable_tokens + view.leased_tokens + view.in_use_tokens
    nodes = f"{'' if view.complete else 'over '}{_count(view.num_nodes, 'node')}"
    rest = f", and {_count(view.num_tokens - resident, 'token')} off the device" if view.num_tokens > resident else ""
    return f"{whose}: {nodes}, {resident:,} of {_count(view.capacity, 'slot')}{rest}"


def _rows(view: "TreeView") -> list[_Line]:
    owners = view.tenant is not None or any(node.owner != "default" for node in view.nodes)
    namespaces = any(node.namespace for node in view.nodes)
    more = "" if view.complete else "+"
    rows: list[_Line] = []
    ancestors: list[TreeView | NodeView] = [view]

    def fold_up_to(depth: int) -> None:
        while len(ancestors) > depth:
            parent = ancestors.pop()
            if parent.folded_nodes:
                label = f"… {parent.folded_nodes:,}{more} more node{'s' * (parent.folded_nodes > 1)}"
                rows.append(_Line(len(ancestors), label, f"{parent.folded_tokens:,}{more}"))

    for node in view.nodes:
        fold_up_to(node.depth + 1)
        rows.append(_Line(node.depth, _label(node), f"{node.length:,}", _notes(node, owners, namespaces), node))
        ancestors.append(node)
    fold_up_to(0)
    return rows


def _label(node: "NodeView") -> str:
    content = " ".join(map(str, node.tokens)) if node.text is None else node.text
    return printable(content + "…" * (node.length > len(node.tokens)), _LABEL_CELLS)


def _notes(node: "NodeView", owners: bool, namespaces: bool) -> str:
    notes = []
    if node.replica is not None and not node.depth:
        notes.append(f"replica {node.replica}")
    if owners:
        notes.append("(public)" if node.owner is None else printable(node.owner, _OWNER_CELLS))
    if node.location != "device":
        notes.append(f"on {node.location}" if node.location else "no KV")
    if node.ref_count:
        notes.append(f"ref {node.ref_count}")
    for ttl, count in ("1h", node.leases_1h), ("5m", node.leases_5m):
        if count:
            notes.append(f"{ttl} lease" if count == 1 else f"{count:,} leases of {ttl}")
    if node.leased and not (node.leases_1h or node.leases_5m):
        notes.append("leased")
    if namespaces and not node.depth:
        notes.append(f"namespace {node.namespace + 1}")
    return ", ".join(notes)


def _state(node: "NodeView") -> str:
    if node.location != "device":
        return "off the device"
    return "in use" if node.ref_count else "leased" if node.leased else "evictable"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _cells(string: str) -> int:
    return sum(2 if east_asian_width(char) in "WF" else 1 for char in string)


def _left(depth: int) -> int:
    return _MARGIN + _INDENT * (depth + 1)


def _label_width(row: _Line) -> float:
    return _CELL * _cells(row.label) + 14


def _rect(x: float, y: float, width: float, height: float, fill: str, more: str = "") -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}" {more}/>'


def _text(x: float, middle: float, content: str, fill: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4:.1f}" fill="{fill}" {more}>{escape(content)}</text>' if content else ""
