from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radix.invariants import InvariantError
from tests.support.planted_bugs import BUGS
from tests.support.simulation import __main__ as command
from tests.support.simulation import simulate
from tests.support.simulation.coverage import ALL_AT_ONCE
from tests.support.simulation.world import ACTIONS, FAULTS, MODELS, World


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("first", range(0, 36, 9))
@pytest.mark.slow
def test_no_invariant_breaks_in_a_seeded_world(first, model):
    assert sum(simulate(seed, model=model) for seed in range(first, first + 9)) > 900


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_no_invariant_breaks_on_a_faulty_disk(fault, model):
    assert sum(simulate(seed, disk_faults=[fault], model=model) for seed in range(4)) > 400


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_leases_tiers_and_drafts_meet_in_one_request(model):
    counts = Counter()
    for seed in range(20):
        simulate(seed, disk_faults=[], model=model, counts=counts)
        if counts[ALL_AT_ONCE]:
            break
    assert counts[ALL_AT_ONCE]


@settings(max_examples=60)
@given(st.randoms(), st.lists(st.sampled_from([World.submit] * 4 + [World.step] * 4 + list(ACTIONS)), min_size=20))
@pytest.mark.slow
def test_no_invariant_breaks_after_any_step_of_a_short_history(rng, actions):
    world = World(rng, model=rng.choice(MODELS))
    for action in actions:
        action(world)
        world.audit()
    world.finish()


def test_a_seed_replays_exactly():
    assert simulate(7, 500) == simulate(7, 500)


def test_the_command_names_the_seeds_that_fail(monkeypatch, capsys):
    BUGS["a_closed_sequence_loses_a_slot_of_its_tail"].plant(monkeypatch)
    assert command.main(["1000", "0"]) == 1
    assert "seeds [0] FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.slow
def test_a_planted_bug_fails_on_the_invariant_that_it_breaks(name, monkeypatch):
    """A crash fails this test. So does a bug that breaks only other invariants, though one bug may break several."""
    bug = BUGS[name]
    bug.plant(monkeypatch)
    broken = set()
    for seed in range(bug.first_seed, bug.first_seed + 150):
        try:
            simulate(seed, disk_faults=bug.disk_faults, model=bug.model, kind=bug.world)
        except InvariantError as error:
            broken.add(error.invariant)
        if bug.invariant in broken:
            break
    assert bug.invariant in broken


def test_a_request_that_waits_for_room_keeps_its_right_to_load_what_it_is_billed_for():
    """In this world, others evict a request's loaded checkpoint eight times before it fits."""
    assert simulate(14093, model="window")
