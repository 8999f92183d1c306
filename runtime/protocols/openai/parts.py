"""The parts of a message's content, which chat completions and the Responses API write alike, and their reading.

A class has one `type` on the wire, so another name for the same part is an empty subclass.
"""

from typing import Any, ClassVar, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import asdict, replace

from runtime.prompt.conversation import Image, Text, ToolResult
from runtime.protocols.attachments import Attachment, stand_in
from runtime.protocols.caller import Origin
from runtime.protocols.images import as_block, read_image
from runtime.protocols.markers import CacheControl, to_marker

OpenAITTL: TypeAlias = Literal["30m", "12h"]


class _CacheBreakpoint(Struct):
    ttl: OpenAITTL | None = None


class ContentPart(Struct, tag_field="type", kw_only=True):
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: _CacheBreakpoint | None = None


class TextPart(ContentPart, tag="text"):
    text: str


class _InputText(TextPart, tag="input_text"):
    pass


class _Refusal(TextPart, tag="refusal", rename={"text": "refusal"}):
    text: str


class ImagePart(ContentPart, tag="input_image", kw_only=True):
    """Nothing in it is checked unless the model sees images."""

    image_url: Any = None  # a URL, or an object with `url`
    file_id: Any = None
    detail: Any = None
    source: Any = None  # this and the rest are how Anthropic, MCP, LangChain, transformers and Qwen write an image
    data: Any = None
    base64: Any = None
    image: Any = None
    url: Any = None
    min_pixels: Any = None
    max_pixels: Any = None

    @property
    def fields(self) -> dict[str, Any]:
        """As one flat object, for `read_image`."""
        given = self.image_url or self.source or self.data or self.base64 or self.image or self.url
        return asdict(self) | (given if isinstance(given, dict) else {"data": given})


class AttachedPart(ContentPart):
    """No model here can take it, so a line of text stands in for it."""

    attachment: ClassVar[Attachment]


class AudioPart(AttachedPart, tag="input_audio"):
    attachment = "audio"


SharedPart: TypeAlias = TextPart | _InputText | _Refusal | ImagePart | AudioPart  # each API adds its own


def read_part(
    origin: Origin, part: TextPart | ImagePart | AttachedPart, role: str, path: str, notices: list[str]
) -> Text | Image:
    marker = to_marker(origin, part.cache_control)
    if isinstance(part, TextPart):
        return Text(part.text, marker)
    if isinstance(part, ImagePart):
        return as_block(read_image(origin, part.fields, path, notices, role), marker)
    return Text(stand_in(part.attachment, notices), marker)


def as_result(call_id: str | None, blocks: list[Text | Image]) -> ToolResult:
    """A tool's result is one block, which takes the last marker in it."""
    content = tuple(block.text if isinstance(block, Text) else replace(block, marker=None) for block in blocks)
    marker = next((block.marker for block in reversed(blocks) if block.marker), None)
    return ToolResult(call_id or "", content, marker)
