"""The rows of the table. Each does the same work through radixserve and through llama.cpp, and gives tokens a second.

Our time is that of the whole call, from outside. `llama-bench` and `llama-batched-bench` time only the model.
"""

import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from bench.serving.limits import Roofline
from bench.serving.servers import Server, radixserve_command, serving
from runtime import Engine

_FLASH_ATTENTION = ("-fa on", "-fa off")
_ALSO_UNIFIED = (*_FLASH_ATTENTION, "-fa on -kvu", "-fa off -kvu")


@dataclass
class Ours:
    model: str
    threads: int
    vocab_size: int
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, device="cpu", threads=self.threads)

    def close(self) -> None:
        if engine := self.__dict__.pop("engine", None):
            engine.shutdown()

    def tokens(self, count: int) -> list[int]:
        return self.rng.sample(range(self.vocab_size), count)

    def generate_s(self, prompts: list[list[int]], new_tokens: int, cached: int | None = None) -> float:
        """`cached` is the hit that the row stands for: any other would make it a different workload."""
        engine, params = self.engine, {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        start = time.perf_counter()
        outputs = engine.generate(input_ids=prompts, sampling_params=params)
        elapsed = time.perf_counter() - start
        for output in outputs:
            assert len(output["output_ids"]) == new_tokens and cached in (None, output["meta_info"]["cached_tokens"])
        return elapsed


@dataclass(frozen=True)
class Peer:
    folder: Path
    gguf: Path
    threads: int

    def command(self, tool: str, flags: str) -> list[str]:
        return [str(self.folder / tool), "-m", str(self.gguf), "-t", str(self.threads), *flags.split()]

    def report(self, tool: str, flags: str) -> Any:
        done = subprocess.run(self.command(tool, flags), capture_output=True, text=True, errors="replace")
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise SystemExit(f"{tool} {flags} failed:\n{done.stderr[-2000:]}")
        return json.loads(lines[-1])

    def bench(self, flags: str) -> float:
        return float(median(self.report("llama-bench", f"{flags} -o jsonl")["samples_ts"]))


@dataclass(frozen=True)
class Prefill:
    title: str
    new: int
    cached: int = 0
    trials: int = 3  # in each run, on both sides
    peer_tool = "llama-bench"
    peer_flags = _FLASH_ATTENTION

    def ours(self, ours: Ours) -> float:
        ours.engine.flush_cache()
        prefix = ours.tokens(self.cached)
        if prefix:
            ours.generate_s([prefix], 1)
        prompts = [[*prefix, first, *ours.tokens(self.new - 1)] for first in ours.tokens(self.trials)]
        return self.new / median(ours.generate_s([prompt], 1, self.cached) for prompt in prompts)

    def peer(self, peer: Peer, flags: str) -> float:
        return peer.bench(f"-p {self.new} -n 0 -d {self.cached} -r {self.trials} {flags}")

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
    peer_flags: tuple[str, ...] = _FLASH_ATTENTION

    @property
    def peer_tool(self) -> str:
        return "llama-bench" if self.sequences == 1 else "llama-batched-bench"

    def ours(self, ours: Ours) -> float:
        return self.sequences * self.steps / median(self._trial_s(ours) for _ in range(self.trials))

    def _trial_s(self, ours: Ours) -> float:
        ours.engine.flush_cache()
        firsts = ours.tokens(1 if self.is_shared else self.sequences)
        prefixes = [[first, *ours.tokens(self.prompt)][: self.prompt] for first in firsts]
        if self.prompt:
            ours.generate_s(prefixes, 1)
        prompts = [[*prefixes[i % len(prefixes)], last] for i, last in enumerate(ours.tokens(self.sequences))]
        return ours.generate_s(prompts, self.steps, self.prompt)

    def peer(self, peer: Peer, flags: str) -> float:
        if self.sequences == 1:
            return peer.bench(f"-p 0 -n {self.steps} -d {self.prompt} -r {self.trials} {flags}")
        work = f"-c 4096 -npp {self.prompt} -ntg {self.steps} -npl {self.sequences} {'-kvu -pps' * self.is_shared}"
        return float(peer.report(self.peer_tool, f"{work} {flags} --output-format jsonl")["speed_tg"])

    def limit(self, roofline: Roofline) -> float:
        starts = range(self.prompt, self.prompt + self.steps)
        least_s = sum(roofline.step_s(start, 1, self.sequences, self.prompt * self.is_shared) for start in starts)
        return self.sequences * self.steps / least_s


_WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work night point home water room mother area money story fact
month book eye job word business issue side kind head house service friend father power hour game line end member law
car city name team minute idea body back parent face level office door health person art war history party result"""


@dataclass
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
    usage: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # by side: each turn's (prompt, cached)
    peer_tool = "llama-server"
    peer_flags = _FLASH_ATTENTION

    def ours(self, ours: Ours) -> float:
        with serving(radixserve_command(ours.model, ours.threads)) as server:
            return self._run(server, "ours")

    def peer(self, peer: Peer, flags: str) -> float:
        with serving(peer.command(self.peer_tool, f"--offline -np {self.at_once} -c 20480 {flags}")) as server:
            return self._run(server, flags)

    def limit(self, roofline: Roofline) -> float:
        """The arithmetic for the tokens that we did not find in the cache, and for the replies."""
        least_s = sum(
            roofline.arithmetic_s(cached, prompt - cached + self.reply_tokens - 1, self.reply_tokens)
            for prompt, cached in self.usage["ours"]
        )
        return self.chats * self.turns * self.reply_tokens / least_s

    def cached_share(self, side: str) -> float:
        prompt, cached = map(sum, zip(*self.usage[side], strict=True))
        return cached / prompt

    def _run(self, server: Server, side: str) -> float:
        usage = self.usage[side] = []

        def text(seed: str, words: int) -> str:
            return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))

        def chat(index: int) -> None:
            messages = [{"role": "system", "content": text(f"system {index % self.systems}", self.system_words)}]
            for turn in range(self.turns):
                messages.append({"role": "user", "content": text(f"user {index} {turn}", self.user_words)})
                settings = {"temperature": 0, "max_tokens": self.reply_tokens, "ignore_eos": True}
                reply = server.post("/v1/chat/completions", {"model": "any", "messages": messages, **settings})
                assert reply["usage"]["completion_tokens"] == self.reply_tokens
                usage.append(
                    (reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"])
                )
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})

        start = time.perf_counter()
        with ThreadPoolExecutor(self.at_once) as clients:
            list(clients.map(chat, range(self.chats)))
        return len(usage) * self.reply_tokens / (time.perf_counter() - start)


Row = Prefill | Decode | Chats

ROWS: dict[str, Row] = {
    "prefill-512": Prefill("Prefill 512", 512),
    "prefill-2048": Prefill("Prefill 2,048", 2048, trials=1),
    "extend": Prefill("32 new tokens after 2,048 cached", 32, cached=2048, trials=5),
    "decode-1": Decode("Decode, one sequence", 1, steps=64, trials=3),
    "decode-16": Decode("Decode, 16 sequences", 16, steps=32, prompt=64, peer_flags=_ALSO_UNIFIED),
    "decode-shared": Decode("Decode, 16 sequences sharing 2,048", 16, steps=32, prompt=2048, is_shared=True),
    "chats": Chats("Multi-turn chats over HTTP"),
}


def first_token_s(ours: Ours, repeats: int) -> dict[str, float]:
    """A prompt of 2,080 tokens: cold, and then with other tokens after the first 2,048."""
    cold, warm = [], []
    for _ in range(repeats):
        prompt = ours.tokens(2048 + 32)
        ours.engine.flush_cache()
        cold.append(ours.generate_s([prompt], 1, 0))
        warm.append(ours.generate_s([prompt[:2048] + prompt[:2047:-1]], 1, 2048))
    return {"cold_s": median(cold), "warm_s": median(warm)}
