"""Reads the messages of a Messages body. Whatever the model can only be told about becomes text.

A block that adds nothing to the prompt is emptied but not removed, so the paths in diagnostics match the caller's.
Only a document with images in it becomes several blocks.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from runtime.errors import InvalidRequestError
from runtime.prompt import conversation as chat
from runtime.protocols.anthropic import blocks as wire
from runtime.protocols.anthropic.tools import Toolbox
from runtime.protocols.attachments import stand_in
from runtime.protocols.caller import Origin
from runtime.protocols.images import as_block, note_size_setting, read_image
from runtime.protocols.markers import CacheControl, to_marker
from runtime.protocols.signatures import unseal

# Claude Code opens its system prompt with this and a fingerprint. Left in, it would make every prefix unique.
_ATTRIBUTION = "x-anthropic-billing-header:"

# The codec checks the roles of the other blocks. It could not call these by their names.
_ONLY_ROLE = {
    wire.RedactedThinkingBlock: "assistant",
    wire.ToolAdditionBlock: "system",
    wire.ToolRemovalBlock: "system",
}

_STILL_RUNNING = "[The call is still running, and will have more results.]"
_HOSTED_TOOL = "[A hosted tool was used here. Its record is not available.]"
_NOTHING = chat.Text("")


class ContentReader:
    def __init__(self, origin: Origin, toolbox: Toolbox, notices: list[str]) -> None:
        self._origin = origin
        self._toolbox = toolbox
        self._notices = notices

    def system(self, system: str | list[wire.TextBlock] | None) -> list[chat.Message]:
        """The system prompt as a message, if it has anything but the attribution block."""
        blocks = []
        for block in _listed(system):
            text = block.text
            marker = self._marker(block)
            if text.startswith(_ATTRIBUTION):
                text = text.partition("\n")[2].lstrip("\n")  # a proxy may have joined it with the next block
                if not text:
                    marker = None
            blocks.append(chat.Text(text, marker))
        if not any(block.text or block.marker for block in blocks):
            return []
        return [chat.Message("system", tuple(blocks))]

    def messages(self, params: Sequence[wire.MessageParam]) -> list[chat.Message]:
        last_user = max((index for index, param in enumerate(params) if param.role == "user"), default=0)
        messages: list[chat.Message] = []
        for index, param in enumerate(params):
            if param.content is None and param.output_config is None:
                raise InvalidRequestError(f"messages.{index}.content: required")
            is_cleared = param.role == "system" and param.clear_at == "next_user_message" and index < last_user
            has_summary = False
            blocks: list[chat.ContentBlock] = []
            for number, block in enumerate(_listed(param.content)):
                path = f"messages.{index}.content.{number}"
                if isinstance(block, wire.CompactionBlock) and block.content:  # it stands for all that is before it
                    messages = self._summary(block, path)
                    blocks = []
                    has_summary = True
                elif is_cleared and isinstance(block, wire.TextBlock):
                    blocks.append(_NOTHING)
                elif isinstance(block, wire.ImageBlock | wire.DocumentBlock):
                    *first, last = self._pieces(block, param.role, path)
                    blocks += [*(as_block(piece, None) for piece in first), as_block(last, self._marker(block))]
                elif not isinstance(block, wire.FallbackBlock):
                    blocks.append(self._block(block, param.role, path))
            if blocks or not has_summary:
                messages.append(chat.Message(param.role, tuple(blocks)))
        return messages

    def _summary(self, block: wire.CompactionBlock, path: str) -> list[chat.Message]:
        text = _element("summary_of_earlier_messages", block.content or "")
        messages = [chat.Message("user", (chat.Text(text, self._marker(block)),))]
        changes = enumerate(block.tool_changes or ())
        if blocks := [self._tool_change(change, f"{path}.tool_changes.{number}") for number, change in changes]:
            messages.append(chat.Message("system", tuple(blocks)))
        return messages

    def _block(self, block: wire.Block, role: str, path: str) -> chat.ContentBlock:
        if _ONLY_ROLE.get(type(block), role) != role:
            raise InvalidRequestError(f"{path}: a {role} message cannot hold a {block.__struct_config__.tag} block")
        marker = self._marker(block)
        match block:
            case wire.TextBlock("") if role == "system":
                return _NOTHING  # agents mark their newest system message even when it is empty; drop that marker
            case wire.CompactionBlock():
                return _NOTHING
            case wire.ThinkingBlock() | wire.RedactedThinkingBlock() if marker:
                raise InvalidRequestError(f"{path}: cache_control cannot be set for thinking blocks")
            case wire.ThinkingBlock():
                return chat.Thinking(block.thinking or unseal(block.signature or ""))
            case wire.RedactedThinkingBlock():
                return chat.Thinking("")
            case wire.ToolUseBlock():
                return chat.ToolCall(block.id, block.name, block.input, marker)
            case wire.ToolResultBlock():
                return self._tool_result(block, marker, path)
            case wire.ToolAdditionBlock() | wire.ToolRemovalBlock():
                return self._tool_change(block, path)
        return chat.Text(self._text(block), marker)

    def _tool_result(self, block: wire.ToolResultBlock, marker: chat.Marker | None, path: str) -> chat.ToolResult:
        content: list[str | chat.Image | chat.ToolReference] = []
        for number, part in enumerate(_parts(block)):
            if isinstance(part, wire.ToolReferenceBlock):
                content.append(chat.ToolReference(part.tool_name))
            else:
                content += self._pieces(part, "user", f"{path}.content.{number}")
        if block.status == "running":
            content.append(_STILL_RUNNING)
        is_error = bool(block.is_error) or block.status in ("failed", "error")  # the latter is Bedrock's word
        return chat.ToolResult(block.tool_use_id, tuple(content), marker, is_error)

    def _tool_change(self, block: wire.ToolAdditionBlock | wire.ToolRemovalBlock, path: str) -> chat.ContentBlock:
        if isinstance(block.tool, wire.DefinedTool):
            name = self._toolbox.define(block.tool.definition, f"{path}.tool.definition")
            control = block.cache_control or block.tool.definition.cache_control
        else:
            name = self._toolbox.find(block.tool.name, f"{path}.tool.name")
            control = block.cache_control
        if name is None:
            return _NOTHING
        return chat.ToolChange(name, isinstance(block, wire.ToolRemovalBlock), to_marker(self._origin, control))

    def _pieces(self, block: wire.Block, role: str, path: str) -> list[str | chat.Image]:
        """What the model is shown of a block that may be an image, or hold some."""
        if isinstance(block, wire.ImageBlock):
            if block.transformations == {"oversized_image": "error"}:
                note_size_setting(self._origin, "transformations.oversized_image", self._notices)
            return [read_image(self._origin, block.source, path, self._notices, role)]
        if not isinstance(block, wire.DocumentBlock):
            return [self._text(block)]
        lines: list[str | chat.Image] = [*self._heading(block, title=block.title, context=block.context)]
        if block.source.type not in ("text", "content"):
            lines.append(stand_in("file", self._notices))
        for number, part in enumerate(_parts(block)):
            lines += self._pieces(part, role, f"{path}.source.content.{number}")
        return _join_lines(["<document>", *(lines or [""]), "</document>"])

    def _text(self, block: wire.Block) -> str:
        match block:
            case wire.TextBlock(text):
                return text
            case wire.UploadBlock():
                return stand_in("file", self._notices)
            case wire.SearchResultBlock():
                heading = self._heading(block, title=block.title, source=block.source)
                return _element("search_result", "\n".join([*heading, *(part.text for part in block.content)]))
        assert isinstance(block, wire.HostedToolBlock)
        self._notices.append("the calls and results of hosted tools were each replaced by a line of text")
        return _HOSTED_TOOL

    def _heading(self, block: wire.DocumentBlock | wire.SearchResultBlock, **fields: str | None) -> list[str]:
        if block.citations and block.citations.enabled:
            self._notices.append("citations: this server makes none, so the reply is plain text")
        lines = [f"{name}: {value}" for name, value in fields.items() if value]
        return [*lines, ""] if lines else []

    def _marker(self, block: wire.Block) -> chat.Marker | None:
        return to_marker(self._origin, _control(block))


def _listed(content: str | list[Any] | None) -> list[Any]:
    """A string is one text block."""
    return [wire.TextBlock(content)] if isinstance(content, str) else content or []


def _parts(block: wire.Block) -> list[wire.Block]:
    """The blocks inside a block."""
    match block:
        case wire.ToolResultBlock() | wire.SearchResultBlock():
            return _listed(block.content)
        case wire.DocumentBlock(source=wire.DocumentSource(type="text", data=text)):
            return _listed(text)
        case wire.DocumentBlock(source=wire.DocumentSource(type="content", content=content)):
            return _listed(content)
    return []


def _control(block: wire.Block) -> CacheControl | None:
    """A block with no marker of its own takes the last marker inside it."""
    return block.cache_control or next(filter(None, map(_control, reversed(_parts(block)))), None)


def _join_lines(lines: list[Any]) -> list[str | chat.Image]:
    """Each run of texts between images becomes one text."""
    pieces: list[str | chat.Image] = []
    for kind, group in groupby(lines, type):
        run = list(group)
        pieces += ["\n".join(run)] if kind is str else run
    return pieces


def _element(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
