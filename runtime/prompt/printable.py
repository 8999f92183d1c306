"""Simpler forms of a tool's definition, for a template that fails on the real one. No form loses any of its text.

Templates that write a tool field by field expect fields that JSON Schema leaves optional, and only simple types.
"""

from collections.abc import Callable, Iterator
from typing import Any

from runtime.prompt.marks import Located, label_of, plain_json
from runtime.prompt.roles import join

_SIMPLE_TYPES = ("string", "number", "integer", "boolean")
_OTHER_TYPES: tuple[dict[str, str], ...] = ({"type": "any"}, {})  # ways to declare a value of another type


def printable(tool: Located, can_print: Callable[[Located], bool]) -> Located:
    """The first form of the tool that the template can print."""
    if can_print(tool):
        return tool
    function = tool["function"]
    description = function.get("description", "")
    schema = {"type": "object", "properties": {}} | function["parameters"]
    forms = [(description, schema), *(_flattened(description, schema, other) for other in _OTHER_TYPES)]
    return next(filter(can_print, (_with(tool, *form) for form in forms)), tool)


def with_hidden_told(tool: Located, hidden: frozenset[str]) -> Located:
    """The tool, with a description that also defines the parameters which the template drops for their names."""
    function = tool["function"]
    notes = [
        f"The parameter {path} has this JSON schema: {plain_json(schema)}"
        for path, schema in _parameters_named(hidden, function["parameters"], "")
    ]
    return _with(tool, join(function.get("description", ""), *notes), function["parameters"]) if notes else tool


def _parameters_named(names: frozenset[str], schema: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(schema, dict):
        return
    yield from _parameters_named(names, schema.get("items"), prefix)
    properties = schema.get("properties")
    for name, each in properties.items() if isinstance(properties, dict) else ():
        if name in names:
            yield prefix + name, each
        else:
            yield from _parameters_named(names, each, f"{prefix}{name}.")


def _with(tool: Located, description: str, schema: dict[str, Any]) -> Located:
    label = label_of(tool)
    function = {"name": tool["function"]["name"], "description": description, "parameters": Located(schema, label)}
    return Located({"type": "function", "function": Located(function, label)}, label)


def _flattened(description: str, schema: dict[str, Any], other: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """Each parameter keeps a type and a description. The rest of a schema is told in the description, as JSON."""
    rest = {key: value for key, value in schema.items() if key != "type"}
    properties = rest.pop("properties") if isinstance(rest["properties"], dict) else {}
    flat: dict[str, Any] = {"type": "object"}
    flat["properties"] = {name: _flat(each, other) for name, each in properties.items()}
    required = rest.get("required")
    flat["required"] = [name for name in properties if isinstance(required, list) and name in required]
    if required == flat["required"]:
        del rest["required"]
    return _described(description, rest), flat


def _flat(schema: Any, other: dict[str, str]) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    kind = {"type": rest.pop("type")} if rest.get("type") in _SIMPLE_TYPES else other
    return kind | {"description": _described(description, rest)}


def _described(description: str, rest: dict[str, Any]) -> str:
    return join(description, f"JSON schema: {plain_json(rest)}" if rest else "", separator=" ")
