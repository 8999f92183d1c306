"""The CPU benchmark's own logic: what it times, how much work it takes a model to be, and what it concludes."""

import json
import math
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from bench.serving.__main__ import measure
from bench.serving.limits import ModelShape, Roofline, expected_experts
from bench.serving.machine import Machine
from bench.serving.report import markdown
from bench.serving.results import Results, RowResult
from bench.serving.rows import ROWS
from bench.serving.servers import serving_offline, without_network
from bench.serving.sides import OURS, Checkout

ROOT = Path(__file__).parents[2]

WITNESS = """
import http.server, json, os, socket, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([list(os.environ), os.listdir(os.environ["HOME"])]).encode())
    do_POST = do_GET

server = http.server.HTTPServer(None, Handler, bind_and_activate=False)
server.socket = socket.socket(fileno=int(sys.argv[1]))
server.serve_forever()
"""


class ScriptedSide:
    def __init__(self, name, rates):
        self.name = name
        self.rates = rates

    def rate(self, row, flags):
        return self.rates[flags].pop(0)


def test_the_ratio_is_against_the_better_peer_with_its_best_flags(tmp_path):
    sides = [
        ScriptedSide(OURS, {"": [29, 30, 90]}),
        ScriptedSide("slower", {"": [10, 10, 10]}),
        ScriptedSide("faster", {"-a": [5], "-b": [20, 21, 19], "-c": [6]}),
    ]
    row = RowResult(measure(ROWS["prefill-512"], {side: list(side.rates) for side in sides}, rounds=3))
    Results("model", True, 2, "avx2", Machine(1, 1), {"prefill-512": row}).write(tmp_path / "results.json")
    table = markdown(Results.read(tmp_path / "results.json"))
    assert "| Prefill 512 | 30.0 | 20.0 (`-b`) | 10.0 | 1.50 |" in table.splitlines()


def test_an_offline_server_has_no_network_and_nothing_of_the_user(monkeypatch):
    try:
        without_network()
    except SystemExit as refusal:
        pytest.skip(str(refusal))
    monkeypatch.setenv("USERS_OWN", "1")
    with serving_offline([sys.executable, "-I", "-c", WITNESS], {"GIVEN": "1"}) as server:
        variables, home = server.post("/", {})
        if without_network():
            assert os.readlink(f"/proc/{server.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    assert "GIVEN" in variables and "USERS_OWN" not in variables
    assert home == []


def test_a_decode_step_is_charged_the_stored_bytes_of_all_but_the_embedding(tmp_path):
    config = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 32, "vocab_size": 10}
    (tmp_path / "config.json").write_text(json.dumps(config))
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for name, rows, kind in (
        ("token_embd", 10, "F16"),
        ("output", 10, "Q8_0"),
        ("blk.0.attn_q", 32, "Q4_0"),
        ("blk.0.ffn_up", 64, "Q5_0"),
    ):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", gguf.quantize(np.ones((rows, 32), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    roofline = Roofline(Machine(flops=1, bytes_per_s=1), ModelShape(tmp_path, tmp_path / "model.gguf"))
    kv_bytes = 2 * 32 * 2
    assert roofline.step_s(0, 1) == 10 * 34 + 32 * 18 + 64 * 22 + kv_bytes  # each row is one block of its type


@pytest.mark.slow
def test_another_checkout_runs_its_own_code_in_every_process(tiny_model, tmp_path):
    for package in ("radix", "runtime", "kernels"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    witness = tmp_path / "the-kernels-were-imported"
    with (tmp_path / "kernels/radix_kernels/__init__.py").open("a") as source:
        source.write(f"\nimport os\nopen({str(witness)!r}, 'a').write(f'{{os.getppid()}} ')\n")
        source.write(f"__path__[:] = [{str(ROOT / 'kernels/radix_kernels')!r}]\n")  # a copy would be compiled anew
    with closing(Checkout("other", tmp_path, tiny_model, 1, 100)) as checkout:
        assert checkout.generate_s([checkout.tokens(5)], 3, cached=0) > 0
        assert str(checkout._worker.pid) in witness.read_text().split()  # the core is the worker's child


def test_the_expected_number_of_experts_is_that_of_random_choices():
    torch.manual_seed(0)
    chosen = torch.rand(500, 16, 128).topk(8).indices
    mean = sum(len(step.unique()) for step in chosen) / len(chosen)
    assert expected_experts(128, 8, 16) == pytest.approx(mean, rel=0.01)


@pytest.mark.slow
def test_a_token_is_charged_only_for_its_own_experts(tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 32, "moe_intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 3}
    config = Qwen3MoeConfig(num_experts=12, num_experts_per_tok=2, **sizes)
    model = Qwen3MoeForCausalLM(config)
    model.save_pretrained(tmp_path)
    shape = ModelShape(tmp_path)
    expert = 3 * config.hidden_size * config.moe_intermediate_size
    unused = config.num_hidden_layers * (config.num_experts - config.num_experts_per_tok) * expert
    layers = sum(weight.numel() for weight in model.model.layers.parameters())
    used = shape.weights_used(shape.for_all_tokens, 1) + shape.weights_used(shape.for_sampled_tokens, 1)
    assert used == pytest.approx(layers - unused + model.lm_head.weight.numel())


@pytest.mark.slow
def test_recurrent_layers_are_charged_for_a_state_and_for_no_keys(tmp_path):
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 8}
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(linear_key_head_dim=4, linear_value_head_dim=6, **sizes))
    model.save_pretrained(tmp_path)
    layers = model(torch.tensor([[1]]), use_cache=True).past_key_values.layers
    kv_values = sum(layer.keys.numel() + layer.values.numel() for layer in layers[3::4])
    state_values = sum(layer.recurrent_states[0].numel() for index, layer in enumerate(layers) if index % 4 < 3)
    bytes_read = Roofline(Machine(flops=math.inf, bytes_per_s=1), ModelShape(tmp_path)).step_s
    assert bytes_read(9, 1, sequences=2) - bytes_read(9, 1) == 10 * 2 * kv_values + 4 * state_values


@pytest.mark.slow
def test_window_layers_are_charged_only_for_their_window(tmp_path):
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 8}
    model = Gemma3ForCausalLM(Gemma3TextConfig(sliding_window=6, **sizes))
    model.save_pretrained(tmp_path)
    layers = model(torch.ones(1, 19, dtype=torch.long), use_cache=True).past_key_values.layers
    kv_values = sum(2 * (layer.keys.numel() + layer.keys[:, :, 0].numel()) for layer in layers)  # with the 20th's own
    bytes_read = Roofline(Machine(flops=math.inf, bytes_per_s=1), ModelShape(tmp_path)).step_s
    assert bytes_read(19, 1, sequences=2) - bytes_read(19, 1) == 2 * kv_values
