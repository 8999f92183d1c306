import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulation import ACTIONS, World, simulate

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_no_invariant_breaks_in_a_seeded_world(first):
    assert sum(map(simulate, range(first, first + 10))) > 1000


@settings(max_examples=60)
@given(st.randoms(), st.lists(st.sampled_from([World.submit] * 4 + [World.step] * 4 + list(ACTIONS)), min_size=20))
def test_no_invariant_breaks_after_any_step_of_a_short_history(rng, actions):
    world = World(rng)
    for action in actions:
        action(world)
        world.audit()
    world.finish()


def test_a_seed_replays_exactly():
    assert simulate(7, 500) == simulate(7, 500)


SCHEDULER, TIERS = "runtime/scheduling/scheduler.py", "radix/tiers/bookkeeping.py"
PLANTED_BUGS = {
    "KV is published before it is written": (
        SCHEDULER,
        "            run.sequence.commit(run.computed)\n            self.tiers",
        "            run.sequence.commit()\n            self.tiers",
    ),
    "the table is not told of a repointing": (SCHEDULER, "run.stale_from = before", "pass"),
    "a late result is believed": (SCHEDULER, "if (run := runs[entry]).live:", "if run := runs[entry]:"),
    "an ended request keeps its claim": (SCHEDULER, "self.contract.close(ticket.claim)", "pass"),
    "a tail is not freed": ("radix/cache.py", "allocator.free(self._slots[node.end :].tobytes())", "root"),
    "tenants share their paths": (
        "radix/tokens.py",
        "return self.namespace, self.tenant",
        "return self.namespace, 'a'",
    ),
    "a flush keeps what is in use": ("radix/tree/index.py", "if root.children]\n        self.root = Node()", "if 0]"),
    "leases end early": ("radix/contract/leases.py", "* self._ttl_scale,", "* 0.9,"),
    "leases end late": ("radix/contract/leases.py", "* self._ttl_scale,", "* 1.5,"),
    "a lease leaves the device with no copy": (TIERS, "if tier.keeps_leases and (", "if False and ("),
    "a chunk is deleted while it is read": (TIERS, "chunk.ready and not chunk.num_readers", "chunk.ready"),
    "a failed load is published": (TIERS, "commit(load.parts[num_done - 1].end)", "commit()"),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_the_simulation_catches_a_planted_bug(bug, tmp_path):
    path, right, wrong = PLANTED_BUGS[bug]
    for package in "radix", "runtime", "tests/support":
        shutil.copytree(ROOT / package, tmp_path / package)
    source = (tmp_path / path).read_text()
    assert source.count(right) == 1
    (tmp_path / path).write_text(source.replace(right, wrong))
    command = [sys.executable, "-m", "tests.support.simulation", "100000"]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert "replay with" in run.stderr, run.stdout + run.stderr
    print(run.stderr.splitlines()[-2:])
