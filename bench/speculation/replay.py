"""Runs the real drafter on recorded text. No model runs: the recorded output stands for what the sampler picks."""

import json as jsonlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec
import tyro
from tokenizers import Tokenizer

from runtime.config import DEFAULT_MODEL, MOST_DRAFT_TOKENS
from runtime.drafting.drafter import Drafter
from runtime.model.config import resolve

_COLUMNS = ("requests", "tokens", "steps", "drafted", "accepted")


class Line(msgspec.Struct):
    """One request of a trace. Other fields are ignored."""

    group: str
    input: str
    output: str


class Recorded(msgspec.Struct):
    tenant: str
    prompt: list[int]
    output: list[int]


def read_trace(path: Path) -> list[Line]:
    """Exits with the cause if the file is not a trace."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            rows = list(file)
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None
    lines = []
    for number, row in enumerate(rows, 1):
        try:
            if row.strip():
                lines.append(msgspec.json.decode(row, type=Line))
        except msgspec.DecodeError as error:
            wanted = 'each line must be a JSON object with the strings "group", "input" and "output"'
            raise SystemExit(f"{path}, line {number}: {error}; {wanted}") from None
    if not any(line.output for line in lines):
        raise SystemExit(f"{path} has no request with an output, so there is nothing to replay")
    return lines


def load(path: Path, model: str) -> list[Recorded]:
    lines = read_trace(path)
    tokenizer_file = resolve(model, "dummy") / "tokenizer.json"
    if not tokenizer_file.is_file():
        raise SystemExit(f"{model} has no tokenizer.json; give --model a name or a folder that has one")
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    return [Recorded(line.group, tokenizer.encode(line.input).ids, tokenizer.encode(line.output).ids) for line in lines]


def count_accepted(draft: list[int], output: list[int], done: int) -> int:
    """How much of a draft agrees with the output after its first `done` tokens."""
    checkable = min(len(draft), len(output) - done - 1)  # the last token is always the step's own
    return next((i for i in range(checkable) if draft[i] != output[done + i]), checkable)


def replay(requests: Iterable[Recorded], max_draft: int) -> dict[str, Counter[str]]:
    """The counts of each tenant. A step yields the part of its draft that agrees with the record, and one more."""
    drafter = Drafter()
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for request in requests:
        counts = totals[request.tenant]
        counts.update(requests=1, tokens=len(request.output))
        guesser = drafter.open(request.tenant, "", len(request.prompt))
        tokens = array("i", request.prompt)
        done = 0
        while done < len(request.output):
            draft = guesser.propose(tokens, max_draft).tokens
            accepted = count_accepted(draft, request.output, done)
            counts.update(steps=1, drafted=len(draft), accepted=accepted)
            tokens.extend(request.output[done : done + accepted + 1])
            done += accepted + 1
        guesser.remember(tokens)
    return totals


def _figures(counts: Counter[str]) -> dict[str, float]:
    per_step = counts["tokens"] / max(counts["steps"], 1)
    return {"tokens_per_step": per_step} | {column: counts[column] for column in _COLUMNS}


def main(file: tyro.conf.Positional[Path], max_draft: int = 8, model: str = DEFAULT_MODEL, json: bool = False) -> None:
    """Tokens a step of the real drafter, on recorded requests.

    Args:
        file: One request a line, as a JSON object with the strings group, input and output. A group is a tenant.
        max_draft: The most tokens in a draft.
        model: Only its tokenizer is used.
        json: Print one JSON object instead of a table.
    """
    if not 0 <= max_draft <= MOST_DRAFT_TOKENS:
        raise SystemExit(f"--max-draft must be between 0 and {MOST_DRAFT_TOKENS}, as on a server, not {max_draft}")
    totals = replay(load(file, model), max_draft)
    groups = {name: _figures(counts) for name, counts in totals.items()}
    overall = _figures(sum(totals.values(), Counter[str]()))
    if json:
        print(jsonlib.dumps({**overall, "groups": groups}))
        return
    print("| Group | Requests | Tokens | Steps | Drafted | Accepted | Tokens a step |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, row in [*groups.items(), ("overall", overall)]:
        cells = " | ".join(f"{row[column]:,}" for column in _COLUMNS)
        label = name if name.isprintable() else ascii(name)
        print(f"| {label} | {cells} | {row['tokens_per_step']:.2f} |")
