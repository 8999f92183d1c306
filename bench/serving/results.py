"""What a run of the benchmark has measured, as its JSON file keeps it. Rates are in tokens a second."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

from bench.serving.machine import Machine
from bench.serving.rows import Turn
from bench.serving.sides import OURS, RELEASED


@dataclass
class SideResult:
    runs: dict[str, list[float]] = field(default_factory=dict)  # by flags
    turns: dict[str, list[Turn]] = field(default_factory=dict)  # of the last run of the chats, by flags

    @property
    def flags(self) -> str:
        """The fastest of those that it tried."""
        return max(self.runs, key=lambda flags: median(self.runs[flags]))

    @property
    def rate(self) -> float:
        return median(self.runs[self.flags])


@dataclass
class RowResult:
    sides: dict[str, SideResult] = field(default_factory=dict)
    limit: float | None = None

    @property
    def peers(self) -> list[str]:
        return [side for side in self.sides if side not in (OURS, RELEASED)]

    @property
    def better_peer_rate(self) -> float | None:
        return max((self.sides[peer].rate for peer in self.peers), default=None)


@dataclass
class Results:
    model: str
    is_quantized: bool
    threads: int
    tile: str
    machine: Machine
    rows: dict[str, RowResult] = field(default_factory=dict)
    logprob_differences: dict[str, float] = field(default_factory=dict)  # by peer
    first_token: dict[str, dict[str, float]] = field(default_factory=dict)  # by side
    start: dict[str, dict[str, float]] = field(default_factory=dict)  # by side

    @property
    def sides(self) -> list[str]:
        """Ours first, and the release last."""
        names = dict.fromkeys(side for row in self.rows.values() for side in row.sides)
        return sorted(names, key=lambda side: (side != OURS, side == RELEASED, side.lower()))

    @classmethod
    def read(cls, path: Path) -> Results:
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise SystemExit(f"cannot read {path} ({error}); give a file that --json wrote") from None

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
