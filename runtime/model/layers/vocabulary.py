"""The two ends of a model: the embedding, from token ids to states, and the head, from states to logits.

Both are split over ranks by token id. Every rank holds the same number of ids, so the last may hold some padding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from radix_kernels.interface import Backend, Matrix
from runtime.model.layers.base import Loader, Weight
from runtime.model.place import Ranks

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    hidden_size: int
    tied: bool | None  # the head is the embedding; None if the config does not say, and the checkpoint decides
    embedding_scale: float = 1.0
    rounds_scale: bool = False  # to the activations' type, as `transformers` does for Gemma: 53.07 becomes 53
    logit_scale: float = 1.0
    logit_cap: float | None = None
    pad_id: int = 0  # is looked up where the model gets an image's feature. Only per-layer inputs depend on it

    def load(self, loader: Loader, *, embeds: bool) -> LoadedVocabulary:
        """In a pipeline, only a stage that `embeds` has the embedding, and only the last has the head."""
        place = loader.place
        num_ids = math.ceil(self.size / place.tp_size)
        ids = range(place.part * num_ids, (place.part + 1) * num_ids)
        embedding_weight = Weight(EMBEDDING, (self.size, self.hidden_size), ids)
        head_weight = Weight(HEAD, embedding_weight.shape, ids)

        embedding = loader.matrix(embedding_weight) if embeds else None
        if not place.is_last:
            head = None
        elif not self._shares_weights(loader, head_weight, embedding_weight):
            head = loader.matrix(head_weight)
        elif embeds:
            head = embedding
        else:
            head = loader.matrix(embedding_weight)
        scale = loader.rounded(self.embedding_scale) if self.rounds_scale else self.embedding_scale
        return LoadedVocabulary(self, ids, embedding, scale, head)

    def _shares_weights(self, loader: Loader, head: Weight, embedding: Weight) -> bool:
        """Some tied checkpoints store a head all the same. If it differs, it is used, as in `transformers`."""
        if self.tied is None:
            return loader.has(head.name) is False
        return self.tied and (not loader.has(head.name) or loader.is_copy(head, embedding))


@dataclass(frozen=True, slots=True)
class LoadedVocabulary:
    spec: Vocabulary
    ids: range
    embedding: Matrix
    embedding_scale: float
    head: Matrix

    def embed(self, ops: Backend, ranks: Ranks | None, tokens: Tensor) -> Tensor:
        if ranks is None:
            states = ops.embed(self.embedding, tokens)
        else:  # each rank looks up its own ids, and gives zeros for the others
            foreign = (tokens < self.ids.start) | (tokens >= self.ids.stop)
            states = ops.embed(self.embedding, (tokens - self.ids.start).masked_fill_(foreign, 0))
            states = ranks.sum(states.masked_fill_(foreign[:, None], 0))
        if self.embedding_scale != 1:
            ops.scale(states, self.embedding_scale)
        return states

    def logits(self, ops: Backend, ranks: Ranks | None, states: Tensor) -> Tensor:
        logits = ops.linear(states, self.head)
        if self.spec.logit_scale != 1:
            ops.scale(logits, self.spec.logit_scale)
        if self.spec.logit_cap:
            ops.soft_cap(logits, self.spec.logit_cap)
        if ranks:
            logits = ranks.join(logits)[:, : self.spec.size].contiguous()
        return logits
