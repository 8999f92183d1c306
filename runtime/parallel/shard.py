"""Parallelism as a pass over the plain decoder: the same layers, built from slices of the weights.

A rank holds whole heads and whole MLP units, so attention and the KV need no communication. The two products that
return to the residual stream are partial sums, and are added up over the stage. The embedding and the head are split
by token id. Every rank of a stage has the same residual stream, which is all that passes to the next stage.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.interface import Backend, Heads, Matrix, Plan
from runtime.model.transformer import Transformer
from runtime.model.weights import EMBEDDING, Weights
from runtime.parallel.group import Group
from runtime.parallel.layout import Place

_OUTPUTS, _INPUTS = 0, 1  # the dimensions of a matrix


class Slices:
    """Answers a request for a whole tensor with one rank's part of it."""

    def __init__(self, weights: Weights, place: Place) -> None:
        def columns(heads: range) -> range:
            return range(heads.start * place.model.head_dim, heads.stop * place.model.head_dim)

        self._weights = weights
        self._has_output_bias = place.part == 0  # it must enter the sum once
        self._cuts = {
            "q_proj": (_OUTPUTS, columns(place.query_heads)),
            "k_proj": (_OUTPUTS, columns(place.kv_heads)),
            "v_proj": (_OUTPUTS, columns(place.kv_heads)),
            "o_proj": (_INPUTS, columns(place.query_heads)),
            "gate_proj": (_OUTPUTS, place.mlp_units),
            "up_proj": (_OUTPUTS, place.mlp_units),
            "down_proj": (_INPUTS, place.mlp_units),
            "embed_tokens": (_OUTPUTS, place.vocabulary),
            "lm_head": (_OUTPUTS, place.vocabulary),
        }

    def get(self, name: str, *shape: int) -> Tensor:
        whole, module = self._weights.get(name, *shape), name.split(".")[-2]
        if name.endswith("o_proj.bias"):
            return whole if self._has_output_bias else torch.zeros_like(whole)
        if module not in self._cuts:
            return whole
        dimension, kept = self._cuts[module]
        part = whole[(slice(None),) * dimension + (slice(kept.start, kept.stop),)]
        if missing := len(kept) - part.shape[dimension]:
            return functional.pad(part, (0, 0, 0, missing))
        return part.clone(memory_format=torch.contiguous_format)  # a view would keep the whole alive


class Shard(Transformer):
    """`config` is the whole model's; `heads` and `layers` are this rank's."""

    def __init__(self, place: Place, weights: Weights, backend: Backend, group: Group) -> None:
        self.config = config = place.model
        self.backend = backend
        self.place = place
        self.heads = Heads(len(place.query_heads), len(place.kv_heads), config.head_dim)
        self._group = group
        slices, shape = Slices(weights, place), (config.vocab_size, config.hidden_size)
        tied = config.tie_word_embeddings
        if place.is_first or (place.is_last and tied):
            self.embedding = backend.pack(slices.get(EMBEDDING, *shape))
        self.layers = [self._load_layer(slices, index) for index in place.layers]
        if place.is_last:
            self.head = self.embedding if tied else backend.pack(slices.get("lm_head.weight", *shape))
            self.final_norm = self._place(slices.get("model.norm.weight", config.hidden_size))

    def forward(self, tokens: Tensor, rope: Tensor, pools: Sequence[Tensor], plan: Plan, keep: Tensor | None) -> Tensor:
        """Only the last stage has final states. The others return none."""
        if self.place.is_last:
            return super().forward(tokens, rope, pools, plan, keep)
        residual, update = self._run_layers(self._first_states(tokens), rope, pools, plan, None)
        assert update is not None
        self._group.pass_on(residual + update)
        return residual[:0]

    def logits(self, states: Tensor) -> Tensor:
        if not self.place.is_last:  # asked only while warming up
            return states
        parts = self._group.gather(super().logits(states))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)[:, : self.config.vocab_size].contiguous()

    def _first_states(self, tokens: Tensor) -> Tensor:
        if not self.place.is_first:
            empty = tokens.new_empty(len(tokens), self.config.hidden_size, dtype=self.backend.activation_dtype)
            return self._group.take_over(empty)
        own = self.place.vocabulary
        foreign = (tokens < own.start) | (tokens >= own.stop)
        states = super()._first_states((tokens - own.start).masked_fill_(foreign, 0))
        return self._group.sum(states.masked_fill_(foreign[:, None], 0))

    def _update(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._group.sum(super()._update(x, matrix))
