"""Learns what a chat template can express, by rendering small conversations. Nothing goes by a model's name."""

from dataclasses import dataclass

from runtime.prompt.budget import Budget
from runtime.prompt.calls.detection import SAMPLE, mentioned_format, named_format, written_format
from runtime.prompt.calls.format import CallFormat
from runtime.prompt.calls.formats import HERMES
from runtime.prompt.marks import Located, end_mark
from runtime.prompt.needs import learn_needs, waive_checks
from runtime.prompt.probes import (
    PARAMETER,
    REPLY,
    RESULT,
    SYSTEM,
    TOOL,
    USER,
    answering,
    attempt,
    calling,
    probe_tool,
    shows,
    turn,
)
from runtime.prompt.template import Template, TemplateRefusalError, Turn, Variables

# Words that are easy to find again in a rendering.
_REPLY = REPLY
_LATER = "ProbeLater"
_TOOL = "ProbeTool"
_EFFORT = "ProbeEffort"
_DATE = "ProbeDate"


@dataclass(frozen=True)
class Dialect:
    has_system: bool  # renders a system message at the start, and leaves it there as the chat goes on
    has_several_systems: bool  # renders each of two system messages at the start
    has_late_system: bool  # renders a later system message where it stands
    alternates: bool  # refuses, or cannot show, two user messages in a row
    # How the turns behind the system prompt must not begin: by which role or by "nobody", and whether with tools.
    unfit_openers: frozenset[tuple[str, bool]]
    default_system: str  # what it says when there is no system message
    has_tools: bool  # renders tool definitions, and asks for calls in a format that we can parse
    has_calls: bool  # renders past calls and their results
    has_text_with_calls: bool  # renders the text of an assistant turn ahead of its calls
    has_lone_results: bool  # renders a result that follows no call
    has_errors: bool  # renders a result's `is_error`
    answers_last_call: bool  # takes every result for that of the latest call
    splits_tools: bool  # writes a tool field by field, not as one value
    hidden_parameters: frozenset[str]  # the names of those that it drops from a tool, taking them for keywords
    calls: CallFormat
    prints_effort: bool  # writes `reasoning_effort` into the prompt, whatever it is
    prints_date: bool


def learn_dialect(template: Template, tool_call_parser: str | None = None) -> Dialect:
    """Also sets what the template needs, and refuses one that cannot serve a dialogue."""
    learn_needs(template)
    system = turn("system", SYSTEM)
    user = turn("user", USER)

    call = {"id": SAMPLE.id, "type": "function", "function": {"name": SAMPLE.name, "arguments": SAMPLE.arguments}}
    result = turn("tool", _LATER, tool_call_id=call["id"], name=SAMPLE.name)
    one_call = _render_with_tools(template, user, turn("assistant", "", tool_calls=[call]), result)
    two_calls = _render_with_tools(template, user, turn("assistant", "", tool_calls=[call, call]), result, result)
    text_and_call = _render_with_tools(template, user, turn("assistant", _REPLY, tool_calls=[call]), result)
    prints_tools = _TOOL in _render_with_tools(template, user)
    written = written_format(one_call, two_calls) if _LATER in one_call else None
    prints_calls = SAMPLE.name in one_call
    own = mentioned_format(template.source) if prints_tools and not prints_calls else written
    calls = named_format(tool_call_parser, own)
    # Its wording for tools would ask for calls in a format that is not the one to be parsed.
    asks_for_other_calls = calls != own if own else prints_calls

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
    # Mistral Nemo's has the system text in the last user turn. A template for a single turn refuses the probe.
    longer = _render(template, system, user, turn("assistant", _REPLY), turn("user", _LATER))
    moves_system = shows(longer, _REPLY, SYSTEM) and not shows(longer, SYSTEM, _REPLY)
    has_system = bool(found_system) and USER in before + after and not moves_system
    dialect = Dialect(
        has_system=has_system,
        has_several_systems=shows(_render(template, system, turn("system", _LATER), user), SYSTEM, _LATER, USER),
        unfit_openers=_unfit_openers(template, [system] if has_system else []),
        has_lone_results=_has_lone_results(template),
        has_errors=_tool_round(template, answering(is_error=True)) != _tool_round(template, answering()),
        answers_last_call=_answers_last_call(template),
        splits_tools=_splits_tools(template),
        hidden_parameters=_hidden_parameters(template),
        has_late_system=SYSTEM in late and late.find(_LATER) > late.rfind(USER) and bool(between),
        alternates=not (_has(two_questions, USER) and _has(two_questions, _LATER)),
        default_system=default_system,
        has_tools=prints_tools and not asks_for_other_calls,
        has_calls=written is not None and calls == written,
        has_text_with_calls=shows(text_and_call, _REPLY, SAMPLE.name),
        calls=calls or HERMES,
        prints_effort=_EFFORT in _render_with(template, {"reasoning_effort": _EFFORT}),
        prints_date=_DATE in _render_with(template, {"strftime_now": lambda _: _DATE}),
    )
    waive_checks(template, has_calls=dialect.has_calls)
    return dialect


def _unfit_openers(template: Template, system: list[Turn]) -> frozenset[tuple[str, bool]]:
    unfit = set()
    user = turn("user", USER)
    for tools in None, [probe_tool()]:
        tool = [TOOL] if shows(attempt(template, [user], tools), TOOL) else []  # some have it in a user's turn
        # Llama 3.1's, given tools, shows the first message as the user's, whoever wrote it.
        as_assistant = attempt(template, [*system, turn("assistant", REPLY), user], tools)
        as_user = attempt(template, [*system, turn("user", REPLY), user], tools)
        if not (shows(as_assistant, REPLY, USER) and shows(as_assistant, *tool)) or as_assistant == as_user:
            unfit |= {("assistant", bool(tools)), ("tool", bool(tools))}
        # Hermes 3's gives no header to a result that has no turn ahead of it.
        first, later, bare, doubled = (
            len(attempt(template, turns, tools))
            for turns in ([answering(), user], [user, answering(), user], [user], [user, user])
        )
        if first - bare != later - doubled:
            unfit.add(("tool", bool(tools)))
        alone = attempt(template, system, tools)
        if not (shows(alone, SYSTEM) and shows(alone, *tool)):
            unfit.add(("nobody", bool(tools)))
    return frozenset(unfit)


def _has_lone_results(template: Template) -> bool:
    user = turn("user", USER)
    histories = [user], [user, turn("assistant", REPLY)], [user, calling(), answering(), user]
    stray = turn("tool", _LATER, tool_call_id="call00002", name="")
    return all(shows(attempt(template, [*history, stray], [probe_tool()]), _LATER) for history in histories)


def _tool_round(template: Template, result: Turn) -> str:
    return attempt(template, [turn("user", USER), calling(), result], [probe_tool()])


def _answers_last_call(template: Template) -> bool:
    """gpt-oss's names each result's tool, and takes the name from the call before it."""
    first = {"name": "ProbeFirst", "id": "call00001"}
    second = {"name": "ProbeSecond", "id": "call00002"}
    turns = [turn("user", USER), calling(**first), calling(**second), answering(**first), answering(**second)]
    rendering = attempt(template, turns, [probe_tool()])
    return shows(rendering, RESULT) and rendering.count(second["name"]) > rendering.count(first["name"])


def _hidden_parameters(template: Template) -> frozenset[str]:
    tool = probe_tool()
    names = [PARAMETER, "type", "description", "properties", "required", "nullable", "items", "enum", "default"]
    properties = {name: {"type": "string", "description": f"Probe{name}Told"} for name in names}
    tool["function"]["parameters"]["properties"] = properties
    rendering = attempt(template, [turn("user", USER)], [tool])
    hidden = frozenset(name for name in names if properties[name]["description"] not in rendering)
    return frozenset() if PARAMETER in hidden else hidden


def _splits_tools(template: Template) -> bool:
    tool = Located({"type": "function", "function": Located(probe_tool()["function"], "0")}, "0")
    return end_mark("0") not in attempt(template, [turn("user", USER)], [tool])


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
