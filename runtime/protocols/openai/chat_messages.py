"""The messages of a chat completion, as they come on the wire, and their reading."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from runtime.errors import InvalidRequestError
from runtime.prompt import conversation as chat
from runtime.protocols.bodies import MAX_BLOCKS, ShortName, check_count, check_inner_json, decode_arguments
from runtime.protocols.caller import Origin
from runtime.protocols.markers import CacheControl, mark_message, to_marker
from runtime.protocols.openai.parts import (
    AttachedPart,
    AudioPart,
    ContentPart,
    ImagePart,
    SharedPart,
    TextPart,
    as_result,
    read_part,
)
from runtime.protocols.unsupported import is_given

_ROLES: dict[str, chat.Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "tool": "user",
    "assistant": "assistant",
}


class _ImageUrl(ImagePart, tag="image_url"):
    pass


class _BareImage(ImagePart, tag="image"):  # it comes from tools, through agent frameworks
    pass


class _File(AttachedPart, tag="file"):
    attachment = "file"


class _AudioUrl(AttachedPart, tag="audio_url"):  # this and the next two are vLLM's and SGLang's
    attachment = "audio"


class _VideoUrl(AttachedPart, tag="video_url"):
    attachment = "video"


class _ThinkingPart(ContentPart, tag="thinking"):
    thinking: str


_Part: TypeAlias = SharedPart | _ImageUrl | _BareImage | _File | _AudioUrl | _VideoUrl


class _FunctionCall(Struct):
    name: ShortName
    arguments: str | dict[str, Any] | None = None


class _ChatToolCall(Struct, kw_only=True):
    id: str | None = None
    function: _FunctionCall | None = None  # a call of another type has none
    cache_control: CacheControl | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part | _ThinkingPart] | None = None
    name: Any = None
    refusal: str | None = None
    audio: Any = None  # names a spoken reply
    images: Any = None  # where Ollama's clients put them
    reasoning_content: str | None = None
    reasoning: Any = None  # as text, it is vLLM's name for reasoning_content
    function_call: Any = None
    tool_calls: list[_ChatToolCall] | None = None
    tool_call_id: str | None = None
    cache_control: CacheControl | None = None

    @property
    def parts(self) -> list[_Part]:
        if isinstance(self.content, str) and (self.content or not self.refusal):
            return [TextPart(self.content)]
        if self.content:
            return [part for part in self.content if not isinstance(part, _ThinkingPart)]
        if self.refusal:
            return [TextPart(self.refusal)]
        return [AudioPart()] if is_given(self.audio) else []

    @property
    def thought_parts(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.thinking for part in parts if isinstance(part, _ThinkingPart)]


def read_messages(origin: Origin, messages: list[ChatMessage], notices: list[str]) -> tuple[chat.Message, ...]:
    calls = [call.function for message in messages for call in message.tool_calls or () if call.function]
    check_count("messages", len(calls), MAX_BLOCKS, "blocks")
    check_inner_json([call.arguments for call in calls if isinstance(call.arguments, str)], "the calls' arguments")
    if any(message.name and message.role != "tool" for message in messages):  # a result's name is that of its call
        notices.append("a message's name is not shown to the model; put it in the text if it matters")
    if any(message.images for message in messages):
        notices.append("a message's `images` are not shown to the model; send each as an image_url part of its content")
    return tuple(_message(origin, message, f"messages.{index}", notices) for index, message in enumerate(messages))


def _message(origin: Origin, message: ChatMessage, path: str, notices: list[str]) -> chat.Message:
    if is_given(message.function_call) and not message.tool_calls:  # beside those, it only repeats the first
        raise InvalidRequestError(f"{path}.function_call: not supported by this server; use tool_calls")
    if message.thought_parts and message.role != "assistant":
        raise InvalidRequestError(f"{path}.content: only the assistant's messages can hold thinking")
    role = _ROLES[message.role]
    parts = enumerate(message.parts)
    content = [read_part(origin, part, role, f"{path}.content.{number}", notices) for number, part in parts]
    blocks: list[chat.ContentBlock] = [*content]
    if message.role == "tool":
        blocks = [as_result(message.tool_call_id, content)]
    if role == "assistant":
        reasoning = message.reasoning_content or "".join(message.thought_parts) or message.reasoning
        if reasoning and isinstance(reasoning, str):
            blocks.insert(0, chat.Thinking(reasoning))
        calls = enumerate(message.tool_calls or ())
        blocks += [_tool_call(origin, call, f"{path}.tool_calls.{index}") for index, call in calls]
    return mark_message(origin, chat.Message(role, tuple(blocks)), message.cache_control)


def _tool_call(origin: Origin, tool_call: _ChatToolCall, path: str) -> chat.ToolCall:
    if tool_call.function is None:
        raise InvalidRequestError(f"{path}.function: required; custom tools are served only by /v1/responses")
    arguments = tool_call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = decode_arguments(arguments)
    marker = to_marker(origin, tool_call.cache_control)
    return chat.ToolCall(tool_call.id or "", tool_call.function.name, arguments, marker)
