"""Precision and recall, from the verdicts of a trial."""

from statistics import median
from typing import NamedTuple

from bench.losses.trial import Verdict


class Score(NamedTuple):
    scenario: str
    truth: str | None
    requests: int
    recall: float  # of this scenario's requests, those with the right answer
    precision: float  # of all requests with this answer, in any scenario, those for which it is right
    count_error: float | None  # the median error of `tokens_lost`, as a share of the true count


def score(verdicts: list[Verdict]) -> list[Score]:
    scores = []
    for truth, scenario in sorted({(each.truth or "~", each.scenario) for each in verdicts}):
        reason = None if truth == "~" else truth
        own = [each for each in verdicts if (each.scenario, each.truth) == (scenario, reason)]
        right = [each for each in own if each.reason == reason]
        answered = [each for each in verdicts if each.reason == reason]
        precision = sum(each.truth == reason for each in answered) / max(len(answered), 1)
        errors = [
            abs(each.answer["tokens_lost"] / each.true_tokens - 1) for each in right if each.answer and each.true_tokens
        ]
        error = median(errors) if errors else None
        scores.append(Score(scenario, reason, len(own), len(right) / len(own), precision, error))
    return scores
