"""Makes up tokens from a log's hashes, such that two sequences agree exactly as far as their real tokens did.

A token's symbol is its digit; see `runtime.front.log_tokens`. The last token of a whole block has the block's hash
instead, so a chance match of digits ends there. A block whose digits no line has is spelled with its hash alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from radix.tokens import BLOCK_TOKENS, WIDTH, unpack
from runtime.analysis.traces.item import TraceItem
from runtime.front.log_format import LoggedPrewarm, LoggedReply, LogLine
from runtime.front.log_tokens import DIGIT_BYTES

_DIGIT = "<u2"


class Hashes(NamedTuple):
    """A sequence from its first token."""

    num_tokens: int
    blocks: bytes
    digits: bytes  # for its last tokens, from the start of a block

    @property
    def num_digits(self) -> int:
        return len(self.digits) // DIGIT_BYTES


def of_prompt(logged: LogLine) -> Hashes:
    return Hashes(logged.prompt_tokens, logged.blocks, logged.digits)


def of_reply(logged: LogLine, reply: LoggedReply) -> Hashes:
    """With the prompt ahead of it."""
    whole_blocks = logged.blocks[: logged.prompt_tokens // BLOCK_TOKENS * WIDTH]
    return Hashes(logged.prompt_tokens + reply.tokens, whole_blocks + reply.blocks, reply.digits)


def of_prewarm(prewarm: LoggedPrewarm) -> Hashes:
    return Hashes(prewarm.tokens, prewarm.blocks, prewarm.digits)


def of_line(logged: LogLine) -> Iterator[Hashes]:
    yield of_prompt(logged)
    yield from (of_reply(logged, reply) for reply in logged.replies)
    yield from map(of_prewarm, logged.prewarms)


class Speller:
    def __init__(self, items: list[TraceItem]) -> None:
        names = [bytes(WIDTH)]  # so that the table is never empty
        digits = [bytes(BLOCK_TOKENS * DIGIT_BYTES)]
        for item in items:
            assert item.logged
            for hashes in of_line(item.logged):
                first = (hashes.num_tokens - hashes.num_digits) // BLOCK_TOKENS
                count = hashes.num_digits // BLOCK_TOKENS
                names.append(hashes.blocks[first * WIDTH : (first + count) * WIDTH])
                digits.append(hashes.digits[: count * BLOCK_TOKENS * DIGIT_BYTES])
        self._names, firsts = np.unique(unpack(b"".join(names)), return_index=True)
        self._digits = np.frombuffer(b"".join(digits), _DIGIT).reshape(-1, BLOCK_TOKENS)[firsts]

    def spell(self, hashes: Hashes) -> bytes:
        names = unpack(hashes.blocks)
        rows = np.searchsorted(self._names, names).clip(max=len(self._names) - 1)
        is_known = self._names[rows] == names
        symbols = np.where(is_known[:, None], self._digits[rows], names[:, None])
        symbols[:, -1] = names
        num_partial = hashes.num_tokens % BLOCK_TOKENS
        if num_partial and hashes.digits:
            symbols[-1, :num_partial] = np.frombuffer(hashes.digits, _DIGIT)[-num_partial:]
        return symbols.ravel()[: hashes.num_tokens].tobytes()

    def spell_prompt(self, item: TraceItem) -> bytes:
        assert item.logged
        return self.spell(of_prompt(item.logged))

    def spell_replies(self, item: TraceItem, prompt: bytes) -> list[bytes]:
        """For each choice, the tokens that got KV: the prompt, and all of the output but its last token."""
        logged = item.logged
        assert logged
        return [prompt + self.spell(of_reply(logged, reply))[len(prompt) : -WIDTH] for reply in logged.replies]

    def spell_prewarms(self, item: TraceItem) -> list[bytes]:
        return [self.spell(of_prewarm(prewarm)) for _, prewarm in item.prewarms]
