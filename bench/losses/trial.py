"""Runs interleaved chats against servers of several kinds, and sets each `usage.engine.loss` beside the truth.

The truth comes from outside the diagnosis. A change is known because the traffic planted it. All else is seen by
comparing the very tokens of a request with those of its chat's request before, which the traffic also knows.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import httpx

from bench.losses.apis import post_chat, post_messages
from bench.losses.stand_in import Script, serving
from bench.losses.traffic import EDITING, FAULTY, HEALTHY, STOCK_REPLIES, Ask, Chat, Json, Said, Traffic
from radix.tokens import WIDTH, common_length, unpack
from runtime.config import Config
from runtime.diagnosis.advice import ADVICE
from runtime.front.generation import Record
from runtime.scheduling.step import Limits

# As Qwen3's, it keeps the reasoning only in the turns since the user last asked something.
_FORGETFUL_TEMPLATE = (
    "{% set last = namespace(question=0) %}{% for message in messages %}"
    "{% if message.role == 'user' and not message.content.startswith('<tool_response>') %}"
    "{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content and loop.index0 > last.question %}"
    "<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
_CHATS_AT_ONCE = 24
_LEAST_COPIED_TOKENS = 4  # a shorter run that two texts share is chance


class World(NamedTuple):
    name: str
    kinds: tuple[Callable[[Traffic], Chat], ...]
    capacity: int = 1 << 22
    checkpoint_slots: int = 0
    thinks: bool = False
    replicas: int = 1


WORLDS = (
    World("roomy", HEALTHY + EDITING + FAULTY),
    World("thinking", HEALTHY, thinks=True),
    World("tight", HEALTHY + EDITING, capacity=16384),
    World("checkpoints", HEALTHY + EDITING + FAULTY, checkpoint_slots=64),
    World("replicas", HEALTHY, replicas=2),
)


class Verdict(NamedTuple):
    scenario: str
    truth: str | None
    answer: Json | None
    true_tokens: int
    is_placed: bool = True  # the answer has the planted block and advice

    @property
    def reason(self) -> str | None:
        return self.answer["reason"] if self.answer else None


@dataclass
class _Running:
    chat: Chat
    ask: Ask
    post: Callable[[httpx.AsyncClient, Ask], Awaitable[tuple[Said, Json]]]
    left: dict[bool, bytes] = field(default_factory=dict)  # the tokens last computed, by `Ask.is_aside`


async def run(world: World, model: str, folder: Path, num_chats: int, traffic: Traffic) -> list[Verdict]:
    template = folder / "forgetful.jinja"
    template.write_text(_FORGETFUL_TEMPLATE)
    config = Config(
        model_path=model,
        load_format="dummy",
        chat_template=str(template) if world.thinks else None,
        dp_size=world.replicas,
        disable_prewarm=True,
        min_cacheable_tokens=64,
    )
    limits = Limits(
        capacity=world.capacity,
        context_length=min(8192, world.capacity),
        max_rows=4,
        step_tokens=8192,
        checkpoint_slots=world.checkpoint_slots,
    )
    rng = traffic.rng
    script = Script()
    waiting = [world.kinds[number % len(world.kinds)](traffic) for number in range(num_chats)]
    running: list[_Running] = []
    verdicts = []
    async with serving(config, script, limits) as (service, http):
        records: asyncio.Queue[Record] = asyncio.Queue()
        service.observers.append(records.put_nowait)
        while waiting or running:
            while waiting and len(running) < _CHATS_AT_ONCE:
                chat = waiting.pop()
                running.append(_Running(chat, next(chat), rng.choice([post_messages, post_chat])))
            one = rng.choice(running)
            script.set(service, _reply_to(one.ask, traffic, thinks=world.thinks))
            reply, usage = await one.post(http, one.ask)
            verdicts.append(_judge(world, one, await records.get(), usage))
            try:
                one.ask = one.chat.send(reply)
            except StopIteration:
                running.remove(one)
    return verdicts


def _reply_to(ask: Ask, traffic: Traffic, *, thinks: bool) -> str:
    rng = traffic.rng
    text = rng.choice(STOCK_REPLIES) if rng.random() < 0.1 else traffic.prose(6, 120)
    if ask.wants_call and not thinks:
        call = {"name": ask.tools[0]["name"], "arguments": {"path": f"src/{rng.randrange(20)}.py"}}
        text = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    return f"{traffic.prose(10, 80)}\n</think>\n\n{text}" if thinks else text


def _judge(world: World, one: _Running, record: Record, usage: Json) -> Verdict:
    ask = one.ask
    prompt = record.prompt.tokens
    hit = usage["cached_tokens"]
    before = one.left.get(ask.is_aside, b"")
    one.left[ask.is_aside] = prompt + record.replies[0].tokens[:-WIDTH]
    if not before or (len(ask.history) == 1 and ask.scenario != "retries"):
        return Verdict(ask.scenario or "parallel_chats", None, usage["loss"], 0)

    common = min(common_length(prompt, before), len(prompt) // WIDTH - 1)
    truth, scenario = ask.planted, ask.scenario
    # A branch may also start at a reply that the cache has only with its reasoning.
    follows_a_fresh_reply = scenario != "retries" and (scenario != "branches" or hit < record.prompt.spans[-2].end)
    if world.thinks and follows_a_fresh_reply:
        truth, scenario = "template_rewrote", "rewritten_thinking"
    elif world.checkpoint_slots:
        if scenario == "interruptions":
            truth = "no_checkpoint"
        elif not truth and any(hit < span.end <= common for span in record.prompt.spans):
            # A marker was rounded down into an earlier message.
            truth, scenario = "no_checkpoint", "late_markers"
    elif hit < common and not truth:
        truth, scenario = ("other_replica", "moved_chats") if world.replicas > 1 else ("evicted", "evictions")
    # The last message is new, unless this is a retry.
    end = len(prompt) // WIDTH if ask.scenario == "retries" else max(record.prompt.spans[-2].end, common)
    true_tokens = _count_copied(before, prompt, common, hit, end) if truth else 0
    return Verdict(scenario or "parallel_chats", truth, usage["loss"], true_tokens, _is_placed(ask, usage["loss"]))


def _is_placed(ask: Ask, loss: Json | None) -> bool:
    if not loss or not ask.planted:
        return True
    return (loss["block"] or "").startswith(ask.block) and (not ask.cause or loss["advice"] == ADVICE[ask.cause])


def _count_copied(before: bytes, prompt: bytes, common: int, hit: int, end: int) -> int:
    """The prompt's tokens between `hit` and `end` that a diff finds in the sequence before."""
    old = unpack(before)[common:].tolist()
    new = unpack(prompt)[max(common, hit) : end].tolist()
    matches = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return max(common - hit, 0) + sum(match.size for match in matches if match.size >= _LEAST_COPIED_TOKENS)
