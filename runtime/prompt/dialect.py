"""What a chat template can express, learned once by rendering small conversations. Nothing goes by a model's name."""

import re
from dataclasses import dataclass
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt.template import Template, Turn

SYSTEM, USER = "ProbeSystem", "ProbeUser"
_REPLY, _LATER, _TOOL, _CALL = "ProbeReply", "ProbeLater", "ProbeTool", "ProbeCall"

CALL_TAGS = ("<tool_call>", "</tool_call>")
THINK_TAGS = ("<think>", "</think>")


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, {"name": ..., `key`: {...}} and `closing`. Llama 3 has no tags around it."""

    opening: str
    key: str
    closing: str
    separator: str | None  # between two calls; None if a turn holds only one


HERMES = CallFormat(f"{CALL_TAGS[0]}\n", "arguments", f"\n{CALL_TAGS[1]}", "\n")


@dataclass(frozen=True)
class Dialect:
    has_system: bool  # renders a system message at the start
    has_late_system: bool  # renders a later one where it stands
    alternates: bool  # refuses two user messages in a row
    default_system: str  # what it says when there is no system message
    has_tools: bool  # renders definitions, and asks for calls that we can read
    has_calls: bool  # renders calls and results
    calls: CallFormat


def turn(role: str, content: str, **fields: Any) -> Turn:
    return {"role": role, "content": content, **fields}


def learn(template: Template) -> Dialect:
    schema = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": _TOOL, "description": "A tool.", "parameters": schema}}]

    def attempt(*turns: Turn, with_tools: bool = False) -> str:
        try:
            return template.render(list(turns), tools if with_tools else None, {})
        except InvalidRequestError:
            return "" if with_tools else attempt(*turns, with_tools=True)  # a template may be only for tool use

    system, user, reply = turn("system", SYSTEM), turn("user", USER), turn("assistant", _REPLY)
    call = {"id": "call00001", "type": "function", "function": {"name": _CALL, "arguments": {"a": 1}}}
    result = turn("tool", _LATER, tool_call_id=call["id"], name=_CALL)
    one_call = attempt(user, turn("assistant", "", tool_calls=[call]), result, with_tools=True)
    two_calls = attempt(user, turn("assistant", "", tool_calls=[call, call]), result, result, with_tools=True)
    calls = _call_format(one_call, two_calls) if _LATER in one_call else None

    bare = attempt(user)
    before, has_system, after = attempt(system, user).partition(SYSTEM)
    has_default = has_system and bare.startswith(before) and bare.endswith(after)
    late = attempt(system, user, reply, turn("user", USER), turn("system", _LATER))
    return Dialect(
        has_system=bool(has_system),
        has_late_system=SYSTEM in late and late.find(_LATER) > late.rfind(USER),
        alternates=not attempt(user, user),
        default_system=bare[len(before) : len(bare) - len(after)] if has_default else "",
        has_tools=_TOOL in attempt(user, with_tools=True) and (calls is not None or _CALL not in one_call),
        has_calls=calls is not None,
        calls=calls or HERMES,
    )


def _call_format(one_call: str, two_calls: str) -> CallFormat | None:
    for key, (opening, closing) in (("arguments", CALL_TAGS), ("parameters", ("", ""))):
        body = rf'\{{\s*"name":\s*"{_CALL}",\s*"{key}":\s*\{{\s*"a":\s*1\s*\}}\s*\}}'
        call = rf"({opening}\s*){body}(\s*{closing})" if opening else f"(){body}()"
        if match := re.search(call, one_call):
            pair = re.search(rf"{call}(?P<separator>[\s;]*){call}", two_calls)
            return CallFormat(match[1], key, match[2], pair["separator"] if pair else None)
    return None
