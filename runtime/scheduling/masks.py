"""Orders the token masks of requests that have a grammar. The caller computes them, beside the steps.

A request is admitted only once it has its first mask, so a grammar that is still compiling holds no row or memory.
After each step it needs a new mask, and one for each token of its draft. It sits out the steps until they have come.
"""

from collections import Counter
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from runtime.drafting.draft import NO_DRAFT, Draft
from runtime.scheduling.state import Ticket, in_turns

# Large grammars take up to seconds to compile. They have a lane of their own, so that small ones never wait for them.
_LARGE_CHARACTERS = 16_384
_MAX_AHEAD = 4  # in one lane of one tenant: the grammars that are compiling, or compiled and not yet admitted
_MAX_COMPILING = 16  # large ones, or small ones, of all tenants together


class FirstMask(NamedTuple):
    """Tenants share no compiled grammar, because the time saved would tell one what another has sent."""

    id: int
    tenant: str
    grammar: str


class NextMask(NamedTuple):
    id: int
    tokens: list[int]  # the output since its last order; each was sampled under one of the last masks
    guess: Draft = NO_DRAFT  # at what follows them
    most_drafted: int = 0


class NoMoreMasks(NamedTuple):
    id: int


class Masked(Struct, frozen=True, array_like=True):
    """The answer to a `FirstMask` or a `NextMask`.

    The draft has the tokens that the grammar forces, and the order's guess as far as the grammar allows it.
    """

    masks: list[bytes]  # for the next token, and then for the one after each token of the draft
    draft: Draft = NO_DRAFT


MaskOrder: TypeAlias = FirstMask | NextMask | NoMoreMasks


class _Lane(NamedTuple):
    tenant: str
    is_large: bool
    has_images: bool  # such a request keeps its place while it waits for the encoder, which others must not wait for


class Masks:
    def __init__(self) -> None:
        self._orders: list[MaskOrder] = []
        self._ordered: set[Ticket] = set()  # those with a `FirstMask`, until their `NoMoreMasks`
        self._ahead: dict[Ticket, FirstMask] = {}  # of those, the ones that have not been admitted yet

    def take_orders(self) -> list[MaskOrder]:
        orders = self._orders
        self._orders = []
        return orders

    def prepare(self, waiting: list[Ticket]) -> None:
        """Order the first masks of these tickets, as far as their lanes have room."""
        ahead = {(order.tenant, order.grammar) for order in self._ahead.values()}
        compiling = {(order.tenant, order.grammar) for ticket, order in self._ahead.items() if ticket.lacks_mask}
        places = {(_lane(ticket), order.grammar) for ticket, order in self._ahead.items()}
        num_ahead = Counter(lane for lane, _ in places)
        num_compiling = Counter(_is_large(grammar) for _, grammar in compiling)

        for ticket in in_turns(waiting):
            if ticket in self._ordered:
                continue
            request = ticket.request
            tenant = request.tenant
            grammar = request.params.grammar
            assert grammar is not None
            if (tenant, grammar) not in ahead:  # otherwise it shares that compilation
                lane = _lane(ticket)
                if num_ahead[lane] >= _MAX_AHEAD or num_compiling[lane.is_large] >= _MAX_COMPILING:
                    continue
                ahead.add((tenant, grammar))
                num_ahead[lane] += 1
                num_compiling[lane.is_large] += 1
            order = FirstMask(request.id, tenant, grammar)
            self._orders.append(order)
            self._ordered.add(ticket)
            self._ahead[ticket] = order

    def admitted(self, ticket: Ticket) -> None:
        self._ahead.pop(ticket, None)

    def sampled(self, ticket: Ticket, tokens: list[int], guess: Draft, most_drafted: int) -> None:
        ticket.masks = []
        self._orders.append(NextMask(ticket.request.id, tokens, guess, most_drafted))

    def finished(self, ticket: Ticket) -> None:
        if ticket in self._ordered:
            self._ordered.remove(ticket)
            self._ahead.pop(ticket, None)
            self._orders.append(NoMoreMasks(ticket.request.id))


def _lane(ticket: Ticket) -> _Lane:
    request = ticket.request
    return _Lane(request.tenant, _is_large(request.params.grammar or ""), bool(request.images))


def _is_large(grammar: str) -> bool:
    return len(grammar) > _LARGE_CHARACTERS
