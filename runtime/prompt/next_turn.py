"""Foresees the start of a chat's next prompt, where the template will rewrite the reply or the turns before it.

The caller is taken to send the reply back as it got it, and then a question, or the results of its calls.
Most templates keep most replies as they were written. That is found out without rendering the chat, which may be long.
"""

from typing import NamedTuple

from msgspec.structs import replace

from radix.tokens import WIDTH, common_length, pack, unpack
from runtime.errors import InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.conversation import CallStart, Conversation, Delta, Message, Text, TextDelta, ToolCall, ToolResult
from runtime.prompt.habits import QUESTION, HabitFinder, Tokenize, is_in_tool_loop, miniature, spelt
from runtime.prompt.replies.parts import ReplyPart, as_message, join_deltas
from runtime.prompt.replies.reasoning import is_reasoning_tag
from runtime.prompt.tokenizer import Tokenizer
from runtime.scheduling.request import PromptImage

# The ids of calls and the text of their results are not known yet. What these guesses have in common is certain.
_GUESSES = ("aaaaaaaaa", "The end"), ("ZZZZZZZZZ", "\n\nSo")


class Exchange(NamedTuple):
    """A chat and its reply."""

    conversation: Conversation  # with its images measured
    tenant: str
    prompt: bytes  # packed
    reply: bytes  # packed, up to and with its last token
    deltas: list[Delta]


class History(NamedTuple):
    """The next prompt, up to its new message's text."""

    tokens: bytes  # packed
    markers: tuple[int, ...]  # where the last request's markers lie in it
    images: tuple[PromptImage, ...] = ()


class NextTurnFinder:
    """Safe to use from several threads."""

    def __init__(self, tokenize: Tokenize, tokenizer: Tokenizer, habits: HabitFinder) -> None:
        self._tokenize = tokenize
        self._tokenizer = tokenizer
        self._habits = habits
        # A caller never sees these special tokens. Their absence from the history is no rewrite by the template.
        self._unseen_ids = {id for id in tokenizer.special_ids if not is_reasoning_tag(tokenizer.spelling(id))}

    def rewritten_history(self, exchange: Exchange, max_tokens: int) -> History | None:
        """The start of the next prompt, for a prewarm. None if it only continues this one, or would be refused."""
        parts = join_deltas(exchange.deltas)
        if self._is_kept_by_habit(exchange, parts) or self._is_kept_in_miniature(exchange, parts, max_tokens):
            return None
        try:
            history = self._history(exchange, parts, max_tokens)
        except InvalidRequestError:
            return None
        fits = 0 < len(history.tokens) // WIDTH < max_tokens
        return history if fits and self._is_rewritten(exchange, history) else None

    def _is_kept_by_habit(self, exchange: Exchange, parts: list[ReplyPart]) -> bool:
        """Whether the template's habits alone show that it keeps this reply. They tell only for plain text."""
        conversation = exchange.conversation
        habits = self._habits.find(conversation, exchange.tenant)
        if any(part.kind is not TextDelta for part in parts):
            return False
        if not habits.keeps_tool_loops and is_in_tool_loop(conversation):
            return False
        text = "".join(part.text for part in parts)
        may_have_padding = text != text.strip() or conversation.prefill
        if not habits.keeps_text or (may_have_padding and not habits.keeps_padding):
            return False
        if conversation.prefill and not _is_plain(conversation.messages[-1]):
            return False
        # The reader takes more than the text from some replies, such as an empty thought. A stop string only cuts them.
        seen = pack([token for token in unpack(exchange.reply).tolist() if token not in self._unseen_ids])
        starts = (text, " " + text) if self._tokenizer.pads_first_word else (text,)
        written = (spelt(self._tokenizer, reply).decode(errors="replace") for reply in (exchange.reply, seen))
        return any(each.startswith(starts) for each in written)

    def _is_kept_in_miniature(self, exchange: Exchange, parts: list[ReplyPart], max_tokens: int) -> bool:
        """Whether the template keeps the same reply in a small chat, which is quick to render."""
        if exchange.conversation.prefill:
            return False
        small = miniature(exchange.conversation)
        try:
            prompt = self._tokenize(small, exchange.tenant, Budget(max_tokens)).tokens
            exchange = exchange._replace(conversation=small, prompt=prompt)
            return not self._is_rewritten(exchange, self._history(exchange, parts, max_tokens, guesses=1))
        except InvalidRequestError:
            return False

    def _is_rewritten(self, exchange: Exchange, history: History) -> bool:
        """The same text in other tokens does not count, unless those start within the prompt."""
        if not history.tokens.startswith(exchange.prompt):
            return True
        computed = exchange.prompt + exchange.reply[:-WIDTH]  # the last token has no KV
        fork = common_length(computed, history.tokens) * WIDTH
        return not spelt(self._tokenizer, history.tokens[fork:]).startswith(spelt(self._tokenizer, computed[fork:]))

    def _history(self, exchange: Exchange, parts: list[ReplyPart], max_tokens: int, guesses: int = 2) -> History:
        has_calls = any(part.kind is CallStart for part in parts)
        chats = []
        for id_stem, result in _GUESSES[: guesses if has_calls else 1]:
            conversation = _continued(exchange.conversation, as_message(parts, id_stem), result)
            chats.append(self._tokenize(conversation, exchange.tenant, Budget(max_tokens)))
        chat = chats[0]
        lead_in = self._habits.find(exchange.conversation, exchange.tenant).lead_in
        new_text = chat.after_lead_in(len(chat.outline.messages) - 1, lead_in)
        length = min(new_text, common_length(chat.tokens, chats[-1].tokens))
        _, breakpoints = chat.outline.locate(chat.positions, length, None)
        return History(chat.tokens[: length * WIDTH], tuple(point.position for point in breakpoints), chat.images)


def _is_plain(message: Message) -> bool:
    return all(isinstance(block, Text) for block in message.blocks)


def _continued(conversation: Conversation, reply: Message, result: str) -> Conversation:
    """With the reply, and a guess at the message after it."""
    messages = conversation.messages
    if conversation.prefill:
        reply = _joined(messages[-1], reply)
        messages = messages[:-1]
    results = tuple(ToolResult(block.id, (result,)) for block in reply.blocks if isinstance(block, ToolCall))
    following = Message("user", results) if results else QUESTION
    return replace(conversation, messages=(*messages, reply, following), prefill=False)


def _joined(prefill: Message, reply: Message) -> Message:
    """The caller puts the reply's text straight after that of its prefill."""
    match prefill.blocks[-1:], reply.blocks[0]:
        case (Text() as start,), Text() as rest:
            return Message("assistant", (*prefill.blocks[:-1], Text(start.text + rest.text), *reply.blocks[1:]))
    return Message("assistant", prefill.blocks + reply.blocks)
