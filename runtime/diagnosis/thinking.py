"""Learns whose reasoning a chat template shows, so that a client is not blamed for leaving out what it would drop."""

from collections.abc import Callable

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Conversation, Message, Text, Thinking, Tool, ToolCall, ToolResult

_MAX_REMEMBERED = 256  # requests choose the template's options, so there is no natural bound

_THOUGHT = Thinking("Let me ponder.")
_TOOL = Tool("look", "Looks.", {"type": "object", "properties": {}})
_QUESTION = Message("user", (Text("Why"),))
_AFTER_A_QUESTION = _QUESTION, Message("assistant", (_THOUGHT, Text("So"))), _QUESTION
_IN_A_TOOL_LOOP = (
    _QUESTION,
    Message("assistant", (_THOUGHT, ToolCall("call00001", _TOOL.name, {}))),
    Message("user", (ToolResult("call00001", ("Nothing",)),)),
)


class ShownThinking:
    """Safe to use from several threads."""

    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render = render
        self._habits: dict[tuple[bool, int], tuple[bool, bool]] = {}

    def first_message(self, chat: Conversation) -> int:
        """The index from which on the template would show the messages' reasoning."""
        key = bool(chat.tools), hash(repr(chat.template_options))
        habits = self._habits.get(key)
        if habits is None:
            habits = self._shows(chat, _AFTER_A_QUESTION), self._shows(chat, _IN_A_TOOL_LOOP)
            if len(self._habits) >= _MAX_REMEMBERED:
                self._habits.clear()
            self._habits[key] = habits
        shows_all, shows_tool_loop = habits
        if shows_all:
            return 0
        if not shows_tool_loop:
            return len(chat.messages)
        return max((index for index, message in enumerate(chat.messages) if _is_question(message)), default=0)

    def _shows(self, chat: Conversation, messages: tuple[Message, ...]) -> bool:
        tools = (_TOOL,) if chat.tools else ()
        try:
            text = self._render(Conversation(messages=messages, tools=tools, template_options=chat.template_options))
        except InvalidRequestError:
            return False
        return _THOUGHT.text in text


def _is_question(message: Message) -> bool:
    return message.role != "assistant" and any(isinstance(block, Text) and block.text for block in message.blocks)
