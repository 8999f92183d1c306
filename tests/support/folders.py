"""Small helpers for the tests of cache folders."""

import random

from radix import Breakpoint

MARKED = [Breakpoint(64)]


def text(seed, length=70):
    return random.Random(seed).choices(range(200), k=length)


def read(admission):
    return admission.usage.cache_read_input_tokens


def written(admission):
    return admission.usage.cache_creation_input_tokens


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def push_out(server):
    """Fill the fake runner's pool with other tokens."""
    for seed in 901, 902, 903:
        server.ask(text(seed, 120), tenant="flood")
