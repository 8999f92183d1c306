"""Made-up traffic for eviction policies, as Mooncake records with blocks of 16 tokens. All of it is seeded."""

import heapq
from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice
from random import Random
from typing import Any

BLOCK_TOKENS = 16

Prompts = Iterator[list[int]]


def _fresh(rng: Random, num_blocks: float) -> list[int]:
    """The ids of blocks that no earlier prompt had."""
    return [rng.getrandbits(48) for _ in range(max(round(num_blocks), 1))]


def _size(rng: Random, median: float) -> float:
    return median * rng.lognormvariate(0, 0.7)


def _sessions(rng: Random, start: Callable[[], Iterator[tuple[list[int], float]]]) -> Prompts:
    """Sessions start at random, one in each unit of time. Each yields a prompt, and the pause that follows it."""
    serials = count()  # they break ties in the heap
    now = 0.0
    due: list[tuple[float, int, Iterator[tuple[list[int], float]]]] = []
    while True:
        now += rng.expovariate(1)
        heapq.heappush(due, (now, next(serials), start()))
        while due and due[0][0] <= now:
            time, serial, session = heapq.heappop(due)
            if turn := next(session, None):
                prompt, pause = turn
                yield prompt
                heapq.heappush(due, (time + pause, serial, session))


def chats(rng: Random) -> Prompts:
    """A few long system prompts, and conversations that end at any turn with the same chance."""
    systems = [_fresh(rng, 60) for _ in range(8)]

    def chat() -> Iterator[tuple[list[int], float]]:
        prompt = rng.choice(systems)
        while True:
            prompt = prompt + _fresh(rng, _size(rng, 8))
            yield prompt, 20 * rng.lognormvariate(0, 1)
            if rng.random() < 0.3:
                return

    return _sessions(rng, chat)


def agents(rng: Random) -> Prompts:
    """Long loops at a steady pace, with a tail that never comes back, and now and then a compaction."""

    def agent() -> Iterator[tuple[list[int], float]]:
        prompt = _fresh(rng, 20)
        pace = _size(rng, 0.7)
        for _ in range(rng.randrange(5, 50)):
            if rng.random() < 0.03:
                prompt = prompt[:20]
            prompt = prompt + _fresh(rng, _size(rng, 3))
            yield prompt + _fresh(rng, 4), _size(rng, pace)

    return _sessions(rng, agent)


def documents(rng: Random) -> Prompts:
    """Questions about documents whose popularity follows Zipf's law."""
    texts = [_fresh(rng, _size(rng, 40)) for _ in range(1000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(texts) + 1)))
    while True:
        yield rng.choices(texts, cum_weights=weights)[0] + _fresh(rng, 3)


def loop(rng: Random) -> Prompts:
    """The same prompts over and over in the same order: the worst case for LRU."""
    prompts = [_fresh(rng, 40) for _ in range(150)]
    while True:
        yield from prompts


def recency(rng: Random) -> Prompts:
    """A prompt is the likelier the more recently it was used, and nothing else matters: LRU cannot be beaten."""
    stack: list[list[int]] = []
    while True:
        depth = int(rng.expovariate(1 / 100))
        is_repeat = depth < len(stack) and rng.random() < 0.8
        prompt = stack.pop(depth) if is_repeat else _fresh(rng, _size(rng, 40))
        stack.insert(0, prompt)
        yield prompt


def scans(rng: Random) -> Prompts:
    """Conversations, with bursts of long prompts that are used once."""
    talk = chats(rng)
    while True:
        yield from islice(talk, 250)
        yield from (_fresh(rng, _size(rng, 120)) for _ in range(50))


def shifting(rng: Random) -> Prompts:
    """Popular documents, all of which are replaced every 500 requests."""
    while True:
        yield from islice(documents(rng), 500)


def phases(rng: Random) -> Prompts:
    """One kind of traffic after another, so that what was learned goes stale."""
    while True:
        for workload in (documents, agents, recency, chats):
            yield from islice(workload(rng), 1000)


WORKLOADS = {each.__name__: each for each in (chats, agents, documents, loop, recency, scans, shifting, phases)}


def generate(name: str, num_requests: int, seed: int = 0) -> list[dict[str, Any]]:
    prompts = islice(WORKLOADS[name](Random(seed)), num_requests)
    return [
        {"timestamp": 1000 * index, "input_length": BLOCK_TOKENS * len(ids), "output_length": 4, "hash_ids": ids}
        for index, ids in enumerate(prompts)
    ]
