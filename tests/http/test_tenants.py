"""Keys, and what one tenant can learn of or do to another."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from runtime import ConfigError
from runtime.config import Config
from runtime.http.tenants import Tenants
from runtime.protocols.caller import Caller
from runtime.protocols.markers import SCOPE_BETA
from tests.support.chats import HELLO, MARK, anthropic_client, openai_client, prose, text
from tests.support.server import LiveServer, ScriptedRunner

FILE = """\
[[tenant]]
name = "a"
keys = ["key-a", "key-a2"]

[[tenant]]
name = "ab"
keys = ["key-ab"]

[[tenant]]
name = "loner"  # Größe
keys = ["key-loner"]
lease_quota_tokens = 256
share_global = false
"""

ASKING = [{"role": "user", "content": prose(1)}]
# For each route that runs a prompt: a body, and where the reply has the engine's hit.
ROUTES = {
    "/generate": ({"text": prose(1)}, lambda reply: reply["meta_info"]),
    "/v1/completions": ({"prompt": prose(1)}, lambda reply: reply["usage"]["prompt_tokens_details"]),
    "/v1/chat/completions": ({"messages": ASKING}, lambda reply: reply["usage"]["prompt_tokens_details"]),
    "/v1/responses": ({"input": ASKING}, lambda reply: reply["usage"]["input_tokens_details"]),
    "/v1/messages": ({"messages": ASKING, "max_tokens": 9}, lambda reply: reply["usage"]["engine"]),
}


@pytest.fixture(scope="module")
def _keyed(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    path.write_text(FILE, encoding="utf-8")
    flags = {"tenants": path, "admin_api_key": "key-admin", "min_cacheable_tokens": 64}
    with LiveServer(ScriptedRunner(), model=tiny_model, **flags) as server:
        yield server


@pytest.fixture
def keyed(_keyed):
    _keyed.runner.step_s = 0.0
    _keyed.say("Hello world!")
    yield _keyed
    _keyed.check_idle()
    _keyed.run(_keyed.service.flush())


def post(server, who, route, body=None, **headers):
    response = server.http.post(route, json=body, headers={"x-api-key": f"key-{who}"} | headers)
    assert response.status_code == 200, response.text
    return response.json() if response.content else None


def get(server, who, route):
    return server.http.get(route, headers={"authorization": f"Bearer key-{who}"})


def hit(server, who, route, **fields):
    body, find = ROUTES[route]
    return find(post(server, who, route, body | fields))["cached_tokens"]


def test_every_route_but_the_health_checks_needs_a_key(keyed):
    open_routes = set()
    for route in keyed.app.routes:
        for method in ("GET", "POST"):
            for headers in ({}, {"x-api-key": "key-"}, {"authorization": "Basic key-a"}):
                response = keyed.http.request(method, route.path_format, headers=headers)
                assert response.status_code in (200, 401, 404, 405) and "key-a" not in response.text
                if response.status_code == 200:
                    open_routes.add(route.path)
    assert {"/health", "/health_generate"} <= open_routes <= {"/health", "/health_generate", "/"}


def test_the_sdks_send_their_keys_in_a_way_that_works(keyed):
    assert openai_client(keyed, "key-a").models.list().data
    assert anthropic_client(keyed, "key-a2").messages.count_tokens(model="m", messages=HELLO).input_tokens
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(keyed, "key-b").messages.count_tokens(model="m", messages=HELLO)
    assert keyed.http.get("/v1/models", headers={"x-api-key": "dummy", "authorization": "bearer key-a"}).is_success


@pytest.mark.parametrize("route", ["/flush_cache", "/cache/stats", "/metrics", "/v1/loads"])
def test_routes_about_the_whole_cache_need_the_admin_key(keyed, route):
    assert (get(keyed, "a", route).status_code, get(keyed, "admin", route).status_code) == (403, 200)


def test_no_reply_has_a_key_in_it(keyed):
    hit(keyed, "a", "/generate")
    for route in ("/server_info", "/metrics", "/cache/tree"):
        assert "key-a" not in get(keyed, "admin", route).text


@pytest.mark.parametrize("route", ROUTES)
def test_a_tenant_hits_only_its_own_prompts(keyed, route):
    assert hit(keyed, "a", route, cache_salt="bc") == 0
    assert hit(keyed, "ab", route, cache_salt="bc", tenant="a", user="a") == 0
    assert hit(keyed, "ab", route, cache_salt="c") == 0
    assert hit(keyed, "a", route) == 0
    assert hit(keyed, "a2", route, cache_salt="bc") > 100


@pytest.mark.parametrize("route", ROUTES)
def test_no_store_reads_the_cache_and_adds_nothing(keyed, route):
    assert hit(keyed, "a", route, no_store=True) == keyed.stats().evictable == 0
    hit(keyed, "a", route)
    assert hit(keyed, "a", route, no_store=True) > 100


def test_probes_diagnostics_and_the_tree_tell_nothing_of_another_tenant(keyed):
    body = {"max_tokens": 1, "messages": HELLO, "system": [text("quick " + prose(1), **MARK)]}
    before = post(keyed, "ab", "/cache/probe", body), get(keyed, "ab", "/cache/tree").json()
    sent = post(keyed, "a", "/v1/messages", body)
    assert (post(keyed, "ab", "/cache/probe", body), get(keyed, "ab", "/cache/tree").json()) == before
    assert post(keyed, "a", "/cache/probe", body)["cache_read_input_tokens"] > 0
    assert "quick" in get(keyed, "a", "/cache/tree").text and "quick" in get(keyed, "admin", "/cache/tree").text
    compared = post(keyed, "ab", "/v1/messages", body | {"diagnostics": {"previous_message_id": sent["id"]}})
    assert compared["diagnostics"] == {"cache_miss_reason": {"type": "previous_message_not_found"}}
    post(keyed, "ab", "/cache/release")
    assert keyed.stats().leased == sent["usage"]["cache_creation_input_tokens"]


def test_a_tenant_aborts_only_its_own_requests(keyed):
    keyed.runner.step_s = 0.01
    endless = {"text": "a", "rid": "same", "sampling_params": {"ignore_eos": True, "max_new_tokens": None}}
    with ThreadPoolExecutor() as pool:
        ours, theirs = (pool.submit(post, keyed, who, "/generate", endless) for who in ("a", "ab"))
        keyed.wait_for(running=2)
        post(keyed, "loner", "/abort_request", {"rid": "same"})
        post(keyed, "a", "/abort_request", {"abort_all": True})
        ours.result()
        assert keyed.stats().running == 1
        post(keyed, "admin", "/abort_request", {"abort_all": True})
        assert theirs.result()["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize(
    ("writer", "reader", "beta", "is_shared"),
    [
        ("a", "ab", SCOPE_BETA, True),
        ("a", "ab", "another-beta", False),
        ("a", "loner", SCOPE_BETA, False),
        ("loner", "a", SCOPE_BETA, False),
    ],
)
def test_a_global_prefix_is_shared_only_with_the_beta_and_the_right(keyed, writer, reader, beta, is_shared):
    system = [text(prose(1, 70), **MARK, scope="global"), text(prose(2, 30), **MARK)]
    body = {"max_tokens": 1, "messages": HELLO, "system": system}
    first, second = (post(keyed, who, "/v1/messages", body, **{"anthropic-beta": beta}) for who in (writer, reader))
    read = second["usage"]["cache_read_input_tokens"]
    assert second["usage"]["engine"]["cached_tokens"] == read
    assert 0 < read < first["usage"]["cache_creation_input_tokens"] if is_shared else read == 0


def test_a_quota_refuses_a_lease_and_not_the_request(keyed):
    body = {"max_tokens": 1, "messages": HELLO, "system": [text(prose(1, 400), **MARK)]}
    usage = post(keyed, "loner", "/v1/messages", body)["usage"]
    assert (usage["cache_creation_input_tokens"], usage["engine"]["miss"]["reason"]) == (0, "lease_refused")
    assert post(keyed, "a", "/v1/messages", body)["usage"]["cache_creation_input_tokens"] > 256


@pytest.mark.parametrize(
    ("flags", "key", "caller"),
    [
        ({}, "any", Caller(is_admin=True)),
        ({"admin_api_key": "x"}, "any", Caller()),
        ({"auto_cache": "1h"}, "any", Caller(is_admin=True, auto_cache="1h")),
        ({"api_key": "k"}, "", None),
        ({"api_key": "k"}, "k", Caller()),
        ({"api_key": "k", "admin_api_key": "k"}, "k", Caller(is_admin=True)),
    ],
)
def test_the_flags_decide_who_a_key_is(flags, key, caller):
    assert Tenants(Config(**flags)).identify([key]) == caller


def test_a_tenant_that_an_engine_names_has_its_own_auto_cache_or_else_the_flags(tmp_path):
    (tmp_path / "t.toml").write_text(FILE + 'auto_cache = "off"', encoding="utf-8")
    tenants = Tenants(Config(tenants=str(tmp_path / "t.toml"), auto_cache="5m"))
    assert [tenants.named(name).auto_cache for name in ("a", "loner", "stranger")] == ["5m", None, "5m"]
    assert tenants.count_own_auto_cache() == 1


def test_an_empty_key_does_not_open_the_server():
    for flag in ("api_key", "admin_api_key"):
        with pytest.raises(ConfigError, match="is empty"):
            Tenants(Config(**{flag: ""}))


@pytest.mark.parametrize(
    "data",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr"],
)
def test_a_tenants_file_may_come_from_any_editor(tmp_path, data):
    (tmp_path / "t.toml").write_bytes(data)
    tenants = Tenants(Config(tenants=str(tmp_path / "t.toml")))
    assert (tenants.identify(["key-loner"]), tenants.quotas) == (Caller("loner", share_global=False), {"loner": 256})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lease_quota_tokens", "lease_quota_token", "tenant 3 has an unknown setting; did you mean 'lease_quota_"),
        ("[[tenant]]", "[[tenants]]", r"must be a \[\[tenant\]\] table, not 'tenants'"),
        (FILE, "", "at least one"),
        ('["key-ab"]', '"key-ab"', "tenant 2: Expected `array`, got `str` - at `keys`"),
        ('["key-ab"]', "[key-ab]", r"not valid TOML.*line 7"),
        ('"key-ab"', '"key-a2"', "a key of the tenant 'ab' is also a key of the tenant 'a'"),
        ('"key-ab"', '"key-ab "', "a key of the tenant 'ab' is empty, or has a space"),
        ('name = "ab"', 'key-a3 = "ab"', "tenant 2 has an unknown setting"),
        (FILE, 'key-a3 = "acme"', r"must be a \[\[tenant\]\] table, and"),
        (FILE, "[key-a3]\n[key-a3]", r"not valid TOML.*line 2"),
        (FILE, "tenant = [{key-a3 = 1, key-a3 = 2}]", r"not valid TOML.*line 1"),
        pytest.param(FILE, "tenant = " + "[" * 5000, "nested too deeply", id="deep"),
        ("256", str(2**64), "tenant 3: Expected `int` <="),
        ('"ab"', '"a"', "two tenants are named 'a'"),
        ('"ab"', '""', "tenant 2 needs a name"),
        ("256", "-1", "tenant 3: Expected `int` >= 0"),
        ("share_global = false", 'auto_cache = "key-a"', 'tenant 3: auto_cache must be "5m", "1h" or "off"'),
        ("share_global = false", "auto_cache = true", "tenant 3: auto_cache must be"),
        ("false", '"no"', "tenant 3: Expected `bool`"),
    ],
)
def test_a_slip_in_the_tenants_file_is_named_without_any_key(tmp_path, old, new, message):
    (tmp_path / "t.toml").write_text(FILE.replace(old, new), encoding="utf-8")
    with pytest.raises(ConfigError, match=message) as caught:
        Tenants(Config(tenants=str(tmp_path / "t.toml")))
    assert "key-a" not in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "localhost.example.com:2", "origin": "http://localhost.example.com:2"}, 403),
        ({"host": "localhost:2", "origin": "http://localhost:2", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:2"}, 200),
    ],
)
def test_a_foreign_page_cannot_drive_a_keyless_server(server, keyed, headers, status):
    assert server.http.get("/flush_cache", headers=headers).status_code == status
    assert server.http.post("/generate", content='{"text": "a"}', headers=headers).status_code == status
    assert keyed.http.get("/v1/models", headers=headers | {"x-api-key": "key-a"}).status_code == 200
