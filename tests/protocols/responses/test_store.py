"""Stored responses: through the routes, and the database against a naive model of it."""

import dataclasses
import os
import shutil
import sqlite3
import stat
import threading
import time
from contextlib import contextmanager
from unittest import mock

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseItemList

from runtime.http import app
from runtime.protocols.responses import database, store
from runtime.protocols.responses.database import Database, StoredItem
from tests.support.chats import HELLO, call_text, prose
from tests.support.responses import (
    PARIS,
    WEATHER_TOOL,
    hits_all_of,
    notice_of,
    prompt_of,
    refusal,
    respond,
    results_for,
)
from tests.support.server import LiveServer, ScriptedRunner

TENANTS = '[[tenant]]\nname = "a"\nkeys = ["a"]\n[[tenant]]\nname = "b"\nkeys = ["b"]\n'


@contextmanager
def serving(model, cache_dir=None, **flags):
    """Only the store is given the folder, since a scripted model has no KV to put there."""

    def make_store(config, count_tenants):
        return store.ResponseStore(dataclasses.replace(config, cache_dir=cache_dir), count_tenants)

    with (
        mock.patch.object(app, "ResponseStore", make_store),
        LiveServer(ScriptedRunner(), model=model, **flags) as server,
    ):
        server.say("Hello world!")
        yield server


def status_of(server, response, key="none", method="GET", below=""):
    path = f"/v1/responses/{response['id']}{below}"
    return server.http.request(method, path, headers={"x-api-key": key}).status_code


def file_in(cache_dir):
    return cache_dir / database.SUBFOLDER / "responses.sqlite"


def test_a_response_is_read_back_until_it_is_deleted(server, gpt):
    reply = respond(server, metadata={"a": "b"}, top_logprobs=1, stream=True)
    assert server.http.get(f"/v1/responses/{reply['id']}").json() == reply["events"][-1]["response"]
    assert gpt.responses.retrieve(reply["id"]).output_text == "Hello world!"
    gpt.responses.delete(reply["id"])
    for ask in gpt.responses.retrieve, gpt.responses.delete, gpt.responses.input_items.list:
        with pytest.raises(openai.NotFoundError, match="was not found"):
            ask(reply["id"])
    error = refusal(server, previous_response_id=reply["id"])
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize("body", [{"store": False}, {"no_store": True}], ids=str)
def test_nothing_is_stored_for_one_who_says_so(server, body):
    reply = respond(server, **body)
    assert reply["store"] is False and status_of(server, reply) == 404


def test_a_chain_outlives_its_start_and_a_flush_but_inherits_no_instructions(server, monkeypatch):
    first = respond(server, instructions="old rules", input="one")
    second = respond(server, input="two", previous_response_id=first["id"])
    assert status_of(server, first, method="DELETE") == 200
    server.http.post("/flush_cache")
    answer = {"role": "assistant", "content": "Hello world!"}
    whole = [{"role": "user", "content": "one"}, answer, {"role": "user", "content": "two"}, answer, *HELLO]
    chained = prompt_of(server, monkeypatch, instructions="new rules", previous_response_id=second["id"])
    assert chained == prompt_of(server, monkeypatch, instructions="new rules", input=whole)


def test_an_item_can_be_named_in_place_of_being_sent(server):
    first = respond(server)
    id = first["output"][0]["id"]
    for reference in {"type": "item_reference", "id": id}, {"id": id}:
        server.http.post("/flush_cache")
        respond(server)
        assert hits_all_of(respond(server, input=[*HELLO, reference, *HELLO]), first)
    assert refusal(server, input=[*HELLO, {"id": "msg_1"}])["message"].startswith("input.1.id: no item 'msg_1'")


def test_references_cannot_add_up_to_more_than_a_body(server):
    image = {"type": "input_image", "image_url": "a" * 2**20}
    respond(server, input=[{"id": "large", "role": "user", "content": [image]}])
    assert "the stored items: at most" in refusal(server, input=[{"id": "large"}] * 1000)["message"]


def test_input_items_come_in_pages(server, gpt):
    server.say(call_text("get_weather", PARIS))
    first = respond(server, tools=[WEATHER_TOOL], input=[*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO])
    second = respond(server, input=results_for(first), previous_response_id=first["id"])
    page = server.http.get(f"/v1/responses/{second['id']}/input_items")
    newest_first = ResponseItemList.model_validate_json(page.text, strict=True).data
    assert [item.type for item in newest_first] == ["function_call_output", "function_call", *["message"] * 3]
    paged = gpt.responses.input_items.list(second["id"], limit=2, order="asc")
    assert len(paged.data) == 2 and [item.id for item in paged] == [item.id for item in reversed(newest_first)]


@pytest.mark.slow
def test_a_tenant_can_neither_reach_nor_push_out_anothers(tiny_model, tmp_path):
    (tmp_path / "tenants.toml").write_text(TENANTS)
    with serving(tiny_model, tenants=tmp_path / "tenants.toml", response_store_mb=1) as server:
        mine = respond(server, "a")
        for method, below in ("GET", ""), ("DELETE", ""), ("GET", "/input_items"):
            assert status_of(server, mine, "b", method, below) == 404
        assert refusal(server, key="b", previous_response_id=mine["id"])["code"] == "previous_response_not_found"
        assert "no item" in refusal(server, key="b", input=[{"id": mine["output"][0]["id"]}])["message"]

        def fill(size):
            image = {"type": "input_image", "image_url": os.urandom(size // 2).hex()}
            return respond(server, "b", input=[{"role": "user", "content": [image]}])

        theirs = [fill(200_000) for _ in range(6)]
        too_large = fill(600_000)
        assert too_large["store"] is False and "--response-store-mb" in notice_of(too_large)
        assert [status_of(server, each, "b") for each in theirs] == [404] * 4 + [200] * 2
        assert status_of(server, mine, "a") == 200


@pytest.mark.slow
def test_responses_in_a_cache_folder_are_private_and_outlive_a_restart(tiny_model, tmp_path, monkeypatch):
    def content():
        return b"".join(path.read_bytes() for path in file_in(tmp_path).parent.iterdir())

    with serving(tiny_model, cache_dir=tmp_path) as server:
        respond(server, store=False)
        assert status_of(server, {"id": "resp_1"}) == 404 and not file_in(tmp_path).exists()
        kept, deleted = respond(server, input="remember me"), respond(server, input="forget me")
        assert status_of(server, deleted, method="DELETE") == 200
    assert b"remember me" in content() and b"forget me" not in content()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file_in(tmp_path), file_in(tmp_path).parent)] == [
        0o600,
        0o700,
    ]

    with serving(tiny_model, cache_dir=tmp_path, response_store_days=1) as server:
        assert "remember me" in prompt_of(server, monkeypatch, previous_response_id=kept["id"])
        tomorrow = time.time() + 86401
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        assert refusal(server, previous_response_id=kept["id"])["code"] == "previous_response_not_found"
        assert b"remember me" not in content()


@pytest.mark.slow
def test_a_store_of_no_size_keeps_nothing_and_says_so(tiny_model, tmp_path):
    with serving(tiny_model, cache_dir=tmp_path, response_store_mb=0) as server:
        reply = respond(server)
        assert reply["store"] is False and "--response-store-mb is 0" in notice_of(reply)
        assert status_of(server, reply) == 404 and not file_in(tmp_path).exists()


@pytest.mark.slow
def test_a_disk_that_fails_costs_no_reply(tiny_model, tmp_path, monkeypatch):
    connect = database._connect
    unstuck = threading.Event()

    def connect_to_full(path):
        connection = connect(path)
        connection.execute("PRAGMA max_page_count = 1")  # it cannot grow
        return connection

    with serving(tiny_model, cache_dir=tmp_path) as server:
        early = respond(server)
        with monkeypatch.context() as patch:
            patch.setattr(database, "_connect", connect_to_full)
            reply = respond(server, input=prose(1, 2000), stream=True)
            assert (reply["status"], reply["store"]) == ("completed", False) and "disk" in notice_of(reply)
            assert status_of(server, early) == 200

            patch.setattr(store, "DISK_TIMEOUT_S", 0.01)
            patch.setattr(database, "_connect", lambda path: unstuck.wait() and connect(path))
            try:
                assert respond(server)["store"] is False and status_of(server, early) == 503
            finally:
                unstuck.set()
        assert status_of(server, early) == 200

        for spoil in lambda path: path.write_bytes(b"noise" * 1000), lambda path: shutil.rmtree(path.parent):
            spoil(file_in(tmp_path))
            assert status_of(server, early) == 404
            early = respond(server)
            assert status_of(server, early) == 200


def add(db, tenant, id, texts, share_bytes=10**9):
    items = [StoredItem(None, text) for text in texts]
    return db.transact(lambda tables: tables.add(tenant, id, b"{}", items, 0, share_bytes), True)


def texts_of(db, tenant, id):
    rows = db.transact(lambda tables: tables.conversation(tenant, id, with_output=True), False)
    return rows and [text for _, text in rows]


@pytest.mark.slow
@pytest.mark.parametrize("size", [600, 5000])
def test_a_conversation_takes_linear_space_and_the_file_keeps_to_the_share(tmp_path, size):
    db = Database(str(tmp_path), 1e6)
    texts = [os.urandom(size) for _ in range(40)]
    for turn in range(40):
        add(db, "a", str(turn), texts[: turn + 1])
    assert file_in(tmp_path).stat().st_size < 16 * 1024 + 40 * (size + 2048)
    for turn in range(40):
        add(db, "a", f"other {turn}", [os.urandom(size)], share_bytes=50_000)
    assert file_in(tmp_path).stat().st_size < 50_000 + 16 * 1024  # the latter is that of empty tables


TEXTS = st.lists(st.sampled_from([b"x", b"y"]), min_size=1, max_size=4)
STEPS = st.lists(st.tuples(st.sampled_from("ab"), TEXTS | st.integers(0, 8)), max_size=16)


@pytest.mark.slow
@settings(max_examples=150)
@given(STEPS)
def test_the_database_keeps_what_a_list_would(steps):
    def num_rows(conversations):
        return len(conversations) + len({tuple(each[: end + 1]) for each in conversations for end in range(len(each))})

    db = Database(None, 1e6)
    expected = {"a": {}, "b": {}}
    for number, (tenant, step) in enumerate(steps):
        own = expected[tenant]
        if isinstance(step, int):
            was_there = db.transact(lambda tables, name=(tenant, str(step)): tables.delete(*name), False)
            assert was_there == (own.pop(str(step), None) is not None)
        else:
            assert add(db, tenant, str(number), step, share_bytes=int(8.5 * 1024))
            own[str(number)] = step
            while num_rows(own.values()) > 8:
                del own[next(iter(own))]
        for name, conversations in expected.items():
            assert all(texts_of(db, name, str(id)) == conversations.get(str(id)) for id in range(number + 1))
        (found,) = db._memory.execute("SELECT (SELECT count(*) FROM items) + count(*) FROM responses").fetchone()
        assert found == sum(num_rows(each.values()) for each in expected.values())


def test_the_first_format_is_still_read(tmp_path):
    file_in(tmp_path).parent.mkdir()
    with open(os.path.join(os.path.dirname(__file__), "format1.sql")) as dump:
        connection = sqlite3.connect(file_in(tmp_path))
        connection.executescript(dump.read())
        connection.close()
    db = Database(str(tmp_path), float("inf"))
    assert texts_of(db, "acme", "resp_1") == [b'{"role":"user","content":"Hello"}', b'{"id":"msg_1"}']
    assert db.transact(lambda tables: tables.response("acme", "resp_1"), False) == b'{"id":"resp_1"}'
    assert db.transact(lambda tables: tables.items("acme", ["msg_1"], 100), False) == {"msg_1": b'{"id":"msg_1"}'}
