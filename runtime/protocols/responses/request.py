"""The body of `/v1/responses`, and the job that it asks for. It renders as the same chat completion would."""

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt import conversation as chat
from runtime.protocols.bodies import (
    MAX_BLOCKS,
    MAX_MESSAGES,
    Count,
    ShortName,
    check_conversation,
    check_count,
    first_given,
)
from runtime.protocols.call import Json
from runtime.protocols.caller import Origin
from runtime.protocols.openai.body import ResponseFormat, Schema
from runtime.protocols.openai.conversational import MAX_KEY_CHARS, CacheOptions, ConversationBody, note_verbosity
from runtime.protocols.responses import items
from runtime.protocols.responses.history import History, parts_of
from runtime.protocols.responses.tools import Toolbox
from runtime.protocols.sampling import with_notices
from runtime.protocols.unsupported import Refused, Unsupported, refuse_unsupported

_Metadata: TypeAlias = Annotated[dict[ShortName, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]

# The options with which some templates show the reasoning of earlier turns.
_KEEP_THINKING = {"preserve_thinking": True, "clear_thinking": False}


def _of_chat(advice: str) -> Refused:
    return Refused(advice, "this is a field of /v1/chat/completions", even_if_empty=True)


class _CacheOptions(CacheOptions):
    prewarm: bool | None = None
    comparison_response_id: ShortName | None = None


class _ToolChoice(items.ToolSelector, omit_defaults=True):
    mode: Literal["auto", "required"] | None = None  # this and the next are for the type allowed_tools
    tools: list[items.ToolSelector] | None = None


class _MultiAgent(Struct):
    enabled: bool


class ResponsesBody(ConversationBody, kw_only=True):
    input: str | Annotated[list[Json], Meta(max_length=MAX_BLOCKS)] | None = None
    instructions: str | None = None
    previous_response_id: ShortName | None = None
    store: bool | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    max_output_tokens: Count | None = None
    reasoning: items.ReasoningSettings | None = None
    text: items.TextSettings | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: _Metadata | None = None
    prompt_cache_key: Annotated[str, Meta(max_length=MAX_KEY_CHARS)] | None = None
    prompt_cache_options: _CacheOptions | None = None
    multi_agent: _MultiAgent | None = None
    background: Annotated[bool | None, Refused("leave it out, and stream the response")] = None
    conversation: Annotated[Any, Refused("use previous_response_id, or send all the items")] = None
    context_management: Annotated[Any, Refused("shorten the history yourself, or set truncation to auto")] = None
    moderation: Unsupported = None
    personality: Annotated[Any, Refused("send the text as instructions")] = None
    prompt: Annotated[Any, Refused("send the text as instructions")] = None
    previous_input_messages: Annotated[Any, Refused("send them as items of input")] = None  # vLLM's
    messages: Annotated[Any, _of_chat("send them as input")] = None
    continue_final_message: Annotated[Any, _of_chat("send the request there")] = None
    logprobs: Annotated[Any, _of_chat("put message.output_text.logprobs in include")] = None
    max_completion_tokens: Annotated[Any, _of_chat("use max_output_tokens")] = None
    prompt_logprobs: Annotated[Any, _of_chat("send the request there")] = None
    reasoning_effort: Annotated[Any, _of_chat("use reasoning.effort")] = None

    @property
    def input_items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []

    @property
    def asks_to_store(self) -> bool:
        return not self.no_store if self.store is None else self.store

    @property
    def only_fills_cache(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def includes(self, name: str) -> bool:
        return name in (self.include or ())


class Inputs(NamedTuple):
    """The items of a whole conversation, with none that only refers to a stored one."""

    inherited: list[Json]  # from the previous response
    own: list[Json]


class Translation(NamedTuple):
    job: Job
    toolbox: Toolbox
    tools: list[Json]  # those of the body's that are served


def translate(origin: Origin, body: ResponsesBody, inputs: Inputs, max_tokens: int | None = None) -> Translation:
    """`max_tokens` limits the output if the body does not."""
    _refuse_unsupported(body)
    notices = _notices(body)
    found = _read_items(inputs, notices)
    body.mark_breakpoints([part for _, item in found for part in parts_of(item)], notices)
    body.note_image_settings(origin, notices)
    toolbox = Toolbox(origin, notices)
    toolbox.add_to_prefix(body.tools or [], "tools")
    tools = list(toolbox.served)
    history = History(origin, toolbox, notices)
    messages = history.read(found)
    if body.instructions:
        messages.insert(0, chat.Message("system", (chat.Text(body.instructions),)))
    if not messages:
        raise InvalidRequestError("input: required; send text, or a list with at least one message")
    check_count("input", len(messages), MAX_MESSAGES, "messages")

    conversation = _conversation(body, messages, toolbox, history.effort)
    check_conversation(conversation)
    conversation = body.mark_end(origin, conversation, notices)
    has_logprobs = body.top_logprobs or body.includes("message.output_text.logprobs")
    job = _with_format(body, history.format, notices).to_job(
        origin,
        f"resp_{origin.id}",
        conversation,
        max_new_tokens=0 if body.only_fills_cache else first_given(body.max_output_tokens, body.max_tokens, max_tokens),
        top_logprobs=(body.top_logprobs or 0) if has_logprobs else None,
    )
    compare_with = body.prompt_cache_options.comparison_response_id if body.prompt_cache_options else None
    job = replace(job, conversation_key=body.conversation_key, compare_with=compare_with)
    return Translation(with_notices(job, notices), toolbox, tools)


def _notices(body: ResponsesBody) -> list[str]:
    notices: list[str] = []
    note_verbosity(body.text.verbosity if body.text else None, notices)
    if body.reasoning and body.reasoning.mode not in (None, "standard"):
        notices.append("reasoning.mode: this model has only one; reasoning.effort is what it takes")
    if body.multi_agent and body.multi_agent.enabled:
        notices.append("multi_agent: this server runs no subagents, so the model answered alone")
    return notices


def _refuse_unsupported(body: ResponsesBody) -> None:
    refuse_unsupported(body)
    if body.n not in (None, 1):
        raise InvalidRequestError("n: a response has one output; send a request for each, which will share the prompt")
    if body.reasoning:
        refuse_unsupported(body.reasoning)


def _read_items(inputs: Inputs, notices: list[str]) -> list[tuple[str, items.Item]]:
    check_count("input", len(inputs.inherited) + len(inputs.own), MAX_BLOCKS, "items")
    found = []
    for index, value in enumerate([*inputs.inherited, *inputs.own], -len(inputs.inherited)):
        path = f"input.{index}" if index >= 0 else f"previous_response_id.{index + len(inputs.inherited)}"
        item = items.read_item(value, path)
        if item is None:
            notices.append(f"items of the type {items.type_of(value)} were left out; this server cannot run that tool")
            continue
        if index < 0:
            _drop_markers(item)
        found.append((path, item))
    return found


def _drop_markers(item: items.Item) -> None:
    """Remove an inherited item's `cache_control`, since those of all earlier requests would be too many.

    A global one stays, because it decides under which owner the prefix is cached.
    """
    holders: list[items.Item | items.Part] = [item, *parts_of(item)]
    for holder in holders:
        if holder.cache_control and holder.cache_control.scope != "global":
            holder.cache_control = None


def _conversation(
    body: ResponsesBody, messages: list[chat.Message], toolbox: Toolbox, later_effort: str | None
) -> chat.Conversation:
    reasoning = body.reasoning or items.ReasoningSettings()
    effort = later_effort or reasoning.effort
    options = body.template_options(effort)
    if reasoning.context == "all_turns":
        options = _KEEP_THINKING | options
    elif reasoning.context == "current_turn":
        messages = _without_earlier_thinking(messages)
    conversation = chat.Conversation(
        messages=tuple(messages),
        tools=tuple(toolbox.tools.values()),
        template_options=options,
        effort=effort,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        thinking_budget=body.thinking_budget,
    )
    return _choose_tools(conversation, body.tool_choice or "auto", toolbox)


def _without_earlier_thinking(messages: list[chat.Message]) -> list[chat.Message]:
    start = max((index for index, message in enumerate(messages) if message.starts_turn), default=0)
    earlier = [
        replace(message, blocks=tuple(block for block in message.blocks if not isinstance(block, chat.Thinking)))
        for message in messages[:start]
    ]
    return earlier + messages[start:]


def _choose_tools(
    conversation: chat.Conversation, choice: Literal["auto", "none", "required"] | _ToolChoice, toolbox: Toolbox
) -> chat.Conversation:
    if isinstance(choice, str):
        return replace(conversation, tool_choice=choice)
    if choice.type == "allowed_tools":
        allowed = frozenset(toolbox.select(choice.tools or [], "tool_choice.tools"))
        if not allowed and choice.mode == "required":
            raise InvalidRequestError("tool_choice.tools: a call is required, but this server can offer none of these")
        return replace(conversation, tool_choice=(choice.mode or "auto") if allowed else "none", allowed_tools=allowed)
    if choice.type not in ("function", "custom"):
        raise InvalidRequestError(
            f"tool_choice.type: this server cannot run {choice.type[:64]}; force a function or a custom tool"
        )
    if not choice.name:
        raise InvalidRequestError("tool_choice.name: required; on this route it stands beside `type`")
    (name,) = toolbox.select([choice], "tool_choice.name")
    return replace(conversation, tool_choice="required", forced_tool=name)


def _with_format(body: ResponsesBody, later_format: items.TextFormat | None, notices: list[str]) -> ResponsesBody:
    """Put `text.format` where a chat completion has it."""
    format = later_format or (body.text.format if body.text else None)
    if format is None:
        return body
    if format.type == "json_schema" and format.schema is None:
        raise InvalidRequestError("text.format.schema: required when the type is 'json_schema'")
    if format.description:
        notices.append("text.format: the schema is enforced, but the model sees neither it nor its description")
    return replace(body, response_format=ResponseFormat(format.type, Schema(format.schema, format.strict)))
