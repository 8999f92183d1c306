"""The items of a request's `input`. Each is converted alone, because a message may come without its `type`."""

from typing import Any, Literal, TypeAlias, get_args

from msgspec import Struct

from runtime.errors import InvalidRequestError
from runtime.protocols.bodies import ShortName, convert
from runtime.protocols.call import Json
from runtime.protocols.markers import CacheControl
from runtime.protocols.openai.parts import AttachedPart, SharedPart, TextPart
from runtime.protocols.unsupported import Unsupported


class _OutputText(TextPart, tag="output_text"):
    pass


class _AgentText(TextPart, tag="encrypted_content", rename={"text": "encrypted_content"}):
    """Codex passes on a call's argument in this, and takes it that the server has encrypted it. This one has not."""

    text: str


class _File(AttachedPart, tag="input_file"):
    attachment = "file"


class _Video(AttachedPart, tag="input_video_reference"):
    attachment = "video"


Part: TypeAlias = SharedPart | _OutputText | _AgentText | _File | _Video


class _Item(Struct, tag_field="type", kw_only=True):
    id: str | None = None
    cache_control: CacheControl | None = None


class Message(_Item, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part] | None = None


class AgentMessage(_Item, tag="agent_message"):
    """From one agent to another."""

    content: list[Part]
    author: str | None = None
    recipient: str | None = None


class _Thought(Struct):
    text: str


class Reasoning(_Item, tag="reasoning"):
    content: list[_Thought] | None = None
    encrypted_content: str | None = None
    summary: list[_Thought] | None = None


class FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: ShortName
    arguments: str
    namespace: str | None = None


class CustomCall(_Item, tag="custom_tool_call"):
    call_id: str
    name: ShortName
    input: str
    namespace: str | None = None


class CallOutput(_Item, tag="function_call_output"):
    output: str | list[Part]
    call_id: str | None = None


class _CustomCallOutput(CallOutput, tag="custom_tool_call_output"):
    pass


class SearchCall(_Item, tag="tool_search_call"):
    arguments: Any
    call_id: str | None = None  # only a search that the client ran has one


class SearchOutput(_Item, tag="tool_search_output"):
    tools: list[Json]
    call_id: str | None = None


class AdditionalTools(_Item, tag="additional_tools"):
    tools: list[Json]


class ToolSelector(Struct, omit_defaults=True):
    """Names a tool, or all those of a namespace."""

    type: ShortName
    name: ShortName | None = None
    namespace: ShortName | None = None


class ToolEntry(Struct):
    definition: Json | None = None
    reference: ToolSelector | None = None


class ToolUpdate(Struct):
    add: list[ToolEntry] | None = None
    remove: list[ToolSelector] | None = None
    replace: list[ToolEntry] | None = None


class ReasoningSettings(Struct, omit_defaults=True):
    effort: ShortName | None = None
    summary: ShortName | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: ShortName | None = None
    experimental: Unsupported = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: ShortName | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextSettings(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: ShortName | None = None


class ConfigurationUpdate(_Item, tag="configuration_update"):
    reasoning: ReasoningSettings | None = None
    text: TextSettings | None = None
    tools: ToolUpdate | None = None


class TimeReminder(_Item, tag="current_time_reminder"):
    current_time: str


Item: TypeAlias = (
    Message
    | AgentMessage
    | Reasoning
    | FunctionCall
    | CustomCall
    | CallOutput
    | _CustomCallOutput
    | SearchCall
    | SearchOutput
    | AdditionalTools
    | ConfigurationUpdate
    | TimeReminder
)

_TYPES = {kind.__struct_config__.tag: kind for kind in get_args(Item)}
_NO_COMPACTION = "this server neither writes nor reads compacted history; send the messages, or a summary as text"
_REFUSED = {
    "compaction": _NO_COMPACTION,
    "compaction_trigger": _NO_COMPACTION,
    "item_reference": "only a running server can look it up; put the item itself in its place",
}


def type_of(value: Json) -> str:
    if given := value.get("type"):
        return str(given)[:64]
    return "item_reference" if "id" in value and "role" not in value else "message"


def read_item(value: Json, path: str) -> Item | None:
    """None for what a hosted tool has left in the history."""
    name = type_of(value)
    if name in _TYPES:
        item: Item = convert(value | {"type": name}, _TYPES[name], path)
        is_hosted_search = isinstance(item, SearchCall | SearchOutput) and not item.call_id
        return None if is_hosted_search else item
    if name.endswith(("_call", "_call_output")) or name.startswith(("mcp_", "program")) or name == "reasoning_deadline":
        return None
    raise InvalidRequestError(f"{path}.type: {name!r} is not supported; {_REFUSED.get(name, 'leave the item out')}")
