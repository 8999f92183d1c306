"""`radixserve simulate TRACE`: the hit rate at each size of the cache."""

import dataclasses
import json
import sys
from typing import Annotated

import tyro
from rich.console import Console

from runtime.analysis.replays.deployment import Deployment
from runtime.analysis.simulation import simulate
from runtime.analysis.traces.times import TimeUnit
from runtime.cli.flags import at_revision, parse_for_file
from runtime.config import KvDType


@dataclasses.dataclass(frozen=True, kw_only=True)
class Simulate:
    """Replay a trace through the real cache, and report the hit rate at each capacity."""

    # Arguments
    trace: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="TRACE")]
    """A request log, a Mooncake trace, or bodies of Messages, chat or Responses requests."""
    capacity: list[str] | None = None
    """In tokens, such as 500000, 500k or 3M; for a log or with --model, also 40GB. Default: sweep, and find the
    capacity that gives 95% of the possible hits.
    """
    policy: tuple[str, ...] = ("auto",)
    """auto (as a server would), lru, adaptive, belady (the optimum), block16, block32, block64 (whole blocks, as in
    vLLM), or all. If --model has checkpoints: free-lru and free-adaptive (as if they cost nothing and lay everywhere),
    block512 (one in every block of that size), grid512 (the same, but thinned out as a server would).
    """
    timed: bool = False
    """Run the scheduler on the trace's clock, with queues, tiers and the time to the first token."""
    bills: bool = False
    """Compare the bills with no markers, 5m markers and 1h markers."""
    sort: bool = False
    """Replay in order of time. Default: in file order."""
    model: Annotated[str | None, tyro.conf.arg(aliases=["--model-path"])] = None
    """A model's name, folder or config.json: shows capacities in GB, charges for its checkpoints, and tokenizes
    request bodies. It need not be one that runs here. Default: a log's own.
    """
    revision: str | None = None
    """The branch, tag or commit of --model on Hugging Face."""
    tokenizer_path: Annotated[str | None, tyro.conf.arg(aliases=["--tokenizer"])] = None
    """A name or folder whose tokenizer and template request bodies go through, in place of the model's."""
    kv_cache_dtype: KvDType = "auto"
    """The type of --model's KV, as for a server. Default: 16 bits."""
    time_unit: TimeUnit | None = None
    """The unit of the times that are numbers. Default: found from their size."""
    json: bool = False
    """Print JSON: a list of {capacity, policy, hit_rate}."""
    plot: str | None = None
    """Save a plot, as .png, .svg or .pdf."""
    # The server that --timed imagines
    timed_server: Deployment = dataclasses.field(default_factory=Deployment)


def main(args: list[str]) -> None:
    flags = parse_for_file(Simulate, args, prog="radixserve simulate", file="TRACE")
    result = simulate(
        flags.trace,
        flags.capacity,
        flags.policy,
        timed=flags.timed,
        bills=flags.bills,
        sort=flags.sort,
        model=at_revision(flags.model, flags.revision),
        tokenizer_path=flags.tokenizer_path,
        kv_cache_dtype=flags.kv_cache_dtype,
        time_unit=flags.time_unit,
        progress=sys.stderr.isatty(),
        **vars(flags.timed_server),
    )
    for note in result.notes:
        print(f"radixserve: warning: {flags.trace}: {note}", file=sys.stderr)
    if flags.json:
        rows = [{k: v for k, v in dataclasses.asdict(row).items() if v is not None} for row in result.rows]
        print(json.dumps(rows, indent=2))
        for sentence in result.sentences():
            print(f"radixserve: {sentence}", file=sys.stderr)
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(dataclasses.replace(result, notes=[]))
    if flags.plot:
        result.plot(flags.plot)
