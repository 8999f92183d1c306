"""The rows of the table: the work that every side does, and its limit. Rates are in tokens a second."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, Protocol

from bench.serving.limits import Roofline
from bench.serving.servers import Server


class Engine(Protocol):
    """A side that takes token ids, and has a prefix cache."""

    def tokens(self, count: int) -> list[int]:
        """Random tokens, all different."""

    def generate_s(self, prompts: list[list[int]], new_tokens: int, cached: int | None = None) -> float:
        """The time of one greedy call. `cached` is the hit that each prompt must get."""


class Turn(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None  # not every server tells


@dataclass(frozen=True)
class Prefill:
    title: str
    new: int
    cached: int = 0
    trials: int = 3  # in each run, on every side

    def rate(self, engine: Engine) -> float:
        prefix = engine.tokens(self.cached)
        if prefix:
            engine.generate_s([prefix], 1)
        times = []
        for first in engine.tokens(self.trials):  # these differ, so no trial hits another
            prompt = [*prefix, first, *engine.tokens(self.new - 1)]
            times.append(engine.generate_s([prompt], 1, self.cached))
        return self.new / median(times)

    def limit(self, roofline: Roofline) -> float:
        return self.new / roofline.step_s(self.cached, self.new)


@dataclass(frozen=True)
class Decode:
    """The prompts are cached before the clock starts, so that each of the timed steps has one token a sequence."""

    title: str
    sequences: int
    steps: int
    prompt: int = 0
    is_shared: bool = False
    trials: int = 1

    def rate(self, engine: Engine) -> float:
        prefixes: list[list[int]] = [[]]
        if self.prompt:
            firsts = engine.tokens(1 if self.is_shared else self.sequences)
            prefixes = [[first, *engine.tokens(self.prompt - 1)] for first in firsts]
            engine.generate_s(prefixes, 1)
        lasts = iter(engine.tokens(self.trials * self.sequences))
        times = []
        for _ in range(self.trials):
            prompts = [[*prefixes[index % len(prefixes)], next(lasts)] for index in range(self.sequences)]
            times.append(engine.generate_s(prompts, self.steps, self.prompt))
        return self.sequences * self.steps / median(times)

    def limit(self, roofline: Roofline) -> float:
        shared = self.prompt if self.is_shared else 0
        starts = range(self.prompt, self.prompt + self.steps)
        least_s = sum(roofline.step_s(start, 1, self.sequences, shared) for start in starts)
        return self.sequences * self.steps / least_s


_WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work night point home water room mother area money story fact
month book eye job word business issue side kind head house service friend father power hour game line end member law
car city name team minute idea body back parent face level office door health person art war history party result"""


def _text(seed: str, words: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


@dataclass(frozen=True)
class Chats:
    """Whole conversations over HTTP, on a fresh server. The rate is of output tokens, over the time of all turns."""

    title: str
    chats: int = 12
    turns: int = 4
    at_once: int = 8
    systems: int = 3
    system_words: int = 1270  # each is one token
    user_words: int = 60
    reply_tokens: int = 24

    def run(self, server: Server) -> tuple[float, list[Turn]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(self.at_once) as clients:
            chats = list(clients.map(lambda index: self._chat(server, index), range(self.chats)))
        seconds = time.perf_counter() - start
        turns = [turn for chat in chats for turn in chat]
        return len(turns) * self.reply_tokens / seconds, turns

    def limit(self, roofline: Roofline, turns: Sequence[Turn]) -> float:
        """The arithmetic for the tokens that these turns did not find in the cache, and for the replies."""
        least_s = 0.0
        for turn in turns:
            cached = turn.cached_tokens or 0
            computed = turn.prompt_tokens - cached + self.reply_tokens - 1
            least_s += roofline.arithmetic_s(cached, computed, self.reply_tokens)
        return len(turns) * self.reply_tokens / least_s

    def _chat(self, server: Server, index: int) -> list[Turn]:
        settings = {"model": "any", "temperature": 0, "max_tokens": self.reply_tokens, "ignore_eos": True}
        settings["chat_template_kwargs"] = {"enable_thinking": False}  # the servers have different defaults
        messages = [{"role": "system", "content": _text(f"system {index % self.systems}", self.system_words)}]
        turns = []
        for number in range(self.turns):
            messages.append({"role": "user", "content": _text(f"user {index} {number}", self.user_words)})
            reply = server.post("/v1/chat/completions", {"messages": messages, **settings})
            content = reply["choices"][0]["message"]["content"]
            assert content, "an empty reply would make the next prompt shorter"
            messages.append({"role": "assistant", "content": content})
            usage = reply["usage"]
            assert usage["completion_tokens"] == self.reply_tokens
            turns.append(Turn(usage["prompt_tokens"], usage.get("prompt_tokens_details", {}).get("cached_tokens")))
        return turns


Row = Prefill | Decode | Chats

ROWS: dict[str, Row] = {
    "prefill-512": Prefill("Prefill 512", 512),
    "prefill-2048": Prefill("Prefill 2,048", 2048, trials=1),
    "prefill-4096": Prefill("Prefill 4,096", 4096, trials=1),
    "extend": Prefill("32 new tokens after 2,048 cached", 32, cached=2048, trials=5),
    "decode-1": Decode("Decode, one sequence", 1, steps=64, trials=3),
    "decode-deep": Decode("Decode, one sequence after 1,024", 1, steps=64, prompt=1024),
    "decode-16": Decode("Decode, 16 sequences", 16, steps=32, prompt=64),
    "decode-shared": Decode("Decode, 16 sequences sharing 2,048", 16, steps=32, prompt=2048, is_shared=True),
    "chats": Chats("Multi-turn chats over HTTP"),
}
