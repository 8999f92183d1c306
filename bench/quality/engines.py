"""Runs chunks of tokens through radixserve's model, or through llama-perplexity."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from bench.quality.base import Estimate, Quality, targets
from runtime.config import Config
from runtime.execution.loading import Loading
from runtime.execution.overflow import OverflowCheck
from runtime.execution.runner import ModelRunner
from runtime.execution.sizing import choose_limits
from runtime.model.config import ModelConfig, resolve
from runtime.scheduling.request import Logprob, SamplingParams
from runtime.scheduling.step import Binding, Scoring, Step

_LLAMA_LINES = r"Mean +KLD", r"Same top p", r"Mean PPL\(Q\)"  # in the order of `Quality`


class _LogitsRunner(ModelRunner):
    """The server's runner, but it keeps all logits of a scored prompt. No request may ask for so many."""

    _logits: Tensor

    def logits_for(self, chunk: np.ndarray) -> Tensor:
        limits = self.info.limits
        length = len(chunk) - 1
        slots = np.arange(length * (1 + limits.window_slots), dtype=np.int32).reshape(length, -1)
        state = slots.size + np.arange(limits.state_slots, dtype=np.int32)
        zero = np.zeros(1, np.int32)
        step = Step(
            rows=zero,
            starts=zero,
            lengths=zero + length,
            num_decodes=0,
            sampled=zero[:0],
            tokens=chunk[:length],
            slots=slots[:, 0].flatten(),
            window_slots=slots[:, 1:].flatten(),
            bindings=[Binding(0, SamplingParams(), chunk, len(chunk), state)],
            scorings=[Scoring(0, length - len(targets(chunk)), targets(chunk))],
        )
        self.launch(step)()
        return self._logits

    def _score(self, step: Step, states: Tensor, check: OverflowCheck) -> Callable[[], list[list[Logprob]]]:
        self._logits = self.model.logits(states).float().cpu().clone()
        return list


def own_logits(config: Config, chunks: np.ndarray) -> Iterator[Tensor]:
    """[targets, vocabulary] for each chunk, which must fit into one step."""
    folder = resolve(config.model_path)
    loading = Loading(config, folder, ModelConfig.load(folder))
    runner = loading.start_runner(loading.load_model(), _LogitsRunner, choose_limits)
    return map(runner.logits_for, chunks)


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
