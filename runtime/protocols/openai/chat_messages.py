"""The messages of a chat completion, as they come on the wire, and their reading."""

from typing import Any, ClassVar, Literal, TypeAlias

from msgspec import Struct

from runtime.errors import InvalidRequestError
from runtime.prompt import conversation as chat
from runtime.protocols.attachments import Attachment, stand_in
from runtime.protocols.bodies import MAX_BLOCKS, ShortName, check_count, check_inner_json, decode_arguments
from runtime.protocols.caller import Origin
from runtime.protocols.images import as_block, read_image
from runtime.protocols.markers import CacheControl, mark_last, to_marker
from runtime.protocols.openai.conversational import ContentPart, ImagePart
from runtime.protocols.unsupported import is_given


class _TextPart(ContentPart, tag="text"):
    text: str


class _RefusalPart(ContentPart, tag="refusal", rename={"text": "refusal"}):
    text: str


class _ImagePart(ImagePart, tag="image_url"):
    pass


class _BareImagePart(_ImagePart, tag="image"):  # this and the next two come from tools, through agent frameworks
    pass


class _InputImagePart(_ImagePart, tag="input_image"):
    pass


class _InputTextPart(_TextPart, tag="input_text"):
    pass


class _ThinkingPart(ContentPart, tag="thinking"):  # vLLM's and SGLang's
    thinking: str


class _AudioPart(ContentPart, tag="input_audio"):
    attachment: ClassVar[Attachment] = "audio"


class _LinkedAudioPart(ContentPart, tag="audio_url"):  # this and the next are vLLM's and SGLang's
    attachment: ClassVar[Attachment] = "audio"


class _VideoPart(ContentPart, tag="video_url"):
    attachment: ClassVar[Attachment] = "video"


class _FilePart(ContentPart, tag="file"):
    attachment: ClassVar[Attachment] = "file"


_AnyImage: TypeAlias = _ImagePart | _BareImagePart | _InputImagePart
_Attached: TypeAlias = _AnyImage | _AudioPart | _LinkedAudioPart | _VideoPart | _FilePart
_Part: TypeAlias = _TextPart | _InputTextPart | _RefusalPart | _Attached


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
            return [_TextPart(self.content)]
        if self.content:
            return [part for part in self.content if not isinstance(part, _ThinkingPart)]
        if self.refusal:
            return [_TextPart(self.refusal)]
        return [_AudioPart()] if is_given(self.audio) else []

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
    parts = message.parts
    contents = [
        _content(origin, part, message.role, f"{path}.content.{number}", notices) for number, part in enumerate(parts)
    ]
    markers = [to_marker(origin, part.cache_control) for part in parts]
    blocks: list[chat.ContentBlock]
    role: Literal["system", "user", "assistant"]
    if message.role == "tool":
        role = "user"
        last_marker = next(filter(None, reversed(markers)), None)
        blocks = [chat.ToolResult(message.tool_call_id or "", tuple(contents), last_marker)]
    else:
        role = "system" if message.role == "developer" else message.role
        blocks = list(map(as_block, contents, markers))
    if role == "assistant":
        reasoning = message.reasoning_content or "".join(message.thought_parts) or message.reasoning
        if reasoning and isinstance(reasoning, str):
            blocks.insert(0, chat.Thinking(reasoning))
        calls = enumerate(message.tool_calls or ())
        blocks += [_tool_call(origin, call, f"{path}.tool_calls.{index}") for index, call in calls]
    result = chat.Message(role, tuple(blocks))
    if marker := to_marker(origin, message.cache_control):
        return mark_last(result, marker) or result
    return result


def _content(origin: Origin, part: _Part, role: str, path: str, notices: list[str]) -> str | chat.Image:
    if isinstance(part, ImagePart):
        return read_image(origin, part.fields, path, notices, "user" if role == "tool" else role)
    return part.text if isinstance(part, _TextPart | _RefusalPart) else stand_in(part.attachment, notices)


def _tool_call(origin: Origin, tool_call: _ChatToolCall, path: str) -> chat.ToolCall:
    if tool_call.function is None:
        raise InvalidRequestError(f"{path}.function: required; custom tools are served only by /v1/responses")
    arguments = tool_call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = decode_arguments(arguments)
    marker = to_marker(origin, tool_call.cache_control)
    return chat.ToolCall(tool_call.id or "", tool_call.function.name, arguments, marker)
