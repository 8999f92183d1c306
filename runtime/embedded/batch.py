"""Any number of prompts or chats as one call. This is the half that runs in the caller's thread.

- Nothing of a list runs before all of it has been checked, though a grammar is compiled only when its item runs.
  Its replies come as a list.
- An iterator is read a bounded way ahead of its replies, which come as an iterator. Where an item fails, or the
  iterator itself, the replies before it come first.
"""

from collections.abc import Generator
from itertools import islice
from typing import Any

from tqdm import tqdm

from runtime.embedded.arguments import Batch
from runtime.embedded.calls import ITERATES, Arguments, Steps
from runtime.embedded.feeder import Feeder, Report
from runtime.embedded.loop import LoopThread
from runtime.embedded.progress import progress_bar
from runtime.errors import RadixserveError

_LEAST_BLOCK = 256  # items that are read and checked together. Those of an iterator are sorted within their block


class BatchCall:
    def __init__(self, feeder: Feeder, batch: Batch, *, shows_progress: bool) -> None:
        self._feeder = feeder
        self._batch = batch
        self._shows_progress = shows_progress
        self._block_size = max(2 * feeder.width, _LEAST_BLOCK)
        self._has_more = True
        self._num_read = 0
        self._ended: dict[int, Report] = {}  # by item, until the caller has had it

    def steps(self, loop: LoopThread) -> Steps:
        try:
            yield from self._run_iterator() if self._batch.size is None else self._run_list()
        finally:
            loop.start(self._feeder.close())

    def _run_list(self) -> Steps:
        with self._bar("Checking") as bar:
            while self._has_more:
                bar.update((yield from self._read_block()))
        self._raise_if_failed(list(self._ended.values()))
        yield self._feeder.start()
        if self._batch.streams:
            yield ITERATES
        with self._bar("Generating") as bar:
            while len(self._ended) < self._num_read:
                self._raise_if_failed((yield from self._take_reports(bar)))
        if not self._batch.streams:
            yield [reply for number in range(self._num_read) for reply in self._ended[number].replies]

    def _run_iterator(self) -> Steps:
        yield ITERATES
        number = 0  # of the item whose replies are due
        with self._bar("Generating") as bar:
            while self._has_more or number < self._num_read:
                if self._has_more and self._num_read - number <= self._block_size:
                    yield from self._read_block()
                    yield self._feeder.start()
                elif report := self._ended.pop(number, None):
                    self._raise_if_failed([report])
                    yield from report.replies
                    number += 1
                else:
                    yield from self._take_reports(bar)

    def _bar(self, title: str) -> "tqdm[Any]":
        return progress_bar(title, self._batch.size, self._feeder.route.noun, self._shows_progress)

    def _read_block(self) -> Generator[Any, Any, int]:
        """Read and check more items, and return how many. A wrong one is the last, and ends at once."""
        block: list[Arguments] = []
        unreadable = None
        try:
            for arguments in islice(self._batch.items, self._block_size):
                if self._batch.size is None:  # an iterator may go on to change the very list that it has yielded
                    arguments = arguments._replace(body=arguments.encode(), has_pictures=False)
                block.append(arguments)
        except Exception as error:
            unreadable = Report(self._num_read + len(block), [], error=error)
        wrong = (yield self._feeder.check(block)) or unreadable
        self._has_more = len(block) == self._block_size and not wrong
        self._num_read = wrong.number + 1 if wrong else self._num_read + len(block)
        if wrong:
            self._ended[wrong.number] = wrong
        return len(block)

    def _take_reports(self, bar: "tqdm[Any]") -> Generator[Any, Any, list[Report]]:
        """Yield the chunks of streams, and return the reports of the items that have ended."""
        ended = []
        for report in (yield self._feeder.reports()):
            if report.is_last:
                self._ended[report.number] = report
                ended.append(report)
            else:
                yield from report.replies
        bar.update(len(ended))
        return ended

    def _raise_if_failed(self, reports: list[Report]) -> None:
        for report in reports:
            if isinstance(report.error, RadixserveError):
                raise self._named(report.error, report.number)
            if report.error:
                raise report.error

    def _named(self, error: RadixserveError, number: int) -> RadixserveError:
        """A copy, since other calls may have got the same error. Its class may want other arguments than a message."""
        named = type(error).__new__(type(error), f"{self._feeder.route.noun} {number}: {error}")
        vars(named).update(vars(error))
        named.index = number
        named.finished = {other: report.replies for other, report in sorted(self._ended.items()) if report.replies}
        return named
