"""The body of `/v1/chat/completions`, and the job that it asks for."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt import conversation as chat
from runtime.protocols.bodies import MAX_MESSAGES, MAX_TOOLS, Count, ShortName, check_conversation, first_given
from runtime.protocols.caller import Origin
from runtime.protocols.markers import CacheControl, to_marker
from runtime.protocols.openai.chat_messages import ChatMessage, read_messages
from runtime.protocols.openai.chat_thinking import ThinkingBody
from runtime.protocols.openai.conversational import note_verbosity
from runtime.protocols.openai.prediction import Prediction
from runtime.protocols.sampling import with_notices
from runtime.protocols.unsupported import Refused, Unsupported, refuse_unsupported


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


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_ChatTool], Meta(max_length=MAX_TOOLS)]


class _ToolSubset(Struct, tag_field="type", tag="allowed_tools"):
    allowed_tools: _AllowedTools


class ChatBody(ThinkingBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[_ChatTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ForcedTool | _ToolSubset | None = None
    logprobs: bool | None = None
    prediction: Prediction | None = None
    continue_final_message: bool | None = None
    verbosity: str | None = None
    modalities: list[str] | None = None
    functions: Annotated[Any, Refused("use tools")] = None
    function_call: Any = None
    audio: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Annotated[Any, Refused(even_if_empty=True)] = None
    add_generation_prompt: bool | None = None  # this and the rest are vLLM's or SGLang's
    separate_reasoning: bool | None = None
    return_token_ids: bool | None = None
    prompt_logprobs: Count | None = None
    add_special_tokens: Any = None
    chat_template: Annotated[Any, Refused("start it with --chat-template")] = None
    documents: Annotated[Any, Refused("put them in chat_template_kwargs, or in a message")] = None
    echo: Any = None
    input_ids: Unsupported = None


def to_job(origin: Origin, body: ChatBody, max_tokens: int | None = None) -> Job:
    """`max_tokens` limits the output if the body does not."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs: needs logprobs to be true")
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidRequestError("prompt_logprobs: a stream has no place for them; ask without stream")
    num_tops = [(body.top_logprobs or 0) if body.logprobs else None, body.prompt_logprobs]
    notices = _notices(body)
    job = body.to_job(
        origin,
        body.reply_id(f"chatcmpl-{origin.id}"),
        _conversation(origin, body, notices),
        max_new_tokens=first_given(body.max_completion_tokens, body.max_tokens, max_tokens),
        top_logprobs=max((count for count in num_tops if count is not None), default=None),
        score_from=None if body.prompt_logprobs is None else 1,
    )
    return with_notices(replace(job, conversation_key=body.conversation_key), notices)


def _conversation(origin: Origin, body: ChatBody, notices: list[str]) -> chat.Conversation:
    _refuse_unsupported(body)
    body.mark_breakpoints([part for message in body.messages for part in message.parts], notices)
    body.note_image_settings(origin, notices)
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise InvalidRequestError("continue_final_message: the last message must be the assistant's")
    thinking = body.thinking_setting
    conversation = chat.Conversation(
        messages=read_messages(origin, body.messages, notices),
        tools=tuple(_tool(origin, tool) for tool in body.tools or ()),
        prefill=bool(body.continue_final_message),
        template_options=body.template_options(thinking.effort, thinking.is_on),
        effort=thinking.effort,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        thinking_budget=thinking.budget,
    )
    check_conversation(conversation)
    return body.mark_end(origin, _with_tool_choice(conversation, body), notices)


def _with_tool_choice(conversation: chat.Conversation, body: ChatBody) -> chat.Conversation:
    choice = body.tool_choice or "auto"
    if isinstance(choice, str):
        return replace(conversation, tool_choice=choice)
    if isinstance(choice, _ForcedTool):
        return replace(conversation, tool_choice="required", forced_tool=choice.function.name)
    names = frozenset(tool.function.name for tool in choice.allowed_tools.tools)
    if unknown := names - {tool.name for tool in conversation.tools}:
        raise InvalidRequestError(f"tool_choice.allowed_tools: {min(unknown)!r} is not in `tools`")
    return replace(conversation, tool_choice=choice.allowed_tools.mode, allowed_tools=names)


def _notices(body: ChatBody) -> list[str]:
    notices: list[str] = []
    note_verbosity(body.verbosity, notices)
    wanted = body.response_format.json_schema if body.response_format else None
    if wanted and wanted.description:
        notices.append("response_format: the schema is enforced, but the model sees neither it nor its description")
    if body.separate_reasoning is False:
        notices.append("separate_reasoning: reasoning is always in reasoning_content, and never in content")
    return notices


def _refuse_unsupported(body: ChatBody) -> None:
    refuse_unsupported(body)
    if body.function_call not in ("auto", "none"):  # with no functions, these two say nothing
        Refused("use tool_choice").check("function_call", body.function_call)
    if "audio" in (body.modalities or ()):
        raise InvalidRequestError("modalities: this server writes no audio; ask for text alone")
    if body.messages[-1].role == "assistant":  # only such a message would be echoed
        Refused().check("echo", body.echo)
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise InvalidRequestError("add_generation_prompt: false is supported only with continue_final_message")


def _tool(origin: Origin, tool: _ChatTool) -> chat.Tool:
    function = tool.function
    return chat.Tool(
        function.name,
        function.description,
        {"type": "object", "properties": {}} if function.parameters is None else function.parameters,
        strict=bool(function.strict),
        marker=to_marker(origin, tool.cache_control or function.cache_control),
    )
