"""Runs chunks of tokens through radixserve's model, or through llama-perplexity."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from bench.quality.base import Estimate, Quality, targets
from runtime.config import Config
from runtime.execution.loading import load_runner
from runtime.execution.overflow import OverflowCheck
from runtime.execution.runner import ModelRunner
from runtime.execution.warm_up import lone_step
from runtime.model.config import resolve
from runtime.scheduling.request import Logprob
from runtime.scheduling.step import Scoring, Step

_LLAMA_LINES = r"Mean +KLD", r"Same top p", r"Mean PPL\(Q\)"  # in the order of `Quality`


class _LogitsRunner(ModelRunner):
    """The server's runner, but it keeps all logits of a scored prompt. No request may ask for so many."""

    _logits: Tensor

    def logits_for(self, chunk: np.ndarray) -> Tensor:
        step = lone_step(self.info.limits, chunk[:-1])
        scoring = Scoring(0, len(step.tokens) - len(targets(chunk)), targets(chunk))
        self.launch(replace(step, sampled=step.sampled[:0], scorings=[scoring]))()
        return self._logits

    def _score(self, step: Step, states: Tensor, check: OverflowCheck) -> Callable[[], list[list[Logprob]]]:
        self._logits = self.model.logits(states).float().cpu().clone()
        return list


def own_logits(config: Config, chunks: np.ndarray) -> Iterator[Tensor]:
    """[targets, vocabulary] for each chunk, which must fit into one step."""
    loaded = load_runner(config, resolve(config.model_path))
    return map(_LogitsRunner(loaded.model, loaded.info).logits_for, chunks)


def llama_quality(tool: Path, gguf: Path, base: Path, length: int, threads: int) -> Quality:
    flags = f"--offline --kl-divergence -c {length} -b {length} -t {threads}".split()
    command = [str(tool), "-m", str(gguf), "--kl-divergence-base", str(base), *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace")
    estimates = []
    for line in _LLAMA_LINES:
        found = re.search(rf"{line} *: *(\S+) ± *(\S+)", done.stdout)
        if done.returncode or not found:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}")
        estimates.append(Estimate(float(found[1]), float(found[2])))
    return Quality(*estimates)
