"""How the `check` methods report a broken invariant: by name, so that a log or a test can tell which one it was."""


class InvariantError(AssertionError):
    """A rule that the code itself must keep does not hold. This is always a bug, never bad input."""

    def __init__(self, invariant: str) -> None:
        super().__init__(invariant)
        self.invariant = invariant


def require(holds: object, invariant: str) -> None:
    """Raise unless `holds` is true. `invariant` states the rule. Unlike `assert`, this also works under `python -O`."""
    if not holds:
        raise InvariantError(invariant)
