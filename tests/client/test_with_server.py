"""The planner and the watcher, through the official SDK and a server on loopback. Only the model is scripted."""

import pytest
from anthropic import Anthropic

from runtime.client import Planner, Watcher
from tests.support.server import LiveServer, ScriptedRunner

RULES = "Keep answers short, and check the shelf before you guess. " * 8


def tool(name, **more):
    return {"name": name, "description": f"Does the {name} thing.", "input_schema": {"type": "object"}, **more}


@pytest.fixture(scope="module")
def running(tiny_model, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("client") / "tenants.toml"
    tenants.write_text("".join(f'[[tenant]]\nname = "{name}"\nkeys = ["{name}"]\n' for name in ("acme", "other")))
    flags = {"model_path": str(tiny_model), "tenants": str(tenants), "min_cacheable_tokens": 64, "lookback_blocks": 4}
    with LiveServer(ScriptedRunner(), **flags) as server:
        server.say("The rake is by the door.")
        yield server


@pytest.fixture
def server(running):
    running.run(running.service.flush())
    return running


class Agent:
    def __init__(self, server, tenant="acme", share=False):
        self.client = Anthropic(base_url=server.url, api_key=tenant, max_retries=0)
        self.planner, self.watcher, self.history = Planner(share=share), Watcher(), []

    def ask(self, fork=False, **changes):
        """The tokens read, and those read or written."""
        question = {"role": "user", "content": f"Where is thing number {len(self.history)}, and who put it there?"}
        parts = {"system": RULES, "dynamic": "It is 10:01, and the shed is open.", "tools": [tool("read")]} | changes
        messages = [*self.history, question]
        request = self.planner.plan(model="any", max_tokens=64, messages=messages, fork=fork, **parts)
        with self.client.messages.stream(**request) as stream:
            reply = stream.get_final_message()
        if not fork:
            self.history += [question, reply]
        self.drop, self.miss = self.watcher.observe(request, reply), reply.usage.engine["miss"]
        usage = reply.usage
        return usage.cache_read_input_tokens, usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_each_turn_reads_all_that_the_last_one_kept_whatever_is_toggled(server):
    agent = Agent(server)
    _, kept = agent.ask()
    for toggles in {}, {"ttl": "1h"}, {"betas": ["fast"]}, {"tools": [tool("new", defer_loading=True), tool("read")]}:
        read, more = agent.ask(**toggles)
        assert 0 < kept == read < more
        assert agent.drop is None and agent.miss is None
        kept = more


def test_a_new_minute_keeps_the_static_text_and_a_new_tool_keeps_nothing(server):
    agent = Agent(server)
    _, kept = agent.ask()
    static, _ = Agent(server).ask(dynamic="Another folder.")

    read, more = agent.ask(dynamic="It is 10:02, and the shed is open.")
    assert 0 < read == static < kept
    assert (agent.drop.cause, agent.miss["reason"], agent.miss["block"]) == ("system", "system_changed", "system.1")
    assert agent.drop.tokens_lost == kept - static

    assert agent.ask(dynamic="It is 10:02, and the shed is open.", tools=[tool("read"), tool("edit")])[0] == 0
    assert (agent.drop.cause, agent.miss["reason"], agent.miss["block"]) == ("tools", "tools_changed", "tools.1")
    assert agent.drop.tokens_lost == agent.miss["tokens_lost"] == more


def test_a_fork_writes_nothing_that_the_conversation_does_not_read(server):
    agent = Agent(server)
    _, kept = agent.ask()
    read, forked = agent.ask(fork=True)
    assert read == kept
    agent.history.append({"role": "user", "content": "Never mind that. Here is quite another question."})
    assert agent.ask()[0] == forked


def test_the_marker_ahead_of_an_edit_reaches_an_entry_beyond_the_last_markers_look_back(server):
    agent = Agent(server)
    kept = [agent.ask()[1] for _ in range(6)]
    agent.history[4] = {"role": "user", "content": "(cleared)"}
    assert agent.ask()[0] == kept[1]
    assert (agent.drop.cause, agent.miss["block"]) == ("messages", "messages.4.content.0")
    assert agent.drop.tokens_lost > 0


@pytest.mark.parametrize(
    ("mine", "shared"), [([], True), ([tool("mail", defer_loading=True)], True), ([tool("mail")], False)]
)
def test_tenants_share_the_static_text_unless_a_per_user_tool_is_rendered(server, mine, shared):
    _, kept = Agent(server, share=True).ask(user_tools=mine)
    read, _ = Agent(server, "other", share=True).ask(user_tools=mine)
    assert (read > 0) == shared and read < kept


def test_a_release_is_put_down_to_the_server(server):
    agent = Agent(server)
    _, kept = agent.ask()
    server.http.post("/cache/release", headers={"x-api-key": "acme"}).raise_for_status()
    agent.ask()
    assert (agent.drop.cause, agent.drop.tokens_lost) == ("server", kept)
