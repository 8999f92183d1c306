"""One seeded simulation of the real scheduler, cache, leases and tiers, under every fault that they must survive.

    python -m tests.support.simulation STEPS [FIRST_SEED]

Each seed is a small world of its own, and `simulate(seed)` replays it. The fake runner checks every slot that is
read, and the harness every event. This adds the promises that span requests: leases, isolation, flushes and caps.
"""

import random
import sys
from typing import NamedTuple

from radix import Breakpoint, pack
from radix.contract.billing import public_length
from radix.tiers.copies import TierSpec
from radix.ttl import TTL_S
from runtime.config import Config
from runtime.scheduling.request import Admitted, Finished, Sampled
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness

TENANTS = "a", "b", "c"


class Prefix(NamedTuple):
    namespace: str
    tenant: str | None
    public_length: int
    key: bytes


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
        self.permits = {}  # prefix -> (its longest TTL, the time after which it must not be read)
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
        assert self.harness.cache.stats().free == self.limits["capacity"] and not self.harness.storage.chunks
        return self.num_steps + self.harness.num_steps

    def submit(self):
        rng = self.rng
        prompt = rng.choice(self.texts)[: rng.choice([0, 5, 16, 17, 32, 33, 40])]
        prompt = (prompt + [rng.randrange(3) for _ in range(rng.choice([0, 0, 1, 3, 14]))])[:47] or [0]
        positions = sorted(rng.randrange(len(prompt) + 1) for _ in range(rng.choice([0, 0, 1, 2])))
        positions += [len(prompt)] * (rng.random() < 0.4)
        num_1h, num_global = rng.choice([0, 0, 1, 3]), rng.choice([0, 0, 1, 2])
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
        self.promises, self.permits, self.flushing = {}, {}, True
        self.void |= set(self.harness.unfinished)
        self.sources = [outcome for outcome in self.sources if not outcome.finish]
        for outcome in self.sources:
            assert self.harness.scheduler.probe(outcome.request, self.harness.now).cached_tokens == 0

    def restart(self):
        before, clean = self.harness, self.rng.random() < 0.5
        if clean:
            before.scheduler.abort_all()
            before.drain()
        elif self.flushing:
            before.copy_all()  # the engine answers a flush only when the disk has followed
        self._boot()
        self.flushing = False
        self.harness.now, self.harness.num_requests = before.now, before.num_requests
        self.num_steps += before.num_steps
        has_disk = any(tier.durable for tier in self.tiers)
        if has_disk:
            self.harness.scheduler.tiers.restore("disk", self.harness.storage.take_over(before.storage), before.now)
        if not (clean and has_disk and not self.faulty_copies):
            self.promises = {}

    def audit(self):
        scheduler, now = self.harness.scheduler, self.harness.now
        scheduler.check()
        for tier in self.tiers:
            assert self.harness.storage.used(tier.name) <= tier.capacity
        self.promises = {lease: end for lease, end in self.promises.items() if end > now}
        for (namespace, _, public, key), payer in self.promises:
            points = [Breakpoint(public, scope="global"), Breakpoint(len(key) // 4)][: 1 + (len(key) // 4 > public)]
            usage = scheduler.contract.probe(key, points, now=now, tenant=payer, namespace=namespace)
            assert usage.cache_read_input_tokens == len(key) // 4, "a lease was broken"

    def _check_event(self, outcome, event):
        request, usage, now = outcome.request, outcome.usage, self.harness.now
        if not usage:
            return
        read = usage.cache_read_input_tokens
        if isinstance(event, Admitted):
            self._check_hit(outcome, read)
        if isinstance(event, Admitted | Finished) or len(outcome.output) == 1:
            for position, ttl in [(read, "5m")] + [(point.position, point.ttl) for point in request.breakpoints]:
                longest = max(self.permits.get(prefix := prefix_of(outcome, position), (0,))[0], TTL_S[ttl])
                self.permits[prefix] = longest, now + longest
        published = len(outcome.output) == 1 and isinstance(event, Sampled)
        if published and request.id not in self.void:
            ends = {"1h": read + usage.ephemeral_1h_input_tokens, "5m": read + usage.cache_creation_input_tokens}
            for ttl, end in ends.items():
                if end > read:
                    lease = prefix_of(outcome, end), request.tenant
                    self.promises[lease] = max(self.promises.get(lease, 0), now + TTL_S[ttl])

    def _check_hit(self, outcome, read):
        if outcome.cached:
            hit = prefix_of(outcome, outcome.cached)
            others = (source for source in reversed(self.sources) if source is not outcome)
            assert any(prefix_of(source, outcome.cached) == hit for source in others), "a hit on what was never its own"
        if read:
            prefix = prefix_of(outcome, read)
            in_flight = (other for other in self.harness.unfinished.values() if other.usage and other is not outcome)
            assert self.permits.get(prefix, (0, -1))[1] > self.submitted_at[outcome.request.id] or any(
                prefix_of(other, read) == prefix for other in in_flight
            ), "an expired entry was read"
        if not (self.faulty_copies and self.tiers) and outcome.request.params.score_from is None:
            assert outcome.cached >= min(read, len(outcome.prompt) - 1), "a billed read was not a hit"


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
