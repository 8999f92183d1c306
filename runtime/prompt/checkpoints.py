"""Finds where later prompts are likely to leave a chat's prompt, for a model that resumes only from checkpoints.

The positions follow from the template's habits, so the chat is rendered and tokenized only once.
"""

from radix.tokens import WIDTH
from runtime.prompt.conversation import Conversation
from runtime.prompt.habits import Habits, TokenizedChat, is_question
from runtime.scheduling.request import PromptImage
from runtime.scheduling.step import MAX_SAVES

_MAX_IMAGE_ENDS = MAX_SAVES // 3  # so that they crowd out neither breakpoints nor the other positions here


def find_checkpoints(conversation: Conversation, chat: TokenizedChat, habits: Habits) -> tuple[int, ...]:
    """Ascending, and from 1 to the prompt's length - 1. The last is where the next turn leaves the prompt."""
    messages = chat.outline.messages
    last = len(messages) - 1
    deepest = len(chat.tokens) // WIDTH - 1  # the last token is always computed, for its logits
    if not conversation.prefill:
        deepest = min(deepest, _after_handover(chat, last, habits.handover))

    positions = {deepest, chat.after_lead_in(last, habits.lead_in)}  # the second is for an edit
    positions.update(image_ends(chat.images))
    questions = [index for index, message in enumerate(conversation.messages) if is_question(message)]
    if questions and habits.rewrites_tool_rounds:
        positions.add(_after_handover(chat, questions[-1], habits.handover))
    # A reminder or a prefill may follow the question. An edit changes the question, and the next turn drops those.
    of_this_turn = _of_this_turn(questions, [role for role, _ in messages])
    if of_this_turn and of_this_turn[0] < last:
        positions.add(chat.after_lead_in(of_this_turn[0], habits.lead_in))
    if len(of_this_turn) > 1:
        positions.add(chat.end_of(of_this_turn[-2]))
    return tuple(sorted(position for position in positions if 0 < position <= deepest))


def image_ends(images: tuple[PromptImage, ...]) -> list[int]:
    """Where the last few images end. Another question about the same pictures forks from the prompt there."""
    return [image.end for image in images[-_MAX_IMAGE_ENDS:]]


def _after_handover(chat: TokenizedChat, message: int, handover: bytes) -> int:
    """The position after the template's tokens between a message and its reply, or else the end of its text."""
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
