"""The keys that stand for an image's positions in the tree.

The model's input is the same for any two images of one size, so it cannot tell their KV apart. Each position gets a
key instead: a negative number, which no token is, that carries 30 bits of a hash of the image. So the tree, the
leases, the tiers and the router treat an image like text, and need not know what it is.

The tree has one slot for equal keys, hit or not. So two images at one place whose first k < 5 keys are equal have the
same KV at those k positions, that of whichever came first. The first position is the same frame token in all images,
so that matters only from k = 2: a chance of 2**-60 for a pair, or about 2**30 tries for someone who makes both files.
"""

import hashlib

import numpy as np

HASH_TOKENS = 5  # so many keys spell 150 bits. No image is shorter, and no hit ends inside them

_HIGHEST_KEY = -2  # -1 pads a block
_KEY_BITS = 30  # the numbers below the lowest key name checkpoints


def image_keys(digest: bytes, length: int) -> bytes:
    """The packed keys of an image of `length` positions. The digest covers its bytes and how it is processed."""
    assert length >= HASH_TOKENS
    words = np.frombuffer(hashlib.shake_256(digest).digest(4 * length), "<u4")
    bits = (words >> (32 - _KEY_BITS)).astype(np.int32)
    return (_HIGHEST_KEY - bits).tobytes()


def is_image_key(token: int) -> bool:
    return token <= _HIGHEST_KEY
