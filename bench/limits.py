"""What large and hostile requests cost a real server, and its other callers: `python -m bench.limits`.

The first table sends each kind of request at a usual size and at ten times that, and gives the CPU time of the
server's two processes. The second sends requests at and past each limit, while another tenant streams, sends short
requests and polls /health. It gives the longest wait of each, and how far the server's memory rose.
The third does the same with a model of the default model's size, for the requests whose cost lies in the steps.
"""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from typing import Any, Literal

import tyro

from bench.rig import WORDS, Reply, Server, cpu_s, serving

Case = tuple[str, dict[str, Any] | bytes]

_CONTEXT = 131_072
_FLAGS = f"--max-total-tokens {4 * _CONTEXT}"
_FULL_SIZE: dict[str, Any] = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
_rng = random.Random(0)


def _text(num_words: int) -> str:
    """Random words, so that no cache has seen the text."""
    return " ".join(_rng.choices(WORDS, k=num_words))


def _schema(num_properties: int) -> dict[str, Any]:
    tag = _rng.getrandbits(16)
    return {"type": "object", "properties": {f"f{tag}_{i}": {"type": "string"} for i in range(num_properties)}}


def _tools(count: int, num_properties: int = 5) -> list[dict[str, Any]]:
    return [{"name": f"t{i}", "description": _text(20), "input_schema": _schema(num_properties)} for i in range(count)]


def _turns(count: int, num_words: int) -> list[dict[str, Any]]:
    """At least `count` messages, of which the first and the last are the user's."""
    roles = ["user", "assistant"] * (count // 2) + ["user"]
    return [{"role": role, "content": _text(num_words)} for role in roles]


def _completion(**fields: Any) -> Case:
    return "/v1/completions", {"prompt": "a", "max_tokens": 1, "temperature": 0, "ignore_eos": True} | fields


def _chat(**fields: Any) -> Case:
    return "/v1/chat/completions", {"messages": _turns(1, 1), "temperature": 0, "ignore_eos": True} | fields


def _probe(**fields: Any) -> Case:
    """A request that is prepared but never run. In a real one, attention's quadratic cost would hide all others."""
    return "/cache/probe", {"messages": _turns(1, 1), "max_tokens": 1} | fields


def _messages(**fields: Any) -> Case:
    _, body = _probe(**fields)
    return "/v1/messages", body


def _references(count: int) -> Case:
    """A tool result that names one tool of 100 kB again and again."""
    tools = [*_tools(1), {"name": "large", "description": _text(17_000), "input_schema": {}, "defer_loading": True}]
    call = {"type": "tool_use", "id": "call", "name": "t0", "input": {}}
    references = [{"type": "tool_reference", "tool_name": "large"}] * count
    result = {"type": "tool_result", "tool_use_id": "call", "content": references}
    turns = [*_turns(1, 1), {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return _messages(tools=tools, messages=turns)


def _large_schemas() -> list[Case]:
    return [_completion(json_schema=_schema(2000), max_tokens=8) for _ in range(48)]


# By name: the usual size, and what makes a request of any size.
_SCALED: dict[str, tuple[int, Callable[[int], Case]]] = {
    "words in a prompt": (10_000, lambda size: _probe(messages=_turns(1, size))),
    "messages": (200, lambda size: _probe(messages=_turns(size, 30))),
    "tools": (40, lambda size: _probe(tools=_tools(size))),
    "optional properties in a schema": (50, lambda size: _completion(json_schema=_schema(size))),
    "stop strings": (6, lambda size: _completion(stop=[_text(9) for _ in range(size)], max_tokens=64)),
    "choices": (12, lambda size: _completion(n=size, max_tokens=16)),
    "top logprobs": (12, lambda size: _chat(logprobs=True, top_logprobs=size, max_tokens=64)),
    "prompts in a batch": (64, lambda size: _completion(prompt=[_text(8) for _ in range(size)])),
}

Extremes = dict[str, Callable[[], Case | list[Case]]]  # the requests of a list are sent at once

_EXTREME: Extremes = {
    "nothing unusual": lambda: _completion(max_tokens=200),
    "a 5 MB prompt": lambda: _messages(messages=_turns(1, 830_000)),
    "a 31 MB prompt": lambda: _messages(messages=[{"role": "user", "content": _text(1000) * 5100}]),
    "10,000 messages, 30 MB": lambda: _messages(messages=_turns(1, 500) * 10_000),
    "1,024 tools, 15 MB": lambda: _messages(tools=_tools(1024, 450)),
    "1,000 references to a tool of 100 kB": lambda: _references(1000),
    "a prompt of 100,000 tokens": lambda: _completion(prompt=_text(100_000)),
    "1,900,000 token ids": lambda: _completion(prompt=[7] * 1_900_000),
    "10 million JSON values": lambda: ("/generate", b'{"text": "a", "x": [%b{}]}' % (b"{}," * 10**7)),
    "JSON a million deep": lambda: ("/generate", b"[" * 10**6),
    "a 40 MB body": lambda: ("/generate", b" " * 40_000_000),
    "2,000 optional properties, n = 128": lambda: _completion(json_schema=_schema(2000), n=128),
    "7,000 optional properties": lambda: _completion(json_schema=_schema(7000)),
    "48 distinct schemas of 2,000 properties": _large_schemas,
    "a batch of 4,096": lambda: _completion(prompt=["a"] * 4096),
    "the same, each with a 60 KB schema": lambda: _completion(prompt=["a"] * 4096, json_schema=_schema(2000)),
    "a million logprobs": lambda: _chat(n=16, logprobs=True, top_logprobs=128, max_tokens=480),
    "2 billion logprobs": lambda: _chat(n=128, logprobs=True, top_logprobs=128, max_tokens=_CONTEXT - 100),
}
_EXTREME_AT_FULL_SIZE: Extremes = {
    "nothing unusual": lambda: _completion(max_tokens=200),
    "a prompt of 8,000 tokens": lambda: _completion(prompt=_text(8000)),
    "16 prompts of 500 tokens": lambda: [_completion(prompt=_text(500)) for _ in range(16)],
    "the logprobs of a prompt of 2,000 tokens": lambda: _completion(prompt=_text(2000), echo=True, logprobs=5),
    "48 distinct schemas of 2,000 properties": _large_schemas,
    "n = 128": lambda: _completion(n=128, max_tokens=16, temperature=1, top_p=0.9),
}


def _anonymous_mb(server: Server) -> float:
    sizes = [process.memory_info() for process in (server.front, server.core)]
    return sum(size.rss - size.shared for size in sizes) / 1e6


def _cpu_s(server: Server) -> float:
    return cpu_s(server.front) + cpu_s(server.core)


async def _scaling(server: Server) -> None:
    print("| Size | Usual | CPU ms | At 10 times, CPU ms | Ratio |\n|---|--:|--:|--:|--:|")
    for name, (usual, make) in _SCALED.items():
        costs = []
        for size in (usual, 10 * usual):
            start_s = _cpu_s(server)
            count = 0
            while _cpu_s(server) - start_s < 0.5:  # CPU time is counted only in hundredths of a second
                reply = await server.call(*make(size), "sender")
                reply.check()
                count += 1
            costs.append((_cpu_s(server) - start_s) / count * 1000)
        print(f"| {name} | {usual:,} | {costs[0]:.0f} | {costs[1]:.0f} | {costs[1] / costs[0]:.1f} |", flush=True)


class _Neighbour:
    """The other callers: a tenant that streams and sends short requests, and a supervisor that polls /health."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.arrivals: list[float] = []  # when each piece of the stream came
        self.requests_s: list[float] = []
        self.checks_s: list[float] = []
        self.memory_mb: list[float] = []

    async def run(self) -> None:
        await asyncio.gather(self._stream(), self._ask(), self._poll())

    async def _stream(self) -> None:
        async def note(reply: Reply) -> None:
            self.arrivals.append(time.perf_counter())
            reply.body.clear()

        await self._server.call(*_completion(max_tokens=_CONTEXT, stream=True, logprobs=0), "neighbour", on_read=note)

    async def _ask(self) -> None:
        while True:
            reply = await self._server.call(*_completion(), "neighbour")
            reply.check()
            self.requests_s.append(reply.seconds)
            await asyncio.sleep(0.02)

    async def _poll(self) -> None:
        while True:
            check = asyncio.create_task(self._server.call("/health"))
            while not check.done():
                self.memory_mb.append(_anonymous_mb(self._server))
                await asyncio.sleep(0.01)
            self.checks_s.append(check.result().seconds)


def _encode(route: str, body: dict[str, Any] | bytes) -> tuple[str, bytes]:
    return route, body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


async def _extremes(server: Server, extremes: Extremes, only: str) -> None:
    print("| Request | Status | Seconds | Memory, MB | Stream, ms | Short request, ms | /health, ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, make in extremes.items():
        if only not in name:
            continue
        cases = make()
        encoded = [_encode(*case) for case in (cases if isinstance(cases, list) else [cases])]
        neighbour = _Neighbour(server)
        watching = asyncio.create_task(neighbour.run())
        await asyncio.sleep(0.2)
        before_mb = median(neighbour.memory_mb)
        replies = await asyncio.gather(*(server.call(route, data, "sender") for route, data in encoded))
        reply = max(replies, key=lambda reply: (reply.status, reply.seconds))
        await asyncio.sleep(0.2)
        gaps_s = [b - a for a, b in itertools.pairwise([*neighbour.arrivals, time.perf_counter()])]
        watching.cancel()
        with suppress(asyncio.CancelledError):
            await watching
        waits = " | ".join(f"{max(each) * 1000:.0f}" for each in (gaps_s, neighbour.requests_s, neighbour.checks_s))
        rise_mb = max(neighbour.memory_mb) - before_mb
        print(f"| {name} | {reply.status} | {reply.seconds:.2f} | {rise_mb:+.0f} | {waits} |", flush=True)
        if only and reply.status != 200:
            print(reply.body.decode())
        await server.until_idle()


def main(
    table: Literal["all", "scaling", "extremes", "full-size"] = "all", only: str = "", drafts: bool = False
) -> None:
    """`--only TEXT` keeps the rows of the last two tables that have it, and prints their refusals.

    Without `--drafts` there are none: random weights repeat themselves, which would make long outputs look cheap.
    """
    algorithm = f"--speculative-algorithm {'auto' if drafts else 'none'}"
    tenants = ["sender", "neighbour"]
    first_grammar = _completion(json_schema=_schema(1))  # it has more to load than later ones
    if table != "full-size":
        with serving(tenants, f"{_FLAGS} {algorithm}", max_position_embeddings=_CONTEXT) as server:
            asyncio.run(server.call(*first_grammar, "sender"))
            if table != "extremes":
                asyncio.run(_scaling(server))
            if table != "scaling":
                asyncio.run(_extremes(server, _EXTREME, only))
    if table in ("all", "full-size"):
        with serving(tenants, f"--threads 2 {algorithm}", None, **_FULL_SIZE) as server:
            asyncio.run(server.call(*first_grammar, "sender"))
            asyncio.run(_extremes(server, _EXTREME_AT_FULL_SIZE, only))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
