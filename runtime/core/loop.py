"""The step loop. It has a process of its own, so HTTP, tokenizing and detokenizing never take its GIL.

It lives as long as its socket: signals are the front's business, and when the front is gone, however it went, the
loop ends. It also ends when the runner can no longer compute, so that a broken server does not look healthy.
"""

import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from pathlib import Path

from msgspec import Raw, msgpack

from radix.tokens import pack
from radix.views.snapshot import snapshot
from runtime import wire
from runtime.config import Config
from runtime.core.kv_events import Publisher, open_publisher
from runtime.errors import ConfigError
from runtime.routing.prefixes import holdings_of
from runtime.scheduling.request import Request, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Runner, Step, StepResult
from runtime.storage.copier import Copier

log = logging.getLogger("radixserve")

_TRIAL = Request(id=-1, prompt=pack([0]), params=SamplingParams(max_new_tokens=1), tenant="", namespace="", store=False)


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unframer = wire.Unframer(wire.Command)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def wake_on(self, other: socket.socket) -> None:
        self._poll.register(other, select.POLLIN)

    def receive(self, *, wait: bool) -> list[wire.Command]:
        if self._connection.fileno() not in dict(self._poll.poll(None if wait else 0)):
            return []
        if not (data := self._connection.recv(2**20)):
            raise ConnectionResetError
        return self._unframer.feed(data)

    def send(self, message: wire.Events | wire.Reply) -> None:
        self._connection.sendall(wire.frame(message))

    def reply(self, value: object = None, error: str | None = None) -> None:
        self.send(wire.Reply(Raw(msgpack.encode(value)), error))


class Core:
    def __init__(
        self, channel: _Channel, scheduler: Scheduler, runner: Runner, copier: Copier, publisher: Publisher | None
    ) -> None:
        channel.wake_on(copier.ready)
        self._channel = channel
        self._copier = copier
        self._publisher = scheduler.cache._index.listener = publisher
        self._scheduler = scheduler
        self._runner = runner
        self._in_flight: deque[tuple[Step, Callable[[], StepResult] | Exception]] = deque()
        self._failing = False  # the last step failed

    def run(self) -> None:
        """Keep as many steps in flight as the runner takes, so that the host plans while the device works."""
        idle = False
        while True:
            for command in self._channel.receive(wait=idle):
                self._obey(command)
            self._take_copies()
            step = self._scheduler.plan(time.monotonic())
            self._send_events()
            freed = self._start_copies()
            if step:
                self._launch(step)
            if self._publisher:
                self._publisher.send()
            idle = not (self._in_flight or freed)
            if self._in_flight and (not step or len(self._in_flight) == self._scheduler.limits.steps_in_flight):
                self._complete()
            while self._in_flight and isinstance(self._in_flight[-1][1], Exception):
                self._complete()  # a further step would lean on rows that this one never bound
            self._send_events()
            if self._failing and self._fails_a_trial():
                log.critical("the device cannot compute even one token, so the engine stops")
                return

    def stop(self) -> None:
        """Finish the writes that are due, so that a restart finds every live entry."""
        self._scheduler.abort_all()
        self._finish_copies()

    def _start_copies(self) -> bool:
        """True if that may have freed memory for a request, as when a tier turned a write down."""
        before = self._scheduler.cache.available
        for order in self._scheduler.tiers.take_orders():
            self._copier.start(order)
        return self._scheduler.cache.available > before

    def _take_copies(self, *, wait: bool = False) -> None:
        for outcome in self._copier.take_outcomes(wait=wait):
            self._scheduler.copied(*outcome, time.monotonic())

    def _finish_copies(self) -> None:
        self._start_copies()
        while self._copier.num_pending:
            self._take_copies(wait=True)
            self._start_copies()

    def _launch(self, step: Step) -> None:
        try:
            self._in_flight.append((step, self._runner.launch(step)))
        except Exception as error:
            self._in_flight.append((step, error))

    def _complete(self) -> None:
        step, launched = self._in_flight.popleft()
        try:
            result = launched if isinstance(launched, Exception) else launched()
        except Exception as error:
            result = error
        self._failing = isinstance(result, Exception)
        if isinstance(result, Exception):
            log.error("a step of %d requests failed", len(step.rows), exc_info=result)
        self._scheduler.complete(step, result, time.monotonic())

    def _fails_a_trial(self) -> bool:
        """Some errors outlast their step, as CUDA's do. A token is tried alone, so no request can be the cause."""
        scheduler, now = self._scheduler, time.monotonic()
        if self._in_flight or scheduler.num_running or scheduler.num_waiting:
            return False
        scheduler.submit(_TRIAL, now)
        if step := scheduler.plan(now):
            self._launch(step)
            self._complete()
        scheduler.abort(_TRIAL.id)
        scheduler.take_events()
        return step is not None and self._failing

    def _send_events(self) -> None:
        if events := self._scheduler.take_events():
            self._channel.send(wire.Events(events))

    def _obey(self, command: wire.Command) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        scheduler.contract.expire(now)
        match command:
            case wire.Abort(id, num_output_tokens):
                scheduler.abort(id, num_output_tokens)
                self._send_events()  # ahead of the reply to any later command
            case wire.Submit(requests):
                for request in requests:
                    scheduler.submit(request, now)
                self._send_events()  # a refusal arrives ahead of the reply
                self._channel.reply()
            case wire.Probe(request):
                self._channel.reply(scheduler.probe(request, now))
            case wire.GetStats():
                self._channel.reply(self._stats())
            case wire.GetTree(tenant):
                self._channel.reply(snapshot(scheduler.cache, tenant))
            case wire.GetHoldings():
                self._channel.reply(holdings_of(scheduler.contract, now))
            case wire.Flush():
                scheduler.tiers.flush()
                self._finish_copies()  # what was flushed must not come back after a crash
                self._channel.reply()
            case wire.Release(tenant):
                self._channel.reply(scheduler.contract.release(tenant))
            case wire.Check():
                try:
                    scheduler.check()
                except AssertionError as error:
                    log.exception("an invariant is broken")
                    self._channel.reply(error=f"an invariant is broken: {error}")
                else:
                    self._channel.reply()

    def _stats(self) -> wire.Stats:
        scheduler = self._scheduler
        return wire.Stats(
            **scheduler.cache.stats()._asdict(),
            budget_tokens=scheduler.contract.budget_tokens,
            running=scheduler.num_running,
            waiting=scheduler.num_waiting,
            computed_tokens=scheduler.computed_tokens,
            evicted_tokens=scheduler.cache.evicted_tokens,
            retractions=scheduler.num_retractions,
            tiers=[wire.TierStats(*tier) for tier in scheduler.tiers.stats()],
        )


def serve(
    connection: socket.socket, load: Callable[[Config, Path], Runner], on_ready: Callable[[], None] = lambda: None
) -> None:
    """Wait for `Start`, load a runner, and run until the other end closes."""
    channel = _Channel(connection)
    with connection, suppress(ConnectionError), ExitStack() as cleanup:
        while not (commands := channel.receive(wait=True)):
            pass
        (start,) = commands
        assert isinstance(start, wire.Start)
        try:
            if publisher := open_publisher(start.config.kv_events_config, start.replica):
                cleanup.callback(publisher.close)
            copier = cleanup.enter_context(closing(Copier(start.config, Path(start.folder))))
            runner = load(start.config, Path(start.folder))
            tiers, stored = copier.open(runner)
            scheduler = Scheduler(start.config, runner.info.limits, start.quotas, tiers)
        except ConfigError as error:
            channel.reply(error=str(error))
            return
        if stored:
            scheduler.tiers.restore("disk", stored, time.monotonic())
        del stored
        core = Core(channel, scheduler, runner, copier, publisher)
        cleanup.callback(core.stop)
        on_ready()
        channel.reply(wire.Ready(runner.info, scheduler.contract.budget_tokens))
        core.run()


def _leave_if_orphaned(connection: socket.socket, ready: threading.Event) -> None:
    """A model may take minutes to load, during which nothing reads the socket."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    poll.poll()
    if not ready.is_set():
        os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.disable()
    connection, ranks, ready = socket.socket(fileno=int(sys.argv[1])), ExitStack(), threading.Event()
    if "--ranks" not in sys.argv:  # with ranks, the model is in their processes
        threading.Thread(target=_leave_if_orphaned, args=(connection.dup(), ready), daemon=True).start()
        import_module("runtime.execution.runner")  # torch loads while the front is still finding the model

    def load(config: Config, folder: Path) -> Runner:
        if config.num_ranks > 1:
            from runtime.parallel.replica import Replica

            return ranks.enter_context(closing(Replica(config, folder, connection)))
        from runtime.execution.runner import load_runner

        return load_runner(config, folder)

    def freeze() -> None:
        gc.freeze()  # a full collection would otherwise walk all of torch and the compilers between two steps
        gc.enable()
        ready.set()

    with ranks:
        serve(connection, load, freeze)


if __name__ == "__main__":
    main()
