"""One seeded simulation of the real scheduler, cache, leases and tiers, under every fault that they must survive.

    python -m tests.support.simulation STEPS [FIRST_SEED]

Each seed is a small world of its own, and `simulate(seed)` replays it. The fake runner checks every slot that is
read, and the harness every event. This adds the promises that span requests: leases, isolation, flushes and caps.
A broken one raises an `InvariantError` that names it.
"""

import random
import sys
from typing import NamedTuple

from radix import Breakpoint, pack
from radix.contract.billing import public_length
from radix.invariants import require
from radix.tiers.copies import TierSpec
from radix.tokens import WIDTH
from radix.ttl import TTL_S
from runtime.config import Config
from runtime.scheduling.request import Admitted, Finished, Sampled
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness

TENANTS = "a", "b", "c"


class Prefix(NamedTuple):
    """Requests may share KV just where these are equal."""

    namespace: str
    tenant: str | None
    public_length: int
    key: bytes


class Permit(NamedTuple):
    """The longest that an entry could be alive, going by the bills alone."""

    ttl_s: float = 0
    deadline: float = -1


def prefix_of(outcome, length):
    request = outcome.request
    public = min(public_length(request.breakpoints), length)
    tokens = outcome.prompt + [logprob.token for logprob in outcome.expected_output]
    return Prefix(request.namespace, request.tenant if length > public else None, public, pack(tokens[:length]))


class World:
    """`rng` makes every choice: a `random.Random`, or hypothesis's stand-in for one."""

    def __init__(self, rng):
        self.rng = rng
        capacity = rng.choice([64, 96, 160, 400])
        self.limits = {
            "capacity": capacity,
            "context_length": rng.choice([48, 64]),
            "max_rows": rng.choice([1, 3, 8]),
            "step_tokens": rng.choice([4, 16, 64]),
            "steps_in_flight": rng.choice([1, 2, 3]),
            "pipelined": rng.random() < 0.3,
        }
        self.config = Config(
            min_cacheable_tokens=16,
            max_queued_requests=rng.choice([2, 50]),
            schedule_policy=rng.choice(["lpm", "lpm", "fcfs"]),
            radix_eviction_policy=rng.choice(["lru", "lru", "adaptive"]),
        )
        self.quotas = {"c": 48}
        sizes = rng.choice([{}, {}, {"host": 40}, {"host": 500}, {"disk": 900}, {"host": 100, "disk": 5000}])
        self.tiers = [TierSpec(name, size, rng.choice([5, 16]), durable=name == "disk") for name, size in sizes.items()]
        self.faulty_copies = rng.random() < 0.5
        self.texts = [[rng.randrange(VOCAB) for _ in range(40)] for _ in range(3)]
        self.promises = {}  # (prefix, payer) -> the time until which it must be read
        self.permits = {}  # prefix -> its Permit
        self.sources = []  # the requests whose KV may be in the cache
        self.submitted_at = {}
        self.void = set()  # requests whose leases may have been ended
        self.flushing = False
        self.num_steps = 0
        self._boot()

    def _boot(self):
        self.harness = Harness(self.config, self.quotas, self.tiers, **self.limits)
        self.harness.on_event = self._check_event

    def act(self):
        (action,) = self.rng.choices(list(ACTIONS), list(ACTIONS.values()))
        action(self)

    def finish(self):
        self.harness.drain()
        self.audit()
        self.harness.scheduler.tiers.flush()
        self.harness.drain()
        require(self.harness.cache.stats().free == self.limits["capacity"], "a flush frees every slot")
        require(not self.harness.storage.chunks, "a flush deletes every chunk")
        return self.num_steps + self.harness.num_steps

    def submit(self):
        rng = self.rng
        prompt = rng.choice(self.texts)[: rng.choice([0, 5, 16, 17, 32, 33, 40])]
        prompt += [rng.randrange(3) for _ in range(rng.choice([0, 0, 1, 3, 14]))]
        prompt = prompt[:47] or [0]  # it must be shorter than the shortest context, and not empty
        positions = sorted(rng.randrange(len(prompt) + 1) for _ in range(rng.choice([0, 0, 1, 2])))
        if rng.random() < 0.4:
            positions.append(len(prompt))
        num_1h = rng.choice([0, 0, 1, 3])
        num_global = rng.choice([0, 0, 1, 2])
        outcome = self.harness.submit(
            prompt,
            rng.choice([0, 1, 2, 8, 8, 60]),
            tenant=rng.choice(TENANTS),
            namespace=rng.choice(["", "", "", "salted"]),
            breakpoints=[
                Breakpoint(position, "1h" if i < num_1h else "5m", "global" if i < num_global else "org")
                for i, position in enumerate(positions)
            ],
            store=rng.random() < 0.9,
            seed=rng.randrange(3),
            stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
            score_from=rng.choice([None] * 6 + [1, 20]),
            grammar=rng.choice([None] * 5 + ["any"]),
        )
        self.submitted_at[outcome.request.id] = self.harness.now
        if outcome.request.store:
            self.sources.append(outcome)
        if rng.random() < 0.2:  # the next turn of a conversation
            self.texts[rng.randrange(3)] = (prompt + [logprob.token for logprob in outcome.expected_output])[:40]

    def step(self):
        self.harness.step()

    def launch(self):
        self.harness.launch()

    def complete(self):
        self.harness.complete()

    def fail_a_step(self):
        self.harness.runner.failures = 1

    def abort(self):
        if unfinished := list(self.harness.unfinished.values()):
            outcome = self.rng.choice(unfinished)
            self.harness.abort(outcome, self.rng.randint(0, len(outcome.output)))

    def copy(self):
        self.harness.order_copies()
        for lane, orders in self.harness.storage.lanes.items():
            for _ in range(self.rng.randint(0, len(orders))):
                self.harness.copy(lane, fail=self.faulty_copies and self.rng.random() < 0.1)

    def pass_time(self):
        self.harness.now += self.rng.choice([0.5, 0.5, 10, 150, 299.5, 4000])

    def release(self):
        tenant = self.rng.choice(TENANTS)
        self.harness.scheduler.contract.release(tenant)
        self.promises = {lease: end for lease, end in self.promises.items() if lease[1] != tenant}
        self.void |= set(self.harness.unfinished)

    def flush(self):
        self.harness.scheduler.tiers.flush()
        self.promises = {}
        self.permits = {}
        self.flushing = True
        self.void |= set(self.harness.unfinished)
        self.sources = [outcome for outcome in self.sources if not outcome.finish]
        for outcome in self.sources:
            probe = self.harness.scheduler.probe(outcome.request, self.harness.now)
            require(probe.cached_tokens == 0, "nothing can be hit after a flush")

    def restart(self):
        before = self.harness
        clean = self.rng.random() < 0.5
        if clean:
            before.scheduler.abort_all()
            before.drain()
        elif self.flushing:
            before.copy_all()  # the engine answers a flush only when the disk has followed
        self._boot()
        self.flushing = False
        self.harness.now = before.now
        self.harness.num_requests = before.num_requests
        self.num_steps += before.num_steps
        has_disk = any(tier.durable for tier in self.tiers)
        if has_disk:
            self.harness.scheduler.tiers.restore("disk", self.harness.storage.take_over(before.storage), before.now)
        if not (clean and has_disk and not self.faulty_copies):
            self.promises = {}

    def audit(self):
        self.harness.scheduler.check()
        for tier in self.tiers:
            require(self.harness.storage.used(tier.name) <= tier.capacity, "a tier keeps to its capacity")
        self.promises = {lease: end for lease, end in self.promises.items() if end > self.harness.now}
        for prefix, payer in self.promises:
            require(self._can_read(prefix, payer), "an entry can be read until its deadline")

    def _can_read(self, prefix, tenant):
        length = len(prefix.key) // WIDTH
        points = [Breakpoint(prefix.public_length, scope="global")]
        if length > prefix.public_length:
            points.append(Breakpoint(length))
        contract = self.harness.scheduler.contract
        usage = contract.probe(prefix.key, points, now=self.harness.now, tenant=tenant, namespace=prefix.namespace)
        return usage.cache_read_input_tokens == length

    def _check_event(self, outcome, event):
        if not outcome.usage:
            return
        is_first_token = isinstance(event, Sampled) and len(outcome.output) == 1
        if isinstance(event, Admitted):
            self._check_hit(outcome)
        if is_first_token or isinstance(event, Admitted | Finished):
            self._permit_reads(outcome)
        if is_first_token and outcome.request.id not in self.void:
            self._promise_reads(outcome)

    def _permit_reads(self, outcome):
        """A request may just have renewed the entry that it read, and any of its breakpoints."""
        read = Breakpoint(outcome.usage.cache_read_input_tokens)
        for point in read, *outcome.request.breakpoints:
            prefix = prefix_of(outcome, point.position)
            ttl_s = max(self.permits.get(prefix, Permit()).ttl_s, TTL_S[point.ttl])
            self.permits[prefix] = Permit(ttl_s, self.harness.now + ttl_s)

    def _promise_reads(self, outcome):
        """Its prompt is computed, so what it was billed for writing must be readable for a whole TTL."""
        usage = outcome.usage
        read = usage.cache_read_input_tokens
        written = {"1h": usage.ephemeral_1h_input_tokens, "5m": usage.cache_creation_input_tokens}
        for ttl, num_tokens in written.items():
            if num_tokens:
                lease = prefix_of(outcome, read + num_tokens), outcome.request.tenant
                self.promises[lease] = max(self.promises.get(lease, 0), self.harness.now + TTL_S[ttl])

    def _check_hit(self, outcome):
        read = outcome.usage.cache_read_input_tokens
        if outcome.cached:
            require(self._was_stored(outcome), "a hit is on what the same owner has stored since the last flush")
        if read:
            require(self._may_read(outcome, read), "an entry cannot be read after its deadline")
        may_recompute = (self.faulty_copies and self.tiers) or outcome.request.params.score_from is not None
        if not may_recompute:
            require(outcome.cached >= min(read, len(outcome.prompt) - 1), "what is billed as read is a hit")

    def _was_stored(self, outcome):
        hit = prefix_of(outcome, outcome.cached)
        others = (source for source in reversed(self.sources) if source is not outcome)
        return any(prefix_of(source, outcome.cached) == hit for source in others)

    def _may_read(self, outcome, length):
        """Was the entry alive when this request was queued, or is a request under way that could have written it?"""
        prefix = prefix_of(outcome, length)
        if self.permits.get(prefix, Permit()).deadline > self.submitted_at[outcome.request.id]:
            return True
        under_way = (other for other in self.harness.unfinished.values() if other.usage and other is not outcome)
        return any(prefix_of(other, length) == prefix for other in under_way)


# How often each is taken, relative to the others.
ACTIONS = {
    World.step: 500,
    World.launch: 50,
    World.complete: 50,
    World.submit: 90,
    World.copy: 200,
    World.abort: 12,
    World.fail_a_step: 5,
    World.pass_time: 12,
    World.audit: 20,
    World.release: 2,
    World.flush: 1.5,
    World.restart: 1.5,
}


def simulate(seed, num_steps=1000):
    """A step is one of the actions. Returns the number of forward passes."""
    world = World(random.Random(seed))
    try:
        for _ in range(num_steps):
            world.act()
        return world.finish()
    except Exception as error:
        error.add_note(f"replay with tests.support.simulation.simulate({seed})")
        raise


if __name__ == "__main__":
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    seeds = range(first, first + int(sys.argv[1]) // 1000)
    passes = sum(map(simulate, seeds))
    print(f"{len(seeds) * 1000:,} steps, with {passes:,} forward passes: no invariant was broken")
