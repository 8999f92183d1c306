"""Runs llguidance on the grammars that `constraints` and `reply` write.

These calls can take very long on a user's grammar, or crash. The server makes them only in `runtime.core.grammar`.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from runtime.errors import InvalidRequestError
from runtime.prompt.grammars.salvage import salvage
from runtime.prompt.marks import well_formed

# llguidance's defaults suit a server that computes masks inside its steps. They fail an object with 500 optional
# properties, and only halfway through the reply. These allow about a second for one mask.
_LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=20_000_000,
    max_lexer_states=1_000_000,
    verbose_errors=False,
)
_MARKED_START = re.compile(r"^[ \t]*[?!]start[ \t]*:", re.MULTILINE)  # Lark, which llguidance would take for GBNF
_ADVICE = "use fewer optional properties, alternatives or tools, or smaller counts of repeats"


def compile_grammar(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    """A matcher that has seen no token yet. An error names the part of the request that is at fault."""
    parts = json.loads(grammar)["grammars"]
    subjects = [part.pop("subject") for part in parts]
    fallback = parts[0].pop("fallback", None)
    parts = list(map(_translate, parts, subjects))
    matcher = _matcher(parts, tokenizer)
    if matcher.is_error() and (salvaged := list(map(_salvaged, parts))) != parts:
        parts = salvaged
        matcher = _matcher(parts, tokenizer)
    if matcher.is_error() and fallback:
        matcher = _matcher([{"lark_grammar": fallback}, *parts[1:]], tokenizer)
    if not matcher.is_error():
        return matcher

    # The first part refers to the others, each of which stands alone.
    for part, subject in zip(parts[1:], subjects[1:], strict=True):
        if problem := _problem(part):
            raise _cannot_enforce(subject, problem)
    raise _cannot_enforce(subjects[0], matcher.get_error())


def _matcher(parts: list[dict[str, Any]], tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, json.dumps({"grammars": parts}), log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # the first mask is slow to compute, and copies of the matcher inherit it
    return matcher


def _problem(part: dict[str, Any]) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [part]}), limits=_LIMITS)
    return messages[0] if failed else None


def _salvaged(part: dict[str, Any]) -> dict[str, Any]:
    """A schema that is not strict loses what llguidance finds wrong with it."""
    options = part.get("json_schema", {}).get("x-guidance", {})
    if not options.get("lenient") or not _problem(part):
        return part
    schema = salvage(part["json_schema"], lambda each: not _problem({"json_schema": each | {"x-guidance": options}}))
    return part | {"json_schema": schema}


def next_mask(matcher: LLMatcher, tokenizer: LLTokenizer, token: int | None) -> bytes:
    """Take in the token that was sampled, if any, and say which may follow. A complete grammar allows only EOS."""
    if token is not None:
        matcher.consume_token(token)
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        problem = _first_line(matcher.get_error())
        raise InvalidRequestError(f"the grammar failed partway through the reply: {problem}; {_ADVICE}")
    if matcher.is_stopped() and not matcher.is_accepting():
        raise InvalidRequestError("the grammar allows no way to complete the reply; remove its dead ends")
    return _as_text(mask, matcher, tokenizer)


def _as_text(mask: bytes, matcher: LLMatcher, tokenizer: LLTokenizer) -> bytes:
    """Where a grammar forces text such as `<think>`, llguidance offers only the control token of that name.

    The grammar itself does not accept that token, and if it is EOS the reply would just end. So it is spelt out.
    """
    allowed = int.from_bytes(mask, "little")
    if allowed.bit_count() != 1:
        return mask
    token = allowed.bit_length() - 1
    if not tokenizer.is_special_token(token) or matcher.is_stopped() or matcher.validate_tokens([token]):
        return mask
    first, *_ = tokenizer.greedy_tokenize(matcher.compute_ff_bytes().decode(errors="ignore"))
    return (1 << first).to_bytes(len(mask), "little")


def _translate(part: dict[str, Any], subject: str) -> dict[str, Any]:
    """llguidance takes only Lark and JSON schemas."""
    try:
        if "regex" in part:
            part["lark_grammar"] = f"start: /{regex_to_lark(part.pop('regex'), 'd')}/"
        elif "ebnf" in part:
            source = part.pop("ebnf")
            part["lark_grammar"] = source if _MARKED_START.search(source) else any_to_lark(source)
    except Exception as error:  # the EBNF converter raises nothing narrower
        raise InvalidRequestError(f"{subject} is not valid: {well_formed(str(error))[:500]}") from None
    return part


def _cannot_enforce(subject: str, problem: str) -> InvalidRequestError:
    advice = f"; {_ADVICE}" if "too big" in problem or "too large" in problem else ""
    return InvalidRequestError(f"{subject} cannot be enforced: {problem.strip()[:500]}{advice}")


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:500]
