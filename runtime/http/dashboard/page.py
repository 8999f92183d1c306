"""Joins the files in `static` into one page, which loads nothing else."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple

_SCRIPTS = "elements.js", "charts.js", "working.js", "losing.js", "holding.js", "main.js"


class Page(NamedTuple):
    html: str
    policy: str  # allows the page's own script and style, by their hashes, and no way to turn a string into markup


def build_page() -> Page:
    style = _read("page.css")
    script = '"use strict";\n' + "\n".join(map(_read, _SCRIPTS))
    html = _read("page.html")
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return Page(html, policy)


def _read(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
