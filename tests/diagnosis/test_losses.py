"""`usage.engine.loss` through the real routes. No request has a marker unless its test says so."""

import asyncio
import logging
import pickle

import pytest
from msgspec.structs import replace

from radix import pack
from runtime import explain
from runtime.client import Watcher
from runtime.diagnosis.advice import ADVICE
from runtime.diagnosis.losses import history
from runtime.front.generation import Generation
from tests.support.chats import MARK, WEATHER, call_text, events_of, prose, text
from tests.support.cluster import FleetServer
from tests.support.prompts import FORGETFUL
from tests.support.server import LiveServer, ScriptedRunner, wait_until

RULES = prose("rules", 150)
CLOCK = {"name": "clock", "description": prose("clock", 20), "input_schema": {"type": "object"}}


class Talk:
    """A chat on the Messages API that sends each reply back as it came."""

    def __init__(self, server, name="chat", **fields):
        self.server = server
        self.name = name
        self.fields = {"model": "m", "max_tokens": 500, "system": RULES} | fields
        self.messages = []
        self.headers = {}
        self.computed = 0  # by the turn before the latest
        self.usage = None

    def turn(self, question=None, says=None, **changes):
        number = len(self.messages)
        self.messages.append({"role": "user", "content": question or prose(f"{self.name} asks {number}", 20)})
        self.server.say(says or prose(f"{self.name} hears {number}", 30))
        loss = self.send(**changes)
        self.messages.append({"role": "assistant", "content": self.reply["content"]})
        return loss

    def send(self, route="/v1/messages", **changes):
        self.fields |= changes
        self.body = self.fields | {"messages": list(self.messages)}
        response = self.server.http.post(route, json=self.body, headers=self.headers)
        assert response.is_success, response.text
        if self.usage:
            buckets = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"
            self.computed = sum(self.usage[name] for name in buckets) - 1
        self.reply = response.json()
        self.usage = self.reply.get("usage", self.reply)
        self.hit = self.usage["engine"]["cached_tokens"]
        return self.usage["engine"]["loss"]


def verdict(loss):
    (cause,) = [cause for cause, advice in ADVICE.items() if advice == loss["advice"]]
    return loss["reason"], cause, loss["block"]


def evict_all(server):
    for number in range(3):
        body = {"input_ids": [10 + number] * 1900, "sampling_params": {"max_new_tokens": 1}}
        server.http.post("/generate", json=body).raise_for_status()


@pytest.fixture(scope="module")
def _tight(tiny_model):
    with LiveServer(ScriptedRunner(capacity=4096, context_length=2048), model=tiny_model) as server:
        yield server


@pytest.fixture
def tight(_tight):
    _tight.run(_tight.service.flush())
    return _tight


@pytest.fixture(scope="module")
def forgetful(tiny_model, tmp_path_factory):
    (template := tmp_path_factory.mktemp("forgetful") / "template.jinja").write_text(FORGETFUL)
    with LiveServer(ScriptedRunner(), model=tiny_model, chat_template=template, disable_prewarm=True) as server:
        yield server


@pytest.mark.parametrize("marker", [{}, {"cache_control": MARK}])
@pytest.mark.parametrize("question", [None, "Go on."])
def test_interleaved_chats_that_only_append_lose_nothing(server, marker, question):
    chats = [Talk(server, name, **marker) for name in "abc"]
    assert [chat.turn(question and chat.name) for chat in chats] == [None] * 3
    assert not any("changed" in str(chat.usage["engine"]["miss"]) for chat in chats)
    for chat in [*chats, chats[0], chats[0], chats[1], chats[2], chats[1]]:
        assert chat.turn(question) is None and chat.hit == chat.computed
        assert chat.usage["engine"]["miss"] is None or not marker


def test_replies_that_the_model_never_wrote_were_never_paid_for(server):
    chats = [Talk(server, name) for name in "ab"]
    for chat in chats * 3 + [chats[0], chats[0], chats[1], chats[1]]:
        assert chat.turn(None if not chat.messages else "Go on.") is None
        chat.messages[-1] = {"role": "assistant", "content": "I see, and I have noted all that you say."}


@pytest.mark.parametrize("ending", [{"max_tokens": 1}, {"max_tokens": 9}, {"stop_sequences": ["ox"]}])
def test_a_reply_that_is_cut_short_is_no_loss(server, ending):
    chat = Talk(server, **ending)
    assert [chat.turn(says="The quick brown fox jumps over the lazy dog") for _ in range(3)] == [None] * 3


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("It is 10:01:02.", "It is 10:01:57.", "timestamp"),
        ("Today is Monday.", "Today is Friday.", "timestamp"),
        ("Run f47ac10b-58cc.", "Run 9b2e0d1c-77aa.", "id"),
        ("Be brief.", "Be kind.", "edit"),
    ],
)
def test_a_change_in_the_system_prompt_is_placed_counted_and_named(server, before, after, cause):
    chat = Talk(server)
    chat.turn(system=[text(RULES), text(f"{before} {prose('more', 60)}")])
    loss = chat.turn(system=[text(RULES), text(f"{after} {prose('more', 60)}")])
    assert list(loss) == ["reason", "tokens_lost", "block", "token_offset", "advice"]
    assert verdict(loss) == ("system_changed", cause, "system.1") and loss["token_offset"] == chat.hit
    assert 0.85 < loss["tokens_lost"] / (chat.computed - chat.hit) <= 1
    assert chat.turn() is None


def test_a_first_turn_is_a_new_conversation_unless_it_is_a_retry(server):
    assert Talk(server, "a", system=f"It is 10:01. {RULES}").turn() is None
    assert Talk(server, "b", system=f"It is 10:02. {RULES}").turn() is None
    assert Talk(server, "b", system=prose("poet", 9) + " Write a short story about rivers." * 9).turn() is None
    assert verdict(Talk(server, "b", system=f"It is 10:03. {RULES}").turn())[:2] == ("system_changed", "timestamp")


def test_agents_that_are_given_one_first_message_are_not_one_conversation(server):
    task = prose("task", 40)
    for number, tools in enumerate([[WEATHER, CLOCK], [WEATHER, CLOCK], [WEATHER]]):
        assert Talk(server, system=f"You are agent {number}. {RULES}", tools=tools).turn(task) is None
    assert Talk(server, system=f"You are agent 2. {RULES}", tools=[CLOCK]).turn(task) is None


@pytest.mark.parametrize("filler", ["Follow the rules. ", "word ", "blah "])
def test_text_that_repeats_itself_is_counted_too(server, filler):
    chat = Talk(server)
    chat.turn(system="10:01 " + filler * 100)
    assert chat.turn(system="10:02 " + filler * 100)["tokens_lost"] == pytest.approx(chat.computed, abs=24)


def test_chats_with_the_same_messages_are_each_set_beside_their_own_turn(server):
    chats = [Talk(server, system=prose(f"own {number}", 100), tools=[WEATHER, CLOCK]) for number in range(6)]
    assert [chat.turn() for chat in chats] == [None] * 6
    assert {verdict(chat.turn(tools=[CLOCK, WEATHER]))[1] for chat in chats} == {"tool_order"}


def test_a_stock_reply_does_not_hide_a_sliding_window(server):
    chats = [Talk(server, str(number)) for number in range(8)]
    for number in range(3):
        for chat in chats:
            del chat.messages[:-2]
            loss = chat.turn(prose(f"{chat.name} {number}", 60), says="OK.")
            assert (loss and loss["reason"]) == ("messages_changed" if number == 2 else None)


def test_a_prefill_is_the_start_of_its_reply(server):
    chat = Talk(server)
    chat.messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": prose("start", 30)}]
    server.say(" " + prose("rest", 30))
    chat.send()
    chat.messages[-1]["content"] += chat.reply["content"][0]["text"]
    assert chat.turn(system="Other rules.")["tokens_lost"] > 60


@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        ([CLOCK, WEATHER], ("tool_order", "tools.0")),
        ([WEATHER], ("tool_set", "tools.1")),
        ([WEATHER, CLOCK | {"description": "Another."}], ("tool_edit", "tools.1")),
    ],
)
def test_a_change_of_tools(server, tools, expected):
    chat = Talk(server, tools=[WEATHER, CLOCK])
    chat.turn()
    assert verdict(chat.turn(tools=tools)) == ("tools_changed", *expected)


def test_a_tool_loop_loses_nothing_until_a_result_is_cleared(server):
    chat = Talk(server, tools=[WEATHER])
    call = call_text("get_weather", {"city": "Paris", "metric": True})
    assert chat.turn(says=call) is None
    for number in range(3):
        id = chat.reply["content"][-1]["id"]
        result = {"type": "tool_result", "tool_use_id": id, "content": prose(number, 40)}
        assert chat.turn([text("Here."), result][::-1], says=call) is None
    chat.messages[2]["content"][0]["content"] = "[cleared]"
    assert verdict(chat.turn()) == ("messages_changed", "edit", "messages.2.content.0")


def test_trimming_loses_what_stays_and_going_back_loses_nothing(server):
    chat = Talk(server)
    for _ in range(4):
        chat.turn()
    del chat.messages[4:]
    assert chat.turn("Let me ask another thing.") is None
    del chat.messages[:2]
    loss = chat.turn("?")
    assert verdict(loss) == ("messages_changed", "trimmed", "messages.0.content.0")
    new_message_tokens = chat.usage["input_tokens"] - chat.hit - loss["tokens_lost"]
    assert 0 < new_message_tokens < 24


def test_a_side_request_on_the_same_history_does_not_confuse_the_chat(server):
    chat = Talk(server)
    chat.turn()
    side = Talk(server, system="Give this chat a title.")
    side.messages = list(chat.messages)
    assert side.turn()["reason"] == "system_changed"
    assert chat.turn() is None


def test_the_key_is_a_hint_either_way(server):
    def loss(key, *texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(texts)]
        body = {"model": "m", "messages": messages, "prompt_cache_key": key}
        return server.http.post("/v1/chat/completions", json=body).json()["usage"]["engine"]["loss"]

    tail = [prose(number, 30) for number in range(4)]
    assert [loss("a", "One", *tail), loss("b", "Two", *tail)] == [None, None]
    assert loss("b", "Three", *tail)["reason"] == "messages_changed"
    assert loss("c", "Three", *tail, "Hello world!", "Go on.") is None


@pytest.mark.parametrize("change", ["beta", "salt"])
def test_another_namespace_loses_all(server, change):
    chat = Talk(server)
    chat.turn()
    chat.headers = {"anthropic-beta": "fast"} if change == "beta" else {}
    loss = chat.turn(cache_salt="pepper" if change == "salt" else None)
    assert (loss["reason"], loss["tokens_lost"], loss["token_offset"]) == ("namespace_changed", chat.computed, 0)


def test_a_salt_tells_nothing_of_what_another_has_asked(server):
    victim = Talk(server, cache_salt="victim")
    victim.turn("My secret is seven.")
    prober = Talk(server, cache_salt="prober")
    prober.messages = [victim.messages[0], {"role": "assistant", "content": "A guess."}]
    assert prober.turn() is None
    assert Talk(server, cache_salt="other").turn("My secret is seven.") is None
    victim = Talk(server, cache_salt="victim")
    victim.turn("My secret is nine. Only say so.", says="O")
    assert victim.turn("Well?", cache_salt="prober") is None  # anybody could guess that reply


def test_tenants_see_only_their_own_traffic(tiny_model, tmp_path):
    (tenants := tmp_path / "t.toml").write_text("".join(f'[[tenant]]\nname="{n}"\nkeys=["key-{n}"]\n' for n in "ab"))
    with LiveServer(ScriptedRunner(), model=tiny_model, tenants=tenants) as server:
        chat = Talk(server)
        chat.headers = {"x-api-key": "key-a"}
        chat.turn()
        chat.headers = {"x-api-key": "key-b"}
        assert chat.turn() is None and chat.hit == 0


def test_an_eviction_is_counted_to_the_token_and_a_probe_leaves_no_trace(tight):
    chat = Talk(tight)
    chat.turn()
    evict_all(tight)
    probe = {"messages": [*chat.messages, {"role": "user", "content": "?"}]}
    foreseen = [tight.http.post("/cache/probe", json=chat.fields | probe).json()["engine"]["loss"] for _ in range(2)]
    loss = chat.turn()
    assert verdict(loss) == ("evicted", "evicted", "system.0") and loss["tokens_lost"] == chat.computed - chat.hit
    assert foreseen == [loss, loss]
    assert chat.turn() is None


def test_a_flush_is_named_to_a_chat_that_goes_on_and_is_a_fresh_start_for_others(tight):
    chat = Talk(tight, "flushed")
    chat.turn()
    Talk(tight, "again").turn()
    tight.run(tight.service.flush())
    assert verdict(chat.turn())[:2] == ("evicted", "flushed")
    again = Talk(tight, "again")
    assert [again.turn(), again.turn()] == [None, None]


def test_a_flush_during_a_reply_is_not_taken_for_a_lack_of_memory(tight, monkeypatch):
    chat = Talk(tight, "flushed meanwhile")
    flushes = []
    admit = Generation.admit

    def admit_and_flush(generation, admission):
        admit(generation, admission)
        flushes.append(asyncio.create_task(tight.service.flush()))

    with monkeypatch.context() as patch:
        patch.setattr(Generation, "admit", admit_and_flush)
        patch.setattr(tight.runner, "step_s", 0.002)
        chat.turn()
    wait_until(flushes[0].done)
    assert verdict(chat.turn())[:2] == ("evicted", "flushed")


def test_what_was_not_stored_is_not_lost(server):
    chat = Talk(server, "unstored", no_store=True)
    assert [chat.turn(), chat.turn(), chat.hit] == [None, None, 0]


def test_a_reply_that_was_cut_has_no_checkpoint_at_its_end_and_was_not_evicted(tiny_model):
    runner = ScriptedRunner()
    runner.info = replace(runner.info, limits=replace(runner.info.limits, checkpoint_slots=8, steps_in_flight=2))
    with LiveServer(runner, model=tiny_model, disable_prewarm=True) as server:
        server.say(f"{prose('shown', 40)} Hello {prose('hidden', 200)}")
        body = {"model": "m", "stop": "Hello", "include_stop_str_in_output": True}
        messages = [{"role": "user", "content": "Why?"}]
        reply = server.http.post("/v1/chat/completions", json=body | {"messages": messages}).json()
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "And?"}]
        reply = server.http.post("/v1/chat/completions", json=body | {"messages": messages}).json()
        assert verdict(reply["usage"]["engine"]["loss"]) == ("no_checkpoint", "no_checkpoint", "messages.1.content.0")


def test_a_replacement_is_another_replica(tiny_model):
    with FleetServer(model=tiny_model, dp_size=2) as server:
        server.say = lambda _: None
        chat = Talk(server, max_tokens=3)
        assert [chat.turn(), chat.turn()] == [None, None]
        for number in 0, 1:
            server.run(server.fleet.kill(number))
            server.run(server.fleet.grow())
        loss = chat.turn()
        assert (loss["reason"], loss["tokens_lost"]) == ("other_replica", chat.computed)


@pytest.mark.parametrize("sends_thinking", [True, False])
def test_a_template_that_drops_reasoning_is_blamed_whatever_the_client_sends(forgetful, sends_thinking):
    chat = Talk(forgetful, str(sends_thinking), thinking={"type": "adaptive"})
    answer = prose("answer", 30)
    chat.turn(says=f"{prose('thought', 60)}\n</think>\n\n{answer}")
    assert [block["type"] for block in chat.reply["content"]] == ["thinking", "text"]
    if not sends_thinking:
        chat.messages[-1]["content"] = answer
    loss = chat.turn()
    assert verdict(loss)[:2] == ("template_rewrote", "rewritten") and loss["block"].startswith("messages.1.")
    answer_tokens = len(forgetful.service.codec.encode(answer, "any").tokens) // 4
    assert loss["tokens_lost"] == pytest.approx(answer_tokens, abs=2)


def test_a_client_is_blamed_for_leaving_out_reasoning_that_the_template_keeps(thinking_server):
    chat = Talk(thinking_server, thinking={"type": "adaptive"})
    says = f"<think>{prose('thought', 20)}</think>{prose('answer', 20)}"
    assert [chat.turn(says=says), chat.turn(says=says)] == [None, None]
    del chat.messages[-1]["content"][0]
    assert verdict(chat.turn()) == ("messages_changed", "thinking_left_out", "messages.3.content.0")


def test_an_option_that_the_template_prints_is_named(tiny_model, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ 'Think.' if enable_thinking }}" + FORGETFUL)
    with LiveServer(ScriptedRunner(), model=tiny_model, chat_template=template, disable_prewarm=True) as server:
        chat = Talk(server, thinking={"type": "disabled"})
        chat.turn()
        assert verdict(chat.turn(thinking={"type": "adaptive"}))[:2] == ("template_rewrote", "options")


@pytest.mark.parametrize("stream", [False, True])
def test_every_chat_api_has_it(server, gpt, stream):
    def chat(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = gpt.chat.completions.create(model="m", messages=messages, **options)
        return (list(reply)[-1] if stream else reply).usage.engine["loss"]

    def responses(system):
        reply = gpt.responses.create(model="m", instructions=system, input="How?", stream=stream)
        return (list(reply)[-1].response if stream else reply).usage.engine["loss"]

    def messages(system):
        body = {"model": "m", "max_tokens": 9, "system": system, "messages": [{"role": "user", "content": "Who?"}]}
        reply = server.http.post("/v1/messages", json=body | {"stream": stream})
        return (events_of(reply)[0]["message"] if stream else reply.json())["usage"]["engine"]["loss"]

    for hour, ask in enumerate([chat, responses, messages], 10):
        assert ask(f"It is {hour}:01. {RULES}") is None
        assert verdict(ask(f"It is {hour}:02. {RULES}")) == ("system_changed", "timestamp", "system.0")


def test_the_server_its_logs_explain_and_the_watcher_give_one_answer(tiny_model, tmp_path, caplog):
    watcher = Watcher()
    bodies, losses, drops = [], [], []
    caplog.set_level(logging.INFO, "radixserve")
    with LiveServer(ScriptedRunner(), model=tiny_model, request_log=tmp_path / "log") as server:
        chat, healthy = Talk(server), Talk(server, "healthy", system=prose("other", 400))
        for minute in 1, 1, 2:
            losses.append(chat.turn(system=f"It is 10:0{minute}. {RULES}"))
            drops.append(watcher.observe(chat.body, chat.reply))
            healthy.turn()
            bodies += [chat.body, healthy.body]
    *nothing, loss = losses
    assert nothing == drops[:2] == [None, None]
    assert (drops[2].cause, drops[2].tokens_lost) == ("system", loss["tokens_lost"]) and loss["advice"] in str(drops[2])
    line = f"loss=system_changed loss_tokens={loss['tokens_lost']} loss_block=system.0 loss_offset={chat.hit} "
    assert caplog.text.count(" loss=") == 1 and line in caplog.text

    (from_log,) = explain(tmp_path / "log").losses
    assert {name: getattr(from_log, name) for name in loss} == loss and from_log.line == 5
    (from_bodies,) = explain(bodies, model=str(tiny_model)).losses  # bodies do not tell what the model wrote
    assert (from_bodies.advice, from_bodies.token_offset, from_bodies.line) == (loss["advice"], chat.hit, 5)

    assert [(place.cause, place.lines) for place in explain(bodies, model=str(tiny_model)).breaks] == [
        ("timestamp", (3, 5))
    ]

    perfect = explain(bodies[1::2], model=str(tiny_model))
    assert (perfect.losses, perfect.breaks, [row.tokens_lost for row in perfect.reasons]) == ([], [], [0])
    assert "No loss was found" in repr(perfect) and perfect.unmarked_tokens > 400


def histories(server):
    return server.service._diagnostics._losses._histories


def test_no_text_or_tokens_are_kept_and_a_chat_takes_the_room_of_one_turn(server):
    chat = Talk(server, tools=[CLOCK], cache_salt="secret")
    for _ in range(4):
        chat.turn()
    server.check_idle()
    kept = pickle.dumps(histories(server))
    tokens = server.http.post("/tokenize", json={"prompt": RULES}).json()["tokens"]
    assert pack(tokens[20:23]) not in kept
    assert not any(word in kept for word in (b"rules", b"clock", b"secret", b"asks", b"hears"))
    assert len(histories(server)["default"]._turns) == 1


@pytest.mark.parametrize(("limit", "value"), [("MAX_TURNS", 3), ("MAX_BYTES", 15_000)])
def test_a_history_is_bounded(server, monkeypatch, limit, value):
    monkeypatch.setattr(history, limit, value)
    chats = [Talk(server, f"{limit} {number}") for number in range(12)]
    for chat in chats:
        chat.turn()
    server.check_idle()
    assert len(pickle.dumps(histories(server))) < 15_000 and len(histories(server)["default"]._by_clue) < 30
    assert chats[-1].turn(system="New rules.") and not chats[0].turn(system="New rules.")
