"""Names for prefixes. Equal hashes mean equal tokens, equal owners and an equal namespace."""

from hashlib import sha256

from radix.contract.billing import BLOCK_TOKENS
from radix.tokens import DEFAULT_SCOPE, WIDTH, Tokens, pack

_BLOCK_BYTES = BLOCK_TOKENS * WIDTH
_PUBLIC = b"\xff" * 8  # no field is this long, so no tenant can be taken for the public


def _field(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return len(data).to_bytes(8, "little") + data


def namespace(*fields: str) -> str:
    """One name for a list of strings. Lengths are hashed too, so ("ab", "c") and ("a", "bc") differ."""
    return sha256(b"".join(map(_field, fields))).hexdigest()


def block_hashes(
    tokens: Tokens, *, tenant: str = DEFAULT_SCOPE.tenant, namespace: str = "", public_length: int = 0
) -> list[bytes]:
    """One SHA-256 for each full block of 16 tokens, over the hash before it, the tokens and their owner."""
    return chain(chain_start(namespace), pack(tokens), tenant, public_length)


def chain_start(namespace: str) -> bytes:
    return sha256(_field(namespace)).digest()


def chain(digest: bytes, key: bytes, tenant: str, public_length: int) -> list[bytes]:
    """The hashes of the blocks that follow the one named `digest`."""
    private, hashes = _field(tenant), []
    for end in range(_BLOCK_BYTES, len(key) + 1, _BLOCK_BYTES):
        owner = _PUBLIC if end <= public_length * WIDTH else private
        digest = sha256(digest + key[end - _BLOCK_BYTES : end] + owner).digest()
        hashes.append(digest)
    return hashes
