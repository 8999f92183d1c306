"""llama.cpp as a side. Its two benchmark tools make their own random tokens, and time only the model."""

import json
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from bench.serving.rows import Chats, Decode, Prefill, Row
from bench.serving.servers import Server, serving
from bench.serving.sides import Side

_FLASH_ATTENTION = ("-fa on", "-fa off")
_ALSO_UNIFIED_KV = (*_FLASH_ATTENTION, "-fa on -kvu", "-fa off -kvu")
# With a slot for each client, llama-server computes a system prompt for each. With fewer, requests wait, and then find
# theirs in its prompt cache. `-sps 0` makes it look there every time.
_SLOTS = (*(f"-np 8 {flags}" for flags in _ALSO_UNIFIED_KV), *(f"-np 3 -sps 0 {flags}" for flags in _FLASH_ATTENTION))

_WARM_UP_TOKENS = 32  # llama-bench's own warm-up is the whole prompt, which would double the row's time
# It lists nothing after half a character, so a grammar picks the token. The logprobs are those before the grammar.
_ONE_TOKEN = {"n_predict": 1, "grammar": 'root ::= "a"'}


def tool_for(row: Row) -> str:
    if isinstance(row, Chats):
        return "llama-server"
    return "llama-batched-bench" if isinstance(row, Decode) and row.sequences > 1 else "llama-bench"


@dataclass(frozen=True)
class LlamaCpp(Side):
    name = "llama.cpp"
    folder: Path
    gguf: Path
    threads: int
    has_windows: bool

    def candidates(self, row: Row) -> Sequence[str]:
        if isinstance(row, Chats) and self.has_windows:  # it can then resume at any token, not only at checkpoints
            return [*_SLOTS, *(f"{flags} --swa-full" for flags in _SLOTS)]
        if isinstance(row, Chats):
            return _SLOTS
        is_batch = isinstance(row, Decode) and row.sequences > 1 and not row.is_shared
        return _ALSO_UNIFIED_KV if is_batch else _FLASH_ATTENTION

    def rate(self, row: Prefill | Decode, flags: str) -> float:
        if isinstance(row, Prefill):
            lengths = row.new if row.cached else f"{_WARM_UP_TOKENS},{row.new}"
            work = f"-p {lengths} -n 0 -d {row.cached} --no-warmup"
        elif row.sequences == 1:
            work = f"-p 0 -n {row.steps} -d {row.prompt}"
        else:
            work = f"-c 4096 -npp {row.prompt} -ntg {row.steps} -npl {row.sequences} --output-format jsonl"
            sharing = "-kvu -pps" if row.is_shared else ""
            return median(self._report(row, f"{work} {sharing} {flags}")["speed_tg"] for _ in range(row.trials))
        return median(self._report(row, f"{work} -r {row.trials} -o jsonl {flags}")["samples_ts"])

    def serving(self, flags: str, context: int = 20480) -> AbstractContextManager[Server]:
        return serving(self._command("llama-server", f"--offline -c {context} {flags}"))

    def likeliest(self, prompts: list[list[int]], count: int) -> list[dict[int, float]]:
        with self.serving("-np 1", context=512 + len(prompts[0])) as server:
            replies = [server.post("/completion", {"prompt": each, "n_probs": count, **_ONE_TOKEN}) for each in prompts]
        lists = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
        return [{entry["id"]: entry["logprob"] for entry in listed} for listed in lists]

    def _report(self, row: Row, flags: str) -> Any:
        """The last line of JSON that the row's tool prints."""
        done = subprocess.run(self._command(tool_for(row), flags), capture_output=True, text=True, errors="replace")
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise SystemExit(f"{tool_for(row)} {flags} failed:\n{done.stderr[-2000:]}")
        return json.loads(lines[-1])

    def _command(self, tool: str, flags: str) -> list[str]:
        return [str(self.folder / tool), "-m", str(self.gguf), "-t", str(self.threads), *flags.split()]
