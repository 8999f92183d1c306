"""The suffix drafter."""

from array import array
from collections.abc import Sequence

from runtime.drafting.draft import NO_DRAFT, Draft
from runtime.drafting.text import END, MAX_MATCH, Text, keys


class Drafter:
    """Has the earlier output of each tenant and namespace."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, str], Text] = {}

    def open(self, tenant: str, namespace: str, num_prompt: int, prediction: bytes = b"") -> "Guesser":
        """For one request. `prediction` is the output that its caller expects, packed."""
        return Guesser(self._histories, (tenant, namespace), num_prompt, prediction)

    def flush(self) -> None:
        """Forget all earlier output. The requests that are open now add none."""
        self._histories.clear()
        self._histories = {}


class Guesser:
    def __init__(
        self, histories: dict[tuple[str, str], Text], owner: tuple[str, str], num_prompt: int, prediction: bytes
    ) -> None:
        self._histories = histories
        self._owner = owner
        self._num_prompt = num_prompt
        self._prediction = prediction
        self._texts = [Text()]
        self._seen = 0

    def propose(self, tokens: Sequence[int], most: int, least_chance: float = 0.0) -> Draft:
        """What may follow `tokens`, which are the prompt and the output so far. They only grow from call to call."""
        if self._prediction:
            self._texts.append(Text())
            self._texts[1].extend(tokens[max(0, self._num_prompt - MAX_MATCH) : self._num_prompt])
            self._texts[1].extend(array("i", self._prediction))
            self._prediction = b""
        self._texts[0].extend(tokens[self._seen :])
        self._seen = len(tokens)
        own = self._texts[0].tokens
        wanted = keys(own, len(own))
        history = self._histories.get(self._owner)
        best = 0
        guess: Sequence[int] = ()
        for text in [*self._texts[::-1], *([history] if history else [])]:
            for position in text.find(wanted):
                length = 0
                while length < MAX_MATCH and text.tokens[position - length - 1] == own[-length - 1]:
                    length += 1
                if length > best and text.tokens[position] != END:
                    best = length
                    guess = text.tokens[position : position + most]
        draft = Draft([], [])
        chance = 1.0
        for length, token in enumerate(guess, best):
            chance *= length / (length + 2)
            if token == END or chance < least_chance:
                break
            draft.tokens.append(token)
            draft.chances.append(chance)
        return draft if draft.tokens else NO_DRAFT

    def remember(self, tokens: Sequence[int]) -> None:
        """The request has ended with these tokens. Keep its output for the tenant's later requests."""
        history = self._histories.setdefault(self._owner, Text())
        history.extend([*tokens[self._num_prompt :], END])
