"""The least time that a piece of work could take on this machine.

The model's size comes from the checkpoint's files, and not from the server that is judged.
"""

from __future__ import annotations

import glob
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGUFReader
from safetensors import safe_open

from bench.serving.machine import Machine
from runtime.checkpoint.files import weight_files

_KV_ITEM_BYTES = 2
_STATE_SIZES = "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
_UNUSED_WEIGHTS = "mtp.", "model.visual."
_HEADS = "lm_head.weight", "embed_tokens.weight"  # the second is the head where there is no other
# As much of a GGUF tensor's name as tells when it is used, in the words of a checkpoint.
_GGUF_NAMES = {
    r"^blk\.": "model.layers.",
    r"attn_output": "o_proj",
    r"attn_(?=[qkv][._])": "self_attn.",
    r"_exps\.": ".experts.",
    r"^token_embd": "embed_tokens",
    r"^output\.": "lm_head.",
}


def expected_experts(count: int, top_k: int, tokens: int) -> float:
    """How many of a layer's experts some tokens choose between them, if each chooses at random."""
    return count * (1 - (1 - top_k / count) ** tokens)


class Size(NamedTuple):
    weights: int
    stored_bytes: int


@dataclass(frozen=True)
class Weights:
    """Weights that every token meets, and those of all the routed experts: their number, or their bytes."""

    dense: int = 0
    experts: int = 0

    @classmethod
    def of(cls, sizes: dict[str, int]) -> Weights:
        experts = sum(size for name, size in sizes.items() if ".experts." in name)
        return cls(sum(sizes.values()) - experts, experts)


class ModelShape:
    """The sizes that decide how much work a step is."""

    def __init__(self, folder: Path, gguf: Path | None = None) -> None:
        """`gguf` holds the weights, if the folder does not."""
        sizes = _gguf_sizes(gguf) if gguf else _safetensors_sizes(folder)
        config = json.loads((folder / "config.json").read_text())
        is_narrow = any(size.stored_bytes < 2 * size.weights for size in sizes.values())
        self.is_quantized = is_narrow or "quantization_config" in config
        config = config.get("text_config", config)
        layers = config["num_hidden_layers"]
        recurrent_layers = _count_recurrent_layers(config)
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        self.vocab_size: int = config["vocab_size"]
        self.window_layers = _count_window_layers(config)
        self.full_layers = layers - recurrent_layers - self.window_layers
        self.window: int = config["sliding_window"] if self.window_layers else 0
        self.query_width = heads * head_size
        self.layer_kv_bytes = 2 * config.get("num_key_value_heads", heads) * head_size * _KV_ITEM_BYTES  # of a token
        self.kv_bytes_per_token = self.full_layers * self.layer_kv_bytes  # what it keeps for good
        self.state_floats = recurrent_layers * math.prod(config.get(key, 0) for key in _STATE_SIZES)
        self.state_bytes = 4 * self.state_floats
        self.checkpoint_bytes = sum(path.stat().st_size for path in (_parts(gguf) if gguf else weight_files(folder)))
        self.top_k = config.get("num_experts_per_tok", 1)
        self.num_experts = (
            config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts")
        )

        # A token that is not sampled is needed only for its KV, so it stops after the last layer's attention.
        early: dict[str, Size] = {}
        late = {"head": next(size for head in _HEADS for name, size in sizes.items() if name.endswith(head))}
        for name, size in sizes.items():
            if name.startswith(_UNUSED_WEIGHTS):
                continue
            if f".layers.{layers - 1}." in name and ("self_attn" not in name or "o_proj" in name):
                late[name] = size
            elif ".layers." in name:
                early[name] = size
        self.for_all_tokens = Weights.of({name: size.weights for name, size in early.items()})
        self.for_sampled_tokens = Weights.of({name: size.weights for name, size in late.items()})
        self.bytes_for_all_tokens = Weights.of({name: size.stored_bytes for name, size in early.items()})
        self.bytes_for_sampled_tokens = Weights.of({name: size.stored_bytes for name, size in late.items()})

    def keys_seen(self, position: int) -> int:
        """By the token at `position`, over all layers."""
        return self.full_layers * (position + 1) + self.window_layers * min(position + 1, self.window)

    def weights_used(self, weights: Weights, tokens: int) -> float:
        """How many of `weights` so many tokens use between them."""
        if not self.num_experts:
            return weights.dense
        share = expected_experts(self.num_experts, self.top_k, tokens) / self.num_experts
        return weights.dense + share * weights.experts


def _count_recurrent_layers(config: dict[str, Any]) -> int:
    if "layer_types" in config:
        return config["layer_types"].count("linear_attention")
    layers = config["num_hidden_layers"]
    return layers - layers // config.get("full_attention_interval", 1)


def _count_window_layers(config: dict[str, Any]) -> int:
    if "layer_types" in config:
        return config["layer_types"].count("sliding_attention")
    layers = config["num_hidden_layers"]
    return layers - layers // config.get("sliding_window_pattern", 1)


def _safetensors_sizes(folder: Path) -> dict[str, Size]:
    sizes = {}
    for path in weight_files(folder):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                count = math.prod(tensor.get_shape())
                bits = re.search(r"\d+", tensor.get_dtype())  # as in BF16 and F8_E4M3, but not in BOOL
                sizes[name] = Size(count, count * int(bits[0]) // 8 if bits else count)
    return sizes


def _parts(gguf: Path) -> list[Path]:
    """All the files of a model that may be split."""
    pattern = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(gguf.name))
    return sorted(gguf.parent.glob(pattern))


def _gguf_sizes(gguf: Path) -> dict[str, Size]:
    sizes = {}
    for path in _parts(gguf):
        for tensor in GGUFReader(path).tensors:
            name = tensor.name
            for pattern, replacement in _GGUF_NAMES.items():
                name = re.sub(pattern, replacement, name)
            sizes[name] = Size(int(tensor.n_elements), int(tensor.n_bytes))
    return sizes


@dataclass(frozen=True)
class Roofline:
    """A step takes at least the longer of its arithmetic and of one read of the weights, KV and states that it uses.

    The probe's arithmetic is in floats, so it is no limit for a quantized model.
    """

    machine: Machine
    model: ModelShape

    def arithmetic_s(self, start: int, tokens: int, sampled: int) -> float:
        """For `tokens` tokens of one sequence, from position `start`."""
        model = self.model
        keys_seen = sum(map(model.keys_seen, range(start, start + tokens)))
        multiply_adds = (
            tokens * model.weights_used(model.for_all_tokens, 1)
            + sampled * model.weights_used(model.for_sampled_tokens, 1)
            + 2 * keys_seen * model.query_width
            + 3 * tokens * model.state_floats  # it meets the key, is updated, and meets the query
        )
        return 2 * multiply_adds / self.machine.flops

    def step_s(self, start: int, tokens: int, sequences: int = 1, shared: int = 0) -> float:
        """Each sequence gets `tokens` tokens and samples one. They all share their first `shared` tokens."""
        model = self.model
        weight_bytes = model.weights_used(model.bytes_for_all_tokens, sequences * tokens)
        weight_bytes += model.weights_used(model.bytes_for_sampled_tokens, sequences)
        keys = sequences * model.keys_seen(start + tokens - 1) - (sequences - 1) * shared * model.full_layers
        bytes_read = weight_bytes + keys * model.layer_kv_bytes + sequences * model.state_bytes
        arithmetic_s = 0 if model.is_quantized else sequences * self.arithmetic_s(start, tokens, 1)
        return max(arithmetic_s, bytes_read / self.machine.bytes_per_s)
