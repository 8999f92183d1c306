"""Weights from GGUF files that the gguf package wrote, against its dequantization and the original checkpoint."""

import os
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from radix_kernels.quantized import Quantized, plain
from runtime.checkpoint.gguf.index import read_index
from runtime.checkpoint.gguf.types import BLOCK_TYPES
from runtime.config import DEFAULT_MODEL
from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from runtime.model.layers.base import Weight
from runtime.model.layers.vocabulary import EMBEDDING
from runtime.model.weights.gguf import GgufWeights
from runtime.model.weights.gguf_blocks import unpack
from tests.support.families import GEMMA3, LLAMA, QWEN3_5, QWEN3_MOE, changed, write_case
from tests.support.gguf_files import (
    convert,
    derived,
    encode,
    logprobs,
    mixed_types,
    quantized_and_widened,
    write_gguf,
)
from tests.support.models import make_checkpoint
from tests.support.quantized import LAYOUTS

WIDE = {"hidden_size": 256, "head_dim": 64}  # so that the K types fit
CASES = {
    "llama": changed(LLAMA, **WIDE, attention_bias=True),
    "qwen3moe": changed(QWEN3_MOE, **WIDE, moe_intermediate_size=64),
    "gemma3": changed(GEMMA3, **WIDE, query_pre_attn_scalar=64),
    "qwen35": changed(QWEN3_5, **WIDE, linear_value_head_dim=64),
}


def open_gguf(folder):
    model = ModelConfig.load(folder)
    return GgufWeights(folder, model.decoder, model.dtype)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    original = make_checkpoint(tmp_path_factory.mktemp("llama"), hidden_size=512, num_hidden_layers=1)
    return original, *convert(original)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_give_the_values_of_the_gguf_package(name):
    num_weights, num_bytes, layout = BLOCK_TYPES[name]
    assert (num_weights, num_bytes) == gguf.GGML_QUANT_SIZES[Type[name]]
    assert layout == LAYOUTS[name.lower()]
    blocks = np.random.default_rng(0).integers(256, size=(300, 3, num_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks.reshape(300, -1), Type[name]))
    matrix = Quantized(layout, tuple(expected.shape), lambda rows: unpack(name, blocks[rows.numpy()]))
    is_number = expected.isfinite()
    if name == "MXFP4":  # the exponent 255 is NaN by the standard
        is_number &= torch.from_numpy(blocks[:, :, 0] < 255).repeat_interleave(32, 1)
    assert is_number.float().mean() > 0.9
    assert torch.equal(matrix.dequantize()[is_number], expected[is_number])


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q5_0, Type.F16, Type.BF16])
@pytest.mark.parametrize("columns", [None, range(256, 512), range(320, 384)])
def test_columns_are_read_in_the_stored_type(llama, tmp_path, kind, columns):
    _, metadata, tensors = llama
    weights = open_gguf(derived(write_gguf(tmp_path / "a.gguf", metadata, tensors, {"token_embd.weight": kind})))
    expected = torch.from_numpy(gguf.dequantize(encode(tensors["token_embd.weight"], kind), kind))
    weight = Weight(EMBEDDING, (512, 512), columns=columns)
    matrix = weights.get(weight)
    assert weights.storage(weight) == LAYOUTS.get(kind.name.lower(), str(getattr(matrix, "dtype", ""))[6:])
    assert torch.equal(plain(matrix), expected[:, columns or slice(None)])
    assert not any("a.gguf" in mapping.path for mapping in psutil.Process().memory_maps())


def test_a_split_file_answers_as_its_original(llama, tmp_path):
    original, metadata, tensors = llama
    paths = write_gguf(tmp_path / "a.gguf", metadata, tensors, split_max_tensors=5, small_first_shard=True)
    assert len(paths) == 4
    assert logprobs(derived(paths)) == logprobs(original)


@pytest.mark.slow
def test_llama_3_scaling_is_taken_from_its_divisors(llama, tmp_path):
    _, metadata, tensors = llama
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 1.01}
    scaling["original_max_position_embeddings"] = 64
    original = make_checkpoint(tmp_path, hidden_size=512, num_hidden_layers=1, rope_scaling=scaling)
    wavelengths = 2 * np.pi * 1e4 ** (np.arange(32) / 32)
    divisors = {"rope_freqs.weight": np.where(wavelengths > 64, 8, 1).astype(np.float32)}
    assert logprobs(derived(write_gguf(tmp_path / "a.gguf", metadata, tensors | divisors))) == logprobs(original)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_family_answers_as_its_original_and_in_a_mix_of_types_as_their_values(name, tmp_path):
    metadata, tensors = convert(write_case(tmp_path, CASES[name]))
    unquantized = derived(write_gguf(tmp_path / "a.gguf", metadata, tensors))
    assert logprobs(unquantized) == pytest.approx(logprobs(tmp_path), abs=1e-4)

    types = mixed_types(tensors) | {name: Type.Q4_K for name in tensors if name.endswith("ssm_out.weight")}
    quantized, widened = quantized_and_widened(tmp_path, metadata, tensors, types)
    assert logprobs(quantized) == pytest.approx(logprobs(widened), abs=1e-4)


def test_a_file_that_changes_during_the_load_is_refused(llama, tmp_path):
    (path,) = write_gguf(tmp_path / "a.gguf", *llama[1:])
    weights = open_gguf(derived([path]))
    os.truncate(path, 1000)
    with pytest.raises(ConfigError, match=r"a\.gguf has changed"):
        weights.get(Weight(EMBEDDING, (512, 512)))


def test_a_shape_that_contradicts_the_metadata_is_refused(llama, tmp_path):
    _, metadata, tensors = llama
    paths = write_gguf(tmp_path / "a.gguf", metadata | {"llama.feed_forward_length": 128}, tensors)
    with pytest.raises(ConfigError, match=r"blk.0.ffn_gate.weight has the shape \(256, 512\), but .* \(128, 512\)"):
        open_gguf(derived(paths))


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.skipif("SMOLLM2_GGUF" not in os.environ, reason="needs SMOLLM2_GGUF, a file of the default model")
def test_a_file_from_llama_quantize_has_the_packages_values_and_is_close_to_its_original():
    path = Path(os.environ["SMOLLM2_GGUF"])
    folder = resolve(str(path))
    weights = open_gguf(folder)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, mapped in read_index(folder).tensors.items():
        tensor = stored[mapped.sources[0].name]
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)[mapped.rows or slice(None)]
        assert np.array_equal(plain(weights.get(Weight(name, expected.shape))).numpy(), expected)
    errors = np.subtract(logprobs(folder), logprobs(resolve(DEFAULT_MODEL)))
    assert np.abs(errors).mean() < 0.5
