"""Random traffic on a virtual clock: every bill is checked against a naive contract, and every promise directly."""

import copy
from dataclasses import replace
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from radix import Breakpoint, PromptCache, RadixCache, Scope
from tests.support.contract_oracle import BLOCK, SECONDS, Bill, Oracle

# Prompts are made of few pieces, so that they share prefixes. Two pieces part ways in the middle of a block.
PIECES = [(1,) * 16, (1,) * 9 + (2,) * 15, (3,) * 32]
MAX_PIECES = 5
LONGEST = MAX_PIECES * 32
TENANTS = ["a", "b", "c"]


class Request(NamedTuple):
    tokens: tuple[int, ...]
    breakpoints: tuple[Breakpoint, ...]
    tenant: str
    namespace: str

    def on(self, method, now):
        return method(self.tokens, self.breakpoints, tenant=self.tenant, namespace=self.namespace, now=now)

    def scope(self, oracle):
        ends = [oracle.position(point, self.tokens) for point in self.breakpoints if point.scope == "global"]
        return Scope(self.tenant, self.namespace, max((end for end in ends if end >= oracle.min_tokens), default=0))


def draw_request(random, earlier):
    """A new request, or more often an earlier one with one thing changed, as real traffic is."""
    ends, tokens = [], ()
    for _ in range(random.randint(1, MAX_PIECES)):
        tokens += random.choices(PIECES, [4, 1, 1])[0]
        ends.append(len(tokens))
    if not earlier or random.random() < 0.2:
        return Request(tokens, draw_breakpoints(random, ends), random.choice(TENANTS), "")

    request = random.choice(earlier[-6:])
    positions = [point.position for point in request.breakpoints]
    longer = (request.tokens + tokens[: ends[0]])[:LONGEST]
    moved = [replace(point, position=len(longer)) for point in request.breakpoints[-1:]]
    return random.choice(
        [
            request,
            request._replace(tenant=random.choice(TENANTS)),
            request._replace(tenant=random.choice(TENANTS), namespace=random.choice(["", "", "beta"])),
            request._replace(tokens=longer, breakpoints=(*request.breakpoints[:-1], *moved)),
            request._replace(breakpoints=request.breakpoints[1:]),
            request._replace(breakpoints=draw_breakpoints(random, positions)),
            request._replace(breakpoints=draw_breakpoints(random, range(len(request.tokens) + 1))),
        ]
    )


def draw_breakpoints(random, places):
    positions = sorted(random.sample(places, min(len(places), random.choice([0, 1, 1, 2, 2, 3, 3, 4]))))
    num_1h, num_global = (random.choice([0, 0, 1, 1, 2, 4]) for _ in range(2))
    window = random.choice([LONGEST, LONGEST, LONGEST, 20])
    return tuple(
        Breakpoint(
            end, "1h" if index < num_1h else "5m", "global" if index < num_global else "org", max(end - window, 0)
        )
        for index, end in enumerate(positions)
    )


def buckets(usage):
    written = usage.ephemeral_1h_input_tokens, usage.ephemeral_5m_input_tokens
    return Bill(usage.cache_read_input_tokens, *written, usage.input_tokens)


seeded = st.randoms(use_true_random=True)


class ContractMachine(RuleBasedStateMachine):
    checkpoint_slots = 0
    window = 0

    @initialize(
        budget=st.sampled_from([1600, 320, 160, 72]),
        quotas=st.sampled_from([{}, {"a": 64}, {"a": 96, "b": 40, "c": 0}]),
        min_tokens=st.sampled_from([16, 30]),
    )
    def start(self, budget, quotas, min_tokens):
        shape = {"checkpoint_slots": self.checkpoint_slots, "window": self.window}
        for_states = (3 if self.window else 1) * self.checkpoint_slots
        self.cache = RadixCache(budget + LONGEST + for_states, **shape)  # the least that the budget allows
        self.contract = PromptCache(self.cache, min_cacheable_tokens=min_tokens, budget_tokens=budget, quotas=quotas)
        self.oracle = Oracle(min_tokens=min_tokens, budget=budget, quotas=quotas, **shape)
        self.now = 0
        self.sent = []
        self.promises = []  # (request, tokens written, deadline), from the bills alone
        self.noise = 100

    @rule(random=seeded, pauses=st.lists(st.sampled_from([0, 1, 100, 200, 1700]), min_size=2, max_size=6))
    def send(self, random, pauses):
        for pause in pauses:
            self.now += pause
            self.bill(draw_request(random, self.sent))

    def bill(self, request):
        quoted = request.on(self.contract.probe, self.now)
        hit = self.cache.peek(request.tokens, request.scope(self.oracle)).length
        usage = request.on(self.contract.bill, self.now)  # raises if leases have left it no room
        bill = buckets(usage)

        assert bill == request.on(self.oracle.bill, self.now), request
        assert self.oracle.refused == bool({"over_budget", "over_quota"} & set(usage.shortfalls))
        assert usage == quoted
        assert min(bill) >= 0 and sum(bill) == len(request.tokens)
        assert hit >= bill.read
        self.sent.append(request)
        if bill.written_1h:
            self.promises.append((request, bill.read + bill.written_1h, self.now + SECONDS["1h"]))
        if bill.written_5m:
            self.promises.append((request, sum(bill) - bill.plain, self.now + SECONDS["5m"]))
        self.leases_are_the_oracles()

    @precondition(lambda self: self.oracle.deadlines)
    @rule(random=seeded, offset=st.sampled_from([-1, 0]))
    def wait_for_a_deadline(self, random, offset):
        deadlines = sorted(self.oracle.deadlines.values())
        self.now = max(self.now, random.choice(deadlines[:3]) + offset)

    @rule(evict=st.booleans())
    def press(self, evict):
        if evict:
            self.cache.evict(self.cache.capacity)
            return
        for _ in range(self.cache.capacity // LONGEST + 1):
            self.noise += 1
            self.contract.bill([self.noise] * LONGEST, tenant="flood", now=self.now)

    @rule(tenant=st.sampled_from([*TENANTS, None]))
    def release_or_flush(self, tenant):
        if tenant:
            self.contract.release(tenant)
            self.oracle.release(tenant)
        else:
            self.contract.flush()
            self.oracle.flush()
            assert self.cache.stats().free == self.cache.capacity
        self.promises = [promise for promise in self.promises if tenant not in (None, promise[0].tenant)]

    @invariant()
    def leases_are_the_oracles(self):
        self.contract.expire(self.now)
        self.oracle.expire(self.now)
        assert self.cache.stats().leased == self.oracle.leased_slots() <= self.oracle.budget

    @invariant()
    def what_was_written_is_kept_and_read_until_its_deadline(self):
        self.contract.check()
        self.promises = [promise for promise in self.promises if self.now < promise[2]]
        for request, written, _ in self.promises:
            assert self.cache.peek(request.tokens, request.scope(self.oracle)).length >= written
            assert request.on(self.contract.probe, self.now).cache_read_input_tokens >= written

    @invariant()
    def inner_entries_are_the_oracles(self):
        """A deeper entry hides these from most bills and from the count of leased tokens."""
        for request in self.sent[-6:]:
            for count in range(1, len(request.breakpoints)):
                inner = request._replace(breakpoints=request.breakpoints[:count])
                expected = inner.on(copy.copy(self.oracle).bill, self.now)
                assert buckets(inner.on(self.contract.probe, self.now)) == expected, inner

    def teardown(self):
        if sent := getattr(self, "sent", None):
            later = self.now + SECONDS["1h"]
            assert not any(request.on(self.contract.probe, later).cache_read_input_tokens for request in sent)
            assert self.cache.stats().leased == 0


class CheckpointContractMachine(ContractMachine):
    checkpoint_slots = 11


class WindowContractMachine(ContractMachine):
    checkpoint_slots = 40
    window = 20


TestContract = pytest.mark.slow(ContractMachine.TestCase)
TestContract.settings = settings(stateful_step_count=30, phases=[Phase.generate])  # seeds do not shrink
TestContractWithCheckpoints = pytest.mark.slow(CheckpointContractMachine.TestCase)
TestContractWithCheckpoints.settings = TestContract.settings
TestContractWithWindows = pytest.mark.slow(WindowContractMachine.TestCase)
TestContractWithWindows.settings = TestContract.settings


@pytest.mark.slow
@settings(max_examples=50)
@given(seeded, st.sampled_from([{}, {"checkpoint_slots": 11}, {"checkpoint_slots": 40, "window": 20}]))
def test_one_tenants_private_traffic_never_changes_anothers_hits_or_bills(random, shape):
    caches = [RadixCache(100_000, **shape) for _ in range(2)]
    busy, quiet = (PromptCache(cache, min_cacheable_tokens=BLOCK) for cache in caches)
    oracle = Oracle(min_tokens=BLOCK, budget=50_000, quotas={}, **shape)
    sent, now = [], 0
    for _ in range(40):
        now += random.choice([0, 0, 100, 250])
        sent.append(request := draw_request(random, sent))
        scope = request.scope(oracle)
        seen = busy.cache.peek(request.tokens, scope).length, request.on(busy.bill, now)
        if request.tenant != "a" or scope.public_length:
            unseen = quiet.cache.peek(request.tokens, scope).length, request.on(quiet.bill, now)
            assert seen == unseen
    assert busy.cache.evicted_tokens == 0
