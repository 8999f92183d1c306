"""A scripted runner that also gives logprobs."""

from msgspec.structs import replace

from runtime.scheduling.request import Logprob
from tests.support.server import ScriptedRunner


def logprob_of(token):
    return -2 - token / 1024


class ScoringRunner(ScriptedRunner):
    """Every token has the logprob `logprob_of`. The likeliest tokens are always `top`, with -0.5, -1 and so on."""

    def __init__(self, **limits):
        super().__init__(**limits)
        self.top = [10, 11]
        self._params = {}  # by row

    def launch(self, step):
        self._params |= {binding.row: binding.params for binding in step.bindings}
        result = super().launch(step)()
        num_top = [self._params[row].top_logprobs for row in step.rows.tolist()]
        logprobs = {
            sample: self._score(result.tokens[sample], num_top[entry])
            for sample, entry in enumerate(step.sampled.tolist())
            if num_top[entry] is not None
        }
        scores = [
            [self._score(token, num_top[scoring.entry] or 0) for token in scoring.targets.tolist()]
            for scoring in step.scorings
        ]
        return lambda: replace(result, logprobs=logprobs, scores=scores)

    def _score(self, token, num_top):
        top = [(other, -rank / 2) for rank, other in enumerate(self.top[:num_top], 1)]
        return Logprob(token, logprob_of(token), top, rank=token + 1)
