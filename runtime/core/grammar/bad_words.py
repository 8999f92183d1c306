"""Which tokens would complete a bad word, in whatever tokens the model spells it.

A word does not count where a token carries it on into a longer one: "cat" bans " cat" and "c" + "at", but neither
" category" nor " bobcat". The answer depends only on the tokens so far, through the beginnings of words that they
end with.
"""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import TypeAlias

from llguidance import LLTokenizer

Begun: TypeAlias = frozenset[bytes]  # the ends of the output that are beginnings of bad words

_SEPARATOR = b"\xff"  # no UTF-8 text has it
_KEPT_MASKS = 512


def mask_of(tokens: Iterable[int]) -> int:
    """One bit for each token id."""
    tokens = list(tokens)
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


class BadWords:
    def __init__(self, words: list[str], tokenizer: LLTokenizer) -> None:
        self._words = sorted({(word.lstrip(" ") or word).encode() for word in words})
        self._beginnings = {word[:end] for word in self._words for end in range(1, len(word))}
        self._pieces = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]

        # A control token is no text: "end" must not ban <|im_end|>. Only its whole name does.
        controls = list(filter(tokenizer.is_special_token, range(tokenizer.vocab_size)))
        named = [token for token in controls if self._pieces[token] in self._words]
        for token in controls:
            self._pieces[token] = b""

        # One search of all the pieces together is far quicker than one of each.
        self._text = b"".join(_SEPARATOR + piece for piece in self._pieces)
        self._starts = list(accumulate((len(piece) + 1 for piece in self._pieces), initial=0))
        self._always_banned = mask_of([*named, *(token for word in self._words for token in self._tokens_with(word))])
        self._completing = lru_cache(_KEPT_MASKS)(self._find_completing)

    def after(self, begun: Begun, token: int) -> Begun:
        piece = self._pieces[token]
        ends = [beginning + piece for beginning in begun]
        starts = [start for start in range(len(piece)) if piece[start:] in self._beginnings]
        ends += [piece[start:] for start in starts if not _is_joined(piece, start)]
        return frozenset(self._beginnings.intersection(ends))

    def banned(self, begun: Begun) -> int:
        mask = self._always_banned
        for beginning in begun:
            mask |= self._completing(beginning)
        return mask

    def _find_completing(self, beginning: bytes) -> int:
        tokens: list[int] = []
        for word in self._words[bisect_left(self._words, beginning) :]:
            if not word.startswith(beginning):
                break
            if word != beginning:
                tokens += self._tokens_with(_SEPARATOR + word.removeprefix(beginning))
        return mask_of(tokens)

    def _tokens_with(self, text: bytes) -> Iterator[int]:
        start = self._text.find(text)
        while start >= 0:
            if not _is_joined(self._text, start + len(text)) and not _is_joined(self._text, start):
                yield bisect_right(self._starts, start) - 1
            start = self._text.find(text, start + 1)


def _is_joined(text: bytes, offset: int) -> bool:
    """Whether this place is inside a word. In the scripts that are written without spaces, none is."""
    before = text[max(offset - 4, 0) : offset].decode(errors="replace")[-1:]
    after = text[offset : offset + 4].decode(errors="replace")[:1]
    return all(each.isalnum() and unicodedata.east_asian_width(each) != "W" for each in (before, after))
