"""The body of `/v1/messages`, and the job that it asks for.

Bodies that mean the same make the same conversation: a string is one text block, and neither the attribution block
nor any field that is unknown here leaves a trace in it.
"""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from runtime.errors import InvalidRequestError
from runtime.front.job import Job
from runtime.prompt import conversation as chat
from runtime.protocols.anthropic.signatures import unseal
from runtime.protocols.bodies import MAX_MESSAGES, MAX_TOOLS, Count, Name, check_conversation
from runtime.protocols.call import Call
from runtime.protocols.fields import Sampling
from runtime.protocols.markers import CacheControl, mark_end, to_marker

# Claude Code opens its system prompt with this and a fingerprint, which would keep conversations from sharing.
_ATTRIBUTION = "x-anthropic-billing-header:"


class _Block(Struct, tag_field="type", kw_only=True):
    cache_control: CacheControl | None = None


class _Text(_Block, tag="text"):
    text: str


class _Thinking(_Block, tag="thinking"):
    thinking: str = ""
    signature: str | None = None


class _RedactedThinking(_Block, tag="redacted_thinking"):
    pass


class _ToolUse(_Block, tag="tool_use"):
    id: str
    name: Name
    input: Any


class _ToolReference(_Block, tag="tool_reference"):
    tool_name: Name


class _ToolResult(_Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _ToolReference] | None = None


_Content: TypeAlias = _Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Content]


class _Tool(Struct, kw_only=True):
    type: str | None = None
    name: Name = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    cache_control: CacheControl | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingMode(Struct):
    type: str
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None


class _Diagnostics(Struct):
    previous_message_id: Name | None = None


class MessagesBody(Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Count | None = None  # needed to run, but not to count or probe
    system: str | list[_Text] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingMode | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the beta's spelling of output_config.format
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool | None = None
    cache_control: CacheControl | None = None
    diagnostics: _Diagnostics | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    no_store: bool | None = None

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"


def to_job(call: Call, body: MessagesBody) -> Job:
    output_format = (body.output_config and body.output_config.format) or body.output_format
    sampling = Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        stop=body.stop_sequences,
        ignore_eos=body.ignore_eos,
        json_schema=output_format.schema if output_format else None,
    )
    return sampling.job(
        call,
        f"msg_{call.id}",
        _conversation(call, body),
        seed=body.seed,
        cache_salt=body.cache_salt,
        no_store=body.no_store,
        compare_with=body.diagnostics.previous_message_id if body.diagnostics else None,
        max_new_tokens=body.max_tokens,
    )


def _conversation(call: Call, body: MessagesBody) -> chat.Conversation:
    messages = [_message(call, message, f"messages.{index}") for index, message in enumerate(body.messages)]
    if system := _system(call, body.system or []):
        messages.insert(0, chat.Message("system", system))
    choice = body.tool_choice or _ToolChoice()
    if choice.type == "tool" and not choice.name:
        raise InvalidRequestError("tool_choice.name: required when the type is 'tool'")
    conversation = chat.Conversation(
        messages=tuple(messages),
        tools=tuple(_tool(call, tool, f"tools.{index}") for index, tool in enumerate(body.tools or ())),
        tools_first=call.service.config.prompt_order == "tools-first",
        prefill=messages[-1].role == "assistant",
        template_options={"enable_thinking": body.thinking is not None and body.thinking.type != "disabled"},
        tool_choice="required" if choice.type in ("any", "tool") else "none" if choice.type == "none" else "auto",
        forced_tool=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
    )
    check_conversation(conversation)
    return mark_end(conversation, to_marker(call, body.cache_control))


def _system(call: Call, system: str | list[_Text]) -> tuple[chat.Text, ...]:
    """The attribution block is left empty, which renders as nothing and keeps the paths in diagnostics true."""
    blocks = []
    for block in [_Text(system)] if isinstance(system, str) else system:
        text, marker = block.text, to_marker(call, block.cache_control)
        if text.startswith(_ATTRIBUTION):
            text = text.partition("\n")[2].lstrip("\n")  # a proxy may have joined the blocks
            marker = marker if text else None
        blocks.append(chat.Text(text, marker))
    return tuple(blocks) if any(block.text or block.marker for block in blocks) else ()


def _message(call: Call, message: _Message, path: str) -> chat.Message:
    content = [_Text(message.content)] if isinstance(message.content, str) else message.content
    blocks = [_block(call, block, message.role, f"{path}.content.{index}") for index, block in enumerate(content)]
    return chat.Message(message.role, tuple(blocks))


def _block(call: Call, block: _Content, role: str, path: str) -> chat.Block:
    marker = to_marker(call, block.cache_control)
    match block:
        case _Text("") if role == "system":  # agents mark their newest one even when it has nothing to say
            return chat.Text("")
        case _Text(text):
            return chat.Text(text, marker)
        case _ToolUse():
            return chat.ToolCall(block.id, block.name, block.input, marker)
        case _ToolResult():
            parts = [_Text(block.content)] if isinstance(block.content, str) else block.content or []
            inner = next((part.cache_control for part in reversed(parts) if part.cache_control), None)
            content = [part.text if isinstance(part, _Text) else chat.ToolReference(part.tool_name) for part in parts]
            return chat.ToolResult(block.tool_use_id, tuple(content), marker or to_marker(call, inner))
    if marker:
        raise InvalidRequestError(f"{path}: cache_control cannot be set for thinking blocks")
    return chat.Thinking(block.thinking or unseal(block.signature or "") if isinstance(block, _Thinking) else "")


def _tool(call: Call, tool: _Tool, path: str) -> chat.Tool:
    if tool.type not in (None, "custom"):
        raise InvalidRequestError(
            f"{path}.type: {tool.type[:64]!r} is built into the hosted API, and not into this server; "
            "send a custom tool with an input_schema"
        )
    if not tool.name or tool.input_schema is None:
        raise InvalidRequestError(f"{path}: a tool needs a name and an input_schema")
    marker = to_marker(call, tool.cache_control)
    return chat.Tool(
        tool.name, tool.description, tool.input_schema, bool(tool.defer_loading), bool(tool.strict), marker
    )
