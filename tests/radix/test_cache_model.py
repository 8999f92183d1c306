"""RadixCache against a naive model: a dict with one item for each cached token."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from radix import CacheFullError, RadixCache, Scope

CAPACITY = 24

tokens = st.lists(st.integers(0, 2), max_size=9)
scopes = st.sampled_from([Scope("a"), Scope("a"), Scope("b"), Scope("a", "other")])


def prefixes(scope, tokens):
    return [(scope, *tokens[:length]) for length in range(1, len(tokens) + 1)]


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = RadixCache(CAPACITY)
        self.slots = {}  # by prefix
        self.used = {}
        self.clock = 0
        self.held = {}  # by open sequence: its prefixes in the tree
        self.tails = {}

    def longest(self, scope, tokens):
        return [prefix for prefix in prefixes(scope, tokens) if prefix in self.slots]

    def touch(self, path):
        self.clock += 1
        self.used.update(dict.fromkeys(path, self.clock))

    def evictable(self):
        return set(self.slots) - {prefix for path in self.held.values() for prefix in path}

    def free(self):
        return CAPACITY - len(self.slots) - sum(map(len, self.tails.values()))

    def forget(self, count):
        for _ in range(count):
            leaves = self.evictable() - {prefix[:-1] for prefix in self.slots}
            del self.slots[min(leaves, key=self.used.get)]

    @rule(scope=scopes, tokens=tokens, touch=st.booleans())
    def match(self, scope, tokens, touch):
        path = self.longest(scope, tokens)
        match = (self.cache.match_prefix if touch else self.cache.peek)(tokens, scope)
        assert (match.length, match.slots.tolist()) == (len(path), [self.slots[prefix] for prefix in path])
        if touch:
            self.touch(path)

    @rule(scope=scopes, tokens=tokens, max_hit=st.none() | st.integers(0, 8))
    def open(self, scope, tokens, max_hit):
        path = self.longest(scope, tokens)[:max_hit]
        sequence = self.cache.open(tokens, scope, max_hit=max_hit)
        assert sequence.hit == len(path)
        self.touch(path)
        self.held[sequence], self.tails[sequence] = path, []

    @rule(scope=scopes, tokens=tokens)
    def whole_request(self, scope, tokens):
        self.open(scope, tokens, None)
        self.grow(-1, len(tokens) - len(self.pick(-1)), [])
        self.commit(-1, 0)
        self.close(-1)

    def pick(self, index):
        return list(self.held)[index % len(self.held)]

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 9), count=st.integers(0, 9), generated=tokens)
    def grow(self, index, count, generated):
        sequence = self.pick(index)
        sequence.tokens.extend(generated)
        if count > self.free() + len(self.evictable()):
            with pytest.raises(CacheFullError):
                sequence.grow(count)
        else:
            self.forget(max(count - self.free(), 0))
            self.tails[sequence] += sequence.grow(count).tolist()

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 9), short=st.integers(0, 2))
    def commit(self, index, short):
        sequence = self.pick(index)
        length = max(min(len(sequence), len(sequence.tokens)) - short, 0)
        before = len(self.held[sequence])
        sequence.commit(length)
        if length > before:
            path = self.held[sequence] = prefixes(sequence.scope, sequence.tokens[:length])
            for prefix in path[before:]:
                self.slots.setdefault(prefix, self.tails[sequence].pop(0))
            self.touch(path)

    @precondition(lambda self: self.held)
    @rule(index=st.integers(0, 9))
    def close(self, index):
        sequence = self.pick(index)
        sequence.close()
        self.touch(self.held.pop(sequence))
        del self.tails[sequence]

    @rule(count=st.integers(0, 6))
    def evict(self, count):
        expected = min(count, len(self.evictable()))
        assert self.cache.evict(count) == expected
        self.forget(expected)

    @invariant()
    def agrees_with_the_model(self):
        self.cache.check()
        for (scope, *tokens), slot in self.slots.items():
            assert self.cache.peek(tokens, scope).slots.tolist()[len(tokens) - 1 :] == [slot]
        for sequence, path in self.held.items():
            assert sequence.slots.tolist() == [self.slots[prefix] for prefix in path] + self.tails[sequence]
        evictable = len(self.evictable())
        assert self.cache.stats() == (CAPACITY, self.free(), evictable, 0, CAPACITY - self.free() - evictable)


TestCache = pytest.mark.slow(CacheMachine.TestCase)
TestCache.settings = settings(stateful_step_count=60)
