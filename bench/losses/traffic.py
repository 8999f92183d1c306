"""Chats with planted causes of loss, and chats without any.

A chat is a generator. It yields its next request with the cause that it has planted, and is sent the reply.
"""

import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pydoc_data.topics import topics
from random import Random
from typing import Any, NamedTuple, TypeAlias

from runtime.diagnosis.advice import Cause

# From Python's own manual.
ENGLISH = [word for word in " ".join(topics.values()).split() if word.isascii() and len(word) < 16 and "<" not in word]
_STOCK_QUESTIONS = "Hi", "Go on.", "Thanks! What else?", "Why?"
STOCK_REPLIES = "OK.", "Sure, one moment."
_CLOCKS = "%Y-%m-%d %H:%M:%S", "%H:%M:%S", "%A, %d %B %Y, %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ"

Json: TypeAlias = dict[str, Any]


class Said(NamedTuple):
    role: str  # user, assistant or tool
    text: str
    thinking: str = ""
    call: Json | None = None  # its id, name and input. A tool's message has the call that it answers


@dataclass(frozen=True)
class Ask:
    """One request, for either API."""

    system: str
    history: tuple[Said, ...]
    tools: tuple[Json, ...] = ()
    salt: str = ""
    beta: str = ""
    wants_call: bool = False  # the stand-in for the model then calls a tool
    is_marked: bool = False
    planted: str | None = None  # the reason that a diagnosis should give
    block: str = ""  # how the path of the block that it names should start
    cause: Cause | None = None  # and the advice, where only one is right
    scenario: str = ""
    is_aside: bool = False  # it begins a conversation of its own, and its chat goes on from the request before

    def planting(self, scenario: str, reason: str | None, block: str = "", cause: Cause | None = None) -> "Ask":
        return replace(self, scenario=scenario, planted=reason, block=block, cause=cause)


Chat: TypeAlias = Generator[Ask, Said, None]
Change: TypeAlias = Callable[[Ask], Ask]


@dataclass
class Traffic:
    rng: Random
    words: list[str]  # texts are passages of these
    scale: int = 1  # divides the lengths of texts, for a tokenizer with short tokens
    systems: list[str] = field(init=False)
    tools: list[Json] = field(init=False)
    script: list[str] = field(init=False)  # questions that many chats ask

    def __post_init__(self) -> None:
        preamble = self.prose(60, 60)
        self.systems = [f"{preamble} {self.prose(40, 400)}" for _ in range(3)]
        self.systems.append(f"{self.prose(4, 4)}. " * (60 // self.scale))
        self.script = [self.prose(6, 40) for _ in range(8)]
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        names = "read", "write", "search", "run", "fetch"
        self.tools = [{"name": name, "description": self.prose(10, 40), "input_schema": schema} for name in names]

    def prose(self, least: int, most: int) -> str:
        length = max(self.rng.randint(least, most) // self.scale, 4)
        start = self.rng.randrange(len(self.words) - length)
        return " ".join(self.words[start : start + length])

    def question(self, number: int) -> Said:
        chance = self.rng.random()
        if chance < 0.15:
            return Said("user", self.rng.choice(_STOCK_QUESTIONS))
        return Said("user", self.script[number % len(self.script)] if chance < 0.3 and number else self.prose(6, 80))

    def opening(self, *, has_tools: bool | None = None) -> Ask:
        has_tools = self.rng.random() < 0.4 if has_tools is None else has_tools
        tools = tuple(self.tools[:4]) * has_tools
        return Ask(self.rng.choice(self.systems), (self.question(0),), tools, is_marked=self.rng.random() < 0.3)

    def following(self, ask: Ask, reply: Said) -> Ask:
        """The next turn of a chat that only appends."""
        said = (
            Said("tool", self.prose(20, 150), call=reply.call)
            if reply.call
            else self.question(len(ask.history) // 2 + 1)
        )
        wants_call = bool(ask.tools) and self.rng.random() < 0.6
        return replace(ask, history=(*ask.history, reply, said), wants_call=wants_call).planting("", None)

    def converse(self, ask: Ask, change: Change | None = None, chance: float = 0.7) -> Chat:
        """Three to seven turns, some of them with a change."""
        for _ in range(self.rng.randint(3, 7)):
            reply = yield ask
            if self.rng.random() < 0.1:
                reply = yield ask.planting("retries", None)
            ask = self.following(ask, reply)
            if change and self.rng.random() < chance:
                ask = change(ask)

    # Each method from here on is one kind of chat.

    def parallel_chats(self) -> Chat:
        return self.converse(self.opening())

    def canned_replies(self) -> Chat:
        """The client puts a stock phrase in place of what the model wrote."""

        def can(ask: Ask) -> Ask:
            *earlier, _, question = ask.history
            history = (*earlier, Said("assistant", "Noted."), question)
            return replace(ask, history=history, scenario="canned_replies")

        return self.converse(self.opening(has_tools=False), can, chance=1)

    def imported_chats(self) -> Chat:
        """Its first request has a history already, with stock phrases in it."""
        ask = self.opening(has_tools=False)
        history = [Said("user", self.prose(20, 200))]
        for number in range(self.rng.randint(1, 3)):
            history += [Said("assistant", self.rng.choice(STOCK_REPLIES)), self.question(number)]
        return self.converse(replace(ask, history=tuple(history), scenario="imported_chats"))

    def branches(self) -> Chat:
        """The user goes back to an earlier question, and asks another in its place."""

        def rewind(ask: Ask) -> Ask:
            questions = [index for index, said in enumerate(ask.history) if said.role == "user"]
            history = (*ask.history[: self.rng.choice(questions)], Said("user", self.prose(6, 80)))
            return replace(ask, history=history, scenario="branches")

        return self.converse(self.opening(), rewind, chance=0.3)

    def sub_agents(self) -> Chat:
        """An agent hands its last words to one or two others, which have some of its tools and system prompt."""
        ask = self.opening(has_tools=True)
        for _ in range(self.rng.randint(2, 4)):
            reply = yield ask
            system = f"{ask.system[: self.rng.randrange(len(ask.system))]} {self.prose(20, 100)}"
            task = Said("user", f"{ask.history[0].text} {reply.text} {self.prose(6, 20)}")
            for number in range(self.rng.randint(1, 2)):
                aside = Ask(f"You are helper {number}. {system}", (task,), ask.tools[1:3], is_aside=True)
                answer = yield replace(aside, scenario="sub_agents")
                if self.rng.random() < 0.5:
                    yield replace(self.following(aside, answer), scenario="sub_agents")
            ask = self.following(ask, reply)

    def clocks(self) -> Chat:
        now = datetime(2026, 3, 1) + timedelta(seconds=self.rng.randrange(10**7))
        style = self.rng.choice(_CLOCKS)

        def tick() -> str:
            nonlocal now
            now += timedelta(seconds=self.rng.randint(1, 900))
            return f"It is {now.strftime(style)}."

        return self._with_varying_line(tick, "clocks", "timestamp")

    def ids(self) -> Chat:
        return self._with_varying_line(lambda: f"Request {uuid.UUID(int=self.rng.getrandbits(128))}.", "ids", None)

    def reordered_tools(self) -> Chat:
        def rotate(ask: Ask) -> Ask:
            kept = self.rng.randrange(len(ask.tools) - 1)
            tools = (*ask.tools[:kept], *ask.tools[kept + 1 :], ask.tools[kept])
            return replace(ask, tools=tools).planting("reordered_tools", "tools_changed", f"tools.{kept}", "tool_order")

        return self.converse(self.opening(has_tools=True), rotate)

    def added_tools(self) -> Chat:
        def toggle(ask: Ask) -> Ask:
            tools = tuple(self.tools[: 9 - len(ask.tools)])
            return replace(ask, tools=tools).planting("added_tools", "tools_changed", "tools.4", "tool_set")

        return self.converse(self.opening(has_tools=True), toggle)

    def trimmed_history(self) -> Chat:
        """The oldest exchange goes, or a summary takes its place."""

        def trim(ask: Ask) -> Ask:
            replies = [index for index, said in enumerate(ask.history) if said.role == "assistant"]
            if len(replies) < 2:
                return ask
            summary = (Said("user", f"So far: {self.prose(20, 60)}"), *ask.history[replies[1] :])
            history = ask.history[2:] if ask.history[2].role == "user" and self.rng.random() < 0.7 else summary
            return replace(ask, history=history).planting("trimmed_history", "messages_changed", "messages.")

        return self.converse(self.opening(), trim)

    def cleared_results(self) -> Chat:
        def clear(ask: Ask) -> Ask:
            for index, said in enumerate(ask.history[:-1]):
                if said.role == "tool" and said.text != "[cleared]":
                    history = (*ask.history[:index], said._replace(text="[cleared]"), *ask.history[index + 1 :])
                    return replace(ask, history=history).planting(
                        "cleared_results", "messages_changed", f"messages.{index}."
                    )
            return ask

        return self.converse(replace(self.opening(has_tools=True), wants_call=True), clear)

    def namespaces(self) -> Chat:
        def move(ask: Ask) -> Ask:
            name = f"feature-{self.rng.getrandbits(32)}"
            ask = replace(ask, salt=name) if self.rng.random() < 0.5 else replace(ask, beta=name)
            return ask.planting("namespaces", "namespace_changed")

        return self.converse(self.opening(), move, chance=0.4)

    def interruptions(self) -> Chat:
        """The user stops a reply, and the client keeps only the part that it had shown."""

        def cut(ask: Ask) -> Ask:
            *earlier, reply, question = ask.history
            if reply.call or len(reply.text) < 400 // self.scale:
                return ask
            shown = reply._replace(text=reply.text[: reply.text.index(" ", len(reply.text) * 3 // 4)])
            return replace(ask, history=(*earlier, shown, question), scenario="interruptions")

        return self.converse(self.opening(has_tools=False), cut)

    def _with_varying_line(self, line: Callable[[], str], scenario: str, cause: Cause | None) -> Chat:
        ask = self.opening()
        words = ask.system.split(" ")
        place = self.rng.choice([0, self.rng.randrange(len(words)), len(words)])

        def system() -> str:
            return " ".join([*words[:place], line(), *words[place:]])

        def renew(ask: Ask) -> Ask:
            return replace(ask, system=system()).planting(scenario, "system_changed", "system.0", cause)

        return self.converse(replace(ask, system=system()), renew)


HEALTHY = Traffic.parallel_chats, Traffic.branches, Traffic.sub_agents, Traffic.imported_chats
EDITING = Traffic.canned_replies, Traffic.interruptions  # these change a reply, and yet compute nothing twice
FAULTY = (
    Traffic.clocks,
    Traffic.ids,
    Traffic.reordered_tools,
    Traffic.added_tools,
    Traffic.trimmed_history,
    Traffic.cleared_results,
    Traffic.namespaces,
)
