"""Batches of any size, and the async calls. The fake runner's output follows from the prompt and the seed alone."""

import _thread
import asyncio
import io
import itertools
import os
import random
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import EngineError, InvalidRequestError, PromptTooLongError
from runtime.embedded import batch, progress
from runtime.scheduling.request import SamplingParams
from tests.support.chats import HELLO
from tests.support.fake_runner import FakeRunner, expected_output
from tests.support.server import wait_until

SHORT = {"max_new_tokens": 3, "sampling_seed": 1, "ignore_eos": True}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
BLOCK = 16


@pytest.fixture
def runner():
    return FakeRunner(capacity=400, context_length=200, max_rows=4, step_tokens=256)


@pytest.fixture
def engine(start_engine, runner, monkeypatch):
    """It takes 5 sequences at once."""
    monkeypatch.setattr(batch, "_LEAST_BLOCK", BLOCK)
    return start_engine(runner, max_queued_requests=1)


def prompts_of(count):
    return [random.Random(seed).choices(range(500), k=5 + seed % 40) for seed in range(count)]


def output_of(prompt, max_new_tokens=3):
    _, output = expected_output(prompt, SamplingParams(max_new_tokens=max_new_tokens, seed=1), 200)
    return [each.token for each in output]


def outputs(replies):
    return [reply["output_ids"] for reply in replies]


def chat(number):
    return [{"role": "user", "content": "one " * number + "two"}]


def is_idle(engine):
    stats = engine.stats()
    return not stats["running"] and not stats["waiting"]


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("count", [1, BLOCK, 70])
def test_far_more_prompts_than_the_queue_holds_come_back_in_order(engine, kind, count):
    prompts = prompts_of(count)
    settings = [SHORT | {"max_new_tokens": 1 + index % 5} for index in range(count)]
    replies = engine.generate(None, kind(settings), kind(prompts), rid="r")
    assert isinstance(replies, list) == (kind is list)
    replies = list(replies)
    assert outputs(replies) == [output_of(prompt, 1 + index % 5) for index, prompt in enumerate(prompts)]
    assert [reply["index"] for reply in replies] == list(range(count))
    assert replies[-1]["meta_info"]["id"] == ("r" if (count, kind) == (1, list) else f"r_{count - 1}")


def test_no_prompts_give_no_replies(engine):
    assert engine.generate([]) == list(engine.generate(iter([]))) == list(engine.messages(messages=iter([]))) == []


def test_choices_and_chunks_are_numbered_across_the_batch(engine):
    settings = [SHORT | {"n": n} for n in (2, 1, 5, 3)]
    whole = engine.generate(None, settings, prompts_of(4))
    assert [reply["index"] for reply in whole] == list(range(11))
    for kind in list, iter:
        last_chunks = {
            chunk["index"]: chunk for chunk in engine.generate(None, settings, kind(prompts_of(4)), stream=True)
        }
        assert outputs(map(last_chunks.get, range(11))) == outputs(whole)


def test_prompts_that_share_a_prefix_hit_it_however_they_were_ordered(engine):
    """The pool holds only a few of these prefixes, and each recurs only after all the others."""
    prefixes = [random.Random(seed).choices(range(500), k=100) for seed in range(12)]
    prompts = [[*prefix, ending, 0] for ending in range(4) for prefix in prefixes]
    replies = engine.generate(None, SHORT, prompts)
    assert sum(reply["meta_info"]["cached_tokens"] >= 100 for reply in replies) == 36


def test_an_endless_iterator_is_read_only_a_little_ahead_and_in_the_callers_thread(engine):
    database = sqlite3.connect(":memory:")
    counter = itertools.count()
    prompt = [0]

    def prompts():
        for number in counter:
            (prompt[0],) = database.execute("select ?", [number]).fetchone()
            yield prompt

    replies = engine.generate(None, SHORT, prompts())
    assert outputs(itertools.islice(replies, 40)) == [output_of([number]) for number in range(40)]
    assert next(counter) <= 40 + 2 * BLOCK
    database.close()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"prompt": "!" * 900}, PromptTooLongError, "prompt is too long"),
        ({"prompt": None}, InvalidRequestError, "expected a text, not NoneType"),
        ({"prompt": ["a"]}, InvalidRequestError, "expected a text, not list"),
        ({"sampling_params": {"top_p": 2}}, InvalidRequestError, "top_p must be"),
        ({"sampling_params": {"top_p": np.nan}}, InvalidRequestError, "the request cannot be written as JSON"),
        ({"sampling_params": {"n": 6}}, InvalidRequestError, "n: this server takes at most 5"),
    ],
)
def test_a_bad_prompt_of_a_list_is_named_before_anything_runs(engine, fields, error, message):
    good = {"prompt": "a", "sampling_params": SHORT}
    columns = {name: [value] * 37 + [fields.get(name, value)] * 2 for name, value in good.items()}
    with pytest.raises(error, match=f"^prompt 37: {message}") as caught:
        engine.generate(**columns)
    assert (caught.value.index, engine.stats()["computed_tokens"]) == (37, 0)


def test_settings_must_be_as_many_as_the_prompts(engine):
    with pytest.raises(InvalidRequestError, match="sampling_params: expected one value, or a list of 2, but got 3"):
        engine.generate(["a", "b"], [SHORT] * 3)
    with pytest.raises(InvalidRequestError, match="prompt 1: cache_salt: has only 1 values"):
        list(engine.generate(iter("ab"), SHORT, cache_salt=["x"]))


@pytest.mark.parametrize("num_good", [0, BLOCK, 21])
def test_an_iterator_gives_every_reply_before_its_failure(engine, num_good):
    good = prompts_of(num_good)

    def broken():
        yield from good
        raise OSError("the file is gone")

    with_a_bad_one = iter([*good, [10**6], [1]])
    for prompts, message in (with_a_bad_one, f"prompt {num_good}: the prompt has token id"), (broken(), "is gone"):
        replies = []
        with pytest.raises((InvalidRequestError, OSError), match=message):
            replies.extend(engine.generate(None, SHORT, prompts))
        assert outputs(replies) == list(map(output_of, good))


def test_a_late_failure_keeps_the_replies_that_were_finished(engine, runner, monkeypatch):
    launch = runner.launch

    def overflow_for_prompt_30(step):
        runner.overflows = int(step.tokens[-1] == 130)
        return launch(step)

    monkeypatch.setattr(runner, "launch", overflow_for_prompt_30)
    prompts = [[100 + number] * 15 for number in range(40)]
    prompts[30] *= 10  # so that it is sorted last
    with pytest.raises(EngineError, match=r"^prompt 30: planted") as caught:
        engine.generate(None, SHORT, prompts)
    assert len(caught.value.finished) > 20
    assert all(outputs(replies) == [output_of(prompts[number])] for number, replies in caught.value.finished.items())


@pytest.mark.parametrize("kind", [list, iter])
def test_chats_take_the_shared_keywords_or_their_own(engine, kind):
    chats = [chat(number) for number in range(12)] + [{"messages": HELLO, "max_tokens": 0, "system": "one"}]
    replies = list(engine.messages(messages=kind(chats), max_tokens=1))
    alone = [engine.messages(messages=kind(each), max_tokens=1) for each in chats[:-1]] + [engine.messages(**chats[-1])]
    for key in "input_tokens", "output_tokens":
        assert [reply["usage"][key] for reply in replies] == [reply["usage"][key] for reply in alone]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (HELLO, "max_tokens: required"),
        ("hello", "expected a list of messages"),
        ({"messages": HELLO, "max_tokens": 1, "stream": True}, "stream: "),
    ],
)
def test_a_bad_chat_is_named(engine, bad, message):
    with pytest.raises(InvalidRequestError, match=f"^chat 1: {message}"):
        engine.messages(messages=[{"messages": HELLO, "max_tokens": 1}, bad])


@pytest.mark.parametrize("kind", [list, iter])
def test_an_interrupt_aborts_all_of_a_batch_and_spares_the_engine(slow_engine, kind):
    def interrupt():
        wait_until(lambda: slow_engine.stats()["waiting"])
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor() as pool:
        pool.submit(interrupt)
        list(slow_engine.generate(kind(["a"] * 100), ENDLESS))
    wait_until(lambda: is_idle(slow_engine))
    assert len(slow_engine.generate(["a", "b"], SHORT)) == 2


def test_a_dropped_iterator_aborts_the_rest(slow_engine):
    replies = slow_engine.generate(iter("abc"), [SHORT, ENDLESS, ENDLESS])
    next(replies)
    del replies
    wait_until(lambda: is_idle(slow_engine))


def test_async_calls_give_what_blocking_ones_do_and_wait_for_room(engine):
    prompts = prompts_of(30)
    expected = list(map(output_of, prompts))

    async def main():
        assert (
            outputs(await asyncio.gather(*(engine.async_generate(None, SHORT, each) for each in prompts))) == expected
        )
        assert outputs(await engine.async_generate(None, SHORT, prompts)) == expected
        assert outputs([reply async for reply in await engine.async_generate(None, SHORT, iter(prompts))]) == expected
        chunks = [chunk async for chunk in await engine.async_generate(None, SHORT, prompts[0], stream=True)]
        assert chunks[-1]["output_ids"] == expected[0]
        events = [event async for event in await engine.async_messages(messages=HELLO, max_tokens=1, stream=True)]
        assert events[-1]["type"] == "message_stop"
        with pytest.raises(PromptTooLongError):
            await engine.async_generate("!" * 900, stream=True)

    for _ in range(2):  # each time on a new loop
        asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", ["a"] * 50], ids=["one", "batch"])
def test_a_cancelled_task_aborts_its_requests(slow_engine, prompt, stream):
    async def read():
        async for _ in await slow_engine.async_generate(prompt, ENDLESS, stream=stream):
            await asyncio.sleep(60)

    async def main():
        task = asyncio.create_task(read())
        await asyncio.to_thread(wait_until, lambda: slow_engine.stats()["running"])
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(wait_until, lambda: is_idle(slow_engine))
        assert task.cancelled()

    asyncio.run(main())


def test_a_shutdown_ends_async_calls_and_batches_with_an_error(slow_engine):
    async def main():
        calls = [asyncio.create_task(slow_engine.async_generate(each, ENDLESS)) for each in ("a", ["b"] * 50)]
        await asyncio.to_thread(wait_until, lambda: slow_engine.stats()["waiting"])
        slow_engine.shutdown()
        return await asyncio.gather(*calls, slow_engine.async_generate("c"), return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [EngineError] * 3


@pytest.mark.parametrize(("is_terminal", "is_wanted"), [(True, True), (False, True), (True, False)])
def test_progress_is_a_bar_in_a_terminal_and_lines_in_a_pipe(engine, monkeypatch, is_terminal, is_wanted):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(progress, "_BAR_DELAY_S", 0)
    monkeypatch.setattr(progress, "_LINE_INTERVAL_S", 0)
    engine.generate(["a"] * 7, SHORT, progress=is_wanted)
    shown = stderr.getvalue()
    assert ("Generating: 100%" in shown and "7/7" in shown) if is_wanted else not shown
    assert ("\r" in shown) == (is_terminal and is_wanted)


def test_a_terminal_that_reports_no_size_gets_the_bar_too(monkeypatch):
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        monkeypatch.setattr(progress, "_BAR_DELAY_S", 0)
        progress.progress_bar("Generating", 7, "prompt", is_shown=True).close()
        assert b"0/7" in shown.read(4096)
