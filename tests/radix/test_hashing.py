import numpy as np

from radix import Scope, block_hashes, pack
from radix.hashing import BlockHasher, SegmentChain, namespace, window_hashes


def test_hashes_chain_tokens_owners_and_namespace():
    tokens = list(range(50))
    hashes = block_hashes(tokens, tenant="ab", namespace="c")
    assert len(hashes) == 3 and hashes[:2] == block_hashes([*tokens[:40], *[0] * 8], tenant="ab", namespace="c")[:2]
    assert not set(hashes) & set(block_hashes([9, *tokens[1:]], tenant="ab", namespace="c"))
    assert not set(hashes) & set(block_hashes(tokens, tenant="a", namespace="bc"))
    ours, theirs = (block_hashes(tokens, tenant=tenant, public_length=32) for tenant in "ab")
    assert ours[:2] == theirs[:2] and ours[2] != theirs[2]
    assert namespace("ab", "c") != namespace("a", "bc")


def test_the_values_are_those_of_the_first_release():
    key = pack(range(300))
    scope = Scope("acme", "salt", public_length=32)
    blocks = block_hashes(key, **scope._asdict())
    segments = SegmentChain(key, scope)
    assert [blocks[index].hex()[:16] for index in (0, 1, 2, 17)] == [
        "a8afef66a3efcc83",
        "4ae1653058382a9f",
        "b0750be836ead95b",
        "97cc66ee7df9af81",
    ]
    assert [segments.name(end).hex()[:16] for end in (32, 256, 288)] == [
        "8e6424783c089bb1",
        "1f6fdc1eeccc821e",
        "6c1c563f1e1f66bd",
    ]


def test_remembered_hashes_are_the_same_for_every_owner_and_length():
    hasher = BlockHasher()
    scopes = [Scope("a"), Scope("b"), Scope("a", "salt"), Scope("a", "", 16), Scope("a", "", 1040)]
    for length in 2500, 1056, 2048, 2500:
        for scope in scopes:
            key = pack(range(length))
            assert hasher.hashes(key, scope) == block_hashes(key, **scope._asdict())


def test_window_hashes_recognise_text_at_any_offset():
    text = np.arange(20, dtype=np.int32)
    hashes = window_hashes(text, 4, seed=1).tolist()
    assert len(set(hashes)) == 17
    assert window_hashes(text[5:], 4, seed=1).tolist() == hashes[5:]
    assert set(window_hashes(text, 4, seed=2**40).tolist()).isdisjoint(hashes)
    assert not len(window_hashes(text[:3], 4, seed=1))
