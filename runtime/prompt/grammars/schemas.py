"""Rewrites a caller's JSON schema into the one that a grammar enforces."""

from typing import Any

from runtime.prompt.grammars.subschemas import mapped, walk
from runtime.prompt.grammars.weakening import FORMATS, Weakened

_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref")


def enforceable(schema: dict[str, Any], *, lenient: bool) -> dict[str, Any]:
    """The schema with its objects closed. With `lenient`, also without what a grammar cannot enforce.

    A lenient result has only the keywords that `Weakened` lists, and each `$ref` in it is `#/$defs/NAME`.
    """
    if lenient:
        schema = Weakened(schema).schema
    # Under an older draft's name, llguidance would pass over the keywords of newer ones in silence.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    keys = ["properties", "additionalProperties", "items", "prefixItems"]
    if not any(map(_extends_a_definition, walk(schema))):
        keys += ["$defs", "definitions"]
    return _closed(schema, keys, is_root=True)


def unenforced(schema: dict[str, Any]) -> list[str]:
    """The keywords that a lenient grammar leaves out, or enforces only in part."""
    return sorted(Weakened(schema).left_out)


def remove_unknown_formats(schema: object) -> bool:
    """Returns whether it had any. To a validator, a format that it does not know is only a comment."""
    nodes = [node for node in walk(schema) if _has_unknown_format(node)]
    for node in nodes:
        del node["format"]
    return bool(nodes)


def _has_unknown_format(node: dict[str, Any]) -> bool:
    is_number = node.get("type") in ("integer", "number")  # llguidance passes over OpenAPI's int32 and the like
    return "format" in node and node["format"] not in FORMATS and not is_number


def _extends_a_definition(node: dict[str, Any]) -> bool:
    """Whether it may add keys to an object that it refers to, which therefore must stay open."""
    parts = [part for key in _COMBINERS[:3] if isinstance(node.get(key), list) for part in node[key]]
    refers = any(isinstance(part, dict) and "$ref" in part for part in (node, *parts))
    return "allOf" in node or (refers and bool(node.get("properties") or node.get("required")))


def _closed(schema: Any, keys: list[str], *, is_root: bool = False) -> Any:
    """Forbid unlisted keys wherever the schema lists some and says nothing about others.

    The output is still valid, and a small model can no longer invent keys without end.
    """
    if not isinstance(schema, dict):
        return schema
    stands_alone = not schema.keys() & {"properties", "required", "minProperties", "allOf", "oneOf", "$ref"}
    closed = mapped(schema, lambda child: _closed(child, keys), [*keys, "anyOf"] if stands_alone else keys)
    if schema.get("properties") == {} and not is_root:  # how many generators write an object of any keys
        del closed["properties"]
    if _lists_all_its_keys(closed):
        closed.setdefault("additionalProperties", False)
    return closed


def _lists_all_its_keys(schema: dict[str, Any]) -> bool:
    """Whether an object can satisfy the schema with only the keys under `properties`."""
    listed = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return False
    if any(key in schema for key in (*_COMBINERS, "patternProperties", "minProperties")):
        return False
    return all(isinstance(name, str) and name in listed for name in required)
