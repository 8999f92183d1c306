"""A block: a mixer, which lets tokens see each other, and then a feed-forward part, which works on each alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from runtime.model.layers.attention import Attention, LoadedAttention
from runtime.model.layers.base import Loader, Pass
from runtime.model.layers.branch import Branch, LoadedBranch
from runtime.model.layers.delta import GatedDelta, LoadedGatedDelta
from runtime.model.layers.experts import Experts, LoadedExperts
from runtime.model.layers.mlp import LoadedMlp, Mlp

if TYPE_CHECKING:
    from torch import Tensor

Mixer: TypeAlias = Attention | GatedDelta
MixerMemory: TypeAlias = Any  # a mixer's part of the pool, in the form that its own `memory` gives it


@dataclass(frozen=True, kw_only=True)
class Block:
    mixer: Mixer
    mixer_branch: Branch
    feed_forward: Mlp | Experts
    feed_forward_branch: Branch

    def load(self, loader: Loader, name: str) -> LoadedBlock:
        return LoadedBlock(
            mixer=self.mixer.load(loader, f"{name}.{self.mixer.name}"),
            mixer_branch=self.mixer_branch.load(loader, name),
            feed_forward=self.feed_forward.load(loader, f"{name}.mlp"),
            feed_forward_branch=self.feed_forward_branch.load(loader, name),
        )


@dataclass(frozen=True, slots=True)
class LoadedBlock:
    mixer: LoadedAttention | LoadedGatedDelta
    mixer_branch: LoadedBranch
    feed_forward: LoadedMlp | LoadedExperts
    feed_forward_branch: LoadedBranch

    def mix(self, step: Pass, residual: Tensor, update: Tensor | None, memory: MixerMemory) -> Tensor:
        """The part that needs all of the step's tokens, and that writes to the pool."""
        x = self.mixer_branch.enter(step, residual, update)
        return self.mixer.mix(step, x, memory)

    def finish(self, step: Pass, residual: Tensor, mixed: Tensor) -> Tensor:
        """The rest, which may run on some of the tokens only. It returns the block's last update."""
        update = self.mixer_branch.leave(step, self.mixer.project(step, mixed))
        x = self.feed_forward_branch.enter(step, residual, update)
        return self.feed_forward_branch.leave(step, self.feed_forward.forward(step, x))
