"""Chooses the replay for a trace and a policy, and remembers its results."""

from collections.abc import Iterable
from functools import cached_property
from typing import cast, get_args

from rich.progress import Progress

from radix.cache import auto_policy
from radix.tree.checkpoints import STATES_PER_SEQUENCE
from runtime.analysis.replays.bills import costs
from runtime.analysis.replays.cache_only import block_hits, checkpoint_hits, radix_hits
from runtime.analysis.replays.deployment import Deployment, Routing
from runtime.analysis.replays.log_order import replay_log
from runtime.analysis.replays.logged_server import server_of
from runtime.analysis.replays.lru_curve import LruCurve
from runtime.analysis.replays.timed import Timing, replay_timed
from runtime.analysis.sizes.model_costs import CheckpointShape
from runtime.analysis.traces.item import OnlinePolicy, TraceItem
from runtime.analysis.traces.trace import Trace
from runtime.scheduling.step import MAX_SAVES

MAX_CAPACITY = 2**30

_AFFORDABLE_SLOTS = 2**25  # each takes about 13 bytes of a replay's memory


class Replayer:
    def __init__(self, trace: Trace, shape: CheckpointShape, deployment: Deployment | None, bar: Progress) -> None:
        """With a `deployment`, replays are timed. `bar` shows how far the current one is."""
        self.trace = trace
        self._shape = shape
        self._deployment = deployment
        self._bar = bar
        self._task = bar.add_task("replaying", total=len(trace.items))
        self._results: dict[tuple[int, str, Routing | None], tuple[float, Timing | None]] = {}

    @cached_property
    def curve(self) -> LruCurve:
        return LruCurve(self.trace)

    @property
    def least_capacity(self) -> int:
        """A timed replay refuses a request that does not fit."""
        if not self._deployment:
            return 1
        return (self.trace.longest_sequence + STATES_PER_SEQUENCE * self._shape.slots) * self._deployment.replicas

    def run(self, capacity: int, policy: str, routing: Routing | None = None) -> tuple[float, Timing | None]:
        """The hit rate, and the timing of a timed replay."""
        key = capacity, policy, routing
        if key not in self._results:
            self._results[key] = self._replay(capacity, policy, routing, self._shape)
        return self._results[key]

    def unlimited(self, policy: str, routing: Routing | None = None) -> float:
        """The hit rate with unlimited memory. Neither the order of eviction nor the size of a checkpoint matters."""
        shape = self._shape
        if policy == "belady" and not self.trace.is_exact:
            policy = "lru"
        if self._room_for_all(shape) > _AFFORDABLE_SLOTS:
            shape = CheckpointShape(shape.window or min(shape.slots, 1), shape.window)
        policy = policy.replace("adaptive", "lru")
        # Replicas get no more than this in all, although each may hold the same prefixes again.
        capacity = max(2 * self._room_for_all(shape), 4 * _AFFORDABLE_SLOTS) if routing else MAX_CAPACITY
        return self._replay(min(capacity, MAX_CAPACITY), policy, routing, shape)[0]

    def bills(self, capacity: int) -> dict[str, float]:
        """The bill with each kind of markers, as a share of the bill with none."""
        bills = {"none": 1.0}
        for ttl in "5m", "1h":
            self._bar.reset(self._task, description=f"the bill for {ttl} with {capacity:,} tokens")
            bills[ttl] = self._share(costs(self.trace, capacity, ttl, self._shape))
        return bills

    def _replay(
        self, capacity: int, policy: str, routing: Routing | None, shape: CheckpointShape
    ) -> tuple[float, Timing | None]:
        trace = self.trace
        size = "unlimited memory" if capacity == MAX_CAPACITY else f"{capacity:,} tokens"
        self._bar.reset(self._task, description=f"{policy} with {size}")
        needs_scheduler = self._deployment or (trace.is_exact and policy in get_args(OnlinePolicy))
        if not needs_scheduler:
            return self._in_cache_alone(capacity, policy, shape), None
        online = cast(OnlinePolicy, policy)
        if not routing:  # a router goes by the replicas' sizes, even if they never fill
            capacity = min(capacity, self._room_for_all(shape))
        if self._deployment:
            return replay_timed(trace, capacity, online, self._deployment, self._tick, routing, shape)
        return replay_log(trace, capacity, online, shape, self._tick) / trace.num_tokens, None

    def _in_cache_alone(self, capacity: int, policy: str, shape: CheckpointShape) -> float:
        trace = self.trace
        is_dense_lru = policy == "free-lru" or (policy == "lru" and not shape.slots)
        if is_dense_lru and not trace.is_exact and self.curve.is_exact:
            return self.curve.hits(capacity) / trace.num_tokens
        hits_each = self._hits(capacity, policy, shape)
        # A server computes the last token of a prompt in any case.
        most_each = (item.num_tokens - item.has_replies for item in trace.items)
        return self._share(map(min, hits_each, most_each))

    def _hits(self, capacity: int, policy: str, shape: CheckpointShape) -> Iterable[int]:
        trace = self.trace
        if policy.startswith("block"):
            return block_hits(trace, capacity, int(policy.removeprefix("block")), shape)
        if policy.startswith("grid"):
            return checkpoint_hits(trace, capacity, shape, auto_policy(shape.slots), int(policy.removeprefix("grid")))
        if policy.startswith("free-") or policy == "belady" or not shape.slots:
            return radix_hits(trace, capacity, policy.removeprefix("free-"))
        return checkpoint_hits(trace, capacity, shape, policy)

    def _room_for_all(self, shape: CheckpointShape) -> int:
        """A pool in which the scheduler evicts nothing and refuses no lease. A larger one would only cost memory."""
        trace = self.trace
        tokens = trace.distinct_tokens + sum(item.output_tokens + 1 for item in trace.items)
        num_states = 0 if shape.window else len(trace.visits) + sum(_most_states(each, shape) for each in trace.items)
        room = tokens * (1 + shape.window_slots) + num_states * shape.slots
        adds_markers = self._deployment and self._deployment.markers in ("5m", "1h")
        context_length = trace.longest_sequence
        if adds_markers or any(item.markers for item in trace.items):
            # Leases get half of the pool, and must leave room for a whole context.
            room *= 2
            server = server_of(trace.items)
            context_length = max(context_length, min(server.context_length, _AFFORDABLE_SLOTS) if server else 0)
        return room + context_length + STATES_PER_SEQUENCE * shape.slots

    def _tick(self) -> None:
        self._bar.advance(self._task)

    def _share(self, values: Iterable[float]) -> float:
        """Their sum, over all the prompts' tokens."""
        total = 0.0
        for value in values:
            total += value
            self._tick()
        return total / self.trace.num_tokens


def _most_states(item: TraceItem, shape: CheckpointShape) -> int:
    """The checkpoints in its prompt: where it asks, at markers, at a fork, and on the way through a long one."""
    num_on_the_way = item.num_tokens // max(4 * shape.slots, 1)
    return min(max(len(item.checkpoints), 1) + max(len(item.markers), 2) + 1 + num_on_the_way, MAX_SAVES)
