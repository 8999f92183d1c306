"""The programs that the benchmark compares: any checkout of radixserve, and llama.cpp."""

import json
import os
import random
import subprocess
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from bench.serving.servers import Server, serving

_WORKER = Path(__file__).with_name("worker.py")


class Checkout:
    """radixserve as one folder of source has it.

    Its engine runs in a child process, so that two versions can take turns. Every checkout draws the same tokens.
    """

    def __init__(self, name: str, root: Path, model: Path, threads: int, vocab_size: int) -> None:
        self.name = name
        self._root = root.resolve()
        self._model = str(model)
        self._threads = str(threads)
        self._vocab_size = vocab_size
        self._rng = random.Random(0)
        self._worker: subprocess.Popen[str] | None = None
        self._environment = os.environ | {
            "PYTHONPATH": f"{self._root}{os.pathsep}{self._root / 'kernels'}",
            "PYTHONSAFEPATH": "1",  # or the working directory, which is another checkout, would come first
        }

    def tokens(self, count: int) -> list[int]:
        """Random tokens, all different."""
        return self._rng.sample(range(self._vocab_size), count)

    def flush_cache(self) -> None:
        self._ask({"flush": True})

    def generate(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> dict[str, Any]:
        """The `outputs` of one greedy call of `Engine.generate`, and its `seconds`."""
        params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self._ask({"input_ids": prompts, "sampling_params": params, **options})

    def generate_s(self, prompts: list[list[int]], new_tokens: int, cached: int | None = None) -> float:
        """`cached` is the hit that each prompt must get, since any other would make it a different workload."""
        reply = self.generate(prompts, new_tokens)
        for output in reply["outputs"]:
            assert len(output["output_ids"]) == new_tokens
            assert cached is None or output["meta_info"]["cached_tokens"] == cached
        return reply["seconds"]

    def serving(self, flags: str = "") -> AbstractContextManager[Server]:
        command = [sys.executable, "-m", "runtime", "--model-path", self._model, "--device", "cpu"]
        return serving([*command, "--threads", self._threads, *flags.split()], self._environment)

    def close(self) -> None:
        if self._worker:
            self._worker.communicate()  # the end of its input ends it
            self._worker = None

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._worker is None:
            command = [sys.executable, str(_WORKER), self._model, self._threads]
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


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    gguf: Path
    threads: int

    def report(self, tool: str, flags: str) -> Any:
        """The last line of JSON that a benchmark tool prints."""
        done = subprocess.run(self._command(tool, flags), capture_output=True, text=True, errors="replace")
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise SystemExit(f"{tool} {flags} failed:\n{done.stderr[-2000:]}")
        return json.loads(lines[-1])

    def bench(self, flags: str) -> float:
        """The median rate of `llama-bench`, in tokens a second."""
        return float(median(self.report("llama-bench", f"{flags} -o jsonl")["samples_ts"]))

    def serving(self, flags: str) -> AbstractContextManager[Server]:
        return serving(self._command("llama-server", f"--offline {flags}"))

    def _command(self, tool: str, flags: str) -> list[str]:
        return [str(self.folder / tool), "-m", str(self.gguf), "-t", str(self.threads), *flags.split()]
