"""The processes that run llguidance: `python -m runtime.core.grammar.worker MODEL_FOLDER TOKENIZER_FOLDER`.

The first one reads the tokenizer, which is slow. It then forks for each socket that the core sends it, which is
quick. A fork serves one grammar, and ends when its socket closes.
"""

import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from llguidance import LLTokenizer
from msgspec.structs import replace

from runtime.checkpoint.tokenizer_files import read_tokenizer
from runtime.core.grammar.drafts import Progress, Walker
from runtime.core.grammar.forks import Forks
from runtime.core.grammar.guide import Guide, Rules, Vocabulary
from runtime.core.grammar.messages import DRAFTS_LIMIT_S, MEMORY_LIMIT_BYTES, TIME_LIMIT_S, Answers, Questions
from runtime.errors import EngineError, InvalidRequestError
from runtime.memory import trim
from runtime.model.config import ModelConfig
from runtime.scheduling.masks import NextMask
from runtime.wire import Channel
from runtime.wire.process import has_hung_up, join_parent

_NICENESS = 10  # however many grammars are busy, the steps keep most of the CPU
_MOST_BYTES_TO_DRAFT = MEMORY_LIMIT_BYTES // 8  # a draft takes copies of the matcher, which must not reach the limit


class _Matchers:
    """One grammar, and how far each of its requests has come in it."""

    def __init__(self, vocabulary: Vocabulary | EngineError, grammar: str) -> None:
        self._bytes_before = _peak_bytes()
        self._progress: dict[int, Progress] = {}
        self._walker = Walker()
        self._rules: Rules | Exception
        try:
            if isinstance(vocabulary, EngineError):
                raise vocabulary
            self._rules = Rules(grammar, vocabulary)
        except Exception as error:
            self._rules = error

    def answer(self, questions: Questions) -> Answers:
        for id in questions.ended:
            self._progress.pop(id, None)
        answers = Answers()
        served: dict[int, NextMask | None] = {}
        for id, order in questions.masks.items():
            try:
                self._catch_up(id, order)
                served[id] = order
            except InvalidRequestError as error:
                answers.refusals[id] = str(error)
            except Exception as error:
                answers.errors[id] = f"a grammar could not be run: {error}"

        # A draft's mask may still be running. It is stopped, with the process, only once that fails no request.
        _set_timer(0 if self._progress else TIME_LIMIT_S)
        size_bytes = _peak_bytes() - self._bytes_before
        until_s = time.process_time() + DRAFTS_LIMIT_S
        for id, order in served.items():
            progress = self._progress[id]
            progress.ahead.clear()
            if order and size_bytes <= _MOST_BYTES_TO_DRAFT:
                progress.ahead += self._walker.walk(progress.guide, order.guess, order.most_drafted, until_s)
            answers.masks[id] = progress.masked()
        return replace(answers, size_bytes=size_bytes)

    def _catch_up(self, id: int, order: NextMask | None) -> None:
        if isinstance(self._rules, Exception):
            raise self._rules.with_traceback(None)
        if order is None:
            _set_timer(TIME_LIMIT_S)
            self._progress[id] = Progress(Guide(self._rules))
            return
        for token in order.tokens:
            _set_timer(TIME_LIMIT_S)
            self._progress[id].take(token)


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _set_timer(limit_s: float) -> None:
    """Its signal has no handler, so it ends the process even inside native code. 0 stops it."""
    signal.setitimer(signal.ITIMER_PROF, limit_s)


def _confine() -> None:
    os.nice(_NICENESS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is the request's error, and would print parts of its grammar
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if many grammars exhaust the machine together, Linux is to end one of them, not the core
        Path("/proc/self/oom_score_adj").write_text("1000")
    most_bytes = psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES
    with suppress(ValueError):  # a lower limit is set already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))


def _exit_on_hang_up(connection: socket.socket) -> None:
    """So that no work goes on for requests that were aborted."""
    has_hung_up(connection, wait=True)
    os._exit(0)


def _serve(connection: socket.socket, vocabulary: Vocabulary | EngineError) -> None:
    threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
    _confine()
    channel = Channel(connection, Questions)
    channel.send(Answers())
    first = channel.receive()
    _set_timer(TIME_LIMIT_S)
    matchers = _Matchers(vocabulary, first.grammar)
    channel.send(matchers.answer(first))
    for questions in iter(channel.receive, None):
        answers = matchers.answer(questions)
        if questions.masks:
            channel.send(answers)


def _load_vocabulary(folder: Path, tokenizer_folder: Path) -> Vocabulary | EngineError:
    model = ModelConfig.load(folder)
    stored = read_tokenizer(tokenizer_folder)
    if stored is None:
        return EngineError("the model's folder has no tokenizer.json")
    size = max(model.vocab_size, stored.backend.get_vocab_size())
    description = stored.backend.to_str()
    del stored  # llguidance builds a copy of its own, which can then take this one's memory
    try:
        tokenizer = LLTokenizer(description, size, sorted(model.eos_token_ids) or None)
    except ValueError as error:
        return EngineError(f"llguidance cannot use this model's tokenizer ({error})")
    return Vocabulary(tokenizer, (1 << model.vocab_size) - 1)


def main() -> None:
    core, (folder, tokenizer_folder) = join_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the forks
    vocabulary = _load_vocabulary(Path(folder), Path(tokenizer_folder))
    trim()  # llguidance's parsing leaves garbage too
    forks = Forks()
    while True:
        if not select.select([core], [], [], forks.check_interval_s)[0]:
            forks.check()
            continue
        _, files, _, _ = socket.recv_fds(core, 1, 1)
        if not files:
            return
        with socket.socket(fileno=files[0]) as connection:
            pid = os.fork()
            if pid == 0:
                try:
                    core.close()
                    _serve(connection, vocabulary)
                finally:
                    os._exit(0)
        forks.add(pid)
        forks.check()


if __name__ == "__main__":
    main()
