"""The bodies that the soak's ordinary clients send."""

import random
from dataclasses import dataclass, field
from typing import Any

from bench.rig import WORDS

CANARY = "zanzibar"  # every prompt has this word, so finding it in a log shows a leak

_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_OPTIONS: list[dict[str, Any]] = [{"n": 3}, {"stop": ["e "]}, {"json_schema": _SCHEMA}, {"presence_penalty": 1}]
_OPTIONS += [{}] * 5


@dataclass
class Chat:
    texts: list[str] = field(default_factory=list)  # a system text, and then the turns
    response_id: str | None = None  # of its latest stored response


class Traffic:
    """New conversations from a fixed stock of texts. New texts would take an hour to fill the tokenizer's cache."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._systems = [self._text(100, 300) for _ in range(12)]
        self._turns = [self._text(5, 60) for _ in range(100)]

    def _text(self, least: int, most: int) -> str:
        return " ".join([*self._rng.choices(WORDS, k=self._rng.randint(least, most)), CANARY])

    def request(self, chat: Chat, route: str, *, stream: bool) -> dict[str, Any]:
        """The body of a conversation's next request, which is added to `chat`."""
        rng = self._rng
        history = chat.texts
        if not history or len(history) > 7 or rng.random() < 0.2:
            history[:] = [rng.choice(self._systems), rng.choice(self._turns)]
            chat.response_id = None
        else:
            history += rng.choices(self._turns, k=2)
        length = rng.choice([1, 4, 8, 8, 16, 16, 32, 96])
        sampling = {"temperature": rng.choice([0, 1])}  # greedy replies repeat, so their drafts are mostly right
        options = rng.choice(_OPTIONS) | sampling
        if route == "/generate":
            params = options | {"max_new_tokens": length}
            return {"text": "<|im_end|>".join(history), "sampling_params": params, "stream": stream}
        body: dict[str, Any] = {"stream": stream, "max_tokens": length, "no_store": rng.random() < 0.05} | sampling
        if route == "/v1/completions":
            prompt = "<|im_end|>".join(history)
            return body | options | {"prompt": rng.choice([prompt, [prompt, history[0]]]), "logprobs": 5}
        marker = {"type": "ephemeral", "ttl": rng.choice(["5m", "5m", "1h"]), "scope": rng.choice(["org", "global"])}
        system = [{"type": "text", "text": history[0], "cache_control": marker}]
        turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(history[1:])]
        if route == "/v1/messages":
            return body | {"system": system, "messages": turns, "cache_control": {"type": "ephemeral"}}
        if route == "/v1/responses":
            body |= {"instructions": history[0], "truncation": "auto", "prompt_cache_retention": "in_memory"}
            if chat.response_id:
                return body | {"previous_response_id": chat.response_id, "input": history[-1]}
            return body | {"input": turns}
        return body | options | {"messages": [{"role": "system", "content": system}, *turns]}
