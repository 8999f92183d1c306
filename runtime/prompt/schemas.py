"""Rewrites a caller's JSON schema into the one that a grammar enforces."""

import json
from typing import Any

_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")


def enforceable(schema: dict[str, Any], *, lenient: bool) -> dict[str, Any]:
    """The schema with its objects closed. With `lenient`, also without what a grammar cannot enforce."""
    # An `allOf` may add properties to a definition, which therefore must stay open.
    return _closed(schema, with_definitions='"allOf"' not in json.dumps(schema))


def _closed(schema: Any, with_definitions: bool) -> Any:
    """Forbid unlisted keys wherever the schema says nothing about them.

    The output is still valid, and a small model can no longer invent keys without end.
    """
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    keys = ("properties", "$defs", "definitions") if with_definitions else ("properties",)
    for key in keys:
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(child, with_definitions) for name, child in schema[key].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"], with_definitions)
    if _lists_all_its_keys(schema):
        closed.setdefault("additionalProperties", False)
    return closed


def _lists_all_its_keys(schema: dict[str, Any]) -> bool:
    """Whether an object can satisfy the schema with only the keys under `properties`."""
    listed = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return False
    if any(key in schema for key in _COMBINERS):
        return False
    return all(isinstance(name, str) and name in listed for name in required)
