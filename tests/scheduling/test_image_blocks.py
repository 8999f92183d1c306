"""Images that must be computed whole. The fake runner refuses an entry that ends inside one."""

import pytest

from radix import Breakpoint
from runtime.scheduling.pacing import Pace
from runtime.scheduling.step import Limits
from tests.support.fake_images import picture
from tests.support.harness import Harness

BLOCK = 60
MAP = picture("map", BLOCK)
LIMITS = {"dense": {}, "recurrent": {"checkpoint_slots": 10}, "window": {"checkpoint_slots": 16, "window": 8}}
every_model = pytest.mark.parametrize("model", LIMITS)


def new_limits(model, **options):
    limits = {"capacity": 2000, "context_length": 200, "max_rows": 8, "step_tokens": BLOCK + 8}
    return limits | {"image_block_tokens": BLOCK} | LIMITS[model] | options


@every_model
@pytest.mark.parametrize("is_paced", [False, True])
def test_neither_decodes_nor_shorter_prompts_nor_the_pace_starve_an_image(model, is_paced):
    harness = Harness(**new_limits(model))
    if is_paced:
        harness.scheduler._pace = Pace(doubling_position=1000, least_work=4)
    for index in range(5):
        harness.submit([index], 150)
    harness.step()
    outcome = harness.submit([6] * 5 + [*MAP.keys, 6, *MAP.keys])
    for turn in range(15):
        harness.submit([100 + turn] * 10)
        harness.launch()
        harness.now += 10
        harness.complete()
        harness.encode()
    assert outcome.finish


@every_model
def test_a_lone_request_runs_in_the_smallest_pool_for_its_context(model):
    limits = new_limits(model, context_length=130)
    limits["capacity"] = Limits(**limits).longest_sequence_slots
    outcome = Harness(**limits).run([1, 2, 3, *MAP.keys, *MAP.keys, 4], 20)
    assert (outcome.finish.reason, outcome.finish.num_retractions) == ("context", 0)


@every_model
def test_a_hit_may_end_inside_an_image_and_the_entry_then_takes_the_rest_of_it(model):
    harness = Harness(**new_limits(model))
    prompt = [1, *MAP.keys, 2]
    harness.run(prompt, breakpoints=[Breakpoint(32)])
    harness.cache.evict(2000)
    assert harness.run(prompt, 3, breakpoints=[Breakpoint(32)]).cached == 32


@every_model
def test_nothing_of_an_image_is_published_unless_its_step_has_completed(model):
    harness = Harness(**new_limits(model))
    prompt = [1] * 30 + [*MAP.keys, 2]
    outcome = harness.submit(prompt)
    harness.step()
    harness.encode()
    harness.step()
    harness.launch()
    harness.abort(outcome)
    harness.drain()
    assert harness.scheduler.computed_tokens > 30 + BLOCK
    assert harness.run(prompt).cached <= 30
