"""Turns a JSON schema, a regular expression or EBNF into a grammar for llguidance, and checks that it can be enforced.

JSON is spaced exactly as `tojson` spaces it. So a model cannot stall in white space, and a call that comes back as
history has the text that was generated.
"""

import json
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint
from runtime.prompt.marks import well_formed

# Enough for about 2,000 properties. The step loop compiles a grammar, in a time that can grow with its size squared.
MAX_SYMBOLS = 20_000

_LIMITS = llguidance.LLParserLimits(max_grammar_size=MAX_SYMBOLS)
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")


def constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    """One entry of an llguidance grammar list, checked_grammar."""
    try:
        if constraint.kind == "json_schema":
            schema = json.loads(constraint.source)
            if not isinstance(schema, dict) and schema is not True:
                raise ValueError("it must be a JSON object")
            grammar = json_grammar({} if schema is True else schema, lenient=False)
        elif constraint.kind == "regex":
            grammar = {"lark_grammar": f"start: /{llguidance.regex_to_lark(constraint.source, 'd')}/"}
        else:
            grammar = {"lark_grammar": any_to_lark(constraint.source)}
    except Exception as error:  # the EBNF converter raises nothing narrower
        raise InvalidRequestError(f"the {constraint.kind} is not valid: {well_formed(str(error))}") from None
    checked_grammar([grammar], f"the {constraint.kind}")
    return grammar


def checked_grammar(grammars: list[dict[str, Any]], subject: str) -> str:
    """The text that llguidance takes for these grammars. `subject` names them in an error."""
    text = json.dumps({"grammars": grammars})
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(text, limits=_LIMITS)
    if failed:
        problem = messages[0].strip()[:500]
        hint = "; use fewer properties, rules or tools" if "too big" in problem else ""
        raise InvalidRequestError(f"{subject} cannot be enforced: {problem}{hint}")
    return text


def json_grammar(schema: dict[str, Any], *, lenient: bool) -> dict[str, Any]:
    """With `lenient`, keywords that llguidance cannot enforce are ignored instead of refused."""
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    # An `allOf` may add properties to a definition, which therefore must stay open.
    with_definitions = '"allOf"' not in json.dumps(schema)
    return {"json_schema": _closed(schema, with_definitions) | {"x-guidance": options}}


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
