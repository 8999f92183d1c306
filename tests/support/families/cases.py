"""The cases in which no window slides: dense models, experts, and recurrent hybrids.

Each config has the keys of a published one, in its spelling, with the sizes cut down.
"""

from tests.support.families.configs import CONTEXT, TRAINING, YARN, case, changed, longrope, mistral3, qwen3_5, smolvlm

LLAMA = case("llama", "LlamaForCausalLM", attention_bias=False, mlp_bias=False, pretraining_tp=1, rope_theta=5e5)
MISTRAL = case("mistral", "MistralForCausalLM", head_dim=64, sliding_window=None, rope_theta=1e6)
_NO_WINDOW = {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 2}
QWEN3 = case("qwen3", "Qwen3ForCausalLM", head_dim=128, attention_bias=False, rope_theta=1e6, **_NO_WINDOW)
_QWEN_EXPERTS = {"decoder_sparse_step": 1, "moe_intermediate_size": 48, "num_experts": 8, "num_experts_per_tok": 3}
QWEN3_MOE = case(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    head_dim=64,
    attention_bias=False,
    mlp_only_layers=[],
    norm_topk_prob=True,
    rope_scaling=None,
    rope_theta=1e6,
    **_QWEN_EXPERTS | _NO_WINDOW | TRAINING,
)
QWEN2_MOE = case(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    norm_topk_prob=False,
    shared_expert_intermediate_size=80,
    rope_theta=1e6,
    **_QWEN_EXPERTS | _NO_WINDOW | TRAINING,
)
MIXTRAL = case(
    "mixtral", "MixtralForCausalLM", num_local_experts=4, num_experts_per_tok=2, sliding_window=None, **TRAINING
)
GLM4_MOE = case(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    num_hidden_layers=4,
    head_dim=64,
    attention_bias=True,
    partial_rotary_factor=0.5,
    use_qk_norm=True,
    first_k_dense_replace=1,
    moe_intermediate_size=48,
    n_routed_experts=12,
    n_shared_experts=2,
    n_group=3,
    topk_group=2,
    num_experts_per_tok=3,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=1,
    rope_theta=1e6,
)
PHI3 = case(
    "phi3",
    "Phi3ForCausalLM",
    hidden_size=192,
    num_attention_heads=2,  # of size 96, as in Phi-3-mini
    attention_bias=False,
    embd_pdrop=0.0,
    resid_pdrop=0.0,
    original_max_position_embeddings=64,
    rope_scaling=longrope(48),
    sliding_window=262144,
)
MINISTRAL3 = case(
    "ministral3",
    "Ministral3ForCausalLM",
    head_dim=64,
    max_position_embeddings=512,
    sliding_window=None,
    rope_parameters={
        "rope_type": "yarn",
        "type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 32,
        "llama_4_scaling_beta": 0.1,
    },
)
_HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 64,
    "attention_bias": False,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_QWEN3_5 = _HYBRID | {
    "attn_output_gate": True,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {"rope_type": "default", **_MROPE},
}
_HYBRID_EXPERTS = {"moe_intermediate_size": 48, "num_experts": 8, "num_experts_per_tok": 3}
_HYBRID_EXPERTS |= {"shared_expert_intermediate_size": 80, **TRAINING}
QWEN3_5 = case("qwen3_5_text", "Qwen3_5ForCausalLM", **_QWEN3_5)
QWEN3_5_MOE = case("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", **_QWEN3_5 | _HYBRID_EXPERTS)
QWEN3_NEXT = case(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    decoder_sparse_step=1,
    mlp_only_layers=[],
    norm_topk_prob=True,
    partial_rotary_factor=0.25,
    rope_scaling=None,
    rope_theta=1e7,
    use_sliding_window=False,
    **_HYBRID | _HYBRID_EXPERTS,
)
EXAONE4 = case("exaone4", "Exaone4ForCausalLM", head_dim=64, layer_types=["full_attention"] * 2, rope_theta=1e6)
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_SMOLVLM_LEFTOVERS = {"perceiver_config": {"resampler_depth": 6}, "qk_layer_norms": False, "torchscript": False}

CASES = {
    "llama": changed(LLAMA, rope_scaling={"rope_type": "llama3", **_LLAMA3}),
    "llama-biases": changed(LLAMA, attention_bias=True, mlp_bias=True, num_key_value_heads=4, torch_dtype="float32"),
    "llama-linear-gelu": changed(LLAMA, rope_scaling={"type": "linear", "factor": 4.0}, hidden_act="gelu"),
    "llama-dynamic-relu": changed(
        LLAMA, rope_scaling={"type": "dynamic", "factor": 4.0}, max_position_embeddings=64, hidden_act="relu"
    ),
    "llama-yarn-options-relu2": changed(
        LLAMA,
        rope_scaling=YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2, "mscale": 1, "mscale_all_dim": 0.5},
        hidden_act="relu2",
    ),
    "idefics3": smolvlm(LLAMA, "idefics3", "Idefics3ForConditionalGeneration", **_SMOLVLM_LEFTOVERS),
    "smolvlm": smolvlm(LLAMA, "smolvlm", "SmolVLMForConditionalGeneration", tie_word_embeddings=True),
    "mistral": changed(MISTRAL, num_key_value_heads=1, torch_dtype="float16", rms_norm_eps=0.01),
    "mistral-wide-window": changed(MISTRAL, sliding_window=CONTEXT, hidden_act="gelu_pytorch_tanh"),
    "qwen2": case(
        "qwen2",
        "Qwen2ForCausalLM",
        vocab_size=531,
        hidden_size=448,
        num_attention_heads=14,
        tie_word_embeddings=True,
        **_NO_WINDOW,
    ),
    "qwen3": changed(QWEN3, as_saved=True),
    "qwen3-yarn": changed(QWEN3, rope_scaling=YARN, attention_bias=True),
    "qwen2_moe": QWEN2_MOE,
    "qwen2_moe-stacked": changed(QWEN2_MOE, as_saved=True, num_hidden_layers=4, decoder_sparse_step=2),
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe-stacked": changed(QWEN3_MOE, as_saved=True, mlp_only_layers=[0], hidden_act="gelu_new"),
    "qwen3_5": qwen3_5(QWEN3_5, head_dim=256, tie_word_embeddings=True, output_gate_type="swish"),
    "qwen3_5_text-yarn": changed(  # a recurrent layer comes last, and no size is a power of two
        QWEN3_5,
        as_saved=True,
        attention_bias=True,
        layer_types=["full_attention", "linear_attention"] * 2,
        linear_conv_kernel_dim=3,
        linear_key_head_dim=24,
        linear_value_head_dim=20,
        linear_num_value_heads=6,
        rope_parameters=YARN | _MROPE,
    ),
    "qwen3_5_moe-stacked": qwen3_5(QWEN3_5_MOE, as_saved=True),
    "qwen3_5_moe_text": changed(QWEN3_5_MOE, linear_num_key_heads=4, num_key_value_heads=1),
    "qwen3_next": QWEN3_NEXT,
    "qwen3_next-stacked": changed(
        QWEN3_NEXT, as_saved=True, full_attention_interval=2, linear_num_key_heads=1, mlp_only_layers=[1]
    ),
    "mixtral": MIXTRAL,
    "mixtral-stacked": changed(MIXTRAL, as_saved=True),
    "glm4": case("glm4", "Glm4ForCausalLM", head_dim=64, attention_bias=True, partial_rotary_factor=0.5),
    "glm4_moe": GLM4_MOE,
    "glm4_moe-stacked": changed(GLM4_MOE, as_saved=True, use_qk_norm=False, n_group=1, topk_group=1),
    "phi3-long": PHI3,
    "phi3-short": changed(PHI3, original_max_position_embeddings=CONTEXT, rope_scaling=longrope(48)),
    "phi4": changed(PHI3, hidden_size=128, rope_scaling=None, rope_theta=250000, sliding_window=None),
    "phi4-mini": changed(
        PHI3,
        hidden_size=256,
        num_attention_heads=4,
        partial_rotary_factor=0.75,
        rope_scaling=longrope(24),
        tie_word_embeddings=True,
        mlp_bias=False,
        lm_head_bias=False,
        full_attn_mod=1,
        interpolate_factor=1,
    ),
    "ministral3": MINISTRAL3,
    "mistral3": mistral3(MISTRAL),
    "mistral3-ministral3": mistral3(MINISTRAL3, as_saved=True),
    "smollm3": case(
        "smollm3",
        "SmolLM3ForCausalLM",
        num_hidden_layers=4,
        no_rope_layer_interval=4,
        no_rope_layers=[1, 0, 1, 0],
        layer_types=["full_attention"] * 4,
        rope_theta=5e6,
        sliding_window=None,
        use_sliding_window=False,
        tie_word_embeddings=True,
    ),
    "smollm3-defaults": case("smollm3", "SmolLM3ForCausalLM", num_hidden_layers=4, mlp_bias=True, attention_bias=True),
    "granite": case(
        "granite",
        "GraniteForCausalLM",
        attention_multiplier=0.09,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=8.0,
        attention_bias=True,
        mlp_bias=True,
        rope_theta=1e7,
        tie_word_embeddings=True,
    ),
    "olmo2": case("olmo2", "Olmo2ForCausalLM", attention_bias=False, rope_theta=5e5),
    "olmo2-one-kv-head": case("olmo2", "Olmo2ForCausalLM", attention_bias=True, num_key_value_heads=1),
    "seed_oss": case("seed_oss", "SeedOssForCausalLM", head_dim=64, residual_dropout=0.1, rope_theta=1e7),
    "seed_oss-other-biases": case(
        "seed_oss", "SeedOssForCausalLM", attention_bias=False, attention_out_bias=True, mlp_bias=True
    ),
    "exaone4": changed(EXAONE4, as_saved=True, sliding_window=None, sliding_window_pattern=None),
    "exaone4-no-rope": changed(EXAONE4, sliding_window=64),  # a window that no layer has still turns RoPE off
}
