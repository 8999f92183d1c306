"""The protocol-neutral forms of a chat: what is asked, how it was tokenized, and the pieces of a reply."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from radix.contract.billing import Breakpoint, effective
from radix.tokens import WIDTH
from radix.ttl import TTL
from runtime.scheduling.request import PromptImage


class Marker(Struct, frozen=True):
    """A `cache_control` on a block."""

    ttl: TTL = "5m"
    scope: Literal["org", "global"] = "org"


class Text(Struct, frozen=True):
    text: str
    marker: Marker | None = None


class ImageTokens(Struct, frozen=True):
    """What a model makes of an image's file. The fields are as in `PromptImage`."""

    digest: bytes
    inputs: bytes
    grid: tuple[int, int] | None


class Image(Struct, frozen=True):
    """In a user's message, or in a tool's result. Only a model that sees images is given one."""

    data: bytes  # the file, as it was sent
    name: str  # where the caller put it, in the words of the caller's protocol
    marker: Marker | None = None
    tokens: ImageTokens | None = None  # once it is measured. The file is then left out


class Thinking(Struct, frozen=True):
    text: str


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Any  # decoded JSON, with its keys in the caller's order
    marker: Marker | None = None


class ToolReference(Struct, frozen=True):
    """Stands for the definition of a deferred tool, which is rendered here instead of in the prefix."""

    name: str


class ToolResult(Struct, frozen=True):
    call_id: str
    content: tuple[str | Image | ToolReference, ...]
    marker: Marker | None = None
    is_error: bool = False


class ToolChange(Struct, frozen=True):
    """In a system message: one of the conversation's tools is offered from here on, or is withdrawn."""

    name: str
    is_removal: bool = False
    marker: Marker | None = None


ContentBlock: TypeAlias = Text | Image | Thinking | ToolCall | ToolResult | ToolChange
Role: TypeAlias = Literal["system", "user", "assistant"]


class Message(Struct, frozen=True):
    """System messages at the start are the system prompt. Tool results are blocks of a user message."""

    role: Role
    blocks: tuple[ContentBlock, ...]

    @property
    def starts_turn(self) -> bool:
        """A turn is all that the assistant does for one message of the user's, however many calls that takes."""
        return self.role == "user" and not any(isinstance(block, ToolResult) for block in self.blocks)


class Tool(Struct, frozen=True):
    name: str
    description: str | None
    parameters: dict[str, Any]
    deferred: bool = False
    strict: bool = False
    marker: Marker | None = None


class Conversation(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tools_first: bool = False  # render tools ahead of the system text, wherever the template has them
    prefill: bool = False  # continue the last message, which is the assistant's
    opens_reply: bool = True  # False leaves out the start of the reply; such a prompt is only shown, and never run
    template_options: dict[str, Any] = {}  # such as enable_thinking
    effort: str | None = None  # how much to reason, by either API's name for it
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # with "required": this tool and no other
    allowed_tools: frozenset[str] | None = None  # the reply may call only these; the prompt still shows all
    parallel_tool_calls: bool = True
    thinking_budget: int | None = None  # the most tokens of reasoning

    @property
    def asks_for_thinking(self) -> bool:
        return bool(self.template_options.get("enable_thinking"))


Section: TypeAlias = Literal["tools", "system", "messages"]


class Span(Struct, frozen=True):
    """Where a block of the conversation ends in the prompt."""

    section: Section
    path: str  # as on the Messages API: tools.0, system.1, messages.4.content.0
    end: int  # in tokens; never includes one made from a later block


class Prompt(Struct, frozen=True):
    tokens: bytes  # packed, with keys where the images are
    spans: tuple[Span, ...] = ()  # in wire order, so their ends never decrease
    breakpoints: tuple[Breakpoint, ...] = ()  # one for each marker, not yet floored
    opens_thinking: bool = False  # the reply starts inside reasoning that the prompt has opened
    # Where later prompts are likely to leave this one, as far as is known. None if the model can resume anywhere.
    checkpoints: tuple[int, ...] | None = None
    output_recurs: bool = True  # as in `Request`
    day: int = 0  # the ordinal of today, if the template prints the date
    images: tuple[PromptImage, ...] = ()  # in order, without their files
    image_paths: tuple[str, ...] = ()  # of each, if this is a chat: as in `Span`, or messages.4.content.0.content.1

    @property
    def inputs(self) -> bytes:
        """The packed token ids that the model gets. Show these to a caller, and never `tokens`."""
        pieces: list[bytes] = []
        copied = 0
        for image in self.images:
            pieces += self.tokens[copied * WIDTH : image.start * WIDTH], image.inputs
            copied = image.end
        return b"".join(pieces) + self.tokens[copied * WIDTH :]

    def effective_breakpoints(self, min_tokens: int) -> tuple[Breakpoint, ...]:
        """Those that count, where the contract puts them."""
        num_tokens = len(self.tokens) // WIDTH
        at_most = None if self.checkpoints is None else num_tokens - 1
        image_starts = [image.start for image in self.images]
        return effective(self.breakpoints, num_tokens, min_tokens, at_most=at_most, image_starts=image_starts)


class Constraint(Struct, frozen=True):
    """What a reply's text must be. A JSON schema is given as JSON text."""

    kind: Literal["json_schema", "regex", "ebnf"]
    source: str
    lenient: bool = False  # the schema is not strict, so what cannot be enforced of it is left out instead of refused


class TextDelta(Struct, frozen=True):
    text: str


class ThinkingDelta(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    name: str
    id_suffix: str = ""  # the call's id must end with this, so that it is rendered as it was written when it comes back


class CallDelta(Struct, frozen=True):
    """More of the latest call's arguments. Joined, they are a JSON object, unless the reply was cut short."""

    json: str


Delta: TypeAlias = TextDelta | ThinkingDelta | CallStart | CallDelta
