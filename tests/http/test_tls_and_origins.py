"""HTTPS, and web pages of other origins."""

import asyncio
import shutil
import ssl
import subprocess
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.http.origins import parse_origins
from runtime.http.server import Server, bind, check_flags
from tests.support.chats import HELLO
from tests.support.server import LiveServer, ScriptedRunner

PAGE = "http://localhost:3000"
BODY = {"max_tokens": 1, "messages": HELLO}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    folder = tmp_path_factory.mktemp("pems")
    for command in [
        "genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out key",
        "genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out other",
        "genpkey -algorithm ed25519 -out unlike",
        "req -x509 -key key -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out cert",
        "pkey -in key -aes128 -passout pass:secret -out locked",
    ]:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    (folder / "both").write_text((folder / "key").read_text() + (folder / "cert").read_text())
    (folder / "junk").write_text("hello")
    return folder


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        (None, "key", "--ssl-keyfile needs --ssl-certfile"),
        ("", None, "--ssl-certfile is empty"),
        ("missing", "key", "cannot read --ssl-certfile missing: No such file"),
        ("cert", ".", "cannot read --ssl-keyfile .: Is a directory"),
        ("junk", "key", "junk holds no certificate"),
        ("key", "cert", "key holds no certificate"),
        ("cert", None, "cert holds no private key"),
        ("cert", "junk", "junk holds no private key"),
        ("cert", "other", "is not that of the first certificate"),
        ("cert", "unlike", "is not that of the first certificate"),
        ("cert", "locked", "locked is encrypted"),
    ],
)
def test_a_bad_certificate_or_key_is_named(pems, monkeypatch, cert, key, message):
    monkeypatch.chdir(pems)
    with pytest.raises(ConfigError, match=message):
        check_flags(Config(ssl_certfile=cert, ssl_keyfile=key))


@contextmanager
def over_tls(server, **flags):
    async def start():
        return Server(server.app, bind("127.0.0.1", 0), Config(**flags))

    secure = server.run(start())
    try:
        yield secure
    finally:
        server.run(secure.close())


def test_the_sdks_stream_over_tls(server, pems):
    trust = ssl.create_default_context(cafile=pems / "cert")
    with over_tls(server, ssl_certfile=str(pems / "cert"), ssl_keyfile=str(pems / "key")) as secure:
        assert secure.url.startswith("https://")
        http = anthropic.DefaultHttpxClient(verify=trust, trust_env=False)
        claude = anthropic.Anthropic(base_url=secure.url, api_key="none", http_client=http)
        with claude, claude.messages.stream(model="m", max_tokens=20, messages=HELLO) as stream:
            assert stream.get_final_text() == "Hello world!"
        http = openai.DefaultHttpxClient(verify=trust, trust_env=False)
        with openai.OpenAI(base_url=f"{secure.url}/v1", api_key="none", http_client=http) as gpt:
            assert gpt.chat.completions.create(model="m", messages=HELLO).choices[0].message.content == "Hello world!"


def test_an_idle_tls_client_does_not_hold_up_a_stop(server, pems):
    trust = ssl.create_default_context(cafile=pems / "cert")
    with (
        over_tls(server, ssl_certfile=str(pems / "both")) as secure,
        httpx.Client(verify=trust, trust_env=False) as http,
    ):
        assert http.get(f"{secure.url}/health").status_code == 200
        assert http.get(f"{secure.url}/health", headers={"x": "a" * 2**17}).status_code == 431
        assert http.get(f"{secure.url}/health").status_code == 200
        server.run(asyncio.wait_for(secure.drain(), 20))  # the event loop alone would wait 30 s for the client


@pytest.mark.parametrize(
    ("flag", "origins"),
    [
        (None, set()),
        ("[]", set()),
        ('["*"]', {"*"}),
        ('["https://a.example", "http://[::1]:8080"]', {"https://a.example", "http://[::1]:8080"}),
        ("HTTPS://A.example:443/, tauri://localhost", {"https://a.example", "tauri://localhost"}),
    ],
)
def test_origins_are_spelled_as_a_browser_sends_them(flag, origins):
    assert parse_origins(flag) == origins


@pytest.mark.parametrize(
    "flag",
    ["a.example", "null", "https://a.example/app", "https://*.example", "http://a:99999", "http://u@a", "[1]", "[*]"],
)
def test_what_would_match_no_page_is_refused(flag):
    with pytest.raises(ConfigError, match="--allowed-origins"):
        check_flags(Config(allowed_origins=flag))


def test_an_allowed_page_needs_a_key_for_all_but_the_preflight_and_can_read_errors(tiny_model):
    asked = "x-api-key,anthropic-version,anthropic-dangerous-direct-browser-access,authorization,x-stainless-os"
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": asked}
    with LiveServer(ScriptedRunner(), model=tiny_model, api_key="key", allowed_origins=PAGE) as server:
        allowed = server.http.options("/v1/messages", headers=preflight | {"origin": PAGE})
        assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, asked)
        refused = server.http.options("/v1/messages", headers=preflight | {"origin": "http://localhost:3001"})
        assert refused.status_code == 400 and "access-control-allow-origin" not in refused.headers

        for key, change, status in [("key", {"stream": True}, 200), ("key", {"messages": 1}, 400), ("no", {}, 401)]:
            response = server.http.post("/v1/messages", json=BODY | change, headers={"origin": PAGE, "x-api-key": key})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE)
            assert "request-id" in response.headers["access-control-expose-headers"].split(", ")
            assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize(("flag", "other_status"), [(PAGE, 403), ("*", 200)])
def test_a_server_with_no_key_admits_only_the_allowed_pages(tiny_model, caplog, flag, other_status):
    with LiveServer(ScriptedRunner(), model=tiny_model, allowed_origins=flag) as server:

        def status(**headers):
            return server.http.get("/cache/tree", headers={"sec-fetch-site": "cross-site"} | headers).status_code

        assert (status(origin=PAGE), status(origin="https://other.example")) == (200, other_status)
        assert status() == 403  # as from an <img>, which names no origin
        assert status(origin=PAGE, host="rebound.example") == 403
    assert ("every web page" in caplog.text) == (flag == "*")
