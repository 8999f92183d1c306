"""Collects the rules of one grammar, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.marks import well_formed
from runtime.prompt.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"

_MAX_CHARACTERS = 16 << 20


def text(string: str) -> str:
    """Matches exactly this text, and never a control token that is spelt like it."""
    return json.dumps(well_formed(string), ensure_ascii=False) if string else ""


def without(string: str) -> str:
    """Put behind a terminal, it keeps this text out of it."""
    return f" & ~({ANY_TEXT} {text(string)} {ANY_TEXT})"


def regex(pattern: str) -> str:
    """Lark ends a regular expression at a slash or a line's end. Its digits and letters are those of ASCII."""
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return "/" + re.sub(r"(?s)\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), well_formed(pattern)) + "/"


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


class Lark:
    """Its methods add to the grammar, and return an expression for what they added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[str, str] = {}  # by what they stand for, so that nothing is written twice
        self._rules: dict[str, str] = {}
        self._fallbacks: dict[str, str] = {}  # weaker ones, for when llguidance refuses the grammar
        self._parts: list[dict[str, Any]] = []
        self._num_characters = 0

    def is_token(self, tag: str) -> bool:
        return tag in self._tokenizer.control_ids

    def framing(self, string: str) -> str:
        """Matches a format's own text. Its control tokens are named by their ids, as no text would match them."""
        runs, ids = self._tokenizer.split(string)
        after_runs = [f"<[{id}]>" for id in ids] + [""]
        return " ".join(f"{text(run)} {after}" for run, after in zip(runs, after_runs, strict=True)).strip()

    def rule(self, expression: str, attributes: str = "") -> str:
        name, _ = self.name_for("rule", attributes + expression)
        self.define(f"{name}[{attributes}]" if attributes else name, expression)
        return name

    def terminal(self, expression: str, fallback: str = "") -> str:
        name, _ = self.name_for("TERMINAL", expression + fallback)
        self.define(name, expression)
        if fallback:
            self._fallbacks[name] = fallback
        return name

    def part(self, grammar: dict[str, Any]) -> str:
        """A grammar of `constraints`."""
        name, is_new = self.name_for("part", json.dumps(grammar))
        if is_new:
            self._parts.append(grammar | {"name": name})
        return f"@{name}"

    def name_for(self, kind: str, meaning: str) -> tuple[str, bool]:
        """A name, and whether it is still to be defined. A rule that refers to itself needs its name first."""
        self._num_characters += len(meaning)
        if self._num_characters > _MAX_CHARACTERS:
            raise InvalidRequestError("the tools' schemas are too large to enforce; send fewer or smaller ones")
        key = f"{kind} {meaning}"
        is_new = key not in self._names
        return self._names.setdefault(key, f"{kind}{len(self._names)}"), is_new

    def define(self, name: str, expression: str) -> None:
        self._rules[name] = expression

    def finish(self, start: str, subject: str) -> str:
        """The grammar as `matching` takes it. `subject` names it in errors."""
        rules = {"start": start} | self._rules
        main = {"subject": subject, "lark_grammar": _source(rules)}
        if self._fallbacks:
            main["fallback"] = _source(rules | self._fallbacks)
        return json.dumps({"grammars": [main, *self._parts]})


def _source(rules: dict[str, str]) -> str:
    return "\n".join(f"{name}: {expression}" for name, expression in rules.items())
