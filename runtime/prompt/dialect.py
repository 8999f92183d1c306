"""Learns what a chat template can express, by rendering small conversations. Nothing goes by a model's name."""

import re
from dataclasses import dataclass

from runtime.prompt.budget import Budget
from runtime.prompt.needs import learn_needs
from runtime.prompt.probes import SYSTEM, USER, turn
from runtime.prompt.template import Template, TemplateRefusalError, Turn, Variables

# Words that are easy to find again in a rendering.
_REPLY = "ProbeReply"
_LATER = "ProbeLater"
_TOOL = "ProbeTool"
_CALL = "ProbeCall"
_EFFORT = "ProbeEffort"
_DATE = "ProbeDate"

CALL_TAGS = ("<tool_call>", "</tool_call>")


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
    has_late_system: bool  # renders a later system message where it stands
    alternates: bool  # refuses, or cannot show, two user messages in a row
    default_system: str  # what it says when there is no system message
    has_tools: bool  # renders tool definitions, and asks for calls in a format that we can parse
    has_calls: bool  # renders past calls and their results
    has_text_with_calls: bool  # renders the text of an assistant turn that also has calls
    calls: CallFormat
    prints_effort: bool  # writes `reasoning_effort` into the prompt, whatever it is
    prints_date: bool


def learn_dialect(template: Template) -> Dialect:
    """Also sets what the template needs, and refuses one that cannot serve a dialogue."""
    learn_needs(template)
    system = turn("system", SYSTEM)
    user = turn("user", USER)

    call = {"id": "call00001", "type": "function", "function": {"name": _CALL, "arguments": {"a": 1}}}
    result = turn("tool", _LATER, tool_call_id=call["id"], name=_CALL)
    one_call = _render_with_tools(template, user, turn("assistant", "", tool_calls=[call]), result)
    two_calls = _render_with_tools(template, user, turn("assistant", "", tool_calls=[call, call]), result, result)
    text_and_call = _render_with_tools(template, user, turn("assistant", _REPLY, tool_calls=[call]), result)
    calls = _call_format(one_call, two_calls) if _LATER in one_call else None
    has_unknown_calls = calls is None and _CALL in one_call

    # A default system text is whatever stands in the system message's place when there is none.
    bare = _render(template, user)
    before, found_system, after = _render(template, system, user).partition(SYSTEM)
    default_system = ""
    if found_system and bare.startswith(before) and bare.endswith(after):
        default_system = bare[len(before) : len(bare) - len(after)]

    late = _render(template, system, user, turn("assistant", _REPLY), user, turn("system", _LATER))
    # A template that counts turns may take a system message in the assistant's place, but not in the user's.
    between = _render(template, system, user, turn("assistant", _REPLY), turn("system", _LATER), user)
    two_questions = _render(template, user, turn("user", _LATER))
    return Dialect(
        has_system=bool(found_system) and USER in before + after,
        has_late_system=SYSTEM in late and late.find(_LATER) > late.rfind(USER) and bool(between),
        alternates=not (_has(two_questions, USER) and _has(two_questions, _LATER)),
        default_system=default_system,
        has_tools=_TOOL in _render_with_tools(template, user) and not has_unknown_calls,
        has_calls=calls is not None,
        has_text_with_calls=_has(text_and_call, _REPLY),
        calls=calls or HERMES,
        prints_effort=_EFFORT in _render_with(template, {"reasoning_effort": _EFFORT}),
        prints_date=_DATE in _render_with(template, {"strftime_now": lambda _: _DATE}),
    )


def _has(rendering: str, word: str) -> bool:
    return word.lower() in rendering.lower()  # a template may change the case


def _render(template: Template, *turns: Turn) -> str:
    """The rendering, or "" if the template refuses these turns."""
    try:
        return template.render(list(turns), None, {}, Budget())
    except TemplateRefusalError:
        return _render_with_tools(template, *turns)  # a template may be only for tool use


def _render_with(template: Template, variables: Variables) -> str:
    try:
        return template.render([turn("system", SYSTEM), turn("user", USER)], None, variables, Budget())
    except TemplateRefusalError:
        return ""


def _render_with_tools(template: Template, *turns: Turn) -> str:
    schema = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": _TOOL, "description": "A tool.", "parameters": schema}}
    try:
        return template.render(list(turns), [tool], {}, Budget())
    except TemplateRefusalError:
        return ""


def _call_format(one_call: str, two_calls: str) -> CallFormat | None:
    """Look in the renderings for a call in the Hermes format, and then in Llama 3's."""
    for key, (opening, closing) in (("arguments", CALL_TAGS), ("parameters", ("", ""))):
        body = rf'\{{\s*"name":\s*"{_CALL}",\s*"{key}":\s*\{{\s*"a":\s*1\s*\}}\s*\}}'
        call = rf"({opening}\s*){body}(\s*{closing})" if opening else f"(){body}()"
        if match := re.search(call, one_call):
            pair = re.search(rf"{call}(?P<separator>[\s;]*){call}", two_calls)
            return CallFormat(
                opening=match[1], key=key, closing=match[2], separator=pair["separator"] if pair else None
            )
    return None
