"""Writes a conversation as the messages and tools that a template takes, making up for what its dialect lacks.

Here every block is marked, and every string from the caller is *defused*, so that it cannot become a control token.
Blocks keep their order and JSON keeps its key order, so appending to a conversation only appends to its prompt.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec

from runtime.errors import InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.calls.format import Call, CallFormat
from runtime.prompt.calls.history import Lead, PastCall, Respeller, example_call, marked_calls
from runtime.prompt.conversation import Image, Text, Thinking, Tool, ToolCall, ToolChange, ToolResult
from runtime.prompt.marks import OWN_SYSTEM, Located, marked, marked_json, well_formed
from runtime.prompt.outline import Outline, OutlineEntry
from runtime.prompt.replies.reasoning import THINK
from runtime.prompt.templates.dialect import Dialect
from runtime.prompt.templates.image_parts import STUB, image_stub, join_blocks
from runtime.prompt.templates.pairing import in_call_order
from runtime.prompt.templates.probes import turn
from runtime.prompt.templates.roles import fit_roles, join, result_as_text
from runtime.prompt.templates.template import REASONING_FIELDS, Turn
from runtime.prompt.tokenizer import Tokenizer

_TOOLS_OPENING = "# Tools\n\nYou can call these functions, each described by a JSON schema:\n<tools>\n"
_TOOLS_CLOSING = "\n</tools>\n\nTo call one, write its name and arguments like this:\n"

# JSON takes far more tokens, and more time to write, than prose of its length. It counts as this many characters.
_VALUE_CHARACTERS = 32
_DIGIT_CHARACTERS = 5
_SLICE_CHARACTERS = 1 << 16


def _charge(text: str, budget: Budget) -> None:
    """A template may write any text as JSON, where a control character takes six."""
    budget.spend(len(text))
    for start in range(0, len(text), _SLICE_CHARACTERS):
        part = well_formed(text[start : start + _SLICE_CHARACTERS])
        budget.spend(len(msgspec.json.encode(part)) - len(part))


def defused(value: Any, tokenizer: Tokenizer, budget: Budget) -> Any:
    """A copy of decoded JSON in which no key or string is a control token. Its size is taken from the budget."""
    if isinstance(value, str):
        _charge(value, budget)
        return tokenizer.defuse(value)
    if isinstance(value, dict):
        budget.spend(_VALUE_CHARACTERS * len(value))
        return {defused(key, tokenizer, budget): defused(item, tokenizer, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        budget.spend(_VALUE_CHARACTERS * len(value))
        return [defused(item, tokenizer, budget) for item in value]
    budget.spend(_DIGIT_CHARACTERS * len(str(value)))
    return value


def describe_tools(definitions: Iterable[str], format: CallFormat) -> str:
    """The built-in wording, for templates that have none."""
    return _TOOLS_OPENING + "\n".join(definitions) + _TOOLS_CLOSING + example_call(format)


class TurnWriter:
    """Writes one conversation."""

    def __init__(self, outline: Outline, dialect: Dialect, tokenizer: Tokenizer, budget: Budget) -> None:
        self.required_labels: list[str] = []  # of the blocks that the prompt must show; it may drop reasoning
        self.respeller = Respeller(dialect.calls)
        self._outline = outline
        self._budget = budget
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._tools: dict[str, tuple[str, Tool]] = {}  # the label and the definition, by name
        for entry in outline.tools:
            assert isinstance(entry.block, Tool)
            self._tools[entry.block.name] = entry.label, entry.block
        self._are_all_deferred = all(tool.deferred for _, tool in self._tools.values())
        self._call_names: dict[str, str] = {}  # the tool's name, by the call's id
        self._references: dict[str, str] = {}  # what a tool reference is written as, by the tool's name

    def tools(self) -> list[Located]:
        """The definitions that belong in the prefix."""
        tools = []
        for label, tool in self._tools.values():
            if not tool.deferred:
                function = self._function(tool)
                # Templates print different parts of a tool, so each part has the marks.
                function["name"] = self._required(function["name"], label)
                function["parameters"] = Located(function["parameters"], label)
                tools.append(Located({"type": "function", "function": Located(function, label)}, label))
        return tools

    def turns(self, preface: str, *, has_tools: bool) -> list[Turn]:
        """The messages, with `preface` ahead of the system text. `has_tools` says if the template is given any."""
        turns: list[Turn] = []
        for role, entries in in_call_order(self._outline.messages):
            if role == "assistant":
                turns += self._assistant(entries)
            elif turns and turns[-1]["role"] == "tool" and self._would_end_tool_loop(entries):
                [change] = self._user_or_system(role, entries)
                turns[-1]["content"] = join(turns[-1]["content"], change["content"], separator="\n\n")
            else:
                turns += self._user_or_system(role, entries)
        if preface:
            if turns[0]["role"] != "system":
                turns.insert(0, turn("system", OWN_SYSTEM))
            turns[0]["content"] = join(preface, turns[0]["content"], separator="\n\n")
        return fit_roles(turns, self._dialect, has_tools=has_tools)

    def _would_end_tool_loop(self, entries: list[OutlineEntry]) -> bool:
        """Whether this is a change of tools that would pass for a new question, at which templates rewrite history."""
        is_change = bool(entries) and all(isinstance(entry.block, ToolChange) for entry in entries)
        return is_change and not self._dialect.has_late_system

    def _defuse(self, text: str, *, keep_tags: bool = False) -> str:
        _charge(text, self._budget)
        return self._tokenizer.defuse(text, keep_tags=keep_tags)

    def _required(self, text: str, label: str) -> str:
        """Mark a block, and note that the template must not drop it."""
        if text and not text.isspace():
            self.required_labels.append(label)
        return marked(text, label)

    def _required_around_images(self, text: str, label: str) -> str:
        """A mark beside an image would become a part of its own. Images get theirs once they are rendered."""
        pieces = STUB.split(text) if self._outline.images else [text]
        pieces[::2] = [self._required(piece, label) for piece in pieces[::2]]
        return "".join(pieces)

    def _function(self, tool: Tool) -> dict[str, Any]:
        description = {} if tool.description is None else {"description": tool.description}
        function = {"name": tool.name, **description, "parameters": tool.parameters}
        return defused(function, self._tokenizer, self._budget)

    def _user_or_system(self, role: str, entries: list[OutlineEntry]) -> Iterator[Turn]:
        """Each tool result is a turn of its own, if the template knows such turns."""
        texts: list[str] = []
        has_results = False
        for _, path, label, block, _ in entries:
            if isinstance(block, Text):
                texts.append(self._required(self._defuse(block.text), label))
                continue
            if isinstance(block, Image):
                texts.append(image_stub(label))
                continue
            if isinstance(block, ToolChange):
                texts.append(self._required(self._change(block, path), label))
                continue
            assert isinstance(block, ToolResult)
            content = self._required_around_images(self._result(block, path, label), label)
            if not self._dialect.has_calls:
                texts.append(result_as_text(content))
                continue
            if any(texts):
                yield turn(role, join_blocks(texts))
            texts = []
            has_results = True
            name = self._call_names.get(block.call_id, "")
            _charge(name, self._budget)  # any number of results may repeat one call's name
            error = {"is_error": True} if block.is_error else {}
            yield turn("tool", content, tool_call_id=self._defuse(block.call_id), name=name, **error)
        if any(texts) or not has_results:
            yield turn(role, join_blocks(texts))

    def _result(self, result: ToolResult, path: str, label: str) -> str:
        parts = []
        for number, part in enumerate(result.content):
            if isinstance(part, str):
                parts.append(self._defuse(part))
            elif isinstance(part, Image):
                parts.append(image_stub(f"{label}.{number}"))
            elif part.name in self._tools:
                parts.append(self._reference(part.name))
            else:
                raise InvalidRequestError(f"{path}: the tool reference {part.name!r} names none of `tools`")
        if result.is_error and not (self._dialect.has_errors and self._dialect.has_calls):
            return f"Error: {join_blocks(parts)}".rstrip()
        return join_blocks(parts)

    def _change(self, change: ToolChange, path: str) -> str:
        if change.is_removal:
            return f"The tool {self._defuse(change.name)} is no longer available. Do not call it."
        if change.name not in self._tools:
            raise InvalidRequestError(f"{path}: the added tool {change.name!r} is none of `tools`; define it there")
        definition = self._reference(change.name)
        if self._are_all_deferred:  # so nothing has told the model how to call one
            return describe_tools([definition], self._dialect.calls)
        return f"This tool is available from now on:\n{definition}"

    def _reference(self, name: str) -> str:
        """A definition is written once, but each reference to it counts."""
        if name in self._references:
            self._budget.repeat(len(self._references[name]))
            _charge(self._references[name], self._budget)
        else:
            _, tool = self._tools[name]
            self._references[name] = marked_json({"type": "function", "function": self._function(tool)})
        return self._references[name]

    def _assistant(self, entries: list[OutlineEntry]) -> Iterator[Turn]:
        """One turn, or several if the template shows only one call in a turn, or no text beside a call."""
        texts = []
        thoughts = []
        calls: list[PastCall] = []
        opener = entries[0].label if entries else None
        for kind, run in groupby(entries, key=lambda entry: type(entry.block)):
            blocks: list[tuple[str, Any]] = [(entry.label, entry.block) for entry in run]
            if kind is Text:
                texts += [self._required(self._defuse(block.text, keep_tags=True), label) for label, block in blocks]
            elif kind is Thinking:
                thoughts += [marked(self._defuse(block.text), label) for label, block in blocks]
            elif self._dialect.has_calls:
                calls += [self._past_call(block, label) for label, block in blocks]
            else:
                as_text = [self._past_call(block, label) for label, block in blocks]
                texts.append(self._calls_as_text(as_text, Lead(opener)))
                opener = None
        first = turn("assistant", join(*texts))
        has_called = any(isinstance(entry.block, ToolCall) for entry in entries)
        if thoughts and has_called and self._dialect.takes_thought_in_text:
            first["content"] = THINK.written(join(*thoughts)) + first["content"]
        elif thoughts:
            first |= dict.fromkeys(REASONING_FIELDS, join(*thoughts))
        if not calls:
            yield first
            return
        lead = Lead(None if thoughts else opener)
        if first["content"].strip() and not self._dialect.has_text_with_calls:
            text_turn, first = self._text_apart(first)
            yield text_turn
            lead = lead._replace(split_text=_last_text_label(entries))
        per_turn = 1 if self._dialect.calls.separator is None else len(calls)
        yield first | {"tool_calls": self._tool_calls(calls[:per_turn], lead)}
        for call in calls[per_turn:]:
            yield turn("assistant", "", tool_calls=self._tool_calls([call], Lead()))

    def _text_apart(self, reply: Turn) -> tuple[Turn, Turn]:
        """A turn for the text, and one for the calls. The reasoning goes where the template will show it."""
        if self._dialect.has_thought_without_call:
            return reply, turn("assistant", "")
        return turn("assistant", reply["content"]), reply | {"content": ""}

    def _past_call(self, call: ToolCall, label: str) -> PastCall:
        id, name, arguments = defused((call.id, call.name, call.arguments), self._tokenizer, self._budget)
        self._call_names[call.id] = name
        self._required(name, label)
        return PastCall(label, Call(name, arguments, id))

    def _calls_as_text(self, calls: list[PastCall], lead: Lead) -> str:
        self.respeller.add_turn(calls, lead)
        return marked_calls(self._dialect.calls, calls)

    def _tool_calls(self, calls: list[PastCall], lead: Lead) -> list[dict[str, Any]]:
        """Those of one turn, as a template takes them."""
        self.respeller.add_turn(calls, lead)
        written = []
        for label, (name, arguments, id) in calls:
            if isinstance(arguments, dict):
                arguments = Located(arguments, label)
            function = Located({"name": marked(name, label), "arguments": arguments}, label)
            written.append({"id": id, "type": "function", "function": function})
        return written


def _last_text_label(entries: list[OutlineEntry]) -> str | None:
    texts = [each.label for each in entries if isinstance(each.block, Text) and each.block.text.strip()]
    return texts[-1] if texts else None
