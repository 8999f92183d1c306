"""The suffix drafter."""

from collections.abc import Sequence

from runtime.drafting.draft import NO_DRAFT, Draft


class Drafter:
    """Has the earlier output of each tenant and namespace."""

    def open(self, tenant: str, namespace: str, num_prompt: int, prediction: bytes = b"") -> "Guesser":
        """For one request. `prediction` is the output that its caller expects, packed."""
        return Guesser()

    def flush(self) -> None:
        """Forget all earlier output. The requests that are open now add none."""


class Guesser:
    def propose(self, tokens: Sequence[int], most: int, least_chance: float = 0.0) -> Draft:
        """What may follow `tokens`, which are the prompt and the output so far. They only grow from call to call."""
        return NO_DRAFT

    def remember(self, tokens: Sequence[int]) -> None:
        """The request has ended with these tokens. Keep its output for the tenant's later requests."""
