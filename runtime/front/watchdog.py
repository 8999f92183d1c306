"""Tells when a core is stuck: it has been silent, and has then left a ping unanswered for `--watchdog-timeout`.

The step loop answers between two steps, and waits for its ranks. So whatever holds up a step or a rank shows here.
Time is counted in ticks of this event loop and never read from a clock. A front that was stalled, or a machine that
was suspended, has thus lost one tick, however long it lasted.
"""

import asyncio
from collections.abc import Callable

from runtime.errors import EngineError

_MIN_TICKS = 10
_LONGEST_TICK_S = 1.0
_TICKS_BEFORE_PING = 2  # the first may come just after a message


class StuckError(EngineError):
    """The watchdog has given a core up."""


class Watchdog:
    def __init__(self, timeout_s: float, ping: Callable[[], None], on_stuck: Callable[[], None]) -> None:
        self.timeout_s = timeout_s
        self._ping = ping
        self._on_stuck = on_stuck
        self._tick_s = min(timeout_s / _MIN_TICKS, _LONGEST_TICK_S)
        self._silent_ticks = 0
        self._schedule()

    def note_message(self) -> None:
        self._silent_ticks = 0

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick)

    def _tick(self) -> None:
        self._silent_ticks += 1
        ticks_since_ping = self._silent_ticks - _TICKS_BEFORE_PING
        if ticks_since_ping == 0:
            self._ping()
        if ticks_since_ping * self._tick_s >= self.timeout_s:
            self._on_stuck()
        else:
            self._schedule()
