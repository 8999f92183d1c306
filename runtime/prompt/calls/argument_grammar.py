"""The grammar of a call's arguments, from its tool's JSON schema.

llguidance knows only JSON. So objects, lists and strings in another notation are written out here, and whatever is JSON
within them is left to llguidance.
"""

import json
from collections.abc import Callable
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.calls.format import JSON, Listing, Notation
from runtime.prompt.calls.schema import Branch, SchemaReader, TooComplexError
from runtime.prompt.grammars.constraints import json_grammar
from runtime.prompt.grammars.lark import ANY_TEXT, Lark, either, regex, text, without
from runtime.prompt.grammars.schemas import enforceable

_KEY = r"/[\w$@.\[\]-]+( [\w$@.\[\]-]+)*/"  # of a member that the schema does not list

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_DAY = r"[12][0-9](0[48]|[2468][048]|[13579][26])-02-29"
_DATE = f"([12][0-9]{{3}}-({_DAY})|{_LEAP_DAY})"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}

# What is not enforced on a value that is written out here.
_UNENFORCED = {
    "object": "patternProperties propertyNames minProperties maxProperties dependentRequired dependentSchemas not if",
    "array": "prefixItems contains uniqueItems not if",
    "string": "not if",
}


def arguments_grammar(
    lark: Lark, notation: Notation | Listing, schema: dict[str, Any], subject: str, *, lenient: bool
) -> str:
    """With `lenient`, what cannot be enforced is ignored instead of refused."""
    schema = schema | {"type": "object"}
    if notation == JSON:
        return lark.part(json_grammar(schema, subject, lenient=lenient))
    try:
        return _Arguments(lark, enforceable(schema, lenient=lenient), subject, lenient).write(notation)
    except TooComplexError:
        if lenient:
            return arguments_grammar(lark, notation, {}, subject, lenient=True)
        raise InvalidRequestError(f"{subject} cannot be enforced: it has too many alternatives") from None


class _Arguments:
    def __init__(self, lark: Lark, schema: dict[str, Any], subject: str, lenient: bool) -> None:
        self._lark = lark
        self._schema = schema
        self._subject = subject
        self._lenient = lenient
        self._reader = SchemaReader(schema)

    def write(self, notation: Notation | Listing) -> str:
        if isinstance(notation, Notation):
            return self._value(self._schema, notation)
        return self._either([self._listing(branch, notation) for branch in self._branches(self._schema)])

    def _listing(self, branch: Branch, listing: Listing) -> str:
        before_key, before_value, after_value = listing.framing
        framing = self._lark.framing

        def member(key: str, schema: Any) -> str:
            choices = [self._listed_value(each, listing, after_value) for each in self._branches(schema)]
            return f"{framing(before_key)} {key} {framing(before_value)} {self._either(choices)}"

        return self._members(branch, member, listing.separator, listing.notation)

    def _listed_value(self, branch: Branch, listing: Listing, after: str) -> str:
        """With what follows it, since that ends a bare string."""
        if constants := _constants(branch):
            value = either(*(text(listing.write_value(each)) or '""' for each in constants))
        elif branch["type"] == "string" and not listing.quotes_strings:
            return self._bare_string(branch, after)
        else:
            value = self._json(branch)
        return f"{value} {self._lark.framing(after)}"

    def _value(self, schema: Any, notation: Notation) -> str:
        name, is_new = self._lark.name_for("value", self._subject + json.dumps(schema))
        if is_new:
            choices = [self._branch(branch, notation) for branch in self._branches(schema)]
            self._lark.define(name, self._either(choices))
        return name

    def _branch(self, branch: Branch, notation: Notation) -> str:
        assert notation.quote
        lark = self._lark

        def member(key: str, schema: Any) -> str:
            return f"{key} {text(notation.colon)} {self._value(schema, notation)}"

        if constants := _constants(branch):
            quote = f" {lark.framing(notation.quote)} "
            return either(*(quote.join(map(text, notation.write(each).split(notation.quote))) for each in constants))
        if branch["type"] == "string":
            return f"{lark.framing(notation.quote)} {self._bare_string(branch, notation.quote)}"
        if branch["type"] == "object":
            return f'"{{" {self._members(branch, member, notation.comma, notation)} "}}"'
        if branch["type"] == "array":
            return f'"[" {self._items(branch, notation)} "]"'
        return self._json(branch)

    def _members(self, branch: Branch, member: Callable[[str, Any], str], comma: str, notation: Notation) -> str:
        """In the order of the schema or the notation. The rules are built from the last member to the first."""
        self._check(branch)
        lark = self._lark
        listed = _typed(branch, "properties", dict, {})
        required = [key for key in _typed(branch, "required", list, []) if isinstance(key, str)]
        others = branch.get("additionalProperties", True)
        schemas = {key: listed.get(key, others) for key in [*listed, *required]}

        rest = ""  # the members after some have come, each with a comma
        first = ""  # the same, if none has come
        is_optional = True
        if others is not False:
            unlisted = lark.terminal(_KEY + "".join(f" & ~{text(key)}" for key in schemas if key))
            other = lark.rule(member(unlisted, others))
            rest = lark.rule(f"({text(comma)} {other})*")
            first = lark.rule(f"{other} {rest}")
        for key in reversed(notation.in_order(schemas)):
            if key not in required and not self._branches(schemas[key]):
                continue
            this = lark.rule(member(text(key), schemas[key]))
            if key in required:
                first = lark.rule(f"{this} {rest}")
                rest = lark.rule(f"{text(comma)} {first}")
                is_optional = False
            else:
                first = lark.rule(f"{this} {rest} | {first}" if first else f"{this} {rest}")
                rest = lark.rule(f"({text(comma)} {this})? {rest}")
        return f"{first}?" if first and is_optional else first

    def _items(self, branch: Branch, notation: Notation) -> str:
        self._check(branch)
        least = _typed(branch, "minItems", int, 0)
        most = _typed(branch, "maxItems", int, None)
        if most == 0 or not self._branches(branch.get("items")):
            return ""
        item = self._value(branch.get("items"), notation)
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({text(notation.comma)} {item}){repeats}"
        return items if least else f"({items})?"

    def _bare_string(self, branch: Branch, after: str) -> str:
        """Text without escapes, and the framing that ends it."""
        self._check(branch)
        limits = [ANY_TEXT]
        if "minLength" in branch or "maxLength" in branch:
            limits.append(f"/(?s:.{{{_typed(branch, 'minLength', int, 0)},{_typed(branch, 'maxLength', int, '')}}})/")
        if pattern := _typed(branch, "pattern", str, ""):
            limits.append(_found_in_text(pattern))
        if format := _typed(branch, "format", str, ""):
            if format in _FORMATS:
                limits.append(regex(_FORMATS[format]))
            else:
                self._refuse(f"the format {format!r}")
        lark = self._lark
        closing = after.strip()
        is_token = lark.is_token(closing)  # padding ahead of a token is in no known format
        limited, free = (
            f"({string}{without(closing)}) {'' if is_token else text(after)}"
            for string in (" & ".join(limits), ANY_TEXT)
        )
        # Only llguidance can tell whether it takes a pattern.
        terminal = lark.terminal(limited, fallback=free if self._lenient and pattern else "")
        return f"{terminal} {lark.framing(after)}" if is_token else terminal

    def _json(self, branch: Branch) -> str:
        """A value that stands alone as a JSON grammar. Its references need the whole schema beside it."""
        source = json.dumps(branch)
        if '"$ref": "#' in source:
            source = json.dumps(branch | {"$defs": {"whole": self._schema}})
            source = source.replace('"$ref": "#', '"$ref": "#/$defs/whole')
        return self._lark.part(json_grammar(json.loads(source), self._subject, lenient=self._lenient))

    def _branches(self, schema: Any) -> list[Branch]:
        branches = self._reader.branches(schema)
        for keyword in sorted(self._reader.clashes):
            self._refuse(f"this use of {keyword}")
        return branches

    def _either(self, choices: list[str]) -> str:
        if not choices:
            self._refuse("a schema that no value satisfies")
            raise TooComplexError
        return either(*(choice or '""' for choice in choices))

    def _check(self, branch: Branch) -> None:
        for keyword in _UNENFORCED[branch["type"]].split():
            if branch.get(keyword):
                self._refuse(keyword)

    def _refuse(self, what: str) -> None:
        if not self._lenient:
            raise InvalidRequestError(
                f"{self._subject} cannot be enforced in this model's format for calls, because of {what[:100]}; "
                "take that out, or turn `strict` off"
            )


def _constants(branch: Branch) -> list[Any]:
    if "const" in branch:
        return [branch["const"]]
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return by_type.get(branch["type"], [])


def _typed(branch: Branch, keyword: str, kind: type, default: Any) -> Any:
    value = branch.get(keyword)
    return value if type(value) is kind else default


def _found_in_text(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. Lark's must match all."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else ANY_TEXT
    return f"({before} {regex(pattern)} {after})"
