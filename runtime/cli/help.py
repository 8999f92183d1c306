"""Prints a command's --help from the dataclass of its flags.

A field's docstring is the flag's text, and a comment on the line above a field is the heading of a group.
"""

import ast
import dataclasses
import inspect
import shutil
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints

_MOST_COLUMNS = 100

# What stands for a flag's value, where the last word of its name would not do.
_PLACEHOLDERS = {
    **dict.fromkeys(("model_path", "tokenizer_path"), "NAME|DIR"),
    **dict.fromkeys(("chat_template", "plot", "request_log", "ssl_certfile", "ssl_keyfile", "tenants"), "FILE"),
    **dict.fromkeys(("default_chat_template_kwargs", "mm_processor_kwargs"), "JSON"),
    **dict.fromkeys(("kv_events_config", "override_generation_config"), "JSON"),
    "capacity": "SIZE ...",
    "generation_config": "DIR",
    "policy": "NAME ...",
    "quantization": "int8|int4",
    "served_model_name": "NAME ...",
}


def print_help(kind: type, usage: str, description: str) -> None:
    """It lists the fields that `kind` itself declares, and not those that it inherits."""
    print(f"usage: {usage}\n")
    for line in description.splitlines():
        print_wrapped(line)
    for indent, text in _entries(kind):
        if not indent:
            print()
        print_wrapped(text, indent)


def print_wrapped(text: str, indent: int = 0) -> None:
    width = max(min(shutil.get_terminal_size((_MOST_COLUMNS, 0)).columns, _MOST_COLUMNS) - indent, 20)
    lines = textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)
    print(textwrap.indent(lines, " " * indent))


def _entries(kind: type) -> Iterator[tuple[int, str]]:
    """The headings, the flags and their texts, each with its indent."""
    source = inspect.getsource(kind)
    lines = [line.strip() for line in source.splitlines()]
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.ClassDef)
    types = get_type_hints(kind)
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    for field, following in pairwise([*definition.body, None]):
        if not isinstance(field, ast.AnnAssign):
            continue
        line_above = lines[field.lineno - 2]
        if line_above.startswith("# "):
            yield 0, line_above.removeprefix("# ") + ":"
        name = ast.unparse(field.target)
        if dataclasses.is_dataclass(types[name]):
            yield from _entries(types[name])
            continue
        assert isinstance(following, ast.Expr), f"{name} has no docstring"
        is_positional = defaults[name] is dataclasses.MISSING
        yield 2, name.upper() if is_positional else f"--{name.replace('_', '-')} {_placeholder(name, types[name])}"
        yield 6, _with_default(" ".join(ast.literal_eval(following.value).split()), defaults[name])


def _placeholder(name: str, kind: Any) -> str:
    if name in _PLACEHOLDERS:
        return _PLACEHOLDERS[name]
    for member in kind, *get_args(kind):  # the flag may be optional
        if get_origin(member) is Literal:
            return "|".join(get_args(member))
        if member in (bool, int, float):
            return "" if member is bool else "N"
    return name.rpartition("_")[2].upper()


def _with_default(text: str, default: Any) -> str:
    if "Default:" in text or default is None or default is False or default is dataclasses.MISSING:
        return text
    if isinstance(default, tuple):
        default = " ".join(default)
    if isinstance(default, float) and default.is_integer():
        default = int(default)
    return f"{text} Default: {default}."
