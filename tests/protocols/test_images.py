"""Images through the official SDKs and `Engine`, on a tiny Qwen3.5 with its real encoder."""

import asyncio
import dataclasses
import logging
from contextlib import ExitStack
from itertools import pairwise

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime import Engine, InvalidRequestError
from runtime.http import app
from runtime.images import obstacles
from runtime.protocols.responses.store import ResponseStore
from tests.support.chats import MARK, anthropic_client, openai_client, prose, text
from tests.support.pictures import cut_off, data_url, noise, png, to_base64
from tests.support.server import LiveServer, ScriptedRunner
from tests.support.vision import QWEN, VisionOracle, write_vision_case

pytestmark = pytest.mark.slow

FLAGS = {
    "max_total_tokens": 32768,
    "context_length": 2048,
    "min_cacheable_tokens": 32,
    "threads": 1,
    "disable_prewarm": True,
}
TENANTS = '[[tenant]]\nname = "default"\nkeys = ["a"]\n[[tenant]]\nname = "b"\nkeys = ["b"]\n'
QUESTION = "What is it?"
IMAGE_TOKENS = 50  # of 64 by 48 pixels: a feature for each 8 by 8, and the frame
GREEDY = {"temperature": 0, "max_new_tokens": 8}


class Host:
    """One server for all the tests. If one of them stops it, the next starts it again."""

    def __init__(self, folder):
        self.model = write_vision_case(folder / "model", "qwen3_5")
        self.cache_dir = folder / "cache"
        self._tenants = folder / "tenants.toml"
        self._tenants.write_text(TENANTS)
        self._open = ExitStack()
        self.server = None

    def start(self):
        if self.server is None:
            keys = {"tenants": self._tenants, "admin_api_key": "admin"}
            server = LiveServer(model=self.model, cache_dir=self.cache_dir, **keys, **FLAGS)
            self.server = self._open.enter_context(server)
            self.claude = self._open.enter_context(anthropic_client(server, "a"))
            self.gpt = self._open.enter_context(openai_client(server, "a"))

    def stop(self):
        self._open.close()
        self.server = None

    @property
    def num_encoded(self):
        return self.server.stats().encoded_images

    def post(self, route, **body):
        return self.server.http.post(route, json=body, headers={"x-api-key": "a"})

    def ask(self, *content, client=None, **fields):
        fields = {"messages": [user(*content)], "max_tokens": 8, "extra_body": {"temperature": 0}} | fields
        return (client or self.claude).messages.create(model="m", **fields)

    def chat(self, *content, **fields):
        fields = {"messages": [user(*content)], "max_tokens": 8, "temperature": 0} | fields
        return self.gpt.chat.completions.create(model="m", **fields)

    def respond(self, *content, **fields):
        fields = {"input": [user(*content)], "max_output_tokens": 8, "temperature": 0} | fields
        return self.gpt.responses.create(model="m", **fields)


@pytest.fixture(scope="module")
def _host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    (folder / "model").mkdir()
    host = Host(folder)
    yield host
    host.stop()


@pytest.fixture
def host(_host):
    _host.start()
    yield _host
    if _host.server:
        _host.server.check_idle()


def user(*content):
    return {"role": "user", "content": list(content)}


def block(data, **fields):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(data)}} | fields


def part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def item(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def hit(reply):
    return reply.usage.engine["cached_tokens"]


def raw_prompt(num_images=1):
    return f"{QWEN.placeholder * num_images}{QUESTION}"


def test_every_route_gives_the_reply_of_transformers_and_encodes_once(host):
    data = png(seed=1)
    before = host.num_encoded
    message = host.ask(block(data), text(QUESTION))
    chat = host.chat(part(data), text(QUESTION), extra_body={"return_token_ids": True})
    response = host.respond(item(data), text(QUESTION))
    body = {"messages": [user(part(data), text(QUESTION))]}
    prompt = host.post("/apply-template", **body).json()["prompt"]
    scored = {"return_logprob": True, "logprob_start_len": 0, "cache_salt": "scored"}
    raw = host.post("/generate", text=prompt, image_data=to_base64(data), sampling_params=GREEDY).json()
    ids = host.post("/tokenize", prompt=prompt).json()["tokens"]
    by_ids = host.post("/generate", input_ids=ids, image_data=[{"url": data_url(data)}], sampling_params=GREEDY).json()
    assert host.num_encoded == before + 1
    assert message.content[0].text == chat.choices[0].message.content == response.output_text == raw["text"]
    assert by_ids["output_ids"] == raw["output_ids"]

    oracle = VisionOracle(host.model)
    expected = oracle.input_ids(prompt, [noise(seed=1)])
    assert host.post("/tokenize", **body).json()["tokens"] == chat.prompt_token_ids == expected
    likeliest = oracle.logprobs(expected + raw["output_ids"], [noise(seed=1)]).argmax(1).tolist()
    assert raw["output_ids"] == likeliest[len(expected) - 1 : -1]
    info = host.post("/generate", text=prompt, image_data=data_url(data), sampling_params=GREEDY, **scored).json()
    assert [token for _, token, _ in info["meta_info"]["input_token_logprobs"]] == expected

    counted = host.claude.messages.count_tokens(model="m", messages=[user(block(data), text(QUESTION))])
    items = host.gpt.responses.input_tokens.count(model="m", input=[user(item(data), text(QUESTION))])
    assert counted.input_tokens == items.input_tokens == message.usage.input_tokens == len(expected)
    assert host.server.http.get("/model_info", headers={"x-api-key": "a"}).json()["has_image_understanding"]


def test_a_screenshot_in_a_result_is_the_same_on_every_api(host):
    data = png(seed=2)
    start = user(text(QUESTION))
    before = host.num_encoded
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [block(data)]}
    message = host.ask(messages=[start, call, user(result)])

    function = {"name": "look", "arguments": "{}"}
    calls = {"role": "assistant", "tool_calls": [{"id": "t", "type": "function", "function": function}]}
    chat = host.chat(messages=[start, calls, {"role": "tool", "tool_call_id": "t", "content": [part(data)]}])
    output = {"type": "function_call_output", "call_id": "t", "output": [item(data)]}
    response = host.respond(input=[start, {"type": "function_call", "call_id": "t"} | function, output])
    assert message.content[0].text == chat.choices[0].message.content == response.output_text
    assert host.num_encoded == before + 1

    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 0}}
    edits = {"edits": [edit | {"keep": {"type": "tool_uses", "value": 0}}]}
    count = host.post(
        "/v1/messages/count_tokens", messages=[start, call, user(result)], context_management=edits
    ).json()
    assert count["input_tokens"] < count["context_management"]["original_input_tokens"] == message.usage.input_tokens


def test_neither_another_picture_nor_another_tenant_shares_kv(host):
    def ask(seed, client=None):
        return host.ask(text(prose(3, 30), **MARK), block(png(seed=seed), cache_control=MARK), client=client)

    first, other = ask(3), ask(4)
    total = first.usage.input_tokens + first.usage.cache_creation_input_tokens
    assert 0 < other.usage.cache_read_input_tokens <= hit(other) < total - IMAGE_TOKENS
    assert ask(3).usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > hit(other) + 16

    before = host.num_encoded
    with anthropic_client(host.server, "b") as client:
        foreign = ask(3, client)
    assert (hit(foreign), foreign.usage.cache_read_input_tokens, host.num_encoded) == (0, 0, before + 1)
    assert foreign.content == first.content


def test_a_marker_after_an_image_bills_it_as_its_tokens_and_a_probe_agrees(host):
    content = [block(png(seed=5)), text(prose(5, 10), **MARK)]
    before = host.num_encoded
    probed = host.post("/cache/probe", messages=[user(*content)]).json()
    assert host.num_encoded == before
    written = host.ask(*content).usage.cache_creation_input_tokens
    assert probed["cache_creation_input_tokens"] == written > IMAGE_TOKENS
    assert host.ask(*content, text(QUESTION)).usage.cache_read_input_tokens == written
    assert host.num_encoded == before + 1


def test_a_batch_has_one_image_for_all_or_some_for_each(host):
    def outputs(prompts, image_data):
        replies = host.post("/generate", text=prompts, image_data=image_data, sampling_params=GREEDY).json()
        return [each["output_ids"] for each in replies] if isinstance(replies, list) else replies["output_ids"]

    one, two = data_url(png(seed=6)), data_url(png(seed=7))
    alone = [outputs(raw_prompt(), one), outputs(raw_prompt(2), [two, one]), outputs(QUESTION, None)]
    assert outputs([raw_prompt(), raw_prompt(2), QUESTION], [one, [two, one], None]) == alone
    assert outputs([raw_prompt()] * 2, one) == [alone[0]] * 2
    assert alone[0] != outputs(raw_prompt(), two)
    for prompts, image_data, start in [
        ([raw_prompt()] * 2, [one], "image_data: expected one image, or a list of 2"),
        ([raw_prompt()] * 2, [one, [two, "cat.png"]], "image_data.1.1: this server fetches no URL"),
        (raw_prompt(), [one, two], "the number of images is 2"),
    ]:
        response = host.post("/generate", text=prompts, image_data=image_data)
        assert response.status_code == 400 and response.json()["error"]["message"].startswith(start)


def test_a_placeholder_without_an_image_runs_as_text_with_a_notice(host):
    body = {"text": [raw_prompt(), raw_prompt(), QUESTION], "image_data": [None, data_url(png(seed=6)), None]}
    forgotten, *others = (each["meta_info"] for each in host.post("/generate", sampling_params=GREEDY, **body).json())
    assert "send it as image_data" in forgotten["notice"]
    assert not any("notice" in each for each in others)
    completion = host.post("/v1/completions", prompt=raw_prompt(), max_tokens=1).json()
    assert completion["usage"]["engine"]["notice"] == forgotten["notice"]


def test_images_beside_the_content_of_a_message_get_a_notice(host):
    message = {"role": "user", "content": QUESTION, "images": [to_base64(png())]}
    reply = host.gpt.chat.completions.create(model="m", messages=[message], max_tokens=1)
    assert "image_url part" in reply.usage.engine["notice"]


def test_the_metrics_count_an_image_once(host):
    before = host.num_encoded
    for question in QUESTION, "And this?":
        host.ask(block(png(seed=12)), text(question))
    families = text_string_to_metric_families(host.server.http.get("/metrics", headers={"x-api-key": "admin"}).text)
    [family] = (each for each in families if each.name == "radixserve:encoded_images")
    assert (family.type, family.samples[0].value) == ("counter", before + 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("data", [cut_off(png(seed=8)), b"This is no image at all."], ids=["cut off", "text"])
def test_a_damaged_image_is_a_400_that_names_its_block(host, data, stream, caplog):
    caplog.set_level(logging.INFO, "radixserve")
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.1") as caught:
        host.ask(block(png(seed=8)), block(data), stream=stream)
    with pytest.raises(openai.BadRequestError, match=r"messages\.0\.content\.0"):
        host.chat(part(data), stream=stream)
    with pytest.raises(openai.BadRequestError, match=r"input\.0\.content\.0"):
        host.respond(item(data), stream=stream)
    images = [data_url(png(seed=8)), data_url(data)]
    response = host.post("/generate", text=[raw_prompt()] * 2, image_data=images, stream=stream)
    assert response.status_code == 400 and "image_data.1" in response.text
    assert to_base64(data)[:16] not in caplog.text + str(caught.value)


def test_a_file_larger_than_any_text_that_is_counted_is_counted(host):
    def count(data):
        return host.claude.messages.count_tokens(model="m", messages=[user(block(data))]).input_tokens

    assert count(png() + bytes(2**21)) == count(png())


def test_truncation_cuts_a_chat_of_screenshots_seldom(host):
    """Each file has more bytes than the context has tokens, so by its size every turn would move the cut."""
    turns = [each for seed in range(36) for each in (user(item(png(seed=seed))), {"role": "assistant", "content": "."})]

    def count(num_turns, truncation="auto"):
        items = turns[: 2 * num_turns - 1]
        return host.gpt.responses.input_tokens.count(model="m", input=items, truncation=truncation).input_tokens

    assert count(31, "disabled") > FLAGS["context_length"] * 3 // 4
    counts = [count(num_turns) for num_turns in range(31, 37)]
    assert max(counts) < FLAGS["context_length"]
    assert sum(later <= earlier for earlier, later in pairwise(counts)) <= 1


def test_without_the_extra_the_notice_has_the_fix(_host, monkeypatch):
    monkeypatch.setattr(obstacles, "find_spec", lambda name: None)
    with LiveServer(ScriptedRunner(), model=_host.model) as server:
        reply = server.http.post("/v1/messages", json={"max_tokens": 1, "messages": [user(block(png()))]}).json()
        assert "pip install 'radixserve[vision]'" in reply["usage"]["engine"]["notice"]
        raw = server.http.post("/generate", json={"text": raw_prompt(), "image_data": data_url(png())})
        assert raw.status_code == 400 and "radixserve[vision]" in raw.text
        assert not server.http.get("/model_info").json()["has_image_understanding"]


def test_a_chain_and_a_cached_image_outlive_the_server_and_an_engine_takes_pil(host, monkeypatch):
    data = png(seed=9)
    question = text(prose(9, 10), **MARK)
    served = host.ask(block(data), question)
    first = host.respond(item(png(seed=10)), text(QUESTION))
    before = host.num_encoded
    follow_up = {"input": [user(item(png(seed=11)))], "previous_response_id": first.id}
    second = host.respond(**follow_up)
    assert host.num_encoded == before + 1 and second.usage.input_tokens > 2 * IMAGE_TOKENS
    host.stop()

    def open_store(config, count_tenants):  # a scripted model has no KV to put in the folder
        return ResponseStore(dataclasses.replace(config, cache_dir=host.cache_dir), count_tenants)

    monkeypatch.setattr(app, "ResponseStore", open_store)
    with LiveServer(ScriptedRunner(), model=host.model) as server:
        count = server.http.post("/v1/responses/input_tokens", json=follow_up).json()
        assert count["input_tokens"] == second.usage.input_tokens

    with Engine(host.model, cache_dir=host.cache_dir, **FLAGS) as engine:
        reply = engine.messages(
            messages=[user({"type": "image", "image": data}, question)], max_tokens=8, temperature=0
        )
        assert reply["usage"]["cache_read_input_tokens"] == served.usage.cache_creation_input_tokens > IMAGE_TOKENS
        assert (reply["content"][0]["text"], engine.stats()["encoded_images"]) == (served.content[0].text, 0)
        check_pil_images(engine, noise(seed=9), question, served.content[0].text)


def check_pil_images(engine, picture, question, expected):
    shapes = [
        {"type": "image", "image": picture},
        {"type": "image_pil", "image_pil": picture},
        {"type": "image_url", "image_url": {"url": picture}},
        {"type": "image", "source": {"type": "base64", "data": picture}},
    ]
    chats = [[user(shape, question)] for shape in shapes]
    replies = engine.messages(messages=chats, max_tokens=8, temperature=0, progress=False)
    assert [reply["content"][0]["text"] for reply in replies] == [expected] * len(shapes)
    assert shapes[0] == {"type": "image", "image": picture}

    other = png(seed=12)
    alone = [engine.generate(raw_prompt(), GREEDY, image_data=each)["output_ids"] for each in (picture, other)]
    assert alone[0] != alone[1]
    for prompts in [raw_prompt()] * 2, iter([raw_prompt()] * 2):
        replies = engine.generate(prompts, GREEDY, image_data=[picture, [other]], progress=False)
        assert [reply["output_ids"] for reply in replies] == alone
    assert asyncio.run(engine.async_generate(raw_prompt(), GREEDY, image_data=picture))["output_ids"] == alone[0]
    with pytest.raises(InvalidRequestError, match=r"prompt 1: image_data: expected a PIL image"):
        engine.generate([raw_prompt()] * 2, image_data=[picture, 7], progress=False)
