"""Images in prompts: their tokens against `transformers`, their keys, their markers and their limits."""

from functools import cache

import pytest
import transformers
from msgspec.structs import replace

from radix.contract.billing import MAX_BREAKPOINTS
from radix.tokens import WIDTH, common_length, pack, unpack
from runtime.config import Config
from runtime.errors import InvalidRequestError, PromptTooLongError
from runtime.images.limits import MAX_IMAGES
from runtime.images.sight import find_sight
from runtime.model.config import resolve
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Image, Marker, Text, ToolCall, ToolResult
from runtime.scheduling.step import MAX_SAVES
from tests.support.pictures import noise, saved
from tests.support.prompts import CLOCK, SHARED, assistant, chat, system, user
from tests.support.vision import VisionOracle, write_vision_case

FAMILIES = "idefics3", "qwen3_5", "gemma3", "gemma4"
PUBLISHED = {
    "smolvlm": "idefics3",
    "qwen3_5_think": "qwen3_5",
    "qwen3_6_v2": "qwen3_5",
    "qwen3_8_v2": "qwen3_5",
    "gemma4_v5": "gemma4",
    "gemma4_v10": "gemma4",
}
pytestmark = pytest.mark.slow
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
MODELS = [*FAMILIES, *(pytest.param(f"{name}.jinja", marks=needs_shared) for name in PUBLISHED)]

ONLY_STRINGS = "{% for message in messages %}{{ message.role + ': ' + message.content + '\n' }}{% endfor %}"
MARK = Marker()
PICTURES = {"a": noise(64, 48, 1), "b": noise(24, 56, 2), "c": noise(64, 48, 3)}
A, B, C = (Image(saved(picture), name) for name, picture in PICTURES.items())


def call(number):
    return ToolCall(f"call0000{number}", CLOCK.name, {})


def result(number, *content, **fields):
    return ToolResult(f"call0000{number}", content, **fields)


CHATS = {
    "image first": chat(user(A, "What is it?")),
    "image alone": chat(user(A)),
    "between texts": chat(system("Be brief."), user("Is\n", A, " like ", B, C, "\nor not?")),
    "two turns": chat(user("Look", A), assistant("Noise."), user(B, "And this?"), assistant("More."), user("Why?")),
    "numbered": chat(user(A), assistant("Noise."), user("And", B), template_options={"add_vision_id": True}),
}
LOOP = (
    user("Go", A),
    assistant(call(1)),
    user(result(1, "Clicked.", B)),
    assistant(call(2)),
    user(result(2, C, "Typed.")),
    assistant("Done."),
    user(A),
)


class Model:
    def __init__(self, folder, template=None, lookback=None):
        self.folder = folder
        self.template = template
        self.sight = find_sight(Config(model_path=str(folder)), folder)
        self.codec = Codec.load(folder, template and str(template), lookback, sight=self.sight)

    def encode(self, conversation, max_tokens=None):
        return self.codec.encode(conversation, "tenant", max_tokens)

    def shown(self, prompt, end=None):
        """A prompt's text, with each image's name in place of its tokens."""
        tokens = unpack(prompt.tokens)[:end].tolist()
        pieces = [self.codec.tokenizer.piece(token) for token in tokens]
        for image in prompt.images:
            if image.start < len(tokens):
                pieces[image.start] = (f"[{image.name}]" if image.end <= len(tokens) else "[cut]").encode()
        return b"".join(pieces).decode()


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return cache(lambda family: write_vision_case(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def model_for(folder_for):
    """A tiny model by its family, or by the published template that it is to have."""

    @cache
    def make(name):
        if name in FAMILIES:
            return Model(folder_for(name))
        return Model(folder_for(PUBLISHED[name.removesuffix(".jinja")]), SHARED / "chat-templates" / name)

    return make


@pytest.fixture
def with_template(folder_for, tmp_path):
    def make(family, source):
        (tmp_path / "own.jinja").write_text(source)
        return Model(folder_for(family), tmp_path / "own.jinja")

    return make


def as_transformers(conversation):
    """The messages as its users write them, and their pictures."""
    pictures = []

    def parts(blocks):
        pictures.extend(PICTURES[block.name] for block in blocks if isinstance(block, Image))
        texts = [getattr(block, "text", block) for block in blocks]
        return [{"type": "text", "text": text} if isinstance(text, str) else {"type": "image"} for text in texts]

    messages = []
    for message in conversation.messages:
        match message.blocks[0]:
            case ToolCall(id, name, arguments):
                calls = [{"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            case ToolResult(id, content):
                messages.append({"role": "tool", "tool_call_id": id, "content": parts(content)})
            case _:
                messages.append({"role": message.role, "content": parts(message.blocks)})
    return messages, pictures


@cache
def oracles(folder):
    return VisionOracle(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def expected_ids(model, conversation):
    oracle, tokenizer = oracles(model.folder)
    messages, pictures = as_transformers(conversation)
    template = model.template and model.template.read_text()
    if messages[0]["role"] == "system" and oracle.config.model_type == "gemma4":  # it pads each part with a space
        messages[0]["content"] = messages[0]["content"][0]["text"]
    options = {"chat_template": template, "add_generation_prompt": True, **conversation.template_options}
    return oracle.input_ids(tokenizer.apply_chat_template(messages, tokenize=False, **options), pictures)


@pytest.mark.parametrize("name", MODELS)
def test_the_inputs_are_those_of_transformers(model_for, name):
    model = model_for(name)
    shows_results = name not in ("idefics3", "smolvlm.jinja")
    for conversation in [*CHATS.values(), *[chat(*LOOP[:5]), chat(*LOOP)] * shows_results]:
        assert unpack(model.encode(conversation).inputs).tolist() == expected_ids(model, conversation)


@pytest.mark.real_model
def test_smolvlm_gets_the_ids_of_its_processor():
    folder = resolve("HuggingFaceTB/SmolVLM-256M-Instruct", "auto")
    model = Model(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    for conversation in CHATS["image first"], CHATS["between texts"], CHATS["two turns"]:
        messages, pictures = as_transformers(conversation)
        parts = [part for message in messages for part in message["content"] if part["type"] == "image"]
        for part, picture in zip(parts, pictures, strict=True):
            part["image"] = picture
        [expected] = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
        assert unpack(model.encode(conversation).inputs).tolist() == list(expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_keys_fill_each_span_and_tell_images_of_one_size_apart(model_for, name):
    model = model_for(name)
    first, other, again = (model.encode(chat(user("See", each, "it"))) for each in (A, C, replace(A, name="x")))
    [image] = first.images
    assert (unpack(first.tokens) < 0).nonzero()[0].tolist() == list(range(image.start, image.end))
    assert first.inputs == other.inputs and common_length(first.tokens, other.tokens) == image.start
    assert first.tokens == again.tokens
    assert not image.data and image.grid == oracles(model.folder)[0].grid(PICTURES["a"])


@pytest.mark.parametrize("name", MODELS)
def test_a_history_with_images_starts_the_next_prompt(model_for, name):
    model = model_for(name)
    for messages in LOOP[:5], CHATS["two turns"].messages:
        whole = model.encode(chat(*messages, tools=(CLOCK,)))
        for length in 1, 3:
            earlier = model.encode(chat(*messages[:length], tools=(CLOCK,)))
            assert whole.tokens.startswith(earlier.tokens[: earlier.spans[-1].end * WIDTH])
            assert earlier.images == whole.images[: len(earlier.images)]


@pytest.mark.parametrize("name", MODELS)
def test_each_image_stays_with_its_result_when_results_come_out_of_order(model_for, name):
    model = model_for(name)
    results = user(result(2, "Second", A), result(1, "First", B, C), "Then", A)
    prompt = model.encode(chat(user("Go"), assistant(call(1), call(2)), results, tools=(CLOCK,)))
    shown = model.shown(prompt)
    assert shown.index("First") < shown.index("[b]") < shown.index("[c]") < shown.index("Second") < shown.index("[a]")
    places = "1.content.1", "1.content.2", "0.content.1", "3"
    assert prompt.image_paths == tuple(f"messages.2.content.{place}" for place in places)


@pytest.mark.parametrize("name", MODELS)
def test_a_text_that_spells_a_placeholder_stays_text(model_for, name):
    model = model_for(name)
    spelt = model.sight.placeholder + oracles(model.folder)[0].family.feature
    messages = system(spelt), user(spelt, A), assistant(spelt, call(1)), user(result(1, spelt, B))
    prompt = model.encode(chat(*messages))
    assert model.shown(prompt).count(spelt) == 4 and len(prompt.images) == 2
    assert model.sight.feature_id not in unpack(prompt.tokens)


@pytest.mark.parametrize("name", MODELS)
def test_markers_end_where_their_images_do(model_for, name):
    model = model_for(name)
    messages = (
        user(Text("Before", MARK), replace(A, marker=MARK), Text("After", MARK)),
        assistant(call(1)),
        user(result(1, "Clicked", B, marker=MARK), "Later"),
    )
    prompt = model.encode(chat(*messages))
    ends = [model.shown(prompt, point.position).rstrip() for point in prompt.breakpoints]
    assert all(map(str.endswith, ends, ["Before", "[a]", "After", "[b]"])) and len(ends) == 4
    assert {span.path: span.end for span in prompt.spans}["messages.0.content.1"] == prompt.breakpoints[1].position
    unmarked = user("Before", A, "After"), assistant(call(1)), user(result(1, "Clicked", B), "Later")
    assert prompt.tokens == model.encode(chat(*unmarked)).tokens


def test_a_marker_ahead_of_a_result_covers_none_of_its_images(model_for):
    model = model_for("qwen3_5")
    results = user(result(2, "Second", marker=MARK), result(1, A))
    prompt = model.encode(chat(user("Go"), assistant(call(1), call(2)), results))
    assert prompt.breakpoints[0].position <= prompt.images[0].start


def test_look_back_counts_an_image_as_a_block(folder_for):
    prompt = Model(folder_for("qwen3_5"), lookback=2).encode(chat(user("One", A, B, Text("Four", MARK))))
    assert prompt.breakpoints[0].lookback_from == prompt.images[1].end


def test_a_template_that_takes_only_strings_gets_the_placeholder_as_text(with_template):
    model = with_template("qwen3_5", ONLY_STRINGS)
    conversation = chat(user("One", "Two", A, "Three"), assistant(call(1)), user(result(1, B, is_error=True)))
    shown = model.shown(model.encode(conversation))
    assert shown.startswith("user: One\nTwo[a]Three\n") and "<tool_response>\nError: [b]\n</tool_response>" in shown
    assert model.codec.text(conversation) == shown.replace("[a]", "[b]").replace("[b]", model.sight.placeholder)


@pytest.mark.parametrize(("repeats", "count"), [("0 if loop.first and not loop.last else 1", 0), ("2", 2)])
def test_a_template_that_drops_or_repeats_an_image_is_refused(with_template, repeats, count):
    source = (
        "{% for message in messages %}{% set repeats = " + repeats + " %}"
        "{{ message.content | replace('<image>', '<image>' * repeats) }}{% endfor %}"
    )
    with pytest.raises(InvalidRequestError, match=f"images is 1, but .* template writes <image> {count} times"):
        with_template("idefics3", source).encode(chat(user(A, "What?"), assistant("Noise."), user("Why?")))


def test_an_image_is_refused_where_nothing_can_see_it(model_for, codec_of):
    with pytest.raises(InvalidRequestError, match=r"system\.0: a system message cannot hold an image"):
        model_for("qwen3_5").encode(chat(system(A), user("What?")))
    with pytest.raises(InvalidRequestError, match="a: this model sees no images"):
        codec_of("chatml").encode(chat(user(A)), "tenant")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_raw_prompt_has_one_placeholder_for_each_image(model_for, name):
    model = model_for(name)
    oracle, _ = oracles(model.folder)
    text = f"Is{oracle.placeholder}like{oracle.placeholder}?"
    expected = oracle.input_ids(text, [PICTURES["a"], PICTURES["b"]])
    ids = pack(oracle.tokenizer.encode(text, add_special_tokens=False).ids)
    from_ids = model.codec.raw_prompt(ids, [A, B])
    assert unpack(from_ids.inputs).tolist() == expected and [image.name for image in from_ids.images] == ["a", "b"]
    assert model.codec.encode_raw(text, [A, B], "tenant") == from_ids
    assert model.codec.encode(text, "tenant").tokens == ids == model.codec.raw_prompt(ids).tokens

    for wrong, images in (ids, [A]), (ids, [A, B, C]), (pack(expected), [A, B]):
        with pytest.raises(InvalidRequestError, match="once for each image") as refusal:
            model.codec.raw_prompt(wrong, images)
        assert f"write {oracle.placeholder} " in str(refusal.value)


def test_too_many_images_are_refused_before_most_are_read(folder_for, monkeypatch):
    model = Model(folder_for("gemma3"))
    measure, names = model.sight.measure, []
    monkeypatch.setattr(model.sight, "measure", lambda data, name: names.append(name) or measure(data, name))
    with pytest.raises(InvalidRequestError, match=f"b: a request may have at most {MAX_IMAGES:,} images"):
        model.encode(chat(user(*[A] * MAX_IMAGES, B)))
    assert not names
    with pytest.raises(PromptTooLongError, match=f"prompt is too long: {38 * MAX_IMAGES} tokens > 100 maximum"):
        model.encode(chat(user(*[A] * MAX_IMAGES)), max_tokens=100)
    assert len(names) == 3


def test_the_last_images_end_at_checkpoints(folder_for):
    model = Model(folder_for("qwen3_5"))
    model.codec.enable_checkpoints()
    prompt = model.encode(chat(user(*[A] * 20, B, "Which?")))
    other = model.encode(chat(user(*[A] * 20, B, "Are they alike?")))
    assert common_length(prompt.tokens, other.tokens) in prompt.checkpoints
    assert prompt.images[-2].end in prompt.checkpoints and len(prompt.checkpoints) <= MAX_SAVES - MAX_BREAKPOINTS

    placeholder = model.sight.placeholder
    raw = model.codec.encode_raw(f"See {placeholder} and {placeholder}", [A, B], "tenant")
    assert raw.checkpoints == (raw.images[0].end, raw.images[1].end - 1)
