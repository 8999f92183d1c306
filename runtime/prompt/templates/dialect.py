"""Learns what a chat template can express, by rendering small conversations. Nothing goes by a model's name."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from runtime.prompt.calls.detection import SAMPLE, mentioned_format, named_format, nearest_sample, written_format
from runtime.prompt.calls.format import CallFormat
from runtime.prompt.calls.formats import HERMES
from runtime.prompt.marks import Located, end_mark
from runtime.prompt.replies.reasoning import THINK
from runtime.prompt.templates.needs import learn_needs, waive_checks
from runtime.prompt.templates.probes import (
    LATER,
    PARAMETER,
    QUESTION,
    REPLY,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL,
    USER,
    answering,
    attempt,
    calling,
    probe_tool,
    rendered,
    shows,
    turn,
)
from runtime.prompt.templates.template import REASONING_FIELDS, Template, Turn

log = logging.getLogger("radixserve")

_EFFORT = "ProbeEffort"
_DATE = "ProbeDate"

_RULES = turn("system", SYSTEM)
_REMINDER = turn("system", LATER)
_ANSWER = turn("assistant", REPLY)


@dataclass(frozen=True)
class Dialect:
    has_system: bool  # renders a system message at the start, and leaves it there as the chat goes on
    has_several_systems: bool  # renders each of two system messages at the start
    has_late_system: bool  # renders a later system message where it stands
    alternates: bool  # refuses, or cannot show, two user messages in a row
    # How the turns behind the system prompt must not begin: by which role or by "nobody", and whether with tools.
    unfit_openers: frozenset[tuple[str, bool]]
    has_tools: bool  # renders tool definitions, and asks for calls in a format that we can parse
    has_calls: bool  # renders past calls and their results
    has_text_with_calls: bool  # renders the text of an assistant turn ahead of its calls
    takes_text_for_thought: bool  # renders that text as reasoning, and so drops it once the tool loop is over
    has_thought_without_call: bool  # in a tool loop, renders the reasoning of a turn that has only text
    takes_thought_in_text: bool  # has no field for reasoning, but keeps a <think> block in a turn's text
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

    call = {"id": SAMPLE.id, "type": "function", "function": {"name": SAMPLE.name, "arguments": SAMPLE.arguments}}
    result = answering(name=SAMPLE.name, id=SAMPLE.id)
    one_call = _with_tools(template, QUESTION, turn("assistant", "", tool_calls=[call]), result)
    two_calls = _with_tools(template, QUESTION, turn("assistant", "", tool_calls=[call, call]), result, result)
    prints_tools = TOOL in _with_tools(template, QUESTION)
    written = written_format(one_call, two_calls) if RESULT in one_call else None
    prints_calls = SAMPLE.name in one_call
    own = mentioned_format(template.source) if prints_tools and not prints_calls else written
    calls = named_format(tool_call_parser, own)
    # Its wording for tools would ask for calls in a format that is not the one to be parsed.
    asks_for_other_calls = calls != own if own else prints_calls
    if prints_calls and calls is None:
        rendering = one_call.rpartition(USER)[2].partition(RESULT)[0]
        log.info(
            "the chat template writes tool calls in a format that is not known here, so the model is asked for the "
            "built-in one. Between a question and a result, it wrote a sample call as %a. The nearest known format "
            "writes %a",
            rendering,
            nearest_sample(rendering),
        )

    text_and_call = [QUESTION, turn("assistant", REPLY, tool_calls=[call]), result]
    has_text_with_calls = shows(_with_tools(template, *text_and_call), REPLY, SAMPLE.name)
    keeps_text = shows(_with_tools(template, *text_and_call, turn("assistant", LATER), QUESTION), REPLY)
    thoughtful = _ANSWER | dict.fromkeys(REASONING_FIELDS, THOUGHT)
    two_questions = rendered(template, [QUESTION, turn("user", LATER)])
    has_system = _has_system(template)
    dialect = Dialect(
        has_system=has_system,
        has_several_systems=_has_several_systems(template, prints_tools=prints_tools),
        has_late_system=_has_late_system(template),
        alternates=not (shows(two_questions, USER) and shows(two_questions, LATER)),
        unfit_openers=_unfit_openers(template, [_RULES] if has_system else []),
        has_tools=prints_tools and not asks_for_other_calls,
        has_calls=written is not None and calls == written,
        has_text_with_calls=has_text_with_calls,
        takes_text_for_thought=has_text_with_calls and not keeps_text,
        has_thought_without_call=THOUGHT in _with_tools(template, QUESTION, thoughtful, calling(), answering()),
        takes_thought_in_text=_takes_thought_in_text(template),
        has_lone_results=_has_lone_results(template),
        has_errors=_has_errors(template),
        answers_last_call=_answers_last_call(template),
        splits_tools=_splits_tools(template),
        hidden_parameters=_hidden_parameters(template),
        calls=calls or HERMES,
        prints_effort=_EFFORT in attempt(template, [_RULES, QUESTION], None, {"reasoning_effort": _EFFORT}),
        prints_date=_DATE in attempt(template, [_RULES, QUESTION], None, {"strftime_now": lambda _: _DATE}),
    )
    waive_checks(template, has_calls=dialect.has_calls)
    return dialect


def _with_tools(template: Template, *turns: Turn) -> str:
    return attempt(template, list(turns), [probe_tool()])


def _has_system(template: Template) -> bool:
    first = rendered(template, [_RULES, QUESTION])
    # Mistral Nemo's has the system text in the last user turn. A template for a single turn refuses this probe.
    later = rendered(template, [_RULES, QUESTION, _ANSWER, turn("user", LATER)])
    moves_it = shows(later, REPLY, SYSTEM) and not shows(later, SYSTEM, REPLY)
    return SYSTEM in first and USER in first and not moves_it


def _has_several_systems(template: Template, *, prints_tools: bool) -> bool:
    turns = [_RULES, _REMINDER, QUESTION]
    keeps_tools = not prints_tools or TOOL in _with_tools(template, *turns)
    return keeps_tools and shows(rendered(template, turns), SYSTEM, LATER, USER)


def _has_late_system(template: Template) -> bool:
    last = rendered(template, [_RULES, QUESTION, _ANSWER, QUESTION, _REMINDER])
    # A template that counts turns may take a system message in the assistant's place, but not in the user's.
    between = rendered(template, [_RULES, QUESTION, _ANSWER, _REMINDER, QUESTION])
    return SYSTEM in last and last.find(LATER) > last.rfind(USER) and bool(between)


def _unfit_openers(template: Template, system: list[Turn]) -> frozenset[tuple[str, bool]]:
    return frozenset(
        (opener, bool(tools))
        for tools in (None, [probe_tool()])
        for opener in _refused_openers(partial(attempt, template, tools=tools), system)
    )


def _refused_openers(render: Callable[[list[Turn]], str], system: list[Turn]) -> Iterator[str]:
    bare = render([QUESTION])

    def keeps(text: str, *words: str) -> bool:
        return shows(text, *words) and (TOOL in text or TOOL not in bare)  # some have the tools in a user's turn

    # Llama 3.1's, given tools, shows the first message as the user's, whoever wrote it.
    answer_first = render([*system, _ANSWER, QUESTION])
    if not keeps(answer_first, REPLY, USER) or answer_first == render([*system, turn("user", REPLY), QUESTION]):
        yield from ("assistant", "tool")
    # Hermes 3's gives no header to a result that has no turn ahead of it.
    size_at_first = len(render([answering(), QUESTION])) - len(bare)
    if size_at_first != len(render([QUESTION, answering(), QUESTION])) - len(render([QUESTION, QUESTION])):
        yield "tool"
    if not keeps(render(system), SYSTEM):
        yield "nobody"


def _takes_thought_in_text(template: Template) -> bool:
    in_field = _with_tools(template, QUESTION, calling() | dict.fromkeys(REASONING_FIELDS, THOUGHT), answering())
    text = THINK.written(THOUGHT) + REPLY
    in_text = rendered(template, [QUESTION, turn("assistant", text), QUESTION])
    return THINK.opening in template.source and THOUGHT not in in_field and text in in_text


def _has_lone_results(template: Template) -> bool:
    histories = [QUESTION], [QUESTION, _ANSWER], [QUESTION, calling(), answering(), QUESTION]
    stray = turn("tool", LATER, tool_call_id="call00002", name="")
    return all(shows(_with_tools(template, *history, stray), LATER) for history in histories)


def _has_errors(template: Template) -> bool:
    failed = _with_tools(template, QUESTION, calling(), answering(is_error=True))
    return shows(failed, RESULT) and failed != _with_tools(template, QUESTION, calling(), answering())


def _answers_last_call(template: Template) -> bool:
    """gpt-oss's names each result's tool, and takes the name from the call before it."""
    first = {"name": "ProbeFirst", "id": "call00001"}
    second = {"name": "ProbeSecond", "id": "call00002"}
    turns = [QUESTION, calling(**first), calling(**second), answering(**first), answering(**second)]
    rendering = _with_tools(template, *turns)
    return shows(rendering, RESULT) and rendering.count(second["name"]) > rendering.count(first["name"])


def _hidden_parameters(template: Template) -> frozenset[str]:
    tool = probe_tool()
    names = [PARAMETER, "type", "description", "properties", "required", "nullable", "items", "enum", "default"]
    properties = {name: {"type": "string", "description": f"Probe{name}Told"} for name in names}
    tool["function"]["parameters"]["properties"] = properties
    rendering = attempt(template, [QUESTION], [tool])
    hidden = frozenset(name for name in names if properties[name]["description"] not in rendering)
    return frozenset() if PARAMETER in hidden else hidden


def _splits_tools(template: Template) -> bool:
    tool = Located({"type": "function", "function": Located(probe_tool()["function"], "0")}, "0")
    return end_mark("0") not in attempt(template, [QUESTION], [tool])
