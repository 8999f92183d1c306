"""Keeps the logprobs of prompt tokens, so that a request that scores its prompt can hit the cache too.

Cached KV gives no logits. But a token's score depends only on the prefix that ends with it, just as its KV does. So
scores have a radix tree of their own, whose slots are columns of a few arrays.

- A score is right wherever the KV is, so this tree need not hear of the other's evictions, tiers or checkpoints.
- It has as many slots as the KV pool, and drops the least recently used. Until a request scores, it does not exist.
- Scores are private to their tenant, even within a public prefix.
"""

from collections.abc import Callable

import numpy as np

from radix.cache import RadixCache
from radix.tokens import WIDTH, Scope, unpack
from runtime.scheduling.image_spans import inputs_of
from runtime.scheduling.request import KEPT_TOP_LOGPROBS, Event, Logprob, Scored
from runtime.scheduling.state import RunningRequest, Ticket
from runtime.scheduling.step import Step, StepResult


class Scores:
    """Reports each request's scores, from the cache and from its steps."""

    def __init__(self, capacity: int, *, report: Callable[[Event], None]) -> None:
        self._capacity = capacity
        self._report = report
        self._cache: ScoreCache | None = None

    @property
    def num_tokens(self) -> int:
        return self._cache.num_tokens if self._cache else 0

    def count_kept(self, ticket: Ticket) -> int:
        return self._cache.count(ticket) if self._cache else 0

    def report_kept(self, ticket: Ticket) -> None:
        """As a request starts: the scores that its admission has counted."""
        if count := ticket.num_kept_scores:
            assert self._cache
            self._report(Scored(ticket.request.id, self._cache.read(ticket, count)))
            ticket.score_from += count
            ticket.num_kept_scores = 0

    def take(self, step: Step, result: StepResult, runs: list[RunningRequest]) -> None:
        for scoring, logprobs in zip(step.scorings, result.scores, strict=True):
            run = runs[scoring.entry]
            if not run.live:
                continue
            if run.ticket.keeps_scores and not run.sequence.flushed:
                self._cache = self._cache or ScoreCache(self._capacity)
                self._cache.keep(run.ticket, logprobs)
            run.ticket.score_from += len(logprobs)
            self._report(Scored(run.ticket.request.id, logprobs))

    def flush(self) -> None:
        self._cache = None


class ScoreCache:
    def __init__(self, capacity: int) -> None:
        self._tree = RadixCache(capacity)
        self._depths = np.zeros(capacity, np.int8)  # how many rows of `_logprobs` a slot has; 0 if it has no score
        self._ranks = np.zeros(capacity, np.int32)
        # A row for the token itself, and one for each alternative. Rows that nobody asks for are never paged in.
        self._logprobs = np.zeros((1 + KEPT_TOP_LOGPROBS, capacity), np.float32)
        self._top_ids = np.zeros((KEPT_TOP_LOGPROBS, capacity), np.int32)

    @property
    def num_tokens(self) -> int:
        return self._tree.capacity - self._tree.stats().free

    def count(self, ticket: Ticket) -> int:
        """For how many tokens in a row, from `ticket.score_from` on, it has all that the request asks."""
        slots = self._tree.peek(ticket.request.prompt, _scope(ticket)).slots[ticket.score_from :]
        lacking = np.flatnonzero(self._depths[slots] <= ticket.num_top)
        return int(lacking[0]) if len(lacking) else len(slots)

    def read(self, ticket: Ticket, count: int) -> list[Logprob]:
        """The scores that `count` has just found."""
        first = ticket.score_from
        key = ticket.request.prompt[: (first + count) * WIDTH]
        slots = self._tree.match_prefix(key, _scope(ticket)).slots[first:]
        own, *top_logprobs = self._logprobs[: 1 + ticket.num_top, slots].tolist()
        top_ids = self._top_ids[: ticket.num_top, slots].tolist()
        rows = [zip(ids, logprobs, strict=True) for ids, logprobs in zip(top_ids, top_logprobs, strict=True)]
        tops = zip(*rows, strict=True) if rows else [()] * count
        tokens = inputs_of(ticket.request.images, unpack(key)[first:], first)
        return list(map(Logprob, tokens.tolist(), own, map(list, tops), self._ranks[slots].tolist()))

    def keep(self, ticket: Ticket, scores: list[Logprob]) -> None:
        """Add the scores of the tokens from `ticket.score_from` on."""
        first = ticket.score_from
        with self._tree.open(ticket.request.prompt[: (first + len(scores)) * WIDTH], _scope(ticket)) as sequence:
            self._depths[sequence.grow()] = 0  # these slots may have been another prefix's
            sequence.commit()
            slots = sequence.slots[first:]
        num_top = len(scores[0].top)
        tops = np.array([score.top for score in scores]).reshape(len(scores), num_top, 2)
        is_deeper = self._depths[slots] <= num_top
        slots = slots[is_deeper]
        self._depths[slots] = 1 + num_top
        self._ranks[slots] = np.array([score.rank for score in scores])[is_deeper]
        self._logprobs[0, slots] = np.array([score.logprob for score in scores])[is_deeper]
        self._top_ids[:num_top, slots], self._logprobs[1 : 1 + num_top, slots] = tops[is_deeper].T


def _scope(ticket: Ticket) -> Scope:
    return Scope(ticket.request.tenant, ticket.request.namespace)
