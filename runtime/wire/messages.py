"""The messages between the front and the core.

The front sends commands. The core answers each but `Abort`, `QueuePrewarm` and `Ping` with a `Reply`, in order, and
sends `Events` at any time.
"""

from typing import TypeAlias

from msgspec import Raw, Struct
from msgspec.structs import replace

from runtime.config import Config
from runtime.scheduling.request import Event, Prewarm, Request
from runtime.scheduling.step import RunnerInfo


class _TaggedCommand(Struct, frozen=True, tag=True):
    pass


class Start(_TaggedCommand, frozen=True):
    """The first command: load the model in `folder`. The reply is `Ready`."""

    config: Config
    folder: str
    quotas: dict[str, int]
    replica: int = 0


class Submit(_TaggedCommand, frozen=True):
    """The choices of one job. They share a prompt and a grammar, which can be large, so those are sent only once."""

    request: Request
    choices: list[tuple[int, int]]  # the id and the seed of each

    def requests(self) -> list[Request]:
        """Only the first is billed."""
        requests = []
        for index, (id, seed) in enumerate(self.choices):
            params = replace(self.request.params, seed=seed)
            requests.append(replace(self.request, id=id, params=params, billed=index == 0))
        return requests


class Abort(_TaggedCommand, frozen=True):
    id: int
    num_output_tokens: int  # how many the caller saw; later ones are not cached


class QueuePrewarm(_TaggedCommand, frozen=True):
    prewarm: Prewarm
    replica: int  # as in the `Admitted` of the request whose chat this is


class Probe(_TaggedCommand, frozen=True):
    """Ask how a request would be admitted now, without running it."""

    request: Request


class GetStats(_TaggedCommand, frozen=True):
    pass


class GetTree(_TaggedCommand, frozen=True):
    tenant: str | None


class GetMemory(_TaggedCommand, frozen=True):
    """Ask who holds the memory, as far as a tenant may see that, or with None for all. The reply is `Memory`."""

    tenant: str | None
    reply_opener: bytes  # the tokens between a user's message and the reply, by which chats are told apart


class GetHoldings(_TaggedCommand, frozen=True):
    """Ask which prefixes and leases the cache holds, for the router."""


class Flush(_TaggedCommand, frozen=True):
    """The reply comes at once. The files of a cache folder go beside the steps."""


class GetFlushState(_TaggedCommand, frozen=True):
    """Ask whether those files are gone. The reply is "pending", "done" or "failed"."""


class Release(_TaggedCommand, frozen=True):
    """End all leases of a tenant, and drop its prewarms."""

    tenant: str


class SetQuotas(_TaggedCommand, frozen=True):
    """Replace the quotas that `Start` gave."""

    quotas: dict[str, int]


class Check(_TaggedCommand, frozen=True):
    """Assert every invariant of the scheduler and the cache."""


class Ping(_TaggedCommand, frozen=True):
    """Ask the step loop for a `Pong`, which shows that neither it nor a rank is stuck."""


Command: TypeAlias = (
    Start
    | Submit
    | Abort
    | QueuePrewarm
    | Probe
    | GetStats
    | GetTree
    | GetMemory
    | GetHoldings
    | Flush
    | GetFlushState
    | Release
    | SetQuotas
    | Check
    | Ping
)


class Reply(Struct, frozen=True, tag=True):
    value: Raw  # its type follows from the command
    error: str | None = None


class Events(Struct, frozen=True, tag=True):
    events: list[Event]


class Pong(Struct, frozen=True, tag=True):
    """This is no `Reply`, so that it need not queue behind one that waits for the disk."""


class Ready(Struct, frozen=True):
    info: RunnerInfo
    budget_tokens: int


class TierStats(Struct, frozen=True):
    name: str
    capacity: int  # in tokens
    tokens: int
    pending: int  # writes still to finish; at 0, the tier holds all that it is going to keep


class CheckpointStats(Struct, frozen=True):
    """The checkpoints on the device. Their slots are among the evictable ones, the leased ones and those in use."""

    count: int = 0
    slots: int = 0


class Stats(Struct, frozen=True, kw_only=True):
    """`free`, `evictable`, `leased` and `in_use` add up to `capacity`. The counters run from the start."""

    capacity: int
    free: int
    evictable: int
    leased: int
    in_use: int
    available: int  # free, evictable, or leased with a copy in a tier
    budget_tokens: int
    running: int
    waiting: int
    waiting_tokens: int  # in the prompts of those that wait
    waiting_uncached_tokens: int  # those of them that the pool lacks, and the rest of the prompts that have begun
    computed_tokens: int
    evicted_tokens: int
    retractions: int
    scored_tokens: int = 0  # in the prompts whose logprobs are kept
    prewarmed_tokens: int = 0  # computed while idle, for turns yet to come; these are not among `computed_tokens`
    encoded_images: int = 0
    drafted_tokens: int = 0
    accepted_draft_tokens: int = 0  # only these drafted tokens are among `computed_tokens`
    draft_steps: int = 0  # how many drafts were checked
    tiers: list[TierStats] = []
    checkpoints: CheckpointStats = CheckpointStats()

    def by_replica(self) -> "dict[int, Stats]":
        return {0: self}
