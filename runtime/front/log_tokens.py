"""Hashes tokens for the request log, so that a replay finds shared prefixes although nobody can read them.

A chained hash for each block of 16 tokens tells in which block two sequences part. One *digit*, 16 bits of hash, for
each token tells where in that block. A line has digits only from the block in which its hit ended: the lines that
computed the earlier blocks have theirs.
"""

from hashlib import blake2b

from radix.hashing import BlockHasher, namespace
from radix.tokens import BLOCK_TOKENS, WIDTH, Scope, pad_to_block

DIGIT_BYTES = 2

_BLOCK_BYTES = BLOCK_TOKENS * WIDTH


class HashedTokens:
    """One sequence. The namespace of its scope must be a secret."""

    def __init__(self, tokens: bytes, scope: Scope, hasher: BlockHasher | None = None) -> None:
        self.length = len(tokens) // WIDTH
        self._tokens = tokens
        self._scope = scope
        self._hasher = hasher or BlockHasher()
        self._chain = self._hasher.hashes(pad_to_block(tokens), scope)
        self._digit_key = bytes.fromhex(namespace("digits", scope.namespace, scope.tenant))

    def followed_by(self, tokens: bytes) -> "HashedTokens":
        """A longer sequence. What the two share is not hashed again."""
        return HashedTokens(self._tokens + tokens, self._scope, self._hasher)

    def blocks(self, start: int = 0) -> bytes:
        """32 bits for each block, from the one that holds the position `start`."""
        return b"".join(digest[:WIDTH] for digest in self._chain[start // BLOCK_TOKENS :])

    def digits(self, start: int = 0) -> bytes:
        """From the same block on. Each depends on all the tokens up to its own, and on none after it."""
        digits = []
        for block in range(start // BLOCK_TOKENS, len(self._chain)):
            before = self._chain[block - 1] if block else b""
            running = blake2b(self._digit_key + before, digest_size=DIGIT_BYTES)
            tokens = self._tokens[block * _BLOCK_BYTES : (block + 1) * _BLOCK_BYTES]
            for offset in range(0, len(tokens), WIDTH):
                running.update(tokens[offset : offset + WIDTH])
                digits.append(running.digest())
        return b"".join(digits)
