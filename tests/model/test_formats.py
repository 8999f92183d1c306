"""Quantized safetensors checkpoints: each reader's values, whole models, and what is refused."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from radix_kernels.layouts import Layout
from radix_kernels.quantized import Quantized, plain
from radix_kernels.reference import TorchBackend
from runtime.analysis.inspection import inspect_model
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.model.config import ModelConfig, resolve
from runtime.model.layers.base import Weight
from runtime.model.loader import TensorLoader
from runtime.model.place import WHOLE
from runtime.model.weights.safetensors import StoredWeights
from runtime.storage.fingerprint import hash_checkpoint
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, CONTEXT, change_tensors, changed, load_oracle, read_tensors, write_case
from tests.support.formats import FORMATS, LINEAR, STACKED, change_config, gptq, modelopt, quantize, quantize_as
from tests.support.models import make_checkpoint, make_config
from tests.support.oracle import compare
from tests.support.thread_ranks import ThreadRanks, prompt_logits

REAL_CONFIGS = Path(__file__).parents[3] / "shared/data/models/configs"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "model", num_hidden_layers=1, num_shards=2)


def open_stored(folder):
    model = ModelConfig.load(folder)
    return model.decoder, StoredWeights(folder, model.decoder, model.quantization)


def load(folder, attention_backend="torch", **flags):
    sizes = {"context_length": CONTEXT, "max_total_tokens": 4000, "threads": 1, "kv_cache_dtype": "float32"}
    return load_runner(Config(device="cpu", attention_backend=attention_backend, **sizes | flags), folder)


def inspect(folder, **flags):
    return inspect_model(Config(model_path=str(folder), **{"device": "cpu"} | flags), memory_gb=500)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name.startswith("gptq") else [pytest.mark.slow]) for name in FORMATS]
)
def test_a_reader_gives_the_values_of_the_formats_own_library(folder, name):
    expected = read_tensors(quantize_as(folder, name))
    decoder, weights = open_stored(folder)
    num_quantized = 0
    for weight in decoder.weights():
        matrix = weights.get(weight)
        torch.testing.assert_close(plain(matrix), expected[weight.name], atol=1e-7, rtol=1e-6)
        if isinstance(matrix, Quantized):
            num_quantized += 1
            assert weights.storage(weight) == matrix.layout
            assert (matrix.inputs is not None) == ("act-order" in name)
            rows = [101, 3, 64, 3, 7]
            assert torch.equal(matrix.take_rows(rows).dequantize(), matrix.dequantize()[rows])
    assert num_quantized == 7

    tolerance = 0.13 if name == "w4a16-zeros" else 0.06  # no config tells that its many scales are float32
    stored_bytes = inspect(folder).weight_bytes
    assert stored_bytes == pytest.approx(inspect(folder, load_format="dummy").weight_bytes, rel=tolerance)
    assert stored_bytes == pytest.approx((folder / "model.safetensors").stat().st_size, rel=tolerance)


def test_every_mxfp4_byte_with_every_finite_scale_is_read_as_in_transformers(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    blocks = torch.arange(256, dtype=torch.uint8).view(8, 1, 2, 16).repeat(1, 128, 1, 1)
    scales = torch.arange(256).clamp(max=252).to(torch.uint8).view(1, 128, 2).repeat(8, 1, 1)
    write_case(tmp_path, changed(CASES["gpt_oss-mxfp4"], num_hidden_layers=2, layer_types=None))
    _, weights = open_stored(change_tensors(tmp_path, lambda _: {f"{name}_blocks": blocks, f"{name}_scales": scales}))
    for expert, expected in enumerate(convert_moe_packed_tensors(blocks, scales)):
        matrix = weights.get(Weight(name, (8, 64, 128), expert=expert, transposed=True))
        assert torch.equal(matrix.dequantize(), expected.T.float())


_WIDE_EXPERTS = {"moe_intermediate_size": 64}
_WIDE_SHARED = _WIDE_EXPERTS | {"shared_expert_intermediate_size": 96}


def check_against_transformers(folder, twin):
    tokens, expected, error = compare(load_oracle(twin), load(folder), random_prompt(40), 2, pad_to=CONTEXT)
    assert tokens == expected
    assert error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "keys", "name"),
    [
        ("llama-biases", {}, "awq"),
        ("phi4", {}, "gptq-zeros-act-order"),
        ("mixtral", {}, "w4a16-act-order"),
        ("qwen2_moe", _WIDE_SHARED, "gptq"),
        ("glm4_moe", {}, "w4a16-zeros"),
        ("qwen3_moe-stacked", _WIDE_EXPERTS, "fp8-block"),
        ("mixtral-stacked", {}, "w4a16"),
        ("qwen3_next", _WIDE_SHARED, "w8a8"),
        ("qwen3_5", {}, "modelopt-nvfp4"),
        ("mistral3", {}, "fp8-mistral"),
        ("gemma4-moe", {}, "float-channel"),
        ("gemma4-small", {}, "nvfp4"),
        ("gpt_oss", {}, "modelopt-nvfp4"),
    ],
)
def test_a_quantized_model_is_transformers_on_the_dequantized_weights_on_any_ranks(tmp_path, case, keys, name):
    folder = write_case(tmp_path / "model", changed(CASES[case], CASES[case].as_saved, **keys))
    twin = quantize_as(folder, name, transposed=case == "gpt_oss")
    check_against_transformers(folder, twin)
    if inspect(folder, tp_size=2).supported:
        with ThreadPoolExecutor(2) as threads:
            logits, _ = threads.map(lambda ranks: prompt_logits(folder, ranks), ThreadRanks.make_all(2, 1))
        torch.testing.assert_close(logits, prompt_logits(twin, None), atol=1e-3, rtol=0)
    else:
        assert "act-order" in name or case == "glm4_moe"  # whose experts are 48 wide


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("w4a16-zeros", r"(experts\.\w+_proj)[._]weight_", r"\1_"),
        ("nvfp4", r"(experts\.\w+_proj)[._]weight_", r"\1_"),
        ("modelopt-nvfp4", r"(experts\.\w+_proj)[._]weight_", r"\1_"),
        ("modelopt-nvfp4", r"\.experts\.(?=\d)", ".moe.experts."),
    ],
)
def test_gemma_4s_experts_load_under_the_names_that_quantizers_give_them(tmp_path, name, old, new):
    def one_by_one(tensors):
        changes = {}
        for stack in filter(re.compile(STACKED).search, tensors):
            module, _, last = stack.rpartition(".")
            kinds = last.split("_")[:-1]
            changes[stack] = None
            for number, matrix in enumerate(tensors[stack]):
                for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    changes[f"{module}.{number}.{kind}_proj.weight"] = rows.clone()
        return changes

    def renamed(tensors):
        names = [each for each in tensors if re.search(old, each)]
        assert names
        return dict.fromkeys(names) | {re.sub(old, new, each): tensors[each] for each in names}

    folder = write_case(tmp_path / "model", CASES["gemma4-moe"])
    if "moe" in new:
        change_tensors(folder, one_by_one)
    twin = quantize_as(folder, name)
    change_tensors(folder, renamed)
    torch.testing.assert_close(prompt_logits(folder, None), prompt_logits(twin, None), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_any_mix_of_formats_with_routers_and_both_ends_keeps_every_value(tmp_path):
    folder = write_case(tmp_path / "model", CASES["mixtral"])
    mix = {
        r"embed_tokens|lm_head|gate\.weight|q_proj": FORMATS["w4a16"],
        r"k_proj|0\.block_sparse_moe\.experts\.1\.w3": FORMATS["w8a16-zeros"],
        r"1\.block_sparse_moe\.experts\.2\.w1": FORMATS["float-channel"],
        r"experts\.[012]\.w2|w[13]": FORMATS["w4a16"],
    }
    groups = {
        f"group_{number}": {**format.config["config_groups"]["group_0"], "format": format.config["format"]}
        for number, format in enumerate(mix.values())
    }
    twin = quantize(folder, FORMATS["w4a16"].config | {"format": "mixed-precision", "config_groups": groups}, mix)
    check_against_transformers(folder, twin)

    backend = Recorder()
    decoder, weights = open_stored(folder)
    decoder.load(TensorLoader(weights, weights.dtype, backend, WHOLE))
    assert inspect(folder).weight_bytes == pytest.approx(backend.num_bytes, rel=0.005)


@pytest.mark.slow
def test_the_cpu_kernels_run_a_mix_of_nvfp4_and_fp8(tmp_path):
    folder = write_case(tmp_path / "model", changed(CASES["qwen3_moe"], num_experts_per_tok=8))
    layers = {"lm_head": "W4A16_NVFP4", "mlp.experts": "NVFP4", "self_attn": "FP8"}
    config = modelopt("MIXED_PRECISION", quantized_layers={name: {"quant_algo": each} for name, each in layers.items()})
    twin = quantize(folder, config, {"experts|lm_head": FORMATS["modelopt-nvfp4"], LINEAR: FORMATS["modelopt-fp8"]})
    *_, error = compare(load_oracle(twin), load(folder, "numba"), random_prompt(40), 1, pad_to=CONTEXT)
    assert error < 0.3  # activations are rounded to 8 bits


@pytest.mark.slow
def test_the_cpu_kernels_run_gpt_oss_packed(tmp_path):
    write_case(tmp_path, changed(CASES["gpt_oss-mxfp4"], num_experts_per_tok=8, experts_per_token=8))
    *_, error = compare(load_oracle(tmp_path), load(tmp_path, "numba"), random_prompt(40), 1, pad_to=CONTEXT)
    assert error < 0.15


class Recorder(TorchBackend):
    """Notes what it is given, and what kernels that keep it would need."""

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.float32)
        self.parts = []

    def pack(self, weight, bias=None):
        self.parts += weight if isinstance(weight, list) else [weight]
        return super().pack(weight, bias)

    @property
    def num_bytes(self):
        bits = [
            part.layout.bits_per_weight if isinstance(part, Quantized) else 8 * part.itemsize for part in self.parts
        ]
        return sum(each * part.shape[0] * part.shape[1] for each, part in zip(bits, self.parts, strict=True)) / 8


def test_neighbours_are_joined_and_plain_tensors_beside_them_keep_their_type(folder):
    quantize(folder, gptq().config, {"[qk]_proj": gptq()})
    exact = torch.full((128, 128), 1 + 2**-20)
    change_tensors(folder, lambda _: {"model.layers.0.self_attn.v_proj.weight": exact})
    decoder, weights = open_stored(folder)
    backend = Recorder()
    decoder.blocks[0].mixer.load(TensorLoader(weights, "bfloat16", backend, WHOLE), "model.layers.0.self_attn")
    query_and_key, value, output = backend.parts
    assert query_and_key.shape == (384, 128)
    assert torch.equal(value, exact)
    assert output.dtype == torch.bfloat16


def test_a_gate_and_an_up_with_their_inputs_in_different_orders_keep_their_values(folder):
    format = gptq(desc_act=True)
    twin = quantize(folder, format.config, {"gate_proj": format, LINEAR: gptq()})
    gate_up, expected = (load(each).model.blocks[0].feed_forward.gate_up.weight for each in (folder, twin))
    assert torch.equal(gate_up, expected)


@pytest.mark.parametrize(("ends", "is_shared"), [("embed_tokens|lm_head", True), ("lm_head", False)])
def test_a_stored_head_of_a_tied_model_is_used_unless_it_is_a_copy(folder, ends, is_shared):
    change_config(folder, tie_word_embeddings=True)
    change_tensors(folder, lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    quantize(folder, gptq().config, {ends: gptq()})
    vocabulary = load(folder).model.vocabulary
    assert (vocabulary.head is vocabulary.embedding) == is_shared
    if is_shared:
        change_tensors(folder, lambda tensors: {"lm_head.scales": -tensors["lm_head.scales"]})
        vocabulary = load(folder).model.vocabulary
        assert vocabulary.head is not vocabulary.embedding


def test_a_cut_through_a_group_is_refused_before_the_load(tmp_path):
    shuffled = make_checkpoint(tmp_path / "shuffled", num_hidden_layers=1)
    quantize_as(shuffled, "gptq-zeros-act-order")
    assert "inputs that lie apart; use a smaller --tp-size" in inspect(shuffled, tp_size=2).reason
    make_config(tmp_path, intermediate_size=208, quantization_config=gptq(group_size=128).config)
    assert "down_proj.weight cannot be cut" in inspect(tmp_path, tp_size=2).reason  # only on the second rank
    assert inspect(tmp_path, pp_size=2).supported


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        ("gptq", "scales", None, f"lacks the tensor {DOWN}.scales"),
        ("gptq", "qweight", torch.ones(32, 128), "qweight is stored as F32"),
        ("gptq", "scales", torch.ones(4, 128), r"has the shape \(4, 128\), but config.json implies \(8, 128\)"),
        ("gptq", "g_idx", torch.zeros(256, dtype=torch.int32), "does not put 32 inputs into each group"),
        ("gptq", "weight", torch.ones(128, 256), f"holds the tensor {DOWN}.weight"),
        ("gptq", "bias", torch.ones(128), f"holds the tensor {DOWN}.bias"),
        ("gptq-zeros-act-order", "g_idx", None, "lacks the tensor .*g_idx"),
        ("w4a16", "weight_shape", torch.tensor([256, 128]), r"weight_shape is \(256, 128\)"),
        ("w4a16", "weight_zero_point", torch.ones(16, 8, dtype=torch.int32), "holds the tensor .*zero_point"),
        ("w4a16-zeros", "weight_zero_point", None, "lacks the tensor .*zero_point"),
        ("fp8-block", "weight_scale_inv", None, "lacks the tensor .*weight_scale_inv"),
        ("fp8-block", "weight", torch.ones(128, 256).to(torch.float8_e5m2), "stored as F8_E5M2"),
        ("modelopt-nvfp4", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(256), "holds the tensor .*pre_quant_scale"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(folder, name, part, tensor, message):
    quantize(folder, FORMATS[name].config, {"down_proj": FORMATS[name]})
    change_tensors(folder, lambda _: {f"{DOWN}.{part}": tensor})
    with pytest.raises(ConfigError, match=message):
        open_stored(folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("model.norm.weight", torch.ones(128).to(torch.float8_e4m3fn)),
        ("model.norm.weight", torch.ones(128).double()),
        ("model.norm.weight_scale", torch.ones(1)),
    ],
)
def test_only_a_matrix_can_be_quantized(folder, name, tensor):
    change_config(folder, quantization_config=gptq().config)
    change_tensors(folder, lambda _: {name: tensor})
    with pytest.raises(ConfigError, match=f"{name}[ ,].*only matrices"):
        open_stored(folder)


def test_gptqs_dynamic_settings_hold_for_their_modules(folder):
    config = gptq().config | {"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 64}, "-:.*self_attn": {}}}
    expected = read_tensors(quantize(folder, config, {"down_proj": gptq(8, 64), "(gate|up)_proj": gptq()}))
    decoder, weights = open_stored(folder)
    scheme = ModelConfig.load(folder).quantization
    for weight in decoder.weights():
        matrix = weights.get(weight)
        torch.testing.assert_close(plain(matrix), expected[weight.name])
        assert (scheme.expected_reader(weight) is not None) == isinstance(matrix, Quantized)


@pytest.mark.parametrize("content", [{"w_bit": 3}, {"w_bit": 4}])
def test_a_leftover_file_beside_16_bit_weights_changes_nothing(folder, content):
    before = hash_checkpoint(folder, "auto")
    (folder / "quant_config.json").write_text(json.dumps(content))
    assert ModelConfig.load(resolve(str(folder))).quantization is None
    assert hash_checkpoint(folder, "auto") == before


def test_an_unsupported_file_beside_the_config_is_refused_once_the_tensors_bear_it_out(folder, tmp_path):
    make_config(tmp_path)
    quantize(folder, None, {"down_proj": gptq()})
    for each in folder, tmp_path:
        (each / "quant_config.json").write_text('{"w_bit": 3}')
    assert ModelConfig.load(tmp_path).quantization is None
    with pytest.raises(ConfigError, match="w_bit = 3"):
        ModelConfig.load(folder)


def test_padded_biases_and_scales_for_activations_and_kv_are_passed_over_with_one_notice(folder, caplog):
    quantize_as(folder, "gptq")
    change_tensors(folder, lambda _: {f"{DOWN}.bias": torch.zeros(128)})
    before = Driver(load(resolve(str(folder)))).generate([5, 6, 7])
    assert "not used" not in caplog.text
    unused = f"{DOWN}.input_scale", "model.layers.0.self_attn.k_proj.k_scale", "model.layers.0.self_attn.v_scale"
    change_tensors(folder, lambda _: dict.fromkeys(unused, torch.tensor(0.5)))
    assert Driver(load(resolve(str(folder)))).generate([5, 6, 7]) == before
    assert caplog.text.count("scales for activations or KV are not used") == 1


def _with_weights(**settings):
    return FORMATS["w4a16"].config | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": settings}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        (gptq(bits=3).config, "bits = 3"),
        (gptq(group_size=24).config, "each 1 x 24 weights"),
        (gptq(checkpoint_format="marlin").config, "marlin"),
        (gptq().config | {"dynamic": {"+:.*down": {"bits": 2}}}, "bits = 2"),
        (gptq().config | {"dynamic": {"-:(": {}}}, "pattern"),
        (FORMATS["awq"].config | {"version": "gemv"}, "gemv"),
        (FORMATS["w4a16"].config | {"format": "marlin-24"}, "marlin-24"),
        (FORMATS["w4a16"].config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (FORMATS["w4a16"].config | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform"),
        (_with_weights(num_bits=2), "num_bits = 2"),
        (_with_weights(type="codebook"), "codebook"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (modelopt("W4A8_AWQ"), "W4A8_AWQ"),
        (modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "NVFP4_SVD"}}), "NVFP4_SVD"),
    ],
)
def test_other_formats_are_refused_by_name_from_the_config_alone(tmp_path, config, cause):
    make_config(tmp_path, quantization_config=config)
    with pytest.raises(ConfigError, match=cause):
        ModelConfig.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.01, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    ],
)
def test_a_file_beside_the_config_can_name_the_format_and_is_in_the_hash(folder, name, file, content):
    quantize(folder, None, {"down_proj": FORMATS[name]})
    with pytest.raises(ConfigError, match="down_proj"):
        open_stored(folder)
    without = hash_checkpoint(folder, "auto")
    (folder / file).write_text(json.dumps(content))
    _, weights = open_stored(folder)
    assert isinstance(weights.storage(Weight(f"{DOWN}.weight", (128, 256))), Layout)
    assert hash_checkpoint(folder, "auto") != without


@pytest.mark.parametrize("name", ["awq", "gptq", "w8a8", "fp8-block", "nvfp4", "mxfp4"])
def test_dummy_weights_are_quantized_as_the_config_says(tmp_path, name):
    make_config(tmp_path, num_hidden_layers=1, quantization_config=FORMATS[name].config)
    mlp = load(tmp_path, load_format="dummy").model.blocks[0].feed_forward
    assert len(mlp.down.weight.unique()) <= 256
    assert mlp.down.weight.std() == pytest.approx(128**-0.5, rel=0.4)
    assert abs(mlp.down.weight.mean()) < 0.003


def test_the_torch_back_end_is_said_to_widen_and_counts_as_that(folder, caplog):
    plain_report = inspect(folder, attention_backend="torch")
    quantize_as(folder, "gptq")
    report = inspect(folder, attention_backend="torch")
    assert report.weight_bytes == plain_report.weight_bytes == 4 * report.num_parameters
    assert "widens" in report.notes[0]
    assert plain_report.notes == inspect(folder).notes == []
    load(folder)
    assert "widens quantized weights" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason="needs the folder of published configs")
@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", 32.10),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 31.71),
        ("nvidia--Qwen3.6-27B-NVFP4", 20.17),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", 20.95),
        ("openai--gpt-oss-20b", 13.76),
    ],
)
def test_a_published_config_tells_the_packed_size(tmp_path, name, gigabytes):
    shutil.copy(REAL_CONFIGS / f"{name}.json", tmp_path / "config.json")
    report = inspect(tmp_path, device="cuda")
    assert report.supported
    assert report.weight_bytes / 1e9 == pytest.approx(gigabytes, abs=0.01)
