"""`--quantization`: its codes, their quality, and its flag."""

import hashlib
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from radix_kernels.layouts import Layout
from radix_kernels.quantized import plain
from runtime.analysis.inspection import inspect_model
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.model.config import ModelConfig
from runtime.model.loader import read_part
from runtime.model.place import Place
from runtime.model.weights import QUANTIZER_VERSION, rounding
from runtime.model.weights.opening import open_weights
from runtime.storage.fingerprint import fingerprint
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, CONTEXT, change_tensors, changed, write_case
from tests.support.formats import quantize_as
from tests.support.models import make_checkpoint, make_config


def open_both(folder, quantization, threads=1):
    model = ModelConfig.load(folder)
    device = torch.device("cpu")
    quantized = open_weights(Config(quantization=quantization), folder, model, device, threads)
    return model.decoder, open_weights(Config(), folder, model, device), quantized


def load(folder, **flags):
    sizes = {"context_length": CONTEXT, "max_total_tokens": 4000, "threads": 1}
    return load_runner(Config(device="cpu", attention_backend="torch", **sizes | flags), folder)


def error_of(values, exact):
    return ((values - exact).norm() / exact.norm()).item()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["phi4-mini", "qwen3_next", "qwen3_5_moe-stacked", "gemma4_text-all-saved", "gpt_oss"])
def test_every_matrix_is_near_its_original_and_routers_and_gates_are_untouched(tmp_path, case):
    write_case(tmp_path, CASES[case])
    bounds = {
        "int8": 0.007,
        "uint6": 0.025,
        "uint4": 0.095,
    }  # a little over those of a uniform grid on Gaussian weights
    for quantization in "int8", "int4":
        decoder, source, weights = open_both(tmp_path, quantization)
        for use in decoder.uses(weights=weights):
            for weight in use.weights:
                storage = weights.storage(weight)
                error = error_of(plain(read_part(weights, weight)), read_part(source, weight).float())
                stays = any(
                    name in weight.name for name in ("proj_ba", "proj_a", "proj_b.", "expert_gate", "tokens_per")
                )
                assert isinstance(storage, Layout) == (use.is_packed and not stays), weight.name
                assert error <= (bounds[storage.coding] if isinstance(storage, Layout) else 0), weight.name
        runner = load(tmp_path, quantization=quantization)
        assert runner.info.quantized
        assert len(Driver(runner).generate(random_prompt(9)).tokens) > 1


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "gpt_oss"])
def test_a_weight_has_the_same_value_under_any_cut_and_with_any_threads(tmp_path, case):
    write_case(tmp_path, changed(CASES[case], intermediate_size=2 * 336, num_hidden_layers=2, layer_types=None))
    decoder, _, alone = open_both(tmp_path, "int4")
    *_, shared = open_both(tmp_path, "int4", threads=3)
    for part in decoder.weights(Place(2, rank=1)):
        if isinstance(alone.storage(part), Layout):
            whole = replace(part, rows=None, columns=None)
            expected = alone.get(whole).dequantize()[list(part.outputs or range(whole.matrix_shape[0]))]
            expected = expected[:, list(part.inputs or range(whole.matrix_shape[1]))]
            assert torch.equal(read_part(shared, part).dequantize(), expected)


def digest_of_codes():
    numbers = np.arange(70 * 300, dtype=np.int64).reshape(70, 300)
    rows = (numbers * numbers % 9973 - 4986).astype(np.float32) * (1 + numbers % 7).astype(np.float32) / 2**19
    importance = rounding.guess_importance(rounding.sum_squares(rows), rounding.sum_squares(rows[:3]))
    results = *rounding.round_to_bytes(rows), *rounding.round_to_grids(rows, 4, importance)
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()[:16]


@pytest.mark.slow
def test_the_codes_belong_to_the_version_and_not_to_the_processor(tmp_path):
    assert (QUANTIZER_VERSION, digest_of_codes()) == (1, "d2b183dad2190dce")
    plainest = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    script = "from tests.model.test_quantizer import digest_of_codes; print(digest_of_codes())"
    assert subprocess.check_output([sys.executable, "-c", script], env=plainest, text=True).strip() == digest_of_codes()


@pytest.mark.slow
def test_telling_columns_and_huge_weights_are_rounded_with_more_care_and_flat_groups_survive(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"

    def change(tensors):
        matrix = tensors[name]
        matrix[:, 5] /= 4
        matrix[:, 64:96] = 0
        matrix[:, 96:128] = 0.25
        matrix[7, 50] = 10
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 20] /= 4
        return tensors

    decoder, source, weights = open_both(change_tensors(make_checkpoint(tmp_path), change), "int4")
    weight = next(weight for weight in decoder.weights() if weight.name == name)
    difference = weights.get(weight).dequantize() - source.get(weight)
    errors = difference.square().mean(0).sqrt()
    assert errors[[5, 20]].max() < errors[:32].median() / 2
    assert abs(difference[7, 50]) < 0.05
    assert errors[64:96].max() == 0
    assert errors[96:].max() < 0.004


def test_the_flag_is_for_16_bit_weights_and_other_servers_names_are_explained(tmp_path):
    def inspect(quantization):
        return inspect_model(Config(model_path=str(folder), device="cpu", quantization=quantization))

    folder = make_checkpoint(tmp_path / "model")
    assert "not quantized; pass --quantization int8 or int4" in inspect("fp8").reason
    quantize_as(folder, "gptq")
    assert "quantized already" in inspect("int4").reason
    assert "--quantization gptq_marlin changes nothing" in inspect("gptq_marlin").notes[0]
    with pytest.raises(ConfigError, match="must be int8 or int4, not bitsandbytes"):
        Config(quantization="bitsandbytes")


def test_the_config_alone_tells_the_size_and_kv_of_other_weights_is_not_shared(tmp_path):
    make_config(tmp_path, hidden_size=1024, intermediate_size=4096, vocab_size=1024)
    for quantization, bits in ("int8", 8.5), ("int4", 4.8):
        report = inspect_model(Config(model_path=str(tmp_path), device="cpu", quantization=quantization))
        assert 8 * report.weight_bytes / report.num_parameters == pytest.approx(bits, abs=0.05)

    make_config(tmp_path)
    info = load(tmp_path, load_format="dummy").info
    assert not info.quantized
    prints = [fingerprint("hash", Config(quantization=each), info) for each in (None, "awq", "int8", "int4")]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3
