"""What a prewarm gains for a chat's next turn, and what it costs a request that arrives meanwhile.

    python -m bench.prewarm --chat-template FILE [--model-path NAME] [--rounds 5] [--threads N]

FILE is a chat template that rewrites replies, such as Qwen3's. The same chats go to an engine with prewarms and to
one without. Nothing else should run on the machine.
"""

import random
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import tyro

from bench.rig import WORDS
from runtime import Engine
from runtime.config import DEFAULT_MODEL

Messages = list[dict[str, Any]]

_REPLY_TOKENS = 64, 256
_ROUND_WORDS = 150  # in each tool result
_NUM_TOOL_ROUNDS = 6
_QUIET_S = 1.0  # a prewarm that has computed nothing for so long is over
_TOOL = {"name": "read", "description": "Reads a file.", "input_schema": {"type": "object", "properties": {}}}


@dataclass
class Turn:
    first_token_s: float = 0.0
    hit: int = 0
    prompt_tokens: int = 0
    text: str = ""


@dataclass
class Results:
    next_turns: dict[str, list[Turn]] = field(default_factory=dict)  # by case
    arrivals_s: list[float] = field(default_factory=list)  # the first-token times of unrelated requests


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def words(seed: object, count: int) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


def story(seed: int) -> Messages:
    return [user(f"Write a long story in ten chapters, about these: {words(seed, 5)}.")]


def tool_loop(seed: int) -> Messages:
    """Its rounds have reasoning, which they lose once the user speaks again."""
    messages = [user(f"Read the files about {words(seed, 5)}, and sum them up.")]
    for number in range(_NUM_TOOL_ROUNDS):
        thought = {"type": "thinking", "thinking": f"I should read file {number} next.", "signature": ""}
        call = {"type": "tool_use", "id": f"call_{number}", "name": _TOOL["name"], "input": {}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": words((seed, number), _ROUND_WORDS)}
        messages += [{"role": "assistant", "content": [thought, call]}, user([result])]
    return messages


def ask(engine: Engine, messages: Messages, max_tokens: int, **fields: Any) -> Turn:
    turn = Turn()
    started = time.perf_counter()
    for event in engine.messages(messages=messages, max_tokens=max_tokens, temperature=0, stream=True, **fields):
        if event["type"] == "message_start":
            usage = event["message"]["usage"]
            turn.hit, turn.prompt_tokens = usage["engine"]["cached_tokens"], usage["input_tokens"]
        elif not turn.first_token_s:
            turn.first_token_s = time.perf_counter() - started
        if event["type"] == "content_block_delta":
            turn.text += event["delta"].get("text", "")
    return turn


def prewarmed(engine: Engine) -> int:
    count: int = engine.stats()["prewarmed_tokens"]
    return count


def pause(engine: Engine) -> None:
    before = None
    while before != (now := prewarmed(engine)):
        before = now
        time.sleep(_QUIET_S)


def next_turn(engine: Engine, messages: Messages, reply_tokens: int, *, pauses: bool, **fields: Any) -> Turn:
    engine.flush_cache()
    reply = ask(engine, messages, reply_tokens, **fields)
    if pauses:
        pause(engine)
    return ask(engine, [*messages, {"role": "assistant", "content": reply.text}, user("Go on.")], 8, **fields)


def arrivals(engine: Engine, seed: int, *, prewarms: bool) -> list[float]:
    """Short requests at random moments after a tool loop. With prewarms, only those that interrupted one count."""
    generator = random.Random(seed)
    engine.flush_cache()
    ask(engine, tool_loop(seed), 8, tools=[_TOOL])
    times_s = []
    counts = []
    for number in range(6):
        time.sleep(generator.uniform(0.02, 0.12))
        started = time.perf_counter()
        engine.generate(f"{number} {words(number, 6)}", {"max_new_tokens": 1, "temperature": 0})
        times_s.append(time.perf_counter() - started)
        counts.append(prewarmed(engine))
    pause(engine)
    final = prewarmed(engine)
    return [seconds for seconds, count in zip(times_s, counts, strict=True) if count < final or not prewarms]


def measure(flags: dict[str, Any], rounds: int, *, prewarms: bool) -> Results:
    results = Results()
    with Engine(**flags, disable_prewarm=not prewarms, speculative_algorithm="none") as engine:
        next_turn(engine, story(-1), 16, pauses=True)  # warms up the kernels and the template
        for seed in range(rounds):
            longest = _REPLY_TOKENS[-1]
            turns = {
                f"A reply of {count} tokens": next_turn(engine, story(seed), count, pauses=True)
                for count in _REPLY_TOKENS
            }
            turns[f"A reply of {longest} tokens, and no pause"] = next_turn(engine, story(seed), longest, pauses=False)
            loop = next_turn(engine, tool_loop(seed), 16, pauses=True, tools=[_TOOL])
            turns[f"A tool loop of {_NUM_TOOL_ROUNDS} rounds"] = loop
            for case, turn in turns.items():
                results.next_turns.setdefault(case, []).append(turn)
            results.arrivals_s += arrivals(engine, seed, prewarms=prewarms)
    return results


def report(without: Results, with_: Results) -> None:
    print("| The turn before | Prompt | Hit without | Hit with | First token without | First token with |")
    print("|---|--:|--:|--:|--:|--:|")
    for case, cold in without.next_turns.items():
        warm = with_.next_turns[case]
        if [turn.text for turn in cold] != [turn.text for turn in warm]:
            raise SystemExit(f"{case}: the prewarm has changed the next turn's answer")
        cells = [f"{statistics.median_low(turn.prompt_tokens for turn in cold):,}"]
        cells += [f"{statistics.median_low(turn.hit for turn in turns):,}" for turns in (cold, warm)]
        cells += [_ms(statistics.median(turn.first_token_s for turn in turns)) for turns in (cold, warm)]
        print(f"| {case} | {' | '.join(cells)} |")

    print("\n| First token of an unrelated request | Requests | Median | Longest |")
    print("|---|--:|--:|--:|")
    for name, times_s in ("On an idle server", without.arrivals_s), ("During a prewarm", with_.arrivals_s):
        if times_s:
            print(f"| {name} | {len(times_s)} | {_ms(statistics.median(times_s))} | {_ms(max(times_s))} |")
        else:
            print(f"| {name}: none, since the prewarms were over too soon | 0 | | |")


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def main(chat_template: str, model_path: str = DEFAULT_MODEL, rounds: int = 5, threads: int | None = None) -> None:
    flags = {"model": model_path, "chat_template": chat_template, "threads": threads}
    report(measure(flags, rounds, prewarms=False), measure(flags, rounds, prewarms=True))


if __name__ == "__main__":
    tyro.cli(main)
