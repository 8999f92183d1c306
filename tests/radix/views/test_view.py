import random
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from radix import Breakpoint, PromptCache, RadixCache, Scope, pack
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import TierSpec
from radix.tree.shape import add_child
from radix.views.census import MAX_COUNTED
from radix.views.snapshot import MAX_DEPTH, MAX_NODES
from radix.views.view import TreeView


def svg_texts(drawable):
    picture = ElementTree.fromstring(drawable._repr_svg_().encode())
    assert {element.tag.split("}")[1] for element in picture.iter()} <= {"svg", "rect", "path", "text"}
    return [element.text for element in picture.iter() if element.text]


def assert_adds_up(view):
    assert view.num_nodes == view.folded_nodes + sum(1 + node.folded_nodes for node in view.nodes)
    assert view.num_tokens == view.folded_tokens + sum(node.length + node.folded_tokens for node in view.nodes)


def test_a_cache_draws_its_nodes_holds_and_leases():
    cache = RadixCache(1000)
    PromptCache(cache, min_cacheable_tokens=16).bill([7] * 16 + [1, 2], [Breakpoint(16, "1h")], now=0)
    cache.insert([1, 2, 3, 4])
    cache.insert([1, 2, 9])
    with cache.open([1, 2, 3]):
        assert repr(cache).splitlines() == [
            "Radix tree: 6 nodes, 23 of 1,000 slots",
            "├─ 7 7 7 7 7 7 7 7 7 7 7 7 7 7 7 7  16  1h lease",
            "│  └─ 1 2                            2",
            "└─ 1 2                               2  ref 1",
            "   ├─ 3                              1  ref 1",
            "   │  └─ 4                           1",
            "   └─ 9                              1",
        ]
        assert {"1 2", "1h lease", "ref 1", "16"} <= set(svg_texts(cache))
        view = cache.view()
        assert (view.evictable_tokens, view.leased_tokens, view.in_use_tokens) == cache.stats()[2:] == (4, 16, 3)


@pytest.mark.parametrize("tenant", [None, "acme"])
def test_nodes_off_the_device_name_their_tiers_and_take_no_slots(tenant):
    cache = RadixCache(10)
    tiers = Tiers(PromptCache(cache), [TierSpec("host", 100, chunk_tokens=1), TierSpec("disk", 100, chunk_tokens=8)])
    with cache.open([1, 2, 3, 4, 5], Scope("acme", public_length=2)) as sequence:
        sequence.grow()
        sequence.commit()
        tiers.save(sequence)
    while orders := tiers.take_orders():
        for order in orders:
            tiers.done(order, 1, [])
    cache.evict(3)
    view = cache.view(tenant)
    assert [(node.tokens, node.location) for node in view.nodes] == [((1, 2), "device"), ((3, 4, 5), "host+disk")]
    assert "2 of 10 slots, and 3 tokens off" in repr(view) and "acme, on host+disk" in repr(view)
    assert view.num_nodes > 2 and "more node" not in repr(view)  # the cuts between chunks are not drawn
    assert "off the device" in svg_texts(view)


def test_an_empty_cache_draws():
    assert repr(RadixCache(5)) == "Radix tree: 0 nodes, 0 of 5 slots"
    assert repr(RadixCache(5)) in svg_texts(RadixCache(5))
    assert RadixCache(5).view("acme").nodes == ()


def test_a_negative_bound_is_refused():
    with pytest.raises(ValueError, match="max_nodes"):
        RadixCache(5).view(max_nodes=-1)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), max_size=25), st.integers(0, 60))
def test_a_view_shows_real_prefixes_and_accounts_for_the_rest(sequences, max_nodes):
    cache = RadixCache(1000)
    for tokens in sequences:
        cache.insert(tokens)
    prefixes = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}
    view = cache.view(max_nodes=max_nodes)

    assert view.num_tokens == len(prefixes) and view.complete
    assert len(view.nodes) == min(max_nodes, view.num_nodes)
    assert_adds_up(view)
    paths = [()]
    for node in view.nodes:
        paths[node.depth + 1 :] = [path := paths[node.depth] + node.tokens]
        assert path in prefixes and len(path) == node.start + node.length
        first = path[: node.start + 1]
        assert node.subtree_tokens == sum(prefix[: len(first)] == first for prefix in prefixes)
        assert node.branches == sum(prefix[:-1] == path for prefix in prefixes)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(view), type=TreeView) == view


def test_looking_is_not_a_use():
    cache = RadixCache(4)
    cache.insert([1, 2], Scope("acme"))
    cache.insert([3, 4])
    cache.view("acme")
    cache.evict(2)
    assert cache.peek([3, 4]).length == 2
    cache.check()


def test_ten_thousand_nodes_fold_to_a_page_that_keeps_the_heaviest():
    cache, rng = RadixCache(1_000_000), random.Random(0)
    for index in range(10_000):
        cache.insert([index % 50, index, *rng.sample(range(100), 3)])
    cache.insert([49, -1] + [5] * 2000)
    view = cache.view()
    assert view.complete and view.num_nodes == 10_051 and len(view.nodes) == MAX_NODES
    assert_adds_up(view)
    assert [node.tokens[0] for node in view.nodes[:2]] == [49, -1]
    assert len(repr(view).splitlines()) <= 2 * MAX_NODES + 2 and "more nodes" in repr(view)
    assert len(view._repr_svg_()) < 40_000


@pytest.mark.parametrize("owner", [None, "acme"])
@pytest.mark.parametrize("tenant", [None, "acme"])
def test_a_tree_five_thousand_deep_draws(owner, tenant):
    cache = RadixCache(20_000)
    node = cache.index.root
    for _ in range(5000):
        node = add_child(node, ("", owner), pack([1]), pack([0]))
        add_child(node, ("", "acme"), pack([2]), pack([0]))
    view = cache.view(tenant, max_nodes=1000)
    assert view.num_tokens == 10_000 and max(node.depth for node in view.nodes) == MAX_DEPTH - 1
    assert_adds_up(view)
    assert max(map(len, repr(view).splitlines())) < 100 and svg_texts(view)


def test_a_tree_too_large_to_count_says_so():
    cache = RadixCache(100_000)
    for token in range(MAX_COUNTED):
        add_child(cache.index.root, ("", "acme"), pack([token]), pack([0]))
    assert cache.view().complete
    add_child(cache.index.root, ("", "globex"), pack([1]), pack([0]))
    view = cache.view()
    assert not view.complete and view.num_nodes == MAX_COUNTED
    assert f"over {MAX_COUNTED:,} nodes" in repr(view) and "+ more nodes" in repr(view)
    assert cache.view("globex").complete and cache.view("globex").num_tokens == 1


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("</text><script>alert(1)</script>&amp;", "</text><script>alert(1)</script>&amp;"),
        ("\x1b[2J\x9b\r\n\x00", r"\x1b[2J\x9b\r\n\x00"),
        ("\u202e\u2028\ud800\uffff", r"\u202e\u2028\ud800\uffff"),
        ("naïve 日本語 🙂", "naïve 日本語 🙂"),
        ("語" * 500, "語" * 22 + "…"),
    ],
    ids=["markup", "control", "invisible", "unicode", "long"],
)
def test_users_text_stays_text(text, shown):
    cache = RadixCache(10)
    cache.insert([1], Scope(text))
    view = cache.view(text).with_text(lambda tokens: text)
    lines = repr(view).split("\n")
    assert len(lines) == 2 and all(line.isprintable() for line in lines)
    assert shown in lines[1] and shown in svg_texts(view)


def test_namespaces_are_told_apart_but_not_named():
    cache = RadixCache(10)
    cache.insert([1, 2], Scope(namespace="secret salt"))
    cache.insert([1], Scope(namespace="other"))
    assert "namespace 1" in repr(cache) and "namespace 2" in repr(cache)
    assert b"secret" not in msgspec.json.encode(cache.view())


def test_only_the_whole_view_counts_everybodys_stake_in_a_public_prefix():
    cache = RadixCache(1000)
    contract = PromptCache(cache, min_cacheable_tokens=16)
    for tenant in "acme", "globex":
        contract.bill([7] * 16 + [1], [Breakpoint(16, "1h", "global")], tenant=tenant, now=0)
    with cache.open([7] * 16, Scope("globex", public_length=16)):
        assert "(public), ref 1, 2 leases of 1h" in repr(cache)
        assert "(public), ref 1, 1h lease" in repr(cache.view("globex"))
        assert "(public), 1h lease" in repr(cache.view("acme")) and "globex" not in repr(cache.view("acme"))
    assert cache.view("initech").nodes == ()


requests = st.tuples(
    st.sampled_from(["acme", "globex"]),
    st.lists(st.sampled_from([(1,) * 16, (1,) * 8 + (2,) * 8, (3,) * 16]), min_size=1, max_size=4),
    st.integers(0, 3),  # how many of these blocks are public
    st.booleans(),  # stays open
    st.sampled_from([0, 0, 200]),  # seconds since the last one
)


@given(st.lists(requests, max_size=12))
@example([(tenant, [(token,) * 16], 1, False, 0) for tenant, token in [("globex", 3), ("acme", 1), ("acme", 3)]])
def test_a_tenants_view_is_the_same_without_the_others_traffic(traffic):
    def acme_sees(tenants):
        cache, now, partial_reads = RadixCache(10_000), 0, []
        contract = PromptCache(cache, min_cacheable_tokens=16)
        for tenant, blocks, public, stays_open, wait in traffic:
            now += wait
            if tenant in tenants:
                tokens = [token for block in blocks for token in block] + [9]
                public = 16 * min(public, len(blocks))
                usage = contract.bill(tokens, [Breakpoint(public, "5m", "global")], tenant=tenant, now=now)
                if tenant == "acme":
                    partial_reads.append(usage.cache_creation_input_tokens and usage.cache_read_input_tokens)
                if stays_open:
                    cache.open(tokens, Scope(tenant, public_length=public))
        contract.expire(now)
        view = cache.view("acme")
        contract.check()
        return view, partial_reads

    (shared, reads_shared), (alone, reads_alone) = acme_sees({"acme", "globex"}), acme_sees({"acme"})
    assume(reads_shared == reads_alone)  # to read a shorter public entry is to be billed for it, and to lease it
    assert shared == alone


def test_a_request_in_flight_does_not_show_how_far_a_strangers_lease_agrees_with_it():
    def acme_sees(guess):
        contract = PromptCache(RadixCache(1000), min_cacheable_tokens=16)
        contract.bill([1] * 32, [Breakpoint(32, "5m", "global")], tenant="globex", now=0)
        contract.admit(contract.claim(guess, [Breakpoint(32, "5m", "global")], "acme", "", now=0), now=0)
        return contract.cache.view("acme")

    assert acme_sees([1] * 20 + [2] * 12) == acme_sees([2] * 32)
