"""A tiny checkpoint for each family, written by `transformers`, so that no name or shape in it comes from our code.

Each config has the keys of a published one, in its spelling, with the sizes cut down.
"""

import json
from dataclasses import dataclass

from tests.support.models import write_tokenizer

CONTEXT = 160

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "use_cache": True,
}
_OUTER = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "torch_dtype": "bfloat16"}


@dataclass(frozen=True)
class Case:
    config: dict
    as_saved: bool = False  # keep the config's keys and the tensors' names as `transformers` 5 has them in memory


def case(model_type, architecture, as_saved=False, **keys):
    return Case({"model_type": model_type, "architectures": [architecture], **_SIZES, **_OUTER, **keys}, as_saved)


def changed(base, as_saved=False, **keys):
    return Case(base.config | keys, as_saved)


def mistral3(text, as_saved=False, **keys):
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 16, "image_size": 28, "patch_size": 14}
    config = {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "torch_dtype": "bfloat16",
        "image_token_index": 1,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "vision_config": vision,
        "text_config": {key: value for key, value in text.config.items() if key != "architectures"},
    }
    return Case(config | keys, as_saved)


def smolvlm(text, model_type, architecture, **text_keys):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "model_type": model_type,
        "architectures": [architecture],
        "image_token_id": 1,
        "scale_factor": 2,
        "vocab_size": text.config["vocab_size"],
        "text_config": text.config | {"architectures": ["VLlama3ForCausalLM"], **text_keys},
        "vision_config": vision | {"image_size": 16, "patch_size": 4},
    }
    return Case(config)


def qwen3_5(text, as_saved=False, **text_keys):
    text_config = text.config | text_keys
    model_type = text_config["model_type"].removesuffix("_text")
    (text_class,) = text_config.pop("architectures")
    vision = {"model_type": model_type, "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"num_position_embeddings": 4, "out_hidden_size": text_config["hidden_size"], "patch_size": 2}
    config = {
        "model_type": model_type,
        "architectures": [text_class.replace("CausalLM", "ConditionalGeneration")],
        "image_token_id": 1,
        "tie_word_embeddings": text_config["tie_word_embeddings"],
        "text_config": text_config,
        "vision_config": vision,
    }
    return Case(config, as_saved)


def gemma(text, as_saved=False, **keys):
    """The text model inside its wrapper, with tiny encoders."""
    text_config = dict(text.config)
    model_type = text_config["model_type"].removesuffix("_text")
    (text_class,) = text_config.pop("architectures")
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoders = {
        "gemma3": {
            "mm_tokens_per_image": 4,
            "image_token_index": 600,
            "vision_config": {"model_type": "siglip_vision_model", **tower, "image_size": 28, "patch_size": 14},
        },
        "gemma4": {
            "vision_soft_tokens_per_image": 280,
            "vision_config": {**tower, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4},
            "audio_config": {**tower, "output_proj_dims": 32},
        },
        "gemma4_unified": {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 4, "output_proj_dims": 32},
            "audio_config": {"audio_embed_dim": 32},
        },
    }
    config = {
        "model_type": model_type,
        "architectures": [text_class.replace("CausalLM", "ConditionalGeneration")],
        "text_config": text_config,
    }
    return Case(config | encoders[model_type] | keys, as_saved)


def without(base, *names):
    return Case({key: value for key, value in base.config.items() if key not in names}, base.as_saved)


def longrope(num_pairs, kind="longrope"):
    short = [1 + pair / 20 for pair in range(num_pairs)]
    long = [1 + pair for pair in range(num_pairs)]
    return {"type": kind, "short_factor": short, "long_factor": long}


LLAMA = case("llama", "LlamaForCausalLM", attention_bias=False, mlp_bias=False, pretraining_tp=1, rope_theta=5e5)
MISTRAL = case("mistral", "MistralForCausalLM", head_dim=64, sliding_window=None, rope_theta=1e6)
_NO_WINDOW = {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 2}
QWEN3 = case("qwen3", "Qwen3ForCausalLM", head_dim=128, attention_bias=False, rope_theta=1e6, **_NO_WINDOW)
_QWEN_EXPERTS = {"decoder_sparse_step": 1, "moe_intermediate_size": 48, "num_experts": 8, "num_experts_per_tok": 3}
_TRAINING = {"output_router_logits": False, "router_aux_loss_coef": 0.001}
QWEN3_MOE = case(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    head_dim=64,
    attention_bias=False,
    mlp_only_layers=[],
    norm_topk_prob=True,
    rope_scaling=None,
    rope_theta=1e6,
    **_QWEN_EXPERTS | _NO_WINDOW | _TRAINING,
)
QWEN2_MOE = case(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    norm_topk_prob=False,
    shared_expert_intermediate_size=80,
    rope_theta=1e6,
    **_QWEN_EXPERTS | _NO_WINDOW | _TRAINING,
)
MIXTRAL = case(
    "mixtral", "MixtralForCausalLM", num_local_experts=4, num_experts_per_tok=2, sliding_window=None, **_TRAINING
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
_HYBRID_EXPERTS |= {"shared_expert_intermediate_size": 80, **_TRAINING}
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
WINDOW = 24
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "sliding_window": WINDOW}
GEMMA3 = without(
    case(
        "gemma3_text",
        "Gemma3ForCausalLM",
        num_hidden_layers=4,
        head_dim=64,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        cache_implementation="hybrid",
        query_pre_attn_scalar=48,
        rope_local_base_freq=5000,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        rope_theta=2e6,
        sliding_window_pattern=3,
        **_GEMMA,
    ),
    "hidden_act",
    "tie_word_embeddings",
)
GEMMA4 = without(
    case(
        "gemma4_text",
        "Gemma4ForCausalLM",
        num_hidden_layers=4,
        layer_types=[_SLIDING, _SLIDING, _SLIDING, _FULL],
        head_dim=32,
        global_head_dim=64,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        enable_moe_block=False,
        final_logit_softcapping=3.0,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=512,
        num_kv_shared_layers=0,
        use_bidirectional_attention="vision",
        use_double_wide_mlp=False,
        tie_word_embeddings=True,
        rope_parameters={
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e3},
            _SLIDING: {"rope_type": "default", "rope_theta": 5e3},
        },
        **_GEMMA,
    ),
    "hidden_act",
)
GEMMA4_MOE = changed(GEMMA4, enable_moe_block=True, num_experts=8, top_k_experts=3, moe_intermediate_size=48)
GEMMA4_SMALL = changed(
    GEMMA4,
    num_hidden_layers=6,
    layer_types=[_SLIDING, _SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
    attention_k_eq_v=False,
    num_global_key_value_heads=None,
    num_key_value_heads=1,
    hidden_size_per_layer_input=32,
    num_kv_shared_layers=2,
    use_bidirectional_attention=None,
    use_double_wide_mlp=True,
)
GEMMA4_UNIFIED = changed(GEMMA4, model_type="gemma4_unified_text", architectures=["Gemma4UnifiedForCausalLM"])
GPT_OSS = case(
    "gpt_oss",
    "GptOssForCausalLM",
    num_hidden_layers=4,
    layer_types=[_SLIDING, _FULL] * 2,
    sliding_window=WINDOW,
    head_dim=64,
    attention_bias=True,
    intermediate_size=64,
    num_local_experts=8,
    num_experts_per_tok=3,
    experts_per_token=3,
    swiglu_limit=1.5,  # so low that it clamps about one value in three
    initial_context_length=128,
    rope_theta=150000,
    rope_scaling={
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
    **_TRAINING,
)
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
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
        rope_scaling=_YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2, "mscale": 1, "mscale_all_dim": 0.5},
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
    "qwen3-yarn": changed(QWEN3, rope_scaling=_YARN, attention_bias=True),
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
        rope_parameters=_YARN | _MROPE,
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
}

_SWITCHED = {"sliding_window": WINDOW, "use_sliding_window": True}
OLMO3 = case(
    "olmo3",
    "Olmo3ForCausalLM",
    num_hidden_layers=4,
    sliding_window=WINDOW,
    rope_theta=500000,
    rope_scaling=_YARN | {"attention_factor": 1.2, "beta_fast": 32, "beta_slow": 1},
)

# In these, the context is several windows long.
WINDOW_CASES = {
    "gemma3_text": GEMMA3,
    "gemma3_text-saved": changed(
        GEMMA3, as_saved=True, num_key_value_heads=1, attention_bias=True, final_logit_softcapping=3.0
    ),
    "gemma3": gemma(GEMMA3),
    "gemma3-saved": gemma(GEMMA3, as_saved=True),
    "gemma4_text": GEMMA4,
    "gemma4-moe": gemma(GEMMA4_MOE),
    "gemma4-small": gemma(GEMMA4_SMALL),
    "gemma4_text-all-saved": changed(  # the last layer becomes a full one
        GEMMA4_MOE,
        as_saved=True,
        num_hidden_layers=6,
        layer_types=[_SLIDING, _FULL, _SLIDING, _FULL, _SLIDING, _SLIDING],
        attention_bias=True,
        rms_norm_eps=0.01,  # so large that a factor before a norm shows
        hidden_size_per_layer_input=25,
        vocab_size_per_layer_input=520,
        num_kv_shared_layers=2,
        tie_word_embeddings=False,
        rope_parameters={
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.4, "rope_theta": 1e3, "factor": 2.0},
            _SLIDING: {"rope_type": "linear", "rope_theta": 5e3, "factor": 3.0},
        },
    ),
    "gemma4_unified": gemma(GEMMA4_UNIFIED),
    "gemma4_unified_text-saved": changed(GEMMA4_UNIFIED, as_saved=True, attention_k_eq_v=False),
    "gpt_oss": GPT_OSS,
    "gpt_oss-saved": changed(GPT_OSS, as_saved=True, swiglu_alpha=1.2, num_hidden_layers=2, layer_types=None),
    "gpt_oss-mxfp4": changed(GPT_OSS, quantization_config={"quant_method": "mxfp4"}),
    "mistral-window": changed(MISTRAL, sliding_window=WINDOW),
    "mistral-layer-types": changed(MISTRAL, sliding_window=WINDOW, layer_types=[_FULL, _SLIDING]),
    "ministral": case(
        "ministral", "MinistralForCausalLM", True, head_dim=64, sliding_window=WINDOW, layer_types=[_SLIDING, _FULL]
    ),
    "ministral3-window": changed(MINISTRAL3, sliding_window=WINDOW),
    "mixtral-window": changed(MIXTRAL, sliding_window=WINDOW),
    "phi3-window": changed(PHI3, rope_scaling=None, sliding_window=WINDOW - 1, num_hidden_layers=4),
    "qwen2-window": case("qwen2", "Qwen2ForCausalLM", **_SWITCHED, max_window_layers=1),
    "qwen3-window": changed(QWEN3, as_saved=True, **_SWITCHED, max_window_layers=1),
    "qwen2_moe-window": changed(QWEN2_MOE, **_SWITCHED, num_hidden_layers=6, max_window_layers=4),
    "qwen3_moe-window": changed(QWEN3_MOE, **_SWITCHED),
    "smollm3-window": case("smollm3", "SmolLM3ForCausalLM", **_SWITCHED, no_rope_layers=[1, 0]),
    "olmo3": OLMO3,
    "olmo3-saved": changed(OLMO3, as_saved=True, num_hidden_layers=2, layer_types=[_FULL, _SLIDING]),
}
CASES |= WINDOW_CASES


def _auto_class(config):
    import transformers

    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def write_case(folder, case):
    """Write weights with no norm or bias at its neutral value, a config and a tokenizer. Returns the folder."""
    import torch
    from transformers import AutoConfig

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(without(case, "quantization_config").config))
    config = AutoConfig.from_pretrained(folder)
    if config.model_type == "mistral3" and not case.as_saved:
        config.tie_word_embeddings = False  # Mistral Small stores a head of its own, though its config does not say so
    model = _auto_class(case.config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random_values(config.model_type, name, tensor, torch.randn(tensor.shape, generator=generator)))
    model.save_pretrained(folder, save_original_format=not case.as_saved, max_shard_size="600KB")
    if "quantization_config" in case.config:
        change_tensors(folder, lambda tensors: _random_mxfp4(tensors, generator))
    if not case.as_saved:
        (folder / "config.json").write_text(json.dumps(case.config))
    write_tokenizer(folder)
    return folder


def _random_values(model_type, name, initial, noise):
    import torch

    if name.endswith("A_log"):  # from heads that forget at once to heads that remember the whole prompt
        return torch.linspace(1, -5, len(noise)) + 0.2 * noise
    if name.endswith("sinks"):  # as large as the best scores
        return 3 + 2 * noise
    if name.endswith("_proj_bias"):
        return 0.2 * noise
    if noise.ndim > 1:  # large enough to give peaked attention, so that the output depends on the context
        return noise * 1.5 / noise.shape[-1] ** 0.5
    if name.endswith("router.scale"):  # the router divides by the root of this length
        return (1 + 0.2 * noise) * len(noise) ** 0.5
    if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):  # nothing else scales its scores
        return (1 + 0.2 * noise) * 2 / len(noise) ** 0.5
    is_factor = "norm" in name or name.endswith(("layer_scalar", "per_expert_scale"))
    return 0.2 * noise + (initial.mean().round() if is_factor else 0)  # some norms add 1 to their weights


def _random_mxfp4(tensors, generator):
    """Blocks and scales in the place of the experts' matrices."""
    import torch

    changes = {}
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, depth, width = tensor.shape
            shape = count, width, depth // 32
            changes[name] = None
            changes[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            changes[f"{name}_scales"] = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
    return changes


def read_tensors(folder):
    from safetensors.torch import load_file

    return {
        name: tensor.clone()
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }


def change_tensors(folder, change):
    """Rewrite the checkpoint as one file. `change` maps its tensors to those to add, or with None to remove."""
    from safetensors.torch import save_file

    tensors = read_tensors(folder)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    tensors |= change(tensors)
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def load_oracle(folder):
    import torch

    config = json.loads((folder / "config.json").read_text())
    if config.pop("quantization_config", None):
        return _unpacked_oracle(config, read_tensors(folder))
    return _auto_class(config).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def _unpacked_oracle(config, tensors):
    """`from_pretrained` needs more packages for MXFP4, but its unpacking can be called alone."""
    import torch
    from transformers import AutoConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
    settings = AutoConfig.for_model(**config)
    model = _auto_class(config).from_config(settings, dtype=torch.float32, experts_implementation="eager")
    model.load_state_dict(tensors)
    return model.eval()
