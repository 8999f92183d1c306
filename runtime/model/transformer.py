"""The forward pass of a model, or of the part of it that one rank holds.

It keeps no state between steps: the pool and the plan come as arguments. All ranks of a stage have the same residual
stream, and that stream is all that passes to the next stage.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from radix_kernels.interface import Backend, Batch, Plan
from runtime.model.config import ModelConfig
from runtime.model.layers.base import ImageFeatures, Inputs, Pass
from runtime.model.layers.block import MixerMemory
from runtime.model.layers.rope import Rope, RopeTables
from runtime.model.loader import TensorLoader
from runtime.model.place import WHOLE, Ranks
from runtime.model.pool import PoolLayout
from runtime.model.weights import Weights


class Transformer:
    def __init__(
        self, config: ModelConfig, weights: Weights, dtype: str, backend: Backend, ranks: Ranks | None = None
    ) -> None:
        self.config = config
        self.dtype = dtype
        self.backend = backend
        self.place = ranks.place if ranks else WHOLE
        self._heads = config.decoder.heads_at(self.place)
        loaded = config.decoder.load(TensorLoader(weights, dtype, backend, self.place))
        self.vocabulary = loaded.vocabulary
        self.blocks = loaded.blocks
        self._final_norm = loaded.final_norm
        self._has_layer_inputs = config.decoder.has_layer_inputs
        readers = config.decoder.kv_sources
        own_layers = config.decoder.layers_at(self.place)
        self._last_writer = self.blocks[max(set(own_layers) - readers.keys()) - own_layers.start]
        self.ends_with_readers = self._last_writer is not self.blocks[-1]  # of KV that earlier layers have written
        self._pipeline = ranks
        self._stage = ranks if self.place.tp_size > 1 else None

    def rope_tables(self, context_length: int, spare_rows: int = 0) -> dict[Rope, RopeTables]:
        device = self.backend.device
        return {rope: rope.tables(context_length, device, spare_rows) for rope in self.config.decoder.ropes}

    def new_pool(self, num_slots: int, dtype: str) -> Tensor:
        """[planes, slots, d]. Nothing is initialized: the host's pages stay untouched until they are used."""
        layout = self.config.pool_layout(dtype)
        shape = layout.num_planes(self.place), layout.cell.slots_per_plane(num_slots), layout.cell.size
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.backend.device)[:, :num_slots]

    def memories(self, pool: Tensor) -> list[MixerMemory]:
        """Each block's part of the pool."""
        extents = PoolLayout(self.config.decoder, pool.itemsize).extents(self.place)
        return [block.mixer.memory(pool, *extent) for block, extent in zip(self.blocks, extents, strict=True)]

    def plan(self, batch: Batch) -> Plan:
        return self.backend.plan(batch, *self._heads)

    def forward(
        self,
        tokens: Tensor,
        rope_tables: dict[Rope, RopeTables],
        memories: Sequence[MixerMemory],
        plan: Plan,
        keep: Tensor | None,
        kept_batch: Batch | None = None,
        features: ImageFeatures | None = None,
    ) -> Tensor:
        """Add `tokens` to what each block keeps, and return the final states at `keep` (None: at all).

        If the model `ends_with_readers`, those attend for the kept tokens alone, which `kept_batch` must describe.
        Only the last stage of a pipeline has final states. The others return none.
        """
        step = Pass(self.backend, plan, rope_tables, self._stage, self._inputs(tokens, features))
        residual = self._first_states(tokens, features)
        update = None
        for block, memory in zip(self.blocks, memories, strict=True):
            mixed = block.mix(step, residual, update, memory)
            if keep is not None and self.place.is_last and block is self._last_writer:
                # The other tokens were needed only for what the pool keeps, and the last of that is now written.
                residual = residual[keep]
                mixed = mixed[keep]
                if not len(keep):
                    return residual
                if step.inputs:
                    step = replace(step, inputs=Inputs(*(each[keep] for each in step.inputs)))
                if self.ends_with_readers:
                    assert kept_batch
                    step = replace(step, plan=self.plan(kept_batch))  # only now, as it ends the plan before it
            update = block.finish(step, residual, mixed)

        if self._final_norm:
            return self._final_norm.enter(step, residual, update)
        assert self._pipeline
        self._pipeline.pass_on(residual if update is None else residual + update)
        return residual[:0]

    def logits(self, states: Tensor) -> Tensor:
        return self.vocabulary.logits(self.backend, self._stage, states)

    def _embed(self, tokens: Tensor, features: ImageFeatures | None) -> Tensor:
        """Features come as the first layer needs them, so the embedding's scale is not for them."""
        states = self.vocabulary.embed(self.backend, self._stage, tokens)
        if features:
            states[features.tokens] = features.values.to(states.dtype)
        return states

    def _inputs(self, tokens: Tensor, features: ImageFeatures | None) -> Inputs | None:
        """They are looked up apart from the first states, which the blocks overwrite, and anew in each stage."""
        if not self._has_layer_inputs:
            return None
        return Inputs(tokens, self._embed(tokens, features))

    def _first_states(self, tokens: Tensor, features: ImageFeatures | None) -> Tensor:
        if self.place.is_first:
            return self._embed(tokens, features)
        assert self._pipeline
        states = tokens.new_empty(len(tokens), self.config.hidden_size, dtype=self.backend.activation_dtype)
        return self._pipeline.take_over(states)
