"""Counts what happens in a world, to show that a long run has really met each feature and each fault."""

from collections import Counter, defaultdict

from radix.tiers.copies import Load, Write
from runtime.scheduling.request import Admitted, Finished, Sampled

ALL_AT_ONCE = "requests with a lease read from a tier, and drafts kept and rejected"

# In the order of the summary.
NAMES = (
    "forward passes",
    "requests admitted",
    "hits",
    "hits loaded from a tier",
    "resumes from a checkpoint",
    "recurrent states saved",
    "recurrent states rolled back",
    "entries beyond the first window",
    "requests billed for a write",
    "requests billed for a read",
    "drafted tokens kept",
    "drafted tokens rejected",
    ALL_AT_ONCE,
    "images encoded",
    "tokens prewarmed",
    "retractions",
    "requests ended by a fault",
    "failed or late loads",
    "failed writes",
    "restarts",
)


class Coverage:
    def __init__(self, window):
        self.counts = Counter()
        self._window = window
        self._drafted = defaultdict(int)  # this and the next by request id
        self._kept = defaultdict(int)

    def add(self, name, count=1):
        assert name in NAMES
        self.counts[name] += int(count)

    def step(self, step, is_prewarm):
        self.add("forward passes")
        self.add("resumes from a checkpoint", sum(each.resumes_from is not None for each in step.bindings))
        self.add("recurrent states saved", len(step.saves))
        self.add("recurrent states rolled back", len(step.rollbacks))
        if self._window:
            self.add("entries beyond the first window", sum(start > self._window for start in step.starts.tolist()))
        if is_prewarm:
            self.add("tokens prewarmed", len(step.tokens))

    def event(self, outcome, event):
        match event:
            case Admitted():
                self.add("requests admitted")
                self.add("hits", event.cached_tokens > 0)
                self.add("hits loaded from a tier", bool(event.loaded_tokens))
                self.add("requests billed for a write", event.usage.cache_creation_input_tokens > 0)
                self.add("requests billed for a read", event.usage.cache_read_input_tokens > 0)
            case Sampled():
                self._drafted[event.id] += event.num_drafted
                self._kept[event.id] += event.is_gained
            case Finished():
                kept = self._kept.pop(event.id, 0)
                rejected = self._drafted.pop(event.id, 0) - kept
                self.add("drafted tokens kept", kept)
                self.add("drafted tokens rejected", rejected)
                if kept and rejected and outcome.loaded and outcome.usage.cache_read_input_tokens:
                    self.add(ALL_AT_ONCE)
                self.add("retractions", event.num_retractions)
                self.add("requests ended by a fault", event.reason in ("error", "non_finite"))

    def copy(self, order, num_done):
        if isinstance(order, Load):
            self.add("failed or late loads", num_done < len(order.parts))
        elif isinstance(order, Write):
            self.add("failed writes", not num_done)
