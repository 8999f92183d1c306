"""Thinking that the caller asked to omit travels in its block's signature, which clients send back unchanged.

The next turn can then render it again, and reuse its KV. This is an encoding, neither a secret nor a proof.
"""

import base64

_PREFIX = "rs1."


def seal(thinking: str) -> str:
    return _PREFIX + base64.b64encode(thinking.encode()).decode()


def unseal(signature: str) -> str:
    """The thinking in a signature; nothing for one that another server made."""
    try:
        return base64.b64decode(signature[len(_PREFIX) :]).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
