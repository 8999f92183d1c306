"""Learns what a chat template needs in order to run.

A need is met only if a probe fails without it and passes with it. So whatever a template renders well as `transformers`
runs it is rendered that way.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runtime.errors import ConfigError
from runtime.prompt.budget import Budget
from runtime.prompt.templates.image_parts import image_stub
from runtime.prompt.templates.probes import (
    ARGUMENT,
    LATER,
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
from runtime.prompt.templates.template import REASONING_FIELDS, Template, TemplateRefusalError, Turn

log = logging.getLogger("radixserve")

_DIALOGUE = [QUESTION, turn("assistant", REPLY), turn("user", LATER)]
_FIX = "give --chat-template a Jinja template that prints the `content` of each of `messages`"


def learn_needs(template: Template) -> None:
    """Sets `template.needs`, and refuses a template that cannot serve a dialogue even so."""

    def meet(passes: Callable[[], bool], **need: Any) -> None:
        """Set these fields of `Needs`, if that makes a failing probe pass."""
        if passes():
            return
        before = template.needs
        template.needs = replace(before, **need)
        if not passes():
            template.needs = before

    def showing(turns: list[Turn], *words: str) -> Callable[[], bool]:
        return lambda: shows(rendered(template, turns), *words)

    meet(lambda: bool(attempt(template, [QUESTION])), list_of_tools=True)
    meet(lambda: bool(attempt(template, [QUESTION])), functions_variable=True)
    # Templates of models that see images may take a list of parts, and pass over a string without a word.
    meet(showing([QUESTION], USER), roles_with_parts=frozenset({"user"}))
    meet(showing(_DIALOGUE, REPLY), roles_with_parts=template.needs.roles_with_parts | {"assistant"})
    with_system = [turn("system", SYSTEM), QUESTION]
    meet(showing(with_system, SYSTEM), roles_with_parts=template.needs.roles_with_parts | {"system"})
    meet(showing(_DIALOGUE, REPLY), reasoning_field=True)
    _check_dialogue(template)

    meet(lambda: _shows_arguments(template, None), text_arguments=True)
    meet(lambda: _shows_arguments(template, ARGUMENT) and _shows_arguments(template, [ARGUMENT]), object_arguments=True)
    meet(lambda: _shows_thought(template), short_reasoning_name=True)
    meet(lambda: _shows_thought(template), reasoning_part=True)
    long_id = "call_0123456789"
    meet(showing([QUESTION, calling(id=long_id), answering(id=long_id)], RESULT), short_ids=True)
    meet(lambda: shows(attempt(template, _DIALOGUE, [probe_tool()]), TOOL, REPLY), pinned_tools=True)
    if template.placeholder:
        _learn_image_roles(template)


def waive_checks(template: Template, *, has_calls: bool) -> None:
    """Switch off the checks by which a template refuses an ordinary history that it can write well.

    Mistral's count turns, and so refuse a user who speaks right after a tool's result. No other check is waived, such
    as one of an option or of what a message says. Call this last, since the dialect is learned from the refusals.
    """
    histories = [
        ([QUESTION, turn("assistant", ""), turn("user", LATER)], (USER, LATER)),
        ([turn("user", f"<tool_response>\n{RESULT}\n</tool_response>")], (RESULT,)),
    ]
    if has_calls:
        histories.append(([QUESTION, calling(), answering(), turn("user", LATER)], (USER, RESULT, LATER)))
    for turns, words in histories:
        try:
            template.render(turns, None, {}, Budget())
        except TemplateRefusalError as refusal:
            before = template.needs
            template.needs = replace(before, waived_checks=before.waived_checks | {refusal.reason})
            if not shows(attempt(template, turns), *words):
                template.needs = before


def _learn_image_roles(template: Template) -> None:
    """A template gets image parts wherever it shows them, since it may write more for one than the placeholder."""
    content = image_stub("0") + LATER
    chats = {"user": [turn("user", content)], "tool": [QUESTION, calling(), answering() | {"content": content}]}
    for role, turns in chats.items():
        before = template.needs
        template.needs = replace(before, roles_with_images=before.roles_with_images | {role})
        rendering = rendered(template, turns)
        if rendering.count(template.placeholder) != 1 or not shows(rendering, LATER):
            template.needs = before


def _shows_arguments(template: Template, arguments: Any) -> bool:
    return shows(attempt(template, [QUESTION, calling(arguments), answering()], [probe_tool()]), ARGUMENT)


def _shows_thought(template: Template) -> bool:
    reply = turn("assistant", REPLY, **dict.fromkeys(REASONING_FIELDS, THOUGHT))
    rendering = rendered(template, [QUESTION, reply])
    is_data = f"'{THOUGHT}'" in rendering or f'"{THOUGHT}"' in rendering  # it printed a list of parts as a value
    return shows(rendering, THOUGHT, REPLY) and not is_data


def _check_dialogue(template: Template) -> None:
    """System texts and tool results can go into a user's turn, but nothing can stand in for these two roles."""
    try:
        first = template.render([QUESTION], None, {}, Budget())
    except TemplateRefusalError as refusal:
        first = rendered(template, [QUESTION])
        if not first and template.options():  # it may need one, which requests can set
            log.warning("chats may all be refused, since one with a single user message is: %s", refusal)
            return
        if not first:
            raise ConfigError(f"the chat template refuses a plain user message ({refusal.reason}); {_FIX}") from None
    if not shows(first, USER):
        raise ConfigError(f"the chat template leaves out the text of a user's message; {_FIX}")
    dialogue = rendered(template, _DIALOGUE)
    has_both_questions = shows(dialogue, USER) and shows(dialogue, LATER)
    if has_both_questions and not shows(dialogue, REPLY):
        raise ConfigError(f"the chat template leaves out the text of the assistant's messages; {_FIX}")
    if not has_both_questions:
        log.warning("the chat template does not show all of a chat with several turns, so such chats will be refused")
