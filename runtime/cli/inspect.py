"""`radixserve inspect MODEL`: whether a model runs, and what fits."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING

from runtime.cli.flags import parse
from runtime.config import Config
from runtime.logs import printable

if TYPE_CHECKING:
    from runtime.analysis.inspection import Inspection

_DESCRIPTION = "Tell from a model's config whether it runs, and what fits. No weights are downloaded."


@dataclasses.dataclass(frozen=True, kw_only=True)
class InspectFlags(Config):
    # Flags, beside all those of `radixserve serve`
    memory_gb: float | None = None
    """Assume so many GB of free memory on each device. With --device cuda, this machine then needs no card."""
    json: bool = False
    """Print JSON."""


def main(args: list[str]) -> None:
    flags, notices = parse(InspectFlags, args, prog="radixserve inspect", description=_DESCRIPTION)

    from runtime.analysis.inspection import inspect_model

    result = inspect_model(flags, flags.memory_gb)
    result.notes += notices
    if flags.json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    for label, text in _rows(result):
        print(f"{label:<9}{printable(text)}")


def _rows(result: Inspection) -> list[tuple[str, str]]:
    rows = [("model", result.model), ("runs", "yes" if result.supported else f"no: {result.reason}")]
    if result.architecture:
        rows += [
            ("family", f"{result.architecture}, with {result.model_context_length:,} positions"),
            ("weights", f"{_size(result.weight_bytes)} ({_parameters(result)})"),
        ]
    if result.kv_bytes_per_token:
        rows.append(("token", f"{result.kv_bytes_per_token:,} bytes of {result.kv_dtype} KV"))
    if result.sees_images:
        rows.append(("images", f"yes, with an encoder of {_size(result.encoder_bytes)}"))
    elif result.supported:
        rows.append(("images", f"no: {result.blindness}"))
    if result.sampling:
        rows.append(("sampling", result.sampling))
    if result.checkpoint_bytes:
        cost = f"{result.checkpoint_bytes:,} bytes, or {result.checkpoint_tokens:,} tokens"
        if result.window:
            rows.append(("window", f"{result.window:,} tokens; a checkpoint of it takes {cost}"))
        else:
            rows.append(("state", f"{cost}, for each checkpoint and each running request"))
    if result.fits:
        rows.append(("fits", f"yes, in the {_size(result.free_bytes)} free on {result.device}"))
    elif result.shortfall:
        rows.append(("fits", f"no: {result.shortfall}"))
    if result.pool_tokens:
        rows += [
            ("pool", f"{result.pool_tokens:,} tokens ({_size(result.pool_bytes)})"),
            ("context", f"{result.context_length:,} tokens"),
        ]
        if result.checkpoint_bytes and not result.window:
            rows.append(("running", f"at most {result.max_running_requests:,} requests"))
    return rows + [("note", note) for note in result.notes]


def _parameters(result: Inspection) -> str:
    assert result.num_parameters and result.weight_bytes
    if not result.quantized:
        return f"{result.num_parameters:,} parameters of {result.dtype}"
    bits = 8 * result.weight_bytes / result.num_parameters
    return f"{result.num_parameters:,} quantized parameters, in {bits:.1f} bits each"


def _size(num_bytes: int | None) -> str:
    assert num_bytes is not None
    return f"{num_bytes / 1e9:,.2f} GB" if num_bytes >= 1e8 else f"{num_bytes / 1e6:.2f} MB"
