"""A small world: the real scheduler, cache, leases and tiers, and random actions of callers and of the hardware.

The fake runner checks every slot that is read, and the harness every event. This adds the promises that span
requests: leases, isolation, fairness and flushes.
Drafts are right, wrong or random, or the real drafter's.
Masks come late or fail, numbers overflow, and tenants flood the queue.
The tiers fail, fill up, hang, crawl, shrink and lose chunks, and the process crashes between any two of their orders.
A broken promise raises an `InvariantError` that names it.
"""

from dataclasses import replace
from typing import NamedTuple

from radix import Breakpoint
from radix.invariants import require
from radix.tiers.copies import Delete, Load, TierSpec
from radix.tokens import unpack
from radix.ttl import TTL_S
from runtime.config import Config
from runtime.scheduling.request import Admitted, Finished, Sampled
from tests.support.drafters import Oracle, draft_with
from tests.support.fake_runner import VOCAB
from tests.support.harness import Harness
from tests.support.simulation.coverage import Coverage
from tests.support.simulation.fairness import Waits, flood
from tests.support.simulation.promises import GRANTED, ON_THE_DEVICE, REWRITTEN, Promises, prefix_of

MODELS = "dense", "recurrent", "window"
TENANTS = "a", "b", "c"
TIER_SIZES = [
    {},
    {},
    {"host": 40},
    {"host": 500},
    {"disk": 150},
    {"disk": 900},
    {"disk": 900},
    {"host": 100, "disk": 5000},
    {"host": 500, "disk": 200},
]
FAULTS = "failures", "damage", "full", "hangs", "slow", "shrinks"  # of the tiers; each world has some of them
SURVIVES = "a settled lease survives"
SCORES_ARE_ITS_OWN = "kept scores are those that the same tenant has stored since the last flush"


class Permit(NamedTuple):
    """The longest that an entry could be alive, going by the bills alone."""

    ttl_s: float = 0
    deadline: float = -1


class World:
    """`rng` makes every choice: a `random.Random`, or hypothesis's stand-in for one.

    With `disk_faults`, the world is sure to have those faults alone, and a disk that keeps the leases in long chunks.
    Its `model` is one of `MODELS`.
    """

    has_drafts = True

    def __init__(self, rng, disk_faults=None, model="dense"):
        self.rng = rng
        self.checkpoint_slots = rng.choice([1, 7, 20]) if model == "recurrent" else 0
        window = 0
        if model == "window":
            window, window_slots = rng.choice([(1, 1), (3, 2), (6, 3), (16, 1), (20, 2)])
            self.checkpoint_slots = window * window_slots
        capacity = rng.choice([64, 96, 160, 400]) + 3 * self.checkpoint_slots
        self.limits = {
            "capacity": capacity,
            "context_length": rng.choice([48, 64]),
            "max_rows": rng.choice([1, 3, 8]),
            "step_tokens": rng.choice([4, 16, 64]),
            "steps_in_flight": rng.choice([1, 2, 3]),
            "pipelined": rng.random() < 0.3,
            "checkpoint_slots": self.checkpoint_slots,
            "window": window,
        }
        self.config = Config(
            min_cacheable_tokens=16,
            max_queued_requests=rng.choice([2, 50]),
            schedule_policy=rng.choice(["lpm", "lpm", "fcfs"]),
            radix_eviction_policy=rng.choice(["lru", "lru", "adaptive"]),
            speculative_num_draft_tokens=rng.choice([0, 1, 4, 15, 15]) if self.has_drafts else 0,
        )
        self.answers = []  # each request's prompt and the output that it must get
        self.oracle = None  # without one, the real drafter runs
        if self.has_drafts and rng.random() < 0.75:
            accuracy = rng.choice([0, 0.6, 0.9, 1])
            self.oracle = Oracle(self.answers, VOCAB, accuracy, (0, 0, 1, 2, 5, 99), seed=rng.randrange(1000))
        self.quotas = {"c": 48 + self.checkpoint_slots}
        sizes = rng.choice(TIER_SIZES)
        chunk_tokens = rng.choice([5, 16, 48])
        self.tiers = [TierSpec(name, size, chunk_tokens, durable=name == "disk") for name, size in sizes.items()]
        self.faults = [fault for fault in FAULTS if rng.random() < 0.35]
        if disk_faults is not None:
            self.tiers = [TierSpec("disk", 900, 48, durable=True)]
            self.limits["step_tokens"] = 64
            self.faults = disk_faults
        self.may_recompute = False  # some fault may have cost leased KV
        self.at_risk = set()  # requests whose writes may fail
        self.exposed = set()  # requests that were under way when a chunk was found lost
        self.impatient = set()  # requests that were under way when a load was given up
        self.texts = [[rng.randrange(VOCAB) for _ in range(40)] for _ in range(3)]
        self.promises = Promises()
        self.permits = {}  # prefix -> its Permit
        self.sources = []  # the requests whose KV may be in the cache
        self.submitted_at = {}
        self.void = set()  # requests whose leases may have been ended
        self.flushed = set()  # requests that have had all their scores before a flush
        self.coverage = Coverage(window)
        self._boot()

    def _boot(self):
        self.harness = Harness(self.config, self.quotas, self.tiers, **self.limits)
        if self.oracle:
            draft_with(self.harness.scheduler, self.oracle)
        self.harness.on_event = self._check_event
        self.harness.on_copy = self._check_copy
        self.harness.on_step = self.coverage.step
        self.harness.on_plan = Waits(self.harness).after_a_plan
        self.flushing = False
        self.is_surprised = False  # the server's idea of its tiers' room and health may be wrong

    @property
    def disk(self):
        return next((tier for tier in self.tiers if tier.durable), None)

    def act(self):
        (action,) = self.rng.choices(list(ACTIONS), list(ACTIONS.values()))
        action(self)

    def finish(self):
        self.harness.drain()
        self.audit()
        self.harness.scheduler.flush()
        self.harness.drain()
        require(self.harness.cache.stats().free == self.limits["capacity"], "a flush frees every slot")
        require(not self.harness.storage.chunks, "a flush deletes every chunk")

    def submit(self):
        rng = self.rng
        if self.has_drafts and rng.random() < 0.3:
            self.follow_up()
        prompt = rng.choice(self.texts)[: rng.choice([0, 5, 16, 17, 32, 33, 40])]
        prompt += [rng.randrange(3) for _ in range(rng.choice([0, 0, 1, 3, 14]))]
        prompt = prompt[:47] or [0]  # it must be shorter than the shortest context, and not empty
        positions = sorted(rng.randrange(len(prompt) + 1) for _ in range(rng.choice([0, 0, 1, 2])))
        if rng.random() < 0.4:
            positions.append(len(prompt))
        num_1h = rng.choice([0, 0, 1, 3])
        num_global = rng.choice([0, 0, 1, 2])
        likely_forks = []
        if self.checkpoint_slots:
            likely_forks = sorted(rng.sample(range(1, len(prompt)), min(rng.choice([0, 1, 3]), len(prompt) - 1)))
        outcome = self.send(
            prompt,
            rng.choice([0, 1, 2, 8, 8, 60]),
            tenant=rng.choice(TENANTS),
            namespace=rng.choice(["", "", "", "salted"]),
            breakpoints=[
                Breakpoint(position, "1h" if i < num_1h else "5m", "global" if i < num_global else "org")
                for i, position in enumerate(positions)
            ],
            checkpoints=likely_forks,
            output_recurs=len(likely_forks) != 1,
            store=rng.random() < 0.9,
            seed=rng.randrange(3),
            stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
            score_from=rng.choice([None] * 6 + [1, 1, 20]),
            top_logprobs=rng.choice([None, 1, 1, 3, 21]),
            grammar=rng.choice([None] * 5 + ["any"]),
        )
        if rng.random() < 0.2:  # the next turn of a conversation
            self.texts[rng.randrange(3)] = (prompt + [logprob.token for logprob in outcome.expected_output])[:40]

    def follow_up(self):
        """Go on from the whole of a recent answer, so as to read all that its drafts have left in the tree."""
        if ended := [outcome for outcome in self.sources[-8:] if outcome.finish and len(outcome.output) > 1]:
            last = self.rng.choice(ended)
            prompt = (last.prompt + last.tokens)[:46]
            owner = {"tenant": last.request.tenant, "namespace": last.request.namespace}
            self.send([*prompt, 1], 8, stop_token_ids=frozenset([0]), **owner)

    def read_a_lease(self):
        if self.promises.deadlines:
            prefix, tenant = self.rng.choice(list(self.promises.deadlines))
            prompt = [*unpack(prefix.key).tolist(), 0]
            if self.has_drafts and self.rng.random() < 0.5:
                self.evict()  # so that drafts also go on from what a tier has kept
            reply = 12 if self.has_drafts else 1
            self.send(prompt, reply, tenant=tenant, namespace=prefix.namespace, breakpoints=prefix.breakpoints)

    def outgrow_a_chunk(self):
        """Leave a settled lease on only the head of a long chunk, which the next request through it replaces."""
        if self.disk:
            prompt = [self.rng.randrange(VOCAB) for _ in range(44)]
            for breakpoints in [], [Breakpoint(16, "1h"), Breakpoint(32)]:
                self.send(prompt, breakpoints=breakpoints)
                self.harness.drain()
            self._note_if_settled()
            self.pass_time(TTL_S["5m"])
            self.send(prompt)

    def send(self, *args, **kwargs):
        outcome = self.harness.submit(*args, **kwargs)
        self.submitted_at[outcome.request.id] = self.harness.now
        self.answers.append(outcome.prompt + [logprob.token for logprob in outcome.expected_output])
        if outcome.request.store:
            self.sources.append(outcome)
        return outcome

    def evict(self):
        """As a flood of other prompts would."""
        self.harness.cache.evict(self.limits["capacity"])

    def step(self):
        self.harness.step()

    def launch(self):
        self.harness.launch()

    def complete(self):
        self.harness.complete()

    def fail_a_step(self):
        self.harness.runner.failures = 1

    def overflow(self):
        self.harness.runner.overflows = 1

    def answer_masks(self):
        due = self.harness.grammars.due()
        some = self.rng.sample(due, self.rng.randint(0, len(due)))
        self.harness.answer_masks(some, fail=self.rng.random() < 0.02)

    def abort(self):
        if unfinished := list(self.harness.unfinished.values()):
            outcome = self.rng.choice(unfinished)
            self.harness.abort(outcome, self.rng.randint(0, len(outcome.output)))

    def copy(self):
        self.harness.order_copies()
        for lane, orders in self.harness.storage.lanes.items():
            for _ in range(self.rng.randint(0, len(orders))):
                deletes = lane == "disk" and isinstance(orders[0], Delete)
                fail = "failures" in self.faults and self.rng.random() < 0.1
                if fail and lane != "load":
                    self._disturb_writes()
                self.harness.copy(lane, fail=fail)
                if deletes:  # the worst moment for one
                    self.rehearse_a_crash()
        self._note_if_settled()

    def survey(self):
        storage = self.harness.storage
        if not storage.is_hung:
            self.harness.order_copies()
            has_no_writes = not storage.lanes["host"] and not storage.lanes["disk"]
            self.harness.survey()
            self.is_surprised &= not has_no_writes

    def fill_or_empty_the_disk(self):
        """Others take some or all of its free room, or give it back."""
        storage = self.harness.storage
        if self.disk and "full" in self.faults:
            used = storage.used("disk")
            storage.sizes["disk"] = min(used + self.rng.choice([0, 0, 40, 100, 10**6]), self.disk.capacity)
            self._disturb_writes()

    def hang_or_wake_the_disk(self):
        storage = self.harness.storage
        if storage.is_hung:
            self.harness.deliver(storage.wake())
        elif self.disk and "hangs" in self.faults:
            storage.hang()
            self._disturb_writes()

    def give_up(self):
        self.harness.deliver(self.harness.storage.give_up())

    def stop_a_slow_load(self):
        storage = self.harness.storage
        if "slow" in self.faults and storage.lanes["load"]:
            self.harness.deliver([storage.stop_a_load(self.rng.choice(storage.lanes["load"]))])

    def outlast_a_hang(self):
        if self.harness.storage.is_hung:
            self.harness.drain()

    def damage(self):
        """Spoil a chunk, which a load will find. A chunk that start-up finds damaged is lost in `restart`."""
        if name := self._choose_a_victim():
            self.harness.storage.spoil(name)

    def pass_time(self, seconds=None):
        self.harness.now += seconds or self.rng.choice([0.5, 0.5, 10, 150, 299.5, 4000])
        self.promises.end(lambda _, deadline: deadline <= self.harness.now)

    def release(self):
        tenant = self.rng.choice(TENANTS)
        self.harness.scheduler.contract.release(tenant)
        self.promises.end(lambda lease, _: lease[1] == tenant)
        self.void |= set(self.harness.unfinished)

    def flush(self):
        self.harness.scheduler.flush()
        self.promises = Promises()
        self.permits = {}
        self.flushing = True
        self.void |= set(self.harness.unfinished)
        self._forget_sources()
        for outcome in self.sources:
            probe = self.harness.scheduler.probe(outcome.request, self.harness.now)
            require(probe.cached_tokens == 0, "nothing can be hit after a flush")

    def rehearse_a_crash(self):
        """Start a second server from the disk as it is now, check it, and go on with the first."""
        if self.disk:
            self._check_a_successor(self.promises.after_a_crash(), power_cut=True)

    def restart(self):
        before = self.harness
        if self.rng.random() < 0.5:  # a clean stop
            before.scheduler.abort_all()
            before.drain()
            self._note_if_settled()
        elif self.flushing:
            before.copy_all()  # the engine answers a flush only when the disk has followed
        self.promises = self.promises.after_a_crash()
        self.may_recompute |= bool(self.disk)  # a lease may have reached the disk ahead of its KV
        if name := self._choose_a_victim():
            write, _ = before.storage.chunks[name]
            before.storage.lose(name)
            self.promises.lose(write.key, write.chunk.start)
        if self.disk and "shrinks" in self.faults:
            self.tiers[-1] = replace(self.disk, capacity=self.rng.choice([30, 150, 900]))
            self.promises.excuse(lambda *_: True)
        self._boot()
        self.harness.now = before.now
        self.harness.num_requests = before.num_requests
        self.coverage.add("restarts")
        if self.disk:
            if "full" in self.faults and self.rng.random() < 0.5:
                self.harness.storage.sizes["disk"] = min(before.storage.used("disk"), self.disk.capacity)
            self.harness.restore(before, power_cut=self.rng.random() < 0.3)
            self.promises.check(self.harness, SURVIVES)
            self.harness.copy_all()  # the deletes that bring it down to its size

    def audit(self):
        self.harness.scheduler.check()
        for tier in self.tiers:
            require(self.harness.storage.used(tier.name) <= tier.capacity, "a tier keeps to its capacity")
        self._excuse_an_overflow()
        self.promises.check(self.harness, "an entry can be read until its deadline")

    def _forget_sources(self):
        self.sources = [outcome for outcome in self.sources if not outcome.finish]
        self.flushed |= {outcome.request.id for outcome in self.sources if outcome.scores == outcome.expected_scores}

    def _check_a_successor(self, promises, *, power_cut):
        if promises.deadlines:
            successor = Harness(self.config, self.quotas, self.tiers, **self.limits)
            successor.restore(self.harness, power_cut=power_cut)
            promises.check(successor, SURVIVES)

    def _choose_a_victim(self):
        names = [name for name in self.harness.storage.chunks if name[0] == "disk"]
        return self.rng.choice(names) if names and "damage" in self.faults else None

    def _disturb_writes(self):
        """Writes may fail from now on, and the server cannot know it before its next survey."""
        self.is_surprised = True
        self.may_recompute = True
        self.at_risk |= set(self.harness.unfinished)
        self.promises.fail_writes()

    def _excuse_an_overflow(self):
        """The device keeps what a tier could not, but only while the leases leave it room for a longest sequence."""
        longest_sequence = self.limits["context_length"] + 7 * self.checkpoint_slots + self.harness.limits.image_slots
        if self.harness.cache.index.pinned > self.limits["capacity"] - longest_sequence:
            self.promises.excuse(lambda _, reason: reason == ON_THE_DEVICE)

    def _note_if_settled(self):
        if self.disk and not self.is_surprised and not self.harness.scheduler.tiers.stats()[-1].pending:
            is_largest = self.disk.capacity > max([self.limits["capacity"]] + [t.capacity for t in self.tiers[:-1]])
            if is_largest:
                self._check_a_successor(self.promises.awaiting_the_disk(), power_cut=False)
            self.promises.settle(with_kv=is_largest)

    def _check_copy(self, order, num_done, is_late):
        self.coverage.copy(order, num_done)
        self._excuse_an_overflow()
        if is_late:  # its request recomputes, but no KV may be lost
            self.impatient |= set(self.harness.unfinished)
        elif isinstance(order, Load) and num_done < len(order.parts):
            self.may_recompute = True
            self.exposed |= set(self.harness.unfinished)
            self.promises.lose(order.key, order.parts[num_done].chunk.start)

    def _check_event(self, outcome, event):
        self.coverage.event(outcome, event)
        self._excuse_an_overflow()
        if not outcome.usage:
            return
        is_first_token = isinstance(event, Sampled) and len(outcome.output) == 1
        if isinstance(event, Admitted):
            self._check_hit(outcome)
            if self.is_surprised:
                self.at_risk.add(outcome.request.id)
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
        is_exposed = outcome.request.id in self.exposed
        is_safe = not is_exposed and outcome.request.id not in self.at_risk
        for ttl, num_tokens in written.items():
            if num_tokens:
                lease = prefix_of(outcome, read + num_tokens), outcome.request.tenant
                self.promises.add(lease, self.harness.now + TTL_S[ttl])
                if not is_exposed:
                    self.promises.keep(lease, GRANTED if is_safe else ON_THE_DEVICE)
        lease = prefix_of(outcome, read), outcome.request.tenant
        has_room = not {"full", "shrinks"} & set(self.faults)
        if lease in self.promises.deadlines and is_safe and has_room and outcome.request.store:
            self.promises.keep(lease, self.promises.kept.get(lease, REWRITTEN))

    def _check_hit(self, outcome):
        read = outcome.usage.cache_read_input_tokens
        if outcome.cached:
            require(self._was_stored(outcome), "a hit is on what the same owner has stored since the last flush")
        if outcome.cached >= (outcome.request.params.score_from or len(outcome.prompt)):
            require(self._was_scored(outcome), SCORES_ARE_ITS_OWN)
        if read:
            require(self._may_read(outcome, read), "an entry cannot be read after its deadline")
        is_kept = (prefix_of(outcome, read), outcome.request.tenant) in self.promises.kept
        must_hit = not self.may_recompute or (is_kept and not self.harness.storage.is_hung)
        if must_hit and outcome.request.id not in self.impatient and outcome.request.params.score_from is None:
            require(outcome.cached >= min(read, len(outcome.prompt) - 1), "what is billed as read is a hit")

    def _was_stored(self, outcome):
        hit = prefix_of(outcome, outcome.cached)
        others = (source for source in reversed(self.sources) if source is not outcome)
        return any(prefix_of(source, outcome.cached) == hit for source in others)

    def _was_scored(self, outcome):
        """Has an earlier request of its own tenant had the score of the token just after its hit?"""
        request = outcome.request
        end = outcome.cached + 1
        return any(
            (source.request.tenant, source.request.namespace) == (request.tenant, request.namespace)
            and source.prompt[:end] == outcome.prompt[:end]
            and source.scores
            and source.request.id not in self.flushed
            for source in self.sources
        )

    def _may_read(self, outcome, length):
        """Was the entry alive when this request was queued, or is a request under way that could have written it?"""
        prefix = prefix_of(outcome, length)
        if self.permits.get(prefix, Permit()).deadline > self.submitted_at[outcome.request.id]:
            return True
        under_way = (other for other in self.harness.unfinished.values() if other.usage and other is not outcome)
        return any(prefix_of(other, length) == prefix for other in under_way)


class WorldWithoutDrafts(World):
    has_drafts = False


# How often each is taken, relative to the others.
ACTIONS = {
    World.step: 500,
    World.launch: 50,
    World.complete: 50,
    World.submit: 90,
    World.read_a_lease: 15,
    World.outgrow_a_chunk: 1.5,
    World.evict: 15,
    World.copy: 200,
    World.answer_masks: 150,
    World.abort: 12,
    World.overflow: 5,
    flood: 1.5,
    World.fail_a_step: 5,
    World.pass_time: 12,
    World.audit: 20,
    World.release: 2,
    World.flush: 1.5,
    World.restart: 2,
    World.rehearse_a_crash: 4,
    World.survey: 30,
    World.fill_or_empty_the_disk: 4,
    World.hang_or_wake_the_disk: 4,
    World.give_up: 20,
    World.stop_a_slow_load: 60,
    World.outlast_a_hang: 3,
    World.damage: 5,
}
