"""Times one request that edits a file given in its prompt, through real servers. The client holds the clock.

A side without drafts is slow, so it runs once in a round, between two runs of the side with drafts. A steady change in
the machine's speed then falls on both alike. No run can draft from an earlier answer: each of ours has a salt of its
own, and each of llama.cpp's a new server.
"""

import sys
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, mean
from typing import Annotated, Any, NamedTuple

from bench.serving.llama_cpp import LlamaCpp
from bench.serving.servers import Server, serving
from bench.serving.sides import OURS
from bench.speculation.edit_task import EDITED_FILE, REQUEST, WARM_UP
from bench.speculation.figures import ALGORITHMS, print_rows, require_positive, require_same_tokens
from bench.speculation.llama_drafts import GRID, LIKELY_BEST, flags_of
from bench.speculation.model import UNNAMED, ModelOptions
from runtime.execution.machine import usable_cores

_CONTEXT = 2048
_MAX_TOKENS = 512
_WARM_UP_TOKENS = 16
_COLUMNS = {
    "Engine": "{engine}",
    "Flags": "`{flags}`",
    "Made the edit": "{made_the_edit}",
    "Tokens": "{tokens}",
    "Drafted": "{drafted:.0f}",
    "Accepted": "{accepted:.0f}",
    "Decode, tok/s": "{tokens_per_s:.2f}",
    "Ratio to its own without drafts": "{ratio:.2f}",
    "With the prompt, s": "{seconds:.1f}",
}


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    rounds: int = 1
    """Each has two runs with drafts, and one without."""
    llama_cpp: Path | None = None
    """The folder of llama-server."""
    gguf: Path | None = None
    """The same model for llama.cpp, if --model is no GGUF file."""
    llama_drafts: tuple[str, ...] = LIKELY_BEST
    """Its drafts, each as KIND:MATCH:LENGTH or as its own flags. All are timed once, and the fastest again."""
    llama_flags: str = "-fa off"
    """Its other flags, with drafts and without: --llama-flags='-fa on'"""
    llama_search: bool = False
    """Try a wide grid of its drafts instead, which takes an hour or more."""


class Answer(NamedTuple):
    tokens: list[int]
    drafted: int
    accepted: int
    first_s: float  # until the first token
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        return (len(self.tokens) - 1) / (self.seconds - self.first_s)


def _timed(chunks: Iterable[Any]) -> tuple[list[Any], float, float]:
    """The chunks of a stream, and the seconds until its first and its last."""
    started = time.perf_counter()
    arrivals = [(chunk, time.perf_counter() - started) for chunk in chunks]
    for chunk, _ in arrivals:
        if "error" in chunk:
            raise SystemExit(f"the request failed: {chunk['error']}")
    return [chunk for chunk, _ in arrivals], arrivals[0][1], arrivals[-1][1]


def ask_ours(server: Server, prompt: list[int], max_tokens: int = _MAX_TOKENS) -> Answer:
    params = {"temperature": 0, "max_new_tokens": max_tokens}
    body = {"input_ids": prompt, "sampling_params": params, "cache_salt": uuid.uuid4().hex}
    chunks, *times = _timed(server.stream("/generate", body))
    meta = chunks[-1]["meta_info"]
    assert not meta["cached_tokens"], "the salt must hide all earlier requests"
    counts = meta.get("spec_num_proposed_drafts", 0), meta.get("spec_num_correct_drafts", 0)
    return Answer(chunks[-1]["output_ids"], *counts, *times)


def ask_llama(server: Server, prompt: list[int], max_tokens: int = _MAX_TOKENS) -> Answer:
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    body["samplers"] = ["temperature"]  # the others would cost time, and change nothing
    chunks, *times = _timed(server.stream("/completion", body))
    timings = chunks[-1]["timings"]
    tokens = [token for chunk in chunks[:-1] for token in chunk["tokens"]]
    return Answer(tokens, timings.get("draft_n", 0), timings.get("draft_n_accepted", 0), *times)


class Contender:
    """An engine, with its answers for each set of flags."""

    def __init__(self, name: str, ask: Callable[[str], Answer], plain: str, drafting: list[str]) -> None:
        self.name = name
        self.answers: dict[str, list[Answer]] = {flags: [] for flags in (plain, *drafting)}
        self._ask = ask
        self._plain = plain
        self._drafting = drafting

    def run_plain(self) -> None:
        self._run(self._plain)

    def run_drafting(self) -> None:
        """The first time it tries all its sets of flags, and keeps the fastest."""
        for flags in self._drafting:
            self._run(flags)
        self._drafting = [max(self._drafting, key=self._rate)]

    def rows(self, decode: Callable[[list[int]], str]) -> list[dict[str, Any]]:
        return [
            {
                "engine": self.name,
                "flags": flags,
                "made_the_edit": all(EDITED_FILE in decode(answer.tokens) for answer in answers),
                "tokens": len(answers[0].tokens),
                "drafted": mean(answer.drafted for answer in answers),
                "accepted": mean(answer.accepted for answer in answers),
                "tokens_per_s": self._rate(flags),
                "ratio": self._rate(flags) / self._rate(self._plain),
                "seconds": mean(answer.seconds for answer in answers),
                "runs_tokens_per_s": [answer.tokens_per_s for answer in answers],
            }
            for flags, answers in self.answers.items()
        ]

    def _run(self, flags: str) -> None:
        answer = self._ask(flags)
        self.answers[flags].append(answer)
        print(f"{answer.tokens_per_s:.2f} tok/s, {self.name} {flags}", file=sys.stderr)

    def _rate(self, flags: str) -> float:
        return harmonic_mean([answer.tokens_per_s for answer in self.answers[flags]])


def _ours(options: Options, threads: int, processes: ExitStack) -> Contender:
    command = [sys.executable, "-m", "runtime", "--model-path", options.model, "--device", "cpu"]
    command += ["--threads", str(threads), "--context-length", str(_CONTEXT)]
    command += ["--quantization", options.quantization] if options.quantization else []
    drafting, plain = (f"--speculative-algorithm {algorithm}" for algorithm in ALGORITHMS)
    servers = {flags: processes.enter_context(serving([*command, *flags.split()])) for flags in (drafting, plain)}
    for server in servers.values():
        ask_ours(server, options.chat_prompt(WARM_UP), _WARM_UP_TOKENS)
    return Contender(OURS, lambda flags: ask_ours(servers[flags], options.chat_prompt(REQUEST)), plain, [drafting])


def _run_llama(options: Options, llama: LlamaCpp, flags: str) -> Answer:
    with llama.serving(f"-np 1 {flags}", _CONTEXT) as server:
        ask_llama(server, options.chat_prompt(WARM_UP), 2)  # it pages the weights in
        return ask_llama(server, options.chat_prompt(REQUEST))


def _peers(options: Options, threads: int) -> list[Contender]:
    if not options.llama_cpp:
        if options.gguf or options.llama_search:
            raise SystemExit("--gguf and --llama-search need --llama-cpp")
        return []
    gguf = options.gguf or Path(options.model).expanduser()
    if gguf.suffix != ".gguf" or options.quantization:
        raise SystemExit("llama.cpp needs the same weights: give a GGUF file as --model, or a 16-bit one as --gguf")
    for file in gguf, options.llama_cpp / "llama-server":
        if not file.is_file():
            raise SystemExit(f"not found: {file}")
    candidates = GRID if options.llama_search else options.llama_drafts
    require_positive(llama_drafts=len(candidates))
    drafting = [f"{options.llama_flags} {flags_of(each)}" for each in candidates]
    llama = LlamaCpp(options.llama_cpp, gguf, threads, has_windows=False)
    return [Contender(llama.name, partial(_run_llama, options, llama), options.llama_flags, drafting)]


def main(options: Annotated[Options, UNNAMED]) -> None:
    """Tokens a second of one request that edits a file."""
    require_positive(rounds=options.rounds)
    threads = options.threads or usable_cores()
    peers = _peers(options, threads)
    decode = options.codec.tokenizer.decode
    with ExitStack() as processes:
        ours = _ours(options, threads, processes)
        contenders = [*peers, ours]
        for _ in range(options.rounds):
            for contender in contenders:
                contender.run_drafting()
            for contender in contenders:
                contender.run_plain()
            for contender in reversed(contenders):
                contender.run_drafting()
    plain, *others = (answer for answers in ours.answers.values() for answer in answers)
    for answer in others:
        require_same_tokens(answer.tokens, plain.tokens)
    print_rows([row for each in (ours, *peers) for row in each.rows(decode)], _COLUMNS, as_json=options.json)
