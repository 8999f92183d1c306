"""Where a chat template comes from, and that no text is lost in it without a word."""

import json

import pytest

from runtime.errors import ConfigError, InvalidRequestError
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import ToolCall, ToolResult
from tests.support.prompts import (
    CLOCK,
    TEMPLATES,
    assistant,
    chat,
    system,
    text_of,
    user,
    write_tokenizer,
)

LINES = "{% for message in messages %}\n{{ message.role }}: {{ message.content }}\n{% endfor %}\n"
SGLANG_KIND = json.dumps(
    {
        "name": "mine",
        "system": "<|im_start|>system",
        "user": "<|im_start|>user",
        "sep_style": "CHATML",
        "sep": "<|im_end|>",
    }
)
WORDS = ["RULES", "ASKED", "REPLIED", "AGAIN", "LOOKING", "ARGUMENT", "RESULT", "THANKS"]
EVERY_ROLE = chat(
    system("RULES"),
    user("ASKED"),
    assistant("REPLIED"),
    user("AGAIN"),
    assistant("LOOKING", ToolCall("call00001", "clock", {"at": "ARGUMENT"})),
    user(ToolResult("call00001", ("RESULT",)), "THANKS"),
    tools=(CLOCK,),
)


def with_flag(folder, content, name="mine.jinja"):
    (write_tokenizer(folder) / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Codec.load(folder, str(folder / name), None)


def each_message(body):
    return "{% for message in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.jinja", LINES.encode("utf-8-sig")),
        ("mine.jinja", LINES.replace("\n", "\r\n")),
        ("mine.json", json.dumps({"chat_template": LINES}).encode("utf-8-sig")),
        ("mine.json", json.dumps({"chat_template": [{"name": "default", "template": LINES}]})),
        ("mine.json", json.dumps({"chat_template": {"default": LINES}})),
        ("mine.txt", json.dumps({"chat_template": LINES}, indent=2)),
    ],
    ids=["BOM", "CRLF", "JSON", "JSON list", "JSON object", "JSON by another name"],
)
def test_the_flag_takes_a_template_however_it_was_saved(tmp_path, name, content):
    assert text_of(with_flag(tmp_path, content, name), chat(system("S"), user("U"))) == "system: S\nuser: U\n"


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("mine.json", SGLANG_KIND, "SGLang's JSON kind"),
        ("mine.jinja", SGLANG_KIND, "SGLang's JSON kind"),
        ("mine.json", json.dumps({"chat_template": LINES})[:-1], "not valid JSON"),
        ("mine.json", json.dumps({"chat_template": [LINES]}), "must be a Jinja text"),
        ("mine.json", json.dumps({"chat_template": {"rag": LINES}}), 'none is named "default"'),
        ("mine.jinja", LINES.encode("utf-16"), "not in UTF-8"),
        ("mine.jinja", LINES.encode("utf-16-le"), "leaves out the text of a user's message"),
        ("mine.jinja", "", "leaves out the text of a user's message"),
    ],
    ids=["SGLang's", "SGLang's by another name", "cut", "no names", "no default", "UTF-16", "UTF-16 bare", "empty"],
)
def test_the_flag_refuses_what_is_no_template(tmp_path, name, content, complaint):
    with pytest.raises(ConfigError, match=complaint):
        with_flag(tmp_path, content, name)


def test_the_flag_refuses_the_name_of_a_built_in_template(tmp_path):
    with pytest.raises(ConfigError, match=r"chatml: there is no such file.*SGLang's built-in"):
        Codec.load(tmp_path, "chatml", None)


def test_a_models_templates_are_taken_in_order_and_without_a_bom(tmp_path):
    write_tokenizer(tmp_path, chat_template="config " + LINES)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/default.jinja").write_text("additional " + LINES)
    (tmp_path / "chat_template.jinja").write_text("jinja " + LINES, encoding="utf-8-sig")
    (tmp_path / "processor_config.json").write_text(json.dumps({"chat_template": "processor " + LINES}))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json " + LINES}))
    for word, file in [
        ("additional", "additional_chat_templates/default.jinja"),
        ("jinja", "chat_template.jinja"),
        ("config", "tokenizer_config.json"),
        ("processor", "processor_config.json"),
        ("json", "chat_template.json"),
    ]:
        assert text_of(Codec.load(tmp_path, None, None), chat(user("U"))) == f"{word} user: U\n"
        (tmp_path / file).unlink()


@pytest.mark.parametrize("name", ["default", "tool_use"])
@pytest.mark.parametrize(
    ("source", "whose"),
    [
        (each_message("{{ message.role }}: {{ message.text }}"), "a user's"),
        ("{% for message in conversation %}{{ message.content }}{% endfor %}", "a user's"),
        (each_message("{{ message.content if message.role in ('human', 'assistant') }}"), "a user's"),
        (each_message("{{ message.content if message.role in ('user', 'model') }}"), "the assistant's"),
    ],
)
def test_a_models_template_that_drops_a_role_is_refused_at_start_up(tmp_path, name, source, whose):
    write_tokenizer(tmp_path, chat_template={"default": LINES, name: source})
    with pytest.raises(ConfigError, match=f"leaves out the text of {whose} message.*--chat-template"):
        Codec.load(tmp_path, None, None)


_TEXT_PARTS = "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
_RAISE = "{{ raise_exception('no such role') }}"


@pytest.mark.parametrize(
    "source",
    [
        each_message("{{ message.content if message.role != 'system' }}|"),
        each_message("{{ message.content if message.role != 'tool' }}|"),
        each_message("{% if message.role in ('system', 'tool') %}" + _RAISE + "{% endif %}{{ message.content }}|"),
        each_message(_TEXT_PARTS + "|"),
        each_message("{% if message.role == 'system' %}{{ message.content }}{% else %}" + _TEXT_PARTS + "{% endif %}|"),
        TEMPLATES["bare_json"].replace("message.content | trim", "message.content if not message.tool_calls"),
    ],
    ids=["drops system", "drops tool", "raises", "only parts", "parts but for system", "drops text beside a call"],
)
def test_what_a_template_would_drop_is_shown_in_another_way(codec_of, source):
    text = text_of(codec_of(source), EVERY_ROLE)
    assert [text.count(word) for word in WORDS] == [1] * len(WORDS)
    assert sorted(WORDS, key=text.index) == WORDS
    assert "'text'" not in text


def test_a_template_for_one_message_gets_the_system_text_in_it_and_warns(tmp_path, caplog):
    codec = with_flag(tmp_path, "Q: {{ messages[0].content }}")
    assert "several turns" in caplog.text
    assert text_of(codec, chat(system("S"), user("U"))) == "Q: S\n\nU"


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("{{ messages[0].content }}", "messages.1.content.0"),
        ("{{ messages[-1].content }}", "system.0"),
        ("{% for message in messages[:5] %}{{ message.content }}{% endfor %}", "messages.4.content.0"),
        (each_message("{{ message.content if 'AGAIN' not in message.content }}"), "messages.2.content.0"),
    ],
)
def test_a_request_that_would_lose_text_is_refused_by_its_path(codec_of, source, path):
    conversation = chat(*EVERY_ROLE.messages[:4], assistant("MORE"), user("LAST"))
    with pytest.raises(InvalidRequestError, match=f"{path}: the model's chat template leaves this out"):
        codec_of(source).encode(conversation, "t")
