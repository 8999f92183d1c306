"""Turns a JSON schema, a regular expression or EBNF into one part of a grammar, which `matching` compiles.

A part is an entry of llguidance's list of grammars, with a `subject` that names it in errors.
JSON is spaced exactly as `tojson` spaces it. So a model cannot stall in white space, and a call that comes back as
history has the text that was generated.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint
from runtime.prompt.grammars.schemas import enforceable
from runtime.prompt.marks import well_formed

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SIGN = re.compile(r"[\x00-/:-@\[-`{-\x7f]")


def constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    subject = f"the {constraint.kind}"
    if constraint.kind != "json_schema":
        return {"subject": subject, constraint.kind: constraint.source}
    try:
        schema = json.loads(constraint.source)
        if not isinstance(schema, dict) and schema is not True:
            raise ValueError("it must be a JSON object")
        schema = {} if schema is True else schema
        if schema.get("properties") == {}:  # only for a tool does that mean no keys
            del schema["properties"]
        return json_grammar(schema, subject, lenient=constraint.lenient)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{subject} is not valid: {well_formed(str(error))}") from None


def json_grammar(schema: dict[str, Any], subject: str, *, lenient: bool) -> dict[str, Any]:
    """With `lenient`, what cannot be enforced is left out instead of refused."""
    options = _SPACING | {"lenient": lenient}
    return {"subject": subject, "json_schema": enforceable(schema, lenient=lenient) | {"x-guidance": options}}


def choice_regex(choices: Iterable[str]) -> str:
    """Matches exactly these texts. Signs are written by their codes, since some mean more with a backslash."""
    escaped = [_SIGN.sub(lambda sign: rf"\x{ord(sign[0]):02x}", choice) for choice in choices]
    return f"({'|'.join(escaped)})"


def with_bans(grammar: str | None, bad_words: Iterable[str], allowed_token_ids: Iterable[int]) -> str | None:
    """Bans are masks too, so they travel with the grammar, even if there is nothing else in it."""
    bans = {"bad_words": sorted(set(bad_words)), "allowed_token_ids": sorted(set(allowed_token_ids))}
    if not any(bans.values()):
        return grammar
    return json.dumps(json.loads(grammar or "{}") | {name: ban for name, ban in bans.items() if ban})


def with_endings(grammar: str | None, token_ids: Iterable[int]) -> str | None:
    """llguidance knows only the config's EOS. These tokens may end the reply too, wherever that may."""
    endings = sorted(token_ids)
    return json.dumps(json.loads(grammar) | {"endings": endings}) if grammar and endings else grammar
