"""What the core and a grammar's process say to each other.

The process speaks first, with empty `Answers`, and the two then take turns. So the core never writes to a process
that is not reading. `Questions` that ask for no mask get no answer.
"""

from msgspec import Struct

TIME_LIMIT_S = 10.0  # of CPU time, for compiling a grammar and for each mask
MEMORY_LIMIT_BYTES = 2**30  # for a grammar and all its requests


class Questions(Struct, frozen=True):
    grammar: str | None  # only in the first message
    masks: dict[int, int | None]  # by request: the token that was sampled last, or None for its first mask
    ended: list[int]  # the requests to forget


class Answers(Struct, frozen=True):
    """Each request that was asked about is in one of these."""

    masks: dict[int, bytes] = {}  # one bit for each token id, the lowest first
    refusals: dict[int, str] = {}  # the grammar is at fault
    errors: dict[int, str] = {}  # the server is
    size_bytes: int = 0  # the most memory that the grammar has taken so far
