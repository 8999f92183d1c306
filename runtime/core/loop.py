"""The step loop: take commands, plan a step, launch it, and record its result.

It runs in a process of its own, so HTTP, tokenizing and detokenizing never take its GIL. It ends when the front closes
the socket. It also ends when the runner can no longer compute, so that a broken server does not look healthy.
"""

import logging
import select
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from radix.tokens import pack
from runtime import wire
from runtime.core.commands import carry_out, send_events
from runtime.core.grammar.pool import GrammarPool
from runtime.core.kv_events import Publisher
from runtime.encoder.handle import Encoder
from runtime.errors import EngineError
from runtime.scheduling.request import Request, SamplingParams
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Runner, Step, StepResult
from runtime.storage.copier import Copier

log = logging.getLogger("radixserve")

_TRIAL = Request(id=-1, prompt=pack([0]), params=SamplingParams(max_new_tokens=1), tenant="", namespace="", store=False)
_NO_ENCODER = "this replica sees no images; give every node the model's files and radixserve[vision]"


class _Launched(NamedTuple):
    step: Step
    outcome: Callable[[], StepResult] | Exception  # waits for the result, or is the error of the launch itself


class StepLoop:
    def __init__(
        self,
        channel: wire.Channel,
        scheduler: Scheduler,
        runner: Runner,
        copier: Copier,
        encoder: Encoder | None,
        publisher: Publisher | None,
        folder: Path,
        tokenizer_folder: Path,
        roll_call: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._scheduler = scheduler
        self._runner = runner
        self._copier = copier
        self._encoder = encoder
        self._publisher = publisher
        self._roll_call = roll_call
        self._in_flight: deque[_Launched] = deque()
        self._last_step_failed = False
        self._poll = select.poll()
        self._poll.register(channel.connection, select.POLLIN)
        self._poll.register(copier.ready, select.POLLIN)
        if encoder:
            self._poll.register(encoder.ready, select.POLLIN)
        self._grammars = GrammarPool(folder, self._poll, tokenizer_folder)

    def run(self) -> None:
        """Keep as many steps in flight as the runner takes, so that the host plans while the device works."""
        idle = False
        while True:
            self._take_commands(wait=idle)
            self._take_copies()
            self._take_masks()
            self._take_features()
            step = self._scheduler.plan(time.monotonic())
            send_events(self._channel, self._scheduler)
            self._start_masks()
            failed_images = self._start_encodes()
            freed_memory = self._start_copies()
            if step:
                self._launch(step)
            if self._publisher:
                self._publisher.send()
            # No socket tells of these, so the loop must not sleep on them.
            has_news = freed_memory or failed_images or self._grammars.has_outcomes
            idle = not self._in_flight and not has_news

            self._complete_due_steps(has_launched=step is not None)
            self._start_masks()
            send_events(self._channel, self._scheduler)

            if self._last_step_failed and self._fails_a_trial():
                log.critical("the device cannot compute even one token, so the engine stops")
                return

    def stop(self) -> None:
        """Finish the writes that are due, so that a restart finds every live entry."""
        self._grammars.close()
        self._scheduler.abort_all()
        self._finish_copies()

    def _take_commands(self, *, wait: bool) -> None:
        """With `wait`, sleep until a command arrives, or a copy, a mask or an image is done."""
        readable = dict(self._poll.poll(None if wait else 0))
        if self._channel.connection.fileno() in readable:
            for command in self._channel.receive_available():
                carry_out(command, self._channel, self._scheduler, self._roll_call)

    def _start_masks(self) -> None:
        if orders := self._scheduler.masks.take_orders():
            self._grammars.start(orders)

    def _take_masks(self) -> None:
        for id, mask in self._grammars.take_outcomes():
            self._scheduler.masked(id, mask)

    def _start_encodes(self) -> bool:
        """True if some have failed at once, because the front accepts images and this replica has no encoder."""
        orders = self._scheduler.images.take_orders()
        for order in orders:
            if self._encoder:
                self._encoder.start(order)
            else:
                self._scheduler.encoded(order.id, EngineError(_NO_ENCODER))
        return bool(orders) and not self._encoder

    def _take_features(self) -> None:
        if self._encoder:
            for id, outcome in self._encoder.take_outcomes():
                self._scheduler.encoded(id, outcome)

    def _start_copies(self) -> bool:
        """True if that may have freed memory for a request, as when a tier turned a write down."""
        before = self._scheduler.cache.available
        for order in self._scheduler.tiers.take_orders():
            self._copier.start(order)
        return self._scheduler.cache.available > before

    def _take_copies(self, *, wait: bool = False) -> None:
        for order, num_done, seconds, is_late in self._copier.take_outcomes(wait=wait):
            self._scheduler.copied(order, num_done, seconds, time.monotonic(), is_late=is_late)

    def _finish_copies(self) -> None:
        self._start_copies()
        while self._copier.num_pending:
            self._take_copies(wait=True)
            self._start_copies()

    def _launch(self, step: Step) -> None:
        try:
            self._in_flight.append(_Launched(step, self._runner.launch(step)))
        except Exception as error:
            self._in_flight.append(_Launched(step, error))

    def _complete_due_steps(self, *, has_launched: bool) -> None:
        """Wait for the oldest step, unless another could be planned meanwhile."""
        is_full = len(self._in_flight) == self._scheduler.limits.steps_in_flight
        if self._in_flight and (is_full or not has_launched):
            self._complete()
        # After a failed launch, a further step would use rows that the failed one never bound.
        while self._in_flight and isinstance(self._in_flight[-1].outcome, Exception):
            self._complete()

    def _complete(self) -> None:
        """Wait for the oldest step in flight, and give its result to the scheduler."""
        step, outcome = self._in_flight.popleft()
        try:
            result = outcome if isinstance(outcome, Exception) else outcome()
        except Exception as error:
            result = error
        self._last_step_failed = isinstance(result, Exception)
        if isinstance(result, Exception):
            log.error("a step of %d requests failed", len(step.rows), exc_info=result)
        elif result.failures:
            log.warning("a request failed: %s", next(iter(result.failures.values())))
        self._scheduler.complete(step, result, time.monotonic())

    def _fails_a_trial(self) -> bool:
        """Is the device broken for good, as after a CUDA error? A token is tried alone, so no request is the cause."""
        scheduler = self._scheduler
        if self._in_flight or scheduler.num_running or scheduler.num_waiting:
            return False
        now = time.monotonic()
        scheduler.submit(_TRIAL, now)
        step = scheduler.plan(now)
        if step:
            self._launch(step)
            self._complete()
        scheduler.abort(_TRIAL.id)
        scheduler.take_events()  # the front never asked for this request
        return step is not None and self._last_step_failed
