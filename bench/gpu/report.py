"""The results of a run. Each is printed and saved as it comes, so that a run which is cut short keeps what it has."""

import json
from pathlib import Path

from bench.gpu.card import Figures
from bench.gpu.rows import Row
from bench.gpu.workers import Outcome

_TIME_SUFFIXES = "_ms", "chats_s"


class Report:
    def __init__(self, path: Path, rows: list[Row]) -> None:
        self.rows: dict[str, Figures] = {row.name: {"status": "not run", "reason": "not reached"} for row in rows}
        self._notes: Figures = {}
        self._path = path

    def note(self, title: str, figures: Figures) -> None:
        self._notes[title] = figures
        print(f"== {title}: {_describe(figures)}", flush=True)
        self._save()

    def add(self, row: Row, outcome: Outcome) -> None:
        if outcome.status == "passed":
            figures = outcome.result | self._against_baseline(row, outcome.result)
            text = _describe(figures)
        else:
            figures = {"reason": outcome.result}
            text = f"{outcome.status.upper()}: {outcome.result}"
        self.rows[row.name] = {"status": outcome.status, "seconds": outcome.seconds} | figures
        if outcome.seconds:
            print(f"{row.name} ({outcome.seconds:.0f} s): {text}", flush=True)
        self._save()

    def named(self, status: str) -> list[str]:
        return [name for name, row in self.rows.items() if row["status"] == status]

    def summarize(self) -> None:
        print(f"== {len(self.named('passed'))} of {len(self.rows)} rows passed; all figures are in {self._path}")
        for status in "failed", "not run":
            by_reason: dict[str, list[str]] = {}
            for name in self.named(status):
                by_reason.setdefault(self.rows[name]["reason"], []).append(name)
            for reason, names in by_reason.items():
                print(f"{status.upper()} ({reason}): {', '.join(names)}")

    def _against_baseline(self, row: Row, figures: Figures) -> Figures:
        """Each of the row's times, divided by the same time of its baseline."""
        baseline = self.rows.get(row.baseline or "", {})
        times = [key for key in figures if key in baseline and (key == "us" or key.endswith(_TIME_SUFFIXES))]
        return {f"times {row.baseline}": {key: figures[key] / baseline[key] for key in times}} if times else {}

    def _save(self) -> None:
        partial_path = self._path.with_suffix(".partial")
        partial_path.write_text(json.dumps(self._notes | {"rows": self.rows}, indent=1))
        partial_path.replace(self._path)


def _describe(figures: Figures) -> str:
    parts = []
    for key, value in figures.items():
        if isinstance(value, dict):
            parts.append(f"{key} ({_describe(value)})")
        elif key.endswith("of_limit"):
            parts.append(f"{key} {value:.0%}")
        else:
            parts.append(f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}")
    return ", ".join(parts)
