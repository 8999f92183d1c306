"""Turns signals into events of the running loop.

SIGHUP has two meanings. It asks for a reload, unless the server's terminal has just closed; then it means SIGTERM.
"""

import asyncio
import os
import signal

_TERMINAL_CHECK_S = 1.0
_TERMINAL_SIGNAL_S = 2.0  # how long after a terminal closes its shell may pass the signal on


class Signals:
    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()  # do not wait for open requests
        self.reload = asyncio.Event()
        self.last_number = 0  # of the signals that ask to stop
        self._loop = asyncio.get_running_loop()
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._ends_with_terminal = _has_terminal() and not is_under_nohup
        if self._ends_with_terminal:
            self._check_terminal()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # the command has held it back until now

    def _handle(self, number: int, _frame: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._set_events, number)

    def _set_events(self, number: int) -> None:
        if number == signal.SIGHUP:
            if not self._ends_with_terminal or _has_terminal():
                self.reload.set()
                return
        elif number == signal.SIGINT or self.stop.is_set():
            self.hurry.set()
        self.last_number = number
        self.stop.set()

    def _check_terminal(self) -> None:
        """A server that outlives its terminal, as after `disown`, must take a later SIGHUP for a reload."""
        if _has_terminal():
            self._loop.call_later(_TERMINAL_CHECK_S, self._check_terminal)
        else:
            self._loop.call_later(_TERMINAL_SIGNAL_S, self._forget_terminal)

    def _forget_terminal(self) -> None:
        self._ends_with_terminal = False


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
