"""A *case* is one call of the back end on random data. Here is how any case is checked and timed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from bench.gpu.card import Card, Figures, Work
from bench.gpu.launches import Launch


class Case(ABC):
    @abstractmethod
    def run(self) -> Tensor:
        """Launch the kernels. This must not wait for the card, and must work on the `meta` device."""

    @abstractmethod
    def check(self) -> float:
        """Run, and return the largest error against the torch reference. It raises if that is too large."""

    @abstractmethod
    def work(self) -> dict[str, Work]:
        """By kernel. One that is left out needs only to read or write each of its tensors once."""


class Peer(NamedTuple):
    """Someone else's kernels on the data of a case."""

    run: Callable[[], object]
    error: float  # against the same reference
    stands_for: tuple[str, ...]  # those of our kernels that do the same job


MakeCase: TypeAlias = Callable[..., Case]  # takes the card. Keywords may still change its sizes
MakePeer: TypeAlias = Callable[[Card, Any], Peer]  # takes a case of the kind that it knows


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def compare(actual: Tensor, expected: Tensor, tolerance: float = 0.02) -> float:
    """The largest error of any token, as a share of its norm. NaN fails too."""
    require(actual.shape == expected.shape, f"a result has the shape {actual.shape} instead of {expected.shape}")
    expected = expected.float().flatten(1)
    differences = actual.float().flatten(1) - expected
    error = float((differences.norm(dim=1) / expected.norm(dim=1)).max())
    require(error < tolerance, f"a token differs from the reference by {error:.2g} of its norm")
    return error


def launch_cases(makers: Sequence[MakeCase], card: Card) -> None:
    for make in makers:
        make(card).run()


def check_cases(makers: Sequence[MakeCase], card: Card) -> Figures:
    errors = []
    for make in makers:
        errors.append(make(card).check())
        torch.cuda.empty_cache()  # for the checks that run beside this one
    return {"error": max(errors)}


def time_case(make: MakeCase, card: Card) -> Figures:
    """The whole call, and then each of its kernels alone, beside their limits."""
    cases = [make(card) for _ in range(card.num_copies)]
    error = cases[0].check()
    time_us = card.microseconds([case.run for case in cases])
    recordings = [_record(card, case) for case in cases]

    tensor_bytes: dict[str, int] = {}
    for launch in recordings[0]:
        tensor_bytes[launch.name] = tensor_bytes.get(launch.name, 0) + launch.tensor_bytes
    work = {name: Work(num_bytes) for name, num_bytes in tensor_bytes.items()} | cases[0].work()

    kernels = {}
    for name in tensor_bytes:
        alone_us = _time_only(card, recordings, (name,))
        kernels[name] = {"us": alone_us, "of_limit": card.limit_us(work[name]) / alone_us}
    limit_us = sum(map(card.limit_us, work.values()))
    return {"error": error, "us": time_us, "of_limit": limit_us / time_us, "kernels": kernels}


def time_beside_peer(make: MakeCase, make_peer: MakePeer, card: Card) -> Figures:
    cases = [make(card) for _ in range(card.num_copies)]
    peers = [make_peer(card, case) for case in cases]
    peer_us = card.microseconds([peer.run for peer in peers])
    own_us = _time_only(card, [_record(card, case) for case in cases], peers[0].stands_for)
    return {"peer_error": peers[0].error, "us": own_us, "peer_us": peer_us, "speedup": peer_us / own_us}


def _record(card: Card, case: Case) -> list[Launch]:
    """The launches keep their tensors alive. So each can be repeated alone, on the results of those before it."""
    with card.launcher.recording() as launches:
        case.run()
    return launches


def _time_only(card: Card, recordings: list[list[Launch]], names: tuple[str, ...]) -> float:
    def repeat(launches: list[Launch]) -> None:
        for launch in launches:
            if launch.name in names:
                launch.repeat()

    return card.microseconds([partial(repeat, launches) for launches in recordings])
