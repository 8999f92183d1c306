"""A model that writes channels, through the official SDKs. A script stands for the model."""

import pytest
from tokenizers import Tokenizer

from tests.support.chats import HELLO, WEATHER, WEATHER_FUNCTION, anthropic_client, call_text, openai_client
from tests.support.models import make_config
from tests.support.prompts import kind_for, template_source, write_tokenizer
from tests.support.server import LiveServer, ScriptedRunner

REPLIES = {
    "channels": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
    "thought": "<|channel>thought\nHm.\n<channel|>{}<turn|>",
}
harmony = pytest.mark.parametrize("server", ["channels"], indirect=True)


@pytest.fixture(scope="module", params=REPLIES)
def server(request, tmp_path_factory):
    """The config's only EOS is one that these models never write."""
    folder = tmp_path_factory.mktemp("channels")
    write_tokenizer(folder, kind_for(request.param), chat_template=template_source(request.param))
    make_config(folder, eos_token_id=Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("</s>"))
    with LiveServer(ScriptedRunner(), model=folder, load_format="dummy") as server:
        server.reply = REPLIES[request.param]
        yield server
        server.check_idle()


def say(server, text):
    server.runner.script = server.service.codec.tokenizer.encode(f"{text} and so on")[1:]
    return len(server.service.codec.tokenizer.encode(text)) - 1


def complete(server, **fields):
    """The reasoning, the content and the finish reason, which a stream must agree on."""
    fields = {"model": "any", "messages": HELLO, "max_tokens": 200} | fields
    with openai_client(server) as client:
        [choice] = client.chat.completions.create(**fields).choices
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **fields)]
    whole = [getattr(choice.message, name, None) or "" for name in ("reasoning_content", "content")]
    for name, text in zip(("reasoning_content", "content"), whole, strict=True):
        assert "".join(getattr(chunk.delta, name, None) or "" for chunk in chunks) == text
    assert chunks[-1].finish_reason == choice.finish_reason
    return *whole, choice.finish_reason


def message(server, **fields):
    """The blocks and the stop reason, likewise."""

    def summary(reply):
        blocks = [(block.type, getattr(block, block.type, None) or block.input) for block in reply.content]
        return *blocks, reply.stop_reason

    fields = {"model": "any", "messages": HELLO, "max_tokens": 200} | fields
    with anthropic_client(server) as client, client.messages.stream(**fields) as stream:
        streamed = summary(stream.get_final_message())
        assert summary(client.messages.create(**fields)) == streamed
    return streamed


def test_reasoning_and_answer_are_apart_and_the_format_ends_the_reply(server):
    say(server, server.reply.format("So 🙂."))
    assert complete(server) == ("Hm.", "So 🙂.", "stop")
    assert message(server) == (("thinking", "Hm."), ("text", "So 🙂."), "end_turn")


def test_a_limit_or_a_stop_string_cuts_the_reply(server):
    after_thinking = say(server, server.reply.partition("Hm.")[0] + "Hm.")
    say(server, server.reply.format("So. Hm! More"))
    assert complete(server, max_tokens=2) == ("", "", "length")
    assert complete(server, max_tokens=after_thinking + 2) == ("Hm.", "", "length")
    assert message(server, max_tokens=after_thinking + 2) == (("thinking", "Hm."), "max_tokens")
    assert complete(server, stop=[" Hm", "Hm"]) == ("Hm.", "So.", "stop")
    assert message(server, stop_sequences=["Hm"]) == (("thinking", "Hm."), ("text", "So. "), "stop_sequence")


def test_a_prefill_goes_on_as_the_answer(server):
    say(server, " there." + server.reply.partition("{}")[2])
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert message(server, messages=messages) == (("text", " there."), "end_turn")
    assert complete(server, messages=messages, extra_body={"continue_final_message": True}) == ("", " there.", "stop")


@harmony
def test_a_message_to_a_tool_that_was_not_offered_is_reasoning_and_ends_the_reply(server):
    say(server, "<|channel|>commentary to=python <|constrain|>code<|message|>1 + 1<|call|>")
    assert complete(server) == ("1 + 1", "", "stop")


@harmony
def test_both_apis_set_the_effort(server):
    def prompt_of(ask, **fields):
        records = []
        server.service.observers.append(records.append)
        ask(server, **fields)
        server.check_idle()
        return server.service.codec.tokenizer.decode(memoryview(records[-1].prompt.tokens).cast("i"))

    say(server, server.reply.format("So."))
    assert ", medium<|end|>" in prompt_of(message)
    assert ", high<|end|>" in prompt_of(message, output_config={"effort": "high"})
    assert ", low<|end|>" in prompt_of(complete, reasoning_effort="low")


@pytest.mark.slow
def test_a_call_follows_the_reasoning(server):
    arguments = {"city": "Paris", "metric": True}
    say(server, server.reply.format(call_text("get_weather", arguments)))
    assert message(server, tools=[WEATHER]) == (("thinking", "Hm."), ("tool_use", arguments), "tool_use")
    assert complete(server, tools=[WEATHER_FUNCTION]) == ("Hm.", "", "tool_calls")
