"""Prewarms in the real scheduler. The fake runner checks every slot, state and window that a later turn reads."""

import random

import pytest

from radix import Breakpoint, Scope
from radix.tiers.copies import TierSpec
from radix.tree.nodes import descendants
from runtime.config import Config
from runtime.scheduling.fair_queue import FairQueue
from runtime.scheduling.prewarm import LEAST_STEP_TOKENS, MAX_QUEUED, STEP_S, STEPS_IN_A_TURN
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness
from tests.support.simulation import simulate
from tests.support.simulation.prewarm import PrewarmWorld
from tests.support.simulation.world import MODELS

LIMITS = {"dense": {}, "recurrent": {"checkpoint_slots": 10}, "window": {"checkpoint_slots": 16, "window": 8}}
every_model = pytest.mark.parametrize("model", LIMITS)
KEPT = 36  # of a prompt's 40 tokens; the template drops the rest, as Qwen3's does an empty thought


def new_harness(model="dense", **options):
    return Harness(**{"capacity": 1000, "context_length": 200, "step_tokens": 64} | LIMITS[model] | options)


def text(seed, length):
    """Its tokens are none that the fake runner samples, so it parts from any reply at once."""
    return random.Random(seed).choices(range(VOCAB, 1000), k=length)


def first_turn(harness, seed=0, reply=30, rewritten=50, **fields):
    """Returns the request, and its history as the next turn will have it."""
    outcome = harness.run(text(seed, 40), reply, checkpoints=[KEPT], **fields)
    return outcome, outcome.prompt[:KEPT] + text(f"{seed} rewritten", rewritten)


def hit(harness, tokens, tenant="a"):
    return harness.cache.peek([*tokens, 0], Scope(tenant), max_hit=len(tokens)).length


@every_model
@pytest.mark.parametrize("steps_in_flight", [1, 3])
def test_after_a_pause_the_next_turn_hits_all_but_its_new_message(model, steps_in_flight):
    harness = new_harness(model, steps_in_flight=steps_in_flight)
    outcome, history = first_turn(harness)
    computed = harness.scheduler.computed_tokens
    harness.prewarm(outcome, history, id=7)
    harness.drain()
    assert harness.prewarmed == {7: len(history)}
    assert (harness.scheduler.prewarms.computed_tokens, harness.scheduler.computed_tokens) == (50, computed)
    assert harness.run([*history, 1, 2, 3], 4).cached == len(history)
    assert harness.run(outcome.prompt).cached >= KEPT  # a retry has lost nothing


@every_model
def test_a_request_waits_for_one_short_step_and_the_prewarm_goes_on_afterwards(model):
    harness = new_harness(model, steps_in_flight=3)
    outcome, history = first_turn(harness)
    harness.prewarm(outcome, history)
    assert harness.launch() and not harness.launch()
    [(step, _)] = harness.in_flight
    assert len(step.tokens) <= LEAST_STEP_TOKENS
    assert (harness.scheduler.num_running, harness.scheduler.num_waiting) == (0, 0)

    other = harness.submit(text("other", 20), 5, tenant="b")
    harness.complete()
    harness.launch()
    assert other.usage
    while not other.finish:
        harness.step()
        assert harness.scheduler.prewarms.computed_tokens == len(step.tokens) or other.finish
    harness.drain()
    assert harness.scheduler.prewarms.computed_tokens == 50  # nothing was computed twice
    assert hit(harness, history) == len(history)


@pytest.mark.parametrize(("token_s", "expected"), [(STEP_S / 40, 40), (STEP_S, LEAST_STEP_TOKENS - 1)])
def test_steps_are_as_long_as_the_device_can_do_in_their_time(token_s, expected):
    harness = new_harness()
    harness.prewarm(*first_turn(harness, rewritten=150))
    lengths = []
    while harness.launch():
        lengths.append(len(harness.in_flight[0][0].tokens))
        harness.now += lengths[-1] * token_s
        harness.complete()
    assert lengths[0] <= LEAST_STEP_TOKENS and all(abs(length - expected) <= 1 for length in lengths[1:-1])


@every_model
@pytest.mark.parametrize("is_as_foreseen", [True, False])
def test_a_next_turn_that_comes_early_hits_what_is_done_and_ends_the_prewarm(model, is_as_foreseen):
    harness = new_harness(model)
    outcome, history = first_turn(harness)
    harness.prewarm(outcome, history, id=0)
    harness.launch()
    done = len(harness.in_flight[0][0].tokens)
    early = harness.run([*(history if is_as_foreseen else history[:-10]), 1, 2])
    assert early.cached == harness.prewarmed[0] == KEPT + done
    assert harness.scheduler.prewarms.computed_tokens == done


@every_model
def test_one_that_arrives_after_its_next_turn_computes_nothing(model):
    harness = new_harness(model)
    outcome, history = first_turn(harness)
    harness.submit([*history, 1, 2])
    harness.prewarm(outcome, history)
    harness.drain()
    assert harness.scheduler.prewarms.computed_tokens == 0


def test_it_is_its_tenants_alone_and_has_no_lease_and_no_copy():
    harness = new_harness(tiers=[TierSpec("host", 500, 16)])
    outcome, history = first_turn(harness, breakpoints=[Breakpoint(16, scope="global"), Breakpoint(32)])
    leased, copied = harness.cache.stats().leased, harness.scheduler.tiers.stats()
    harness.now = 299
    harness.prewarm(outcome, history)
    harness.drain()
    assert (harness.cache.stats().leased, harness.scheduler.tiers.stats()) == (leased, copied)

    harness.now = 301  # the leases were not renewed
    public = {"breakpoints": [Breakpoint(16, scope="global")], "store": False}
    mine = harness.run([*history, 1], **public)
    assert (mine.cached, mine.usage.cache_read_input_tokens) == (len(history), 0)
    assert harness.run([*history, 1], tenant="b", **public).cached == 16
    assert harness.run([*history, 1], namespace="salted", **public).cached == 0


def test_a_rewrite_inside_a_public_prefix_is_not_computed():
    harness = new_harness()
    outcome, history = first_turn(harness, breakpoints=[Breakpoint(32, scope="global")])
    harness.prewarm(outcome, history[:20] + history[KEPT:])
    assert not harness.scheduler.prewarms


@every_model
@pytest.mark.parametrize("when", ["before it is sent", "while it waits", "during a step", "between steps"])
def test_nothing_of_it_outlasts_a_flush(model, when):
    harness = new_harness(model)
    outcome, history = first_turn(harness)
    if when == "before it is sent":
        harness.scheduler.flush()
    harness.prewarm(outcome, history)
    if when == "during a step":
        harness.launch()
    harness.step(when == "between steps")
    if when != "before it is sent":
        harness.scheduler.flush()
    harness.drain()
    assert harness.cache.stats().free == harness.limits.capacity


@every_model
@pytest.mark.parametrize("fault", ["failures", "overflows"])
def test_a_step_that_fails_publishes_nothing_and_ends_it(model, fault):
    harness = new_harness(model)
    outcome, history = first_turn(harness)
    harness.prewarm(outcome, history, id=0)
    harness.step()
    setattr(harness.runner, fault, 1)
    harness.drain()
    assert KEPT < harness.prewarmed[0] <= KEPT + LEAST_STEP_TOKENS
    assert harness.run([*history, 1], 3).cached <= harness.prewarmed[0]


def test_a_conversation_that_was_evicted_meanwhile_is_not_brought_back():
    harness = new_harness()
    harness.prewarm(*first_turn(harness))
    harness.cache.evict(1000)
    harness.drain()
    assert harness.scheduler.prewarms.computed_tokens == 0


def fill(harness):
    """Leave no slot free, but evict nothing. Returns the prompt that did it."""
    prompt = text("filler", harness.cache.stats().free - harness.cache.checkpoint_slots)
    harness.cache.insert(prompt, Scope("b"))
    assert not harness.cache.stats().free and not harness.cache.evicted_tokens
    return prompt


@pytest.mark.parametrize("model", ["dense", "recurrent"])
def test_in_a_pool_of_live_entries_it_replaces_the_old_reply_and_then_the_prompts_end_and_nothing_else(model):
    for rewritten, reached, retry_hit in (20, 20, 40), (100, 29 + 4, KEPT):
        harness = new_harness(model)
        older, _ = first_turn(harness, "older")
        outcome, history = first_turn(harness, rewritten=rewritten)
        filler = fill(harness)
        harness.prewarm(outcome, history)
        harness.drain()
        assert hit(harness, history) == KEPT + reached
        assert hit(harness, outcome.prompt) == (retry_hit if model == "dense" else KEPT)
        assert hit(harness, older.prompt + older.tokens) == 69 and hit(harness, filler, "b") == len(filler)


def test_with_windows_it_takes_spare_slots_but_no_other_conversations_window():
    harness = new_harness("window", capacity=400)
    others = [first_turn(harness, f"other {seed}")[0] for seed in range(2)]
    outcome, history = first_turn(harness, rewritten=160)
    assert harness.cache.evicted_tokens  # but only spare ones
    harness.prewarm(outcome, history)
    harness.drain()
    assert KEPT + 50 < hit(harness, history) < len(history)
    assert [hit(harness, each.prompt + each.tokens) for each in others] == [69, 69]


def test_it_waits_for_the_old_reply_while_a_tier_is_copying_that():
    harness = new_harness(tiers=[TierSpec("host", 500, 16)])
    outcome = harness.submit(text(0, 40), 30)
    harness.step(40)
    history = outcome.prompt + text("rewritten", 25)
    fill(harness)
    harness.prewarm(outcome, history)
    harness.step(5)
    assert harness.scheduler.prewarms and hit(harness, history) < len(history)
    harness.drain()
    assert hit(harness, history) == len(history)


@every_model
def test_the_eviction_policy_takes_it_for_no_turn_and_values_it_as_its_conversation(model):
    harness = new_harness(model, config=Config(radix_eviction_policy="adaptive"))
    harness.prewarm(*first_turn(harness))
    index = harness.cache.index
    turns = index.learner.now
    forecasts = {node.forecast for node in descendants(index.root)}
    harness.drain()
    assert index.learner.now == turns
    assert max(descendants(index.root), key=lambda node: node.end).forecast in forecasts - {None}


def test_leased_kv_stays_on_the_device_even_if_it_is_rewritten_or_stale_and_a_tier_has_it():
    harness = new_harness(tiers=[TierSpec("host", 5000, 16)])
    harness.cache.insert(text("gone", 100))
    harness.cache.evict(100)
    stale = harness.run(text("stale", 32), 0, breakpoints=[Breakpoint(32)])
    outcome, history = first_turn(harness, rewritten=100, breakpoints=[Breakpoint(32)])
    harness.cache.insert(text("filler", harness.cache.stats().free))
    harness.prewarm(outcome, history[:20] + history[KEPT:])
    harness.drain()
    assert harness.scheduler.prewarms.computed_tokens == 69 - 32
    assert hit(harness, stale.prompt) == hit(harness, outcome.prompt) == 32


def test_an_old_reply_that_another_turn_has_gone_on_from_stays():
    harness = new_harness()
    outcome, history = first_turn(harness)
    continued = harness.run([*outcome.prompt, *outcome.tokens, 1, 2, 3], 0)
    fill(harness)
    harness.prewarm(outcome, history)
    harness.drain()
    assert hit(harness, continued.prompt) == len(continued.prompt) and hit(harness, history) == KEPT


@every_model
@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_in_the_steady_state_of_a_full_pool_every_turn_is_prewarmed_at_the_cost_of_stale_entries(model, policy):
    harness = new_harness(model, capacity=800, config=Config(radix_eviction_policy=policy))
    for seed in range(14):
        first_turn(harness, f"stale {seed}")
    assert harness.cache.evicted_tokens
    for seed in range(5):
        outcome, history = first_turn(harness, seed)
        harness.prewarm(outcome, history)
        harness.drain()
        assert harness.run([*history, 1, 2], 5).cached == len(history)


@pytest.mark.parametrize(("evicted", "is_flushed", "allowed"), [(20, False, 20), (200, False, 125), (200, True, 0)])
def test_it_evicts_no_more_than_requests_have_and_at_most_an_eighth_of_the_pool(evicted, is_flushed, allowed):
    harness = new_harness(context_length=400)
    harness.cache.insert(text("gone", evicted))
    harness.cache.evict(evicted)
    if is_flushed:
        harness.scheduler.flush()
    oldest = harness.run(text("oldest", 300), 0)
    turns = [first_turn(harness, seed, rewritten=300) for seed in range(2)]
    harness.cache.insert(text("filler", harness.cache.stats().free))
    for turn in turns:
        harness.prewarm(*turn)
    harness.drain()
    assert hit(harness, oldest.prompt) == 300 - allowed


def test_a_long_one_takes_turns_with_another_tenants():
    harness = new_harness(capacity=3000, context_length=1000)
    long = first_turn(harness, "long", rewritten=900)
    short = first_turn(harness, "short", tenant="b")
    harness.prewarm(*long, id=0)
    harness.prewarm(*short, id=1)
    harness.step(STEPS_IN_A_TURN + 4)
    assert list(harness.prewarmed) == [1]
    harness.drain()
    assert harness.scheduler.prewarms.computed_tokens == 950


def test_a_flood_loses_its_own_oldest_and_a_release_only_the_tenants_own():
    harness = new_harness()
    quiet, loud = first_turn(harness, tenant="quiet"), first_turn(harness, tenant="loud")
    harness.prewarm(*quiet, id=-1)
    for id in range(MAX_QUEUED + 2):
        harness.prewarm(*loud, id=id)
    assert harness.prewarmed == {0: 0, 1: 0, 2: 0}
    harness.scheduler.prewarms.drop("loud")
    harness.drain()
    assert len(harness.prewarmed) == MAX_QUEUED + 3
    assert [id for id, reached in harness.prewarmed.items() if reached] == [-1]


def test_tenants_take_turns_in_the_queue():
    queue = FairQueue(10)
    for item in "a1", "a2", "a3", "b1", "c1", "b2":
        queue.add(item[0], item)
    assert [queue.pop() for _ in range(len(queue))] == ["a1", "b1", "c1", "a2", "b2", "a3"]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_no_invariant_breaks_in_a_seeded_world_with_prewarms(model):
    assert sum(simulate(seed, 500, model=model, kind=PrewarmWorld) for seed in range(2)) > 200
