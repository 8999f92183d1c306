"""Tiny random checkpoints in the Hugging Face layout, written without `transformers` (a slow import)."""

import json
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = SPECIAL_TOKENS.index("<|im_end|>")
VOCAB_SIZE = 512

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_CORPUS = """
You are a helpful assistant. The system gives the user an answer to each question, and keeps what it has read.
Hello world! What is the capital of France? The quick brown fox jumps over the lazy dog, then runs into the forest.
A radix tree shares the tokens that several prompts start with, so that the server computes them only once.
{"name": "get_weather", "arguments": {"city": "Paris", "days": 12, "metric": true, "note": null}}
Please write a short story about numbers: one, two, three, four, five, six, seven, eight, nine and ten.
Größe, naïveté, 日本語, 🙂. Every morning people travel through mountains, rivers and little villages together.
"""

_BASE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "dtype": "bfloat16",
}

ARCHITECTURES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "mistral": {"architectures": ["MistralForCausalLM"], "sliding_window": None},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "sliding_window": 4096, "use_sliding_window": False},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"]},
}


def make_config(folder, architecture="llama", **overrides):
    """Write only a config.json, which is all that `load_format="dummy"` needs."""
    config = {"model_type": architecture, **ARCHITECTURES[architecture], **_BASE, **overrides}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return config


def make_checkpoint(folder, architecture="llama", *, seed=0, num_shards=1, chat_template=CHAT_TEMPLATE, **overrides):
    """Write config, weights and tokenizer, and return the folder. `overrides` are keys of config.json."""
    folder = Path(folder)
    config = make_config(folder, architecture, **overrides)
    _write_weights(folder, config, seed, num_shards)
    write_tokenizer(folder, chat_template)
    return folder


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    (folder / "tokenizer.json").write_text(_tokenizer_json())
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


@cache
def _tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    return tokenizer.to_str()


def _shapes(config):
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    biased = "qkvo" if config.get("attention_bias") else "qkv" if config["model_type"] == "qwen2" else ""
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    layer |= {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    layer |= {f"self_attn.{name}_proj.bias": attention[name][:1] for name in biased}
    layer |= {f"mlp.{name}_proj.weight": shape for name, shape in mlp.items()}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _write_weights(folder, config, seed, num_shards):
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in _shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        # Matrices are large enough to give peaked attention, so that the output depends on the context.
        tensor = noise * 1.5 / shape[1] ** 0.5 if len(shape) == 2 else 0.2 * noise + ("norm" in name)
        tensors[name] = tensor.to(getattr(torch, config["dtype"]))

    if num_shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = {name: f"model-{i % num_shards + 1:05}-of-{num_shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
