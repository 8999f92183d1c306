"""Chats through a real server with a request log, to compare `simulate` with. A token is a byte."""

import json
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

from msgspec.structs import replace

from tests.support.chats import MARK
from tests.support.models import make_config
from tests.support.server import LiveServer, ScriptedRunner, wait_until

SHAPES = {"dense": {}, "recurrent": {"checkpoint_slots": 40}, "window": {"checkpoint_slots": 96, "window": 32}}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
# As Qwen3's does, it starts a reply with something that it leaves out of the history.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    chats: int = 6
    turns: int = 5
    system: int = 200  # bytes; so are the next two, on average
    question: int = 20
    reply: int = 120
    n: int = 1
    ending: str = "stop"  # or length, stop_string, or mixed
    tools: bool = False
    marked: bool = False
    retries: float = 0.0  # the share of requests that are sent twice
    rewrites: bool = False
    prewarm: bool = True
    waits_for_prewarm: bool = True
    clients: int = 1
    step_s: float = 0.0


def words(rng, length):
    return "".join(rng.choices("abcdefgh  ", k=rng.randint(length // 2, length * 3 // 2))).strip() + "."


class TalkingRunner(ScriptedRunner):
    """Says something else to each prompt and seed."""

    def __init__(self, traffic, capacity, shape):
        super().__init__(capacity, context_length=min(8192, capacity * 2 // 3))
        self.info = replace(self.info, limits=replace(self.info.limits, **SHAPES[shape]))
        self.step_s = traffic.step_s
        self.encode = None
        self._traffic = traffic

    def launch(self, step):
        for binding in step.bindings:
            rng = Random(zlib.crc32(binding.tokens[: binding.num_prompt_tokens].tobytes()) + binding.params.seed)
            text = words(rng, self._traffic.reply)
            if self._traffic.tools and rng.random() < 0.7:
                text += (
                    f"\n<tool_call>\n{json.dumps({'name': 'look', 'arguments': {'at': words(rng, 20)}})}\n</tool_call>"
                )
            self._rows[binding.row] = self.encode(text), binding.num_prompt_tokens
        return super().launch(replace(step, bindings=[]))


def serve(folder, traffic, capacity=200_000, shape="dense", seed=0, **flags):
    """Returns the log, and the hit rate that the callers were told."""
    folder = Path(folder)
    make_config(folder, max_position_embeddings=8192)
    log = folder / "requests.jsonl"
    if traffic.rewrites:
        (folder / "rewriting.jinja").write_text(REWRITING)
        flags["chat_template"] = str(folder / "rewriting.jinja")
    runner = TalkingRunner(traffic, capacity, shape)
    flags |= {"model_path": str(folder), "load_format": "dummy", "request_log": str(log), "min_cacheable_tokens": 64}
    with LiveServer(runner, disable_prewarm=not traffic.prewarm, **flags) as server:
        end = min(server.service.model.eos_token_ids)
        runner.encode = lambda text: [*memoryview(server.service.codec.encode(text, "script").tokens).cast("i"), end]
        with ThreadPoolExecutor(traffic.clients) as pool:
            clients = pool.map(lambda number: _converse(server, traffic, seed, number), range(traffic.clients))
            usages = [usage for client in clients for usage in client]
    return log, sum(usage["engine"]["cached_tokens"] for usage in usages) / sum(
        each["prompt_tokens"] for each in usages
    )


def _converse(server, traffic, seed, client):
    rng = Random(1000 * seed + client)
    systems = [words(Random(number), traffic.system) for number in range(2)]
    chats = [[{"role": "system", "content": rng.choice(systems)}] for _ in range(traffic.chats)]
    usages = []
    for messages in rng.sample(chats * traffic.turns, traffic.chats * traffic.turns):
        calls = messages[-1].get("tool_calls") or []
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": words(rng, 40)} for call in calls]
        if not calls:
            messages.append({"role": "user", "content": words(rng, traffic.question)})
        for _ in range(1 + (rng.random() < traffic.retries)):
            answer = (
                server.http.post("/v1/chat/completions", json=_body(traffic, messages, rng)).raise_for_status().json()
            )
            usages.append(answer["usage"])
        message = rng.choice(answer["choices"])["message"]
        messages.append(
            {key: message[key] for key in ("role", "content", "tool_calls") if message.get(key) is not None}
        )
        if traffic.rewrites and traffic.prewarm and traffic.waits_for_prewarm:
            _pause(server)
    return usages


def _body(traffic, messages, rng):
    body = {"model": "m", "messages": messages, "n": traffic.n, "seed": rng.randrange(2**30), "max_tokens": 1000}
    ending = rng.choice(["stop", "length", "stop_string"]) if traffic.ending == "mixed" else traffic.ending
    if ending == "length":
        body["max_tokens"] = max(traffic.reply // 2, 1)
    elif ending == "stop_string":
        body["stop"] = ["ab", "."]
    if traffic.tools:
        body["tools"] = [TOOL]
    return body | {"cache_control": MARK} if traffic.marked else body


def _pause(server):
    """Until the prewarms are done, as far as can be seen."""
    prewarmer = server.service.prewarmer
    wait_until(lambda: not server.service._jobs and not prewarmer._task and not prewarmer._unreported)
    time.sleep(0.001)
