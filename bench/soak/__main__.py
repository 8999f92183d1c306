"""A long, rough load on a real server: `python -m bench.soak`. The status is 1 if anything went wrong.

Clients of several tenants use every API in waves that overflow the pool and the queue, with markers that soon expire.
A third of them disconnect, read slowly or stop reading. Faults are mixed in all the while, and one more tenant checks
that its lease holds. Then come the idle check, a flood, and SIGTERM under load. Drafts are on, and the soak also fails
if its load never reached them, the model's checkpoints or the Responses API.
"""

import asyncio
import random
import re
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

import tyro

from bench.rig import Reply, Server, key_of, serving
from bench.soak import faults, memory
from bench.soak.features import Features
from bench.soak.server import REMEMBERED_REQUESTS
from bench.soak.traffic import CANARY, Chat, Traffic
from bench.soak.weights import Kind, write_model
from runtime.core.grammar.pool import KEPT_UNUSED

_TENANTS = ["acme", "birch", "cedar", "delta"]
_KEEPER = "keeper"
_FLAGS = (
    "--max-total-tokens 4096 --context-length 1024 --max-running-requests 16 --max-queued-requests 24 "
    "--min-cacheable-tokens 64 --ttl-scale 0.02 --response-store-mb 2 --request-log {folder}/requests.jsonl"
)
_TIER_FLAGS = " --host-cache-tokens 8192 --cache-dir {folder}/cache --cache-dir-gb 0.008"
_ROUTES = ["/v1/messages", "/v1/chat/completions", "/v1/responses", "/v1/completions", "/generate"]
_OVERLOADED = {"/v1/messages": 529, "/v1/responses": 503}  # on the other routes it is 429
_STREAM_END = re.compile(rb'(data: \[DONE\]|"message_stop"\}|event: response\.(in)?completed?\ndata: .*)\n\n\Z')
_RESPONSE_ID = re.compile(rb'"id":"(resp_\w+)"')
_MANNERS = ["patient"] * 6 + ["leaves", "slow", "stalls"]
_BETA = "prompt-caching-scope-2026-01-05"
_WAVE_S = 5.0
_SAMPLES = 80  # of memory and of the pool, over the load
_HANG_S = 120.0
_MAX_GROWTH_MB = 8.0
# A draft history's index has its full size from 65,536 tokens on. Adaptive eviction remembers some 5,000 prompts.
_FILL_BATCHES = 260
_FILL_BATCH_SIZE = 5
_FILL_REPLY_TOKENS = 48
_EXPECTED_LOG_LINES = "tenants", "cache", "disk", "infinite"  # a warning or an error must be about a fault


class Soak:
    def __init__(self, server: Server, kind: Kind, seed: int) -> None:
        self.server = server
        self.features = Features(kind)
        self.rng = random.Random(seed)
        self.traffic = Traffic(self.rng)
        self.outcomes: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.refusals_s: list[float] = []
        self.faults = faults.Faults(server, self.rng, self.expect)
        self.terminated = False

    def expect(self, holds: object, failure: str) -> None:
        if not holds:
            self.failures[failure] += 1

    def later_wave(self) -> float:
        """The time of one of the next waves. All clients send at such times, so that their requests collide."""
        return (time.monotonic() // _WAVE_S + self.rng.randint(1, 8)) * _WAVE_S

    async def client(self, number: int, end: float) -> None:
        tenant = _TENANTS[number % len(_TENANTS)]
        manner = _MANNERS[number % len(_MANNERS)]
        pause_s = {"slow": 0.2, "stalls": _HANG_S}.get(manner, 0)  # after each read
        size = 2048 if pause_s else 2**16

        async def dawdle(_: Reply) -> None:
            await asyncio.sleep(pause_s)

        chat = Chat()
        while (wake := self.later_wave()) < end:
            await asyncio.sleep(wake - time.monotonic())
            goes_on = chat.response_id and self.rng.random() < 0.5
            route = "/v1/responses" if goes_on else self.rng.choice(_ROUTES)
            body = self.traffic.request(chat, route, stream=pause_s > 0 or self.rng.random() < 0.6)
            patience_s = {"leaves": self.rng.expovariate(4), "stalls": self.rng.uniform(1, 20)}.get(manner, _HANG_S)
            call = self.server.call(route, body, tenant, beta=_BETA, read_bytes=size, on_read=dawdle)
            served_before = self.outcomes["served"]
            try:
                self.judge(chat, route, body, await asyncio.wait_for(call, patience_s))
            except TimeoutError:
                others = self.outcomes["served"] - served_before  # many if it starved, few on an overloaded machine
                self.expect(patience_s < _HANG_S, f"{route} hung while {others} other requests were served")
                self.outcomes["disconnected"] += 1

    def judge(self, chat: Chat, route: str, body: dict[str, Any], reply: Reply) -> None:
        self.expect(reply.complete, f"{route} was cut short")
        if reply.status == _OVERLOADED.get(route, 429):
            self.expect("retry-after" in reply.headers, f"{route} refused with no retry-after")
            self.refusals_s.append(reply.seconds)
            self.outcomes["refused"] += 1
        elif reply.status == 200 and b'"error":{"' in reply.body:
            self.expect(b"the queue is full" in reply.body, f"{route} ended with {bytes(reply.body[-200:])!r}")
            self.outcomes["refused in the stream"] += 1
        elif reply.status == 400 and b"previous_response_not_found" in reply.body:  # the store is small
            self.outcomes["previous response gone"] += 1
            chat.response_id = None
        else:
            self.expect(reply.status == 200, f"{route} gave {reply.status}: {bytes(reply.body[:200])!r}")
            if body["stream"]:
                self.expect(_STREAM_END.search(reply.body), f"a stream of {route} had no end")
            self.outcomes["served"] += 1
            self.features.count_served(route, body, reply)
            if (found := _RESPONSE_ID.search(reply.body)) and not body["no_store"]:
                chat.response_id = found[1].decode()

    async def keep_a_lease(self, end: float) -> None:
        """Every repeat of one request must be billed as a read, and get the same answer to the last bit.

        The repeats resume from the lease's checkpoint, and the earlier answers give them drafts.
        """
        system = [{"type": "text", "text": f"{CANARY} " * 40, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
        body = {"messages": messages, "max_tokens": 24, "temperature": 0, "logprobs": True}
        first = None
        while time.monotonic() < end:
            reply = await self.server.call("/v1/chat/completions", body, _KEEPER)
            if reply.status == 429:
                await asyncio.sleep(0.5)
                continue
            answer = reply.json()
            bill = answer["usage"]["prompt_tokens_details"]
            if first:
                self.expect(bill["cached_tokens"], f"a lease was lost: {answer['usage']['engine']['miss']}")
                self.expect(answer["choices"] == first["choices"], "an answer changed")
                self.outcomes["reads of one lease"] += 1
                # A failing disk may cost the KV of a lease, which is then computed again and still billed as a read.
                self.outcomes["hits of that lease"] += (
                    answer["usage"]["engine"]["cached_tokens"] >= bill["cached_tokens"]
                )
            elif bill["cache_write_tokens"]:  # until then the budget was full, and nothing was promised
                first = answer
            await asyncio.sleep(_WAVE_S)

    async def warm_up(self, tenant: str) -> None:
        """Fill the server's histories of the tenant's requests, so that their growth is not taken for a leak."""
        for _ in range(REMEMBERED_REQUESTS):
            body = self.traffic.request(Chat(), "/v1/messages", stream=False) | {"max_tokens": 1, "no_store": False}
            reply = await self.server.call("/v1/messages", body, tenant, beta=_BETA)
            reply.check()

    async def fill_the_core(self, tenant: str) -> None:
        """The same for the tenant's earlier output, which drafts come from, and for what eviction has seen."""
        body: dict[str, Any] = {"max_tokens": _FILL_REPLY_TOKENS, "ignore_eos": True}
        for _ in range(_FILL_BATCHES):
            body["prompt"] = [self.rng.choices(range(100, 200), k=20) for _ in range(_FILL_BATCH_SIZE)]
            reply = await self.server.call("/v1/completions", body, tenant, beta=_BETA)
            reply.check()

    async def load(self, num_clients: int, seconds: float) -> None:
        """Run the clients and watch the server. Memory is compared between the second quarter and the last."""
        start = time.monotonic()
        end = start + seconds
        clients = [self.client(number, end) for number in range(num_clients)]
        callers = asyncio.gather(self.keep_a_lease(end), self.faults.run(end), *clients)
        watcher = asyncio.create_task(self.features.watch(self.server, end))
        sizes = []
        pools = []
        print("minute  requests  front MB   core MB forker MB  pool used  leased  retractions")
        for tick in range(1, _SAMPLES + 1):
            elapsed_s = seconds * tick / _SAMPLES
            await asyncio.sleep(start + elapsed_s - time.monotonic())
            for route in ("/health", "/metrics", "/cache/dashboard"):
                self.expect((await self.server.call(route)).status == 200, f"{route} failed")
            stats = await self.server.stats()
            sizes.append(memory.measure(self.server))
            pools.append(1 - stats["free"] / stats["capacity"])
            if tick % 8 == 0:
                megabytes = "".join(f"{size:10.1f}" for size in sizes[-1].values())
                row = f"{elapsed_s / 60:6.1f}{self.outcomes.total():10,}{megabytes}{pools[-1]:11.0%}"
                print(f"{row}{stats['leased']:8}{stats['retractions']:13}", flush=True)
        await asyncio.gather(callers, watcher)

        quarter = _SAMPLES // 4
        for name in sizes[0]:
            early = median(each[name] for each in sizes[quarter : 2 * quarter])
            late = median(each[name] for each in sizes[-quarter:])
            self.expect(late - early < _MAX_GROWTH_MB, f"the memory of the {name} grew")
            print(f"Memory of the {name}: {early:.1f} MB in the second quarter, {late:.1f} MB in the last.")
        self.expect(self.outcomes["reads of one lease"], "no lease was ever granted")
        self.expect(self.outcomes["hits of that lease"], "the lease was billed, but its KV was never hit")
        self.expect(not self.features.unused, f"the load had no {', no '.join(self.features.unused)}")
        print(f"Features: {dict(self.features.counts)}.")
        print(f"Faults: {dict(self.faults.counts)}.")
        print(f"The pool was {median(pools):.0%} full at the median. Requests: {dict(self.outcomes)}.")
        if self.refusals_s:
            print(
                f"A refusal took {median(self.refusals_s):.2f} s at the median, {max(self.refusals_s):.2f} s at most."
            )

    async def check_idle(self) -> None:
        await asyncio.wait_for(self.server.until_idle(), _HANG_S)
        self.expect((await self.server.call("/cache/check")).status == 200, "an invariant is broken")
        for tenant in *_TENANTS, _KEEPER:
            await self.server.call("/cache/release", b"", tenant)
        await self.server.call("/flush_cache")
        stats = await self.server.stats()
        self.expect(stats["free"] == stats["capacity"], f"slots have leaked: {stats}")
        self.expect(len(self.server.front.net_connections()) <= 2, "connections have leaked")
        num_forks = sum(len(forker.children()) for forker in self.server.core.children())
        self.expect(num_forks <= KEPT_UNUSED, "grammars' processes have leaked")
        print(f"Idle, released and flushed: {stats['free']} of {stats['capacity']} slots are free.")

    async def generate(self, tenant: str, length: int, **fields: Any) -> Reply:
        body = {"prompt": CANARY, "max_tokens": length, "ignore_eos": True}
        return await self.server.call("/v1/completions", body | fields, tenant)

    async def flood(self) -> None:
        """One tenant keeps every row and the whole queue full of long requests, while another sends short ones."""

        async def flooder() -> None:
            while True:
                if (await self.generate(_TENANTS[0], 1000, temperature=0)).status != 200:
                    await asyncio.sleep(0.5)

        alone = [await self.generate(_TENANTS[1], 8) for _ in range(10)]
        flooders = asyncio.gather(*(flooder() for _ in range(64)))
        await asyncio.sleep(1)
        beside = [await asyncio.wait_for(self.generate(_TENANTS[1], 8), _HANG_S) for _ in range(10)]
        flooders.cancel()
        with suppress(asyncio.CancelledError):
            await flooders
        self.expect(all(reply.status == 200 for reply in beside), "a flood had another tenant refused")
        for name, replies in (("alone", alone), ("beside a flood", beside)):
            times = [reply.seconds * 1000 for reply in replies]
            print(f"A short request {name}: {median(times):.0f} ms at the median, {max(times):.0f} ms at most.")

    async def drain(self) -> None:
        """SIGTERM must let a stream finish. Afterwards, no log or metric may hold a prompt, a key or an error."""
        await self.server.until_idle()
        metrics = (await self.server.call("/metrics")).body.decode()

        async def terminate(_: Reply) -> None:
            if not self.terminated:
                self.terminated = True
                self.server.process.terminate()

        body = {"prompt": CANARY, "max_tokens": 200, "n": 4, "ignore_eos": True, "stream": True}
        reply = await self.server.call("/v1/completions", body, on_read=terminate)
        self.expect(reply.body.count(b'"finish_reason":"length"') == 4, "SIGTERM cut a stream")
        status = self.server.process.wait(_HANG_S)
        self.expect(status == 0 and not self.server.core.is_running(), "no clean exit")
        request_log = self.server.folder / "requests.jsonl"
        text = self.server.log.read_text() + request_log.read_text() + metrics
        for word in (CANARY, key_of(""), "Traceback"):
            at = text.find(word)
            self.expect(at < 0, f"the logs or the metrics have {text[at : at + 2000]!r}")
        for line in self.server.log.read_text().splitlines():
            _date, _time, level, message = line.split(maxsplit=3)
            is_expected = level == "INFO" or any(word in message for word in _EXPECTED_LOG_LINES)
            self.expect(is_expected, f"the log has {level} {message}")

    async def run(self, num_clients: int, seconds: float) -> None:
        await asyncio.gather(*map(self.warm_up, _TENANTS))
        await asyncio.gather(*map(self.fill_the_core, _TENANTS))
        await self.faults.fill_the_store_of_tokens()
        await self.load(num_clients, seconds)
        await self.check_idle()
        await self.flood()
        await self.drain()


def main(minutes: float = 20, clients: int = 200, tiers: bool = True, seed: int = 0, model: Kind = "recurrent") -> None:
    tenants = [*_TENANTS, _KEEPER, faults.TENANT]
    flags = _FLAGS + (_TIER_FLAGS if tiers else "")
    with serving(tenants, flags, partial(write_model, model), module="bench.soak.server") as server:
        soak = Soak(server, model, seed)
        asyncio.run(soak.run(clients, minutes * 60))
    for failure, count in soak.failures.most_common(20):
        print(f"FAILED {count} times: {failure}")
    print("The soak failed." if soak.failures else "The soak passed.")
    raise SystemExit(bool(soak.failures))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
