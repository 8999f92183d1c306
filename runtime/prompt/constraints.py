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
from runtime.prompt.schemas import enforceable

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    subject = f"the {constraint.kind}"
    if constraint.kind != "json_schema":
        return {"subject": subject, constraint.kind: constraint.source}
    try:
        schema = json.loads(constraint.source)
        if not isinstance(schema, dict) and schema is not True:
            raise ValueError("it must be a JSON object")
        return json_grammar({} if schema is True else schema, subject, lenient=constraint.lenient)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{subject} is not valid: {well_formed(str(error))}") from None


def json_grammar(schema: dict[str, Any], subject: str, *, lenient: bool) -> dict[str, Any]:
    """With `lenient`, keywords that llguidance cannot enforce are ignored instead of refused."""
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return {"subject": subject, "json_schema": enforceable(schema, lenient=lenient) | {"x-guidance": options}}
