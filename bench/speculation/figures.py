"""What the timed commands share: the two sides, and the figures that compare them."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import add, sub
from typing import Any, Literal

ALGORITHMS: tuple[Literal["auto", "none"], ...] = ("auto", "none")  # --speculative-algorithm on the two sides


@dataclass(frozen=True)
class Tally:
    """Of some decode steps."""

    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(*map(sub, vars(self).values(), vars(other).values()))

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


def total(tallies: Iterable[Tally]) -> Tally:
    return sum(tallies, Tally())


def compare(turns: Sequence[tuple[Tally, Tally]]) -> dict[str, float]:
    """Each turn has a tally with drafts and one without. The error is the jackknife's, leaving out a turn at a time."""
    if sum(all(tally.steps for tally in turn) for turn in turns) < 2:
        raise SystemExit("too few steps were timed for a ratio and its error; ask for more tokens")
    drafting = total(turn[0] for turn in turns)
    plain = total(turn[1] for turn in turns)
    ratios = [(drafting - left_out[0]).tokens_per_s / (plain - left_out[1]).tokens_per_s for left_out in turns]
    mean = sum(ratios) / len(ratios)
    variance = sum((ratio - mean) ** 2 for ratio in ratios) * (len(ratios) - 1) / len(ratios)
    return {
        "tokens": drafting.tokens,
        "drafted": drafting.drafted,
        "tokens_per_step": drafting.tokens_per_step,
        "plain_tokens_per_s": plain.tokens_per_s,
        "tokens_per_s": drafting.tokens_per_s,
        "ratio": drafting.tokens_per_s / plain.tokens_per_s,
        "standard_error": math.sqrt(variance),
    }


COMPARED_COLUMNS = {
    "Tokens": "{tokens:,}",
    "Drafted": "{drafted:,}",
    "Tokens a step": "{tokens_per_step:.2f}",
    "No drafts, tok/s": "{plain_tokens_per_s:.2f}",
    "Drafts, tok/s": "{tokens_per_s:.2f}",
    "Ratio": "{ratio:.3f} ± {standard_error:.3f}",
}


def print_rows(rows: list[dict[str, Any]], columns: dict[str, str], *, as_json: bool) -> None:
    """`columns` has each title, and the format that makes its cell from a row."""
    if as_json:
        print(json.dumps(rows))
        return
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for row in rows:
        print(f"| {' | '.join(cell.format(**row) for cell in columns.values())} |")


def require_same_tokens(drafting: object, plain: object) -> None:
    if drafting != plain:
        raise SystemExit(f"drafts changed the output, which is a bug.\nWith: {drafting}\nWithout: {plain}")


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise SystemExit(f"--{name.replace('_', '-')} must be at least 1, not {count}")
