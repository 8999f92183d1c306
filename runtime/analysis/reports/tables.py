"""Results that show themselves as tables, in a terminal and in a notebook. Nothing in a cell is read as markup."""

import io
from collections.abc import Iterable, Iterator
from html import escape

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from runtime.logs import printable

_WIDTH = 120


class Report:
    def parts(self) -> Iterator[RenderableType]:
        yield from ()

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        return self.parts()

    def __repr__(self) -> str:
        file = io.StringIO()
        Console(file=file, width=_WIDTH, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in file.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return f'<pre style="line-height:1.3">{escape(repr(self))}</pre>'


def table(header: list[str], rows: Iterable[list[str]], text_columns: int = 0) -> Table:
    """The first `text_columns` are aligned to the left, and the rest to the right."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=False)
    for index, name in enumerate(header):
        result.add_column(Text(name), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result
