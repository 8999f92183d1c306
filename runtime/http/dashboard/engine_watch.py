"""Asks the core about its memory, without hanging when the core does.

The core answers between two steps. While it does not, each viewer has one question open, however often its page
polls. It gets the last answer that came, and how long the open question has waited.
"""

import asyncio
import time
from typing import NamedTuple

from radix.tokens import WIDTH, common_length
from runtime import wire
from runtime.errors import InvalidRequestError
from runtime.front.service import Service
from runtime.prompt.conversation import Conversation, Message, Text

PATIENCE_S = 2.0


class Answer(NamedTuple):
    memory: wire.Memory
    stats: wire.Stats | None  # only for the admin


class _Question(NamedTuple):
    task: asyncio.Task[None]
    asked: float


class EngineWatch:
    def __init__(self, service: Service) -> None:
        self.reply_opener = _reply_opener(service)
        self._service = service
        self._open: dict[str | None, _Question] = {}  # by tenant; None is the admin
        self._answers: dict[str | None, Answer] = {}

    async def look(self, tenant: str | None) -> tuple[Answer | None, float]:
        """The latest answer, and for how many seconds the core has been silent: 0 if the answer is fresh."""
        question = self._open.get(tenant)
        if question is None or question.task.done():
            question = _Question(asyncio.create_task(self._ask(tenant)), time.monotonic())
            question.task.add_done_callback(_drop_error)
            self._open[tenant] = question
        await asyncio.wait([question.task], timeout=PATIENCE_S)
        if not question.task.done():
            return self._answers.get(tenant), time.monotonic() - question.asked
        question.task.result()
        return self._answers[tenant], 0.0

    async def _ask(self, tenant: str | None) -> None:
        memory = self._service.memory(tenant, self.reply_opener or b"")
        if tenant is None:  # together, so that one gap between two steps answers both
            self._answers[tenant] = Answer(*await asyncio.gather(memory, self._service.stats()))
        else:
            self._answers[tenant] = Answer(await memory, None)


def _drop_error(task: asyncio.Task[None]) -> None:
    """A question may fail after its page has stopped waiting. The next one then fails alike, and is reported."""
    if not task.cancelled():
        task.exception()


def _reply_opener(service: Service) -> bytes | None:
    """The tokens that the chat template puts between a user's message and its reply. None if it takes no chats."""

    def encode(*texts: str) -> bytes:
        turns = [Message("assistant" if number % 2 else "user", (Text(text),)) for number, text in enumerate(texts)]
        return service.codec.encode(service.defaults.for_chat(Conversation(messages=tuple(turns))), "").tokens

    try:
        first, other, longer = encode("yes"), encode("no"), encode("yes", "so", "and")
    except InvalidRequestError:
        return None
    start = len(first)
    while start and other.endswith(first[start - WIDTH :]):
        start -= WIDTH
    # A prompt may end with more, such as an opened thought, which the history of later turns lacks.
    end = common_length(first, longer) * WIDTH
    return first[start:end]
