"""Precision and recall of `usage.engine.loss` by cause, on generated traffic: `python -m bench.losses`."""

import asyncio
import tempfile
from pathlib import Path
from random import Random

import tyro

from bench.losses.scores import is_slight, score
from bench.losses.traffic import ENGLISH, Traffic
from bench.losses.trial import WORLDS, run
from runtime.config import DEFAULT_MODEL


def main(model: str = DEFAULT_MODEL, chats: int = 400, seed: int = 0) -> None:
    """Only the model's tokenizer and template are used. Each of the five servers gets `chats` conversations."""
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for number, world in enumerate(WORLDS):
            traffic = Traffic(Random(f"{seed} {number}"), ENGLISH)
            verdicts += asyncio.run(run(world, model, Path(folder), chats, traffic))
    print("| Traffic | Right answer | Requests | Precision | Recall | Error of `tokens_lost` |")
    print("|---|---|--:|--:|--:|--:|")
    for row in score(verdicts):
        answer = f"`{row.truth}`" if row.truth else "null"
        error = "" if row.count_error is None else f"{row.count_error:.1%}"
        figures = f"{row.requests:,} | {row.precision:.1%} | {row.recall:.1%} | {error}"
        print(f"| {row.scenario.replace('_', ' ').capitalize()} | {answer} | {figures} |")
    slight = [verdict for verdict in verdicts if is_slight(verdict)]
    num_named = sum(verdict.reason == verdict.truth for verdict in slight)
    print(f"\nLeft out: {len(slight):,} requests that lost under 16 tokens. Of those, {num_named:,} got their reason.")


if __name__ == "__main__":
    tyro.cli(main)
