"""Images in the real scheduler. The fake model's output follows from the features, and the harness checks it."""

import pytest

from radix import Breakpoint
from radix.tiers.copies import TierSpec
from runtime.config import Config
from runtime.scheduling.image_encoding import MAX_ORDERED
from runtime.scheduling.prewarm import STEPS_IN_A_TURN
from tests.support.fake_images import picture
from tests.support.harness import Harness
from tests.support.simulation import simulate
from tests.support.simulation.images import ImageWorld
from tests.support.simulation.world import MODELS

LIMITS = {"dense": {}, "recurrent": {"checkpoint_slots": 10}, "window": {"checkpoint_slots": 16, "window": 8}}
every_model = pytest.mark.parametrize("model", LIMITS)
CAT = picture("cat", 20)
DOG = picture("dog", 20)
DISK = [TierSpec("disk", 5000, 16, durable=True)]


def new_harness(model="dense", config=None, tiers=(), **options):
    limits = {"capacity": 1000, "context_length": 200, "step_tokens": 16} | LIMITS[model] | options
    return Harness(config, tiers=tiers, **limits)


def album(name, count):
    return [key for index in range(count) for key in picture(f"{name} {index}", 5).keys]


def encoded(harness):
    """The names of the pictures that were ordered, in that order."""
    return [image.digest.decode().split(" of ")[0] for image in harness.encoder.history]


@every_model
def test_a_chat_encodes_only_its_new_image(model):
    harness = new_harness(model)
    harness.scheduler.images.store.max_kept_bytes = 0
    first = harness.run([1, *CAT.keys, 2], 3)
    second = harness.run([*first.prompt, *first.tokens, *DOG.keys, 3], 3)
    assert second.cached >= len(first.prompt)
    assert encoded(harness) == ["cat", "dog"]
    assert harness.scheduler.images.num_encoded == 2


@every_model
def test_after_a_restart_nothing_in_the_cache_folder_is_encoded(model):
    """The second marker's checkpoint is loaded only after the first one's, which lies before an image."""
    prompt = [1] * 16 + CAT.keys + [2] * 13 + DOG.keys + [3] * 12
    before = new_harness(model, tiers=DISK)
    before.run(prompt, breakpoints=[Breakpoint(16), Breakpoint(48), Breakpoint(80)])
    before.now = 4000  # the leases are over, so each marker is a write again
    after = new_harness(model, tiers=DISK)
    after.restore(before)
    assert after.run(prompt, breakpoints=[Breakpoint(16), Breakpoint(48), Breakpoint(80)]).cached == 80
    assert not encoded(after)


def test_an_image_is_encoded_once_its_load_has_failed():
    harness = new_harness(tiers=DISK)
    harness.scheduler.images.store.max_kept_bytes = 0
    harness.run([*CAT.keys, 1])
    harness.cache.evict(1000)
    outcome = harness.submit([*CAT.keys, 2])
    harness.step()
    assert encoded(harness) == ["cat"]
    harness.copy("load", fail=True)
    harness.drain()
    assert (encoded(harness), outcome.finish.reason) == (["cat", "cat"], "length")


@pytest.mark.parametrize(("length", "num_encoded"), [(20, 1), (5, 2)])
def test_a_prompt_that_ends_with_an_image_needs_it_again_only_if_the_hit_would_end_in_its_hash(length, num_encoded):
    harness = new_harness()
    harness.scheduler.images.store.max_kept_bytes = 0
    prompt = [1, *picture("last", length).keys]
    harness.run(prompt)
    assert harness.run(prompt).cached == (length if num_encoded == 1 else 1)
    assert len(encoded(harness)) == num_encoded


def test_requests_that_arrive_together_share_one_encode():
    harness = new_harness()
    outcomes = [harness.submit([start, *CAT.keys, *CAT.keys, 1], 2, store=False) for start in (1, 1, 2)]
    harness.drain()
    assert encoded(harness) == ["cat"]
    assert {outcome.finish.reason for outcome in outcomes} == {"length"}


def test_a_request_waits_for_its_prefix_before_it_orders_an_image_in_that():
    harness = new_harness()
    harness.submit([1] * 100 + [*CAT.keys, 1])
    harness.step()
    harness.encode()
    harness.step()
    harness.submit([1] * 100 + [*CAT.keys, *DOG.keys, 1])
    harness.step(3)
    assert encoded(harness) == ["cat"]
    harness.drain()
    assert encoded(harness) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ({}, {}, 1),
        ({}, {"store": False}, 1),
        ({"store": False}, {}, 2),
        ({}, {"tenant": "b"}, 2),
        ({}, {"namespace": "x"}, 2),
    ],
)
def test_features_are_kept_for_the_same_owner_after_another_system_prompt(first, second, count):
    harness = new_harness()
    harness.run([1, *CAT.keys, 0], **first)
    harness.run([2, *CAT.keys, 0], **second)
    assert len(encoded(harness)) == count


def test_no_features_are_kept_with_the_cache_off():
    harness = new_harness(config=Config(disable_radix_cache=True))
    harness.run([1, *CAT.keys, 0])
    assert not harness.scheduler.images.store.kept_bytes


def test_a_flush_drops_the_features_that_are_kept_and_those_on_their_way():
    harness = new_harness()
    harness.run([1, *CAT.keys, 0])
    harness.submit([1, *DOG.keys, 0])
    harness.step()
    harness.scheduler.flush()
    harness.drain()
    harness.run([2, *CAT.keys, *DOG.keys, 0])
    assert encoded(harness) == ["cat", "dog", "cat", "dog"]


def test_the_least_recently_used_features_go_first():
    harness = new_harness()
    harness.scheduler.images.store.max_kept_bytes = 2 * CAT.num_bytes
    for start, name in enumerate(["cat", "dog", "cat", "owl", "cat", "dog"]):
        harness.run([start, *picture(name, 20).keys, 0])
    assert encoded(harness) == ["cat", "dog", "owl", "dog"]


def test_requests_that_wait_for_the_encoder_hold_no_row_and_block_nobody():
    harness = new_harness(max_rows=1)
    waiting = [harness.submit(album(index, 1)) for index in range(300)]
    text = harness.submit([1, 2, 3])
    harness.step(2)
    assert text.finish and not any(outcome.usage for outcome in waiting)
    for outcome in waiting:
        harness.abort(outcome)
    harness.drain()
    assert len(encoded(harness)) == MAX_ORDERED


def test_grammars_that_wait_for_the_encoder_keep_no_text_request_from_compiling():
    harness = new_harness()
    for index in range(8):
        harness.submit(album(index, 1), grammar=f"schema {index}")
    text = harness.submit([1, 2, 3], grammar="another schema")
    for _ in range(3):
        harness.step()
        harness.answer_masks()
    assert text.finish
    assert len(harness.grammars.outputs) == 4  # the grammars that are compiled ahead stay few
    harness.drain()


@pytest.mark.parametrize("tenant", ["a", "b"])
def test_a_request_with_one_image_does_not_wait_for_another_with_many(tenant):
    harness = new_harness()
    harness.submit(album("many", 30))
    harness.step()
    harness.submit([*CAT.keys, 1], tenant=tenant)
    harness.drain()
    assert encoded(harness).index("cat") <= MAX_ORDERED + 1


def test_a_request_with_many_images_is_not_starved_by_those_with_one():
    harness = new_harness()
    many = harness.submit(album("many", 10))
    for index in range(30):
        harness.submit(album(index, 1))
        harness.step()
        harness.encode()
    assert many.finish


def test_held_features_are_bounded_and_yet_every_request_gets_all_of_its_own():
    harness = new_harness(capacity=4000, context_length=1000, step_tokens=256)
    images = harness.scheduler.images
    image_bytes = picture("any", 5).num_bytes
    images.max_held_bytes = 6 * image_bytes
    large = [harness.submit(album(index, 40), tenant="ab"[index % 2]) for index in range(4)]
    most_held = 0
    small = None
    for turn in range(400):
        if turn == 20:
            small = harness.submit(album("small", 2), tenant="c")
        if turn == 35:
            assert small.finish and not any(outcome.finish for outcome in large)
        harness.step()
        harness.encode()
        most_held = max(most_held, images.store.held_bytes.total())
    assert all(outcome.finish for outcome in large)
    assert most_held <= (40 + 6 + MAX_ORDERED) * image_bytes


def test_a_request_whose_hit_is_evicted_while_it_waits_orders_the_rest():
    harness = new_harness()
    harness.scheduler.images.store.max_kept_bytes = 0
    harness.run([*CAT.keys, 1])
    outcome = harness.submit([*CAT.keys, 1, *DOG.keys, 2])
    harness.step()
    harness.cache.evict(1000)
    harness.drain()
    assert (encoded(harness), outcome.cached) == (["cat", "dog", "cat"], 0)


def test_the_hit_of_a_request_that_waits_for_the_encoder_counts_as_used():
    harness = new_harness()
    harness.run([1] * 30)
    harness.run([2] * 30)
    outcome = harness.submit([1] * 30 + CAT.keys)
    harness.step()
    harness.cache.evict(30)
    harness.drain()
    assert outcome.cached == 30


def test_a_damaged_image_ends_each_request_with_its_own_block_and_harms_no_other():
    harness = new_harness()
    damaged = picture("damaged", 6).keys
    outcomes = [harness.submit(prompt) for prompt in (damaged, [*CAT.keys, *damaged], CAT.keys)]
    harness.drain()
    assert [(each.finish.reason, each.finish.message) for each in outcomes] == [
        ("invalid", "<block 0 of 0> is damaged"),
        ("invalid", "<block 1 of 1> is damaged"),
        ("length", ""),
    ]
    assert [bool(each.usage) for each in outcomes] == [False, False, True]


def test_a_failure_of_the_encoder_is_an_error_and_the_retry_is_encoded_anew():
    harness = new_harness()
    failed = harness.submit(CAT.keys)
    harness.step()
    harness.encode(fail=True)
    assert (failed.finish.reason, failed.finish.message) == ("error", "<block 0 of 0>: the encoder has stopped")
    assert harness.run(CAT.keys).finish.reason == "length"


@every_model
@pytest.mark.parametrize("num_equal", [1, 2, 3, 4])
def test_images_whose_first_keys_are_equal_give_no_hit_inside(model, num_equal):
    harness = new_harness(model)
    twin = picture(f"twin {num_equal}", 20, starts_like=CAT, num_equal=num_equal)
    harness.run([1] * 20 + [*CAT.keys, 2], checkpoints=[20 + num_equal])
    outcome = harness.submit([1] * 20 + [*twin.keys, 2])
    assert harness.scheduler.probe(outcome.request, 0).cached_tokens == 20
    assert harness.scheduler.count_waiting_tokens() == (41, 21)
    while not outcome.usage:
        harness.launch()
        harness.encode()
    assert outcome.cached == 20


@every_model
def test_two_images_with_the_same_first_key_each_keep_their_own_kv(model):
    """They share the KV of one frame token, which is the same for both."""
    harness = new_harness(model)
    prompts = [[1, *each.keys, 2, 3] for each in (CAT, picture("twin", 20, starts_like=CAT))]
    assert [harness.run(prompt, 3).cached for prompt in prompts * 2][2:] == [22, 22]


@every_model
@pytest.mark.parametrize(("start", "position"), [(27, 32), (28, 16), (31, 16), (32, 32)])
@pytest.mark.parametrize("scope", ["org", "global"])
def test_a_breakpoint_in_a_hash_moves_before_the_image_and_what_is_read_is_a_hit(model, start, position, scope):
    harness = new_harness(model)
    prompt = [1] * start + [*CAT.keys, 2]
    harness.run(prompt, breakpoints=[Breakpoint(40, scope=scope)])
    harness.cache.evict(1000)
    again = harness.run(prompt, breakpoints=[Breakpoint(40, scope=scope)])
    assert again.usage.cache_read_input_tokens == position <= again.cached


def test_a_breakpoint_moves_past_each_hash_that_it_lands_in():
    prompt = [1] * 30 + picture("first", 15).keys + picture("second", 8).keys
    assert new_harness().run(prompt, breakpoints=[Breakpoint(50)]).usage.cache_creation_input_tokens == 16


@every_model
def test_prompt_logprobs_name_the_models_inputs_whether_computed_or_kept(model):
    harness = new_harness(model)
    prompt = [1, *CAT.keys, 2, 3]
    first, second = (harness.run(prompt, score_from=1, top_logprobs=2) for _ in range(2))
    assert [score.token for score in first.scores] == [*CAT.inputs, 2, 3]
    assert second.scores == first.scores and second.cached > 20


@every_model
@pytest.mark.parametrize("block", [0, 20])
@pytest.mark.parametrize(("kept_bytes", "reached"), [(0, 23), (10**6, 46)])
def test_a_prewarm_ends_before_the_first_image_whose_features_are_not_at_hand(model, block, kept_bytes, reached):
    harness = new_harness(model, step_tokens=32, image_block_tokens=block)
    harness.scheduler.images.store.max_kept_bytes = kept_bytes
    outcome = harness.run([1] * 20 + [2, *CAT.keys, 3], checkpoints=[20])
    history = [1] * 20 + [4, 4, 4, *CAT.keys, 5, 5, 5, *DOG.keys, 6]
    harness.prewarm(outcome, history, id=7)
    harness.drain()
    assert (harness.prewarmed, encoded(harness)) == ({7: reached}, ["cat"])
    assert harness.run([*history, 0], 2).cached == reached


def test_a_prewarm_leaves_a_checkpoint_for_a_marker_inside_an_image_that_is_computed_whole():
    harness = new_harness("window", step_tokens=32, image_block_tokens=20)
    outcome = harness.run([1] * 20 + [2, *CAT.keys, 3], checkpoints=[20])
    history = [1] * 20 + [4, *CAT.keys, 5, 5, 5]
    harness.prewarm(outcome, history, breakpoints=[32])
    harness.drain()
    harness.cache.evict(harness.cache.index.panes.spare_slots)
    assert harness.run([*history, 0], breakpoints=[Breakpoint(32)]).cached == len(history)


def test_a_prewarm_does_not_pause_for_a_marker_inside_a_hash():
    """It could not go on from there, and would compute the same tokens for ever."""
    harness = new_harness("recurrent")
    outcome = harness.run([1] * 10 + [2, *CAT.keys, 3], checkpoints=[10])
    history = [1] * 10 + [4] * 20 + [*CAT.keys, 5]
    harness.prewarm(outcome, history, breakpoints=[32])
    harness.step(10)
    assert not harness.scheduler.prewarms
    assert harness.run([*history, 0], breakpoints=[Breakpoint(32)]).cached == len(history)


def test_prewarms_whose_turns_would_end_inside_a_hash_still_end():
    harness = new_harness("recurrent", step_tokens=1)
    outcomes = [harness.run([start] * 10 + [2, *CAT.keys, 3], checkpoints=[10]) for start in (0, 1)]
    for outcome in outcomes:
        harness.prewarm(outcome, outcome.prompt[:10] + [4] * (STEPS_IN_A_TURN - 2) + [*CAT.keys, 5])
    harness.step(5 * STEPS_IN_A_TURN)
    assert not harness.scheduler.prewarms


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_no_invariant_breaks_in_a_seeded_world_with_images(model):
    assert sum(simulate(seed, 700, model=model, kind=ImageWorld) for seed in range(6)) > 1000
