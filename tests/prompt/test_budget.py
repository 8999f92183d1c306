"""A request is measured before it is expanded, so that it costs little memory and holds up no other."""

import re
import tracemalloc

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from runtime.errors import InvalidRequestError, PromptTooLongError
from runtime.prompt import budget, splitter
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Thinking, ThinkingDelta, Tool, ToolCall, ToolReference, ToolResult
from runtime.prompt.templates.template import Template
from runtime.prompt.tokenizer import Tokenizer
from tests.support.prompts import CLOCK, TEMPLATES, assistant, chat, text_of, user, write_tokenizer

LIMIT = 100_000
LARGE = Tool("large", "word " * 2000, {}, deferred=True)
TOOLS_IN_EVERY_TURN = TEMPLATES["hermes"].replace("{{ message.content }}", "{{ message.content }}{{ tools | tojson }}")


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(budget, "MIN_CHARACTERS", LIMIT)


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def called_with(arguments, name="clock", num_results=1):
    return chat(user("U"), assistant(ToolCall("1", name, arguments)), user(*[ToolResult("1", ("R",))] * num_results))


GROWING = {
    "one text": ("hermes", lambda: chat(user("word " * 1_000_000))),
    "a raw text": ("hermes", lambda: "wörd " * 1_000_000),
    "many texts": ("hermes", lambda: chat(*[user("word " * 2000)] * 500)),
    "references": ("hermes", lambda: chat(user(ToolResult("1", (ToolReference("large"),) * 1000)), tools=(LARGE,))),
    "numbers": ("hermes", lambda: called_with({"a": [0.1] * 500_000})),
    "escapes": ("hermes", lambda: called_with({"a": "🙂" + "\x01" * (LIMIT - 1000)})),
    "options": ("hermes", lambda: chat(user("U"), template_options={"a": [[]] * 100_000})),
    "a name in each result": (
        TEMPLATES["hermes"].replace("{{ message.content }}", "{{ message.name | upper }}{{ message.content }}"),
        lambda: called_with({}, "n" * 20_000, num_results=300),
    ),
    "indentation": (
        TEMPLATES["bare_json"].replace("indent=2", "indent=8"),
        lambda: chat(user("U"), tools=(Tool("deep", None, {"a": nested([0] * 2000, 60)}),)),
    ),
    "tools in every turn": (
        TOOLS_IN_EVERY_TURN,
        lambda: chat(*[user("U")] * 300, tools=(Tool("large", LARGE.description, {}),)),
    ),
}


@pytest.mark.parametrize("case", GROWING)
@pytest.mark.parametrize("max_tokens", [1000, None])
def test_what_would_grow_is_refused_before_it_does(codec_of, case, max_tokens):
    template, make = GROWING[case]
    codec = codec_of(template)
    prompt = make()
    tracemalloc.start()
    try:
        with pytest.raises(PromptTooLongError if max_tokens else InvalidRequestError, match="prompt is too long"):
            codec.encode(prompt, "t", max_tokens)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12 * LIMIT


def test_the_limit_grows_with_the_context_and_spares_tools_that_are_not_shown(codec_of):
    codec = codec_of("hermes")
    conversation = chat(user("U"), assistant(Thinking("hm " * LIMIT), "A"), user("V"))
    with pytest.raises(PromptTooLongError):
        codec.encode(conversation, "t", 1000)
    assert codec.encode(conversation, "t", LIMIT) == codec.encode(conversation, "t", 10 * LIMIT)

    deferred = tuple(Tool(f"t{index}", LARGE.description, {}, deferred=True) for index in range(100))
    result = ToolResult("1", (ToolReference("t7"),) * 2)
    assert text_of(codec, chat(user(result), tools=(CLOCK, *deferred))).count(LARGE.description) == 2


@pytest.mark.parametrize("look_up", ["other.role", "other['role']"])
def test_a_template_that_is_quadratic_in_the_messages_is_stopped(codec_of, monkeypatch, look_up):
    inner_loop = "{% for other in messages if " + look_up + " == 'none' %}{% endfor %}"
    codec = codec_of(TEMPLATES["chatml"].replace("<|im_end|>", inner_loop))
    monkeypatch.setattr(budget, "RENDER_CPU_S", 0.01)
    with pytest.raises(InvalidRequestError, match="chat template needs more than"):
        codec.encode(chat(*[user("U")] * 2000), "t")


def test_text_is_measured_as_it_is_after_normalization(tmp_path, monkeypatch):
    path = str(write_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.save(path)
    codec = Codec.load(tmp_path, None, None)
    monkeypatch.delattr(Tokenizer, "encode_runs")
    with pytest.raises(PromptTooLongError):
        codec.encode("\ufdfa" * 20_000, "t", 20_000)  # 3 bytes each, which become 33


def test_a_reader_renders_nothing_since_each_choice_gets_one_on_the_event_loop(codec_of, monkeypatch):
    codec = codec_of("reasoner")
    conversation = chat(user("U"))
    prompt = codec.encode(conversation, "t")
    monkeypatch.delattr(Template, "render")
    reader = codec.reader(conversation, prompt, constrained=False, stop=(), skip_special_tokens=True, keep_stop=False)
    [delta] = reader.push(codec.tokenizer.encode("H")[-1])
    assert delta == ThinkingDelta("H")


@given(
    strings=st.lists(st.text("<a|", min_size=1, max_size=4), max_size=6),
    text=st.text("<a| ", max_size=40),
    window=st.integers(1, 50),
)
def test_splitting_in_windows_by_a_trie_equals_a_flat_search(strings, text, window):
    flat = "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitter, "_WINDOW_CHARACTERS", window)
        assert splitter.Splitter(strings).split(text) == re.split(f"({flat})", text)


def test_references_may_add_less_than_a_prompt_may_hold(codec_of, monkeypatch):
    monkeypatch.setattr(budget, "MIN_REPEATED_CHARACTERS", 15_000)
    codec = codec_of("hermes")
    twice, thrice = [chat(user(ToolResult("1", (ToolReference("large"),) * n)), tools=(LARGE,)) for n in (2, 3)]
    assert codec.encode(twice, "t").tokens
    with pytest.raises(InvalidRequestError, match="prompt is too long"):
        codec.encode(thrice, "t")
