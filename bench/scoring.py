"""Times lm-eval on a 5-shot multiple-choice task, with and without hits, and checks that the scores are the same.

    python -m bench.scoring --lm-eval VENV/bin/lm_eval [--before CHECKOUT]

The task has MMLU's template and made-up questions. lm-eval tries to reach the hub, so the servers and it run together
with only loopback, an empty environment and an empty home.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from bench.serving.servers import keep_to_loopback, serving
from runtime.config import DEFAULT_MODEL
from runtime.model.config import resolve

_ROOT = Path(__file__).parent.parent
_COMPILED_KERNELS = os.environ.get("NUMBA_CACHE_DIR") or str(Path.home() / ".cache")
_SHOTS = 5
_WORDS = (
    "the of a which is in to and following what for that when by an most best with cell market law force energy rate "
    "price court state water theory value system function change group process number level effect cause between"
)


@dataclass(frozen=True)
class Options:
    lm_eval: Path
    """lm-eval's program, from `pip install "lm-eval[api]" transformers`."""
    model: str = DEFAULT_MODEL
    before: Path | None = None
    """Another checkout of radixserve, to time as well."""
    subjects: int = 1
    """Each has its own five examples."""
    questions: int = 12
    """For each subject. MMLU has 246 on average."""
    batch_size: int = 1
    concurrent: int = 1
    uncached: bool = True
    """Also time --disable-radix-cache."""


class Run(NamedTuple):
    seconds: float  # of the whole lm-eval command
    scoring_seconds: float  # from its first request on
    computed_tokens: int
    scores: dict[tuple[str, int], Any]  # by task and question: each choice's loglikelihood, and whether it is greedy
    accuracy: list[float]


def write_tasks(folder: Path, options: Options) -> list[str]:
    """A question with its choices has about 100 tokens, so that a prompt has about 600."""
    rng = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=rng.randint(least, most))).capitalize()

    def question() -> dict[str, Any]:
        choices = [words(2, 14) for _ in "ABCD"]
        return {"question": words(15, 85) + "?", "choices": choices, "answer": rng.randrange(4)}

    names = [f"subject_{number}" for number in range(options.subjects)]
    for name in names:
        files = {}
        for split, count in ("dev", _SHOTS), ("test", options.questions):
            path = folder / f"{name}.{split}.jsonl"
            path.write_text("".join(json.dumps(question()) + "\n" for _ in range(count)))
            files[split] = str(path)
        lines = [f"{letter}. {{{{choices[{index}]}}}}" for index, letter in enumerate("ABCD")]
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files},
            "test_split": "test",
            "fewshot_split": "dev",
            "fewshot_config": {"sampler": "first_n"},
            "description": f"The following are multiple choice questions (with answers) about {name}.\n\n",
            "output_type": "multiple_choice",
            "doc_to_text": "\n".join(["{{question.strip()}}", *lines, "Answer:"]),
            "doc_to_choice": list("ABCD"),
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return names


def evaluate(options: Options, checkout: Path, flags: list[str]) -> Run:
    """With a fresh server. Its start is not timed."""
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home)
        tasks = write_tasks(folder, options)
        environment = {"HOME": home, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        sources = {"PYTHONPATH": f"{checkout}:{checkout / 'kernels'}", "NUMBA_CACHE_DIR": _COMPILED_KERNELS}
        server_command = [sys.executable, "-P", "-m", "runtime", "--model", options.model, *flags]
        with serving(server_command, environment | sources) as server:
            settings = f"model={options.model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
            command = [str(options.lm_eval), "--model", "local-completions"]
            command += ["--model_args", f"{settings},num_concurrent={options.concurrent},timeout=3600"]
            command += ["--tasks", ",".join(str(folder / f"{task}.yaml") for task in tasks)]
            command += ["--num_fewshot", str(_SHOTS), "--batch_size", str(options.batch_size)]
            command += ["--log_samples", "--output_path", str(folder / "out")]
            times = time_lm_eval(command, environment)
            computed_tokens = server.get("/cache/stats")["computed_tokens"]
        return Run(*times, computed_tokens, *read_results(folder / "out", tasks))


def time_lm_eval(command: list[str], environment: dict[str, str]) -> tuple[float, float]:
    start = first_request = time.perf_counter()
    lines = []
    settings: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, cwd=environment["HOME"], **settings) as process:
        for line in process.stdout or ():
            lines.append(line)
            if "Running loglikelihood requests" in line:
                first_request = time.perf_counter()
    if process.returncode:
        raise SystemExit(f"lm-eval failed:\n{''.join(lines[-40:])}")
    end = time.perf_counter()
    return end - start, end - first_request


def read_results(folder: Path, tasks: list[str]) -> tuple[dict[tuple[str, int], Any], list[float]]:
    scores = {}
    for task in tasks:
        (path,) = folder.rglob(f"samples_{task}_*.jsonl")
        for sample in map(json.loads, path.read_text().splitlines()):
            scores[task, sample["doc_id"]] = sample["resps"]
    (path,) = folder.rglob("results_*.json")
    results = json.loads(path.read_text())["results"]
    return scores, [results[task]["acc,none"] for task in tasks]


def compare(options: Options) -> None:
    sides: dict[str, tuple[Path, list[str]]] = {"this checkout": (_ROOT, [])}
    if options.before:
        sides["--before"] = options.before, []
    if options.uncached:
        sides["--disable-radix-cache"] = _ROOT, ["--disable-radix-cache"]
    print("| Server | Whole command, s | From the first request, s | Tokens computed | Accuracy |")
    print("|---|--:|--:|--:|---|", flush=True)
    first = None
    for name, (checkout, flags) in sides.items():
        run = evaluate(options, checkout, flags)
        first = first or run
        whole = f"{run.seconds:.1f} ({run.seconds / first.seconds:.1f}x)"
        scoring = f"{run.scoring_seconds:.1f} ({run.scoring_seconds / first.scoring_seconds:.1f}x)"
        print(f"| {name} | {whole} | {scoring} | {run.computed_tokens:,} | {run.accuracy} |", flush=True)
        if run.scores != first.scores:
            raise SystemExit(f"{name} gives other scores")
    print(f"All {4 * options.subjects * options.questions} loglikelihoods are equal, to the last digit.")


def main() -> None:
    options = tyro.cli(Options, description=__doc__)
    if not options.lm_eval.is_file():
        raise SystemExit(f"--lm-eval: there is no file {options.lm_eval}; give the path of the lm_eval program")
    if options.before and not (options.before / "runtime").is_dir():  # the installed radixserve would run in its place
        raise SystemExit(f"--before: {options.before} is not a checkout of radixserve")
    model = str(resolve(options.model).absolute())  # while the hub can be reached
    options = replace(options, model=model, lm_eval=options.lm_eval.absolute())
    keep_to_loopback([sys.executable, "-m", "bench.scoring", *sys.argv[1:], "--model", model])
    compare(options)


if __name__ == "__main__":
    main()
