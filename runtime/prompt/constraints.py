"""Turns a JSON schema, a regular expression or EBNF into one part of a grammar, which `matching` compiles.

A part is an entry of llguidance's list of grammars, with a `subject` that names it in errors.
JSON is spaced exactly as `tojson` spaces it. So a model cannot stall in white space, and a call that comes back as
history has the text that was generated.
"""

import json
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint
from runtime.prompt.marks import well_formed

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")


def constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    subject = f"the {constraint.kind}"
    if constraint.kind != "json_schema":
        return {"subject": subject, constraint.kind: constraint.source}
    try:
        schema = json.loads(constraint.source)
        if not isinstance(schema, dict) and schema is not True:
            raise ValueError("it must be a JSON object")
        return json_grammar({} if schema is True else schema, subject, lenient=False)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{subject} is not valid: {well_formed(str(error))}") from None


def json_grammar(schema: dict[str, Any], subject: str, *, lenient: bool) -> dict[str, Any]:
    """With `lenient`, keywords that llguidance cannot enforce are ignored instead of refused."""
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    # An `allOf` may add properties to a definition, which therefore must stay open.
    with_definitions = '"allOf"' not in json.dumps(schema)
    return {"subject": subject, "json_schema": _closed(schema, with_definitions) | {"x-guidance": options}}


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
