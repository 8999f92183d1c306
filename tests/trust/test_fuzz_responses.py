"""Any run of calls to the Responses API gets answers or refusals, and leaves the server working.

HYPOTHESIS_PROFILE=deep searches much longer.
"""

import copy
import json
from urllib.parse import quote

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from runtime.core import startup
from tests.support.chats import MARK
from tests.support.encoding import ZeroEncoder
from tests.support.mutations import ODD_NUMBERS, ODD_TEXTS, places
from tests.support.pictures import cut_off, data_url, noise, png, png_header, saved
from tests.support.responses import WEATHER_TOOL, respond
from tests.support.scoring_runner import ScoringRunner
from tests.support.server import LiveServer
from tests.support.vision import write_vision_case

pytestmark = pytest.mark.slow

FILES = [png(), png(), png(1, 1), png(900, 1), saved(noise(), "JPEG"), saved(noise(), "GIF"), saved(noise(), "WEBP")]
FILES += [cut_off(png()), png_header(0, 0), png_header(2**31, 2**31), b"", b"\xff\xd8\xff"]
IMAGES = [{"type": "input_image", "image_url": data_url(file), "detail": "auto"} for file in FILES]
TEXT = {"type": "input_text", "text": "a"}
PARTS = [
    *(TEXT, TEXT | {"cache_control": MARK}, TEXT | {"prompt_cache_breakpoint": {"ttl": "30m"}}),
    {"type": "output_text", "text": "a", "annotations": []},
    {"type": "refusal", "refusal": "a"},
    {"type": "encrypted_content", "encrypted_content": "a"},
    {"type": "input_file", "file_data": "YQ=="},
    {"type": "input_audio"},
    {"type": "input_image", "file_id": "a"},
]
CUSTOM = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}}
HIDDEN = {"type": "function", "name": "f", "parameters": {"type": "object"}, "defer_loading": True}
TOOLS = [
    *(WEATHER_TOOL, HIDDEN, {"type": "web_search"}, {"type": "tool_search", "execution": "client"}),
    {"type": "namespace", "name": "n", "description": "a", "tools": [HIDDEN]},
]
SELECTOR = {"type": "function", "name": "get_weather"}
OTHER_ITEMS = [
    {"role": "developer", "content": "a"},
    {"role": "assistant", "content": "a", "id": "m", "status": "completed"},
    {"role": "user", "content": "word " * 400},
    {"type": "reasoning", "id": "r", "summary": [{"text": "a"}], "content": [{"text": "a"}]},
    {"type": "reasoning", "encrypted_content": "rs1.YQ=="},
    {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": '{"city": "a"}'},
    {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "a", "namespace": "n"},
    {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "a"}},
    {"type": "tool_search_output", "call_id": "c", "tools": [HIDDEN]},
    {"type": "additional_tools", "tools": [CUSTOM]},
    {"type": "configuration_update", "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}},
    {"type": "configuration_update", "tools": {"add": [{"definition": WEATHER_TOOL}], "remove": [SELECTOR]}},
    {"type": "configuration_update", "tools": {"replace": [{"reference": SELECTOR}]}},
    {"type": "current_time_reminder", "current_time": "noon"},
    {"type": "web_search_call", "id": "w"},
]
FIELDS = {
    "instructions": "a",
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [SELECTOR]},
    "reasoning": {"effort": "none", "summary": "auto", "context": "current_turn"},
    "include": ["reasoning.encrypted_content", "message.output_text.logprobs"],
    "truncation": "auto",
    "metadata": {"a": "b"},
    "store": False,
    "prompt_cache_key": "a",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"prewarm": True, "mode": "explicit"},
    "cache_control": MARK,
    "top_logprobs": 1,
}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
REPLIES = ["", "Hi", "<think>Hm.</think>Hi", CALL % "a", f"So. {CALL % ('a' * 70 + chr(92))}", CALL[:50]]
REPLIES += ['<tool_call>{"name": "tool_search", "arguments": {"query": 1e999}}</tool_call>']
WORDS = ["user", "system", "assistant", "message", "item_reference", "function", "auto", "none", "<|image_pad|>"]
ODD_VALUES = [None, None, True, 1, [], {}, [[]], [{}], {"type": []}, {"": 0}, *ODD_NUMBERS, *ODD_TEXTS, *WORDS * 2]
ODD_IN_URLS = ["", "0", "1", "-1", "100", "9" * 5000, "asc", "true", "null", "%00", "%ff", "%ed%a0%80", "%", "a%2Fb"]


class Client:
    """It remembers the ids and the output that it got, and uses them in its later calls."""

    def __init__(self, server, rng):
        self.server = server
        self.rng = rng
        self.response_ids = []
        self.items = []

    def some_item(self):
        rng = self.rng
        parts = [rng.choice(rng.choice([PARTS, PARTS, IMAGES])) for _ in range(rng.randrange(3))]
        with_parts = [
            {"role": rng.choice(["user", "user", "user", "system", "assistant"]), "content": parts},
            {"type": "agent_message", "author": "a", "recipient": "b", "content": parts},
            {"type": rng.choice(["function_call_output", "custom_tool_call_output"]), "call_id": "c", "output": parts},
        ]
        earlier = rng.choice(self.items or [{"id": "m"}])
        references = [earlier, {"id": earlier["id"]}, {"type": "reasoning", "id": earlier["id"], "summary": []}]
        return rng.choice(rng.choice([with_parts, OTHER_ITEMS, references if self.items else with_parts]))

    def some_body(self):
        rng = self.rng
        body = {"input": [self.some_item() for _ in range(rng.choice([1, 1, 2, 3, 6]))], "stream": rng.random() < 0.4}
        body |= {"tools": rng.sample(TOOLS, rng.randrange(6))} | dict(
            rng.sample(list(FIELDS.items()), rng.randrange(4))
        )
        if self.response_ids and rng.random() < 0.6:
            body["previous_response_id"] = rng.choice(self.response_ids)
        body = json.loads(json.dumps(body))
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            holder, key = rng.choice(list(places(body)))
            holder[key] = copy.deepcopy(rng.choice([*ODD_VALUES, self.some_item(), *self.response_ids]))
            if rng.random() < 0.2:
                del holder[key]
        return body | {"max_output_tokens": rng.choice([0, 5, 200, 200])}

    def post(self):
        route = self.rng.choice(["/v1/responses"] * 6 + ["/v1/responses/input_tokens", "/cache/probe"])
        self.server.say(said := self.rng.choice(REPLIES))
        note(f"the model says {said!r}")
        reply = self.send("POST", route, json.dumps(self.some_body()))
        if route != "/v1/responses" or reply.status_code != 200:
            return
        is_stream = reply.text.startswith("event:")
        response = json.loads(reply.text.rpartition("\ndata: ")[2])["response"] if is_stream else reply.json()
        assert not response["error"] or response["error"]["code"] == "invalid_prompt", response["error"]
        self.response_ids.append(response["id"])
        self.items += response["output"]
        if response["store"]:
            assert self.send("GET", f"/v1/responses/{response['id']}").json() == response
            listed = self.send("GET", f"/v1/responses/{response['id']}/input_items").json()["data"]
            self.items += listed[:2]

    def ask_about_an_id(self):
        rng = self.rng
        id = rng.choice(self.response_ids if self.response_ids and rng.random() < 0.8 else ODD_IN_URLS)
        method, ending = rng.choice([("GET", ""), ("DELETE", ""), ("POST", "/cancel"), *[("GET", "/input_items")] * 3])
        values = [*ODD_IN_URLS, *(quote(item["id"]) for item in self.items)]
        names = rng.choices(["after", "limit", "order", "stream", "id", "include[]", ""], k=rng.randrange(3))
        query = "&".join(f"{name}={rng.choice(values)}" for name in names)
        self.send(method, f"/v1/responses/{id or 'none'}{ending}?{query}")

    def send(self, method, url, body=None):
        note(f"{method} {url} {body}")
        reply = self.server.http.request(method, url, content=body)
        assert reply.status_code in (200, 400, 404), reply.text
        assert reply.status_code == 200 or reply.json()["error"]["message"]
        return reply


def run_of_calls(server, rng):
    client = Client(server, rng)
    for _ in range(6):
        rng.choice([client.post, client.post, client.ask_about_an_id])()
    server.say("Hi")
    assert respond(server)["output"][0]["content"][0]["text"] == "Hi"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """Its context and its store are small, so that conversations are truncated and responses are dropped."""
    folder = write_vision_case(tmp_path_factory.mktemp("seeing"), "qwen3_5")
    flags = {"response_store_mb": 1, "min_cacheable_tokens": 16, "reasoning_parser": "think"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "Encoder", ZeroEncoder)
        server = LiveServer(ScoringRunner(context_length=2048), model=folder, **flags)
    with server:
        yield server
        server.check_idle()


@settings(max_examples=settings().max_examples // 2)
@given(rng=st.randoms(use_true_random=True))
def test_any_run_of_calls_is_answered_or_refused(seeing, rng):
    run_of_calls(seeing, rng)
