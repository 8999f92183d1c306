"""Token sequences as the tree sees them: packed keys, and who owns which part of a path."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

WIDTH = 4  # bytes in a packed token or slot
BLOCK_TOKENS = 16  # breakpoints and hashes lie on multiples of this

IntArray: TypeAlias = NDArray[np.int32]
Tokens: TypeAlias = Sequence[int] | NDArray[np.integer] | bytes


def pack(tokens: Tokens) -> bytes:
    """Pack token ids as int32, which the tree compares at memcmp speed. A packed key passes through."""
    if isinstance(tokens, bytes):
        if len(tokens) % WIDTH:
            raise ValueError(f"a packed key has {WIDTH} bytes per token, but this one has {len(tokens)}; use pack()")
        return tokens
    if isinstance(tokens, np.ndarray):
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise ValueError(f"tokens must be a flat array of integers, not {tokens.dtype} of shape {tokens.shape}")
        packed = tokens.astype(np.int32, copy=False)
        if packed is not tokens and not np.array_equal(packed, tokens):
            raise ValueError("token ids must fit in 32 bits")
        return packed.tobytes()
    try:
        return array("i", tokens).tobytes()
    except (OverflowError, TypeError) as error:
        raise ValueError(f"tokens must be integers that fit in 32 bits: {error}") from None


def unpack(packed: bytes) -> IntArray:
    """A read-only view of packed tokens or slots."""
    return np.frombuffer(packed, np.int32)


def pad_to_block(key: bytes) -> bytes:
    """Fill up a last, partial block with the token -1, so that it can be hashed like the others."""
    return key + b"\xff" * (-len(key) % (BLOCK_TOKENS * WIDTH))


def common_length(first: bytes, second: bytes, offset: int = 0) -> int:
    """How many leading tokens of `first` equal those of `second` from the byte `offset` on."""
    count = min(len(first), len(second) - offset) // WIDTH
    if count <= 0:
        return 0
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count, offset)
    index = int(differs.argmax())  # of the first True, or 0 if there is none
    return index if differs[index] else count


Owner: TypeAlias = tuple[str, str | None]  # (namespace, tenant); a tenant of None is the public


class Scope(NamedTuple):
    """Whose path a sequence takes: tokens before `public_length` are the public's, the rest the tenant's.

    Paths in different namespaces share nothing.
    """

    tenant: str = "default"
    namespace: str = ""
    public_length: int = 0

    @property
    def private(self) -> Owner:
        return self.namespace, self.tenant

    @property
    def public(self) -> Owner:
        return self.namespace, None

    def up_to(self, length: int) -> "Scope":
        """The scope of this path's first `length` tokens."""
        return Scope(self.tenant, self.namespace, min(self.public_length, length))


DEFAULT_SCOPE = Scope()
