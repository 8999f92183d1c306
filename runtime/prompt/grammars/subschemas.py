"""Finds the schemas inside a JSON schema. A keyword's value of the wrong shape has none."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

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


class References:
    """Follows the `$ref`s of one schema. Nothing is fetched."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def target(self, reference: str) -> Any:
        """What a reference names inside the schema, or None."""
        if reference != "#" and not reference.startswith("#/"):
            return self._by_name.get(reference)
        steps = [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]]
        target: Any = self._root
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            if not isinstance(target, dict) or step not in target:
                return self._by_name.get(steps[-1])  # a schema that was pasted into another keeps its old references
            target = target[step]
        return target

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for node in walk(self._root):
            for key in "$defs", "definitions":
                if isinstance(node.get(key), dict):
                    named |= node[key]
            for key, prefix in ("$id", ""), ("$anchor", "#"):
                if isinstance(node.get(key), str):
                    named[prefix + node[key]] = node
        return named
