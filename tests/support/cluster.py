"""Replicas that are threads, and chats to send to replicas of any kind."""

import asyncio
import json
import random
import socket
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

from runtime.core.startup import core_around
from runtime.front.fleet import Fleet
from tests.support.server import LiveServer, ScriptedRunner, wait_until

MARK = {"cache_control": {"type": "ephemeral"}}


class ThreadFleet(Fleet):
    """Each core is a thread around a scripted runner."""

    step_s = 0.0
    new_runner = ScriptedRunner

    async def _recruit(self):
        self.runners = {}
        await asyncio.gather(*(self.grow() for _ in range(self._start.config.dp_size)))

    async def grow(self, runner=None):
        number = self.free_number()
        link = self.add_link(number)
        self.runners[number] = runner or self.new_runner()
        await link.open(core_around(self.runners[number]))
        await self.bring_up(number, link, self._start.folder)

    async def kill(self, number):
        await self._links[number].close()


class FleetServer(LiveServer):
    def __init__(self, fleet=ThreadFleet, **flags):
        self.connect = fleet
        super().__init__(**flags)
        self.fleet = self.service._link

    def slow_down(self, step_s):
        for runner in self.fleet.runners.values():
            runner.step_s = step_s


def prose(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=length))


class Chat:
    """A conversation on the Messages API that marks its system prompt and its last turn, or nothing."""

    def __init__(self, seed, system, marked=True):
        self.seed = seed
        self.mark = MARK if marked else {}
        self.system = [{"type": "text", "text": system, **self.mark}]
        self.messages = []
        self.usages = []

    def body(self, **fields):
        """Of the next turn."""
        text = prose(f"{self.seed} {len(self.messages)}", 80)
        last = {"role": "user", "content": [{"type": "text", "text": text, **self.mark}]}
        return {"model": "m", "max_tokens": 4, "system": self.system, "messages": [*self.messages, last]} | fields

    def turn(self, http, **options):
        body = self.body()
        reply = http.post("/v1/messages", json=body, **options)
        assert reply.status_code == 200, reply.text
        asked = body["messages"][-1]["content"][0]["text"]
        self.messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": "I see."}]
        self.usages.append(reply.json()["usage"])
        return self.usages[-1]

    def stuck(self):
        """For each later turn: did it find what the turn before had left?"""
        for before, usage in zip(self.usages, self.usages[1:], strict=False):
            written = before["cache_read_input_tokens"] + before["cache_creation_input_tokens"]
            if self.mark:
                yield usage["cache_read_input_tokens"] == written > 0
            else:
                yield usage["engine"]["cached_tokens"] >= before["input_tokens"]


def converse(http, chats, turns, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        for _ in range(turns):
            list(pool.map(lambda chat: chat.turn(http), chats))


def cores_under(pid):
    """The core processes among the descendants of a process, oldest first."""
    cores = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "runtime.core" in process.cmdline():
                cores.append(process)
    return sorted(cores, key=lambda core: (core.create_time(), core.pid))


def stats_of(http):
    return http.get("/cache/stats").json()


def wait_for_load(http, running, waiting=0):
    wait_until(lambda: ((stats := stats_of(http))["running"], stats["waiting"]) == (running, waiting))


@contextmanager
def open_request(url, body):
    """Sends to /generate, reads nothing, and hangs up at the end."""
    address, data = urlsplit(url), json.dumps(body).encode()
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(data) + data
        )
        yield


def endless(first_token, length=40, n=1, **fields):
    params = {"max_new_tokens": 8000, "ignore_eos": True, "n": n}
    return {"input_ids": [first_token] * length, "sampling_params": params} | fields
