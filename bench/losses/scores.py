"""Precision and recall, from the verdicts of a trial."""

from typing import NamedTuple

import numpy as np

from bench.losses.trial import Verdict
from radix.tokens import BLOCK_TOKENS


class Score(NamedTuple):
    scenario: str
    truth: str | None
    requests: int
    recall: float  # of this scenario's requests, those with the right reason, block and advice
    precision: float  # of all requests with this answer, in any scenario, those for which it is right
    count_error: float | None  # the 95th percentile of the error of `tokens_lost`, as a share of the true count


def is_slight(verdict: Verdict) -> bool:
    """A loss of no more than a stock phrase, which any chat might have had. Those are not scored."""
    return bool(verdict.truth) and verdict.true_tokens < BLOCK_TOKENS


def score(verdicts: list[Verdict]) -> list[Score]:
    verdicts = [each for each in verdicts if not is_slight(each)]
    scores = []
    for truth, scenario in sorted({(each.truth or "~", each.scenario) for each in verdicts}):
        reason = None if truth == "~" else truth
        own = [each for each in verdicts if (each.scenario, each.truth) == (scenario, reason)]
        right = [each for each in own if each.reason == reason and each.is_placed]
        answered = [each for each in verdicts if each.reason == reason]
        precision = sum(each.truth == reason for each in answered) / max(len(answered), 1)
        errors = [
            abs(each.answer["tokens_lost"] / each.true_tokens - 1) for each in right if each.answer and each.true_tokens
        ]
        error = float(np.percentile(errors, 95)) if errors else None
        scores.append(Score(scenario, reason, len(own), len(right) / len(own), precision, error))
    return scores
