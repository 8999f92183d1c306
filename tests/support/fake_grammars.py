"""Plays the part of the grammars' processes: it answers the scheduler's orders for masks, when it is told to."""

from radix.invariants import require
from runtime.errors import InvalidRequestError
from runtime.scheduling.masks import FirstMask, NextMask, NoMoreMasks
from tests.support.fake_runner import mask_after


class FakeGrammars:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.outputs = {}  # by request id
        self.unanswered = {}  # the ids, in order
        self.compiled = set()  # the ids that have had a first mask
        self.stuck = set()  # the ids whose grammar takes as long as the test likes

    def due(self):
        """The ids whose mask may be answered now."""
        for order in self.scheduler.masks.take_orders():
            match order:
                case FirstMask():
                    self.outputs[order.id] = []
                    self.unanswered[order.id] = None
                case NextMask():
                    require(order.id not in self.unanswered, "a request waits for one mask at a time")
                    self.outputs[order.id].append(order.token)
                    self.unanswered[order.id] = None
                case NoMoreMasks():
                    del self.outputs[order.id]
                    self.unanswered.pop(order.id, None)
        return [id for id in self.unanswered if id not in self.stuck]

    def answer(self, id, *, fail=False):
        del self.unanswered[id]
        self.compiled.add(id)
        self.scheduler.masked(id, InvalidRequestError("planted") if fail else mask_after(self.outputs[id]))
