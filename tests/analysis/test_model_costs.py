"""What a token and a checkpoint cost in models that do not run here. The figures are worked out beside each config."""

import json
from pathlib import Path

import pytest

from runtime import ConfigError, simulate
from runtime.analysis.inspection import inspect_model
from runtime.analysis.sizes.footprint import estimate_footprint
from runtime.analysis.sizes.model_costs import costs_of_config, model_costs
from runtime.config import Config
from tests.support.gguf_files import write_gguf

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "models" / "configs"
PLAIN = {"num_hidden_layers": 8, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYER = 2 * 2 * 64 * 2  # K and V, heads, their size, bytes
MLA = PLAIN | {"model_type": "deepseek_v3", "num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
MAMBA2 = {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "conv_kernel": 4}

# The config; the bytes of a token, of a token in the window, and of a state.
CASES = {
    "latent attention": (MLA, 70_272, 0, 0),  # as DeepSeek publishes it
    "an unknown family": (PLAIN | {"model_type": "new"}, 8 * LAYER, 0, 0),
    "two wrappers": ({"hidden_size": 9, "thinker_config": {"text_config": PLAIN}}, 8 * LAYER, 0, 0),
    "old names": ({"n_layer": 3, "n_embd": 96, "n_head": 6}, 3 * 2 * 96 * 2, 0, 0),
    "one KV head": ({"n_layer": 3, "n_embd": 96, "n_head": 6, "multi_query": True}, 3 * 2 * 16 * 2, 0, 0),
    "a smaller V": (PLAIN | {"head_dim": 192, "v_head_dim": 128}, 8 * 2 * 320 * 2, 0, 0),
    "alternating windows": (PLAIN | {"model_type": "gemma2", "sliding_window": 64}, 4 * LAYER, 4 * LAYER, 0),
    "a window that is off": (PLAIN | {"sliding_window": 64, "use_sliding_window": False}, 8 * LAYER, 0, 0),
    "one that never slides": (PLAIN | {"sliding_window": 64, "max_position_embeddings": 64}, 8 * LAYER, 0, 0),
    "chunks": (PLAIN | {"attention_chunk_size": 64}, 2 * LAYER, 6 * LAYER, 0),
    "cross-attention": (PLAIN | {"cross_attention_layers": [3, 7]}, 6 * LAYER, 0, 0),
    "Mamba-2": (
        PLAIN | MAMBA2 | {"hybrid_override_pattern": "M-M*M-ME"},
        LAYER,
        0,
        4 * (256 * 16 * 4 + (256 + 2 * 2 * 16) * 3 * 2),
    ),
    "Mamba": (
        PLAIN | {"attn_layer_period": 4, "attn_layer_offset": 2, "mamba_d_state": 16, "mamba_expand": 2},
        2 * LAYER,
        0,
        6 * (512 * 16 * 4 + 512 * 3 * 2),
    ),
    "convolutions": (PLAIN | {"full_attn_idxs": [2, 5], "conv_L_cache": 3}, 2 * LAYER, 0, 6 * 256 * 2 * 2),
    "linear attention beside latent": (
        MLA | {"num_hidden_layers": 4, "linear_attn_config": {"full_attn_layers": [4], "num_heads": 2, "head_dim": 8}},
        576 * 2,
        0,
        3 * (2 * 8 * 8 * 4 + 3 * 16 * 3 * 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_estimate_is_what_the_layers_keep(name):
    config, *expected = CASES[name]
    footprint = estimate_footprint(config, item_bytes=2)
    assert [footprint.token_bytes, footprint.window_token_bytes, footprint.state_bytes] == expected


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published configs")
def test_estimates_of_published_models_are_what_our_own_layers_keep():
    for path in CONFIGS.glob("*.json"):
        costs = model_costs(str(path))
        estimate = estimate_footprint(json.loads(path.read_text()), item_bytes=2)
        checkpoint_bytes = estimate.state_bytes + estimate.window * estimate.window_token_bytes
        assert (estimate.token_bytes, estimate.window) == (costs.token_bytes, costs.shape.window), path.name
        assert checkpoint_bytes / costs.token_bytes == pytest.approx(costs.shape.slots, abs=1), path.name


def test_simulate_and_inspect_size_a_model_that_does_not_run_and_say_what_they_assumed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MLA))
    report = inspect_model(Config(model_path=str(tmp_path)))
    assert (report.supported, report.kv_bytes_per_token, report.checkpoint_bytes) == (False, 70_272, 0)
    for model in tmp_path, tmp_path / "config.json":
        result = simulate([[1, 2]], "70.272GB", model=str(model))
        assert result.rows[0].capacity == 10**6 and result.notes == report.notes
    assert "61 layers keep a latent of 512 + 64 numbers (MLA)" in report.notes[0]
    with pytest.raises(ConfigError, match="add --tokenizer-path"):
        simulate([{"messages": []}], model=str(tmp_path / "config.json"))


def test_weights_that_we_cannot_read_leave_a_known_familys_sizes_exact(hybrid_config):
    config = json.loads(Path(hybrid_config, "config.json").read_text())
    quantized = config | {"quantization_config": {"quant_method": "bitsandbytes"}, "architectures": ["Other"]}
    assert costs_of_config(quantized, "float16") == (64, (33, 0), "")


def test_a_model_with_no_attention_is_planned_by_its_states(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PLAIN | MAMBA2 | {"model_type": "mamba2"}))
    result = simulate([[1, 2], [1, 2, 3]], model=str(tmp_path))
    assert result.suggested.capacity_gb * 1e9 == pytest.approx(8 * 18_304, rel=0.02)


def test_a_gguf_file_that_does_not_run_is_sized_by_its_metadata(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes = {"block_count": 61, "attention.kv_lora_rank": 512, "rope.dimension_count": 64}
    metadata = {"general.architecture": "deepseek2"} | {f"deepseek2.{key}": value for key, value in sizes.items()}
    write_gguf(path := tmp_path / "model.gguf", metadata, {})
    assert model_costs(str(path)).token_bytes == 70_272


def test_a_config_with_no_sizes_names_what_it_lacks():
    with pytest.raises(ConfigError, match=r"has no num_attention_heads.*leave out --model"):
        costs_of_config({"model_type": "new", "n_layer": 2, "n_embd": 8}, "float16")
