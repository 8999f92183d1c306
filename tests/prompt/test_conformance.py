"""Every chat template either passes all of these checks, or is refused at start-up with the reason and the fix."""

import json
import re
from collections import Counter
from functools import cache

import pytest
from msgspec.structs import replace

from radix.tokens import WIDTH, unpack
from runtime.errors import ConfigError, InvalidRequestError
from runtime.prompt.budget import Budget
from runtime.prompt.conversation import Marker, Text, Thinking, Tool, ToolCall, ToolChange, ToolResult
from runtime.prompt.grammars.subschemas import walk
from runtime.prompt.outline import Outline
from tests.support.prompts import assistant, chat, ids_of, shared_text, system, text_of, user
from tests.support.templates import NAMED_TOKENS, OWN, PUBLISHED, backend_for, codec_for, source_of, tags_of

REFUSED = {"google-translategemma-4b-it": "refuses a plain user message .*source_lang_code"}
WORKING = [*OWN, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED if name not in REFUSED)]
# These need parts, variables, and a list of tools.
NOT_RUN_BY_TRANSFORMERS = {
    "smolvlm",
    "fireworks-ai-llama-3-firefunction-v2",
    "CohereForAI-c4ai-command-r-plus-tool_use",
}

MARK = Marker()


def tool(name, **schemas):
    properties = schemas or {f"{name}_key": {"type": "string", "description": f"{name}_key_told"}}
    return Tool(name, f"{name}_told", {"type": "object", "properties": properties, "required": list(properties)})


def call(number, id=None, name="look"):
    return ToolCall(f"toolu_0123456789abc{number}" if id is None else id, name, {f"{name}_key": f"ARGUMENT{number}"})


def result(number, id=None, **fields):
    return ToolResult(call(number, id).id, (f"RESULT{number}",), **fields)


TOOLS = (tool("look"), tool("fetch"))
RULES = system("RULES")
ASKED = user("ASKED")
REPLIED = assistant("REPLIED")
AGAIN = user("AGAIN")
ROUND = (assistant(call(1)), user(result(1)))

# In these, the words in capitals must reach the model, once each and in their order.
CHATS = {
    "a question": [ASKED],
    "a dialogue": [RULES, ASKED, REPLIED, AGAIN],
    "only a system text": [RULES],
    "several system messages": [RULES, system("DEVELOPER", "BLOCK"), system("THIRD"), ASKED, user("TASK")],
    "a last system message": [RULES, ASKED, system("REMINDER")],
    "a later system message": [RULES, ASKED, REPLIED, system("REMINDER"), AGAIN],
    "later ones, and no first": [ASKED, system("REMINDER"), system("ANOTHER"), REPLIED, AGAIN],
    "two user messages": [ASKED, AGAIN, REPLIED, user("THIRD"), user("FOURTH")],
    "two assistant messages": [ASKED, assistant(Thinking("hm"), "FIRST"), REPLIED, AGAIN],
    "the assistant first": [REPLIED, ASKED],
    "the assistant behind the system text": [RULES, REPLIED, ASKED],
    "the assistant last": [RULES, ASKED, REPLIED],
    "empty messages": [system(""), user(""), assistant(""), ASKED, assistant(), AGAIN, REPLIED, user()],
    "blank messages": [system(" "), user("\n"), assistant(" "), ASKED],
    "reasoning": [ASKED, assistant(Thinking("hm"), "REPLIED"), AGAIN, assistant(Thinking("hm")), user("THIRD")],
    "a tool round": [RULES, ASKED, *ROUND],
    "a finished tool loop": [RULES, ASKED, *ROUND, assistant(call(2)), user(result(2)), REPLIED, AGAIN],
    "text beside a call": [ASKED, assistant("LOOKING", call(1)), user(result(1))],
    "text beside an old call": [ASKED, assistant("LOOKING", call(1)), user(result(1)), REPLIED, AGAIN],
    "reasoning and text beside a call": [ASKED, assistant(Thinking("hm"), "LOOKING", call(1)), user(result(1))],
    "text in a message ahead of the call": [ASKED, assistant("LOOKING"), *ROUND, REPLIED, AGAIN],
    "text behind a result": [ASKED, ROUND[0], user(result(1), "THANKS"), REPLIED, AGAIN],
    "text ahead of a result": [ASKED, ROUND[0], user("THANKS", result(1))],
    "a system message behind a result": [RULES, ASKED, *ROUND, system("REMINDER"), assistant(call(2)), user(result(2))],
    "a call with no result": [ASKED, ROUND[0], AGAIN, REPLIED, user("THIRD")],
    "a call first": [RULES, *ROUND],
    "a result first": [user(result(1)), REPLIED, AGAIN],
    "only a result": [RULES, user(result(1))],
    "a result with no call": [ASKED, user(result(1)), REPLIED, user(result(2), "THANKS")],
    "a result of another call": [ASKED, ROUND[0], user(result(2))],
    "a result that comes late": [ASKED, ROUND[0], AGAIN, REPLIED, user(result(1))],
    "an empty result": [ASKED, ROUND[0], user(ToolResult(call(1).id, ())), REPLIED, AGAIN],
    "a call to a tool that is gone": [ASKED, assistant(call(1, name="gone")), user(result(1))],
    **{
        f"the id {id!r}": [ASKED, assistant(call(1, id)), user(result(1, id))]
        for id in ("", "1", "abcDEF123", "functions.look:0", "é " * 40)
    },
    **{
        f"the arguments {value!r}": [ASKED, assistant(replace(call(1), arguments=value)), user(result(1))]
        for value in ('{"cut": "ARGUMENT', ["ARGUMENT"], {}, "", None, 5, {"a": {"b": ["ARGUMENT", 1.5, None, True]}})
    },
}
# These leave us no choice of how to write them.
NATIVE_CHATS = ["a question", "a dialogue", "two user messages", "the assistant last", "reasoning"]
NATIVE_TOOL_CHATS = [
    "a question",
    "a dialogue",
    "a tool round",
    "a finished tool loop",
    "text beside a call",
    "the id 'abcDEF123'",
]
PREFILLS = {
    "text": [RULES, ASKED, assistant("BEGUN")],
    "nothing else": [assistant("BEGUN")],
    "behind a result": [RULES, ASKED, *ROUND, assistant("BEGUN")],
    "a thinking block": [RULES, ASKED, assistant(Thinking("THOUGHT"), "BEGUN")],
    "a thinking block and no question": [REPLIED, *ROUND, assistant(Thinking("THOUGHT"), "BEGUN")],
    "a thought in the text": [RULES, ASKED, assistant("<think>\nTHOUGHT\n</think>\n\nBEGUN")],
    "the end of a thought": [ASKED, assistant("THOUGHT\n</think>\n\nBEGUN")],
    "an open thought": [ASKED, assistant("<think>\nBEGUN")],
}
ODD_TOOLS = {
    "no description": Tool("ODD", None, TOOLS[0].parameters),
    "no properties": Tool("ODD", "TOLD", {"type": "object"}),
    "an empty schema": Tool("ODD", None, {}),
    "no parameters": Tool("ODD", "TOLD", {"type": "object", "properties": {}}),
    "an unknown one required": Tool("ODD", "TOLD", {"type": "object", "properties": {}, "required": ["absent"]}),
    "no type": tool("ODD", KEY={}),
    "any value": tool("ODD", KEY=True),
    "several types": tool("ODD", KEY={"type": ["string", "null"], "default": None}),
    "a union": tool("ODD", KEY={"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "TOLD"}),
    "one of": tool("ODD", KEY={"oneOf": [{"const": 1}, {"type": "array"}], "default": 1}),
    "numbers to choose from": tool("ODD", KEY={"type": "integer", "enum": [1, 2], "default": 2}),
    "an array of anything": tool("ODD", KEY={"type": "array"}),
    "a tuple": tool("ODD", KEY={"type": "array", "items": [{"type": "string"}, {"type": "number"}]}),
    "a map": tool("ODD", KEY={"type": "object", "additionalProperties": True}),
    "a reference": tool("ODD", KEY={"$ref": "#"}),
    "texts in an array": tool(
        "ODD", KEY={"type": "array", "items": tool("", INNER={"type": "string", "description": "TOLD"}).parameters}
    ),
    "values in an array": tool("ODD", KEY={"type": "array", "items": {"type": "string", "enum": ["ONE", "TWO"]}}),
    "texts in a union": tool("ODD", KEY={"anyOf": [{"const": "ONE"}, {"type": "null", "description": "TOLD"}]}),
    "definitions": Tool(
        "ODD",
        None,
        tool("", KEY={"$ref": "#/$defs/a"}).parameters
        | {"description": "TOLD", "$defs": {"a": tool("", INNER={"enum": ["ONE", "TWO"]}).parameters}},
    ),
    "keys named as keywords": tool(
        "ODD", **{key: {"type": "string", "description": key.upper()} for key in ("items", "type", "description")}
    ),
}


@pytest.fixture(scope="module", params=WORKING)
def name(request):
    return request.param


@pytest.fixture
def codec(name):
    return codec_for(name)


def words_of(value):
    """The words in capitals, in their order."""
    return [word for word in re.findall(r"\b[A-Z]{3,}\d?\b", repr(value).replace("\\n", " ")) if word != "DEF"]


def check_each(codec, conversations, check):
    """Checks the text of every conversation before it fails, so that one run shows all of a template's faults."""
    faults = {}
    for title, conversation in conversations.items():
        try:
            check(conversation, text_of(codec, conversation))
        except (AssertionError, InvalidRequestError) as error:
            faults[title] = str(error).splitlines()[0][:150]
    if faults:
        pytest.fail(str(faults))


def has_all_words(conversation, text):
    words = words_of(conversation.messages)
    assert [word for word in words if text.count(word) != 1] == []
    assert sorted(words, key=text.index) == words


def covered(codec, prompt):
    """The tokens and the text up to the last breakpoint."""
    tokens = prompt.tokens[: prompt.breakpoints[-1].position * WIDTH]
    return tokens, codec.tokenizer.decode(unpack(tokens).tolist())


@pytest.mark.parametrize(("refused", "reason"), REFUSED.items())
def test_a_template_that_cannot_serve_is_refused_with_the_reason_and_the_fix(refused, reason):
    shared_text(f"more-templates/{refused}.jinja")
    with pytest.raises(ConfigError, match=f"{reason}.*--chat-template"):
        codec_for(refused)


@pytest.mark.parametrize("thinks", [True, False])
def test_tools_first_loses_no_word_of_the_template(name, codec, thinks):
    if name == "unsloth-Apriel-1.5":
        pytest.skip("it says how to write a call only if there is no system message, and tools first make one")
    asked = chat(ASKED, tools=TOOLS, template_options={"enable_thinking": thinks})
    native, moved = (re.findall(r"\w+", text_of(codec, replace(asked, tools_first=each))) for each in (False, True))
    assert not Counter(native) - Counter(moved)


def test_ordinary_conversations_lose_no_text(codec):
    conversations = {title: chat(*messages) for title, messages in CHATS.items()}
    conversations |= {
        f"{title}, with tools": chat(*messages, tools=TOOLS, tools_first=True) for title, messages in CHATS.items()
    }
    check_each(codec, conversations, has_all_words)


def test_a_prefill_ends_the_prompt_with_all_of_its_text(codec):
    def check(conversation, text):
        has_all_words(conversation, text)
        assert text.endswith("BEGUN")

    conversations = {
        f"{title}, thinking {thinks}": chat(*messages, prefill=True, template_options={"enable_thinking": thinks})
        for title, messages in PREFILLS.items()
        for thinks in (False, True)
    }
    check_each(codec, conversations, check)


def test_any_tool_is_shown(codec):
    def check(conversation, text):
        assert [word for word in words_of(conversation.tools) if word not in text] == []
        assert all(word in text for word in ("fetch", "fetch_told", "fetch_key"))

    conversations = {title: chat(ASKED, tools=(odd, TOOLS[1]), tools_first=True) for title, odd in ODD_TOOLS.items()}
    check_each(codec, conversations, check)


@cache
def github_tools():
    listed = json.loads(shared_text("github-mcp-tools.json"))
    return tuple(Tool(each["name"], each["description"], each["inputSchema"]) for each in listed)


def texts_of(schema):
    """Its names, descriptions and values to choose from, at any depth."""
    for each in walk(schema):
        yield from (each.get("description", ""), *each.get("properties", ()), *map(str, each.get("enum", ())))


def words_in(*texts):
    return re.findall(r"\w+", " ".join(texts).replace("\\n", " ").replace("\\t", " "))


@pytest.mark.slow
def test_every_tool_of_a_real_server_is_shown(codec):
    # Tokenizing all of it would take most of the suite's time.
    conversation = chat(ASKED, tools=github_tools())
    text = codec._renderer(conversation).render(conversation, Outline(conversation), Budget())
    shown = set(words_in(text))
    for each in github_tools():
        assert shown.issuperset(words_in(each.name, each.description, *texts_of(each.parameters))), each.name


def test_results_are_paired_with_their_calls_by_id(codec):
    calls = assistant(call(1), call(2, name="fetch"), call(3))
    expected = text_of(codec, chat(ASKED, calls, user(result(1), result(2), result(3)), tools=TOOLS))
    for kind in "ARGUMENT", "RESULT":
        assert re.findall(rf"{kind}(\d)", expected) == ["1", "2", "3"]
    assert text_of(codec, chat(ASKED, calls, user(result(3), result(1), result(2)), tools=TOOLS)) == expected
    apart = [user(result(number)) for number in (1, 2, 3)]
    in_order, backwards = (text_of(codec, chat(ASKED, calls, *each, tools=TOOLS)) for each in (apart, apart[::-1]))
    assert in_order == backwards
    with_gap = text_of(codec, chat(ASKED, calls, user(result(3), result(1)), tools=TOOLS))
    assert with_gap == expected.replace("RESULT2", "(no result)")


def test_an_error_reaches_the_model(codec):
    failed = chat(ASKED, ROUND[0], user(result(1, is_error=True)), tools=TOOLS)
    assert "Error: RESULT1" in text_of(codec, failed)


@pytest.mark.parametrize("tools_first", [False, True])
def test_what_is_marked_is_read_on_the_next_turn_and_in_a_tool_loop(codec, tools_first):
    rules = system(Text("RULES and their END", MARK))
    later = [ASKED, *ROUND, assistant(Thinking("hm"), "LOOKING", call(2)), user(result(2)), REPLIED, ASKED]
    marked_tools = (TOOLS[0], replace(TOOLS[1], marker=MARK))
    of_tools = ["look_told", "look_key", "fetch_told", "fetch_key"]
    cases = [([rules], (), ["END"]), ([rules], TOOLS, ["END", *of_tools]), ([], marked_tools, of_tools)]
    # In the template's own order, the system text may come first. A marker on a tool then stops ahead of it.
    cases.append(([RULES], marked_tools, of_tools if tools_first else []))
    for start, tools, words in cases:
        prompts = [
            codec.encode(chat(*start, *later[:length], tools=tools, tools_first=tools_first), "t")
            for length in (1, 3, 5, 7)
        ]
        tokens, text = covered(codec, prompts[0])
        assert [word for word in words if word not in text] == []
        assert "ASKED" not in text and (start == [rules] or "RULES" not in text)
        assert [covered(codec, prompt)[0] == tokens for prompt in prompts] == [True] * len(prompts)


def test_each_round_of_a_tool_loop_reads_the_one_before(codec):
    messages = [RULES, ASKED]
    written = b""
    for number in range(3):
        messages.append(assistant("LOOKING", call(number)))
        prompt = codec.encode(chat(*messages, user(result(number, marker=MARK)), tools=TOOLS, tools_first=True), "t")
        assert prompt.tokens.startswith(written)
        written, text = covered(codec, prompt)
        assert text.endswith(f"RESULT{number}")
        messages.append(user(result(number)))


@pytest.mark.parametrize("history", [(), ROUND], ids=["behind a question", "in a tool loop"])
def test_a_change_of_tools_is_shown_in_place_and_keeps_the_prefix(codec, history):
    tools = (TOOLS[0], replace(TOOLS[1], deferred=True))
    *earlier, last = (RULES, ASKED, *history)
    before = [*earlier, replace(last, blocks=(replace(last.blocks[0], marker=MARK),))]
    tokens, text = covered(codec, codec.encode(chat(*before, tools=tools[:1], tools_first=True), "t"))
    changed = chat(*before, system(ToolChange("fetch"), ToolChange("look", True)), tools=tools, tools_first=True)
    assert codec.encode(changed, "t").tokens.startswith(tokens) and "fetch" not in text
    rest = text_of(codec, changed).removeprefix(text)
    assert "fetch_told" in rest and "fetch_key" in rest and "look is no longer available" in rest


def as_turns(message, call_names):
    """The message as the OpenAI API has it, which is what `transformers` takes."""
    turns = []
    for block in message.blocks or [Text("")]:
        if isinstance(block, ToolResult):
            tool_name = call_names.get(block.call_id, "")
            turns.append({"role": "tool", "content": "".join(block.content), "tool_call_id": block.call_id})
            turns[-1]["name"] = tool_name
            continue
        if not turns or turns[-1]["role"] == "tool":
            turns.append({"role": message.role, "content": ""})
        turn = turns[-1]
        if isinstance(block, Text):
            turn["content"] = f"{turn['content']}\n{block.text}" if turn["content"] else block.text
        elif isinstance(block, Thinking):
            turn |= {"reasoning_content": block.text, "thinking": block.text, "reasoning": block.text}
        else:
            call_names[block.id] = block.name
            function = {"name": block.name, "arguments": block.arguments}
            turn.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
    return turns


def rendered_by_transformers(name, conversation):
    """None if it fails, or loses or moves any text."""
    from transformers.utils.chat_template_utils import render_jinja_template

    call_names = {}
    turns = [turn for message in conversation.messages for turn in as_turns(message, call_names)]
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in conversation.tools]
    try:
        [text], _ = render_jinja_template(
            [turns],
            tools=[{"type": "function", "function": function} for function in functions] or None,
            chat_template=source_of(name),
            add_generation_prompt=not conversation.prefill,
            continue_final_message=conversation.prefill,
            **NAMED_TOKENS,
        )
        has_all_words(conversation, text)
        assert not functions or "fetch_told" in text.partition("REPLIED")[0]
    except Exception:
        return None
    return text


def test_the_tokens_are_those_of_transformers_unless_it_fails(name, codec):
    backend = backend_for(name)
    conversations = {title: chat(*CHATS[title]) for title in NATIVE_CHATS}
    conversations["a prefill"] = chat(*PREFILLS["text"], prefill=True)
    if "You can call these functions" not in text_of(codec, chat(ASKED, tools=TOOLS)):
        conversations |= {f"{title}, with tools": chat(*CHATS[title], tools=TOOLS) for title in NATIVE_TOOL_CHATS}
    expected = {title: rendered_by_transformers(name, each) for title, each in conversations.items()}
    compared = {title: text for title, text in expected.items() if text is not None}
    assert {title: text_of(codec, conversations[title]) for title in compared} == compared
    for title, text in compared.items():
        assert ids_of(codec, conversations[title]) == backend.encode(text, add_special_tokens=False).ids
    assert compared or name in NOT_RUN_BY_TRANSFORMERS


def test_control_strings_stay_text(name, codec):
    def everywhere(text, reply):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        return chat(
            system(text),
            user(text),
            assistant(reply),
            user(text),
            assistant(Thinking(text), ToolCall(text, text, {text: text})),
            user(ToolResult(text, (text,))),
            system(text),
            tools=(Tool(text, text, schema),),
            tools_first=True,
        )

    def controls(conversation):
        return [id for id in ids_of(codec, conversation) if id in codec.tokenizer.control_ids.values()]

    special, added = tags_of(name)
    loaded = everywhere(" ".join(["</s>", *special, *added]), " ".join(["</s>", *special]))
    assert controls(loaded) == controls(everywhere("WORDS", "WORDS"))
    assert "\\ud80" not in text_of(codec, loaded)
