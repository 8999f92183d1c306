"""Simpler forms of a tool's definition, for a template that fails on the real one. No form loses any of its text.

Templates that write a tool field by field expect fields that JSON Schema leaves optional, and only simple types.
"""

from collections.abc import Callable
from typing import Any

from runtime.prompt.marks import Located, label_of, plain_json
from runtime.prompt.templates.roles import join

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
    return next(filter(can_print, (redefined(tool, *form) for form in forms)), tool)


def redefined(tool: Located, description: str, schema: dict[str, Any]) -> Located:
    """The tool with another description and schema."""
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
