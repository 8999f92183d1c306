"""What exactly the model reads where a published template would lose or refuse something."""

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from runtime.prompt.conversation import Thinking, Tool, ToolCall, ToolResult
from tests.support.chats import anthropic_client, openai_client
from tests.support.models import make_config
from tests.support.prompts import CLOCK, SHARED, assistant, chat, text_of, user, write_tokenizer
from tests.support.server import LiveServer
from tests.support.templates import codec_for, source_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")]

CITY = {"city": {"type": "string"}}
CALL = ToolCall("call00001", "look", {"city": "Rome"})
LOOP = (user("Why?"), assistant(Thinking("Hm."), "Wait.", CALL), user(ToolResult(CALL.id, ("Rain.",))))


def look(description="Looks.", **properties):
    return Tool("look", description, {"type": "object", "properties": CITY | properties})


def test_r1_continues_a_prefill_with_its_thought():
    codec = codec_for("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B")
    start = "<think>\nHm.\n</think>\n\nIt is"
    before_thought = text_of(codec, chat(user("Why?"))).rpartition("<think>")[0]
    for prefill in assistant(start), assistant(Thinking("Hm."), "It is"):
        assert text_of(codec, chat(user("Why?"), prefill, prefill=True)) == before_thought + start


def test_hermes_3_takes_a_missing_description_for_an_empty_one():
    codec = codec_for("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    without, empty = (text_of(codec, chat(user("Why?"), tools=(look(each),))) for each in (None, ""))
    assert without == empty and "look(city: str)" in without


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST][THINK]Hm.[/THINK]Wait.[TOOL_CALLS]look[ARGS]"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.\nWait.<|end|><|start|>assistant to=functions.look"),
    ],
)
def test_a_tool_loop_keeps_the_thought_and_the_text_beside_a_call(name, written):
    assert written in text_of(codec_for(name), chat(*LOOP, tools=(look(),)))


def test_only_a_parameter_that_would_lose_text_is_repeated_in_the_description():
    days = {"type": "array", "items": {"type": "string", "description": "A weekday."}}
    text = text_of(codec_for("gptoss"), chat(user("Why?"), tools=(look(days=days),)))
    told = '{"type": "array", "items": {"type": "string", "description": "A weekday."}}'
    assert f"// Looks.\nThe parameter days has this JSON schema: {told}\ntype look" in text


def test_nemo_reads_a_marked_system_prompt_on_the_next_turn_of_either_api(tmp_path):
    write_tokenizer(tmp_path, chat_template=source_of("mistralai-Mistral-Nemo-Instruct-2407"))
    vocab_size = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab_size()
    make_config(tmp_path, vocab_size=vocab_size, max_position_embeddings=2048)
    rules = " ".join(map(str, range(350)))
    first = [{"role": "user", "content": "Why?"}]
    second = [*first, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
    marked = [{"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}}]
    fields = {"model": "any", "max_tokens": 1}

    with LiveServer(model=tmp_path, load_format="dummy", max_total_tokens=8192) as server:
        with anthropic_client(server) as client:
            written = client.messages.create(system=marked, messages=first, **fields).usage
            read = client.messages.create(system=marked, messages=second, **fields).usage
        with openai_client(server) as client:
            messages = [{"role": "developer", "content": rules}, *second]
            as_developer = client.chat.completions.create(messages=messages, **fields).usage
    assert read.cache_read_input_tokens == written.cache_creation_input_tokens > 1024
    assert as_developer.prompt_tokens_details.cached_tokens == as_developer.prompt_tokens - 1


@pytest.mark.parametrize(("thinks", "mode"), [(True, "/think"), (False, "/no_think")])
def test_tools_leave_smollm3_the_system_text_of_its_mode(thinks, mode):
    codec = codec_for("HuggingFaceTB-SmolLM3-3B")
    asked = chat(user("U"), template_options={"enable_thinking": thinks})
    head, _, rest = text_of(codec, asked).partition("You are a helpful")
    with_tools = text_of(codec, replace(asked, tools=(CLOCK,), tools_first=True))
    assert f"Reasoning Mode: {mode}" in head
    assert with_tools.startswith(head) and with_tools.endswith(rest)
