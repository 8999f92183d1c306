"""The simulation's promises between tenants: none is kept waiting when it fits, and none is starved."""

from radix.invariants import require
from runtime.scheduling.admission.preemption import GRACE_S
from runtime.scheduling.state import HEADROOM_TOKENS
from runtime.scheduling.step import MAX_SAVES
from tests.support.fake_runner import VOCAB

_MAX_WAIT_S = 3 * GRACE_S  # nobody is let past while others have their grace, and that can happen in a row
_MAX_ROUNDS = 600  # enough for each tenant of a flood to have the only row for one longest reply


class Waits:
    """Adds up how long each tenant has waited while there was a row and memory for whichever request of its own."""

    def __init__(self, harness):
        self.harness = harness
        self.last_plan_at = harness.now
        self.waited_s = {}

    def after_a_plan(self):
        elapsed_s = min(self.harness.now - self.last_plan_at, GRACE_S)  # a jump of the clock is nobody's fault
        self.last_plan_at = self.harness.now
        self.waited_s = {tenant: self.waited_s.get(tenant, 0) + elapsed_s for tenant in self._overlooked()}
        require(max(self.waited_s.values(), default=0) <= _MAX_WAIT_S, "a request that fits is not kept waiting")

    def _overlooked(self):
        harness = self.harness
        running = harness.scheduler._running
        if running.prefilling or harness.storage.lanes["load"] or not running.num_free_rows:
            return set()
        room = harness.cache.available - HEADROOM_TOKENS * len(running.runs)
        room -= MAX_SAVES * harness.limits.checkpoint_slots
        waiting = [outcome for id, outcome in harness.unfinished.items() if id not in running.runs]
        room -= harness.limits.image_block_tokens * harness.limits.window_slots
        not_ready = [each for each in waiting if each.request.params.grammar or len(each.prompt + each.output) > room]
        not_ready += [each for each in waiting if each.request.images and harness.encoder.unanswered]
        return {each.request.tenant for each in waiting} - {each.request.tenant for each in not_ready}


def flood(world):
    """Small requests keep coming while a large one waits, and another one's grammar does not compile."""
    rng = world.rng
    harness = world.harness

    def submit(length, reply, tenant, **params):
        return world.send([rng.randrange(VOCAB) for _ in range(length)], reply, tenant=tenant, **params)

    harness.drain()
    for tenant in rng.sample("ab", rng.randint(1, 2)):
        submit(rng.choice([10, 40]), 30, tenant)
    harness.step()
    stuck = submit(3, 1, rng.choice(["a", "large"]), grammar="any")
    harness.grammars.stuck.add(stuck.request.id)
    large = submit(47, 1, "large")

    tenants = rng.choice([["c"], ["c", "d", "e"], ["large"]])
    longest_reply = rng.choice([12, 40])
    for _ in range(_MAX_ROUNDS):
        if large.finish:
            break
        if len(harness.unfinished) < 10:
            submit(rng.choice([1, 8]), rng.randint(4, longest_reply), rng.choice(tenants))
        harness.copy_all()
        harness.step()
        world.pass_time(GRACE_S / 4)
    require(large.finish, "a large request is not starved")
    harness.grammars.stuck.clear()
