"""A RadixCache with checkpoints against a naive model: one dict of cached tokens, and one of checkpoints.

The model does not predict which checkpoint goes. It looks at what went, and checks that this was allowed.
"""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from radix import CacheFullError, RadixCache, Scope
from radix.tree.checkpoints import hook_of
from radix.tree.nodes import descendants, path_to
from tests.radix.test_cache_model import prefixes, scopes

CAPACITY = 36
SIZE = 3

tokens = st.lists(st.integers(0, 1), max_size=8)
indices = st.integers(0, 9)


class Open:
    """What the model knows of an open sequence."""

    def __init__(self, path):
        self.path = path  # its prefixes in the tree
        self.source = path[-1] if path else None
        self.tail = []
        self.pending = {}  # by position: the slots of a checkpoint


class CheckpointMachine(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(["lru", "adaptive"]))
    def start(self, policy):
        self.cache = RadixCache(CAPACITY, policy, checkpoint_slots=SIZE)
        self.slots = {}  # this and the next are by prefix
        self.checkpoints = {}
        self.open = {}

    def hit(self, scope, tokens):
        path = prefixes(scope, tokens)
        return path[: max((len(prefix) - 1 for prefix in path if prefix in self.checkpoints), default=0)]

    def held(self):
        return {prefix for each in self.open.values() for prefix in each.path}

    def sources(self):
        return {each.source for each in self.open.values()} - {None}

    def num_in_use(self):
        own = sum(len(each.tail) + SIZE * len(each.pending) for each in self.open.values())
        return own + len(self.held()) + SIZE * len(self.sources())

    def take(self, count, action):
        """Returns the slots, or None if there are too few."""
        if count > CAPACITY - self.num_in_use():
            with pytest.raises(CacheFullError):
                action()
            return None
        slots = action().tolist()
        assert len(slots) == count
        self.follow_evictions()
        return slots

    def follow_evictions(self):
        slots, checkpoints = set(), set()
        for node in descendants(self.cache.index.root):
            key = b"".join(each.key for each in path_to(hook_of(node)))
            path = prefixes(Scope(node.tenant, node.namespace), memoryview(key).cast("i").tolist())
            (checkpoints if node.is_checkpoint else slots).update(path[-1:] if node.is_checkpoint else path)
        assert slots >= self.held() and checkpoints >= self.sources()
        if checkpoints < set(self.checkpoints):
            # Only the KV of the last to go may be left over. What was useless before has gone first.
            useful = {prefix[:end] for prefix in self.checkpoints for end in range(2, len(prefix) + 1)}
            assert slots <= useful | self.held()
        self.slots = {prefix: self.slots[prefix] for prefix in slots}
        self.checkpoints = {prefix: self.checkpoints[prefix] for prefix in checkpoints}

    def pick(self, index):
        return list(self.open.items())[index % len(self.open)]

    @rule(scope=scopes, tokens=tokens, max_hit=st.none() | st.integers(0, 8))
    def open_one(self, scope, tokens, max_hit):
        path = self.hit(scope, tokens[:max_hit])
        sequence = self.cache.open(tokens, scope, max_hit=max_hit)
        assert sequence.hit == len(path)
        assert sequence.resumes_from.tolist() == (self.checkpoints[path[-1]] if path else [])
        matched = [prefix for prefix in prefixes(scope, tokens) if prefix in self.slots]
        parts = matched and len(matched) < len(tokens) and any(other[:-1] == matched[-1] for other in self.slots)
        assert sequence.fork == (len(matched) if parts and len(matched) > len(path) else 0)
        self.open[sequence] = Open(path)

    @rule(scope=scopes, tokens=tokens, positions=st.sets(st.integers(1, 8), max_size=2))
    def whole_request(self, scope, tokens, positions):
        self.open_one(scope, tokens, None)
        self.grow(-1, len(tokens) - len(self.pick(-1)[0]), [])
        for position in sorted(positions):
            self.checkpoint(-1, position)
        self.commit(-1, 0)
        self.close(-1)

    @precondition(lambda self: self.open)
    @rule(index=indices, count=st.integers(0, 8), generated=tokens)
    def grow(self, index, count, generated):
        sequence, model = self.pick(index)
        sequence.tokens.extend(generated)
        model.tail += self.take(count, lambda: sequence.grow(count)) or []

    @precondition(lambda self: self.open)
    @rule(index=indices, position=st.integers(1, 10))
    def checkpoint(self, index, position):
        sequence, model = self.pick(index)
        if position <= sequence.hit:
            with pytest.raises(ValueError, match="too late"):
                sequence.checkpoint(position)
        elif position in model.pending:
            assert sequence.checkpoint(position).tolist() == model.pending[position]
        elif slots := self.take(SIZE, lambda: sequence.checkpoint(position)):
            model.pending[position] = slots

    @precondition(lambda self: self.open)
    @rule(index=indices, short=st.integers(0, 2))
    def commit(self, index, short):
        sequence, model = self.pick(index)
        length = max(min(len(sequence), len(sequence.tokens)) - short, 0)
        sequence.commit(length)
        path = prefixes(sequence.scope, sequence.tokens[:length])
        for prefix in path[len(model.path) :]:
            self.slots.setdefault(prefix, model.tail.pop(0))
            model.path.append(prefix)
        for position in [position for position in model.pending if position <= length]:
            self.checkpoints.setdefault(path[position - 1], model.pending.pop(position))

    @precondition(lambda self: self.open)
    @rule(index=indices)
    def close(self, index):
        sequence, _ = self.pick(index)
        sequence.close()
        del self.open[sequence]

    @rule(count=st.integers(0, 6))
    def evict(self, count):
        evictable = self.cache.stats().evictable
        assert min(count, evictable) <= self.cache.evict(count) < count + SIZE
        self.follow_evictions()

    @invariant()
    def agrees_with_the_model(self):
        self.cache.check()
        for scope, *tokens in self.slots:
            path = self.hit(scope, tokens)
            assert self.cache.peek(tokens, scope).slots.tolist() == [self.slots[prefix] for prefix in path]
        for sequence, model in self.open.items():
            assert sequence.slots.tolist() == [self.slots[prefix] for prefix in model.path] + model.tail
        in_use = self.num_in_use()
        evictable = len(set(self.slots) - self.held()) + SIZE * len(set(self.checkpoints) - self.sources())
        assert self.cache.stats() == (CAPACITY, CAPACITY - evictable - in_use, evictable, 0, in_use)


TestCheckpoints = pytest.mark.slow(CheckpointMachine.TestCase)
TestCheckpoints.settings = settings(stateful_step_count=60)
