"""Finds the schemas inside a JSON schema. A keyword's value of the wrong shape has none."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ONE_OR_A_LIST = ("additionalProperties", "items", "prefixItems", "additionalItems", "anyOf", "oneOf", "allOf")
_ALL = (*_BY_NAME, *_ONE_OR_A_LIST)


def walk(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all those inside it, but for `true` and `false`."""
    stack = [schema]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            yield node
            mapped(node, stack.append)


def mapped(schema: dict[str, Any], change: Callable[[Any], Any], keys: Collection[str] = _ALL) -> dict[str, Any]:
    """A copy, in which the schemas right under these keywords are changed."""
    copy = dict(schema)
    for key, value in schema.items():
        if key not in keys:
            continue
        if key not in _BY_NAME:
            copy[key] = list(map(change, value)) if isinstance(value, list) else change(value)
        elif isinstance(value, dict):
            copy[key] = {name: change(child) for name, child in value.items()}
    return copy
