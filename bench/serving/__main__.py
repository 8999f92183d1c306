"""Runs the rows. The sides take turns, so that a change in the machine's speed falls on all of them.

- A figure is the median of a side's runs, after a warm-up, and a ratio is against the faster peer of its row.
- In the first round each peer tries its candidate flags, and keeps the fastest for that row. That can take hours.
- Build llama.cpp for the machine (`-DGGML_NATIVE=ON`): without AVX it is no fair peer. Its `convert_hf_to_gguf.py
  --outtype f16` and `llama-quantize` make the GGUF files. Convert the random hybrid with `--no-mtp`.
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import tyro

from bench.serving import latency
from bench.serving.agreement import logprob_difference
from bench.serving.limits import ModelShape, Roofline
from bench.serving.llama_cpp import LlamaCpp
from bench.serving.machine import Machine
from bench.serving.openvino_side import OpenVino
from bench.serving.options import Options
from bench.serving.report import draw_chart, markdown
from bench.serving.results import Results, RowResult, SideResult
from bench.serving.rows import ROWS, Chats, Decode, Row
from bench.serving.sides import OURS, RELEASED, Checkout, Side
from radix_kernels.cpu.target import TILE_NAME
from runtime.execution.machine import usable_cores
from runtime.model.config import resolve

_THIS_CHECKOUT = Path(__file__).parents[2]


def measure(row: Row, candidates: dict[Side, Sequence[str]], rounds: int) -> dict[str, SideResult]:
    """Each side tries all its sets of flags in the first round, and keeps its best."""
    results = {side.name: SideResult() for side in candidates}
    sides = list(candidates)
    for number in range(rounds):
        for side in sides:
            result = results[side.name]
            for flags in [result.flags] if number else candidates[side]:
                if isinstance(row, Chats):
                    with side.serving(flags) as server:
                        rate, result.turns[flags] = row.run(server)
                else:
                    rate = side.rate(row, flags)
                result.runs.setdefault(flags, []).append(rate)
                print(f"{row.title}: {rate:.1f} tok/s, {side.name} {flags}", file=sys.stderr)
        sides.reverse()  # so that none always runs first
    return results


def _limit(row: Row, result: RowResult, roofline: Roofline) -> float | None:
    """A quantized model has only the limit of memory, which says little unless one sequence decodes."""
    if roofline.model.is_quantized:
        return row.limit(roofline) if isinstance(row, Decode) and row.sequences == 1 else None
    if not isinstance(row, Chats):
        return row.limit(roofline)
    return row.limit(roofline, result.sides[OURS].turns[""]) if OURS in result.sides else None


class Benchmark:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._earlier = Results.read(options.flags_from).rows if options.flags_from else {}
        threads = options.threads or usable_cores()
        folder = resolve(options.model, "auto")
        self._model = model = ModelShape(folder, options.own_gguf)
        path = options.own_gguf or folder

        self._ours = Checkout(OURS, _THIS_CHECKOUT, path, threads, model.vocab_size)
        sides: list[Side] = [self._ours]
        if options.released:
            sides.append(Checkout(RELEASED, options.released, path, threads, model.vocab_size))
        if options.llama_cpp and options.peers_gguf:
            sides.append(LlamaCpp(options.llama_cpp, options.peers_gguf, threads, has_windows=model.window > 0))
        if options.openvino and options.peers_gguf:
            sides.append(OpenVino(options.openvino, options.peers_gguf, threads, model.vocab_size))
        self._sides = [side for side in sides if side.name in options.sides or not options.sides]

        self.results = Results(options.model, model.is_quantized, threads, TILE_NAME, Machine.measure(threads))
        if options.update and options.json and options.json.exists():
            self.results = kept = Results.read(options.json)
            if (kept.model, kept.threads, kept.tile) != (options.model, threads, TILE_NAME):
                raise SystemExit(
                    f"{options.json} is of {kept.model} with {kept.threads} threads and the {kept.tile} tile; "
                    "give --json another file, or leave out --update"
                )

    def run(self) -> None:
        options = self._options
        results = self.results
        checkouts = [side for side in self._sides if isinstance(side, Checkout)]
        with ExitStack() as processes:
            for side in (self._ours, *self._sides):
                processes.enter_context(closing(side))
            for side in self._sides:
                if not isinstance(side, Checkout) and side.name not in results.logprob_differences:
                    results.logprob_differences[side.name] = logprob_difference(self._ours, side, self._model)
            for name in ROWS:
                if name in options.rows:
                    self._run_row(name)
                    self._save()
            if "first-token" in options.rows:
                results.first_token |= {each.name: latency.first_token(each, options.repeats) for each in checkouts}
                self._save()
        if "start" in options.rows:
            results.start |= {each.name: latency.start(each, self._model, options.repeats) for each in checkouts}
            self._save()

    def _run_row(self, name: str) -> None:
        options = self._options
        results = self.results
        row = ROWS[name]
        if options.trials and not isinstance(row, Chats):
            row = replace(row, trials=options.trials)
        candidates = {side: self._candidates(side, name) for side in self._sides}
        rounds = options.chat_repeats if isinstance(row, Chats) else options.repeats
        results.rows.setdefault(name, RowResult()).sides |= measure(row, candidates, rounds)

        # The speed of a shared machine varies, so its limits are the best that it ever showed.
        results.machine = Machine.best_of([results.machine, Machine.measure(results.threads)])
        for each, result in results.rows.items():
            result.limit = _limit(ROWS[each], result, Roofline(results.machine, self._model))

    def _candidates(self, side: Side, name: str) -> Sequence[str]:
        given = {LlamaCpp.name: self._options.llama_flags, OpenVino.name: self._options.openvino_flags}.get(side.name)
        if given is not None:
            return [given]
        earlier = self._earlier.get(name, RowResult()).sides.get(side.name)
        return [earlier.flags] if earlier else side.candidates(ROWS[name])

    def _save(self) -> None:
        if self._options.json:
            self.results.write(self._options.json)


def main(options: Options) -> None:
    options.check()
    benchmark = Benchmark(options)
    benchmark.run()
    print(markdown(benchmark.results))
    if options.chart:
        draw_chart([benchmark.results], options.chart)


if __name__ == "__main__":
    main(tyro.cli(Options, prog="python -m bench.serving"))
