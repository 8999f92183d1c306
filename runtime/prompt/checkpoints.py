"""Finds where later prompts are likely to leave a chat's prompt, for a model that resumes only from checkpoints.

A template may write a turn one way while it is the last, and another way afterwards: Qwen3.5's opens the reply with a
<think> that later turns drop. What a template keeps is learned from a few small chats, so the real one is rendered and
tokenized only once. A position that is wrong costs a miss, never a wrong answer.
"""

from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

from radix.tokens import WIDTH, common_length
from runtime.errors import InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.conversation import Conversation, Message, Text, Thinking, Tool, ToolCall, ToolResult
from runtime.prompt.outline import Outline, OutlineEntry

_MAX_REMEMBERED = 256  # requests choose the template's options, so there is no natural bound
_MAX_PROBE_TOKENS = 8192

_TOOL = Tool("look", "Looks.", {"type": "object", "properties": {}})
_QUESTION = Message("user", (Text("Why"),))
_CALL = Message("assistant", (Thinking("Hm."), ToolCall("call00001", _TOOL.name, {})))
_THOUGHTFUL_REPLY = Message("assistant", (Thinking("Hm."), Text("So")))
_RESULT = Message("user", (ToolResult("call00001", ("Nothing",)),))
# The token that ends the template's own text may merge with the start of a message, so several starts are tried.
_STARTS = "The end", "a", "1", "{}", " So", "\nSo", "\n\nSo"
_QUESTIONS = [Message("user", (Text(start),)) for start in _STARTS]
_REPLIES = [Message("assistant", (Text(start),)) for start in _STARTS]


class TokenizedChat(NamedTuple):
    outline: Outline
    tokens: bytes
    positions: dict[str, int]  # of each mark

    def start_of(self, message: int) -> int:
        return self.outline.start_of(message, self.positions)

    def end_of(self, message: int) -> int:
        return self.outline.end_of(message, self.positions)


class _Habits(NamedTuple):
    """What a template keeps of a prompt when its last message changes, or more turns follow."""

    lead_in: bytes  # the white space ahead of a user's text, if its tokens are the same whatever the text
    handover: bytes  # the tokens between a user's text and the reply, as far as they stay
    rewrites_tool_rounds: bool  # the rounds since the user last spoke change when the user speaks again
    drops_thinking: bool  # of a reply, already in the next prompt


class CheckpointFinder:
    """Safe to use from several threads."""

    def __init__(self, tokenize: Callable[[Conversation, str, Budget], TokenizedChat]) -> None:
        self._tokenize = tokenize
        self._habits: dict[bytes, _Habits] = {}

    def find(self, conversation: Conversation, chat: TokenizedChat, tenant: str) -> tuple[int, ...]:
        """Ascending, and from 1 to the prompt's length - 1. The last is where the next turn leaves the prompt."""
        habits = self._habits_for(conversation, tenant)
        messages = chat.outline.messages
        last = len(messages) - 1
        deepest = len(chat.tokens) // WIDTH - 1  # the last token is always computed, for its logits
        if not conversation.prefill:
            deepest = min(deepest, _after_handover(chat, last, habits.handover))

        positions = {deepest, _after_lead_in(chat, last, habits.lead_in)}  # the second is for an edit
        questions = [index for index, message in enumerate(messages) if _is_question(*message)]
        if questions and habits.rewrites_tool_rounds:
            positions.add(_after_handover(chat, questions[-1], habits.handover))
        # A reminder or a prefill may follow the question. An edit changes the question, and the next turn drops those.
        of_this_turn = _of_this_turn(questions, [role for role, _ in messages])
        if of_this_turn and of_this_turn[0] < last:
            positions.add(_after_lead_in(chat, of_this_turn[0], habits.lead_in))
        if len(of_this_turn) > 1:
            positions.add(chat.end_of(of_this_turn[-2]))
        return tuple(sorted(position for position in positions if 0 < position <= deepest))

    def drops_thinking(self, conversation: Conversation, tenant: str) -> bool:
        """Whether the next prompt lacks this reply's reasoning. With tools, that is the next round of a tool loop."""
        return self._habits_for(conversation, tenant).drops_thinking

    def _habits_for(self, conversation: Conversation, tenant: str) -> _Habits:
        tools = (_TOOL,) if conversation.tools else ()  # a model may have another template for tools
        options = conversation.template_options
        key = blake2b(ascii((tenant, tools, options)).encode(), digest_size=16).digest()
        if habits := self._habits.get(key):
            return habits

        def probe(*messages: Message) -> TokenizedChat:
            small = Conversation(messages=messages, tools=tools, template_options=options)
            return self._tokenize(small, tenant, Budget(_MAX_PROBE_TOKENS))

        drops_thinking = _drops_thinking(probe, *((_CALL, _RESULT) if tools else (_THOUGHTFUL_REPLY, _QUESTION)))
        habits = _Habits(_kept_lead_in(probe), _kept_handover(probe), _rewrites_tool_rounds(probe), drops_thinking)
        if len(self._habits) >= _MAX_REMEMBERED:
            self._habits.clear()
        self._habits[key] = habits
        return habits


def _kept_lead_in(probe: Callable[..., TokenizedChat]) -> bytes:
    try:
        first = probe(_QUESTION)
        others = [probe(question) for question in _QUESTIONS]
    except InvalidRequestError:  # the template takes no such chat, so nothing is known to stay
        return b""
    return _common_tokens(first, others, first.start_of(0))


def _kept_handover(probe: Callable[..., TokenizedChat]) -> bytes:
    try:
        first = probe(_QUESTION)
        later = [probe(_QUESTION, reply, _QUESTION) for reply in _REPLIES]
    except InvalidRequestError:
        return b""
    return _common_tokens(first, later, first.end_of(0))


def _common_tokens(first: TokenizedChat, others: list[TokenizedChat], start: int) -> bytes:
    """The prefix that all these chats share, from `start` on."""
    end = min(common_length(first.tokens, other.tokens) for other in others)
    return first.tokens[start * WIDTH : end * WIDTH]


def _rewrites_tool_rounds(probe: Callable[..., TokenizedChat]) -> bool:
    try:
        during = probe(_QUESTION, _CALL, _RESULT)
        after = probe(_QUESTION, _CALL, _RESULT, _REPLIES[0], _QUESTION)
    except InvalidRequestError:
        return False
    return not after.tokens.startswith(during.tokens[: during.end_of(2) * WIDTH])


def _drops_thinking(probe: Callable[..., TokenizedChat], reply: Message, following: Message) -> bool:
    without = Message(reply.role, reply.blocks[1:])
    try:
        return probe(_QUESTION, reply, following).tokens == probe(_QUESTION, without, following).tokens
    except InvalidRequestError:
        return False


def _after_lead_in(chat: TokenizedChat, message: int, lead_in: bytes) -> int:
    start = chat.start_of(message)
    return start + len(lead_in) // WIDTH if start and chat.tokens.startswith(lead_in, start * WIDTH) else start


def _after_handover(chat: TokenizedChat, message: int, handover: bytes) -> int:
    """Where the handover ends that follows a message. If the template wrote another, where the message's text ends."""
    end = chat.end_of(message)
    is_last = message == len(chat.outline.messages) - 1
    limit = len(chat.tokens) if is_last else chat.end_of(message + 1) * WIDTH
    offset = chat.tokens.find(handover, end * WIDTH, limit)
    return end if offset < 0 else (offset + len(handover)) // WIDTH


def _of_this_turn(questions: list[int], roles: list[str]) -> list[int]:
    """The questions since the assistant last finished a message. The system prompt is none of them."""
    replies = [index for index, role in enumerate(roles[:-1]) if role == "assistant"]
    first = replies[-1] + 1 if replies else next((index for index, role in enumerate(roles) if role != "system"), 0)
    return [index for index in questions if index >= first]


def _is_question(role: str, entries: list[OutlineEntry]) -> bool:
    """Whether a message is more than tool results. Most templates get a late system message as the user's."""
    return role != "assistant" and any(isinstance(entry.block, Text) and entry.block.text for entry in entries)
