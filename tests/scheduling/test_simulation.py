import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radix.invariants import InvariantError
from tests.support.planted_bugs import BUGS
from tests.support.simulation import ACTIONS, FAULTS, World, simulate


@pytest.mark.parametrize("first", range(0, 40, 10))
@pytest.mark.slow
def test_no_invariant_breaks_in_a_seeded_world(first):
    assert sum(map(simulate, range(first, first + 10))) > 1000


@pytest.mark.parametrize("first", range(0, 40, 10))
@pytest.mark.slow
def test_no_invariant_breaks_in_a_seeded_world_with_checkpoints(first):
    assert sum(simulate(seed, checkpoints=True) for seed in range(first, first + 10)) > 1000


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_no_invariant_breaks_on_a_faulty_disk(fault, checkpoints):
    assert sum(simulate(seed, disk_faults=[fault], checkpoints=checkpoints) for seed in range(4)) > 400


@settings(max_examples=60)
@given(st.randoms(), st.lists(st.sampled_from([World.submit] * 4 + [World.step] * 4 + list(ACTIONS)), min_size=20))
@pytest.mark.slow
def test_no_invariant_breaks_after_any_step_of_a_short_history(rng, actions):
    world = World(rng, checkpoints=rng.random() < 0.5)
    for action in actions:
        action(world)
        world.audit()
    world.finish()


def test_a_seed_replays_exactly():
    assert simulate(7, 500) == simulate(7, 500)


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.slow
def test_a_planted_bug_fails_on_the_invariant_that_it_breaks(name, monkeypatch):
    """A crash fails this test. So does a bug that breaks only other invariants, though one bug may break several."""
    bug = BUGS[name]
    bug.plant(monkeypatch)
    broken = set()
    for seed in range(150):
        try:
            simulate(seed, disk_faults=bug.disk_faults, checkpoints=bug.checkpoints)
        except InvariantError as error:
            broken.add(error.invariant)
        if bug.invariant in broken:
            break
    assert bug.invariant in broken
