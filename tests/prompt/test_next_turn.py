"""What is foreseen of a chat's next prompt is checked against that prompt, as a caller would send it."""

import json

import pytest
from msgspec.structs import replace

from radix.tokens import WIDTH, pack
from runtime.prompt.calls.format import Call
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import CallStart, Marker, Text, Thinking, ThinkingDelta, ToolCall, ToolResult
from runtime.prompt.next_turn import Exchange
from runtime.prompt.replies.parts import join_deltas
from runtime.prompt.templates.render import Renderer
from runtime.prompt.tokenizer import Tokenizer
from tests.support.prompts import WEATHER, assistant, chat, ids_of, open_reader, system, user
from tests.support.templates import NAMED_TOKENS, OWN, PUBLISHED, backend_for, codec_for, source_of

POPULAR = "qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "llama3_1", "HuggingFaceTB-SmolLM3-3B"
POPULAR += ("mistralai-Mistral-Nemo-Instruct-2407",)  # it prints the ids of calls
POPULAR += ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use",)  # it ends the last result otherwise than earlier ones
TEMPLATES = [*OWN, *(pytest.param(name, marks=pytest.mark.slow) for name in POPULAR if name in PUBLISHED)]

ARGUMENTS = {"zone": "north", "days": 2}
HISTORY = system("Be brief."), user("Which city?"), assistant(Thinking("Hm."), "Paris."), user("And the weather?")
CALL = ToolCall("call_123456789", "weather", ARGUMENTS)
ROUND = assistant(Thinking("Look."), CALL), user(ToolResult(CALL.id, ("Dry.",)))


def reply_to(codec, conversation, text, *, thought=None, calls=False):
    """A reply in the template's own formats, read by the real reader."""
    renderer = codec._renderer(conversation)
    prompt = codec.encode(conversation, "tenant")
    if calls:
        text += renderer.dialect.calls.write([Call("weather", ARGUMENTS, "abcDEF123")])
    if format := renderer.reasoning:
        if prompt.opens_thinking:
            text = format.written(thought or "").removeprefix(format.opening + format.padding) + text
        elif thought is not None:
            text = format.written(thought) + text
        elif not calls:
            text = format.answer_opening + text
    tokens = codec.tokenizer.encode(text)[len(codec.tokenizer.opening) :]
    reader = open_reader(codec, conversation)
    deltas = [delta for token in tokens for delta in reader.push(token)] + reader.flush()
    return Exchange(conversation, "tenant", prompt.tokens, pack([*tokens, *codec.tokenizer.eos_token_ids]), deltas)


def next_prompt(codec, exchange, text="NEW"):
    blocks = []
    for part in join_deltas(exchange.deltas):
        if part.kind is CallStart:
            blocks.append(ToolCall(f"toolu_0f3a9c51d7e2{part.id_suffix}", part.name, json.loads(part.text)))
        else:
            blocks.append(Thinking(part.text) if part.kind is ThinkingDelta else Text(part.text))
    results = [ToolResult(block.id, (text,)) for block in blocks if isinstance(block, ToolCall)]
    messages = *exchange.conversation.messages, assistant(*blocks), user(*results or [text])
    return pack(ids_of(codec, replace(exchange.conversation, messages=messages)))


def foreseen(codec, exchange, max_tokens=10_000):
    history = codec.next_turns.rewritten_history(exchange, max_tokens)
    return history and history.tokens


def decoded(codec, tokens):
    return codec.tokenizer.decode(memoryview(tokens).cast("i"))


def exchanges(codec):
    for thinks in True, False:
        options = {"template_options": {"enable_thinking": thinks}}
        thought = "I know." if thinks else None
        yield reply_to(codec, chat(user("Why?"), **options), "It is dry.", thought=thought)
        yield reply_to(codec, chat(*HISTORY, **options), "It is dry. \n", thought=thought)
        for calls in True, False:
            looping = chat(*HISTORY, *ROUND, tools=(WEATHER,), tools_first=calls, **options)
            yield reply_to(codec, looping, "" if calls else "It is dry.", thought=thought, calls=calls)
    yield reply_to(codec, chat(*HISTORY), "It is dry.", thought="")


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_history_is_foreseen_just_where_text_is_rewritten_and_it_ends_at_the_new_message(template):
    codec = codec_for(template)
    for exchange in exchanges(codec):
        history = foreseen(codec, exchange)
        real = next_prompt(codec, exchange)
        is_kept = decoded(codec, real).startswith(decoded(codec, exchange.prompt + exchange.reply[:-WIDTH]))
        assert (history is None) == (is_kept and real.startswith(exchange.prompt))
        if history:
            assert real.startswith(history) and next_prompt(codec, exchange, "\n\nNEW").startswith(history)
            unforeseen = decoded(codec, real[len(history) :]).partition("NEW")[0]
            assert len(unforeseen.strip()) <= 2 or "abcDEF123" in unforeseen or "9c51d7e2" in unforeseen


@pytest.fixture
def rendered(monkeypatch):
    """The conversations that are rendered from now on."""
    conversations = []
    render = Renderer.render

    def note(renderer, conversation, *args):
        conversations.append(conversation)
        return render(renderer, conversation, *args)

    monkeypatch.setattr(Renderer, "render", note)
    return conversations


@pytest.mark.parametrize("calls", [False, True])
def test_a_reply_that_is_kept_costs_no_rendering_of_its_chat(rendered, calls):
    codec = codec_for("chatml")
    exchange = reply_to(codec, chat(*HISTORY, *ROUND, tools=(WEATHER,)), "" if calls else " So \n", calls=calls)
    foreseen(codec, exchange)  # this learns the habits
    rendered.clear()
    assert foreseen(codec, exchange) is None
    assert len(rendered) == 2 * calls and not any(HISTORY[1] in each.messages for each in rendered)


@pytest.mark.parametrize("template", ["chatml", "bare_json"])
def test_the_same_text_in_other_tokens_is_no_rewrite(template):
    codec = codec_for(template)
    exchange = reply_to(codec, chat(*HISTORY, *ROUND, tools=(WEATHER,)), "", calls=True)
    letters = [token for letter in decoded(codec, exchange.reply[:-WIDTH]) for token in ids_of(codec, letter)[1:]]
    assert len(letters) > len(exchange.reply) // WIDTH
    respelt = exchange._replace(reply=pack(letters) + exchange.reply[-WIDTH:])
    assert foreseen(codec, respelt) is None


def test_a_special_token_amid_a_reply_is_no_rewrite():
    codec = codec_for("chatml")
    exchange = reply_to(codec, chat(*HISTORY), "It is<|im_start|> dry.")
    assert "".join(delta.text for delta in exchange.deltas) == "It is dry."
    assert foreseen(codec, exchange) is None


@pytest.mark.parametrize(("text", "calls"), [("So", False), ("So \n", False), ("So it is.\n", True)])
def test_a_prompt_whose_last_token_merges_with_the_reply_is_rewritten(text, calls):
    backend = backend_for("hermes")
    backend.add_tokens(["\nSo"])
    codec = Codec(Tokenizer(backend, NAMED_TOKENS), {"default": source_of("hermes")})
    exchange = reply_to(codec, chat(user("Why?"), tools=(WEATHER,)), text, calls=calls)
    real = next_prompt(codec, exchange)
    assert decoded(codec, real).startswith(decoded(codec, exchange.prompt + exchange.reply[:-WIDTH]))
    assert not real.startswith(exchange.prompt)
    assert real.startswith(foreseen(codec, exchange))


def test_a_call_that_the_template_spells_otherwise_is_a_rewrite():
    codec = codec_for("hermes")
    written = '<tool_call>\n{"name": "weather", "arguments": {"zone" : "north",  "days":2}}\n</tool_call>'
    exchange = reply_to(codec, chat(*HISTORY, tools=(WEATHER,)), written)
    assert next_prompt(codec, exchange).startswith(foreseen(codec, exchange))


def test_a_prefill_and_its_reply_come_back_as_one_message():
    codec = codec_for("forgetful")
    begun = chat(*HISTORY, assistant(Text("It is", Marker())), prefill=True)
    history = foreseen(codec, reply_to(codec, begun, " dry."))
    real = pack(ids_of(codec, chat(*HISTORY, assistant("It is dry."), user("NEW"))))
    assert real.startswith(history) and decoded(codec, real[len(history) :]).startswith("NEW")


def test_a_history_that_leaves_no_room_for_a_new_message_is_not_foreseen():
    codec = codec_for("forgetful")
    exchange = reply_to(codec, chat(*HISTORY), "It is dry.", thought="Hm.")
    length = len(foreseen(codec, exchange)) // WIDTH
    assert foreseen(codec, exchange, length + 1)
    assert foreseen(codec, exchange, length) is None
