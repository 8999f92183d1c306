"""What requests hit, and what they hold, when most layers keep only a window. The fake runner checks every read."""

import pytest

from bench.windows import LENGTH, converse
from radix import Breakpoint, Scope
from radix.cache import count_checkpoint_slots, count_checkpoints
from radix.tiers.copies import TierSpec
from runtime.analysis.sizes.model_costs import CheckpointShape
from runtime.config import Config
from tests.scheduling.test_checkpoints import DISK, text
from tests.support.harness import Harness

W = 20
R = 3


def windowed(**options):
    return Harness(**{"capacity": 4000, "context_length": 400, "checkpoint_slots": W * R, "window": W} | options)


def drop_spare(harness):
    harness.cache.evict(harness.cache.index.panes.spare_slots)


def resumable(harness, tokens):
    return [end for end in range(1, len(tokens) + 1) if harness.cache.peek(tokens[:end], Scope("a")).length == end]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("ending", [{"max_new_tokens": 45}, {"max_new_tokens": 60, "stop_token_ids": frozenset([3])}])
def test_each_turn_hits_all_that_the_last_one_computed_with_no_spare_window(steps_in_flight, ending):
    harness = windowed(steps_in_flight=steps_in_flight)
    history = []
    for turn in range(5):
        outcome = harness.run(history + text(turn, 3 + 7 * turn), **ending)
        assert outcome.cached == max(len(history) - 1, 0)
        history = outcome.prompt + outcome.tokens
        drop_spare(harness)


@pytest.mark.parametrize("length", [2, W - 1, W, W + 1, W + 2, 2 * W, 2 * W + 1])
def test_a_prompt_that_is_sent_again_hits_on_either_side_of_the_windows_edge(length):
    harness = windowed()
    harness.run(text(0, length), 30)
    drop_spare(harness)
    assert harness.run(text(0, length), 30).cached == length - 1


@pytest.mark.slow
@pytest.mark.parametrize("step_tokens", [1, W - 1, W + 1, 200])
def test_while_memory_is_free_a_fork_hits_at_any_token_of_the_prompt_and_the_output(step_tokens):
    harness = windowed(step_tokens=step_tokens, capacity=8000)
    first = harness.run(text(0, 4 * W), 2 * W)
    tokens = first.prompt + first.tokens[:-1]
    for fork in reversed(range(1, len(tokens))):
        assert harness.run([*tokens[:fork], tokens[fork] + 7, 0], store=False).cached == fork


def test_under_pressure_the_spare_windows_go_first_and_what_is_left_can_be_resumed_from():
    harness = windowed()
    first = harness.run(text(0, 100), 11, checkpoints=[40, 99])
    tokens = first.prompt + first.tokens
    harness.cache.evict(5 * R)
    assert resumable(harness, tokens) == list(range(5 + W, 111))
    drop_spare(harness)
    assert resumable(harness, tokens) == [40, *range(99, 111)]


def test_checkpoints_that_overlap_share_their_slots():
    harness = windowed()
    harness.run(text(0, 100), 6, breakpoints=[Breakpoint(80), Breakpoint(96)])
    drop_spare(harness)
    assert count_checkpoints(harness.cache) == 4
    assert count_checkpoint_slots(harness.cache) == (105 - 60) * R
    assert harness.cache.stats().leased == 96 + (96 - 60) * R
    assert harness.cache.stats().free == 4000 - 105 - (105 - 60) * R


def test_a_window_that_is_computed_again_is_shared_with_the_checkpoint_that_it_overlaps():
    harness = windowed()
    harness.run(text(0, 101), 0)
    drop_spare(harness)
    assert harness.run([*text(0, 95), 8], 0).cached == 0
    drop_spare(harness)
    assert count_checkpoint_slots(harness.cache) == (101 - 75 + 1) * R


def test_a_fork_that_hit_a_spare_window_leaves_a_checkpoint():
    harness = windowed()
    assert [harness.run(text(0, 53) + text(question, 60)).cached for question in (1, 2)] == [0, 53]
    drop_spare(harness)
    assert harness.run(text(0, 53) + text(3, 60)).cached == 53


def test_questions_that_arrive_together_compute_their_system_prompt_once():
    harness = windowed()
    outcomes = [harness.submit(text(0, 53) + text(question, 40)) for question in (1, 2, 3)]
    harness.drain()
    assert [outcome.cached for outcome in outcomes] == [0, 53, 53]


def test_a_marked_prefix_is_hit_under_full_pressure():
    harness = windowed(capacity=800)
    harness.run(text(0, 53) + text(1, 60), breakpoints=[Breakpoint(53)])
    for seed in range(10, 20):
        harness.run(text(seed, 300), 5)
    outcome = harness.run(text(0, 53) + text(2, 20), breakpoints=[Breakpoint(53)])
    assert outcome.cached == outcome.usage.cache_read_input_tokens == 48


@pytest.mark.parametrize(("is_spare_kept", "expected"), [(True, 99), (False, 20)])
def test_a_new_breakpoint_costs_no_hit_if_its_window_is_still_there(is_spare_kept, expected):
    harness = windowed()
    harness.run(text(0, 100), checkpoints=[20, 99])
    if not is_spare_kept:
        drop_spare(harness)
    marked = harness.submit(text(0, 100), breakpoints=[Breakpoint(48)])
    assert harness.scheduler.probe(marked.request, 0).cached_tokens == expected
    harness.drain()
    assert marked.cached == expected
    harness.cache.evict(4000)
    assert resumable(harness, text(0, 100)) == [48]


def test_a_public_prefix_is_hit_only_at_its_breakpoints_whatever_is_spare():
    harness = windowed()
    breakpoints = [Breakpoint(32, scope="global"), Breakpoint(96, scope="global")]
    harness.run(text(0, 110), breakpoints=breakpoints)
    guess = harness.run(text(0, 90) + text(1, 20), tenant="b", breakpoints=breakpoints)
    same = harness.run(text(0, 110), tenant="c", breakpoints=breakpoints)
    assert (guess.cached, same.cached) == (32, 96)


def test_after_a_restart_a_marked_history_is_loaded_and_its_windows_are_shared_again():
    breakpoints = [Breakpoint(16), Breakpoint(144), Breakpoint(160)]
    before = windowed(tiers=DISK)
    before.run(text(0, 170), breakpoints=breakpoints)
    after = windowed(tiers=DISK)
    after.restore(before)
    for count, point in enumerate(breakpoints, 1):
        outcome = after.run([*text(0, point.position), 8], breakpoints=breakpoints[:count], store=False)
        assert outcome.cached == outcome.usage.cache_read_input_tokens == point.position
    assert after.cache.stats().leased == 160 + (16 + 160 - 124) * R


def test_spare_windows_are_not_written_to_a_tier():
    harness = windowed(tiers=[TierSpec("host", 5000, 64)])
    harness.run(text(0, 300), 1)
    assert harness.scheduler.tiers.stats()[0].tokens == 300 + 2 * W * R


@pytest.mark.parametrize("seen", [20, 17])
def test_a_reply_that_ends_at_a_stop_string_leaves_a_checkpoint_even_in_a_full_pool(seen):
    harness = windowed(capacity=50 + 3 * W * R, context_length=50, step_tokens=64)
    outcome = harness.submit(text(0, 25), 24)
    for _ in range(20):
        harness.step()
        harness.cache.evict(1000)
    harness.abort(outcome, seen)
    drop_spare(harness)
    assert harness.run(outcome.prompt + outcome.tokens[:seen] + [0]).cached == 25 + seen - 1


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_the_longest_sequence_runs_in_a_pool_with_room_for_three_windows(store, steps_in_flight):
    harness = windowed(capacity=400 + 3 * W * R, step_tokens=256, steps_in_flight=steps_in_flight)
    outcome = harness.run(text(0, 300), 200, store=store)
    assert (outcome.finish.reason, outcome.finish.num_retractions) == ("context", 0)


def test_a_running_request_holds_little_more_than_one_window():
    harness = windowed(step_tokens=8)
    outcome = harness.submit(text(0, 200), 150)
    while not outcome.finish:
        harness.step()
        assert harness.cache.stats().in_use <= harness.scheduler.computed_tokens + (W + 8) * R


def test_short_chats_take_no_whole_window():
    harness = windowed(capacity=1400, context_length=64, max_rows=16, step_tokens=256, window=100, checkpoint_slots=300)
    for seed in range(16):
        harness.submit([seed, 1, 2, 3], 4)
    harness.step()
    assert harness.scheduler.num_running == 16
    harness.drain()


def test_a_breakpoint_counts_against_the_budget_as_its_tokens_and_its_window():
    def written(budget, position):
        harness = windowed(config=Config(min_cacheable_tokens=16, lease_budget_tokens=budget))
        return harness.run(text(0, 100), breakpoints=[Breakpoint(position)]).usage.cache_creation_input_tokens

    assert [written(budget, 48) for budget in (48 + W * R - 1, 48 + W * R)] == [0, 48]
    assert [written(budget, 16) for budget in (16 + 16 * R - 1, 16 + 16 * R)] == [0, 16]


@pytest.mark.parametrize(
    "limit", [{"config": Config(min_cacheable_tokens=16, lease_budget_tokens=900)}, {"quotas": {"a": 900}}]
)
def test_windows_that_overlap_count_once_against_the_budget_and_the_quota(limit):
    harness = windowed(window=100, checkpoint_slots=200, **limit)
    ends = range(112, 300, 16)
    outcomes = [harness.run(text(0, end + 1), breakpoints=[Breakpoint(end)]) for end in ends]
    # The entries before a turn hold all tokens so far, and the windows of all but the first 12.
    expected = [end + 2 * (end - 16 - 12) + 200 <= 900 for end in ends]
    assert [not outcome.usage.shortfalls for outcome in outcomes] == expected
    assert sum(expected) == 9


@pytest.mark.parametrize("disk_tokens", [3900, 5000], ids=["smaller than the pool", "larger"])
def test_a_restart_changes_no_grant_or_renewal(disk_tokens):
    def bills(*, restarts):
        options = {"quotas": {"a": 1100}, "tiers": [TierSpec("disk", disk_tokens, 64, durable=True)]}
        harness = windowed(window=100, checkpoint_slots=200, **options)
        for end in range(112, 257, 16):
            harness.run(text(0, end + 1), breakpoints=[Breakpoint(end)])
        if restarts:
            before, harness = harness, windowed(window=100, checkpoint_slots=200, **options)
            harness.restore(before)
        for _ in range(2):
            harness.now += 200
            yield harness.run(text(0, 257), breakpoints=[Breakpoint(256)]).usage

    assert list(bills(restarts=True)) == list(bills(restarts=False))


@pytest.mark.parametrize("tier", [TierSpec("host", 5000, 8), TierSpec("disk", 3000, 8, durable=True)])
def test_a_tier_that_keeps_the_leases_counts_each_window_in_full(tier):
    config = Config(min_cacheable_tokens=16, lease_budget_tokens=900)
    harness = windowed(window=100, checkpoint_slots=200, config=config, tiers=[tier])
    outcomes = [harness.run(text(0, end + 1), breakpoints=[Breakpoint(end)]) for end in range(112, 177, 16)]
    assert [not outcome.usage.shortfalls for outcome in outcomes] == [True, True, True, False, False]


@pytest.mark.parametrize(("steps_in_flight", "num_kept"), [(1, 5), (2, 4)])  # the second step finds nothing spare yet
def test_a_long_chunk_does_not_evict_other_chats_for_window_slots(steps_in_flight, num_kept):
    harness = windowed(capacity=1300, step_tokens=400, steps_in_flight=steps_in_flight)
    for seed in range(5):
        harness.run(text(seed, 50))
    harness.run(text(5, 300))
    assert sum(harness.cache.peek(text(seed, 50), Scope("a")).length >= 49 for seed in range(5)) == num_kept


def test_a_full_pool_does_not_cut_chunks_to_a_small_window():
    harness = windowed(capacity=6400, step_tokens=200, window=4, checkpoint_slots=4)
    for seed in range(20):
        harness.run([seed, *text(0, 390)])
    drop_spare(harness)
    with harness.cache.open([]) as filler:
        filler.grow(harness.cache.stats().free)
        harness.submit(text(1, 300))
        harness.launch()
        assert len(harness.in_flight[0][0].tokens) == 200


def test_a_long_prompt_leaves_checkpoints_on_the_way_which_outlast_the_spare_windows():
    harness = windowed(capacity=20_000, context_length=4204, step_tokens=2048)
    harness.run(text(0, 4200))
    drop_spare(harness)
    assert [harness.cache.peek(text(0, 4200)[:end], Scope("a")).length for end in (1100, 3300)] == [1050, 3150]


@pytest.mark.slow
def test_a_long_conversation_with_the_costs_of_gemma_4_holds_little_more_than_the_ideal():
    window_slots = 10 * 1024
    ideal = LENGTH + 2 * window_slots
    outcome = converse(CheckpointShape(window_slots, 1024), 3 * ideal, 1)
    assert outcome.hits_all and outcome.is_all_granted
    assert 0.99 * ideal < outcome.at_rest <= ideal
    assert outcome.between_steps <= 1.25 * ideal
