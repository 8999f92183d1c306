"""Writes a conversation as the messages and tools that a template takes, making up for what its dialect lacks.

Here every block is marked, and every string from the caller is *defused*, so that it cannot become a control token.
Blocks keep their order and JSON keeps its key order, so appending to a conversation only appends to its prompt.
"""

from collections.abc import Iterator
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Text, Thinking, Tool, ToolCall, ToolResult
from runtime.prompt.dialect import HERMES, Dialect, turn
from runtime.prompt.marks import Located, marked, marked_json
from runtime.prompt.outline import Outline, OutlineEntry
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


class TurnWriter:
    """Writes one conversation."""

    def __init__(self, outline: Outline, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._outline = outline
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._tools: dict[str, tuple[str, Tool]] = {}  # the label and the definition, by name
        for entry in outline.tools:
            assert isinstance(entry.block, Tool)
            self._tools[entry.block.name] = entry.label, entry.block
        self._call_names: dict[str, str] = {}  # the tool's name, by the call's id

    def tools(self) -> list[Located]:
        """The definitions that belong in the prefix."""
        tools = []
        for label, tool in self._tools.values():
            if not tool.deferred:
                function = self._function(tool)
                # Templates print different parts of a tool, so each part has the marks.
                function["name"] = marked(function["name"], label)
                function["parameters"] = Located(function["parameters"], label)
                tools.append(Located({"type": "function", "function": Located(function, label)}, label))
        return tools

    def turns(self, preface: str) -> list[Turn]:
        """The messages, with `preface` ahead of the system text."""
        turns: list[Turn] = []
        for role, entries in self._outline.messages:
            turns += self._assistant(entries) if role == "assistant" else self._user_or_system(role, entries)
        if preface:
            if turns[0]["role"] != "system":
                turns.insert(0, turn("system", self._dialect.default_system))
            turns[0]["content"] = _join(preface, turns[0]["content"], separator="\n\n")
        return self._fit_to_dialect(turns)

    def _function(self, tool: Tool) -> dict[str, Any]:
        description = {} if tool.description is None else {"description": tool.description}
        return defused({"name": tool.name, **description, "parameters": tool.parameters}, self._tokenizer)

    def _user_or_system(self, role: str, entries: list[OutlineEntry]) -> Iterator[Turn]:
        """Each tool result is a turn of its own, if the template knows such turns."""
        texts: list[str] = []
        has_results = False
        for _, path, label, block, _ in entries:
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
            texts = []
            has_results = True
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
                _, tool = self._tools[part.name]
                parts.append(marked_json({"type": "function", "function": self._function(tool)}))
            else:
                raise InvalidRequestError(f"{path}: the tool reference {part.name!r} names none of `tools`")
        return _join(*parts)

    def _assistant(self, entries: list[OutlineEntry]) -> Iterator[Turn]:
        """One turn, or one for each call if the template allows only one call in a turn."""
        texts = []
        thoughts = []
        calls = []
        for _, _, label, block, _ in entries:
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
            first["reasoning_content"] = first["thinking"] = _join(*thoughts)  # templates use either name
        per_turn = 1 if self._dialect.calls.separator is None else len(calls)
        if calls:
            first["tool_calls"] = calls[:per_turn]
        yield first
        for call in calls[per_turn:]:
            yield turn("assistant", "", tool_calls=[call])

    def _call(self, call: ToolCall, label: str) -> dict[str, Any]:
        id, name, arguments = defused((call.id, call.name, call.arguments), self._tokenizer)
        self._call_names[call.id] = name
        if isinstance(arguments, dict):
            arguments = Located(arguments, label)
        function = Located({"name": marked(name, label), "arguments": arguments}, label)
        return {"id": id, "type": "function", "function": function}

    def _fit_to_dialect(self, turns: list[Turn]) -> list[Turn]:
        """Turn into user messages the system messages that the template would refuse or move. Merge where it must."""
        dialect = self._dialect
        if dialect.has_late_system and not dialect.alternates:
            return turns
        groups: list[list[Turn]] = []  # the turns of each group become one
        is_leading = True  # only system messages so far
        for each in turns:
            is_system = each["role"] == "system"
            is_leading = is_leading and is_system
            allows_system = dialect.has_system if is_leading else dialect.has_late_system
            if is_system and not allows_system:
                if not each["content"]:
                    continue
                each["role"] = "user"
            must_merge = is_leading or dialect.alternates
            if must_merge and groups and _can_merge(groups[-1][-1], each):
                groups[-1].append(each)
            else:
                groups.append([each])
        return [_merged(group) for group in groups]


def _merged(turns: list[Turn]) -> Turn:
    return turns[0] | {"content": _join(*(each["content"] for each in turns), separator="\n\n")}


def _can_merge(first: Turn, second: Turn) -> bool:
    return first["role"] == second["role"] and first.keys() == second.keys() == {"role", "content"}
