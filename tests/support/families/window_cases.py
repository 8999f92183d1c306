"""The cases with sliding windows. The context is several windows long."""

from tests.support.families.cases import EXAONE4, MINISTRAL3, MISTRAL, MIXTRAL, PHI3, QWEN2_MOE, QWEN3, QWEN3_MOE
from tests.support.families.configs import TRAINING, YARN, case, changed, gemma, without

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
    **TRAINING,
)
_SWITCHED = {"sliding_window": WINDOW, "use_sliding_window": True}
OLMO3 = case(
    "olmo3",
    "Olmo3ForCausalLM",
    num_hidden_layers=4,
    sliding_window=WINDOW,
    rope_theta=500000,
    rope_scaling=YARN | {"attention_factor": 1.2, "beta_fast": 32, "beta_slow": 1},
)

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
    "exaone4-window": changed(
        EXAONE4, sliding_window=WINDOW, sliding_window_pattern="LG", layer_types=[_SLIDING, _FULL], rope_scaling=YARN
    ),
    "exaone4-period": changed(EXAONE4, sliding_window=WINDOW, sliding_window_pattern=2, layer_types=None),
}
