"""The core's side of the grammars' processes: it hands them the scheduler's orders, and collects the masks.

Nothing here waits for a grammar for longer than `_PATIENCE_S`, and the time that its drafts may take.
A process that dies takes only its own requests along.
"""

import select
import socket
import time
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from runtime.core.grammar.messages import DRAFTS_LIMIT_S, TIME_LIMIT_S, Answers, Questions
from runtime.errors import EngineError, InvalidRequestError, RadixserveError
from runtime.scheduling.masks import FirstMask, Masked, MaskOrder, NextMask, NoMoreMasks
from runtime.wire import Channel
from runtime.wire.process import Child, has_hung_up, kill, spawn

KEPT_UNUSED = 16  # agents send the same schemas on every turn, so the last few grammars stay compiled
_KEPT_BYTES = 128 * 2**20  # of those together
_PATIENCE_S = 0.002  # most masks take far less, and their requests then miss no step
_TOO_COMPLEX = (
    f"the grammar is too complex: it took over {TIME_LIMIT_S:g} s or too much memory, or is nested too deeply; "
    "use fewer optional properties, alternatives or levels, and let every recursion end"
)

Outcome: TypeAlias = tuple[int, Masked | RadixserveError]  # a request's id, and its masks or why it has none


class _Process:
    """One grammar of one tenant."""

    def __init__(self, tenant: str, grammar: str, connection: socket.socket) -> None:
        self.key = tenant, grammar
        self.channel = Channel(connection, Answers)
        self.requests: set[int] = set()
        self.unasked = Questions(grammar, {}, [])
        self.size_bytes = 0
        self.has_started = False
        self.is_busy = True  # it is its turn to speak


class GrammarPool:
    def __init__(self, folder: Path, poll: select.poll, tokenizer_folder: Path | None = None) -> None:
        """The processes' sockets are added to `poll`, so that whoever sleeps on it wakes when a mask has come."""
        self._folders = str(folder), str(tokenizer_folder or folder)
        self._outer_poll = poll
        self._poll = select.poll()
        self._parent: tuple[Child, socket.socket] | None = None  # of the processes; most servers never need it
        self._by_key: dict[tuple[str, str], _Process] = {}
        self._by_socket: dict[int, _Process] = {}
        self._by_request: dict[int, _Process] = {}
        self._unused: OrderedDict[_Process, None] = OrderedDict()
        self._outcomes: list[Outcome] = []
        self._awaited: set[_Process] = set()  # those that were just asked for a next mask
        self._awaited_until = 0.0

    def start(self, orders: Iterable[MaskOrder]) -> None:
        changed: dict[_Process, None] = {}
        for order in orders:
            if isinstance(order, FirstMask):
                self._assign(order)
            process = self._by_request.get(order.id)
            if process is None:  # it has failed, and the scheduler has yet to hear of it or has just heard
                continue
            changed[process] = None
            match order:
                case FirstMask(id):
                    process.unasked.masks[id] = None
                case NextMask(id):
                    process.unasked.masks[id] = order
                    self._awaited.add(process)
                    patience_s = _PATIENCE_S + (DRAFTS_LIMIT_S if order.most_drafted else 0)
                    self._awaited_until = max(self._awaited_until, time.monotonic() + patience_s)
                case NoMoreMasks(id):
                    del self._by_request[id]
                    process.requests.remove(id)
                    process.unasked.masks.pop(id, None)
                    process.unasked.ended.append(id)
        for process in changed:
            if not process.requests and process.is_busy:
                self._end(process)  # it may go on for seconds, and its place in its lane is free already
            else:
                self._ask(process)
        self._end_oldest_unused()

    def take_outcomes(self) -> list[Outcome]:
        while self._by_socket:
            wait_s = max(self._awaited_until - time.monotonic(), 0) if self._awaited else 0
            for number, _ in self._poll.poll(1000 * wait_s):
                self._read(self._by_socket[number])
            self._awaited = {process for process in self._awaited if process.is_busy}
            if not (wait_s and self._awaited):
                break
        self._awaited.clear()
        outcomes = self._outcomes
        self._outcomes = []
        return outcomes

    @property
    def has_outcomes(self) -> bool:
        """True if `start` has failed some orders at once. No socket tells of those."""
        return bool(self._outcomes)

    def close(self) -> None:
        for process in list(self._by_key.values()):
            self._end(process)
        self._end_parent()

    def _assign(self, order: FirstMask) -> None:
        process = self._by_key.get((order.tenant, order.grammar))
        if process is None:
            try:
                process = self._fork(order.tenant, order.grammar)
            except OSError as error:
                self._outcomes.append((order.id, EngineError(f"no process could be started for the grammar: {error}")))
                return
        self._unused.pop(process, None)
        process.requests.add(order.id)
        self._by_request[order.id] = process

    def _fork(self, tenant: str, grammar: str) -> _Process:
        to_parent = self._socket_to_parent()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(to_parent, [b"!"], [theirs.fileno()])
        process = _Process(tenant, grammar, ours)
        self._by_key[process.key] = process
        self._by_socket[ours.fileno()] = process
        for poll in (self._poll, self._outer_poll):
            poll.register(ours, select.POLLIN)
        return process

    def _socket_to_parent(self) -> socket.socket:
        if self._parent and has_hung_up(self._parent[1]):
            self._end_parent()
        if not self._parent:
            self._parent = spawn("runtime.core.grammar.worker", *self._folders, name="grammars")
            self._parent[1].setblocking(False)  # if it is stuck, requests fail rather than the steps
        return self._parent[1]

    def _end_parent(self) -> None:
        if self._parent:
            child, connection = self._parent
            self._parent = None
            connection.close()
            kill(child)

    def _ask(self, process: _Process) -> None:
        if process.is_busy:
            return
        if process.unasked.masks or process.unasked.ended:
            process.channel.send(process.unasked)
            process.is_busy = bool(process.unasked.masks)  # only masks get an answer
            process.unasked = Questions(None, {}, [])
        if not process.requests:
            self._unused[process] = None

    def _read(self, process: _Process) -> None:
        try:
            messages = process.channel.receive_available()
        except OSError:
            error: RadixserveError = EngineError("the grammar's process has died; send the request again")
            if process.has_started and process.is_busy:
                error = InvalidRequestError(_TOO_COMPLEX)
            self._outcomes += [(id, error) for id in process.requests]
            self._end(process)
            return
        for answers in messages:
            self._outcomes += answers.masks.items()
            self._outcomes += [(id, InvalidRequestError(text)) for id, text in answers.refusals.items()]
            self._outcomes += [(id, EngineError(text)) for id, text in answers.errors.items()]
            process.size_bytes = answers.size_bytes
            process.has_started = True
            process.is_busy = False
            self._ask(process)

    def _end_oldest_unused(self) -> None:
        while len(self._unused) > KEPT_UNUSED or sum(each.size_bytes for each in self._unused) > _KEPT_BYTES:
            self._end(next(iter(self._unused)))

    def _end(self, process: _Process) -> None:
        connection = process.channel.connection
        for poll in (self._poll, self._outer_poll):
            poll.unregister(connection)
        del self._by_socket[connection.fileno()]
        del self._by_key[process.key]
        for id in process.requests:
            del self._by_request[id]
        self._unused.pop(process, None)
        self._awaited.discard(process)
        connection.close()
