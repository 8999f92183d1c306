"""Kills a server that is writing to its cache folder, again and again: python -m tests.support.kills MODEL DIR COUNT

Each life is a fork of this process. It first checks what its forebears acknowledged, then writes until it is killed.
"""

import os
import random
import signal
import sys
import time
import traceback

from radix import Breakpoint
from runtime.scheduling.request import SamplingParams
from tests.support.engine import running
from tests.support.fake_runner import FakeRunner, expected_output

MARKED = [Breakpoint(96, "1h")]


def prompt(number):
    return [7] * 20 + random.Random(number).choices(range(200), k=80)


def ask(server, runner, number):
    admission, logprobs = server.ask(prompt(number), MARKED)
    assert not runner.wrong and logprobs == expected_output(prompt(number), SamplingParams(max_new_tokens=3), 128)[1]
    return admission


def live(model, folder, completed, recent, pipe):
    runner = FakeRunner(step_tokens=32)
    with running(model, runner, cache_dir=folder) as server:
        for number in range(completed):
            admission = ask(server, runner, number) if number >= recent else server.probe(prompt(number), MARKED)
            assert admission.usage.cache_read_input_tokens == 96 and admission.cached_tokens >= 96, (number, admission)
        os.write(pipe, b"R")
        for number in range(completed, 10**6):  # the first may be half written
            ask(server, runner, number)
            server.settle()
            os.write(pipe, b"+")


def main(model, folder, count):
    rng, completed, recent = random.Random(0), 0, 0
    for lives_left in range(int(count), -1, -1):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                live(model, folder, completed, recent if lives_left else 0, writer)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            ready = pipe.read(2) == b"R+"
            time.sleep(rng.uniform(0, 0.015))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL and ready
            recent, completed = completed, completed + 1 + len(pipe.read())
    print(f"{count} kills, {completed} entries, none lost")


if __name__ == "__main__":
    main(*sys.argv[1:])
