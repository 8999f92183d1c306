"""The encoder as a part of the core: at its start, in its loop, and at its end."""

import logging
import shutil
import socket

import httpx
import psutil
import pytest

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.execution.machine import Memory
from runtime.images.sight import Blindness
from runtime.parallel.coordinator import Coordinator
from runtime.storage.fingerprint import hash_checkpoint
from tests.support.families import change_tensors
from tests.support.pictures import cut_off, data_url, png
from tests.support.server import LiveServer, ScriptedRunner, server_process, wait_until


def ask(http, data):
    content = [{"type": "image_url", "image_url": {"url": data_url(data)}}, {"type": "text", "text": "What is it?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, "temperature": 0, "logprobs": True}
    return http.post("/v1/chat/completions", json=body | {"model": "any"})


def encoders_below(process):
    return [each for each in process.children(recursive=True) if "runtime.encoder.worker" in each.cmdline()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("idefics3", "--pp-size"), ("qwen3_5", "--tp-size")])
def test_a_server_with_ranks_sees_and_leaves_no_encoder_behind(folder_of, name, ranks):
    flags = ["--model-path", folder_of(name), ranks, 2, "--attention-backend", "torch", "--device", "cpu"]
    with server_process(*flags) as (process, url), httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        first, damaged, other = (ask(http, data) for data in (png(), cut_off(png()), png(seed=1)))
        assert (first.status_code, damaged.status_code, other.status_code) == (200, 400, 200)
        assert first.json()["choices"][0]["logprobs"] != other.json()["choices"][0]["logprobs"]

        (encoder,) = encoders_below(psutil.Process(process.pid))
        encoder.parent().kill()
        wait_until(lambda: has_ended(encoder))


class LoadedEncoder:
    def __init__(self, *_):
        self.ready, self._other_end = socket.socketpair()

    def wait_until_loaded(self):
        return "a library's version"

    def take_outcomes(self):
        return []

    def close(self):
        self.ready.close()
        self._other_end.close()


@pytest.mark.parametrize(
    ("name", "flags", "lines"),
    [
        ("gemma3", {}, ["images are seen"]),
        ("gemma3", {"language_model_only": True}, ["images are not seen: the server was started with --language"]),
        (None, {}, []),
    ],
)
def test_the_log_and_the_arithmetic_tell_of_an_encoder(folder_of, tiny_model, monkeypatch, caplog, name, flags, lines):
    monkeypatch.setattr("runtime.core.startup.Encoder", LoadedEncoder)
    caplog.set_level(logging.INFO, "radixserve")
    with LiveServer(ScriptedRunner(), model_path=str(folder_of(name) if name else tiny_model), **flags) as server:
        arithmetic = server.service.info.arithmetic
    logged = [message for message in caplog.messages if message.startswith("images")]
    assert all(message.startswith(line) for message, line in zip(logged, lines, strict=True))
    assert ("a library's version" in arithmetic) == (lines == ["images are seen"])


def test_a_replica_that_cannot_see_fails_an_image_at_once(folder_of, monkeypatch):
    monkeypatch.setattr("runtime.core.startup.find_sight", lambda *_: Blindness("this node lacks the extra"))
    with LiveServer(ScriptedRunner(), model_path=str(folder_of("qwen3_5"))) as server:
        response = ask(server.http, png())
        assert response.status_code == 503 and "this replica sees no images" in response.text
        server.check_idle()


def test_the_pool_is_sized_by_the_memory_that_the_encoder_has_left(tiny_model, monkeypatch):
    free = [2**30]
    monkeypatch.setattr("runtime.execution.loading.device_memory", lambda _: Memory(2**31, free[-1]))
    config = Config(device="cpu", attention_backend="torch")
    info = load_runner(config, tiny_model, before_sizing=lambda: free.append(2**22)).info
    assert info.limits.capacity * info.kv_bytes_per_token == 2**21


def test_ranks_end_if_the_encoder_cannot_load(tiny_model):
    def fail():
        raise ConfigError("the encoder cannot load")

    before = psutil.Process().children()
    front, core = socket.socketpair()
    with front, core, pytest.raises(ConfigError, match="the encoder cannot load"):
        Coordinator(Config(device="cpu", tp_size=2), tiny_model, core, fail)
    assert psutil.Process().children() == before


def test_stored_kv_is_tied_to_the_weights_of_the_tower(folder_of, tmp_path):
    folder = change_tensors(shutil.copytree(folder_of("qwen3_5"), tmp_path / "model"), lambda _: {})
    before = hash_checkpoint(folder, "auto")
    name = "model.visual.pos_embed.weight"
    assert hash_checkpoint(change_tensors(folder, lambda tensors: {name: -tensors[name]}), "auto") != before
