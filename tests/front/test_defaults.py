"""Sampling defaults, default options of the chat template, and seeds, as the runner sees them."""

import json
import shutil

import pytest
from msgspec.structs import replace

from runtime.config import Config
from runtime.embedded.flags import to_config
from runtime.errors import ConfigError
from runtime.front.defaults import Defaults
from runtime.model.config import ModelConfig
from runtime.prompt.conversation import Conversation
from tests.support import gguf_files
from tests.support.chats import HELLO
from tests.support.models import CHAT_TEMPLATE, make_config
from tests.support.server import LiveServer, ScriptedRunner

STORED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
BODIES = {
    "/v1/chat/completions": lambda **fields: {"messages": HELLO, "max_tokens": 1, **fields},
    "/v1/completions": lambda **fields: {"prompt": "a", "max_tokens": 1, **fields},
    "/v1/messages": lambda **fields: {"messages": HELLO, "max_tokens": 1, **fields},
    "/v1/responses": lambda **fields: {"input": "a", "max_output_tokens": 16, **fields},
    "/generate": lambda **fields: {"text": "a", "sampling_params": {"max_new_tokens": 1, **fields}},
}


class RecordingRunner(ScriptedRunner):
    def launch(self, step):
        for binding in step.bindings:
            self.params = binding.params
        return super().launch(step)


def defaults(folder, stored, **flags):
    (folder / "generation_config.json").write_text(json.dumps(stored))
    return Defaults(to_config(flags), ModelConfig.load(folder), folder)


@pytest.fixture
def folder(tmp_path):
    make_config(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("defaults") / "model")
    (folder / "generation_config.json").write_text(json.dumps(STORED | {"do_sample": True}))
    (folder / "chat_template.jinja").write_text("{{ mood }}{{ place }}" + CHAT_TEMPLATE)
    flags = {
        "sampling_defaults": "model",
        "override_generation_config": {"max_new_tokens": 3},
        "default_chat_template_kwargs": {"mood": "merry", "place": "home"},
        "served_model_name": ["first", "second"],
        "seed": 5,
    }
    with LiveServer(RecordingRunner(), model=folder, **flags) as server:
        yield server


@pytest.mark.parametrize("route", BODIES)
def test_a_setting_that_is_left_out_is_the_models_and_one_that_is_given_wins(server, route):
    for fields, expected in ({}, STORED), ({"top_p": None}, STORED), (NEUTRAL, STORED | NEUTRAL):
        server.http.post(route, json=BODIES[route](**fields)).raise_for_status()
        assert {name: getattr(server.runner.params, name) for name in STORED} == expected


def test_the_operators_limit_bounds_every_reply(server):
    for fields, expected in ({}, 3), ({"max_tokens": 2}, 2), ({"max_tokens": 9, "min_tokens": 8}, 3):
        reply = server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields).json()
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (expected, "length")


def test_default_template_options_hold_wherever_a_chat_is_rendered(server):
    def count(**options):
        body = {"messages": HELLO, "max_tokens": 1, "chat_template_kwargs": options}
        return server.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    assert count() == count(mood="merry", place="home") > count(mood="") > count(mood="", place="")
    body = {"messages": HELLO, "max_tokens": 1}
    for route in "/v1/messages/count_tokens", "/cache/probe":
        assert server.http.post(route, json=body).json()["input_tokens"] == count()


def test_a_requests_effort_wins_over_the_default_one(folder):
    found = defaults(folder, {}, default_chat_template_kwargs={"reasoning_effort": "low"})
    chat = Conversation(messages=())
    assert found.for_chat(chat).template_options == {"reasoning_effort": "low"}
    assert found.for_chat(replace(chat, effort="high")).template_options == {}


def test_an_option_that_no_chat_may_have_stops_the_start(tiny_model):
    with pytest.raises(ConfigError, match="--default-chat-template-kwargs: 'messages' is set by the server"):
        LiveServer(ScriptedRunner(), model=tiny_model, default_chat_template_kwargs={"messages": []})


def test_every_name_is_listed_and_the_first_is_in_replies(server):
    def listed(**query):
        return [model["id"] for model in server.http.get("/v1/models", params=query).json()["data"]]

    assert (listed(), listed(after_id="first"), listed(before_id="second")) == (
        ["first", "second"],
        ["second"],
        ["first"],
    )
    assert [server.http.get(f"/v1/models/{name}").json()["id"] for name in ("second", "other")] == ["second", "first"]
    assert server.http.post("/v1/completions", json={"prompt": "a"}).json()["model"] == "first"


def test_a_seed_repeats_a_tenants_seeds_whatever_others_do(server, folder, monkeypatch):
    def seeds(seed, *tenants):
        found = defaults(folder, {}, seed=seed)
        return [found.next_seed(tenant) for tenant in tenants]

    first, second = seeds(5, "default", "default")
    assert first != second and seeds(5, "default", "other", "default")[::2] == [first, second]
    assert len({first, *seeds(6, "default"), *seeds(None, "default"), *seeds(None, "default")}) == 4
    monkeypatch.setattr(server.service, "defaults", defaults(folder, {}, seed=5))
    for fields, expected in ({}, first), ({"seed": 9}, 9), ({}, second):
        server.http.post("/cache/probe", json={"messages": HELLO})
        server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)
        assert server.runner.params.seed == expected


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_first_four_architectures_keep_openais_defaults(tmp_path, model_type):
    make_config(tmp_path, model_type)
    assert defaults(tmp_path, {"temperature": "wrong"}).sampling == {}
    assert defaults(tmp_path, STORED, sampling_defaults="model").sampling == STORED
    assert defaults(tmp_path, STORED, generation_config="auto").sampling == STORED


def test_a_later_architecture_takes_the_models(tmp_path):
    make_config(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "granite"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": None}))
    assert defaults(tmp_path, STORED).sampling == STORED
    assert str(defaults(tmp_path, {"top_k": 20})) == "top_k 20 (from the model's generation_config.json)"
    assert str(defaults(tmp_path, STORED, sampling_defaults="openai")).startswith("OpenAI's defaults")


@pytest.mark.parametrize(
    ("stored", "override", "expected"),
    [
        (STORED | {"do_sample": False}, {}, {"temperature": 0, "repetition_penalty": 1.1}),
        (STORED | {"do_sample": False}, {"do_sample": True}, STORED),
        (STORED | {"do_sample": False}, {"temperature": 0.3}, STORED | {"temperature": 0.3}),
        ({"temperature": 0.7}, {"do_sample": False}, {"temperature": 0}),
        ({"temperature": None, "top_k": 3, "top_p": 7}, {"top_k": None, "top_p": 0.5}, {"top_p": 0.5}),
    ],
)
def test_do_sample_and_the_override(folder, stored, override, expected):
    assert defaults(folder, stored, sampling_defaults="model", override_generation_config=override).sampling == expected


def test_what_is_not_applied_is_named(folder):
    stored = {"max_new_tokens": 2048, "num_beams": 1, "typical_p": 0.9, "eos_token_id": 1}
    own = defaults(folder, stored, sampling_defaults="model")
    assert own.sampling == {} and own.notice.endswith("not applied: max_new_tokens, typical_p")
    given = defaults(folder, stored, generation_config=folder)
    assert given.sampling == {"max_new_tokens": 2048} and given.notice.endswith("not applied: typical_p")


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": "high"}, {"top_k": 1.5}, {"do_sample": "no"}],
)
def test_a_wrong_value_is_named_with_its_source(folder, wrong):
    [name] = wrong
    with pytest.raises(ConfigError, match=f"generation_config.json has a wrong {name} .*--sampling-defaults openai"):
        defaults(folder, wrong, sampling_defaults="model")
    with pytest.raises(ConfigError, match=f"--override-generation-config has a wrong {name}"):
        defaults(folder, {}, override_generation_config=wrong)


def test_wrong_flags_are_named(folder):
    with pytest.raises(ConfigError, match="cannot set 'max_tokens'; did you mean 'max_new_tokens'"):
        defaults(folder, {}, override_generation_config={"max_tokens": 5})
    with pytest.raises(ConfigError, match="give --generation-config auto, vllm, or a folder"):
        defaults(folder, {}, generation_config="model")


def test_a_gguf_file_has_its_defaults_in_its_metadata(tiny_model, tmp_path):
    metadata, tensors = gguf_files.convert(tiny_model)
    keys = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 2}
    metadata |= {f"general.sampling.{name}": value for name, value in keys.items()}
    folder = gguf_files.derived(gguf_files.write_gguf(tmp_path / "model.gguf", metadata, tensors))
    found = Defaults(Config(sampling_defaults="model"), ModelConfig.load(folder), folder)
    assert found.sampling == STORED
    assert found.notice == "of the GGUF file's general.sampling, these are not applied: mirostat"
