"""OpenVINO GenAI as a side. It has telemetry, so it runs without a network, behind `openvino_server.py`."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bench.serving.rows import Chats, Decode, Prefill, Row
from bench.serving.servers import Server, serving_offline
from bench.serving.sides import Side

_SERVER = Path(__file__).with_name("openvino_server.py")
_VARIABLES = {"OPENVINO_TELEMETRY_OPTOUT": "1"}

_KV_TYPES = ("KV_CACHE_PRECISION=f16", "")  # its default has 8 bits
_LONG_STEPS = "max_num_batched_tokens=2048"
# Requests that arrive together each compute their system prompt. Those that wait find it in the cache.
# This flag is our server's, and needs no new load.
_AT_ONCE = re.compile(r"at_once=(\d+)")
_FEW_AT_ONCE = tuple(f"at_once=3 {flags}".strip() for flags in _KV_TYPES)


class OpenVino(Side):
    """The model stays loaded for as long as the rows have the same flags."""

    name = "OpenVINO"
    may_round = True  # its activations, to bfloat16 or int8, on a CPU that has instructions for those

    def __init__(self, python: Path, gguf: Path, threads: int, vocab_size: int) -> None:
        self._command = [str(python.absolute()), "-I", str(_SERVER), str(gguf.absolute())]
        self._command.append(f"INFERENCE_NUM_THREADS={threads}")
        self._vocab_size = vocab_size
        self._rng = random.Random(0)
        self._process = ExitStack()
        self._server: Server | None = None
        self._flags = _KV_TYPES[0]

    def candidates(self, row: Row) -> Sequence[str]:
        if isinstance(row, Chats):
            return ["", *_FEW_AT_ONCE]
        return [*_KV_TYPES, _LONG_STEPS] if isinstance(row, Prefill) else _KV_TYPES

    def rate(self, row: Prefill | Decode, flags: str) -> float:
        self._load(flags)
        return row.rate(self)

    @contextmanager
    def serving(self, flags: str) -> Iterator[Server]:
        with self._process:  # its cache cannot be emptied, so the chats are the end of it
            server = self._load(flags)
            if limit := _AT_ONCE.search(flags):
                server.post("/limit", {"at_once": int(limit[1])})
            yield server

    def likeliest(self, prompts: list[list[int]], count: int) -> list[dict[int, float]]:
        reply = self._generate(prompts, 1, logprobs=1)
        return [dict(zip(*each, strict=True)) for each in zip(reply["output_ids"], reply["logprobs"], strict=True)]

    def tokens(self, count: int) -> list[int]:
        return self._rng.sample(range(self._vocab_size), count)

    def generate_s(self, prompts: list[list[int]], new_tokens: int, cached: int | None = None) -> float:
        """It does not report its hits. They are whole blocks of 32 tokens, as the rows' prefixes are."""
        reply = self._generate(prompts, new_tokens)
        assert all(len(output) == new_tokens for output in reply["output_ids"])
        return reply["seconds"]

    def close(self) -> None:
        self._process.close()

    def _generate(self, prompts: list[list[int]], new_tokens: int, **options: int) -> Any:
        return self._load(self._flags).post("/generate", {"input_ids": prompts, "new_tokens": new_tokens, **options})

    def _load(self, flags: str) -> Server:
        flags = _AT_ONCE.sub("", flags).strip()
        if self._server is None or flags != self._flags:
            self.close()
            self._server = self._process.enter_context(serving_offline([*self._command, *flags.split()], _VARIABLES))
            self._process.callback(setattr, self, "_server", None)
            self._flags = flags
        return self._server
