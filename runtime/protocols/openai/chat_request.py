"""The body of `/v1/chat/completions`, and the conversation in it.

A marker is either Anthropic's `cache_control`, in the four places where LiteLLM forwards it, or OpenAI's
`prompt_cache_breakpoint`. Both of OpenAI's TTLs are served as one hour.
"""

from contextlib import suppress
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from radix.contract.billing import MAX_BREAKPOINTS
from runtime.errors import InvalidRequestError
from runtime.prompt import conversation as chat
from runtime.protocols.bodies import (
    MAX_BLOCKS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    ShortName,
    check_conversation,
    check_count,
    check_inner_json,
    decode,
    is_given,
    refuse_fields,
)
from runtime.protocols.caller import Origin
from runtime.protocols.markers import CacheControl, mark_end, mark_last, to_marker
from runtime.protocols.openai.common import OpenAIBody

_OpenAITTL: TypeAlias = Literal["30m", "12h"]

_ONE_HOUR = CacheControl("ephemeral", "1h")


class _CacheBreakpoint(Struct):
    ttl: _OpenAITTL | None = None


class _CacheOptions(Struct):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: _OpenAITTL | None = None


class _ContentPart(Struct, tag_field="type", kw_only=True):
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: _CacheBreakpoint | None = None


class _TextPart(_ContentPart, tag="text"):
    text: str


class _RefusalPart(_ContentPart, tag="refusal", rename={"text": "refusal"}):
    text: str


class _FunctionCall(Struct):
    name: ShortName
    arguments: str | dict[str, Any] | None = None


class _ChatToolCall(Struct, kw_only=True):
    id: str | None = None
    function: _FunctionCall
    cache_control: CacheControl | None = None


class _ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart | _RefusalPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # as text, it is vLLM's name for reasoning_content
    function_call: Any = None
    tool_calls: list[_ChatToolCall] | None = None
    tool_call_id: str | None = None
    cache_control: CacheControl | None = None

    @property
    def parts(self) -> list[_TextPart | _RefusalPart]:
        if isinstance(self.content, str):
            return [_TextPart(self.content)]
        if not self.content and self.refusal:
            return [_TextPart(self.refusal)]
        return self.content or []


class _Function(Struct):
    name: ShortName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None


class _ChatTool(Struct, tag_field="type", tag="function"):
    function: _Function
    cache_control: CacheControl | None = None


class _ForcedTool(Struct, tag_field="type", tag="function"):
    function: _Function


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[_ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[_ChatTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ForcedTool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    cache_control: CacheControl | None = None
    prompt_cache_options: _CacheOptions | None = None
    functions: Any = None
    audio: Any = None
    moderation: Any = None
    web_search_options: Any = None
    add_generation_prompt: bool | None = None  # this and the rest are vLLM's or SGLang's
    add_special_tokens: Any = None
    chat_template: Any = None
    documents: Any = None
    echo: Any = None
    input_ids: Any = None

    @property
    def breakpoints(self) -> list[_ContentPart]:
        return [part for message in self.messages for part in message.parts if part.prompt_cache_breakpoint]

    @property
    def notices(self) -> tuple[str, ...]:
        settings = [self.prompt_cache_options, *(part.prompt_cache_breakpoint for part in self.breakpoints)]
        if any(each and each.ttl == "12h" for each in settings):
            return ("a ttl of 12h was served as 1h, which is the longest that this server keeps; a read renews it",)
        return ()


def to_conversation(origin: Origin, body: ChatBody) -> chat.Conversation:
    _refuse_unsupported(body)
    calls = [call.function for message in body.messages for call in message.tool_calls or ()]
    check_count("messages", len(calls), MAX_BLOCKS, "blocks")
    check_inner_json([call.arguments for call in calls if isinstance(call.arguments, str)], "the calls' arguments")
    options = body.prompt_cache_options
    is_implicit = options is not None and options.mode != "explicit"  # then the prompt's end is a breakpoint too
    # Too many breakpoints are no error on this API. The latest ones are written.
    num_explicit = MAX_BREAKPOINTS - 1 if is_implicit else MAX_BREAKPOINTS
    for part in body.breakpoints[-num_explicit:]:
        part.cache_control = part.cache_control or _ONE_HOUR
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise InvalidRequestError("continue_final_message: the last message must be the assistant's")
    thinking = {} if body.reasoning_effort is None else {"enable_thinking": body.reasoning_effort != "none"}
    choice = body.tool_choice or "auto"
    conversation = chat.Conversation(
        messages=tuple(_message(origin, message) for message in body.messages),
        tools=tuple(_tool(origin, tool) for tool in body.tools or ()),
        prefill=bool(body.continue_final_message),
        template_options=thinking | (body.chat_template_kwargs or {}),
        effort=body.reasoning_effort,
        tool_choice="required" if isinstance(choice, _ForcedTool) else choice,
        forced_tool=choice.function.name if isinstance(choice, _ForcedTool) else None,
        parallel_tool_calls=body.parallel_tool_calls is not False,
    )
    check_conversation(conversation)
    end_control = body.cache_control
    if is_implicit and not end_control:
        end_control = _ONE_HOUR
    return mark_end(conversation, to_marker(origin, end_control))


def _refuse_unsupported(body: ChatBody) -> None:
    refuse_fields(body, "functions", "audio", "moderation", "input_ids")
    if body.messages[-1].role == "assistant":  # only such a message would be echoed
        refuse_fields(body, "echo")
    refuse_fields(body, "chat_template", advice="start it with --chat-template")
    refuse_fields(body, "documents", advice="put them in chat_template_kwargs, or in a message")
    if body.web_search_options is not None:  # even an empty object asks for a search
        raise InvalidRequestError("web_search_options: not supported by this server; leave it out")
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise InvalidRequestError("add_generation_prompt: false is supported only with continue_final_message")
    for index, message in enumerate(body.messages):
        if is_given(message.function_call):
            raise InvalidRequestError(f"messages.{index}.function_call: not supported by this server; use tool_calls")


def _message(origin: Origin, message: _ChatMessage) -> chat.Message:
    blocks: list[chat.ContentBlock]
    role: Literal["system", "user", "assistant"]
    if message.role == "tool":
        control = next((part.cache_control for part in reversed(message.parts) if part.cache_control), None)
        texts = tuple(part.text for part in message.parts)
        role = "user"
        blocks = [chat.ToolResult(message.tool_call_id or "", texts, to_marker(origin, control))]
    else:
        role = "system" if message.role == "developer" else message.role
        blocks = [chat.Text(part.text, to_marker(origin, part.cache_control)) for part in message.parts]
    if role == "assistant":
        reasoning = message.reasoning_content or message.reasoning
        if reasoning and isinstance(reasoning, str):
            blocks.insert(0, chat.Thinking(reasoning))
        blocks += [_tool_call(origin, each) for each in message.tool_calls or ()]
    result = chat.Message(role, tuple(blocks))
    if marker := to_marker(origin, message.cache_control):
        return mark_last(result, marker) or result
    return result


def _tool_call(origin: Origin, tool_call: _ChatToolCall) -> chat.ToolCall:
    arguments = tool_call.function.arguments or {}
    if isinstance(arguments, str):
        # The history may hold a call that was cut short. Its arguments are not JSON, and stay text.
        with suppress(InvalidRequestError):
            arguments = decode(arguments.encode(), dict[str, Any])
    marker = to_marker(origin, tool_call.cache_control)
    return chat.ToolCall(tool_call.id or "", tool_call.function.name, arguments, marker)


def _tool(origin: Origin, tool: _ChatTool) -> chat.Tool:
    function = tool.function
    return chat.Tool(
        function.name,
        function.description,
        {"type": "object", "properties": {}} if function.parameters is None else function.parameters,
        strict=bool(function.strict),
        marker=to_marker(origin, tool.cache_control or function.cache_control),
    )
