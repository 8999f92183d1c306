"""Plays the part of the grammars' processes: it answers the scheduler's orders for masks, when it is told to."""

from radix.invariants import require
from runtime.drafting.draft import NO_DRAFT
from runtime.errors import InvalidRequestError
from runtime.scheduling.masks import FirstMask, Masked, NextMask, NoMoreMasks
from tests.support.fake_runner import mask_after


class FakeGrammars:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.outputs = {}  # by request id
        self.unanswered = {}  # the guess of each id, in order
        self.compiled = set()  # the ids that have had a first mask
        self.stuck = set()  # the ids whose grammar takes as long as the test likes

    def due(self):
        """The ids whose mask may be answered now."""
        for order in self.scheduler.masks.take_orders():
            match order:
                case FirstMask():
                    self.outputs[order.id] = []
                    self.unanswered[order.id] = NO_DRAFT
                case NextMask():
                    require(order.id not in self.unanswered, "a request waits for one mask at a time")
                    self.outputs[order.id] += order.tokens
                    self.unanswered[order.id] = order.guess
                case NoMoreMasks():
                    del self.outputs[order.id]
                    self.unanswered.pop(order.id, None)
        return [id for id in self.unanswered if id not in self.stuck]

    def answer(self, id, *, fail=False):
        draft = self.unanswered.pop(id)
        masks = [mask_after(self.outputs[id] + draft.tokens[:length]) for length in range(1 + len(draft.tokens))]
        self.compiled.add(id)
        self.scheduler.masked(id, InvalidRequestError("planted") if fail else Masked(masks, draft))
