"""The result of `explain`, and how it shows itself."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from runtime.analysis.reports.tables import Report, table
from runtime.diagnosis.advice import ADVICE, BreakCause
from runtime.logs import printable


@dataclass(frozen=True, kw_only=True)
class TenantRow:
    tenant: str
    requests: int
    prompt_tokens: int
    hit_rate: float  # the engine's
    possible_hit_rate: float  # with unlimited memory
    read_tokens: int
    written_tokens: int
    cost: float  # in tokens of plain input


@dataclass(frozen=True, kw_only=True)
class LossRow:
    """The requests of a tenant that had the same `usage.engine.loss`, apart from its count and place."""

    tenant: str
    reason: str
    requests: int
    tokens_lost: int
    block: str | None  # this and the next two are of the worst of them
    token_offset: int
    line: int
    advice: str


@dataclass(frozen=True, kw_only=True)
class ReasonRow:
    reason: str
    requests: int
    tokens_lost: int  # billed as writes or as plain input, where a read was within reach


@dataclass(frozen=True, kw_only=True)
class Break:
    tenant: str
    block: str | None
    token_offset: int
    requests: int
    tokens_lost: int  # computed again although the tenant had sent them before
    saving: float  # if those were read from the cache, as a share of the tenant's bill
    lines: tuple[int, int]  # of an example: the earlier request, and the one that broke
    cause: BreakCause | None = None  # this and the rest need request bodies
    before: str = ""
    old: str = ""
    new: str = ""
    after: str = ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation(Report):
    tenants: list[TenantRow]
    losses: list[LossRow] = field(default_factory=list)  # worst first
    reasons: list[ReasonRow]
    unmarked_tokens: int = 0  # those that markers would have had billed as reads
    breaks: list[Break]  # worst first
    notes: list[str]

    def parts(self) -> Iterator[RenderableType]:
        header = ["tenant", "requests", "prompt tokens", "hit", "possible", "read", "written", "cost", "of uncached"]
        yield table(header, map(_tenant_cells, self.tenants), text_columns=1)
        yield Text(
            "Computed twice in a conversation:" if self.losses else "No loss was found in any conversation.", "bold"
        )
        for rank, row in enumerate(self.losses, 1):
            yield from _loss_parts(rank, row)
        yield Text()
        if self.reasons:
            rows = ([row.reason, f"{row.requests:,}", f"{row.tokens_lost:,}"] for row in self.reasons)
            yield table(["not billed as a read because", "requests", "tokens lost"], rows, text_columns=1)
        if self.unmarked_tokens:
            yield Text(
                f"With markers or --auto-cache, up to {self.unmarked_tokens:,} more tokens would be billed as reads.\n"
            )
        yield Text("Where prefixes break, worst first:" if self.breaks else "No long prefix breaks.", "bold")
        for rank, place in enumerate(self.breaks, 1):
            yield from _break_parts(rank, place)
        if self.breaks and not self.breaks[0].cause:
            yield Text("\nTo see the text that differs, give explain a file of these requests' bodies.")
        yield from (Text(f"Note: {note}.") for note in self.notes)


def _tenant_cells(row: TenantRow) -> list[str]:
    return [
        row.tenant,
        f"{row.requests:,}",
        f"{row.prompt_tokens:,}",
        f"{row.hit_rate:.1%}",
        f"{row.possible_hit_rate:.1%}",
        f"{row.read_tokens:,}",
        f"{row.written_tokens:,}",
        f"{row.cost:,.0f}",
        f"{row.cost / row.prompt_tokens:.1%}",
    ]


def _loss_parts(rank: int, row: LossRow) -> Iterator[RenderableType]:
    count = f"{row.tokens_lost:,} tokens lost in {row.requests:,} of its requests"
    yield Text(f"\n{rank}. {printable(row.tenant)}, {row.reason}: {count}", "bold")
    where = f"The worst is line {row.line}, at {printable(row.block or 'the prompt')}, token {row.token_offset:,}."
    yield Padding(Text(f"{where}\n{printable(row.advice)}"), (0, 0, 0, 3), expand=False)


def _break_parts(rank: int, place: Break) -> Iterator[RenderableType]:
    where = f"{printable(place.tenant)}, {printable(place.block or 'the prompt')}, token {place.token_offset:,}"
    yield Text(f"\n{rank}. {where}: {place.tokens_lost:,} tokens lost in {place.requests:,} of its requests", "bold")
    lines = []
    if place.old or place.new:
        digits = len(str(max(place.lines)))
        for line, part, style in zip(place.lines, (place.old, place.new), ("red", "green"), strict=True):
            before, middle, after = map(printable, (place.before, part, place.after))
            label = f"line {line:<{digits}}  "
            lines.append(Text.assemble((label, "dim"), before, (f"«{middle}»", style), after))
    else:
        lines.append(Text(f"For example, line {place.lines[1]} against line {place.lines[0]}."))
    if place.cause:
        lines.append(Text(ADVICE[place.cause]))
    lines.append(Text(f"With those tokens read from the cache, the tenant would save {place.saving:.0%} of its bill."))
    yield Padding(Text("\n").join(lines), (0, 0, 0, 3), expand=False)
