"""Finds a place where a request's last tokens occurred before, and follows it while the output agrees.

The work for a token has a bound that depends on no text: at most 14 places are checked, each `MAX_MATCH` tokens back.
"""

from array import array
from collections.abc import Sequence

from runtime.drafting.chances import LONG_MATCH, Source, Support
from runtime.drafting.text import MAX_MATCH, MAX_TOKENS, Text

_RESUME_TOKENS = 32  # how much an edit may have left out, for the copy to be found again by one token


class Match:
    __slots__ = ("length", "position", "source", "support", "tokens")

    def __init__(self, source: Source, tokens: "array[int]", position: int, length: int) -> None:
        self.source = source
        self.tokens = tokens
        self.position = position  # of the token that it predicts
        self.length = length
        self.support = Support.FOLLOWED


class Matcher:
    """Keeps the current match of one request, in its prediction, its own tokens or its tenant's history."""

    def __init__(self, prompt: Sequence[int], prediction: bytes) -> None:
        self.own = Text()  # the prompt and the output
        self.own.extend(prompt)
        self._match: Match | None = None
        self._num_output = 0
        self._broken: Match | None = None  # the last long match, at the token where the output left it
        self._num_since_break = 0
        self._texts = [(Source.PROMPT, self.own)]
        if prediction:
            text = Text()
            text.extend(array("i", prediction[: (MAX_TOKENS - MAX_MATCH) * text.tokens.itemsize]))
            self._texts.insert(0, (Source.PREDICTION, text))
            self._match = Match(Source.PREDICTION, text.tokens, MAX_MATCH, LONG_MATCH)

    def advance(self, output: Sequence[int]) -> None:
        """Take the request's next tokens."""
        self.own.extend(output)
        self._num_output += len(output)
        self._num_since_break += len(output)
        match = self._match
        if match is None:
            return
        agreed = 0
        for expected in match.tokens[match.position : match.position + len(output)]:
            if expected != output[agreed]:
                break
            agreed += 1
        match.position += agreed
        match.length += agreed
        match.support = Support.FOLLOWED
        if agreed < len(output):
            self._match = None
            if match.length >= LONG_MATCH:
                self._broken = match
                self._num_since_break = len(output) - agreed

    def leave(self, source: Source) -> None:
        """Let go of every place in this source."""
        if self._match and self._match.source is source:
            self._match = None
        if self._broken and self._broken.source is source:
            self._broken = None

    def choose(self, history: Text | None) -> Match | None:
        """The longest match that has a next token. On a tie, the one that has been right stays."""
        best = self._match
        if best and (best.position == len(best.tokens) or best.tokens[best.position] < 0):
            best = None
        if best and (best.length >= LONG_MATCH or best.support is not Support.FOLLOWED):
            return best  # it is long, or was chosen for these very tokens
        resumed = self._resume() if self._broken else None
        if resumed and (best is None or resumed.length >= best.length):
            best = resumed
        own = self.own.tokens
        keys = self.own.last_keys()
        votes = []  # the next token at each place that the index knows
        texts = [*self._texts, (Source.HISTORY, history)] if history else self._texts
        for source, text in texts:
            tokens = text.tokens
            for position in text.find(keys):
                if tokens[position - 1] != own[-1] or tokens[position] < 0:
                    continue
                votes.append(tokens[position])
                length = _match_length(own, tokens, position)
                if best is None or length > best.length:
                    best = Match(source, tokens, position, length)
        self._match = best
        if best is None:
            return None
        if best.tokens is own and best.position >= len(own) - self._num_output:
            best.source = Source.OUTPUT
        if best is resumed:
            best.support = Support.RESUMED
        elif votes.count(best.tokens[best.position]) < len(votes):
            best.support = Support.CONTESTED
        else:
            best.support = Support.CONFIRMED if len(votes) > 1 else Support.ALONE
        return best

    def continuation(self, match: Match, count: int) -> Sequence[int]:
        tokens = match.tokens[match.position : match.position + count]
        if len(tokens) < count and match.tokens is self.own.tokens:
            return (tokens * (count // len(tokens) + 1))[:count]  # the match runs into itself, so the text repeats
        return tokens

    def _resume(self) -> Match | None:
        """Where the broken match would go on, if the output has replaced, added or left out a few tokens."""
        assert self._broken
        tokens = self._broken.tokens
        start = self._broken.position
        own = self.own.tokens
        ahead = tokens[start : start + _RESUME_TOKENS]
        if own[-1] in ahead:
            position = start + ahead.index(own[-1]) + 1
        elif self._num_since_break == 1:
            position = start + 1
        else:
            return None
        if position >= len(tokens) or tokens[position] < 0:
            return None
        return Match(self._broken.source, tokens, position, _match_length(own, tokens, position))


def _match_length(own: "array[int]", tokens: "array[int]", position: int) -> int:
    """How many tokens before `position` equal the last ones of `own`."""
    for back in range(1, MAX_MATCH + 1):
        if tokens[position - back] != own[-back]:
            return back - 1
    return MAX_MATCH
