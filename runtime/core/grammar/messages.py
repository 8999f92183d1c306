"""What the core and a grammar's process say to each other.

The process speaks first, with empty `Answers`, and the two then take turns. So the core never writes to a process
that is not reading. `Questions` that ask for no mask get no answer.
"""

from msgspec import Struct

from runtime.scheduling.masks import Masked, NextMask

TIME_LIMIT_S = 10.0  # of CPU time, for compiling a grammar and for each mask
DRAFTS_LIMIT_S = 0.004  # of CPU time, for the masks of all the drafts in one answer
MEMORY_LIMIT_BYTES = 2**30  # for a grammar and all its requests


class Questions(Struct, frozen=True):
    grammar: str | None  # only in the first message
    masks: dict[int, NextMask | None]  # by request; None asks for its first mask
    ended: list[int]  # the requests to forget


class Answers(Struct, frozen=True):
    """Each request that was asked about is in one of these."""

    masks: dict[int, Masked] = {}  # a mask has one bit for each token id, the lowest first
    refusals: dict[int, str] = {}  # the grammar is at fault
    errors: dict[int, str] = {}  # the server is
    size_bytes: int = 0  # the most memory that the grammar has taken so far
