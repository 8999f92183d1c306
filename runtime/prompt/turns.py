"""Writes a conversation as the messages and tools that a template takes, making up for what its dialect lacks.

Every string of the caller's is defused here, and every block is marked. Blocks keep their order and JSON keeps its
key order, so that appending to a conversation only appends to its prompt.
"""

from collections.abc import Iterator
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.blocks import Item, Outline
from runtime.prompt.conversation import Text, Thinking, Tool, ToolCall, ToolResult
from runtime.prompt.dialect import HERMES, Dialect, turn
from runtime.prompt.marks import Located, marked, marked_json
from runtime.prompt.template import Turn
from runtime.prompt.tokenizer import Tokenizer

_TOOLS_OPENING = "# Tools\n\nYou can call these functions, each described by a JSON schema:\n<tools>\n"
_TOOLS_CLOSING = (
    "\n</tools>\n\nTo call one, write its name and arguments like this:\n"
    f'{HERMES.opening}{{"name": <function name>, "arguments": <JSON object>}}{HERMES.closing}'
)


def defused(value: Any, tokenizer: Tokenizer) -> Any:
    """A copy of decoded JSON in which no key or string is a control token."""
    if isinstance(value, str):
        return tokenizer.defuse(value)
    if isinstance(value, dict):
        return {defused(key, tokenizer): defused(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [defused(item, tokenizer) for item in value]
    return value


def describe_tools(tools: list[Located]) -> str:
    """The built-in wording, for templates that have none."""
    return _TOOLS_OPENING + "\n".join(map(marked_json, tools)) + _TOOLS_CLOSING


def _join(*texts: str, separator: str = "\n") -> str:
    return separator.join(filter(None, texts))


class Writer:
    """For one conversation."""

    def __init__(self, outline: Outline, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._outline = outline
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._tools = {item.block.name: (item.label, item.block) for item in outline.tools if type(item.block) is Tool}
        self._call_names: dict[str, str] = {}

    def tools(self) -> list[Located]:
        """The definitions that belong in the prefix."""
        tools = []
        for label, tool in self._tools.values():
            if not tool.deferred:
                function = self._function(tool)
                function["name"] = marked(function["name"], label)
                function["parameters"] = Located(function["parameters"], label)
                tools.append(Located({"type": "function", "function": Located(function, label)}, label))
        return tools

    def turns(self, preface: str) -> list[Turn]:
        """The messages, with `preface` ahead of the system text."""
        turns = [each for role, items in self._outline.messages for each in self._message(role, items)]
        if preface:
            if turns[0]["role"] != "system":
                turns.insert(0, turn("system", self._dialect.default_system))
            turns[0]["content"] = _join(preface, turns[0]["content"], separator="\n\n")
        return self._fit(turns)

    def _function(self, tool: Tool) -> dict[str, Any]:
        description = {} if tool.description is None else {"description": tool.description}
        return defused({"name": tool.name, **description, "parameters": tool.parameters}, self._tokenizer)

    def _message(self, role: str, items: list[Item]) -> Iterator[Turn]:
        if role == "assistant":
            yield from self._assistant(items)
            return
        texts: list[str] = []
        has_results = False
        for _, path, label, block, _ in items:
            if isinstance(block, Text):
                texts.append(marked(self._tokenizer.defuse(block.text), label))
                continue
            assert isinstance(block, ToolResult)
            content = marked(self._result(block, path), label)
            if not self._dialect.has_calls:
                texts.append(f"<tool_response>\n{content}\n</tool_response>")
                continue
            if any(texts):
                yield turn(role, _join(*texts))
            texts, has_results = [], True
            call_id = self._tokenizer.defuse(block.call_id)
            yield turn("tool", content, tool_call_id=call_id, name=self._call_names.get(block.call_id, ""))
        if any(texts) or not has_results:
            yield turn(role, _join(*texts))

    def _result(self, result: ToolResult, path: str) -> str:
        parts = []
        for part in result.content:
            if isinstance(part, str):
                parts.append(self._tokenizer.defuse(part))
            elif part.name in self._tools:
                parts.append(marked_json({"type": "function", "function": self._function(self._tools[part.name][1])}))
            else:
                raise InvalidRequestError(f"{path}: the tool reference {part.name!r} names none of `tools`")
        return _join(*parts)

    def _assistant(self, items: list[Item]) -> Iterator[Turn]:
        texts, thoughts, calls = [], [], []
        for _, _, label, block, _ in items:
            if isinstance(block, Text):
                texts.append(marked(self._tokenizer.defuse(block.text, keep_tags=True), label))
            elif isinstance(block, Thinking):
                thoughts.append(marked(self._tokenizer.defuse(block.text), label))
            elif isinstance(block, ToolCall) and self._dialect.has_calls:
                calls.append(self._call(block, label))
            elif isinstance(block, ToolCall):
                function = Located(self._call(block, label)["function"], label)
                texts.append(HERMES.opening + marked_json(function) + HERMES.closing)
        first = turn("assistant", _join(*texts))
        if thoughts:
            first["reasoning_content"] = first["thinking"] = _join(*thoughts)
        per_turn = 1 if self._dialect.calls.separator is None else len(calls)
        if calls:
            first["tool_calls"] = calls[:per_turn]
        yield first
        for call in calls[per_turn:]:
            yield turn("assistant", "", tool_calls=[call])

    def _call(self, call: ToolCall, label: str) -> dict[str, Any]:
        id, name, arguments = defused((call.id, call.name, call.arguments), self._tokenizer)
        self._call_names[call.id] = name
        arguments = Located(arguments, label) if isinstance(arguments, dict) else arguments
        function = Located({"name": marked(name, label), "arguments": arguments}, label)
        return {"id": id, "type": "function", "function": function}

    def _fit(self, turns: list[Turn]) -> list[Turn]:
        """Make user text of the system messages that the template would refuse or move, and merge if it must."""
        dialect = self._dialect
        if dialect.has_late_system and not dialect.alternates:
            return turns
        groups: list[list[Turn]] = []
        leading = True
        for each in turns:
            leading = leading and each["role"] == "system"
            if each["role"] == "system" and not (dialect.has_system if leading else dialect.has_late_system):
                if not each["content"]:
                    continue
                each["role"] = "user"
            if groups and (leading or dialect.alternates) and _can_merge(groups[-1][-1], each):
                groups[-1].append(each)
            else:
                groups.append([each])
        return [group[0] | {"content": _join(*(t["content"] for t in group), separator="\n\n")} for group in groups]


def _can_merge(first: Turn, second: Turn) -> bool:
    return first["role"] == second["role"] and first.keys() == second.keys() == {"role", "content"}
