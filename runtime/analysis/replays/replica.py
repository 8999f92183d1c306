"""A simulated core on a simulated clock. Steps and copies take the time that a `Deployment` gives them."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable

from radix.tiers.copies import Load, Order, TierSpec, Write
from radix.tokens import WIDTH
from runtime.analysis.replays.core import SimulatedCore, SimulatedJob, Tally
from runtime.analysis.replays.deployment import Deployment
from runtime.config import Config
from runtime.scheduling.request import Event
from runtime.scheduling.step import Limits, Step

_MAX_COAST = 256  # steps; leases that expire meanwhile are noticed only afterwards
_CHUNK_TOKENS = 512
_MAX_CHUNKS = 512  # a large tier gets longer chunks than a server would give it, which makes the replay quicker


class SimulatedReplica:
    """A discrete-event simulation. Its agenda is a heap of functions, each to be called at its time."""

    def __init__(
        self,
        deployment: Deployment,
        config: Config,
        limits: Limits,
        tally: Tally,
        on_finish: Callable[[int, float], None],
        observe: Callable[[Event, float], None] | None = None,
    ) -> None:
        sizes = {"host": deployment.host_cache_tokens, "disk": deployment.disk_cache_tokens}
        least_chunk = max(_CHUNK_TOKENS, limits.window_slots)
        tiers = [TierSpec(name, size, max(least_chunk, size // _MAX_CHUNKS)) for name, size in sizes.items() if size]
        self._core = SimulatedCore(config, limits, tally, tiers, observe)
        self.scheduler = self._core.scheduler
        self.served = Counter[str]()  # requests and prompt tokens
        self._deployment = deployment
        self._on_finish = on_finish
        self._tokens_per_s = {"host": deployment.host_tokens_per_s, "disk": deployment.disk_tokens_per_s}
        self._busy_until: dict[tuple[str, type], float] = {}  # a tier does one read and one write at a time
        self._agenda: list[tuple[float, int, Callable[[float], None]]] = []
        self._serials = itertools.count()  # they keep the order of entries with the same time
        self._is_stepping = False

    @property
    def next_time(self) -> float:
        return self._agenda[0][0] if self._agenda else math.inf

    def submit(self, job: SimulatedJob, now: float) -> None:
        self.served.update(requests=1, prompt_tokens=len(job.choices[0].request.prompt) // WIDTH)
        self._core.submit(job, now)
        self._at(now, lambda _: None)  # plan later, so that the requests of one instant are planned together

    def force_prewarms(self, index: int, now: float) -> None:
        if self._core.force_prewarms(index, now):
            self._at(now, lambda _: None)

    def advance(self, until: float) -> None:
        while self.next_time < until:
            self.take_next(until)

    def take_next(self, quiet_until: float) -> None:
        """Let the next thing happen. No request arrives before `quiet_until`, unless one that ends now leads to it."""
        now, _, happen = heapq.heappop(self._agenda)
        happen(now)
        has_finished = self._take_events(now)
        if not self._is_stepping and not has_finished:
            self._coast(now, quiet_until)
        if not self._is_stepping and (step := self.scheduler.plan(now)):
            self._run(step, now)
        for order in self.scheduler.tiers.take_orders():
            self._copy(order, now)
        self._take_events(now)

    def _at(self, time: float, happen: Callable[[float], None]) -> None:
        heapq.heappush(self._agenda, (time, next(self._serials), happen))

    def _take_events(self, now: float) -> bool:
        """Returns whether a job has finished."""
        finished = self._core.take_events(now)
        for index in finished:
            self._on_finish(index, now)
        return bool(finished)

    def _coast(self, now: float, until: float) -> None:
        """Take at once all the decode steps that end before anything else can happen."""

        def resume(_: float) -> None:
            self._is_stepping = False

        step_s = self._core.decode_s(self.scheduler.num_running, self._deployment.step_s)
        quiet_s = min(until, self.next_time) - now
        num_steps = self._core.coast(int(min(quiet_s / step_s, _MAX_COAST)))
        if num_steps:
            self._is_stepping = True
            self._at(now + num_steps * step_s, resume)

    def _run(self, step: Step, now: float) -> None:
        def complete(now: float) -> None:
            self._is_stepping = False
            self._core.complete(step, now)

        self._is_stepping = True
        num_tokens = len(step.tokens)
        if num_tokens == len(step.rows):  # a step with a chunk of a prompt has no drafts
            self._at(now + self._core.decode_s(num_tokens, self._deployment.step_s), complete)
        else:
            self._at(now + self._deployment.step_s(num_tokens), complete)

    def _copy(self, order: Order, now: float) -> None:
        parts = []  # the tier and the tokens of each
        if isinstance(order, Load):
            parts = [(part.chunk.tier, part.end - part.start) for part in order.parts]
        elif isinstance(order, Write):
            parts = [(order.chunk.tier, len(order.slots))]
        seconds = [tokens / self._tokens_per_s[tier] for tier, tokens in parts]
        end = now
        for (tier, _), part_s in zip(parts, seconds, strict=True):
            lane = tier, type(order)
            end = max(end, self._busy_until.get(lane, end)) + part_s
            self._busy_until[lane] = end
        self._at(end, lambda now: self.scheduler.copied(order, len(parts) or 1, seconds, now))
