"""The messages of a Messages body and their content blocks, as they come on the wire."""

import operator
from functools import reduce
from typing import Any, Literal, TypeAlias

from msgspec import Struct, defstruct

from runtime.protocols.anthropic.tools import ToolParam
from runtime.protocols.bodies import ShortName
from runtime.protocols.markers import CacheControl


class _Tagged(Struct, tag_field="type"):
    pass


class Block(_Tagged, kw_only=True):
    cache_control: CacheControl | None = None


class TextBlock(Block, tag="text"):
    text: str


class ImageBlock(Block, tag="image"):
    source: Any = None  # it is checked only if the model sees images
    transformations: Any = None


class UploadBlock(Block, tag="container_upload"):
    pass


class _Citations(Struct):
    enabled: bool | None = None


class DocumentSource(Struct):
    type: Literal["text", "content", "base64", "url", "file"]
    data: str | None = None
    content: str | list[TextBlock | ImageBlock] | None = None


class DocumentBlock(Block, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None


class SearchResultBlock(Block, tag="search_result"):
    content: list[TextBlock]
    source: str | None = None
    title: str | None = None
    citations: _Citations | None = None


class ThinkingBlock(Block, tag="thinking"):
    thinking: str = ""
    signature: str | None = None


class RedactedThinkingBlock(Block, tag="redacted_thinking"):
    pass


class ToolUseBlock(Block, tag="tool_use"):
    id: str
    name: ShortName
    input: Any


class ToolReferenceBlock(Block, tag="tool_reference"):
    tool_name: ShortName


Readable: TypeAlias = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ToolResultBlock(Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[Readable | ToolReferenceBlock] | None = None
    is_error: bool | None = None
    status: str | None = None


class NamedTool(_Tagged, tag="tool_reference"):
    name: ShortName


class DefinedTool(_Tagged, tag="tool_definition"):
    definition: ToolParam


class ToolAdditionBlock(Block, tag="tool_addition"):
    tool: NamedTool | DefinedTool


class ToolRemovalBlock(Block, tag="tool_removal"):
    tool: NamedTool


class CompactionBlock(Block, tag="compaction"):
    content: str | None = None  # with none, the compaction failed, and the block means nothing
    tool_changes: list[ToolAdditionBlock | ToolRemovalBlock] | None = None


class FallbackBlock(Block, tag="fallback"):
    """Says that another model took over here. It is no part of the prompt."""


class HostedToolBlock(Block, tag="server_tool_use"):
    """A call or a result of a hosted tool, in a conversation that began on the hosted API."""


_HOSTED_TOOL_TAGS = (
    "advisor_tool_result",
    "bash_code_execution_tool_result",
    "code_execution_tool_result",
    "mcp_tool_listing",
    "mcp_tool_result",
    "mcp_tool_use",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "web_fetch_tool_result",
    "web_search_tool_result",
)
# A class has only one tag, so each of these gets a subclass.
_OtherHostedToolBlock: Any = reduce(
    operator.or_, [defstruct(tag, [], bases=(HostedToolBlock,), tag=tag) for tag in _HOSTED_TOOL_TAGS]
)

_MessageBlock: TypeAlias = (
    Readable
    | UploadBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ToolAdditionBlock
    | ToolRemovalBlock
    | CompactionBlock
    | FallbackBlock
    | HostedToolBlock
    | _OtherHostedToolBlock
)


class _MessageOutputConfig(Struct):
    effort: str | None = None


class MessageParam(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_MessageBlock] | None = None  # a system message may only set the effort
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _MessageOutputConfig | None = None
