"""What requests hit when the model resumes only from checkpoints. The fake runner checks every state that is read."""

import random

import pytest

from radix import Breakpoint, Scope
from radix.cache import count_checkpoints
from radix.tiers.copies import TierSpec
from radix.tokens import unpack
from runtime.config import Config
from runtime.errors import ConfigError
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness

SIZE = 12
DISK = [TierSpec("disk", 5000, 8, durable=True)]


def text(seed, length):
    """Texts of different seeds, up to 6, differ in their first token."""
    return [seed % VOCAB, *random.Random(seed).choices(range(VOCAB), k=length - 1)]


def hybrid(**options):
    return Harness(**{"capacity": 2000, "context_length": 400, "checkpoint_slots": SIZE} | options)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("ending", [{"max_new_tokens": 9}, {"max_new_tokens": 60, "stop_token_ids": frozenset([3])}])
def test_each_turn_hits_all_that_the_last_one_computed(steps_in_flight, ending):
    harness = hybrid(steps_in_flight=steps_in_flight)
    history = []
    for turn in range(5):
        computed_before = harness.scheduler.computed_tokens
        outcome = harness.run(history + text(turn, 3 + 7 * turn), **ending)
        assert outcome.cached == computed_before
        assert outcome.finish.token == (3 if "stop_token_ids" in ending else None)
        history = outcome.prompt + outcome.tokens


def test_a_turn_whose_template_drops_the_thinking_hits_to_the_end_of_the_last_message():
    harness = hybrid()
    harness.run(text(0, 50) + text(1, 4), 10, checkpoints=[50])
    assert harness.run(text(0, 50) + text(2, 30)).cached == 50


def test_taking_checkpoints_costs_no_step():
    steps = []
    for size in 0, SIZE:
        harness = hybrid(checkpoint_slots=size)
        harness.run(text(0, 100), 3, breakpoints=[Breakpoint(16), Breakpoint(48)], checkpoints=[21, 70, 97])
        steps.append(harness.num_steps)
    assert count_checkpoints(harness.cache) == 6
    assert steps[0] == steps[1]


def test_the_third_question_hits_all_that_they_share():
    harness = hybrid()
    assert [harness.run(text(0, 53) + text(question, 20)).cached for question in (1, 2, 3)] == [0, 0, 53]


@pytest.mark.parametrize("checkpoints", [[], [50, 70]])
def test_questions_that_arrive_together_compute_their_system_prompt_once(checkpoints):
    harness = hybrid()
    outcomes = [harness.submit(text(0, 53) + text(question, 20), checkpoints=checkpoints) for question in (1, 2, 3)]
    harness.drain()
    assert [outcome.cached for outcome in outcomes] == [0, 53, 53]


def test_eight_choices_and_a_retry_share_one_checkpoint():
    harness = hybrid(max_rows=8)
    outcomes = [harness.submit(text(0, 90), 0, checkpoints=[86], seed=seed) for seed in range(8)]
    harness.drain()
    assert [outcome.cached for outcome in outcomes] == [0] + [86] * 7
    assert harness.run(text(0, 90), checkpoints=[86]).cached == 86


def test_an_edit_of_the_last_message_resumes_where_that_starts():
    harness = hybrid()
    harness.run(text(0, 60) + text(1, 30), checkpoints=[60, 88])
    assert harness.run(text(0, 60) + text(1, 10) + text(2, 20)).cached == 60


def test_a_marked_prefix_is_hit_by_the_second_request_under_full_pressure():
    harness = hybrid(capacity=600)
    harness.run(text(0, 53) + text(1, 20), breakpoints=[Breakpoint(53)])
    for seed in range(10, 20):
        harness.run(text(seed, 300), 5)
    outcome = harness.run(text(0, 53) + text(2, 20), breakpoints=[Breakpoint(53)])
    assert outcome.cached == outcome.usage.cache_read_input_tokens == 48


def test_a_granted_breakpoint_with_no_checkpoint_makes_the_request_resume_before_it():
    harness = hybrid()
    harness.run(text(0, 100), checkpoints=[20, 99])
    marked = harness.submit(text(0, 100), breakpoints=[Breakpoint(48)])
    assert harness.scheduler.probe(marked.request, 0).cached_tokens == 20
    harness.drain()
    assert marked.cached == 20
    assert harness.run(text(0, 100), breakpoints=[Breakpoint(48)]).cached == 99


def test_a_refused_breakpoint_does_not_shorten_the_hit():
    harness = hybrid(config=Config(min_cacheable_tokens=16, lease_budget_tokens=48))
    harness.run(text(0, 100))
    outcome = harness.run(text(0, 100), breakpoints=[Breakpoint(48)])
    assert (outcome.cached, outcome.usage.shortfalls) == (99, ("over_budget",))


@pytest.mark.parametrize("pause_s", [0, 1000], ids=["live", "expired"])
def test_after_a_restart_a_marked_history_is_loaded_and_not_recomputed(pause_s):
    breakpoints = [Breakpoint(32), Breakpoint(96), Breakpoint(160)]
    before = hybrid(tiers=DISK)
    before.run(text(0, 170), breakpoints=breakpoints)
    before.now += pause_s
    after = hybrid(tiers=DISK)
    after.restore(before)
    outcome = after.run(text(0, 165) + text(1, 9), breakpoints=breakpoints)
    assert (outcome.cached, outcome.loaded) == (160, {"disk": 160})
    assert outcome.usage.cache_read_input_tokens == (0 if pause_s else 160)


def test_the_reader_of_an_entry_whose_checkpoint_was_lost_takes_it_again():
    before = hybrid(tiers=DISK)
    before.run(text(0, 100), breakpoints=[Breakpoint(48)])
    for name, (write, _) in list(before.storage.chunks.items()):
        if write.chunk.end == 48 + SIZE and unpack(write.key)[-1] < 0:
            before.storage.lose(name)
    after = hybrid(tiers=DISK)
    after.restore(before)
    reader = after.run(text(0, 100), breakpoints=[Breakpoint(48)])  # it could have hit 99
    assert (reader.cached, reader.usage.cache_read_input_tokens) == (0, 48)
    after.cache.evict(2000)
    assert after.run(text(0, 50) + text(1, 5), breakpoints=[Breakpoint(48)]).cached == 48


@pytest.mark.parametrize(("room", "written"), [(100, 0), (130, 16)])
def test_a_lease_inside_a_long_chunk_is_granted_only_if_its_checkpoint_fits_beside_that(room, written):
    harness = hybrid(tiers=[TierSpec("disk", 5000, 96, durable=True)], step_tokens=128)
    harness.run(text(0, 97), 0)
    harness.storage.sizes["disk"] = room
    harness.survey()
    outcome = harness.run(text(0, 20), breakpoints=[Breakpoint(16)])
    assert outcome.usage.cache_creation_input_tokens == written
    harness.cache.evict(2000)
    assert harness.scheduler.probe(outcome.request, 0).cached_tokens >= written


def test_kv_in_a_tier_is_not_loaded_without_its_checkpoint():
    harness = hybrid(tiers=DISK)
    harness.run(text(0, 100))
    harness.cache.evict(2000)
    outcome = harness.run(text(0, 80) + text(1, 5))
    assert (outcome.cached, outcome.loaded) == (0, {})
    harness.cache.evict(2000)
    assert harness.run(text(0, 80) + text(2, 5)).cached == 80


def test_a_tier_drops_the_checkpoints_that_were_left_behind_before_an_older_conversation():
    harness = hybrid(tiers=[TierSpec("host", 330, 8)])
    harness.run(text(1, 40))
    for turn in range(1, 11):
        harness.run(text(0, 20 * turn))
    harness.cache.evict(2000)
    assert [harness.run(prompt, store=False).cached for prompt in (text(1, 40), text(0, 200))] == [39, 199]


def test_with_a_tier_a_retracted_request_recomputes_no_more_than_its_output():
    harness = hybrid(capacity=200, context_length=128, tiers=[TierSpec("host", 5000, 64)])
    outcomes = [harness.submit(text(seed, 30), 70) for seed in range(2)]
    harness.drain()
    assert outcomes[1].finish.num_retractions
    assert harness.scheduler.computed_tokens <= 2 * (30 + 69) + 69


@pytest.mark.parametrize(("seen", "expected"), [(5, 34), (4, 29)])
def test_an_aborted_request_leaves_its_state_only_if_all_of_its_output_was_seen(seen, expected):
    harness = hybrid(step_tokens=64)
    outcome = harness.submit(text(0, 30), 70)
    harness.step(5)
    harness.abort(outcome, seen)
    assert harness.run(outcome.prompt + outcome.tokens).cached == expected


@pytest.mark.parametrize(("capacity", "expected"), [(20_000, [1050, 2100, 3150]), (4200 + 3 * SIZE + 4, [0, 0, 0])])
def test_a_long_prompt_leaves_checkpoints_on_the_way_only_while_memory_is_free(capacity, expected):
    harness = hybrid(capacity=capacity, context_length=4204, step_tokens=2048)
    harness.run(text(1, 1000))
    harness.run(text(0, 4200))
    assert [harness.cache.peek(text(0, 4200)[:end], Scope("a")).length for end in (1100, 2200, 3300)] == expected


def test_requests_run_together_only_as_far_as_their_states_fit():
    harness = hybrid(capacity=200, context_length=64, max_rows=16)
    for seed in range(16):
        harness.submit(text(seed, 4), 4, store=False)
    harness.step()
    assert 1 < harness.scheduler.num_running <= 200 // (4 + SIZE)
    harness.drain()


def test_the_lease_budget_leaves_room_for_the_states_of_a_longest_sequence():
    with pytest.raises(ConfigError, match="use at most 1564"):
        hybrid(config=Config(lease_budget_tokens=1565))


@pytest.mark.parametrize("other_length", range(100, 700, 60))
def test_the_checkpoints_that_a_request_leases_again_do_not_pass_for_room(other_length):
    harness = hybrid(context_length=700, checkpoint_slots=100, step_tokens=2048)
    breakpoints = [Breakpoint(position) for position in (32, 64, 96, 128)]
    harness.run(text(0, 140), breakpoints=breakpoints)
    harness.now += 301
    harness.submit(text(1, 600), 50, store=False)
    harness.submit(text(2, other_length), 15, store=False)
    harness.step(2)
    outcome = harness.run(text(0, 129) + text(3, 8), breakpoints=breakpoints)
    assert (outcome.finish.reason, outcome.usage.cache_creation_input_tokens) == ("length", 128)


def test_a_prompt_that_fits_only_alone_starts_as_soon_as_the_others_have_given_way():
    harness = hybrid(capacity=1300, context_length=1000, checkpoint_slots=100, step_tokens=256)
    harness.submit(text(1, 10), 40)
    harness.step()
    large = harness.submit(text(0, 990), 2, checkpoints=[500, 900, 989])
    for seed in range(2, 100):
        harness.submit(text(seed, 10), 60)
        harness.step()
        harness.now += 0.05
    assert large.finish and harness.scheduler.num_retractions <= 3


def test_a_lone_request_goes_on_without_a_pause_after_a_flush():
    harness = hybrid(capacity=1300, context_length=1000, checkpoint_slots=100, step_tokens=64)
    outcome = harness.submit(text(0, 600), 400, checkpoints=[200, 400, 599])
    harness.step()
    harness.scheduler.tiers.flush()
    while harness.launch():
        harness.complete()
    assert (outcome.finish.reason, outcome.finish.num_retractions) == ("length", 0)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_reply_that_the_template_rewrites_goes_before_the_end_of_its_prompt(is_known):
    harness = hybrid(config=Config(radix_eviction_policy="lru"))
    harness.run(text(0, 60) + text(1, 3), 80, checkpoints=[50, 60], output_recurs=not is_known)
    if not is_known:  # the next turn shows it
        harness.run(text(0, 60) + text(2, 11), 0, checkpoints=[60, 70])
    for _ in range(100):  # other traffic, after which their ages are about equal
        harness.cache.insert(text(3, 200))
    harness.cache.evict(80 + (1 if is_known else 3) * SIZE)
    assert harness.run(text(0, 60) + text(2, 11), store=False).cached == (60 if is_known else 70)


def test_chats_that_share_only_their_first_tokens_write_no_checkpoint_there_to_a_tier():
    harness = hybrid(tiers=DISK)
    assert [harness.run(text(0, 5) + text(seed, 30)).cached for seed in (1, 2, 3)] == [0, 0, 5]
    harness.cache.evict(2000)
    assert harness.run(text(0, 5) + text(4, 30)).cached == 0


def test_a_lone_request_that_fills_the_pool_with_checkpoints_waits_for_its_step_in_flight():
    harness = hybrid(capacity=60 + 4 * SIZE, context_length=64, step_tokens=64, steps_in_flight=2)
    outcome = harness.run(text(0, 60), 3, checkpoints=[20, 40, 59])
    assert (outcome.finish.reason, outcome.finish.num_retractions) == ("length", 0)


def test_leases_from_a_larger_run_move_the_budget_to_what_the_disk_can_keep():
    before = hybrid(tiers=DISK)
    before.run(text(0, 300), breakpoints=[Breakpoint(288)])
    after = hybrid(capacity=200, context_length=100, tiers=[TierSpec("disk", 20, 8, durable=True)])
    after.restore(before)
    after.scheduler.contract.release("a")
    assert after.run(text(1, 20), breakpoints=[Breakpoint(16)]).usage.shortfalls == ("over_budget",)
