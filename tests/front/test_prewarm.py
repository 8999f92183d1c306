"""Prewarms as a caller meets them: through the official SDKs, under a template that drops old reasoning."""

from contextlib import contextmanager
from threading import Event

import pytest
from msgspec.structs import replace

from radix.tokens import WIDTH, common_length, unpack
from runtime.protocols.markers import SCOPE_BETA
from tests.support.chats import MARK, WEATHER, anthropic_client, call_text, openai_client, prose, text
from tests.support.cluster import FleetServer
from tests.support.prompts import FORGETFUL
from tests.support.server import LiveServer, ScriptedRunner, wait_until

THINKING = {"type": "enabled", "budget_tokens": 1024}
ANSWER = prose("answer", 30)
THOUGHTFUL = f"{prose('thought', 20)}\n</think>\n\n{ANSWER}"
NEW = {"role": "user", "content": "NEW"}


def user(content="Why?"):
    return {"role": "user", "content": content}


class Watched:
    """A server, with its records and the prewarms that it has sent and ended."""

    def __init__(self, server, claude, gpt):
        self.server, self.claude, self.gpt = server, claude, gpt
        self.records, self.sent, self.ended = [], [], []
        prewarmer = server.service.prewarmer
        send = prewarmer._send
        prewarmer._send = lambda command: (self.sent.append(command), send(command))
        prewarmer.observers.append(lambda *args: self.ended.append(args))
        server.service.observers.append(self.records.append)

    def pause(self):
        service = self.server.service
        wait_until(lambda: self.server.run(_is_idle(service)))

    def computed(self):
        """The text of the last prompt that was no hit."""
        self.pause()
        record = self.records[-1]
        missed = record.prompt.tokens[record.admission.cached_tokens * WIDTH :]
        return self.server.service.codec.tokenizer.decode(unpack(missed).tolist()).lstrip()

    def message(self, messages, *, stream=False, **fields):
        fields = {"model": "any", "max_tokens": 2000, "messages": messages} | fields
        if stream:
            with self.claude.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = self.claude.messages.create(**fields)
        self.pause()
        self.usage = reply.usage
        return {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in reply.content]}

    def complete(self, messages, **fields):
        reply = self.gpt.chat.completions.create(model="any", messages=messages, **fields)
        self.pause()
        return [choice.message.model_dump(exclude_none=True) for choice in reply.choices]


async def _is_idle(service):
    return not (service._jobs or service.prewarmer._task or service.prewarmer._unreported)


@contextmanager
def watching(server):
    with server, anthropic_client(server) as claude, openai_client(server) as gpt:
        yield Watched(server, claude, gpt)
        server.check_idle()


@pytest.fixture(scope="module")
def flags(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("prewarm") / "template.jinja"
    template.write_text(FORGETFUL)
    return {"model": tiny_model, "chat_template": template, "min_cacheable_tokens": 64}


@pytest.fixture(scope="module")
def _shared(flags):
    with watching(LiveServer(ScriptedRunner(context_length=2048), **flags)) as me:
        yield me


@pytest.fixture
def me(_shared):
    server = _shared.server
    server.runner.step_s, server.runner.error = 0.0, None
    server.say(THOUGHTFUL)
    server.run(server.service.flush())
    for seen in _shared.records, _shared.sent, _shared.ended:
        seen.clear()
    return _shared


@pytest.mark.parametrize(
    ("stream", "ending"), [(False, {}), (True, {"max_tokens": 30}), (True, {"stop_sequences": [ANSWER[-20:]]})], ids=str
)
def test_the_next_turn_of_messages_hits_all_but_its_new_message(me, stream, ending):
    me.server.say(ANSWER)
    history = [user()]
    for _ in range(2):
        history += [me.message(history, stream=stream, **ending), NEW]
    assert me.computed().startswith("NEW")


def test_that_of_chat_completions_does_and_no_request_is_added(me):
    before = me.server.stats()
    [reply] = me.complete([user()])
    assert reply["reasoning_content"]
    [(_, prewarm, reached)] = me.ended
    after = me.server.stats()
    assert len(me.records) == 1
    assert after.computed_tokens - before.computed_tokens == len(prewarm.written) // WIDTH - 1
    assert after.prewarmed_tokens - before.prewarmed_tokens == reached - common_length(prewarm.history, prewarm.written)
    me.complete([user(), {"role": "assistant", "content": reply["content"]}, NEW])
    assert me.computed().startswith("NEW")


def test_that_of_responses_does(me):
    first = me.gpt.responses.create(model="any", instructions="Be brief.", input="Why?")
    me.pause()
    me.gpt.responses.create(model="any", instructions="Be brief.", input="NEW", previous_response_id=first.id)
    assert me.computed().startswith("NEW")


@pytest.mark.slow
def test_a_tool_loop_is_prewarmed_once_at_its_end_when_its_rounds_lose_their_reasoning(me):
    fields = {"tools": [WEATHER], "thinking": THINKING, "system": "Be brief."}
    me.server.say(f"Look.\n</think>\n\n{call_text('get_weather', {'city': 'Paris', 'metric': True})}")
    history = [user()]
    for _ in range(2):
        history.append(me.message(history, **fields))
        history.append(
            user([{"type": "tool_result", "tool_use_id": history[-1]["content"][-1]["id"], "content": "Dry"}])
        )
    assert not me.sent
    me.server.say(THOUGHTFUL)
    history += [me.message(history, **fields), NEW]
    me.message(history, **fields)
    assert me.computed().startswith("NEW")


def test_the_chat_may_go_on_from_any_choice(me, monkeypatch):
    runner = me.server.runner
    launch = runner.launch

    def each_its_own(step):
        for binding in step.bindings:
            runner._rows[binding.row] = [*runner.script[:-1], 70 + binding.row, runner.script[-1]], len(binding.tokens)
        return launch(replace(step, bindings=[]))

    monkeypatch.setattr(runner, "launch", each_its_own)
    replies = me.complete([user()], n=3)
    assert len({reply["content"] for reply in replies}) == 3
    for reply in replies:
        me.complete([user(), reply, NEW], max_tokens=1)
        assert me.computed().startswith("NEW")


def test_it_follows_the_salt_and_the_public_prefix_and_changes_no_bill(me):
    system = [text(prose("rules", 100), **MARK, scope="global")]
    fields = {"system": system, "extra_headers": {"anthropic-beta": SCOPE_BETA}, "extra_body": {"cache_salt": "s"}}
    reply = me.message([user()], **fields)
    written = me.usage.cache_creation_input_tokens
    assert me.sent[0].prewarm.scope.public_length == written == me.server.stats().leased > 0
    me.message([user(), reply, user([text("NEW", **MARK)])], **fields)
    assert me.computed().startswith("NEW") and me.usage.cache_read_input_tokens == written


@pytest.mark.slow
def test_nothing_is_sent_for_a_reply_that_failed_was_aborted_was_not_stored_or_fills_the_context(me):
    http, runner = me.server.http, me.server.runner
    body = {"model": "any", "messages": [user()], "max_tokens": 1000}
    http.post("/v1/chat/completions", json=body | {"no_store": True}).raise_for_status()
    me.server.say(THOUGHTFUL, then_stop=False)
    http.post("/v1/chat/completions", json=body | {"max_tokens": None}).raise_for_status()
    runner.step_s = 0.002
    with http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as response:
        next(line for line in response.iter_lines() if "reasoning" in line)
    me.pause()
    runner.error = RuntimeError("planted")
    assert http.post("/v1/chat/completions", json=body).status_code >= 500
    me.pause()
    assert [record.finish for record in me.records] == ["stop", "context", "abort", "error"] and not me.sent


@pytest.mark.parametrize("route", ["/flush_cache", "/cache/release"])
def test_a_flush_or_a_release_drops_one_that_is_being_worked_out(me, monkeypatch, route):
    finder = me.server.service.codec.next_turns
    started, go_on = Event(), Event()
    find = finder.rewritten_history
    monkeypatch.setattr(finder, "rewritten_history", lambda *args: (started.set(), go_on.wait(), find(*args))[-1])
    me.gpt.chat.completions.create(model="any", messages=[user()])
    started.wait()
    response = me.server.http.post(route)
    go_on.set()
    me.pause()
    assert response.status_code == 200 and not me.sent


@pytest.mark.parametrize("off", ["disable_prewarm", "disable_radix_cache", "chat_template"])
def test_nothing_is_sent_if_it_is_turned_off_or_the_template_keeps_the_reply(flags, off):
    with watching(LiveServer(ScriptedRunner(), **flags | {off: None if off == "chat_template" else True})) as me:
        me.server.say(f" {ANSWER}\n")
        me.message([user()])
        assert me.records and not me.sent


@pytest.mark.slow
def test_it_runs_on_the_replica_that_has_the_chat_and_draws_the_next_turn_there(flags):
    with watching(FleetServer(dp_size=2, **flags)) as me:
        fleet = me.server.fleet
        for runner in fleet.runners.values():
            me.server.runner = runner
            me.server.say(ANSWER)
        chats = [[user(prose(seed, 40))] for seed in range(4)]
        for chat in chats:
            chat += [me.message(chat), NEW]
        assert all(stats.prewarmed_tokens for stats in me.server.stats().by_replica().values())
        assert all(fleet.router.is_idle(number) for number in fleet.runners)
        for chat in reversed(chats):
            me.message(chat)
            assert me.computed().startswith("NEW")

        for number in 0, 1:  # a replacement has the number, but not the chat
            me.server.run(fleet.kill(number))
            me.server.run(fleet.grow())
        assert fleet._home_of(me.sent[0]) is None
