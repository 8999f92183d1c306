"""Orders the encoding of the images that a request's hit does not cover. The caller does it, beside the steps.

- A request is admitted only once it has those features. Until then it has no row, and others pass it.
- The encoder takes one image at a time. So the queue for it is here, where tenants take turns and aborts leave it.
- A request that waits never gives up features, so it gets all that it needs however its hit changes meanwhile.
- The features that requests hold are bounded. One request at a time is exempt, so one can always get all of its own.
"""

import itertools
from collections.abc import Callable, Container
from typing import NamedTuple

from radix.invariants import require
from runtime.errors import InvalidRequestError, RadixserveError
from runtime.scheduling.image_features import FeatureStore, Picture
from runtime.scheduling.image_spans import with_features_from
from runtime.scheduling.request import FinishReason, PromptImage
from runtime.scheduling.state import RunningRequest, Ticket

MAX_ORDERED = 2  # the second keeps the encoder busy while the first one's outcome waits for a step to end
MAX_HELD_BYTES = 512 << 20  # the tenants share it


class EncodeOrder(NamedTuple):
    """Its outcome is the image's features, float32 [num_features, hidden size], or a `RadixserveError`."""

    id: int
    image: PromptImage


class _Line:
    """One tenant's requests that wait for the encoder."""

    __slots__ = ("is_turn_of_oldest", "missing")

    def __init__(self) -> None:
        self.missing: dict[Ticket, dict[Picture, None]] = {}  # the oldest first; none is empty
        self.is_turn_of_oldest = True  # the other turns go to the one that lacks the fewest


class EncoderQueue:
    """A request whose image cannot be encoded is ended through the scheduler's `finish`."""

    def __init__(self, finish: Callable[[Ticket, FinishReason, str], None]) -> None:
        self.store = FeatureStore()
        self.max_held_bytes = MAX_HELD_BYTES
        self.num_encoded = 0
        self._finish = finish
        self._lines: dict[str, _Line] = {}  # by tenant, in the order of their turns; none is empty
        self._orders: list[EncodeOrder] = []
        self._ordered: dict[int, tuple[Picture, str]] = {}  # by id, with the name that the order gave it
        self._ids = itertools.count()
        self._exempt: Ticket | None = None  # from the bound, until it has no more use for its features

    def take_orders(self) -> list[EncodeOrder]:
        orders = self._orders
        self._orders = []
        return orders

    def is_in_line(self, ticket: Ticket) -> bool:
        line = self._lines.get(ticket.request.tenant)
        return line is not None and ticket in line.missing

    def hold(self, ticket: Ticket, hit: int) -> bool:
        """Hold the features that a request needs beyond `hit`. If some are missing, it gets in line for them."""
        needed = [self.store.hold(ticket, image) for image in with_features_from(ticket.request.images, hit)]
        missing = {picture: None for picture in needed if not picture.features}
        for picture in self.store.held_by(ticket):
            if not picture.features and picture not in missing:  # its hit has grown
                self.store.release(ticket, picture)
        if missing:
            self._lines.setdefault(ticket.request.tenant, _Line()).missing[ticket] = missing
        else:
            self._leave_line(ticket)
        return not missing

    def order(self, find_hit: Callable[[Ticket], int | None]) -> bool:
        """Order as many images as may be. True if a request has left its line, so that admission must look again.

        `find_hit` gives a request's hit as it is now, or None if that is about to grow.
        """
        has_left = False
        while len(self._ordered) < MAX_ORDERED and (ticket := self._whose_turn()):
            hit = find_hit(ticket)
            if hit is None or self.hold(ticket, hit):
                self._leave_line(ticket)
                has_left = True
            else:
                self._order_next(ticket)
        return has_left

    def encoded(self, id: int, outcome: bytes | RadixserveError) -> None:
        picture, name = self._ordered.pop(id)
        if isinstance(outcome, RadixserveError):
            self.store.fill(picture, b"")
            self._fail(picture, name, outcome)
            return
        self.num_encoded += 1
        self.store.fill(picture, outcome)
        for ticket in filter(self.is_in_line, picture.holders):
            missing = self._lines[ticket.request.tenant].missing[ticket]
            del missing[picture]
            if not missing:
                self._leave_line(ticket)

    def admitted(self, ticket: Ticket, hit: int) -> None:
        """Give a request that starts the features for its steps, and let go of those that its hit has come to cover."""
        if not ticket.request.images:
            return
        needed = {image.digest for image in with_features_from(ticket.request.images, hit)}
        ticket.features = {}
        for picture in self.store.held_by(ticket):
            if picture.key.digest in needed:
                ticket.features[picture.key.digest] = picture.features
            else:
                self.store.release(ticket, picture)
        if not needed:
            self.release(ticket)

    def computed(self, run: RunningRequest) -> None:
        """Call this after each chunk of a prompt."""
        if run.ticket.features and run.computed >= run.ticket.request.images[-1].end:
            self.release(run.ticket)

    def release(self, ticket: Ticket) -> None:
        """It has ended, or has no more use for its features."""
        if not ticket.request.images:
            return
        self._leave_line(ticket)
        for picture in self.store.held_by(ticket):
            self.store.release(ticket, picture)
        ticket.features = {}
        if self._exempt is ticket:
            self._exempt = None

    def check(self, open_tickets: Container[Ticket]) -> None:
        self.store.check()
        in_line = [ticket for line in self._lines.values() for ticket in line.missing]
        known = [*self.store.holders, *in_line, *filter(None, [self._exempt])]
        require(all(ticket in open_tickets for ticket in known), "a request that has ended holds no features")

    def _leave_line(self, ticket: Ticket) -> None:
        tenant = ticket.request.tenant
        if self.is_in_line(ticket):
            del self._lines[tenant].missing[ticket]
            if not self._lines[tenant].missing:
                del self._lines[tenant]

    def _whose_turn(self) -> Ticket | None:
        for tenant, line in self._lines.items():
            tickets = [ticket for ticket, missing in line.missing.items() if _first_unordered(missing)]
            if not tickets:
                continue
            if self._has_room(tenant):
                has_fewest = min(tickets, key=lambda ticket: len(line.missing[ticket]))
                return tickets[0] if line.is_turn_of_oldest else has_fewest
            self._exempt = self._exempt or tickets[0]
            if self._exempt in tickets:
                return self._exempt
        return None

    def _has_room(self, tenant: str) -> bool:
        held_bytes = self.store.held_bytes[tenant]
        if self._exempt and self._exempt.request.tenant == tenant:
            held_bytes -= sum(len(picture.features) for picture in self.store.held_by(self._exempt))
        num_tenants = len(self._lines.keys() | self.store.held_bytes.keys())
        return held_bytes < self.max_held_bytes / num_tenants

    def _order_next(self, ticket: Ticket) -> None:
        tenant = ticket.request.tenant
        line = self._lines[tenant]
        picture = _first_unordered(line.missing[ticket])
        if not picture:
            return
        order = EncodeOrder(next(self._ids), picture.holders[ticket])
        picture.is_ordered = True
        self._orders.append(order)
        self._ordered[order.id] = picture, order.image.name
        line.is_turn_of_oldest = not line.is_turn_of_oldest
        self._lines[tenant] = self._lines.pop(tenant)

    def _fail(self, picture: Picture, name: str, error: RadixserveError) -> None:
        """The error may name the image as the order did. Each request gets it under the name that it gave."""
        reason: FinishReason = "invalid" if isinstance(error, InvalidRequestError) else "error"
        message = str(error)
        for ticket, image in list(picture.holders.items()):
            own_message = message.replace(name, image.name, 1) if name in message else f"{image.name}: {message}"
            self._finish(ticket, reason, own_message)


def _first_unordered(missing: dict[Picture, None]) -> Picture | None:
    return next((picture for picture in missing if not picture.is_ordered), None)
