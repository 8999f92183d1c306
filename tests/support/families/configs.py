"""Builds a case's config.json: from scratch, as a change to another, or around a text model as a vision model."""

from dataclasses import dataclass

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


TRAINING = {"output_router_logits": False, "router_aux_loss_coef": 0.001}  # keys of experts that change nothing
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
