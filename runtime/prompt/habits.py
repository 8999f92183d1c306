"""Learns from a few small chats what a template keeps of a prompt when the chat goes on.

A template may write a turn one way while it is the last, and another way afterwards: Qwen3.5's opens the reply with a
<think> that later turns drop. Checkpoints, prewarms and the blame for a loss follow from these habits, so that a real
chat, which may be long, need not be rendered to find them out. A wrong habit costs a miss, never a wrong answer.
"""

from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

from radix.tokens import WIDTH, common_length, unpack
from runtime.errors import InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.conversation import Conversation, Image, Message, Text, Thinking, Tool, ToolCall, ToolResult
from runtime.prompt.outline import Outline
from runtime.prompt.tokenizer import Tokenizer
from runtime.scheduling.request import PromptImage

_MAX_REMEMBERED = 256  # requests choose the template's options, so there is no natural bound
_MAX_PROBE_TOKENS = 8192

_TOOL = Tool("look", "Looks.", {"type": "object", "properties": {}})
_SYSTEM = Message("system", (Text("Be brief."),))
QUESTION = Message("user", (Text("Why"),))
_CALL = Message("assistant", (Thinking("Hm."), ToolCall("call00001", _TOOL.name, {})))
_THOUGHTFUL_REPLY = Message("assistant", (Thinking("Hm."), Text("So")))
_RESULT = Message("user", (ToolResult("call00001", ("Nothing",)),))
# The token that ends the template's own text may merge with the start of a message, so several starts are tried.
_STARTS = "The end", "a", "1", "{}", " So", "\nSo", "\n\nSo"
_QUESTIONS = [Message("user", (Text(start),)) for start in _STARTS]
_REPLIES = [Message("assistant", (Text(start),)) for start in _STARTS]
_EARLIER_TURNS = _SYSTEM, QUESTION, _THOUGHTFUL_REPLY, QUESTION
_TOOL_LOOP = *_EARLIER_TURNS, _CALL, _RESULT


class TokenizedChat(NamedTuple):
    outline: Outline
    tokens: bytes
    positions: dict[str, int]  # of each mark
    images: tuple[PromptImage, ...] = ()  # this and the next are as in `Prompt`
    image_paths: tuple[str, ...] = ()

    def start_of(self, message: int) -> int:
        return self.outline.start_of(message, self.positions)

    def end_of(self, message: int) -> int:
        return self.outline.end_of(message, self.positions)

    def after_lead_in(self, message: int, lead_in: bytes) -> int:
        """Where a message's own text starts."""
        start = self.start_of(message)
        return start + len(lead_in) // WIDTH if start and self.tokens.startswith(lead_in, start * WIDTH) else start


Tokenize: TypeAlias = Callable[[Conversation, str, Budget], TokenizedChat]  # the string is the tenant
_Probe: TypeAlias = Callable[..., TokenizedChat]  # takes messages


class Habits(NamedTuple):
    """What a template keeps of a prompt when its last message changes, or more turns follow."""

    lead_in: bytes  # the white space ahead of a user's text, if its tokens are the same whatever the text
    handover: bytes  # the tokens between a user's text and the reply, as far as they stay
    rewrites_tool_rounds: bool  # the rounds since the user last spoke change when the user speaks again
    drops_thinking: bool  # of a reply, already in the next prompt. With tools, that is the next round of a tool loop
    drops_earlier_thinking: bool  # once the user has spoken again
    keeps_text: bool  # a prompt and a reply of nothing but text are the start of the next prompt
    keeps_padding: bool  # even if that text starts or ends with white space
    keeps_tool_loops: bool  # even if that reply ends a tool loop


class HabitFinder:
    """Safe to use from several threads."""

    def __init__(self, tokenize: Tokenize, tokenizer: Tokenizer) -> None:
        self._tokenize = tokenize
        self._tokenizer = tokenizer
        self._habits: dict[bytes, Habits] = {}

    def find(self, conversation: Conversation, tenant: str) -> Habits:
        small = miniature(conversation)
        key = blake2b(ascii((tenant, small.tools, small.template_options)).encode(), digest_size=16).digest()
        if habits := self._habits.get(key):
            return habits

        def probe(*messages: Message) -> TokenizedChat:
            chat = Conversation(messages=messages, tools=small.tools, template_options=small.template_options)
            return self._tokenize(chat, tenant, Budget(_MAX_PROBE_TOKENS))

        thought_and_next = (_CALL, _RESULT) if small.tools else (_THOUGHTFUL_REPLY, QUESTION)
        habits = Habits(
            lead_in=_kept_lead_in(probe),
            handover=_kept_handover(probe),
            rewrites_tool_rounds=_rewrites_tool_rounds(probe),
            drops_thinking=_drops_thinking(probe, *thought_and_next),
            drops_earlier_thinking=_drops_thinking(probe, _THOUGHTFUL_REPLY, QUESTION),
            keeps_text=self._keeps(probe, _EARLIER_TURNS, "So"),
            keeps_padding=self._keeps(probe, _EARLIER_TURNS, "\n So \n"),
            keeps_tool_loops=self._keeps(probe, _TOOL_LOOP, "So"),
        )
        if len(self._habits) >= _MAX_REMEMBERED:
            self._habits.clear()
        self._habits[key] = habits
        return habits

    def _keeps(self, probe: _Probe, messages: tuple[Message, ...], reply: str) -> bool:
        try:
            now = probe(*messages).tokens
            later = probe(*messages, Message("assistant", (Text(reply),)), QUESTION).tokens
        except InvalidRequestError:
            return False
        # A prompt's last token may be another once a word follows it. Then every reply is lost, as if rewritten.
        if reply == reply.strip() and not later.startswith(now):
            return False
        prompt = spelt(self._tokenizer, now)
        space = " " if self._tokenizer.pads_first_word else ""  # the model writes it, but it is not part of the text
        return spelt(self._tokenizer, later).startswith((prompt + reply.encode(), prompt + (space + reply).encode()))


def miniature(conversation: Conversation) -> Conversation:
    """A small chat that a template treats as it does this one: with its options, and in a tool loop if this is."""
    return Conversation(
        messages=_TOOL_LOOP if is_in_tool_loop(conversation) else _EARLIER_TURNS,
        tools=(_TOOL,) if conversation.tools else (),  # a model may have another template for tools
        template_options=conversation.template_options,
    )


def is_in_tool_loop(conversation: Conversation) -> bool:
    """Whether the assistant's last finished message has a call."""
    finished = conversation.messages[:-1] if conversation.prefill else conversation.messages
    last = next((message for message in reversed(finished) if message.role == "assistant"), None)
    return last is not None and any(isinstance(block, ToolCall) for block in last.blocks)


def is_question(message: Message) -> bool:
    """Whether a message is more than tool results. Most templates get a late system message as the user's."""
    is_said = (isinstance(block, Image) or (isinstance(block, Text) and block.text) for block in message.blocks)
    return message.role != "assistant" and any(is_said)


def spelt(tokenizer: Tokenizer, tokens: bytes) -> bytes:
    """The text of packed tokens, which is the same however that was cut into tokens."""
    return b"".join(map(tokenizer.piece, unpack(tokens).tolist()))


def _kept_lead_in(probe: _Probe) -> bytes:
    try:
        first = probe(QUESTION)
        others = [probe(question) for question in _QUESTIONS]
    except InvalidRequestError:  # the template takes no such chat, so nothing is known to stay
        return b""
    return _common_tokens(first, others, first.start_of(0))


def _kept_handover(probe: _Probe) -> bytes:
    try:
        first = probe(QUESTION)
        later = [probe(QUESTION, reply, QUESTION) for reply in _REPLIES]
    except InvalidRequestError:
        return b""
    return _common_tokens(first, later, first.end_of(0))


def _common_tokens(first: TokenizedChat, others: list[TokenizedChat], start: int) -> bytes:
    """The prefix that all these chats share, from `start` on."""
    end = min(common_length(first.tokens, other.tokens) for other in others)
    return first.tokens[start * WIDTH : end * WIDTH]


def _rewrites_tool_rounds(probe: _Probe) -> bool:
    try:
        during = probe(QUESTION, _CALL, _RESULT)
        after = probe(QUESTION, _CALL, _RESULT, _REPLIES[0], QUESTION)
    except InvalidRequestError:
        return False
    return not after.tokens.startswith(during.tokens[: during.end_of(2) * WIDTH])


def _drops_thinking(probe: _Probe, reply: Message, following: Message) -> bool:
    without = Message(reply.role, reply.blocks[1:])
    try:
        return probe(QUESTION, reply, following).tokens == probe(QUESTION, without, following).tokens
    except InvalidRequestError:
        return False
