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
    """Lark ends a regular expression at a slash or a line's end."""
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]"}
    return "/" + re.sub(r"(?s)\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), well_formed(pattern)) + "/"


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


class Lark:
    """Its methods add to the grammar, and return an expression for what they added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[str, str] = {}  # by what they stand for, so that nothing is written twice
        self._rules: list[str] = []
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
        name, is_new = self.name_for("rule", attributes + expression)
        if is_new:
            self.define(f"{name}[{attributes}]" if attributes else name, expression)
        return name

    def terminal(self, expression: str) -> str:
        name, is_new = self.name_for("TERMINAL", expression)
        if is_new:
            self.define(name, expression)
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
        self._rules.append(f"{name}: {expression}")

    def finish(self, start: str, subject: str) -> str:
        """The grammar as `matching` takes it. `subject` names it in errors."""
        lark = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"subject": subject, "lark_grammar": lark}, *self._parts]})
