"""Two things that asyncio lacks: a race between coroutines, and a limit that holds for work in threads."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


async def first_of(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of whichever ends first. The others are cancelled, and have cleaned up when this returns."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return next(outcome for outcome in outcomes if not isinstance(outcome, BaseException))


class WorkLimit:
    """Limits how much of some costly work runs at once, in all and for each tenant.

    Work in a thread, or in the core, goes on when its caller is cancelled. So it counts until it has really ended;
    otherwise a client could start any amount of it by disconnecting. A caller that leaves in the queue starts nothing.
    """

    def __init__(self, *, total: int, per_tenant: int) -> None:
        self._all = asyncio.Semaphore(total)
        self._per_tenant = per_tenant
        self._shares: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()  # of busy tenants

    async def run(self, tenant: str | None, start: Callable[[], Awaitable[T]]) -> T:
        share = self._shares.setdefault(tenant, asyncio.Semaphore(self._per_tenant))
        with ExitStack() as acquired:
            for semaphore in share, self._all:
                await semaphore.acquire()
                acquired.callback(semaphore.release)
            work = asyncio.ensure_future(start())
            turn = acquired.pop_all()

        def end_turn(work: asyncio.Future[T]) -> None:
            turn.close()
            if not work.cancelled():
                work.exception()  # marks it as seen: if the caller has left, asyncio would log its words

        work.add_done_callback(end_turn)
        await asyncio.wait([work])  # unlike a plain await, this does not pass a cancellation on
        return work.result()
