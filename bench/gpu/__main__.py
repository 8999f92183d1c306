"""Checks the GPU path, then measures it. Each measurement has its own process, so a failure harms no other."""

import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tyro

from bench.gpu.models import LLAMA_8B, bytes_per_decode

Figures = dict[str, Any]

# name -> (module, function, arguments)
MEASUREMENTS: dict[str, tuple[str, str, tuple[object, ...]]] = {
    "card": ("attention", "describe_card", ()),
    "kernel-check": ("attention", "check_kernels", ()),
    "model-check": ("serving", "check_model", ()),
    "decode": ("attention", "decode", ()),
    "extend": ("attention", "extend", ()),
    "shared": ("attention", "shared_decode", ()),
    "engine": ("serving", "serve", (False,)),
    "deterministic": ("serving", "serve", (True,)),
    "transformers": ("peer", "serve", (True,)),
    "transformers-sdpa": ("peer", "serve", (False,)),
}


@dataclass(frozen=True)
class Row:
    title: str
    needs: tuple[str, ...]
    judge: Callable[..., tuple[float, str]]  # the figures that it needs -> the result, and what it is made of
    style: str = "{:.2g}"
    target: float | None = None  # on an H100; a check has none, and raises if it fails
    aim: float | None = None


def _ratio(numerator: float, denominator: float, unit: str) -> tuple[float, str]:
    return numerator / denominator, f"{numerator:,.5g} / {denominator:,.5g} {unit}"


def _against_peer(ours: Figures, peer: Figures) -> tuple[float, str]:
    unit = f"tok/s (transformers {peer['version']}, {peer['attention'].removeprefix('paged|')})"
    return _ratio(ours["chat_tokens_per_s"], peer["chat_tokens_per_s"], unit)


def _slowdown(fast: Figures, exact: Figures) -> tuple[float, str]:
    ratio, parts = _ratio(fast["chat_tokens_per_s"], exact["chat_tokens_per_s"], "tok/s")
    return ratio - 1, f"{parts}; {exact['decode_ms'] / fast['decode_ms'] - 1:+.1%} at batch 1"


_SHARE, _TIMES = "{:.1%}", "{:.2f} x"
ROWS = {
    "kernel-check": Row(
        "Kernels against the reference, on slots beyond 2^31 elements",
        ("kernel-check",),
        lambda errors: (max(errors.values()), "largest relative error"),
    ),
    "model-check": Row(
        "0.6B: graphs equal eager, a hit equals a miss, logprobs against float32",
        ("model-check",),
        lambda errors: (errors["logprob_error"], "largest error"),
    ),
    "decode-attention": Row(
        "Decode attention, 64 x 4,096, share of copy bandwidth",
        ("decode", "card"),
        lambda ours, card: _ratio(ours["bytes_per_s"] / 1e9, card["bytes_per_s"] / 1e9, "GB/s"),
        *(_SHARE, 0.75, 0.9),
    ),
    "extend-attention": Row(
        "Extend attention, 4,096 tokens, against torch's flash attention",
        ("extend",),
        lambda times: _ratio(times["flash_us"], times["us"], "us"),
        *(_TIMES, 0.8, 1.1),
    ),
    "shared-prefix": Row(
        "Shared-prefix decode, 64 on 8,192, against plain decode",
        ("shared",),
        lambda times: _ratio(times["plain_us"], times["us"], "us"),
        *(_TIMES, 4, 10),
    ),
    "decode": Row(
        "8B decode at batch 1, share of the weight-read limit",
        ("engine", "card"),
        lambda ours, card: _ratio(1000 * bytes_per_decode(LLAMA_8B) / card["bytes_per_s"], ours["decode_ms"], "ms"),
        *(_SHARE, 0.65, 0.85),
    ),
    "chats": Row("8B chats, against transformers", ("engine", "transformers"), _against_peer, _TIMES, 3, 6),
    "deterministic": Row("Cost of deterministic mode", ("engine", "deterministic"), _slowdown, _SHARE, 0.3, 0.1),
    "chats-sdpa": Row(
        "8B chats, against transformers with no flash attention",
        ("engine", "transformers-sdpa"),
        _against_peer,
        _TIMES,
        3,
        6,
    ),
}


@dataclass(frozen=True)
class Options:
    """Check and measure radixserve on a CUDA card. docs/gpu.md has the method."""

    rows: tuple[str, ...] = tuple(name for name in ROWS if name != "chats-sdpa")
    """What to measure. There is also chats-sdpa, which takes minutes."""
    json: Path = Path("bench-gpu.json")
    """Where the results go, with every figure."""
    timeout_s: float = 150
    """For each measurement."""


def _work(name: str, parent: Connection) -> None:
    module, function, arguments = MEASUREMENTS[name]
    try:
        parent.send(getattr(import_module(f"bench.gpu.{module}"), function)(*arguments))
    except Exception as error:
        traceback.print_exc()
        parent.send({"error": f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]})


def _measure(name: str, timeout_s: float) -> Figures:
    context = multiprocessing.get_context("fork")  # this process never touches the card
    receiver, sender = context.Pipe(duplex=False)
    process, start = context.Process(target=_work, args=(name, sender)), time.perf_counter()
    process.start()
    sender.close()
    try:
        figures: Figures = receiver.recv() if receiver.poll(timeout_s) else {"error": f"no result in {timeout_s:g} s"}
    except EOFError:
        figures = {"error": "its process died"}
    finally:
        process.kill()
        process.join()
    print(f"{name} ({time.perf_counter() - start:.0f} s): {figures}", file=sys.stderr)
    return figures


def _judge(row: Row, figures: list[Figures]) -> Figures:
    result: Figures = {"title": row.title, "target": row.target, "aim": row.aim}
    if errors := [each["error"] for each in figures if "error" in each]:
        return result | {"value": None, "verdict": "FAILED", "detail": errors[0]}
    value, detail = row.judge(*figures)
    verdict = "passed"
    if row.target is not None and row.aim is not None:
        progress = (value - row.target) / (row.aim - row.target)
        verdict = "aim met" if progress >= 1 else "target met" if progress >= 0 else "MISSED"
    return result | {"value": value, "verdict": verdict, "detail": detail}


def _table(results: dict[str, Figures]) -> str:
    lines = ["| | Result | Target | Aim | | From |", "|---|---|---|---|---|---|"]
    for name, result in results.items():
        numbers = [
            "" if result[key] is None else ROWS[name].style.format(result[key]) for key in ("value", "target", "aim")
        ]
        lines.append(f"| {' | '.join([result['title'], *numbers, result['verdict'], result['detail']])} |")
    return "\n".join(lines)


def main(options: Options) -> int:
    if unknown := set(options.rows) - set(ROWS):
        raise SystemExit(f"there is no row {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    if not options.json.parent.is_dir():
        raise SystemExit(f"--json: there is no folder {options.json.parent}")
    import_module("torch")  # once, for all the processes
    measured = {"card": _measure("card", options.timeout_s)}
    if "error" in measured["card"]:
        raise SystemExit(f"this benchmark needs a CUDA card ({measured['card']['error']})")
    versions = {package: version(package) for package in ("torch", "triton")}
    results = {}
    for name in filter(options.rows.__contains__, ROWS):
        for need in ROWS[name].needs:
            measured[need] = measured.get(need) or _measure(need, options.timeout_s)
        results[name] = _judge(ROWS[name], [measured[need] for need in ROWS[name].needs])
        options.json.write_text(json.dumps({"versions": versions, "rows": results, "figures": measured}, indent=2))
    print(f"{measured['card']['name']}, torch {versions['torch']}, Triton {versions['triton']}\n\n{_table(results)}")
    return int(any(result["verdict"] in ("FAILED", "MISSED") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options)))
