"""Takes a tool's JSON schema apart, for the formats that do not write arguments as JSON.

A *branch* is one of the ways to satisfy a schema. It has one `type`, and no reference, `enum` or combiner at its top.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from runtime.prompt.grammars.subschemas import References

Branch: TypeAlias = dict[str, Any]

_TYPES = ("string", "number", "boolean", "null", "object", "array")
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
_RESOLVED = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const", "type")
_ANNOTATIONS = {"$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description"}
_ANNOTATIONS |= {"discriminator", "example", "examples", "nullable", "readOnly", "title", "writeOnly"}
_MAX_STEPS = 5000  # for one schema; combiners multiply
_MAX_DEPTH = 32


class TooComplexError(Exception):
    """The schema has too many alternatives, or is defined by itself."""


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


class SchemaReader:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._references = References(root)
        self._steps = 0
        self.clashes: set[str] = set()  # keywords that two combined schemas both had, and of which one was dropped

    def branches(self, schema: Any) -> list[Branch]:
        self._steps = 0
        return self._branches(schema, 0)

    def of_argument(self, key: str) -> list[Branch]:
        """One that the schema says nothing about may be anything."""
        found = []
        with suppress(TooComplexError):
            for whole in self.branches(self._root):
                if whole["type"] == "object":
                    found += self._branches(_member(whole, key), 0)
        return found or _own_branches({})

    def fits(self, value: Any, branch: Branch) -> bool:
        """By its type, and by that of each of its items."""
        kind = type_of(value)
        if kind != branch["type"]:
            return (kind, branch["type"]) == ("integer", "number")
        if kind != "array":
            return True
        try:
            choices = self._branches(branch.get("items"), 0)
        except TooComplexError:
            return True
        return all(any(self.fits(item, choice) for choice in choices) for item in value)

    def _branches(self, schema: Any, depth: int) -> list[Branch]:
        if schema is False:
            return []
        if depth > _MAX_DEPTH:
            raise TooComplexError
        schema = schema if isinstance(schema, dict) else {}
        found = _own_branches(schema)
        for choices in self._combined(schema):
            others = [branch for choice in choices for branch in self._branches(choice, depth + 1)]
            self._spend(1 + len(found) * len(others))
            found = [both for first in found for second in others if (both := self._both(first, second))]
        return found

    def _spend(self, num_steps: int) -> None:
        self._steps += num_steps
        if self._steps > _MAX_STEPS:
            raise TooComplexError

    def _combined(self, schema: dict[str, Any]) -> Iterator[list[Any]]:
        """Lists of other schemas. A value must also satisfy one of each list."""
        if isinstance(schema.get("$ref"), str):
            yield [self._target(schema["$ref"])]
        yield from ([part] for part in _as_list(schema.get("allOf")))
        yield from (schema[key] for key in ("anyOf", "oneOf") if _as_list(schema.get(key)))

    def _target(self, reference: str) -> Any:
        target = self._references.target(reference)
        if target is None:
            self.clashes.add("$ref")
        return target

    def _both(self, first: Branch, second: Branch) -> Branch | None:
        """The branch that satisfies two, if there is one."""
        types = {first["type"], second["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = first | second | {"type": min(types)}  # "integer" comes before "number"
        for key in first.keys() & second.keys() - {"type"}:
            one, other = first[key], second[key]
            self._spend(len(one) + len(other) if isinstance(one, dict) and isinstance(other, dict) else 0)
            if one == other:
                continue
            if key == "const":
                return None
            if key == "required":
                both[key] = _as_list(one) + _as_list(other)
            elif key == "properties" and isinstance(one, dict) and isinstance(other, dict):
                both[key] = one | other | {name: {"allOf": [one[name], other[name]]} for name in one if name in other}
            else:
                self.clashes.add(key)
        return both


def _own_branches(schema: dict[str, Any]) -> list[Branch]:
    """By `type`, `enum` and `const` alone."""
    rest = {key: value for key, value in schema.items() if key not in _RESOLVED and key not in _ANNOTATIONS}
    named = _as_list(schema.get("type")) or [schema.get("type")]
    types = [name for name in (*_TYPES, "integer") if name in named] or list(_TYPES)
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    if not values:
        return [rest | {"type": name} for name in types]
    allowed = [*types, "integer"] if "number" in types else types
    return [{"type": type_of(value), "const": value} for value in values if type_of(value) in allowed]


def _member(whole: Branch, key: str) -> Any:
    properties = whole.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return whole.get("additionalProperties")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
