"""Constrained output: one llguidance matcher for each row that has a grammar.

A matcher has consumed exactly its row's output tokens whenever it is asked for a mask. A mask always allows some
token: once the grammar is complete, or has failed, it allows only EOS.
"""

import logging
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from runtime.model.config import ModelConfig
from runtime.scheduling.step import Binding

logger = logging.getLogger(__name__)

_KEPT_GRAMMARS = 16


class Grammars:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._path = folder / "tokenizer.json"
        self._vocab_size = config.vocab_size
        self._eos_ids = sorted(config.eos_token_ids)
        self._matchers: dict[int, LLMatcher] = {}
        self._positions: dict[int, int] = {}  # of the first token that a row's matcher has not seen
        # Requests often come in groups with the same grammar, which is then compiled once.
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @cached_property
    def _tokenizer(self) -> LLTokenizer | None:
        """Built on first use: most servers never see a grammar."""
        try:
            return LLTokenizer(self._path.read_text("utf-8"), self._vocab_size, self._eos_ids or None)
        except (OSError, ValueError) as error:
            logger.error("Requests with a grammar will end at once: llguidance cannot use %s (%s)", self._path, error)
            return None

    def _compile(self, grammar: str, _owner: str) -> LLMatcher:
        """The owner only keeps the tenants' cache entries apart, so that timing reveals no other's grammar."""
        assert self._tokenizer is not None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask is slow to compute, and copies of the matcher inherit it
        return matcher

    def bind(self, binding: Binding) -> None:
        self._matchers.pop(binding.row, None)
        if binding.params.grammar is not None and self._tokenizer is not None:
            matcher = self._compiled(binding.params.grammar, binding.params.grammar_owner).deep_copy()
            matcher.consume_tokens(binding.tokens[binding.num_prompt_tokens :].tolist())
            self._matchers[binding.row] = matcher
            self._positions[binding.row] = len(binding.tokens)

    def allowed(self, row: int, position: int, previous_token: int) -> NDArray[np.uint8]:
        """Which tokens may stand at `position`: one bit each, the lowest first."""
        if matcher := self._matchers.get(row):
            if position > self._positions[row]:
                matcher.consume_token(previous_token)
                self._positions[row] = position
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: (self._vocab_size + 7) // 8]
            if not matcher.is_error() and bits.any():
                return bits
        only_eos = np.zeros(self._vocab_size, bool)
        only_eos[self._eos_ids or 0] = True
        return np.packbits(only_eos, bitorder="little")
