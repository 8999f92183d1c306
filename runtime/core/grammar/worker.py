"""The processes that run llguidance: `python -m runtime.core.grammar.worker SOCKET TOKENIZER VOCAB_SIZE EOS_ID...`.

The first one reads the tokenizer, which is slow. It then forks for each socket that the core sends it, which is
quick. A fork serves one grammar, and ends when its socket closes.
"""

import os
import resource
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

import psutil
from llguidance import LLMatcher, LLTokenizer

from runtime.core.grammar.messages import MEMORY_LIMIT_BYTES, TIME_LIMIT_S, Answers, Questions
from runtime.errors import EngineError, InvalidRequestError
from runtime.prompt.matching import compile_grammar, next_mask
from runtime.wire import Channel
from runtime.wire.process import has_hung_up, join_parent

_NICENESS = 10  # however many grammars are busy, the steps keep most of the CPU


class _Matchers:
    """One grammar, and how far each of its requests has come in it."""

    def __init__(self, tokenizer: LLTokenizer | EngineError, grammar: str) -> None:
        self._matchers: dict[int, LLMatcher] = {}
        self._fresh: LLMatcher | Exception
        try:
            self._fresh = tokenizer if isinstance(tokenizer, EngineError) else compile_grammar(grammar, tokenizer)
        except Exception as error:
            self._fresh = error

    def answer(self, questions: Questions) -> Answers:
        for id in questions.ended:
            self._matchers.pop(id, None)
        answers = Answers()
        for id, token in questions.masks.items():
            _restart_timer()
            try:
                answers.masks[id] = self._mask(id, token)
            except InvalidRequestError as error:
                answers.refusals[id] = str(error)
            except Exception as error:
                answers.errors[id] = f"a grammar could not be run: {error}"
        return answers

    def _mask(self, id: int, token: int | None) -> bytes:
        if isinstance(self._fresh, Exception):
            raise self._fresh.with_traceback(None)
        if token is None:
            self._matchers[id] = self._fresh.deep_copy()
        return next_mask(self._matchers[id], token)


def _restart_timer() -> None:
    """Its signal has no handler, so it ends the process even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, TIME_LIMIT_S)


def _confine() -> None:
    os.nice(_NICENESS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is the request's error, and would print parts of its grammar
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most_bytes = psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES
    with suppress(ValueError):  # a lower limit is set already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))


def _exit_on_hang_up(connection: socket.socket) -> None:
    """So that no work goes on for requests that were aborted."""
    has_hung_up(connection, wait=True)
    os._exit(0)


def _serve(connection: socket.socket, tokenizer: LLTokenizer | EngineError) -> None:
    threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
    _confine()
    channel = Channel(connection, Questions)
    channel.send(Answers())
    first = channel.receive()
    _restart_timer()
    matchers = _Matchers(tokenizer, first.grammar)
    channel.send(matchers.answer(first))
    for questions in iter(channel.receive, None):
        answers = matchers.answer(questions)
        if questions.masks:
            channel.send(answers)


def _load_tokenizer(path: Path, vocab_size: int, eos_ids: list[int]) -> LLTokenizer | EngineError:
    try:
        return LLTokenizer(path.read_text("utf-8-sig"), vocab_size, eos_ids or None)
    except (OSError, ValueError) as error:
        return EngineError(f"llguidance cannot use this model's {path.name} ({error})")


def main() -> None:
    core, (path, vocab_size, *eos_ids) = join_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the forks
    tokenizer = _load_tokenizer(Path(path), int(vocab_size), list(map(int, eos_ids)))
    while files := socket.recv_fds(core, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as connection:
            if os.fork() == 0:
                try:
                    core.close()
                    _serve(connection, tokenizer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
