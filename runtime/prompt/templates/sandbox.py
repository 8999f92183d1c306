"""Runs Jinja in a sandbox, with the settings and filters of `transformers`, and within a budget."""

import itertools
import json
import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from runtime.prompt.budget import Budget
from runtime.prompt.marks import marked_json

_MAX_VERDICTS = 1024  # the attributes of a Jinja namespace may be named by a request, so there is no natural bound
_DICT_ATTRIBUTES = frozenset(dir(dict))
_QUEUE_METHODS = frozenset({(list, "append"), (list, "pop")})  # Kimi K2's template keeps a queue of ids
_BEYOND_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]{1,4096}")  # leaves out the surrogates, of which marks are made
_STEPS_PER_CHECK = 509  # of the clock; prime, so that threads which share the count all get their turn

_budget: ContextVar[Budget] = ContextVar("budget")  # of the rendering that this thread is in


class Program:
    """A compiled Jinja text. Making one raises `jinja2.TemplateSyntaxError` if the text has an error."""

    def __init__(self, source: str, constants: dict[str, Any]) -> None:
        self._source = source
        self._environment = _Sandbox()
        self._environment.filters["tojson"] = _tojson
        self._environment.globals |= constants
        self._compiled = self._environment.from_string(source)

    def free_variables(self) -> set[str]:
        """Those that it reads, and that neither it nor the constants set. Finding them is as slow as compiling."""
        tree = self._environment.parse(self._source)
        assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "store"}
        return meta.find_undeclared_variables(tree) - assigned

    def run(self, variables: dict[str, Any], budget: Budget) -> str:
        _budget.set(budget)
        return _join_within_budget(self._compiled.generate(variables))


class _GenerationTag(ext.Extension):
    """{% generation %} tells trainers which text is the assistant's. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox with faster attribute look-ups, which take most of a long rendering.

    Look-ups also watch the clock, because some templates go through all the messages for each message.
    """

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
        self._safe: set[tuple[type, str]] = set()
        self._is_check_due = itertools.cycle([False] * (_STEPS_PER_CHECK - 1) + [True]).__next__

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Remembers Jinja's verdict, which depends only on the type and the name."""
        key = type(obj), attr
        if key in self._safe:
            return True
        is_safe = key in _QUEUE_METHODS or super().is_safe_attribute(obj, attr, value)
        if is_safe and len(self._safe) < _MAX_VERDICTS:
            self._safe.add(key)
        return is_safe

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up `message.role` as a key at once. Jinja would first try the attribute, and catch the error."""
        if self._is_check_due():
            _budget.get().check_time()
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if self._is_check_due():
            _budget.get().check_time()
        return super().getitem(obj, argument)


def _join_within_budget(pieces: Iterable[str]) -> str:
    budget = _budget.get()
    kept = []
    size = 0
    for piece in pieces:
        size += len(piece)
        if size > budget.max_characters:
            raise budget.too_long(size)
        kept.append(piece)
    return "".join(kept)


@jinja2.pass_context  # keeps Jinja from calling it for constants while it compiles, when there is no budget
def _tojson(
    _: object,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)

    def dumps(value: Any) -> str:
        # Indentation multiplies the size by the depth, so such JSON is measured while it is written.
        return _join_within_budget([encoder.encode(value)] if indent is None else encoder.iterencode(value))

    text = marked_json(value, dumps)
    if ensure_ascii:
        return _BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
    return text
