"""A prompt's checkpoints lie where later prompts really leave it, which these tests find by tokenizing those."""

from functools import cache
from itertools import pairwise

import pytest

from radix.tokens import unpack
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Marker, Text, Thinking, ToolCall, ToolResult
from runtime.prompt.templates.render import Renderer
from tests.support.prompts import (
    CLOCK,
    HYBRID_TEMPLATES,
    PUBLISHED_WINDOWS,
    WINDOW_TEMPLATES,
    assistant,
    chat,
    ids_of,
    kind_for,
    system,
    user,
)

HISTORY = (system("Be brief."), user("Which city?"), assistant(Thinking("Hm."), "Paris."))
QUESTION = user("And the weather?")
ANSWER = assistant(Thinking("I know."), "It is dry.")
CALL = ToolCall("call00002", "clock", {})
ROUND = (assistant(Thinking("Look."), "Wait.", CALL), user(ToolResult(CALL.id, ("Noon.",))))
DROPPING = [name for name in HYBRID_TEMPLATES if name != "qwen3_8_v2"]


@pytest.fixture(scope="module")
def codec_of(folder_of):
    @cache
    def make(template, kind="bytes", with_checkpoints=True):
        codec = Codec.load(folder_of(template, kind), None, None)
        if with_checkpoints:
            codec.enable_checkpoints()
        return codec

    return make


def checkpoints(codec, conversation):
    return codec.encode(conversation, "tenant").checkpoints


def shared(codec, first, second):
    return [*map(int.__eq__, ids_of(codec, first), ids_of(codec, second)), False].index(False)


def text_before(codec, conversation, position):
    return codec.tokenizer.decode(ids_of(codec, conversation)[:position])


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", [*HYBRID_TEMPLATES, *WINDOW_TEMPLATES, "chatml", "hermes", "bare_json", "strict", "reasoner"]
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [("bytes", {}), ("untagged", {"enable_thinking": True}), ("metaspace", {"enable_thinking": False})],
    ids=str,
)
def test_the_next_turn_leaves_at_the_last_checkpoint_or_just_behind_it(codec_of, template, kind, options):
    codec = codec_of(template, kind_for(template) if template in WINDOW_TEMPLATES else kind)
    thoughts = [Thinking("I know.")] if options.get("enable_thinking", True) else []
    for history in (), HISTORY:
        now = chat(*history, QUESTION, template_options=options)
        last = checkpoints(codec, now)[-1]
        assert "And the weather?" in text_before(codec, now, last) and last < len(ids_of(codec, now))
        for answer in assistant(*thoughts, "It is dry."), assistant("\n\nThe city."), assistant("one two"):
            later = chat(*history, QUESTION, answer, user("Thanks."), template_options=options)
            assert 0 <= shared(codec, now, later) - last <= 2


@pytest.mark.parametrize("template", DROPPING)
def test_a_dropped_opening_of_the_reasoning_is_left_out_to_the_token(codec_of, template):
    codec, now = codec_of(template, "untagged"), chat(*HISTORY, QUESTION)
    last = checkpoints(codec, now)[-1]
    assert text_before(codec, now, last).endswith("weather?<|im_end|>\n<|im_start|>assistant\n")
    assert last == shared(codec, now, chat(*HISTORY, QUESTION, ANSWER, user("Thanks.")))


@pytest.mark.parametrize(
    ("template", "options"), [("chatml", {}), ("qwen3_8_v2", {}), ("qwen3_6_v2", {"preserve_thinking": True})]
)
def test_a_template_that_keeps_everything_needs_no_more_than_two(codec_of, template, options):
    codec = codec_of(template)
    checkpoints(codec, chat(QUESTION, tools=(CLOCK,)))  # what other options do must not be remembered for these
    now = chat(*HISTORY, QUESTION, *ROUND, tools=(CLOCK,), template_options=options)
    _, last = checkpoints(codec, now)
    assert last == len(ids_of(codec, now)) - 1


@pytest.mark.parametrize("template", [*HYBRID_TEMPLATES, *WINDOW_TEMPLATES, "chatml", "bare_json", "strict"])
@pytest.mark.parametrize("edited", ["Why?", "\n\nWhy?", ""])
def test_an_edit_of_the_last_message_finds_one_behind_the_history(codec_of, template, edited):
    codec = codec_of(template, kind_for(template) if template in WINDOW_TEMPLATES else "untagged")
    now = chat(*HISTORY, user("And the", "weather?"))
    start, _ = checkpoints(codec, now)
    assert "Paris." in text_before(codec, now, start)
    slack = 0 if template in HYBRID_TEMPLATES else 1  # those trim, so no text merges with the line break ahead of it
    assert 0 <= shared(codec, now, chat(*HISTORY, user(edited))) - start <= slack


@pytest.mark.parametrize("template", [*DROPPING, "qwen3"])
def test_each_round_of_a_tool_loop_names_the_place_where_the_next_question_leaves(codec_of, template):
    codec = codec_of(template, "untagged")
    rounds = [chat(*HISTORY, QUESTION, *ROUND * count, tools=(CLOCK,)) for count in range(4)]
    after = chat(*rounds[-1].messages, ANSWER, user("Thanks."), tools=(CLOCK,))
    place = checkpoints(codec, rounds[0])[-1]
    assert 0 <= shared(codec, rounds[-1], after) - place <= 1
    assert [checkpoints(codec, each)[0] for each in rounds[1:]] == [place] * 3
    for now, later in pairwise(rounds):
        assert len(ids_of(codec, now)) - 30 < checkpoints(codec, now)[-1] <= shared(codec, now, later)


@pytest.mark.parametrize("template", DROPPING)
def test_a_prefilled_reply_keeps_one_for_a_retry_and_one_for_the_next_turn(codec_of, template):
    codec, now = codec_of(template, "untagged"), chat(QUESTION, assistant("It is"), prefill=True)
    *earlier, last = checkpoints(codec, now)
    assert shared(codec, now, chat(QUESTION, ANSWER, user("Thanks."))) in earlier
    assert last == len(ids_of(codec, now)) - 1


@pytest.mark.parametrize("trailing", [system("Mind the time."), user("Mind the time."), assistant("It is")], ids=repr)
def test_a_message_behind_the_question_hides_neither_its_start_nor_its_end(codec_of, trailing):
    codec = codec_of(DROPPING[0])
    prefill = trailing.role == "assistant"
    now = chat(*HISTORY, QUESTION, trailing, prefill=prefill)

    def text_hit_by(later):
        hit = max(position for position in checkpoints(codec, now) if position <= shared(codec, now, later))
        return text_before(codec, now, hit)

    assert "Paris." in text_hit_by(chat(*HISTORY, user("Or the time?"), trailing, prefill=prefill))
    assert "And the weather?" in text_hit_by(chat(*HISTORY, QUESTION, ANSWER, user("So?"), trailing, prefill=prefill))


@pytest.mark.parametrize(
    ("template", "tools", "recurs"), [(DROPPING[0], (), False), (DROPPING[0], (CLOCK,), True), ("chatml", (), True)]
)
def test_a_reply_is_known_not_to_come_back_if_the_template_drops_its_opening(codec_of, template, tools, recurs):
    now = chat(*HISTORY, QUESTION, tools=tools, template_options={"enable_thinking": True})
    assert codec_of(template).encode(now, "tenant").output_recurs is recurs


@pytest.mark.parametrize("tools", [(), (CLOCK,)])
@pytest.mark.parametrize("template", WINDOW_TEMPLATES)
@pytest.mark.parametrize("thinks", [False, True])
def test_nor_does_one_that_opens_a_channel_which_the_template_drops(codec_of, template, tools, thinks):
    now = chat(*HISTORY, QUESTION, tools=tools, template_options={"enable_thinking": thinks})
    recurs = template == "two_roles" or (template == "gemma4_v5" and not thinks)
    if tools and template in PUBLISHED_WINDOWS:  # they keep a tool loop's reasoning, and a call's id an empty thought
        recurs = True
    assert codec_of(template, kind_for(template)).encode(now, "tenant").output_recurs is recurs


@pytest.mark.parametrize("template", ["forgetful", "chatml"])
@pytest.mark.parametrize(
    "messages", [[user("")], [user()], [system("Hi")], [QUESTION, ANSWER], [QUESTION, assistant(), user("")]]
)
def test_odd_chats_get_valid_positions(codec_of, template, messages):
    codec = codec_of(template)
    found = checkpoints(codec, chat(*messages))
    assert list(found) == sorted(set(found)) and 0 < found[0] <= found[-1] < len(ids_of(codec, chat(*messages)))


def test_a_template_that_refuses_the_small_chats_gets_one_at_the_end_of_the_text(codec_of):
    codec = codec_of("{{ raise_exception('one') if messages | length > 1 }}Q: {{ messages[0].content }}<|im_end|> A:")
    assert text_before(codec, chat(QUESTION), checkpoints(codec, chat(QUESTION))[-1]).endswith("weather?")


def test_a_chat_is_rendered_once_and_the_template_is_probed_only_if_asked_and_only_once(folder_of, monkeypatch):
    codec, rendered, render = Codec.load(folder_of("forgetful"), None, None), [], Renderer.render
    monkeypatch.setattr(Renderer, "render", lambda self, *args: rendered.append(args[0]) or render(self, *args))
    first, second = chat(QUESTION), chat(*HISTORY, QUESTION)
    assert codec.encode(first, "tenant").checkpoints is None and rendered == [first]
    codec.enable_checkpoints()
    checkpoints(codec, first)
    rendered.clear()
    assert checkpoints(codec, second) and rendered == [second]
    assert checkpoints(codec, "raw text") == ()


def test_a_breakpoint_at_the_very_end_moves_back_only_with_checkpoints(codec_of):
    codec = codec_of("chatml", "untagged")
    chats = [chat(QUESTION, assistant(Text("!" * count, Marker())), prefill=True) for count in range(20, 36)]
    [aligned] = [each for each in chats if len(ids_of(codec, each)) % 16 == 0]
    for with_checkpoints, behind in (False, 0), (True, 16):
        prompt = codec_of("chatml", "untagged", with_checkpoints).encode(aligned, "tenant")
        assert [point.position for point in prompt.effective_breakpoints(16)] == [len(unpack(prompt.tokens)) - behind]
