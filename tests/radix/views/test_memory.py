"""Who holds the memory: each owner's slots, and the largest prefixes."""

import random

import pytest

from radix import Breakpoint, PromptCache, RadixCache, Scope, pack
from radix.views.memory import memory_view
from radix.views.prefixes import MAX_PARTS, MAX_PREFIXES

HEADER = [1, 2, 3]  # what a template starts every prompt with
OPENER = [4, 5, 6]


def text(seed, length):
    return random.Random(seed).choices(range(10, 5000), k=length)


def view_of(cache, tenant=None):
    return memory_view(cache.index.root, cache.index.panes, cache.capacity, tenant, pack(OPENER))


def chat(cache, seed, turns, system=lambda turn: []):
    """Each reply starts with a thought that the history drops, so every turn leaves a dead end in the tree."""
    history = []
    for turn in range(turns):
        history += text(f"{seed} asks {turn}", 6) + OPENER
        answer = text(f"{seed} answers {turn}", 10)
        cache.insert(HEADER + system(turn) + history + text(f"{seed} thinks {turn}", 90) + answer)
        history += answer


@pytest.mark.parametrize("system", [[], text("system", 100)])
def test_one_chat_is_one_row(system):
    cache = RadixCache(10_000)
    chat(cache, "long", 30, lambda _: system)
    (row,) = view_of(cache).prefixes
    assert (row.num_tokens, row.num_chats, row.parts) == (cache.stats().evictable, 1, ())
    cache.insert(HEADER + text("other", 50))
    assert [each.num_tokens for each in view_of(cache).prefixes] == [row.num_tokens, 53]


def test_a_chat_is_one_row_even_if_a_lease_splits_the_tokens_that_open_its_reply():
    cache = RadixCache(1000)
    contract = PromptCache(cache, min_cacheable_tokens=16)
    for seed in "first", "retry":
        contract.bill(text("question", 47) + OPENER + text(seed, 40), [Breakpoint(48, "1h")], now=0)
    (row,) = view_of(cache).prefixes
    assert (row.num_chats, row.parts, row.leases_1h, row.leased, row.evictable) == (1, (), 1, 48, 82)


def test_chats_with_one_system_prompt_are_the_parts_of_its_row():
    cache = RadixCache(10_000)
    for turns in range(1, 6):
        chat(cache, turns, turns, lambda _: text("system", 100))
    (row,) = view_of(cache).prefixes
    assert (row.num_chats, row.shared_tokens, row.num_copies) == (5, 103, 0)
    assert [part.num_tokens for part in row.parts] == [119 * turns - 10 for turns in (5, 4, 3)][:MAX_PARTS]
    assert list(row.parts[0].tokens[:9]) == text("5 asks 0", 6) + OPENER


@pytest.mark.parametrize("before", [4, 100])
def test_the_turns_of_a_chat_with_a_clock_are_one_row_of_copies(before):
    cache = RadixCache(20_000)
    chat(cache, "", 20, lambda turn: [*text("a", before), turn // 5, *[turn % 5] * (1 + turn % 3), *text("b", 80)])
    (row,) = view_of(cache).prefixes
    assert (row.num_tokens, row.num_chats, row.num_copies, row.parts) == (cache.stats().evictable, 20, 20, ())


def test_chats_that_share_a_prompt_once_its_clock_is_gone_count_as_one_copy():
    cache = RadixCache(20_000)
    chat(cache, "before", 2, lambda turn: [7, 8 + turn, *text("system", 200)])
    for seed in range(4):
        chat(cache, seed, 1, lambda _: text("system", 200))
    (row,) = view_of(cache).prefixes
    assert (row.num_chats, row.num_copies) == (6, 3)


def test_the_largest_prefixes_come_first_and_two_tenants_are_never_one_row():
    cache = RadixCache(10_000)
    for length in range(40, 60):
        cache.insert(text(length, length))
    for tenant in "acme", "globex":
        cache.insert(text("same", 200), Scope(tenant))
    rows = view_of(cache).prefixes
    assert [row.num_tokens for row in rows] == [200, 200, *range(59, 40, -1)][:MAX_PREFIXES]
    assert [row.owner for row in view_of(cache, "acme").prefixes] == ["acme"]


@pytest.mark.parametrize("kind", [{}, {"checkpoint_slots": 16}, {"checkpoint_slots": 16, "window": 8}])
def test_holdings_add_up_to_the_pool_and_a_tenants_view_is_its_own(kind):
    cache = RadixCache(10_000, **kind)
    contract = PromptCache(cache, min_cacheable_tokens=16)

    def send(tenant, seed):
        points = [Breakpoint(32, "1h", "global"), Breakpoint(64)]
        contract.bill(text("public", 32) + text(seed, 50), points, now=0, tenant=tenant)

    send("acme", 1)
    alone = view_of(cache, "acme")
    send("globex", 1)
    send("globex", 2)
    assert view_of(cache, "acme") == alone
    whole = view_of(cache)
    holdings = {holding.owner: holding for holding in whole.holdings}
    assert holdings["acme"] in alone.holdings
    assert holdings["globex"].leased == 2 * holdings["acme"].leased > 0
    assert sum(holding.leased for holding in whole.holdings) == cache.stats().leased
    spare = cache.view().num_window_slots
    assert sum(holding.evictable for holding in whole.holdings) == cache.stats().evictable - spare
    (row,) = whole.prefixes
    assert (row.owner, sorted(part.owner for part in row.parts)) == (None, ["acme", "globex", "globex"])
