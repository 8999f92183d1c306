"""Reading a config: what is understood, and what is refused by name."""

import json
import subprocess
import sys

import pytest

from runtime.errors import ConfigError
from runtime.model.config import ModelConfig, resolve
from tests.support.families import CASES, longrope
from tests.support.models import make_config

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
DUAL_CHUNKS = {"chunk_size": 1024, "local_size": 64, "original_max_position_embeddings": 1024}


def load(folder, case="mistral", context_length=None, **keys):
    (folder / "config.json").write_text(json.dumps(CASES[case].config | keys))
    return ModelConfig.load(resolve(str(folder), "dummy", context_length))


def test_the_front_process_can_read_a_checkpoint_without_torch_or_the_hub_client(tiny_model):
    code = (
        "import sys; from runtime.model.config import ModelConfig, resolve;"
        "ModelConfig.load(resolve(sys.argv[1])); print({'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_model], text=True).strip() == "set()"


def test_old_and_new_spellings_mean_the_same(tmp_path):
    old = {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}, "torch_dtype": "float16"}
    new = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "dtype": "float16"}
    config = load(tmp_path, "qwen3_moe", **old)
    assert config == load(tmp_path, "qwen3_moe", num_experts=None, num_local_experts=8, **new)
    (rope,) = config.decoder.ropes
    assert (rope.theta, rope.scaling.factor, config.dtype) == (5e5, 8, "float16")


def test_head_size_and_kv_heads_have_defaults(tmp_path):
    config = load(tmp_path, head_dim=None, num_key_value_heads=None)
    assert config.kv_bytes_per_token("float16") == 2 * 2 * 4 * 32 * 2


def test_the_type_of_the_weights_may_be_stated_for_the_text_model_alone(tmp_path):
    text = CASES["qwen3_5"].config["text_config"] | {"dtype": "float16"}
    assert load(tmp_path, "qwen3_5", text_config=text).dtype == "float16"


def test_eos_ids_join_both_configs_and_lie_in_the_vocabulary(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9, 100_000]}))
    assert load(tmp_path, eos_token_id=2).eos_token_ids == {2, 7, 9}
    assert load(tmp_path, "mistral3").eos_token_ids == {2, 7, 9}


@pytest.mark.parametrize(
    ("case", "keys", "named"),
    [
        ("llama", {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ("llama", {"model_type": "gpt2", "architectures": None}, "gpt2"),
        ("llama", {"model_type": "standard"}, "standard"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantized.*hqq"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = true"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30"),
        ("llama", {"residual_multiplier": 0.2}, "residual_multiplier"),
        ("llama", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar"),
        ("mistral", {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ("qwen2", {"dual_chunk_attention_config": DUAL_CHUNKS, "context_length": 1025}, "dual_chunk_attention_config"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm"),
        ("llama", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("mistral", {"mlp_bias": True}, "mlp_bias"),
        ("mistral", {"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ("mistral", {"rope_scaling": {"mrope_section": [8, 12, 12]}}, r"rope_scaling\.mrope_section"),
        ("mistral", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "full_attention"),
        ("mistral", {"rope_scaling": {"factor": 2.0}}, "factor"),
        ("mistral", {"rope_scaling": {"type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}}, "llama_4"),
        ("olmo2", {"clip_qkv": 8}, "clip_qkv"),
        ("phi4", {"lm_head_bias": True}, "lm_head_bias"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method"),
        ("qwen3_next", {"layer_types": ["sliding_attention", "full_attention"] * 2}, "sliding_attention"),
        ("qwen3_next", {"full_attention_interval": 5}, "no full_attention layer"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate = false"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"text_config": CASES["qwen3_5_moe_text"].config}, r"text_config\.model_type"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, r"text_config\.model_type"),
        ("mistral3", {"text_config": CASES["mistral"].config | {"alibi": True}}, r"text_config\.alibi"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention = true"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ("gemma3_text", {"hidden_act": "silu"}, "hidden_activation"),
        ("gemma3_text", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 1e6}}, r"rope_parameters\.rope_theta"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ("gemma3_text", {"quantization_config": {"quant_method": "torchao"}}, "quantized.*torchao"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30}}, r"text_config\.final_logit_softcapping"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ("gemma4_text", {"per_layer_config": {"3": {"intermediate_size": 8}}}, r"3\.intermediate_size"),
        ("gemma4_text", {"per_layer_config": {"4": {"head_dim": 8}}}, r"per_layer_config\.4"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 8}}}, "a mix of head sizes"),
        ("gemma4_text-all-saved", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4_unified_text-saved", {"enable_moe_block": True}, "enable_moe_block"),
        ("gemma4_unified_text-saved", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input"),
        ("gpt_oss", {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized.*bitsandbytes"),
        ("gpt_oss", {"experts_per_token": 2}, "experts_per_token"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act"),
        ("olmo3", {"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ],
)
def test_what_we_cannot_compute_exactly_is_refused_by_name(tmp_path, case, keys, named):
    with pytest.raises(ConfigError, match=f"{named}.* is not supported; use "):
        load(tmp_path, case, **keys)


@pytest.mark.parametrize(
    ("case", "keys", "named"),
    [
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"hidden_size": None}, "lacks the key hidden_size"),
        ("llama", {"vocab_size": 0}, "vocab_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, r"rope_scaling\.factor"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("phi4", {"rope_scaling": longrope(5)}, "short_factor"),
        ("glm4", {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("mixtral", {"num_experts": 5}, "num_experts and num_local_experts"),
        (
            "qwen3",
            {
                "rope_theta": None,
                "rope_parameters": {"rope_theta": 1e6},
                "rope_scaling": {"type": "linear", "factor": 2},
            },
            r"hides rope_parameters\.rope_theta",
        ),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("mistral", {"sliding_window": True}, "sliding_window"),
        ("mistral-window", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        ("exaone4-period", {"sliding_window_pattern": "LG"}, "sliding_window_pattern"),
        ("exaone4-period", {"sliding_window": 0}, "sliding_window"),
        ("gemma4_text", {"global_head_dim": 7}, "head_dim"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers leaves no full_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "num_kv_shared_layers"),
        ("gemma4_text", {"enable_moe_block": True}, "lacks the key top_k_experts"),
        ("gemma4_text-all-saved", {"num_experts": None}, "lacks the key num_experts"),
        ("gemma4_text-all-saved", {"top_k_experts": 9}, "top_k_experts"),
        ("gemma4_text-all-saved", {"vocab_size_per_layer_input": 511}, "vocab_size_per_layer_input"),
    ],
)
def test_a_value_that_makes_no_sense_is_named(tmp_path, case, keys, named):
    with pytest.raises(ConfigError, match=f"^config.json.*{named}"):
        load(tmp_path, case, **keys)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("mistral", {"sliding_window": 4096}),
        ("mistral", {"sliding_window": 100, "context_length": 100}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2}),
        ("qwen2", {"attention_bias": True, "sliding_window": -1, "dual_chunk_attention_config": DUAL_CHUNKS}),
        ("qwen3", {"qk_norm": True, "rotary_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": False}),
        ("llama", {"hidden_activation": "swish", "position_embedding_type": "rotary"}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "attention_factor": 1.0, **LLAMA3}}),
        ("llama", {"rope_interleaved": False, "clip_qkv": None, "logits_scaling": 1.0}),
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
    ],
)
def test_keys_that_change_nothing_are_accepted(tmp_path, case, keys):
    assert load(tmp_path, case, **keys).unknown_keys == ()


@pytest.mark.parametrize(
    ("case", "keys", "windows"),
    [
        ("mistral", {"sliding_window": 9}, [9, 9]),
        ("mistral", {"sliding_window": 9, "layer_types": ["full_attention"] * 2}, [None, None]),
        ("mixtral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}, [None, 9]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 64]),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, [None, None]),
        ("smollm3", {"sliding_window": 9, "layer_types": ["sliding_attention"] * 4}, [9] * 4),
        ("gemma3_text", {"sliding_window": 9, "sliding_window_pattern": 2}, [9, None] * 2),
    ],
)
def test_which_layers_slide(tmp_path, case, keys, windows):
    assert [attention.heads.window for attention in load(tmp_path, case, **keys).decoder.attentions] == windows


def test_gemma_3_27b_runs_from_the_few_keys_that_it_states(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    config = load(tmp_path, "gemma3", text_config=text, eos_token_id=[1, 106], boi_token_index=255999)
    assert round(config.num_parameters / 1e9, 1) == 27.0
    assert config.kv_bytes_per_token("bfloat16") == 10 * 2 * 16 * 128 * 2
    assert (config.window, config.eos_token_ids, config.unknown_keys) == (1024, {1, 106}, ())


def test_a_key_of_which_we_know_nothing_is_reported(tmp_path, caplog):
    assert load(tmp_path, secret_sauce=3, unsloth_version="1").unknown_keys == ("secret_sauce",)
    assert "secret_sauce" in caplog.text


def test_a_key_that_the_architecture_does_not_have_is_reported_but_loads_as_released(tmp_path):
    config = load(tmp_path, "llama", sliding_window=64, num_local_experts=8)
    assert config.unknown_keys == ("sliding_window", "num_local_experts")


def test_attn_factor_can_cancel_the_amplitude_of_yarn(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}  # as in DeepSeek-R1-0528-Qwen3-8B
    (rope,) = load(tmp_path, "qwen3", rope_scaling=yarn).decoder.ropes
    assert rope.amplitude == pytest.approx(1)


def test_a_scaling_allows_the_longer_context_that_it_was_added_for(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    assert load(tmp_path, rope_scaling=yarn, context_length=8192).decoder.default_context == 4096
    with pytest.raises(ConfigError, match="8193 exceeds the model's 8192 positions"):
        load(tmp_path, rope_scaling=yarn, context_length=8193)
    with pytest.raises(ConfigError, match="4097 exceeds the model's 4096 positions"):
        load(tmp_path, context_length=4097)


def test_only_longrope_and_dynamic_rope_depend_on_the_context(tmp_path):
    phi = load(tmp_path, "phi3-long")
    assert "short" in phi.rope_choice(64)
    assert "long factors" in phi.rope_choice(65)
    assert phi.rope_choice(65) == phi.rope_choice(4096)
    dynamic = load(tmp_path, "llama-dynamic-relu")
    assert dynamic.rope_choice(10) == dynamic.rope_choice(64) != dynamic.rope_choice(65)
    make_config(tmp_path)
    assert ModelConfig.load(tmp_path).rope_choice(100) == ""


@pytest.mark.parametrize("early_name", ["su", "yarn"])
def test_phi3s_early_names_for_longrope_mean_the_same(tmp_path, early_name):
    assert load(tmp_path, "phi3-long", rope_scaling=longrope(48, early_name)) == load(tmp_path, "phi3-long")
