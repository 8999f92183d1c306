"""Tokenizes marked text, and remembers its runs so that a conversation's history is tokenized once.

A run is the text between two control tokens, in practice one message. Its ids depend on nothing outside it, so a
remembered run is exact. A tenant finds only its own runs: otherwise timing would tell it what others have sent.
"""

import sys
import threading
from collections import OrderedDict
from typing import NamedTuple, TypeAlias

from radix.tokens import WIDTH, pack
from runtime.errors import PromptTooLongError
from runtime.prompt.budget import MAX_COUNTED_TOKENS, Budget
from runtime.prompt.marks import BREAK, MARK, START
from runtime.prompt.tokenizer import SLICE_CHARACTERS, TextRun, Tokenizer

BUDGET_BYTES = 64 << 20
_RUN_OVERHEAD_BYTES = 400
_MARK_OVERHEAD_BYTES = 170

_UNCOUNTED_TOKEN_BYTES = 3  # a text with more for each token of the context is counted before it is tokenized

_RunKey: TypeAlias = tuple[str, str, bool]  # tenant, marked text, whether it starts the prompt


class _EncodedRun(NamedTuple):
    tokens: bytes
    marks: tuple[tuple[str, int], ...]  # each mark, and how many of the run's tokens lie wholly before it


class RunCache:
    """Safe to use from several threads. The least recently used runs go first."""

    def __init__(self, tokenizer: Tokenizer, budget_bytes: int = BUDGET_BYTES) -> None:
        self._tokenizer = tokenizer
        self._budget_bytes = budget_bytes
        self._packed_controls = {id: pack([id]) for id in tokenizer.control_ids.values()}
        self._runs: OrderedDict[_RunKey, _EncodedRun] = OrderedDict()
        self._lock = threading.Lock()
        self.size_bytes = 0

    def encode(self, text: str, tenant: str, budget: Budget | None = None) -> tuple[bytes, dict[str, int]]:
        """The packed tokens, and the position of each mark: a block's first START and its last END."""
        budget = budget or Budget()
        texts, controls = self._tokenizer.split(text)
        keys = [(tenant, run, index == 0) for index, run in enumerate(texts)]
        runs = self._find(keys, budget)
        control_after = [self._packed_controls[control] for control in controls] + [b""]
        pieces = []
        positions: dict[str, int] = {}
        length = 0
        for key, control in zip(keys, control_after, strict=True):
            tokens, marks = runs[key]
            for mark, offset in marks:
                if mark not in positions or not mark.startswith(START):
                    positions[mark] = length + offset
            pieces += [tokens, control]
            length += len(tokens) // WIDTH + 1
        return b"".join(pieces), positions

    def _find(self, keys: list[_RunKey], budget: Budget) -> dict[_RunKey, _EncodedRun]:
        """Look the runs up, and tokenize those that are new, outside the lock."""
        found = {}
        missing = []
        with self._lock:
            for key in dict.fromkeys(keys):
                if run := self._runs.get(key):
                    self._runs.move_to_end(key)
                    found[key] = run
                else:
                    missing.append(key)
        if missing:
            fresh = dict(zip(missing, self._tokenize(missing, budget), strict=True))
            self._remember(fresh)
            found |= fresh
        return found

    def _tokenize(self, keys: list[_RunKey], budget: Budget) -> list[_EncodedRun]:
        runs = []
        marks = []
        for _, text, is_first in keys:
            parts = MARK.split(text.replace(BREAK, ""))
            offsets = []
            length = 0
            for before, mark in zip(parts[:-1:2], parts[1::2], strict=True):
                # The white space ahead of a START may be the block's own, so the block counts as starting before it.
                counted = before.rstrip() if mark.startswith(START) else before
                offsets.append(length + len(counted))
                length += len(before)
            runs.append(TextRun("".join(parts[::2]), is_first, offsets))
            marks.append(parts[1::2])
        self._refuse_overflow("".join(run.text for run in runs), budget)
        return [
            _EncodedRun(pack(ids), tuple(zip(names, positions, strict=True)))
            for names, (ids, positions) in zip(marks, self._tokenizer.encode_runs(runs), strict=True)
        ]

    def _refuse_overflow(self, text: str, budget: Budget) -> None:
        """Refuse a text that is far too long, before it is tokenized as a whole."""
        if len(text) <= SLICE_CHARACTERS:
            return
        size_bytes = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            size_bytes += self._tokenizer.normalized_bytes(text[start : start + SLICE_CHARACTERS])
            budget.check_size(size_bytes)
        max_tokens = budget.max_tokens or MAX_COUNTED_TOKENS
        if size_bytes <= (_UNCOUNTED_TOKEN_BYTES * max_tokens if budget.max_tokens else max_tokens):
            return
        if overflow := self._tokenizer.find_overflow(text, max_tokens):
            num_characters, num_tokens = overflow
            raise PromptTooLongError(num_tokens * len(text) // num_characters, max_tokens)

    def _remember(self, runs: dict[_RunKey, _EncodedRun]) -> None:
        with self._lock:
            for key, run in runs.items():
                size = _size_bytes(key, run)
                if key not in self._runs and size <= self._budget_bytes:
                    self._runs[key] = run
                    self.size_bytes += size
            while self.size_bytes > self._budget_bytes:
                oldest_key, oldest_run = self._runs.popitem(last=False)
                self.size_bytes -= _size_bytes(oldest_key, oldest_run)


def _size_bytes(key: _RunKey, run: _EncodedRun) -> int:
    return sys.getsizeof(key[1]) + len(run.tokens) + len(run.marks) * _MARK_OVERHEAD_BYTES + _RUN_OVERHEAD_BYTES
