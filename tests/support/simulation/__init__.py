"""One seeded simulation of the real scheduler, cache, leases and tiers, under every fault that they must survive."""

import random

from tests.support.simulation.world import World


def simulate(seed, num_steps=1000, disk_faults=None, model="dense", kind=World, counts=None):
    """Run one world. A step is one of its actions. Returns the number of forward passes.

    What has happened in it is added to `counts`.
    """
    world = kind(random.Random(seed), disk_faults, model)
    try:
        for _ in range(num_steps):
            world.act()
        world.finish()
    except Exception as error:
        arguments = f"{seed}, {num_steps}, {disk_faults}, {model!r}, {kind.__name__}"
        error.add_note(f"replay with tests.support.simulation.simulate({arguments})")
        raise
    if counts is not None:
        counts.update(world.coverage.counts)
    return world.coverage.counts["forward passes"]
