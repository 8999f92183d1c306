"""The suffix drafter: it guesses that a request's last tokens go on as they did where they occurred before.

A request reads its own tokens, its prediction, and the history of its tenant and namespace. No token and no statistic
passes from one history to another.
"""

from array import array
from collections.abc import Sequence

from runtime.drafting.chances import ChanceModel, Source, new_weights
from runtime.drafting.draft import NO_DRAFT, Draft
from runtime.drafting.histories import Histories
from runtime.drafting.matching import Matcher
from runtime.drafting.text import END, KEY_TOKENS


class Drafter:
    """Has the earlier output of each tenant and namespace."""

    def __init__(self) -> None:
        self._histories = Histories()

    @property
    def num_bytes(self) -> int:
        return self._histories.num_bytes

    def open(self, tenant: str, namespace: str, num_prompt: int, prediction: bytes = b"") -> "Guesser":
        """For one request. `prediction` is the output that its caller expects, packed."""
        return Guesser(self._histories, tenant, namespace, num_prompt, prediction)

    def flush(self) -> None:
        """Forget all earlier output. The requests that are open now add none."""
        self._histories.close()
        self._histories = Histories()


class Guesser:
    """Drafts for one request: `Matcher` finds what may follow, and `ChanceModel` how much of it is likely."""

    def __init__(self, histories: Histories, tenant: str, namespace: str, num_prompt: int, prediction: bytes) -> None:
        self._histories = histories
        self._tenant = tenant
        self._namespace = namespace
        self._num_prompt = num_prompt
        self._prediction = prediction
        self._num_seen = num_prompt
        self._matcher: Matcher | None = None  # made at the first draft, which many requests never ask for
        self._chances = ChanceModel()
        self._weights = new_weights()  # used while there is no history, which has its own

    def propose(self, tokens: Sequence[int], most: int, least_chance: float = 0.0) -> Draft:
        """What may follow `tokens`, which are the prompt and the output so far. They only grow from call to call."""
        if most <= 0:
            return NO_DRAFT
        history = self._histories.get(self._tenant, self._namespace)
        weights = history.weights if history else self._weights
        matcher = self._matcher
        if matcher is None:
            matcher = self._matcher = Matcher(tokens[: self._num_prompt], self._prediction)
        if history is None:
            matcher.leave(Source.HISTORY)  # in case it was flushed or evicted
        if len(tokens) > self._num_seen:
            output = tokens[self._num_seen :]
            self._num_seen = len(tokens)
            self._chances.learn(weights, output)
            matcher.advance(output)
        match = matcher.choose(history.text if history else None)
        if match is None:
            return NO_DRAFT
        guess = matcher.continuation(match, most)
        previous = matcher.own.tokens[-1]
        return self._chances.rate(weights, guess, previous, match.source, match.length, match.support, least_chance)

    def remember(self, tokens: Sequence[int]) -> None:
        """The request has ended with these tokens. Keep its output for the tenant's later requests."""
        if len(tokens) <= self._num_prompt:
            return
        # With the end of the prompt before it, the start of a reply can be found too.
        kept = array("i", tokens[max(0, self._num_prompt - KEY_TOKENS) :])
        kept.append(END)
        self._histories.add(self._tenant, self._namespace, kept, self._weights)
