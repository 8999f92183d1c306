"""`--auto-cache`: a chat with no marker is billed, and kept, exactly as one that marks its end."""

import pytest

from tests.support.chats import HELLO, MARK, WEATHER, anthropic_client, events_of, openai_client, prose, text
from tests.support.server import LiveServer, ScriptedRunner

MESSAGES, CHAT, RESPONSES = ROUTES = "/v1/messages", "/v1/chat/completions", "/v1/responses"
CAPACITY = 4096
TENANTS = {
    "flag": "",
    "hour": 'auto_cache = "1h"',
    "off": 'auto_cache = "off"',
    "default": 'auto_cache = "1h"',
    "poor": "lease_quota_tokens = 16",
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


LONG = [user(prose(1))]
LONGER = [*LONG, assistant("Yes."), user(prose(2))]


@pytest.fixture(scope="module")
def _auto(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("auto") / "tenants.toml"
    path.write_text("".join(f'[[tenant]]\nname="{name}"\nkeys=["{name}"]\n{rest}\n' for name, rest in TENANTS.items()))
    flags = {"auto_cache": "5m", "tenants": path, "admin_api_key": "admin", "min_cacheable_tokens": 64}
    with LiveServer(ScriptedRunner(CAPACITY, context_length=1024), model=tiny_model, **flags) as server:
        yield server


@pytest.fixture
def auto(_auto):
    yield _auto
    _auto.check_idle()
    _auto.run(_auto.service.flush())


def post(server, who, route, body):
    response = server.http.post(route, json=body, headers={"x-api-key": who})
    assert response.status_code == 200, response.text
    return response


def body_of(route, messages, **fields):
    return {"input" if route == RESPONSES else "messages": messages, "max_tokens": 1} | fields


def usage(server, who, route, messages, **fields):
    return post(server, who, route, body_of(route, messages, **fields)).json()["usage"]


def details(usage):
    return usage.get("prompt_tokens_details") or usage["input_tokens_details"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("who", "ttl"), [("flag", "5m"), ("hour", "1h"), ("admin", "1h")])
def test_a_chat_and_its_probe_are_billed_as_if_its_end_were_marked(auto, route, who, ttl):
    marker = {"cache_control": MARK | {"ttl": ttl}}
    probe = f"/cache/probe?api={dict(zip(ROUTES, ('messages', 'chat', 'responses'), strict=True))[route]}"
    kept = 0
    for messages in (LONG, LONGER):
        bill = post(auto, who, probe, body_of(route, messages)).json()
        assert bill == post(auto, "off", probe, body_of(route, messages, **marker)).json()
        written = bill["cache_creation"][f"ephemeral_{ttl}_input_tokens"]
        assert bill["cache_read_input_tokens"] == kept and written > 64
        assert usage(auto, who, route, messages) == usage(auto, "off", route, messages, **marker)
        kept += written
    assert auto.stats().leased == 2 * kept


def test_the_sdks_read_the_bill_in_a_stream_and_counting_is_unchanged(auto):
    with anthropic_client(auto, "flag") as claude, openai_client(auto, "flag") as gpt:
        with claude.messages.stream(model="m", max_tokens=1, messages=LONG) as stream:
            cold = stream.get_final_message().usage
        written = cold.cache_creation_input_tokens
        assert claude.messages.count_tokens(model="m", messages=LONG).input_tokens == written + cold.input_tokens
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *_, chunk = gpt.chat.completions.create(model="m", max_tokens=1, messages=LONG, **options)
        *_, event = gpt.responses.create(model="m", max_output_tokens=1, input=LONG, store=False, stream=True)
    assert chunk.usage.prompt_tokens_details.cached_tokens == written > 0
    assert event.response.usage.input_tokens_details.cached_tokens == written


def test_it_outlives_a_flood_that_evicts_the_chat_of_a_tenant_without_it(auto):
    written = details(usage(auto, "flag", CHAT, LONG))["cache_write_tokens"]
    usage(auto, "off", CHAT, LONG)
    flood = [[3 + number] + [7] * 511 for number in range(2 * CAPACITY // 512)]
    post(auto, "flag", "/generate", {"input_ids": flood, "sampling_params": {"max_new_tokens": 1}})
    assert usage(auto, "flag", CHAT, LONGER)["engine"]["cached_tokens"] >= written > 0
    assert usage(auto, "off", CHAT, LONGER)["engine"]["cached_tokens"] < 16


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *((route, {"no_store": True}) for route in ROUTES),
        *((route, {"prompt_cache_options": {"mode": "explicit"}}) for route in (CHAT, RESPONSES)),
        *((route, {"prompt_cache_retention": "in_memory"}) for route in (CHAT, RESPONSES)),
        (MESSAGES, {"cache_control": MARK | {"ttl": "1h"}}),
        (MESSAGES, {"system": [text(prose(3), **MARK)]}),
        (MESSAGES, {"tools": [WEATHER | {"cache_control": MARK}]}),
        ("/v1/completions", {"prompt": prose(1)}),
    ],
)
def test_own_markers_opting_out_and_raw_prompts_are_left_alone(auto, route, fields):
    assert usage(auto, "flag", route, LONG, **fields) == usage(auto, "off", route, LONG, **fields)


@pytest.mark.parametrize(
    "messages",
    [
        [user([text(prose(1)), text("")])],
        [*LONG, assistant("Well,")],
        [*LONG, assistant([{"type": "thinking", "thinking": "Hm.", "signature": ""}]), user("")],
    ],
    ids=["empty", "prefill", "thinking"],
)
def test_an_end_that_can_take_no_marker_is_no_error_and_gets_no_notice(auto, messages):
    served = usage(auto, "hour", MESSAGES, messages)
    assert served["cache_creation_input_tokens"] > 64 and "notice" not in served["engine"]


def test_a_chat_with_nothing_to_mark_is_served(auto):
    assert usage(auto, "flag", CHAT, [user("")]) == usage(auto, "off", CHAT, [user("")])


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(("who", "messages", "reason"), [("flag", HELLO, "too_short"), ("poor", LONG, "lease_refused")])
def test_where_the_marker_takes_no_effect_cached_tokens_is_still_the_hit(auto, route, who, messages, reason):
    _, warm = (usage(auto, who, route, messages) for _ in range(2))
    assert details(warm)["cached_tokens"] == warm["engine"]["cached_tokens"] > 0
    assert warm["engine"]["miss"]["reason"] == reason
    assert details(usage(auto, who, route, messages, cache_control=MARK))["cached_tokens"] == 0


def test_each_response_of_a_stored_chain_reads_what_the_one_before_wrote(auto):
    first = post(auto, "flag", RESPONSES, body_of(RESPONSES, LONG)).json()
    body = body_of(RESPONSES, prose(2), previous_response_id=first["id"], stream=True)
    second = events_of(post(auto, "flag", RESPONSES, body))[-1]["response"]
    assert details(second["usage"])["cached_tokens"] == details(first["usage"])["cache_write_tokens"] > 0
