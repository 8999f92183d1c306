"""What goes wrong during the soak: to the disk, to the tenants file, and through one tenant's requests."""

import asyncio
import itertools
import os
import random
import resource
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.rig import WORDS, Reply, Server
from bench.soak.weights import LOUD_TOKEN
from runtime.prompt import runs

TENANT = "rough"

_PAUSE_S = 2.0  # between two faults
_OUTAGE_S = 15.0
_CLOSED_WITHIN_S = 100.0
_LONG_WORDS = 50_000
_OVERLOADED = 429, 529


class Faults:
    def __init__(self, server: Server, rng: random.Random, expect: Callable[[object, str], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._server = server
        self._rng = rng
        self._expect = expect

    async def run(self, end: float) -> None:
        """The faults of one group take turns, and the groups run side by side."""
        groups = [
            [self.damaged_chunks, self.full_disk, self.damaged_chunks, self.hung_disk],
            [self.large_schemas, self.crashing_schema, self.dead_end_grammar, self.overflow, self.tool_references],
            [self.huge_header, self.disconnects_while_tokenizing, self.too_many_choices, self.reload_tenants],
            [self.silent_connections],
        ]

        async def cycle(group: list[Any]) -> None:
            for fault in itertools.cycle(group):
                await asyncio.sleep(_PAUSE_S)
                if time.monotonic() > end:
                    return
                await fault()
                self.counts[fault.__name__.replace("_", " ")] += 1

        await asyncio.gather(*map(cycle, groups))

    # The disk

    def _some_chunks(self, count: int) -> list[Path]:
        chunks = sorted(self._server.folder.glob("cache/*/*.safetensors"))
        return self._rng.sample(chunks, min(count, len(chunks)))

    async def damaged_chunks(self) -> None:
        for path in self._some_chunks(10):
            with suppress(FileNotFoundError), path.open("r+b") as file:  # the server may just have deleted it
                place = self._rng.randrange(max(file.seek(0, os.SEEK_END), 1))
                match self._rng.choice(["cut", "overwrite", "delete"]):
                    case "cut":
                        file.truncate(place)
                    case "overwrite":
                        os.pwrite(file.fileno(), b"damage", place)
                    case "delete":
                        path.unlink()

    async def full_disk(self) -> None:
        """With a limit of 0 on the size of the core's files, every write fails."""
        before = self._server.core.rlimit(resource.RLIMIT_FSIZE)
        self._server.core.rlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        await asyncio.sleep(_OUTAGE_S)
        self._server.core.rlimit(resource.RLIMIT_FSIZE, before)

    async def hung_disk(self) -> None:
        """Chunks become names of a pipe, and opening one hangs until somebody opens its other end."""
        pipe = self._server.folder / "pipe"
        os.mkfifo(pipe)
        paths = self._some_chunks(200)
        for path in paths:
            link = pipe.with_name("link")
            os.link(pipe, link)
            link.replace(path)
        await asyncio.sleep(_OUTAGE_S)
        for path in paths:
            path.unlink(missing_ok=True)
        os.close(os.open(pipe, os.O_RDWR))
        pipe.unlink()

    # Requests

    async def _send(self, route: str, body: dict[str, Any]) -> Reply:
        while (reply := await self._server.call(route, body, TENANT)).status in _OVERLOADED:
            await asyncio.sleep(0.5)
        return reply

    async def _complete(self, status: int, cause: bytes, **fields: Any) -> None:
        reply = await self._send("/v1/completions", {"prompt": "a", "max_tokens": 8} | fields)
        is_right = reply.status == status and cause in reply.body
        self._expect(is_right, f"a fault gave {reply.status}, not {status}: {bytes(reply.body[:200])!r}")

    async def large_schemas(self) -> None:
        def schema() -> dict[str, Any]:
            tag = self._rng.getrandbits(32)
            return {"type": "object", "properties": {f"f{tag}_{i}": {"type": "string"} for i in range(700)}}

        await asyncio.gather(*(self._complete(200, b"", json_schema=schema()) for _ in range(8)))

    async def crashing_schema(self) -> None:
        """It overflows llguidance's stack."""
        links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(5000)}
        await self._complete(400, b"too complex", json_schema={"$defs": links | {"d5000": {}}, "$ref": "#/$defs/d0"})

    async def dead_end_grammar(self) -> None:
        await self._complete(400, b"partway", ebnf='start: "ab" dead\ndead: dead "c"')

    async def overflow(self) -> None:
        await self._complete(500, b"--kv-cache-dtype", prompt=[100, LOUD_TOKEN, 100])

    async def too_many_choices(self) -> None:
        await self._complete(400, b"--max-queued-requests", n=128)

    async def tool_references(self) -> None:
        tool = {"name": "big", "description": "word " * 20_000, "input_schema": {}, "defer_loading": True}
        references = [{"type": "tool_reference", "tool_name": "big"}] * 1000
        messages = [
            {"role": "user", "content": "Find a tool."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "search", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": references}]},
        ]
        tools = [{"name": "search", "input_schema": {}}, tool]
        reply = await self._send("/v1/messages", {"max_tokens": 1, "tools": tools, "messages": messages})
        self._expect(reply.status == 400, f"1,000 references to a large tool gave {reply.status}")

    def _long_chat(self) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": " ".join(self._rng.choices(WORDS, k=_LONG_WORDS))}]}

    async def fill_the_store_of_tokens(self) -> None:
        """Beforehand, or the long texts of the next fault would fill it slowly, and look like a leak."""
        for _ in range(runs.BUDGET_BYTES // (_LONG_WORDS * 8)):  # a word takes over 8 bytes, as text and as a token
            (await self._send("/v1/messages/count_tokens", self._long_chat())).check()

    async def disconnects_while_tokenizing(self) -> None:
        body = self._long_chat()
        calls = [self._server.call("/v1/messages/count_tokens", body, TENANT) for _ in range(16)]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls), 0.1)

    # Connections

    async def _send_and_wait(self, data: bytes) -> None:
        """The server must be the one to close the connection."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        writer.write(data)
        try:
            with suppress(ConnectionError):
                await asyncio.wait_for(reader.read(), _CLOSED_WITHIN_S)
        except TimeoutError:
            self._expect(False, f"a connection stayed open after {data[:40]!r}")
        writer.transport.abort()

    async def huge_header(self) -> None:
        await self._send_and_wait(b"GET /health HTTP/1.1\r\nx: " + b"x" * 20_000_000)

    async def silent_connections(self) -> None:
        await asyncio.gather(*map(self._send_and_wait, [b"", b"POST /generate HTTP/1.1\r\nhost: loc"] * 25))

    # The tenants file

    async def reload_tenants(self) -> None:
        """First a broken file, and then the good one."""
        path = self._server.folder / "tenants.toml"
        good = path.read_text()
        for text in good[:-3], good:
            path.write_text(text)
            self._server.process.send_signal(signal.SIGHUP)
            await asyncio.sleep(1)
