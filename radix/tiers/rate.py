"""Measures how long tokens take to load or to compute, so that the faster of the two can be chosen."""

_MIN_TOKENS = 256  # fewer say more about fixed costs than about the rate
_DECAY = 0.9  # what is left of a measurement's weight after `_MIN_TOKENS` more tokens


class Rate:
    """A moving average of the seconds for each token."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        decay = _DECAY ** (tokens / _MIN_TOKENS)
        self._tokens = self._tokens * decay + tokens
        self._seconds = self._seconds * decay + seconds

    def doubt(self) -> None:
        """Assume that it has become a little faster. Without this, what is avoided as slow is never measured again."""
        self._seconds *= _DECAY

    def seconds(self, tokens: int) -> float:
        """The time that so many tokens should take, or 0 until enough has been measured."""
        if self._tokens < _MIN_TOKENS:
            return 0.0
        return tokens * self._seconds / self._tokens
