"""Which tensors of a checkpoint are used, which are passed over on purpose, and which are refused."""

import json

import pytest
import torch

from radix_kernels.reference import TorchBackend
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.loading import load_runner
from runtime.model.config import ModelConfig
from runtime.model.transformer import Transformer
from runtime.model.weights.dummy import DummyWeights
from runtime.model.weights.safetensors import StoredWeights
from tests.support.driver import Driver, random_prompt
from tests.support.families import CASES, change_tensors, load_oracle, write_case
from tests.support.models import make_checkpoint
from tests.support.oracle import compare


def load(folder, **flags):
    return load_runner(Config(device="cpu", max_total_tokens=4096, threads=1, **flags), folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("lm_head.weight", None, "lacks the tensor lm_head.weight"),
        ("model.norm.weight", torch.ones(3), r"norm.weight has the shape \(3,\), but config.json implies \(128,\)"),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(256, 128, dtype=torch.int8), "stored as I8; quantized"),
        ("model.layers.1.self_attn.q_proj.bias", torch.ones(256), r"holds the tensor model.layers.1.self_attn.q_proj"),
        ("model.layers.2.input_layernorm.weight", torch.ones(128), r"holds the tensor model.layers.2.*has no use"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused_by_name(tmp_path, name, tensor, message):
    change_tensors(make_checkpoint(tmp_path), lambda _: {name: tensor})
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("case", "name", "message"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.4.w1.weight", r"holds the tensor .*experts\.4\.w1"),
        ("mixtral", "model.layers.0.mlp.gate.weight", "holds one tensor twice"),
        ("qwen3_moe-stacked", "model.layers.1.mlp.experts.0.up_proj.weight", r"holds the tensor .*experts\.0"),
        ("glm4_moe", "model.layers.5.eh_proj.weight", r"holds the tensor model\.layers\.5"),
    ],
)
def test_an_expert_or_a_layer_too_many_is_refused(tmp_path, case, name, message):
    change_tensors(write_case(tmp_path, CASES[case]), lambda _: {name: torch.ones(1)})
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("glm4_moe", "model.layers.4.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight"),
        pytest.param("gemma4-small", "model.language_model.layers.4.self_attn.k_proj.weight", marks=pytest.mark.slow),
    ],
)
def test_stored_frequencies_a_layer_for_drafts_and_the_keys_of_a_layer_with_shared_kv_are_passed_over(
    tmp_path, case, name
):
    before = Driver(load(write_case(tmp_path, CASES[case]))).generate([5, 6, 7])
    change_tensors(tmp_path, lambda _: {name: torch.ones(1)})
    assert Driver(load(tmp_path)).generate([5, 6, 7]) == before


def test_gains_and_decays_are_not_rounded_to_bfloat16(tmp_path):
    small = 2**-10  # 1 + small is 1 in bfloat16
    layer = "model.layers.0"
    changes = {
        f"{layer}.input_layernorm.weight": torch.full((128,), small, dtype=torch.bfloat16),
        f"{layer}.linear_attn.dt_bias": torch.full((4,), 1 + small),
    }
    config = ModelConfig.load(change_tensors(write_case(tmp_path, CASES["qwen3_next"]), lambda _: changes))
    backend = TorchBackend(torch.device("cpu"), torch.bfloat16)
    backend.activation_dtype = torch.bfloat16  # as on a card
    block = Transformer(config, StoredWeights(tmp_path, config.decoder), "bfloat16", backend).blocks[0]
    assert {*block.mixer_branch.gains_before.tolist(), *block.mixer.rule.decay_bias.tolist()} == {1 + small}


@pytest.mark.parametrize(("activations", "scale"), [(torch.bfloat16, 53), (torch.float32, 53.066)])
def test_gemmas_embedding_scale_is_rounded_to_the_type_of_the_activations(tmp_path, activations, scale):
    sizes = {"hidden_size": 2816, "num_hidden_layers": 1, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(CASES["gemma3_text"].config | sizes))
    config = ModelConfig.load(tmp_path)
    backend = TorchBackend(torch.device("cpu"), torch.bfloat16)
    backend.activation_dtype = activations
    model = Transformer(config, DummyWeights(config.decoder, "bfloat16", backend.device), "bfloat16", backend)
    assert model.vocabulary.embedding_scale == pytest.approx(scale, abs=1e-3)


def test_tied_embeddings_are_held_once_even_if_they_are_stored_twice(tmp_path):
    make_checkpoint(tmp_path, tie_word_embeddings=True)
    for _ in range(2):
        vocabulary = load(tmp_path).model.vocabulary
        assert vocabulary.head is vocabulary.embedding
        change_tensors(tmp_path, lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def test_a_stored_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    make_checkpoint(tmp_path, tie_word_embeddings=True)
    change_tensors(tmp_path, lambda tensors: {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    _, _, error = compare(load_oracle(tmp_path), load(tmp_path, kv_cache_dtype="float32"), random_prompt(20), 2)
    assert error < 1e-3


def test_a_truncated_file_is_refused(tmp_path):
    path = make_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *("qwen2", "qwen3", "glm4_moe", "qwen2_moe", "phi4-mini", "olmo2", "qwen3_5", "qwen3_next"),
        *("gemma3", "gemma4-moe", "gemma4-small", "gpt_oss-mxfp4", "olmo3"),
    ],
)
def test_dummy_weights_need_only_a_config_and_make_a_model_that_reads_its_context(tmp_path, case):
    (tmp_path / "config.json").write_text(json.dumps(CASES[case].config))
    first, second = (Driver(load(tmp_path, load_format="dummy")) for _ in range(2))
    prompt = random_prompt(20)
    outcome = first.generate(prompt)
    assert outcome == second.generate(prompt)
    assert outcome != second.generate([1, *prompt[1:]])
    assert len({value for _, value in outcome.logprobs[0].top}) == 3
