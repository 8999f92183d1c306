"""An event loop in a thread of its own, for callers anywhere else. No caller is left waiting once it has stopped."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from runtime.errors import EngineError

# A waiting caller wakes this often. Otherwise it would miss an interrupt whose signal went to another thread.
_WAKE_S = 0.1
_SHUT_DOWN = "this Engine has been shut down"

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()  # re-entrant, as the garbage collector may close a stream while it is held
        self._stopped = False
        self._thread = threading.Thread(target=self._main, name="radixserve", daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T] | None:
        """Schedule a coroutine. Returns None if the loop has stopped."""
        with self._lock:
            if not self._stopped:
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        return None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for the result. An interrupt cancels the coroutine."""
        future = self.start(coroutine)
        while future:
            try:
                return future.result(_WAKE_S)
            except TimeoutError:
                if future.done():  # it has just finished, or the TimeoutError is its own
                    return future.result()
            except CancelledError:
                break
            except BaseException:
                future.cancel()
                raise
        raise EngineError(_SHUT_DOWN)

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """The same, from another event loop. Cancelling the caller cancels the coroutine."""
        if future := self.start(coroutine):
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                caller = asyncio.current_task()
                if not self._stopped or (caller and caller.cancelling()):
                    raise
        raise EngineError(_SHUT_DOWN)

    def stop(self, last: Callable[[], Awaitable[None]] | None = None) -> None:
        """Await `last`, cancel all else, and end the thread."""
        with self._lock:
            self.start(self._wind_up(last))
            self._stopped = True
        if threading.current_thread() is not self._thread:  # the collector may run a finalizer on any thread
            self._thread.join()

    def _main(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    async def _wind_up(self, last: Callable[[], Awaitable[None]] | None) -> None:
        try:
            if last:
                await last()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                if not task.cancelling():  # one that was interrupted is cleaning up already
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._loop.shutdown_asyncgens()
        finally:
            self._loop.call_soon(self._loop.stop)
