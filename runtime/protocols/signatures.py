"""Packs reasoning into a field that clients send back unread: a block's signature, or `encrypted_content`.

The next turn can then render it again, and reuse its KV. This is an encoding, neither a secret nor a proof.
"""

import base64

_PREFIX = "rs1."


def seal(thinking: str) -> str:
    return _PREFIX + base64.b64encode(thinking.encode()).decode()


def unseal(signature: str) -> str:
    """The thinking in a signature; nothing for one that another server made."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
