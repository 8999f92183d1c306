"""Weakens a lenient schema further, until llguidance takes it. It runs in a grammar's process.

Only llguidance can tell that a pattern is beyond it, or that two keywords leave no value between them.
"""

from collections.abc import Callable
from typing import Any

from runtime.prompt.grammars.subschemas import mapped
from runtime.prompt.grammars.weakening import Node

# The keywords that are given up together, from the least missed to the most.
_EXPENDABLE = (
    ("pattern",),
    ("format",),
    ("multipleOf",),
    ("minLength", "maxLength"),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
    ("patternProperties", "additionalProperties"),
    ("enum",),
    ("allOf",),
    ("anyOf",),
    ("$ref",),
    ("required",),
    ("items", "prefixItems"),
    ("properties", "additionalProperties"),
)


def salvage(schema: Node, compiles: Callable[[Node], bool]) -> Node:
    """Each fault costs only the keywords of the innermost schema that has it."""
    # Each definition is first mended alone, so that its fault is not blamed on all that refer to it.
    anything: dict[str, Any] = {name: {} for name in schema.get("$defs", {})}
    alone = _mended(_without(schema, ("$defs",)), lambda node: compiles(node | {"$defs": anything}))
    definitions = {
        name: _mended(definition, lambda node: compiles(node | {"$defs": anything}))
        for name, definition in schema.get("$defs", {}).items()
    }
    return _mended(alone, lambda node: compiles(node | {"$defs": definitions})) | {"$defs": definitions}


def _mended(node: Any, compiles: Callable[[Node], bool]) -> Any:
    if not isinstance(node, dict) or compiles(node):
        return node
    node = mapped(node, lambda child: _mended(child, compiles))
    if compiles(node):
        return node
    present = [keys for keys in _EXPENDABLE if node.keys() & keys]
    for keys in present:
        if compiles(_without(node, keys)):
            return _without(node, keys)
    for keys in present:
        node = _without(node, keys)
        if compiles(node):
            break
    return node


def _without(node: Node, keys: tuple[str, ...]) -> Node:
    return {key: value for key, value in node.items() if key not in keys}
