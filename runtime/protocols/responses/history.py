"""Turns a list of items into messages.

The reasoning, text and calls of one turn are several items, but must become one message. Only that renders to the
tokens that were generated, so that the next turn hits them.
"""

from runtime.images.sight import Blindness
from runtime.prompt import conversation as chat
from runtime.protocols.attachments import stand_in
from runtime.protocols.bodies import check_inner_json, decode_arguments
from runtime.protocols.caller import Origin
from runtime.protocols.markers import mark_message, to_marker
from runtime.protocols.openai.parts import ImagePart, TextPart, as_result, read_part
from runtime.protocols.responses import items
from runtime.protocols.responses.tools import CUSTOM_ARGUMENT, SEARCH, Toolbox, function_name
from runtime.protocols.signatures import unseal
from runtime.protocols.unsupported import refuse_unsupported


def parts_of(item: items.Item) -> list[items.Part]:
    match item:
        case items.Message(content=content) | items.AgentMessage(content=content) | items.CallOutput(output=content):
            return [TextPart(content)] if isinstance(content, str) else content or []
    return []


def thought_of(item: items.Reasoning) -> str:
    """A summary is the last resort: it comes from another server, which has kept the thought to itself."""
    content = "".join(part.text for part in item.content or ())
    return content or unseal(item.encrypted_content or "") or "\n\n".join(part.text for part in item.summary or ())


def _message(role: chat.Role, *blocks: chat.ContentBlock) -> chat.Message:
    return chat.Message(role, blocks)


def _announcement(changes: list[chat.ToolChange]) -> chat.Message | None:
    return _message("system", *changes) if changes else None


def _address(message: items.AgentMessage) -> list[chat.Text]:
    if not (message.author and message.recipient):
        return []
    return [chat.Text(f"From the agent {message.author} to the agent {message.recipient}:")]


class History:
    """Reads the items of one request. Items may change the settings, so those are read from here afterwards."""

    def __init__(self, origin: Origin, toolbox: Toolbox, notices: list[str]) -> None:
        self.effort: str | None = None
        self.format: items.TextFormat | None = None
        self._origin = origin
        self._toolbox = toolbox
        self._notices = notices
        self._messages: list[tuple[chat.Role, list[chat.ContentBlock]]] = []
        self._has_dialogue = False  # a message that is not part of the system prompt

    def read(self, found: list[tuple[str, items.Item]]) -> list[chat.Message]:
        """Each item comes with its path."""
        arguments = [item.arguments for _, item in found if isinstance(item, items.FunctionCall)]
        check_inner_json(arguments, "the calls' arguments")
        for path, item in found:
            if message := self._read(item, path):
                self._add(mark_message(self._origin, message, item.cache_control))
        return [chat.Message(role, tuple(blocks)) for role, blocks in self._messages]

    def _read(self, item: items.Item, path: str) -> chat.Message | None:
        """What the item shows the model, if anything."""
        match item:
            case items.Message():
                role = "system" if item.role == "developer" else item.role
                return _message(role, *self._blocks(item, role, f"{path}.content"))
            case items.AgentMessage():
                return _message("user", *_address(item), *self._blocks(item, "user", f"{path}.content"))
            case items.TimeReminder():
                return _message("system", chat.Text(f"The current time is {item.current_time}."))
            case items.Reasoning() if thought := thought_of(item):
                return _message("assistant", chat.Thinking(thought))
            case items.FunctionCall():
                name = function_name(item.name, item.namespace)
                return _message("assistant", chat.ToolCall(item.call_id, name, decode_arguments(item.arguments)))
            case items.CustomCall():
                name = function_name(item.name, item.namespace)
                return _message("assistant", chat.ToolCall(item.call_id, name, {CUSTOM_ARGUMENT: item.input}))
            case items.SearchCall():
                return _message("assistant", chat.ToolCall(item.call_id or "", SEARCH, item.arguments))
            case items.CallOutput():
                return _message("user", as_result(item.call_id, self._blocks(item, "user", f"{path}.output")))
            case items.SearchOutput():
                references = tuple(map(chat.ToolReference, self._toolbox.add_found(item.tools, f"{path}.tools")))
                return _message("user", chat.ToolResult(item.call_id or "", references or ("No tool was found.",)))
            case items.AdditionalTools() if not (self._has_dialogue or self._toolbox.tools):
                self._toolbox.add_to_prefix(item.tools, f"{path}.tools")  # where the model expects its first tools
            case items.AdditionalTools():
                return _announcement(self._toolbox.add_here(item.tools, f"{path}.tools"))
            case items.ConfigurationUpdate():
                return _announcement(self._configure(item, path))
        return None

    def _add(self, message: chat.Message) -> None:
        if message.role == "assistant" and self._has_dialogue and self._messages[-1][0] == "assistant":
            self._messages[-1][1].extend(message.blocks)
        else:
            self._messages.append((message.role, list(message.blocks)))
        self._has_dialogue |= message.role != "system"

    def _configure(self, update: items.ConfigurationUpdate, path: str) -> list[chat.ToolChange]:
        if update.reasoning:
            refuse_unsupported(update.reasoning)
            self.effort = update.reasoning.effort or self.effort
        if update.text:
            self.format = update.text.format or self.format
        return self._toolbox.update(update.tools, f"{path}.tools") if update.tools else []

    def _blocks(self, item: items.Item, role: chat.Role, path: str) -> list[chat.Text | chat.Image]:
        return [self._block(part, role, f"{path}.{number}") for number, part in enumerate(parts_of(item))]

    def _block(self, part: items.Part, role: chat.Role, path: str) -> chat.Text | chat.Image:
        is_seen_image = isinstance(part, ImagePart) and not isinstance(self._origin.sight, Blindness)
        if is_seen_image and role == "system":  # the hosted API takes it there, so it is no error
            return chat.Text(stand_in("system_image", self._notices), to_marker(self._origin, part.cache_control))
        return read_part(self._origin, part, role, path, self._notices)
