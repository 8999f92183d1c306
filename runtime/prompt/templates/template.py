"""A chat template, which is given its messages and tools in the form that it needs."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

import jinja2

from runtime.errors import ConfigError, InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.calls.format import ID_LENGTH
from runtime.prompt.marks import BREAK, STUB_START, marked_json, unmarked, well_formed
from runtime.prompt.templates.image_parts import as_parts, as_text
from runtime.prompt.templates.sandbox import Program

Turn: TypeAlias = dict[str, Any]  # a message as templates know it
Variables: TypeAlias = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking")  # templates use either name

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_MAX_REASON_CHARACTERS = 1000
_NOT_IN_IDS = re.compile("[^A-Za-z0-9]+")


class TemplateRefusalError(InvalidRequestError):
    """The template raised an error for this conversation."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the model's chat template refused this conversation: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Needs:
    """Where a template must be run otherwise than `transformers` would run it."""

    roles_with_parts: frozenset[str] = frozenset()  # whose content it takes only as a list of parts
    roles_with_images: frozenset[str] = frozenset()  # whose image parts it shows; others get the placeholder as text
    list_of_tools: bool = False  # even if there are none
    functions_variable: bool = False  # it reads the tools from `functions`, as JSON, and the date from `datetime`
    reasoning_field: bool = False  # in every assistant turn
    short_reasoning_name: bool = False  # it reads `reasoning`, and not `reasoning_content`
    reasoning_part: bool = False  # it takes reasoning only as a part of the content, as Ministral 3's does
    text_arguments: bool = False  # a call's arguments as JSON text
    object_arguments: bool = False  # it refuses or drops arguments that are no object
    short_ids: bool = False  # it takes only ids of nine letters or digits, as Mistral's do
    pinned_tools: bool = False  # it would move the tools to the last user turn, where no later prompt has them
    waived_checks: frozenset[str] = frozenset()  # messages of `raise_exception` that must not stop it


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str], placeholder: str = "") -> None:
        self.source = source
        self.placeholder = placeholder  # for an image, if the model sees images
        self.needs = Needs()
        helpers = {"raise_exception": self._raise_exception, "strftime_now": _strftime_now, "documents": None}
        try:
            self._program = Program(source, named_tokens | helpers)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template has an error on line {error.lineno} ({error.message}); "
                "give --chat-template a Jinja file without it"
            ) from None
        except (RecursionError, SyntaxError, ValueError) as error:  # Python's limits on nesting and on digits
            raise ConfigError(f"the chat template cannot be compiled ({error}); give --chat-template another") from None

    def options(self) -> set[str]:
        """The variables that it reads and that only a request can set."""
        return self._program.free_variables() - {"messages", "tools", "add_generation_prompt"}

    def render(
        self, turns: list[Turn], tools: list[Any] | None, variables: Variables, budget: Budget, *, reply: bool = True
    ) -> str:
        """With `reply`, the text ends by opening the assistant's turn."""
        turns = [self._fitted(each) for each in turns]
        roles = [each["role"] for each in turns]
        if tools and self.needs.pinned_tools and "user" in roles:
            # The tools stay where they were in the conversation's first prompt.
            opening = turns[: roles.index("user") + 1]
            without_tools = self._run(opening, None, variables, budget, reply=False)
            whole = self._run(turns, None, variables, budget, reply=reply)
            if whole.startswith(without_tools):
                return self._run(opening, tools, variables, budget, reply=False) + whole.removeprefix(without_tools)
        return self._run(turns, tools, variables, budget, reply=reply)

    def _run(
        self, turns: list[Turn], tools: list[Any] | None, variables: Variables, budget: Budget, *, reply: bool
    ) -> str:
        # The lists are copies, since a template may pop from them.
        given = {"messages": list(turns), "tools": list(tools) if tools else None, "add_generation_prompt": reply}
        if self.needs.list_of_tools and not tools:
            given["tools"] = []
        if self.needs.functions_variable:
            today = variables.get("strftime_now", _strftime_now)("%b %d %Y")
            variables = {"functions": marked_json(tools or []), "datetime": today} | variables
        try:
            return self._program.run(variables | given, budget)
        except InvalidRequestError:  # the budget is spent
            raise
        except Exception as error:  # a template is a program, and the request is its input
            reason = well_formed(unmarked(str(error)[:_MAX_REASON_CHARACTERS]).replace(BREAK, ""))
            raise TemplateRefusalError(reason) from None

    def _fitted(self, turn: Turn) -> Turn:
        needs = self.needs
        if self.placeholder and STUB_START in (content := turn["content"]):
            takes_parts = turn["role"] in needs.roles_with_images
            turn = turn | {"content": as_parts(content) if takes_parts else as_text(content, self.placeholder)}
        if turn["role"] in needs.roles_with_parts:
            turn = turn | {"content": _parts(turn)}
        if needs.reasoning_part and turn.get("reasoning_content"):
            turn = turn | {"content": [{"type": "thinking", "thinking": turn["reasoning_content"]}, *_parts(turn)]}
        if needs.reasoning_field and turn["role"] == "assistant":
            turn = {"reasoning_content": ""} | turn
        if needs.short_reasoning_name and "reasoning_content" in turn:
            turn = turn | {"reasoning": turn["reasoning_content"]}
        if "tool_calls" in turn:
            turn = turn | {"tool_calls": [self._fitted_call(call) for call in turn["tool_calls"]]}
        if needs.short_ids and turn["role"] == "tool":
            turn = turn | {"tool_call_id": _short_id(turn["tool_call_id"])}
        return turn

    def _fitted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.needs.short_ids:
            call = call | {"id": _short_id(call["id"])}
        arguments = call["function"]["arguments"]
        if self.needs.text_arguments and not isinstance(arguments, str):
            arguments = marked_json(arguments)
        elif self.needs.object_arguments and not isinstance(arguments, dict):
            arguments = {} if arguments in (None, "") else {"arguments": arguments}
        else:
            return call
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _raise_exception(self, message: str) -> str:
        if message not in self.needs.waived_checks:
            raise jinja2.TemplateError(message)
        return ""


def _parts(turn: Turn) -> list[dict[str, str]]:
    content = turn["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _short_id(id: str) -> str:
    """The end of an id, since that holds the one which the model wrote."""
    return _NOT_IN_IDS.sub("", id)[-ID_LENGTH:].rjust(ID_LENGTH, "0")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
