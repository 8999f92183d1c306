"""A world with templates that rewrite replies, and callers who pause before their next turn, so that prewarms run.

This is a world of its own, so that the seeds of the planted bugs keep their meaning.
"""

from dataclasses import replace

from radix import Breakpoint
from radix.contract.billing import public_length
from radix.invariants import require
from radix.tree.nodes import descendants
from runtime.scheduling.request import Finished
from tests.support.fake_runner import VOCAB
from tests.support.simulation.world import World

_MAX_HISTORY = 44  # with a new message, it must be shorter than the shortest context


class PrewarmWorld(World):
    def _boot(self):
        super()._boot()
        self.next_turns = []  # each is a request that has ended, and its history
        scheduler = self.harness.scheduler
        plan = scheduler.plan

        def checked_plan(now):
            scheduler.contract.expire(now)
            is_idle = not self.harness.unfinished and not self.harness.in_flight
            was_prewarming = scheduler.prewarms.step is not None
            leased = self._leased_on_the_device()
            step = plan(now)
            require(not (step and was_prewarming), "no step is launched behind a prewarm's")
            if step and step is scheduler.prewarms.step:
                require(is_idle, "a prewarm runs only while nothing else does")
                require(self._leased_on_the_device() == leased, "a prewarm leases nothing, and evicts nothing leased")
                require(not len(step.sampled), "a prewarm samples nothing")
            return step

        scheduler.plan = checked_plan

    def act(self):
        if self.rng.random() < 0.9:
            super().act()
        else:
            self.rng.choice([self.fall_idle, self.send_a_next_turn])()

    def fall_idle(self):
        """Let the requests end, and then a few more steps pass."""
        for _ in range(200):
            if not self.harness.unfinished:
                break
            self.harness.copy_all()
            self.harness.answer_masks()
            self.harness.encode()
            self.harness.step()
        self.harness.step(self.rng.randrange(3))
        self.harness.launch()

    def send_a_next_turn(self):
        if self.next_turns:
            outcome, history = self.next_turns.pop(self.rng.randrange(len(self.next_turns)))
            request = outcome.request
            public = public_length(request.breakpoints)
            breakpoints = [Breakpoint(public, "1h", "global")] if 0 < public <= len(history) else []
            self.send([*history, 0], 4, tenant=request.tenant, namespace=request.namespace, breakpoints=breakpoints)

    def rewrite(self, kept, most):
        return (kept + [self.rng.randrange(VOCAB) for _ in range(self.rng.choice([1, 5, 40]))])[:most]

    def _check_event(self, outcome, event):
        super()._check_event(outcome, event)
        if not isinstance(event, Finished) or event.reason not in ("stop", "length") or not outcome.request.store:
            return
        written = outcome.prompt + outcome.tokens
        kept = written[: self.rng.randint(len(outcome.prompt) // 2, len(written))]
        history = self.rewrite(kept, _MAX_HISTORY)
        self.next_turns = [*self.next_turns[-3:], (outcome, history)]
        # It may store nothing public, so it is a source only if it leaves the public prefix as it was.
        public = public_length(outcome.request.breakpoints)
        if history[:public] == written[:public]:
            self.sources.append(replace(outcome, prompt=history, expected_output=[], scores=[]))
        breakpoints = range(16, len(history) + 1, 16) if outcome.request.breakpoints else ()
        self.harness.prewarm(outcome, history, outcome.request.id, breakpoints)

    def _leased_on_the_device(self):
        return sum(node.length for node in descendants(self.harness.cache.index.root) if node.pins and node.slots)
