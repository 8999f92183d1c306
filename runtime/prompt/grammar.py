"""Grammars for llguidance: forced and strict tool calls, JSON schemas, regular expressions and EBNF.

JSON is spaced as `tojson` spaces it and calls are framed as the template frames them. So a model cannot stall in
white space, and a call that comes back as history has the text that was generated.
"""

import json
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint, Conversation, Tool
from runtime.prompt.dialect import CALL_TAGS, THINK_TAGS, Dialect
from runtime.prompt.marks import well_formed

MAX_SYMBOLS = 20_000  # about 2,000 properties. The step loop compiles a grammar, in time that can grow as the square

_LIMITS = llguidance.LLParserLimits(max_grammar_size=MAX_SYMBOLS)
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")
_ANY_TEXT = "/(?s:.*)/"


def callable_tools(conversation: Conversation) -> list[Tool]:
    """The tools that the reply may call."""
    if conversation.tool_choice == "none":
        return []
    forced = conversation.forced_tool if conversation.tool_choice == "required" else None
    tools = [tool for tool in conversation.tools if forced in (None, tool.name)]
    if conversation.tool_choice == "required" and not tools:
        wanted = "a tool" if forced is None else f"the tool {forced!r}"
        raise InvalidRequestError(f"tool_choice: {wanted} must be called, but `tools` does not have it")
    return tools


def constraint_grammar(constraint: Constraint) -> dict[str, Any]:
    """One entry of an llguidance grammar list, checked."""
    try:
        if constraint.kind == "json_schema":
            schema = json.loads(constraint.source)
            if not isinstance(schema, dict) and schema is not True:
                raise ValueError("it must be a JSON object")
            grammar = _json_grammar({} if schema is True else schema, lenient=False)
        elif constraint.kind == "regex":
            grammar = {"lark_grammar": f"start: /{llguidance.regex_to_lark(constraint.source, 'd')}/"}
        else:
            grammar = {"lark_grammar": any_to_lark(constraint.source)}
    except Exception as error:  # the EBNF converter raises nothing narrower
        raise InvalidRequestError(f"the {constraint.kind} is not valid: {well_formed(str(error))}") from None
    checked([grammar], f"the {constraint.kind}")
    return grammar


def checked(grammars: list[dict[str, Any]], subject: str) -> str:
    text = json.dumps({"grammars": grammars})
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(text, limits=_LIMITS)
    if failed:
        problem = messages[0].strip()[:500]
        hint = "; use fewer properties, rules or tools" if "too big" in problem else ""
        raise InvalidRequestError(f"{subject} cannot be enforced: {problem}{hint}")
    return text


def _json_grammar(schema: dict[str, Any], *, lenient: bool) -> dict[str, Any]:
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": _closed(schema, '"allOf"' not in json.dumps(schema)) | {"x-guidance": options}}


def _closed(schema: Any, with_definitions: bool) -> Any:
    """Allow no unlisted keys where the schema is silent. The output is still valid, and a small model can end it."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs", "definitions") if with_definitions else ("properties",):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(child, with_definitions) for name, child in schema[key].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"], with_definitions)
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or any(key in schema for key in _COMBINERS):
        return closed
    if all(isinstance(name, str) and name in listed for name in required):
        closed.setdefault("additionalProperties", False)
    return closed


class ReplyGrammar:
    """Writes Lark for one model. A tag that is a token must be named by its id: no text matches a control token."""

    def __init__(self, dialect: Dialect, control_ids: dict[str, int], *, thinks: bool) -> None:
        self._format = dialect.calls
        self._knows_calls = dialect.has_calls
        self._control_ids = control_ids
        self._thinks = thinks

    def build(self, conversation: Conversation, constraint: Constraint | None, *, in_thinking: bool) -> str | None:
        tools = callable_tools(conversation)
        required = conversation.tool_choice == "required"
        guided = any(tool.strict for tool in tools) or (bool(tools) and not conversation.parallel_tool_calls)
        if not (required or guided or constraint):
            return None
        rules: list[str] = []
        parts: list[dict[str, Any]] = []
        if constraint and not required:
            parts.append(constraint_grammar(constraint) | {"name": "answer"})
            tools = tools if constraint.kind == "json_schema" else []
            if not tools and not in_thinking:
                return json.dumps({"grammars": parts})
        if tools:
            # A model that was not trained to call tools does not know when to stop calling them.
            many = conversation.parallel_tool_calls and conversation.forced_tool is None and self._knows_calls
            rules += self._call_rules(tools, many=many)
            parts += [_arguments(tool, required) | {"name": f"tool{index}"} for index, tool in enumerate(tools)]

        opening = self._literal(self._format.opening)
        if required:
            reply = f"{opening} calls"
        elif constraint:
            reply = f"@answer | {opening} calls" if tools else "@answer"
        else:
            reply = self._text_or_calls(rules)
        start = f"({reply})"
        if in_thinking:
            start = f'{self._text_until(THINK_TAGS[1], "thought", rules)} "\\n\\n" {start}'
        elif self._thinks and not (required or constraint) and THINK_TAGS[0] in self._control_ids:
            start = f"({self._literal(THINK_TAGS[0])} {self._text_until(THINK_TAGS[1], 'thought', rules)})? {start}"
        lark = "\n".join([f"start: {start}", *rules])
        try:
            return checked([{"lark_grammar": lark}, *parts], "the tools' schemas")
        except InvalidRequestError:
            for tool in tools:  # find the one to blame
                checked([_arguments(tool, required)], f"the schema of the tool {tool.name!r}")
            raise

    def _call_rules(self, tools: list[Tool], *, many: bool) -> list[str]:
        """`calls` starts after the first call's opening."""
        format = self._format
        heads = [f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{format.key}": ' for tool in tools]
        choices = " | ".join(f"{json.dumps(head, ensure_ascii=False)} @tool{i}" for i, head in enumerate(heads))
        more = ""
        if many and format.separator is not None:
            more = f" ({self._literal(format.separator + format.opening)} call)*"
        return [f"calls: call{more}", f"call: ({choices}) {self._literal('}' + format.closing)}"]

    def _text_or_calls(self, rules: list[str]) -> str:
        if not self._format.opening:
            rules.append(f'PROSE: {_ANY_TEXT} & ~/\\s*\\{{\\s*"name"(?s:.*)/')
            return "PROSE | calls"
        tag = CALL_TAGS[0]
        rules.append(f"PROSE: {_ANY_TEXT} & ~/(?s:.*){tag}(?s:.*)/")
        rest = f"{self._literal(self._format.opening.removeprefix(tag))} calls"
        if tag in self._control_ids:
            return f"PROSE ({self._literal(tag)} {rest})?"
        return f"PROSE | {self._text_until(tag, 'preamble', rules)} {rest}"

    def _text_until(self, tag: str, name: str, rules: list[str]) -> str:
        if tag in self._control_ids:
            return f"{_ANY_TEXT} {self._literal(tag)}"
        rules.append(f"{name}[lazy]: {_ANY_TEXT} {json.dumps(tag)}")
        return name

    def _literal(self, text: str) -> str:
        for tag in (*CALL_TAGS, *THINK_TAGS):
            if tag in text and tag in self._control_ids:
                before, _, after = text.partition(tag)
                return f"{self._literal(before)} <[{self._control_ids[tag]}]> {self._literal(after)}"
        return json.dumps(text) if text else ""


def _arguments(tool: Tool, required: bool) -> dict[str, Any]:
    """Keywords that llguidance cannot enforce are an error for a strict tool, and are passed over for any other."""
    schema = tool.parameters if tool.strict or required else {}
    return _json_grammar(schema | {"type": "object"}, lenient=not tool.strict)
