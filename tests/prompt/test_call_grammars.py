"""What a grammar lets a model write, in each format, is a valid call. What the request bars, it cannot write."""

import json

import jsonschema
import pytest
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Tool, ToolChange
from tests.support.calls import PARSER_NAMES, answered, model_of
from tests.support.prompts import CLOCK, WEATHER, chat, joined, shared_text, system, text_of, user

PUBLISHED = [f"chat-templates/{name}" for name in ("qwen2_5", "qwen3_coder", "qwen3_6_v2", "llama3_1", "gemma4_v5")]
PUBLISHED += ["chat-templates/gptoss", "more-templates/GLM-4.6", "more-templates/GLM-4.7-Flash"]
PUBLISHED += [
    "more-templates/Mistral-Small-3.2-24B-Instruct-2506",
    "more-templates/mistralai-Mistral-Nemo-Instruct-2407",
]
MODELS = [*(("chatml", name) for name in PARSER_NAMES), ("hermes", None), ("bare_json", None)]
MODELS += [(template, None) for template in PUBLISHED]
UNTHINKING = {"template_options": {"enable_thinking": False}}

NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/Node"}},
    "required": ["id"],
}
RICH = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "minLength": 2, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[a-c]/\\d$"},
        "day": {"type": "string", "format": "date"},
        "maybe": {"anyOf": [{"type": "number", "minimum": 1, "maximum": 2}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "mixed": {"enum": ["a", 1, None, ["b"]]},
        "list": {"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 1, "maxItems": 3},
        "node": {"$ref": "#/$defs/Node"},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
    },
    "required": ["code", "list"],
    "$defs": {"Node": NODE},
}


def check_valid(blocks, tools):
    schemas = {tool.name: tool.parameters for tool in tools}
    assert blocks
    for name, arguments in blocks:
        jsonschema.validate(json.loads(arguments), schemas[name], format_checker=jsonschema.FormatChecker())


@pytest.mark.slow
@pytest.mark.parametrize(("template", "parser"), MODELS)
@pytest.mark.parametrize("has_tokens", [True, False])
def test_required_calls_are_valid_and_come_back_as_the_same_text(template, parser, has_tokens):
    model = model_of(template, parser, has_tokens=has_tokens)
    for seed, forced in enumerate([None, None, "weather"]):
        asked = chat(user("U"), tools=(WEATHER, CLOCK), tool_choice="required", forced_tool=forced, **UNTHINKING)
        tokens = model.babble(asked, seed)
        deltas = model.deltas(asked, tokens)
        check_valid(joined(deltas), asked.tools)
        assert not forced or [name for name, _ in joined(deltas)] == [forced]
        generated = text_of(model.codec, asked) + model.codec.tokenizer.decode(tokens)
        assert text_of(model.codec, answered(asked, deltas))[: len(generated)] == generated


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm47", "gemma4", "pythonic"])
def test_a_strict_schema_holds_in_a_notation_that_is_not_json(parser):
    model = model_of("chatml", parser)
    for seed, required in enumerate([RICH["required"], list(RICH["properties"])] * 5):
        tool = Tool("f", None, RICH | {"required": required}, strict=True)
        asked = chat(user("U"), tools=(tool,), tool_choice="required")
        check_valid(joined(model.deltas(asked, model.babble(asked, seed))), asked.tools)


@pytest.mark.slow
@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "glm47", "gemma4"])
def test_every_tool_of_a_real_server_can_be_forced(parser):
    model = model_of("chatml", parser)
    listed = json.loads(shared_text("github-mcp-tools.json"))
    tools = tuple(Tool(each["name"], None, each["inputSchema"]) for each in listed)
    for seed, tool in enumerate(tools):
        asked = chat(user("U"), tools=(tool,), tool_choice="required", forced_tool=tool.name)
        check_valid(joined(model.deltas(asked, model.babble(asked, seed))), tools)
    asked = chat(user("U"), tools=tools, tool_choice="required")
    check_valid(joined(model.deltas(asked, model.babble(asked, 0))), tools)


@pytest.mark.parametrize("parser", ["qwen3_coder", "gemma4"])
def test_what_a_notation_cannot_enforce_is_refused_only_if_the_tool_is_strict(parser):
    model = model_of("chatml", parser)
    tool = Tool("f", None, {"properties": {"a": {"type": "string", "format": "duration"}}, "required": ["a"]})
    asked = chat(user("U"), tools=(tool,), tool_choice="required")
    assert joined(model.deltas(asked, model.babble(asked, 0)))[0][0] == "f"
    with pytest.raises(InvalidRequestError, match=r"tool 'f' cannot be enforced.*duration"):
        model.codec.grammar(replace(asked, tools=(replace(tool, strict=True),)), None)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize("pattern", ["^(?!a)b.*$", "(a|^b)c", "[z-a]", r"\bword\b"])
def test_a_sloppy_schema_is_enforced_as_far_as_it_can_be(parser, pattern):
    model = model_of("chatml", parser)
    properties = {"a": {"type": "string", "pattern": pattern}, "n": {"type": "integer", "minimum": 7}}
    tool = Tool("f", None, {"properties": properties, "required": ["a", "n"]})
    asked = chat(user("U"), tools=(tool,), tool_choice="required")
    assert model.accepts(asked, model.written("f", {"a": "bc word", "n": 7}))
    assert not model.accepts(asked, model.written("f", {"a": "bc word", "n": 6}))


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "gemma4"])
def test_a_nested_object_without_properties_takes_any_keys(parser):
    model = model_of("chatml", parser)
    tool = Tool("f", None, {"properties": {"inputs": {"type": "object", "properties": {}}}})
    call = model.written("f", {"inputs": {"a": [1], "b": "c"}})
    assert model.accepts(chat(user("U"), tools=(tool,), tool_choice="required"), call)


@pytest.mark.parametrize("parser", ["qwen3_coder", "gemma4"])
def test_a_tool_that_is_not_strict_may_have_any_keys(parser):
    model = model_of("chatml", parser)
    asked = chat(user("U"), tools=(WEATHER,), parallel_tool_calls=False)
    arguments = {"a b": 1, "f[0]": 2, "größe": 3}
    assert model.accepts(asked, model.written("weather", arguments))
    assert model.blocks(asked, model.written("weather", arguments)) == [
        ("weather", json.dumps(arguments, ensure_ascii=False))
    ]


@pytest.mark.parametrize(("parser", "text"), [("llama3", '{"name": "Bob"}'), ("pythonic", "[weather](link)")])
def test_text_may_start_as_a_barred_call_does(parser, text):
    assert model_of("chatml", parser).accepts(chat(user("U"), tools=(WEATHER,), tool_choice="none"), text)


def calls_of(model):
    """A call to the weather and one to the clock, as this model writes them."""
    forced = [chat(user("U"), tools=(tool,), tool_choice="required", **UNTHINKING) for tool in (WEATHER, CLOCK)]
    forced = [replace(each, parallel_tool_calls=False) for each in forced]
    return [model.codec.tokenizer.decode(model.babble(each, 0)) for each in forced]


@pytest.mark.parametrize(("template", "parser"), [*MODELS[:7], ("chat-templates/gptoss", None)])
@pytest.mark.parametrize("has_tokens", [True, False])
def test_tools_that_are_barred_cannot_be_called(template, parser, has_tokens):
    model = model_of(template, parser, has_tokens=has_tokens)
    weather, clock = calls_of(model)
    prose = "<|channel|>final<|message|>Just <b>text</b>" if "gptoss" in template else "Just <b>text</b>"
    asked = chat(user("U"), tools=(WEATHER, CLOCK))
    for fields, expected in [
        ({"tool_choice": "none"}, [True, False, False]),
        ({"allowed_tools": frozenset({"clock"})}, [True, False, True]),
        ({"allowed_tools": frozenset({"clock"}), "tool_choice": "required"}, [False, False, True]),
    ]:
        assert [model.accepts(replace(asked, **fields), text) for text in (prose, weather, clock)] == expected


def test_a_near_miss_does_not_get_around_a_limit():
    model = model_of("hermes")
    text = '{"name": "weather", "arguments": {"zone": "west"}}'
    asked = chat(user("U"), tools=(WEATHER, CLOCK))
    assert model.blocks(asked, text)[0][0] == "weather"
    strict = replace(asked, tools=(replace(WEATHER, strict=True),))
    removed = replace(asked, messages=(user("U"), system(ToolChange("weather", is_removal=True))))
    for limited in strict, removed, replace(asked, allowed_tools=frozenset({"clock"})):
        assert model.blocks(limited, text) == [("text", text)]
    with pytest.raises(InvalidRequestError, match="'gone' is allowed"):
        model.codec.grammar(replace(asked, allowed_tools=frozenset({"gone"})), None)


@pytest.mark.parametrize("tools", [(), (WEATHER,)])
@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(
    ("template", "options", "opening", "closing"),
    [
        ("reasoner", {}, "", "</think>\n\n"),
        ("reasoner", {"think": False}, "<think>", "</think>"),
        ("chat-templates/gemma4_v5", {"enable_thinking": True}, "<|channel>thought\n", "<channel|>"),
        (
            "chat-templates/gptoss",
            {},
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_is_closed_when_its_budget_is_spent(template, options, opening, closing, has_tokens, tools):
    model = model_of(template, has_tokens=has_tokens)
    asked = chat(user("U"), tools=tools, template_options=options, thinking_budget=20)

    def accepts(num_tokens, end):
        return model.accepts(asked, opening + "q" * num_tokens + end)

    assert len(model.said("qq")) == 2
    assert accepts(3, f"{closing}So.") and accepts(20, closing + "So." * 20)
    assert not accepts(21, f"{closing}So.") and not accepts(20, "So.")
    assert model.accepts(replace(asked, thinking_budget=0), f"{opening}{closing}So.")
