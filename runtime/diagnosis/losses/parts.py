"""A chat as a list of hashed parts: the system prompt, each message, and the reply."""

from collections.abc import Iterable
from typing import NamedTuple

from runtime.prompt.conversation import (
    ContentBlock,
    Conversation,
    Delta,
    Image,
    Span,
    Text,
    Thinking,
    ToolCall,
    ToolChange,
    ToolResult,
)
from runtime.prompt.replies.parts import as_message, join_deltas

_IMAGE_SIGN = "\N{OBJECT REPLACEMENT CHARACTER}"  # keeps an image's place among the texts
_SHORT_CHARACTERS = 24


class Part(NamedTuple):
    """The system prompt, or one message."""

    role: str
    content: int  # leaves out what may differ when a reply is sent back: reasoning, ids and outer white space
    spelling: int  # has the ids and the white space too; 0 for a reply, where those are not known
    thinking: int  # 0 if it has none
    is_short: bool  # any chat may have such a message: "Hi", "OK", "Go on"
    start: int  # in the prompt's tokens; the template's text ahead of a part counts as its own
    end: int

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


def message_parts(chat: Conversation, spans: tuple[Span, ...]) -> tuple[Part, tuple[Part, ...]]:
    """The system prompt, whose tokens include those of the tools ahead of it, and the messages."""
    ends = {group_of(span.path): span.end for span in spans}
    num_leading = next((n for n, message in enumerate(chat.messages) if message.role != "system"), len(chat.messages))
    system_blocks = [block for message in chat.messages[:num_leading] for block in message.blocks]
    system = _part("system", system_blocks, 0, ends.get("system", ends.get("tools", 0)))
    parts = []
    start = system.end
    for index, message in enumerate(chat.messages[num_leading:]):
        end = ends.get(f"messages.{index}.content", start)
        parts.append(_part(message.role, message.blocks, start, end))
        start = end
    return system, tuple(parts)


def reply_part(prefill: Iterable[ContentBlock], deltas: Iterable[Delta], start: int, end: int) -> Part:
    """The part that this reply is, if it comes back unchanged."""
    blocks = [*prefill, *as_message(join_deltas(deltas), id_stem="").blocks]
    return _part("assistant", blocks, start, end)._replace(spelling=0)


def group_of(path: str) -> str:
    """The path of a block without its number: tools, system or messages.4.content."""
    return path.rpartition(".")[0]


def _part(role: str, blocks: Iterable[ContentBlock], start: int, end: int) -> Part:
    texts = []
    thoughts = []
    others: list[object] = []
    ids = []
    for block in blocks:
        match block:
            case Text():
                texts.append(block.text)
            case Image():
                texts.append(_IMAGE_SIGN)
                others.append(block.tokens)
            case Thinking():
                thoughts.append(block.text)
            case ToolCall():
                others.append((block.name, repr(block.arguments)))
                ids.append(block.id)
            case ToolResult():
                content = tuple(part.tokens if isinstance(part, Image) else part for part in block.content)
                others.append((content, block.is_error))
                ids.append(block.call_id)
            case ToolChange():
                others.append((block.name, block.is_removal))
    content_hash = hash((role, "".join(texts).strip(), *others))
    thinking = "".join(thoughts).strip()
    spelling = hash((content_hash, *texts, *ids))
    is_short = not others and sum(map(len, texts)) < _SHORT_CHARACTERS
    return Part(role, content_hash, spelling, hash(thinking) if thinking else 0, is_short, start, end)
