"""The one form into which every kind of trace is read: prompts as strings of symbols, each for a block of tokens."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from radix.contract.billing import Breakpoint
from radix.tokens import DEFAULT_SCOPE, Scope
from runtime.errors import TraceError

if TYPE_CHECKING:
    from runtime.analysis.traces.spelling import Speller
    from runtime.front.job import Job
    from runtime.front.log_format import LoggedPrewarm, LogLine
    from runtime.prompt.codec import Codec
    from runtime.prompt.conversation import Prompt

RecordKind: TypeAlias = Literal["Mooncake record", "log line", "request body", "list of token ids"]
OnlinePolicy: TypeAlias = Literal["lru", "adaptive"]  # those that a server can run
T = TypeVar("T")

MAX_LENGTH = 2**27  # of a prompt or an output, in tokens
Length: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_LENGTH)]


class TokenizedBody(Struct, frozen=True):
    job: "Job"
    prompt: "Prompt"
    codec: "Codec"


class TraceItem(Struct, kw_only=True, gc=False):
    """One request."""

    line: int  # in its file
    time_s: float | None
    symbols: bytes  # packed; the last may stand for a partial block
    num_tokens: int
    output_tokens: int = 0
    scope: Scope = DEFAULT_SCOPE
    markers: tuple[Breakpoint, ...] = ()
    checkpoints: tuple[int, ...] = ()  # where its chat asks for them, if that is known
    store: bool = True
    logged: "LogLine | None" = None
    prewarms: "tuple[tuple[int, LoggedPrewarm], ...]" = ()  # those that followed it, each with its choice
    body: TokenizedBody | None = None

    @property
    def has_replies(self) -> bool:
        """Whether the trace tells which later prompts hold its outputs."""
        return bool(self.logged and self.logged.replies)

    @property
    def was_served(self) -> bool:
        """Whether a log says that it left the queue."""
        return bool(self.logged and self.logged.usage)

    @property
    def queued_at_s(self) -> float:
        """When it reached the scheduler."""
        return (self.time_s or 0) + (min(self.logged.prepare_s, self.logged.duration_s) if self.logged else 0)

    @property
    def ended_at_s(self) -> float:
        return (self.time_s or 0) + (self.logged.duration_s if self.logged else 0)

    @property
    def longest_output(self) -> int:
        """Among its choices, if the trace tells them apart."""
        replies = self.logged.replies if self.logged else ()
        return max((reply.tokens + reply.unseen_tokens for reply in replies), default=self.output_tokens)


class Source(Struct, kw_only=True):
    """The requests of one file."""

    name: str
    kind: RecordKind
    items: list[TraceItem]
    grain: int  # the number of tokens that a symbol stands for
    notes: list[str]  # what the user should know about the file
    speller: "Speller | None" = None  # for a log that is exact to the token, although its symbols are blocks

    def keep_served(self, served: list[TraceItem]) -> None:
        """Leave out all other items, with a note."""
        total = len(self.items)
        if not served:
            raise TraceError(f"{self.name}: none of its {total} requests ever left the queue")
        if num_unserved := total - len(served):
            self.notes.append(f"left out, because they never left the queue: {num_unserved:,} of {total:,} requests")
        self.items = served


def by_time(items: list[TraceItem]) -> list[TraceItem]:
    return sorted(items, key=lambda item: item.time_s or 0)


def convert(line: int, value: Any, kind: type[T]) -> T:
    """Convert a record to `kind`, or raise an error that names its line."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise TraceError(f"line {line}: {error}") from None
    except UnicodeError:
        raise TraceError(f"line {line}: a field has a lone surrogate, which is not text") from None


def unwrap(value: dict[str, Any]) -> dict[str, Any]:
    """The request body in a line of a batch file or of a gateway's log. Any other record is returned as it is."""
    for key in "body", "params", "request":
        if isinstance(value.get(key), dict):
            return value[key]
    return value
