"""Which stored KV a server may use: by its flags, and by the arithmetic that made it."""

import pytest
from msgspec.structs import replace

from runtime.config import Config
from runtime.storage import copier
from runtime.storage.fingerprint import fingerprint, origin_of
from tests.support.fake_runner import FakeRunner
from tests.support.folders import MARKED, push_out, read, text

OURS = {"arithmetic": "kernels 2"}
THEIRS = {"arithmetic": "kernels 1"}
EXACT = {"enable_deterministic_inference": True}
CARD = {"device": "cuda:0", "backend": "triton"}


def test_a_disabled_cache_reuses_nothing_and_leaves_the_folder_alone(server, files):
    with server() as first:
        first.ask(text(0), MARKED)
    before = {path: path.read_bytes() for path in files("*")}
    with server(disable_radix_cache=True, host_cache_tokens=1000, lease_budget_tokens=500) as second:
        for _ in range(2):
            admission = second.ask(text(0), MARKED)
            assert (read(admission), admission.cached_tokens) == (0, 0)
        second.wait(second.service.flush())
    assert {path: path.read_bytes() for path in files("*")} == before


@pytest.mark.parametrize(("writer", "reader"), [(THEIRS, OURS), (CARD, CARD)], ids=["kernels", "a card's fast mode"])
def test_kv_of_other_arithmetic_is_used_unless_the_same_bits_are_asked_for(server, writer, reader):
    with server(info=writer) as first:
        first.ask(text(0), MARKED)
    for flags, hit in ({}, 69), (EXACT, 0), (EXACT, 69):
        with server(info=reader, **flags) as later:
            admission = later.ask(text(0), MARKED)
            assert (read(admission), admission.cached_tokens) == (64, hit)


@pytest.mark.parametrize("by_way_of_host", [False, True])
def test_kv_that_was_computed_from_foreign_kv_is_foreign_too(server, by_way_of_host):
    with server(info=THEIRS) as first:
        first.ask(text(0, 32))
    with server(info=OURS, host_cache_tokens=1000) as second:
        if by_way_of_host:
            second.ask(text(0, 33))
            push_out(second)
            second.settle()
        assert list(second.ask(text(0)).loaded_tokens) == ["host" if by_way_of_host else "disk"]
        second.ask(text(1))
    with server(info=OURS, **EXACT) as third:
        third.ask(text(0, 40))  # the start is ours now, so the rest could be loaded
        assert [third.ask(text(seed)).loaded_tokens for seed in (0, 1)] == [{}, {"disk": 69}]


def test_what_a_card_stored_under_its_released_fingerprint_is_still_used(server, monkeypatch):
    def released(checkpoint_hash, config, info):
        own = fingerprint(checkpoint_hash, config, info, exact=False)
        return origin_of(checkpoint_hash, config, info)._replace(fingerprint=own)

    with monkeypatch.context() as patch:
        patch.setattr(copier, "origin_of", released)
        with server(info=CARD) as first:
            first.ask(text(0))
    with server(info=CARD) as second:
        assert second.ask(text(0)).loaded_tokens == {"disk": 69}


def test_the_fingerprints_of_a_card_are_those_of_the_release():
    info = replace(FakeRunner().info, **CARD)
    assert sorted(name[:16] for name in origin_of("weights", Config(), info).accepted) == [
        "0b5423c722239246",
        "4613c7ea80d5376b",
    ]
