"""Attention with grouped queries: the mixer that keeps a key and a value for each token, or for a window.

A rank holds whole heads, so attention and the KV need no communication. Its output is a partial sum.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from radix_kernels.cells import Cell, split_kv
from radix_kernels.interface import AttentionLayer, Heads, Matrix
from runtime.model.layers.base import Footprint, Loader, Pass, Weight, load_gains
from runtime.model.layers.rope import Rope
from runtime.model.place import Place

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Attention:
    name: ClassVar[str] = "self_attn"

    hidden_size: int
    heads: Heads  # with the window, if the layer has one
    rope: Rope
    eps: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each_head", "all_heads"] | None = None
    gain_offset: float = 0.0  # is added to the weights of that norm
    fused: bool = False  # the checkpoint has q, k and v in one matrix
    gated: bool = False  # in `q_proj`, each head's query is followed by a gate, whose sigmoid scales its output
    sinks: bool = False  # each head has a learned score that joins its softmax, but has no value
    norms_values: bool = False  # by an RMS norm without gains
    values_from_keys: bool = False  # there is no `v_proj`: values are what `k_proj` gives, before its norm and RoPE
    reads_layer: int | None = None  # it has only queries, and attends to the KV of this earlier layer

    @property
    def split_sizes(self) -> str:
        return f"{self.heads.num_query} attention heads, {self.heads.num_kv} KV heads"

    def splits_over(self, num_ranks: int) -> bool:
        """With more ranks than KV heads, several ranks hold a copy of the same one."""
        splits_kv = self.heads.num_kv % num_ranks == 0 or num_ranks % self.heads.num_kv == 0
        return splits_kv and self.heads.num_query % num_ranks == 0

    def heads_at(self, place: Place) -> Heads:
        queries = place.share(self.heads.num_query)
        keys = place.share(self.heads.num_kv)
        return replace(self.heads, num_query=len(queries), num_kv=len(keys))

    def footprint(self, place: Place, cell: Cell) -> Footprint:
        if self.reads_layer is not None:
            return Footprint()
        num_cells = self.heads_at(place).num_kv * cell.count_for(self.heads.size)
        return Footprint(per_window_token=num_cells) if self.heads.window else Footprint(per_token=num_cells)

    def load(self, loader: Loader, name: str) -> LoadedAttention:
        place = loader.place
        size = self.heads.size
        own_heads = place.share(self.heads.num_query)
        output = Weight(
            f"{name}.o_proj.weight",
            (self.hidden_size, self.heads.num_query * size),
            columns=range(own_heads.start * size, own_heads.stop * size),
        )
        layer = AttentionLayer(
            heads=self.heads_at(place),
            sinks=loader.exact(Weight(f"{name}.sinks", (self.heads.num_query,), own_heads)) if self.sinks else None,
            norms_values=self.norms_values,
            stores=self.reads_layer is None,
        )
        return LoadedAttention(
            spec=self,
            layer=layer,
            qkv=loader.matrix(*self._qkv_weights(name, place), bias=self.qkv_bias),
            gate=loader.matrix(self._gate_weight(name, place), bias=self.qkv_bias) if self.gated else None,
            head_gains=self._load_head_gains(loader, name) if self.qk_norm == "each_head" else None,
            wide_gains=self._load_wide_gains(loader, name) if self.qk_norm == "all_heads" else (),
            output=loader.matrix(output, bias=self.output_bias and place.part == 0),  # it must enter the sum once
        )

    def _rows(self, heads: Iterable[int], order: Iterable[int]) -> list[int]:
        return [head * self.heads.size + column for head in heads for column in order]

    def _qkv_weights(self, name: str, place: Place) -> list[Weight]:
        heads = self.heads
        rotary_order = self.rope.column_order()
        projections = [("q_proj", heads.num_query, rotary_order)]
        if self.reads_layer is None:
            projections += [
                ("k_proj", heads.num_kv, rotary_order),
                ("k_proj" if self.values_from_keys else "v_proj", heads.num_kv, list(range(heads.size))),
            ]
        fused_shape = (heads.num_query + 2 * heads.num_kv) * heads.size, self.hidden_size
        weights = []
        heads_before = 0
        for projection, count, order in projections:
            own = place.share(count)
            if self.fused:
                rows = self._rows([heads_before + head for head in own], order)
                weights.append(Weight(f"{name}.qkv_proj.weight", fused_shape, rows))
            elif self.gated and projection == "q_proj":
                queries = self._rows([2 * head for head in own], order)
                weights.append(replace(self._gate_weight(name, place), rows=queries))
            else:
                shape = count * heads.size, self.hidden_size
                weights.append(Weight(f"{name}.{projection}.weight", shape, self._rows(own, order)))
            heads_before += count
        return weights

    def _gate_weight(self, name: str, place: Place) -> Weight:
        shape = 2 * self.heads.num_query * self.heads.size, self.hidden_size
        gates = [2 * head + 1 for head in place.share(self.heads.num_query)]
        return Weight(f"{name}.q_proj.weight", shape, self._rows(gates, range(self.heads.size)))

    def _load_head_gains(self, loader: Loader, name: str) -> Tensor:
        order = self.rope.column_order()
        q = Weight(f"{name}.q_norm.weight", (self.heads.size,), order)
        if self.reads_layer is not None:  # the kernels take two rows of gains, even where there is no k
            return loader.exact(q, convert=lambda stored: (stored + self.gain_offset).repeat(2))
        k = Weight(f"{name}.k_norm.weight", (self.heads.size,), order)
        return load_gains(loader, q, k, offset=self.gain_offset)

    def _load_wide_gains(self, loader: Loader, name: str) -> tuple[Tensor, ...]:
        """The gains of q and of k, for the heads of all this stage's ranks side by side."""
        places = [replace(loader.place, rank=part) for part in range(loader.place.tp_size)]
        gains = []
        for norm, count in ("q_norm", self.heads.num_query), ("k_norm", self.heads.num_kv):
            heads = [head for place in places for head in place.share(count)]
            rows = self._rows(heads, self.rope.column_order())
            weight = Weight(f"{name}.{norm}.weight", (count * self.heads.size,), rows)
            gains.append(load_gains(loader, weight, offset=self.gain_offset))
        return tuple(gains)


@dataclass(frozen=True, slots=True)
class LoadedAttention:
    spec: Attention
    layer: AttentionLayer  # with this rank's heads, and without its place in the pool
    qkv: Matrix
    gate: Matrix | None
    head_gains: Tensor | None  # [2 * head size]: those of q, then those of k
    wide_gains: tuple[Tensor, ...]
    output: Matrix

    def memory(self, pool: Tensor, before: Footprint, own: Footprint) -> tuple[AttentionLayer, Tensor]:
        """A layer that keeps every token has planes of its own. The others share all planes of the window slots."""
        size = self.layer.heads.size
        if own.per_token:
            first_head = None
            planes = pool.narrow(0, before.per_token, own.per_token)
        else:
            first_head = before.per_window_token // Cell.of(pool).count_for(size)
            planes = pool
        kv, scales = split_kv(planes, size)
        return replace(self.layer, first_head=first_head, scales=scales), kv

    def mix(self, step: Pass, x: Tensor, memory: tuple[AttentionLayer, Tensor]) -> Tensor:
        """Write the tokens' KV to the pool, and attend. [T, D] -> [T, H * d]"""
        layer, pool = memory
        qkv = step.ops.linear(x, self.qkv)
        if self.wide_gains:
            self._norm_all_heads(step, qkv)
        head_gains = None if self.head_gains is None else self.head_gains.view(2, -1)
        angles, query_scales = step.rope_tables[self.spec.rope]
        q = step.ops.rope_store(qkv, angles, head_gains, self.spec.eps, pool, step.plan, query_scales, layer)
        mixed = step.ops.attend(q, pool, step.plan, layer)
        if self.gate is not None:
            step.ops.sigmoid_gate(mixed, step.ops.linear(x, self.gate))
        return mixed

    def project(self, step: Pass, mixed: Tensor) -> Tensor:
        """[T, H * d] -> [T, D]"""
        return step.ops.linear(mixed, self.output)

    def _norm_all_heads(self, step: Pass, qkv: Tensor) -> None:
        """Normalize q, then k, in place. Over several ranks, each needs the others' heads for the mean."""
        first = 0
        for gains in self.wide_gains:
            if step.ranks is None:
                width = len(gains)
                step.ops.norm_columns(qkv, first, gains, self.spec.eps)
            else:
                place = step.ranks.place
                width = len(gains) // place.tp_size
                own = qkv[:, first : first + width]
                joined = step.ranks.join(own.contiguous())
                step.ops.norm_columns(joined, 0, gains, self.spec.eps)
                own.copy_(joined.split(width, 1)[place.part])
            first += width
