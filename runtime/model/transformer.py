"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share, written over the kernel interface.

It keeps no state between steps: the pool and the plan come as arguments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from radix_kernels.interface import Backend, Heads, Matrix, Plan
from runtime.model.config import ModelConfig
from runtime.model.weights import EMBEDDING, Weights


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    qk_norm: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Transformer:
    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend) -> None:
        self.config = config
        self.backend = backend
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        shape = config.vocab_size, config.hidden_size
        self.embedding = backend.pack(weights.get(EMBEDDING, *shape))
        self.head = (
            self.embedding if config.tie_word_embeddings else backend.pack(weights.get("lm_head.weight", *shape))
        )
        self.layers = [self._load_layer(weights, index) for index in range(config.num_hidden_layers)]
        self.final_norm = self._place(weights.get("model.norm.weight", config.hidden_size))

    def forward(self, tokens: Tensor, rope: Tensor, pools: Sequence[Tensor], plan: Plan, keep: Tensor | None) -> Tensor:
        """Write the KV of `tokens` to each layer's pool, and return the final states at `keep` (None: at all)."""
        residual, update = self._run_layers(self._first_states(tokens), rope, pools, plan, keep)
        if not len(residual):
            return residual
        return self.backend.add_norm(residual, update, self.final_norm, self.config.rms_norm_eps)

    def logits(self, states: Tensor) -> Tensor:
        return self.backend.linear(states, self.head)

    def _first_states(self, tokens: Tensor) -> Tensor:
        return self.backend.embed(self.embedding, tokens)

    def _run_layers(
        self, residual: Tensor, rope: Tensor, pools: Sequence[Tensor], plan: Plan, keep: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The residual stream, and the last update, which is not yet added to it."""
        ops, eps, last, update = self.backend, self.config.rms_norm_eps, self.layers[-1], None
        for layer, pool in zip(self.layers, pools, strict=True):
            x = ops.add_norm(residual, update, layer.attention_norm, eps)
            q = ops.rope_store(ops.linear(x, layer.qkv), rope, layer.qk_norm, eps, pool, plan)
            x = ops.attend(q, pool, plan)
            if layer is last and keep is not None:  # the other tokens were needed only for their KV
                residual, x = residual[keep], x[keep]
                if not len(keep):
                    return residual, None
            x = ops.add_norm(residual, self._update(x, layer.output), layer.mlp_norm, eps)
            update = self._update(ops.gated_linear(x, layer.gate_up), layer.down)
        return residual, update

    def _update(self, x: Tensor, matrix: Matrix) -> Tensor:
        """A product that returns to the residual stream."""
        return self.backend.linear(x, matrix)

    def _place(self, vector: Tensor) -> Tensor:
        return vector.to(self.backend.device, self.backend.activation_dtype, copy=True)

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        def get(name: str, *shape: int) -> Tensor:
            return weights.get(f"model.layers.{index}.{name}", *shape)

        config, ops = self.config, self.backend
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        kv_width = config.num_key_value_heads * size
        widths = {"q": config.num_attention_heads * size, "k": kv_width, "v": kv_width}
        qkv_bias = output_bias = qk_norm = None
        if config.qkv_bias:
            qkv_bias = torch.cat([get(f"self_attn.{part}_proj.bias", width) for part, width in widths.items()])
        if config.output_bias:
            output_bias = get("self_attn.o_proj.bias", hidden)
        if config.qk_norm:
            qk_norm = self._place(torch.stack([get(f"self_attn.{part}_norm.weight", size) for part in "qk"]))
        qkv = torch.cat([get(f"self_attn.{part}_proj.weight", width, hidden) for part, width in widths.items()])
        return Layer(
            attention_norm=self._place(get("input_layernorm.weight", hidden)),
            qkv=ops.pack(qkv, qkv_bias),
            qk_norm=qk_norm,
            output=ops.pack(get("self_attn.o_proj.weight", hidden, widths["q"]), output_bias),
            mlp_norm=self._place(get("post_attention_layernorm.weight", hidden)),
            gate_up=ops.pack_gated(*(get(f"mlp.{part}_proj.weight", inner, hidden) for part in ("gate", "up"))),
            down=ops.pack(get("mlp.down_proj.weight", hidden, inner)),
        )


def rope_table(config: ModelConfig, context_length: int) -> Tensor:
    """[context, 2, d / 2] cosines and sines. The angles are float32, because that is how the models were trained."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        # Slow down the waves that turn only a few times within the original context, and blend towards the fast ones.
        turns = frequencies * (scaling.original_max_position_embeddings / math.tau)
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = torch.outer(torch.arange(context_length, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], 1)
