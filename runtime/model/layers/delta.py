"""The gated delta rule: a recurrent mixer, which keeps one state for a sequence and nothing for a token.

A rank holds whole value heads, and the key heads that those use. So the recurrence and its state need no
communication, and its output is a partial sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from radix_kernels.cells import Cell, as_floats
from radix_kernels.interface import DeltaHeads, DeltaRule, Matrix
from runtime.model.layers.base import Footprint, Loader, Pass, Weight
from runtime.model.place import Place

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    name: ClassVar[str] = "linear_attn"

    hidden_size: int
    heads: DeltaHeads
    eps: float
    grouped: bool = False  # the checkpoint has two input matrices, with the rows of each key head together

    @property
    def split_sizes(self) -> str:
        return f"{self.heads.num_value} recurrent value heads, {self.heads.num_key} recurrent key heads"

    def splits_over(self, num_ranks: int) -> bool:
        """With more ranks than key heads, several ranks hold a copy of the same one."""
        splits_keys = self.heads.num_key % num_ranks == 0 or num_ranks % self.heads.num_key == 0
        return splits_keys and self.heads.num_value % num_ranks == 0

    def heads_at(self, place: Place) -> DeltaHeads:
        keys = place.share(self.heads.num_key)
        values = place.share(self.heads.num_value)
        return replace(self.heads, num_key=len(keys), num_value=len(values))

    def footprint(self, place: Place, cell: Cell) -> Footprint:
        heads = self.heads_at(place)
        return Footprint(per_sequence=heads.matrix_cells(cell.num_bytes) + heads.conv_cells(cell.num_floats))

    def load(self, loader: Loader, name: str) -> LoadedGatedDelta:
        heads = self.heads
        place = loader.place
        values = place.share(heads.num_value)
        conv_shape = heads.conv_channels, 1, heads.conv_width
        conv = [Weight(f"{name}.conv1d.weight", conv_shape, rows) for rows in self._qkv_rows(place)]
        rule = DeltaRule(
            heads=self.heads_at(place),
            conv=loader.exact(*conv, convert=lambda by_channel: by_channel[:, 0].T),
            decay_rate=loader.exact(Weight(f"{name}.A_log", (heads.num_value,), values), convert=lambda log: log.exp()),
            decay_bias=loader.exact(Weight(f"{name}.dt_bias", (heads.num_value,), values)),
            gain=loader.exact(Weight(f"{name}.norm.weight", (heads.value_size,))),
            eps=self.eps,
            first_cell=0,  # until there is a pool
        )
        is_grouped = self.grouped and not loader.has(f"{name}.in_proj_qkv.weight")  # a GGUF file has them apart
        inputs = self._grouped_inputs(name, place) if is_grouped else self._separate_inputs(name, place)
        output_shape = self.hidden_size, heads.num_value * heads.value_size
        output = Weight(f"{name}.out_proj.weight", output_shape, columns=_span(values, heads.value_size))
        return LoadedGatedDelta(loader.matrix(*inputs), rule, loader.matrix(output))

    def _qkv_rows(self, place: Place) -> list[range]:
        """This rank's channels, where all of q comes first, then all of k, then all of v."""
        heads = self.heads
        keys = place.share(heads.num_key)
        key_width = heads.num_key * heads.key_size
        return [
            _span(keys, heads.key_size),
            _span(keys, heads.key_size, key_width),
            _span(place.share(heads.num_value), heads.value_size, 2 * key_width),
        ]

    def _separate_inputs(self, name: str, place: Place) -> list[Weight]:
        """The rows of q, k, v, z, b and a."""
        heads = self.heads
        values = place.share(heads.num_value)

        def part(matrix: str, height: int, rows: Sequence[int]) -> Weight:
            return Weight(f"{name}.in_proj_{matrix}.weight", (height, self.hidden_size), rows)

        return [
            *(part("qkv", heads.conv_channels, rows) for rows in self._qkv_rows(place)),
            part("z", heads.num_value * heads.value_size, _span(values, heads.value_size)),
            part("b", heads.num_value, values),
            part("a", heads.num_value, values),
        ]

    def _grouped_inputs(self, name: str, place: Place) -> list[Weight]:
        """The same from two matrices, which hold for each key head (q, k, its v's, its z's) and (its b's, its a's)."""
        heads = self.heads
        group = heads.num_value // heads.num_key
        keys = place.share(heads.num_key), 1
        values = place.share(heads.num_value), group
        matrices = {
            "qkvz": [(*keys, heads.key_size)] * 2 + [(*values, heads.value_size)] * 2,
            "ba": [(*values, 1)] * 2,
        }
        weights = []
        for matrix, parts in matrices.items():
            group_height = sum(per_group * size for _, per_group, size in parts)
            shape = heads.num_key * group_height, self.hidden_size
            offset = 0
            for own_heads, per_group, size in parts:
                starts = [head // per_group * group_height + offset + head % per_group * size for head in own_heads]
                rows = [row for start in starts for row in range(start, start + size)]
                weights.append(Weight(f"{name}.in_proj_{matrix}.weight", shape, rows))
                offset += per_group * size
        return weights


def _span(heads: range, size: int, offset: int = 0) -> range:
    return range(offset + heads.start * size, offset + heads.stop * size)


@dataclass(frozen=True, slots=True)
class LoadedGatedDelta:
    inputs: Matrix
    rule: DeltaRule
    output: Matrix

    def memory(self, pool: Tensor, before: Footprint, own: Footprint) -> tuple[DeltaRule, Tensor]:
        """A state's cells may lie in any plane."""
        return replace(self.rule, first_cell=before.per_sequence), as_floats(pool)

    def mix(self, step: Pass, x: Tensor, memory: tuple[DeltaRule, Tensor]) -> Tensor:
        """Move each sequence's state on by its tokens. [T, D] -> [T, value heads * value size]"""
        rule, pool = memory
        return step.ops.delta_rule(step.ops.linear(x, self.inputs), rule, pool, step.plan)

    def project(self, step: Pass, mixed: Tensor) -> Tensor:
        return step.ops.linear(mixed, self.output)
