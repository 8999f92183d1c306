"""Through the official SDKs, a server with drafts says what one with `--speculative-algorithm none` says."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from runtime.config import DEFAULT_MODEL, Config
from runtime.execution.loading import load_runner
from runtime.execution.runner import ModelRunner
from runtime.model.config import resolve
from runtime.scheduling import speculation
from tests.support.chats import HELLO, WEATHER, WEATHER_FUNCTION, WEATHER_SCHEMA, anthropic_client, openai_client
from tests.support.drafters import FreeRows
from tests.support.server import LiveServer

pytestmark = pytest.mark.slow

SAMPLED = {"model": "m", "messages": HELLO, "seed": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}


@contextmanager
def two_servers(folder):
    """Rows count as free, so that what is drafted does not depend on the clock."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "RowCost", FreeRows)
        runner = load_runner(Config(device="cpu", max_total_tokens=2048, context_length=1024, threads=1), folder)
        sides = []
        for algorithm in "none", "auto":
            own_runner = ModelRunner(runner.model, runner.info)
            flags = {"model": folder, "speculative_algorithm": algorithm, "disable_prewarm": True}
            server = stack.enter_context(LiveServer(own_runner, **flags))
            gpt = stack.enter_context(openai_client(server))
            claude = stack.enter_context(anthropic_client(server))
            sides.append(SimpleNamespace(server=server, chat=gpt.chat.completions.create, claude=claude))
        yield sides


@pytest.fixture(scope="module")
def _sides(tiny_model):
    with two_servers(tiny_model) as sides:
        yield sides


@pytest.fixture
def sides(_sides):
    """The plain server, and the drafting one."""
    yield _sides
    for side in _sides:
        side.server.check_idle()
        side.server.run(side.server.service.flush())


def accepted(side):
    return side.server.stats().accepted_draft_tokens


def said(side, **request):
    """All that a client learns of each choice, but for the random ids of calls."""
    reply = side.chat(**request)
    choices = [choice.model_dump() for choice in reply.choices]
    for choice in choices:
        choice["message"]["tool_calls"] = [call["function"] for call in choice["message"]["tool_calls"] or ()]
    return choices, reply.usage.completion_tokens


def streamed(side, **request):
    choices = {}
    for chunk in side.chat(**request, stream=True):
        for each in chunk.choices:
            choice = choices.setdefault(each.index, {"text": "", "logprobs": []})
            choice["text"] += each.delta.content or ""
            choice["logprobs"] += each.logprobs.content if each.logprobs else []
            choice["finish_reason"] = each.finish_reason
    return choices


@pytest.mark.parametrize("ask", [said, streamed])
def test_several_choices_that_are_drafted_from_earlier_output(sides, ask):
    plain, drafting = sides
    request = SAMPLED | {"n": 2, "frequency_penalty": 0.5}
    expected = ask(plain, **request)
    before = accepted(drafting)
    assert [ask(drafting, **request) for _ in range(2)] == [expected] * 2
    assert accepted(drafting) > before + 10 and not accepted(plain)


def test_a_stop_string_at_any_place_of_a_draft_ends_the_text_the_logprobs_and_the_count(sides):
    plain, drafting = sides
    request = SAMPLED | {"extra_body": {"regex": "[a-z ]{200}"}}
    (choice,), _ = said(drafting, **request)
    text = choice["message"]["content"]
    before = accepted(drafting)
    for start in range(30, 50, 4):
        stopped = request | {"stop": text[start : start + 5]}
        expected = said(plain, **stopped)
        assert expected[0][0]["finish_reason"] == "stop"
        assert said(drafting, **stopped) == expected
    assert streamed(drafting, **stopped) == streamed(plain, **stopped)
    assert accepted(drafting) > before


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER_SCHEMA}}},
        {"tools": [WEATHER_FUNCTION], "tool_choice": "required"},
    ],
    ids=["schema", "call"],
)
def test_forced_tokens_save_steps_in_a_reply_that_was_never_seen(sides, fields):
    plain, drafting = sides
    request = SAMPLED | fields | {"max_tokens": 200}
    before = accepted(drafting)
    assert said(drafting, **request) == said(plain, **request)
    assert accepted(drafting) > before


def test_a_forced_call_of_the_messages_api(sides):
    request = {"model": "m", "messages": HELLO, "max_tokens": 200, "tools": [WEATHER], "tool_choice": {"type": "any"}}
    before = accepted(sides[1])
    replies = [side.claude.messages.create(**request, extra_body={"temperature": 0}) for side in sides]
    plain, drafted = [(json.dumps(reply.content[0].input), reply.usage.output_tokens) for reply in replies]
    assert drafted == plain
    assert accepted(sides[1]) > before


@pytest.mark.real_model
def test_the_default_model_copies_from_its_prompt_with_the_same_bits():
    line = "def area(width, height):\n    return width * height"
    messages = [{"role": "user", "content": f"Repeat this code exactly:\n\n{line}"}]
    request = SAMPLED | {"messages": messages, "temperature": 0, "max_tokens": 20}
    with two_servers(resolve(DEFAULT_MODEL)) as (plain, drafting):
        assert said(drafting, **request) == said(plain, **request)
        assert accepted(drafting) >= 4
