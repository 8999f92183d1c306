"""Writes the benchmark's mixture-of-experts checkpoint: `python -m bench.serving.random_moe FOLDER`.

It is Qwen3-30B-A3B at half the width and with 6 layers, with random weights and the default model's tokenizer: 2.1 GB.
"""

import json
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import tyro
from transformers import AutoModelForCausalLM

from bench.serving.limits import expected_experts
from bench.serving.random_weights import Named, attention, matrix, mlp, norm, write_checkpoint
from runtime.config import DEFAULT_MODEL
from runtime.model.config import resolve

_CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 6,
    "hidden_size": 1024,
    "head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "moe_intermediate_size": 384,
    "intermediate_size": 3072,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}

# Random attention gives all tokens of a sequence nearly the same output. If that outgrew a token's own embedding,
# they would all choose the same experts, and a step would read far fewer weights than in a trained model.
_ATTENTION_GAIN = 0.25
_DECODED_TOGETHER = 16
_PROMPT_TOKENS = 64  # these two as in the row `decode-16`
_CHECKED_STEPS = 32
_MIN_SPREAD = 0.9


def _layer_weights() -> Named:
    hidden = _CONFIG["hidden_size"]
    yield "input_layernorm.weight", norm(hidden)
    yield from attention(_CONFIG, norm, _ATTENTION_GAIN)
    yield "post_attention_layernorm.weight", norm(hidden)
    yield "mlp.gate.weight", matrix(_CONFIG["num_experts"], hidden)
    for expert in range(_CONFIG["num_experts"]):
        yield from mlp(f"mlp.experts.{expert}", hidden, _CONFIG["moe_intermediate_size"])


def _write(folder: Path) -> None:
    source = resolve(DEFAULT_MODEL)
    source_config = json.loads((source / "config.json").read_text())
    config = _CONFIG | {key: source_config[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    hidden = config["hidden_size"]
    weights = {
        "model.embed_tokens.weight": torch.randn(config["vocab_size"], hidden).bfloat16(),
        "model.norm.weight": norm(hidden),
        "lm_head.weight": matrix(config["vocab_size"], hidden),
    }
    for layer in range(config["num_hidden_layers"]):
        for name, weight in _layer_weights():
            weights[f"model.layers.{layer}.{name}"] = weight
    write_checkpoint(folder, config, weights)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


@torch.inference_mode()
def _check_spread(folder: Path) -> None:
    """Decode greedily with `transformers`, as the benchmark does, and count the experts that each step reads."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    top_k = _CONFIG["num_experts_per_tok"]
    prompts = torch.randint(model.config.vocab_size, (_DECODED_TOGETHER, _PROMPT_TOKENS))
    lengths = {"min_new_tokens": _CHECKED_STEPS, "max_new_tokens": _CHECKED_STEPS}
    tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)
    counts = []
    for logits in model(tokens, output_router_logits=True, logits_to_keep=1).router_logits:
        chosen = logits.topk(top_k).indices.view(_DECODED_TOGETHER, -1, top_k)
        counts += [len(step.unique()) for step in chosen[:, _PROMPT_TOKENS:].unbind(1)]
    even = expected_experts(_CONFIG["num_experts"], top_k, _DECODED_TOGETHER)
    print(f"A step of {_DECODED_TOGETHER} sequences reads {mean(counts):.1f} experts a layer; even routing {even:.1f}.")
    if mean(counts) < _MIN_SPREAD * even:
        raise SystemExit("the routing is too uneven for a fair benchmark; lower _ATTENTION_GAIN")


def main(folder: tyro.conf.Positional[Path]) -> None:
    torch.manual_seed(0)
    _write(folder)
    _check_spread(folder)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
