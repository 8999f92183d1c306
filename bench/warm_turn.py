"""What it costs to prepare a long conversation, cold and with one new message, and to read a reply.

python -m bench.warm_turn [--model-path NAME] [--chat-template FILE] [--tokens 30000] [--messages 20 200 1000]
"""

import random
import statistics
import time
from collections.abc import Callable

import tyro

from radix.tokens import WIDTH
from runtime.config import DEFAULT_MODEL
from runtime.model.config import resolve
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Conversation, Marker, Message, Prompt, Text, Tool


def prose(codec: Codec, rng: random.Random, num_tokens: int) -> str:
    """Sentences of the vocabulary's common words, which are one token each."""
    words: list[str] = []
    while len(words) < num_tokens:
        word = codec.tokenizer.piece(rng.randrange(300, 5000))
        if word.startswith(b" ") and word[1:].isalpha():
            words.append("." if len(words) % 15 == 14 else word.decode())
    return "".join(words).strip()


def timed(encode: Callable[[Conversation, str], Prompt], chat: Conversation, tenant: str) -> tuple[Prompt, float]:
    start = time.perf_counter()
    prompt = encode(chat, tenant)
    return prompt, time.perf_counter() - start


def measure_turn(codec: Codec, num_tokens: int, num_messages: int, rounds: int) -> str:
    rng = random.Random(0)
    history = tuple(
        Message("assistant" if index % 2 else "user", (Text(prose(codec, rng, num_tokens // num_messages)),))
        for index in range(num_messages)
    )
    chat = Conversation(messages=(*history, Message("user", (Text(prose(codec, rng, 50), Marker()),))))
    cold_s = []
    warm_s = []
    for index in range(rounds):
        cold, seconds = timed(codec.encode, chat, f"cold {num_messages} {index}")
        cold_s.append(seconds)
        tenant = f"warm {num_messages} {index}"  # each tenant has a cache of its own
        codec.encode(Conversation(messages=history), tenant)
        warm, seconds = timed(codec.encode, chat, tenant)
        warm_s.append(seconds)
        if warm != cold:
            raise SystemExit("the warm prompt differs from the cold one")
    cold_ms = statistics.median(cold_s) * 1e3
    warm_ms = statistics.median(warm_s) * 1e3
    size = len(cold.tokens) // WIDTH
    return f"{num_messages:>8} {size:>7} {cold_ms:>8.1f} {warm_ms:>8.2f} {warm_ms / cold_ms:>9.3f}"


def measure_reply(codec: Codec, stop: tuple[str, ...], tools: tuple[Tool, ...], rounds: int) -> float:
    """Microseconds for each token."""
    chat = Conversation(messages=(Message("user", (Text("Go on."),)),), tools=tools)
    prompt = codec.encode(chat, "reader")
    tokens = codec.tokenizer.encode(prose(codec, random.Random(1), 5000))
    seconds = []
    for _ in range(rounds):
        reader = codec.reader(chat, prompt, constrained=False, stop=stop, skip_special_tokens=True, keep_stop=False)
        start = time.perf_counter()
        for token in tokens:
            reader.push(token)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / len(tokens) * 1e6


def main(
    model_path: str = DEFAULT_MODEL,
    chat_template: str | None = None,
    tokens: int = 30000,
    messages: tuple[int, ...] = (20, 200, 1000),
    rounds: int = 9,
) -> None:
    codec = Codec.load(resolve(model_path, "auto"), chat_template, None)
    print("messages  tokens  cold ms  warm ms warm/cold")
    for num_messages in messages:
        print(measure_turn(codec, tokens, num_messages, rounds))
    plain = measure_reply(codec, (), (), rounds)
    full = measure_reply(codec, ("\n\nUser:", "END"), (Tool("search", None, {"type": "object"}),), rounds)
    print(f"reading a reply: {plain:.1f} us a token; {full:.1f} with two stop strings and a tool")


if __name__ == "__main__":
    tyro.cli(main)
