"""What the benchmark asks of a program that it measures, and the first such side: any checkout of radixserve."""

import json
import os
import random
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from bench.serving.rows import Decode, Prefill, Row
from bench.serving.servers import Server, serving

OURS = "radixserve"  # the name of the side that is this checkout
RELEASED = "released"

_WORKER = Path(__file__).with_name("worker.py")


class Side(ABC):
    name: str
    may_round = False  # more than a 16-bit model asks for

    @abstractmethod
    def candidates(self, row: Row) -> Sequence[str]:
        """The sets of flags that may be its fastest for this row."""

    @abstractmethod
    def rate(self, row: Prefill | Decode, flags: str) -> float: ...

    @abstractmethod
    def serving(self, flags: str) -> AbstractContextManager[Server]:
        """A server that has seen no chat."""

    @abstractmethod
    def likeliest(self, prompts: list[list[int]], count: int) -> list[dict[int, float]]:
        """The logprobs of the likeliest tokens after each prompt: of `count`, or of as many as it can tell."""

    def close(self) -> None:  # noqa: B027 (not every side keeps a process)
        """End what it has left running."""


class Checkout(Side):
    """radixserve as one folder of source has it.

    Its engine runs in a child process, so that two versions can take turns. Every checkout draws the same tokens.
    Drafts are off: the answers to random prompts repeat themselves, which would flatter us.
    """

    def __init__(self, name: str, root: Path, model: Path, threads: int, vocab_size: int) -> None:
        self.name = name
        self._root = root.resolve()
        self._model = str(model)
        self._threads = str(threads)
        self._vocab_size = vocab_size
        has_drafts = (self._root / "runtime" / "drafting" / "__init__.py").is_file()  # an older one refuses the flag
        self._settings = {"speculative_algorithm": "none"} if has_drafts else {}
        self._rng = random.Random(0)
        self._worker: subprocess.Popen[str] | None = None
        self._environment = os.environ | {
            "PYTHONPATH": f"{self._root}{os.pathsep}{self._root / 'kernels'}",
            "PYTHONSAFEPATH": "1",  # or the working directory, which is another checkout, would come first
        }

    def candidates(self, row: Row) -> Sequence[str]:
        return [""]

    def rate(self, row: Prefill | Decode, flags: str) -> float:
        self.flush_cache()
        return row.rate(self)

    def serving(self, flags: str, cache: Path | None = None) -> AbstractContextManager[Server]:
        """`cache` stands in for the user's, which keeps compiled kernels and what is known of GGUF files."""
        command = [sys.executable, "-m", "runtime", "--model-path", self._model, "--device", "cpu"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in self._settings.items()]
        caches = dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(cache)) if cache else {}
        return serving([*command, "--threads", self._threads, *flags.split()], self._environment | caches)

    def likeliest(self, prompts: list[list[int]], count: int) -> list[dict[int, float]]:
        outputs = self._generate(prompts, 1, return_logprob=True, top_logprobs_num=count)["outputs"]
        lists = [output["meta_info"]["output_top_logprobs"][0] for output in outputs]
        return [{token: logprob for logprob, token, _ in listed} for listed in lists]

    def tokens(self, count: int) -> list[int]:
        return self._rng.sample(range(self._vocab_size), count)

    def flush_cache(self) -> None:
        self._ask({"flush": True})

    def generate_s(self, prompts: list[list[int]], new_tokens: int, cached: int | None = None) -> float:
        reply = self._generate(prompts, new_tokens)
        for output in reply["outputs"]:
            assert len(output["output_ids"]) == new_tokens
            assert cached is None or output["meta_info"]["cached_tokens"] == cached, "it would be another workload"
        return reply["seconds"]

    def close(self) -> None:
        if self._worker:
            self._worker.communicate()  # the end of its input ends it
            self._worker = None

    def _generate(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> dict[str, Any]:
        """The `outputs` of one greedy call of `Engine.generate`, and its `seconds`."""
        params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._ask({"input_ids": prompts, "sampling_params": params, **options})

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._worker is None:
            command = [sys.executable, str(_WORKER), self._model, self._threads, json.dumps(self._settings)]
            pipe = subprocess.PIPE
            self._worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=self._environment, text=True)
            package = Path(self._read_reply()["package"])
            if package.parent.parent != self._root:
                raise SystemExit(f"{self._root} is not the checkout that Python imported: it found {package}")
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        return self._read_reply()

    def _read_reply(self) -> dict[str, Any]:
        assert self._worker and self._worker.stdout
        line = self._worker.stdout.readline()
        if not line:
            raise SystemExit(f"the engine in {self._root} failed; its error is above")
        return json.loads(line)
