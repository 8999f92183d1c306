"""Small conversations that show what a chat template does, made of words that are easy to find in a rendering."""

from typing import Any

from runtime.prompt.budget import Budget
from runtime.prompt.templates.template import Template, TemplateRefusalError, Turn, Variables

SYSTEM = "ProbeSystem"
USER = "ProbeUser"
REPLY = "ProbeReply"
LATER = "ProbeLater"
THOUGHT = "ProbeThought"
RESULT = "ProbeResult"
TOOL = "ProbeTool"
PARAMETER = "ProbeParameter"
ARGUMENT = "ProbeArgument"


def turn(role: str, content: str, **fields: Any) -> Turn:
    return {"role": role, "content": content, **fields}


QUESTION = turn("user", USER)


def probe_tool(name: str = TOOL) -> dict[str, Any]:
    properties = {PARAMETER: {"type": "string", "description": "A text."}}
    schema = {"type": "object", "properties": properties, "required": [PARAMETER]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


def calling(arguments: Any = None, *, text: str = "", name: str = TOOL, id: str = "call00001") -> Turn:
    """An assistant turn with one call."""
    function = {"name": name, "arguments": arguments or {PARAMETER: ARGUMENT}}
    return turn("assistant", text, tool_calls=[{"id": id, "type": "function", "function": function}])


def answering(*, name: str = TOOL, id: str = "call00001", **fields: Any) -> Turn:
    return turn("tool", RESULT, tool_call_id=id, name=name, **fields)


def attempt(
    template: Template,
    turns: list[Turn],
    tools: list[Any] | None = None,
    variables: Variables | None = None,
    budget: Budget | None = None,
    *,
    reply: bool = True,
) -> str:
    """The rendering, or "" if the template refuses."""
    try:
        return template.render(turns, tools, variables or {}, budget or Budget(), reply=reply)
    except TemplateRefusalError:
        return ""


def rendered(template: Template, turns: list[Turn]) -> str:
    """As `attempt`, but with a tool if the template is only for tool use."""
    return attempt(template, turns) or attempt(template, turns, [probe_tool()])


def shows(rendering: str, *words: str) -> bool:
    """Whether it has the words in this order. A template may change their case."""
    rest = rendering.lower()
    for word in words:
        _, found, rest = rest.partition(word.lower())
        if not found:
            return False
    return True
