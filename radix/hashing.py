"""Hashes that name prefixes, for diagnostics, logs and routers. The tree itself needs none.

Equal hashes mean equal tokens, equal owners and an equal namespace. Request logs, KV events and cache folders hold
these values, so they must never change.
"""

from functools import lru_cache
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from radix.tokens import BLOCK_TOKENS, DEFAULT_SCOPE, WIDTH, IntArray, Scope, Tokens, pack

SEGMENT_TOKENS = 256

_BLOCK_BYTES = BLOCK_TOKENS * WIDTH
_PUBLIC = b"\xff" * 8  # as a length prefix this is longer than any name, so no tenant can be taken for the public
_RUN_TOKENS = 1024  # `BlockHasher` remembers the hashes of runs this long
_REMEMBERED_RUNS = 4096


def namespace(*fields: str) -> str:
    """One name for a list of strings. Lengths are hashed too, so ("ab", "c") and ("a", "bc") differ."""
    return _hash_fields(*fields).hex()


def block_hashes(
    tokens: Tokens, *, tenant: str = DEFAULT_SCOPE.tenant, namespace: str = "", public_length: int = 0
) -> list[bytes]:
    """One SHA-256 for each full block of 16 tokens, over the hash before it, the tokens and their owner."""
    return _chain_blocks(_hash_fields(namespace), pack(tokens), tenant, public_length)


class BlockHasher:
    """Gives the values of `block_hashes`, and remembers them, for a caller that hashes the same prefixes often."""

    def __init__(self) -> None:
        self._chain_blocks = lru_cache(_REMEMBERED_RUNS)(_chain_blocks)

    def hashes(self, key: bytes, scope: Scope) -> list[bytes]:
        chain = [_hash_fields(scope.namespace)]
        for start in range(0, len(key) // WIDTH, _RUN_TOKENS):
            run = key[start * WIDTH : (start + _RUN_TOKENS) * WIDTH]
            public_tokens = min(max(scope.public_length - start, 0), _RUN_TOKENS)
            chain += self._chain_blocks(chain[-1], run, scope.tenant, public_tokens)
        return chain[1:]


class SegmentChain:
    """Names any prefix of one prompt, for the router.

    The router hashes every prompt before it is queued, and needs few of its names. So this chain has one link for
    each segment of 256 tokens, where `block_hashes` has sixteen.
    """

    def __init__(self, key: bytes, scope: Scope) -> None:
        self._key = key
        self._public_length = scope.public_length
        self._tenant = _hash_fields(scope.tenant)
        self.links = [_hash_fields(scope.namespace)]  # link i names the first i segments
        for position in range(SEGMENT_TOKENS, len(key) // WIDTH + 1, SEGMENT_TOKENS):
            self.links.append(self.name(position))

    def name(self, position: int) -> bytes:
        """The hash of the first `position` tokens."""
        segment = (position - 1) // SEGMENT_TOKENS
        start = segment * SEGMENT_TOKENS
        public_end = min(max(self._public_length, start), position)
        lengths = b"%4d%4d" % (position - start, public_end - start)
        owner = self._tenant if public_end < position else b""
        tokens = self._key[start * WIDTH : position * WIDTH]
        return sha256(lengths + self.links[segment] + owner + tokens).digest()

    def anchor(self, position: int) -> bytes:
        """The hash of all the segments before the one that `position` ends in."""
        return self.links[(position - 1) // SEGMENT_TOKENS]


def window_hashes(tokens: IntArray, width: int, seed: int) -> NDArray[np.uint64]:
    """A quick hash of every run of `width` tokens, which recognises text at any offset. It is not cryptographic."""
    count = max(len(tokens) - width + 1, 0)
    wide = tokens.astype(np.uint64)
    hashes = np.full(count, seed, np.uint64)
    for shift in range(width):
        hashes = (hashes ^ wide[shift : shift + count]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _chain_blocks(previous: bytes, key: bytes, tenant: str, public_length: int) -> list[bytes]:
    """The hashes of the full blocks of `key`, which follows the prefix whose hash is `previous`."""
    private = _length_prefixed(tenant)
    hashes = []
    for end in range(_BLOCK_BYTES, len(key) + 1, _BLOCK_BYTES):
        owner = _PUBLIC if end <= public_length * WIDTH else private
        previous = sha256(previous + key[end - _BLOCK_BYTES : end] + owner).digest()
        hashes.append(previous)
    return hashes


def _hash_fields(*fields: str) -> bytes:
    return sha256(b"".join(map(_length_prefixed, fields))).digest()


def _length_prefixed(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return len(data).to_bytes(8, "little") + data
