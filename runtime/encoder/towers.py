"""Each family's vision tower and projector, put together from the parts in `transformers`, with no language model.

A tower's parts have the names that they have in the whole model, so that a checkpoint's tensors can be found.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel


class Tower(nn.Module, ABC):
    renamed: ClassVar[Mapping[str, str]] = {}  # the starts of names in published checkpoints, and what they are here

    @abstractmethod
    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """From the image processor's output for one image to its features, [count, the language model's width]."""


def _vision_model(config: Any) -> Any:
    # Eager attention would hold the scores of all pairs of patches, which is many gigabytes for a large image.
    return AutoModel.from_config(config.vision_config, attn_implementation="sdpa", dtype=torch.float32)


class _Idefics3(Tower):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__()
        self.vision_model = _vision_model(config)
        self.connector = Idefics3Connector(config)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        (tiles,) = inputs["pixel_values"]
        # Tiles do not see each other, and one at a time they need a fraction of the memory.
        patches = (self.vision_model(tile[None]).last_hidden_state for tile in tiles.to(self.vision_model.dtype))
        return torch.cat([self.connector(each)[0] for each in patches])


class _Qwen(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.visual = _vision_model(config)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.visual(
            inputs["pixel_values"].to(self.visual.dtype), grid_thw=inputs["image_grid_thw"]
        ).pooler_output


class _Gemma3(Tower):
    renamed: ClassVar = {"vision_tower.vision_model.": "vision_tower."}

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__()
        self.vision_tower = _vision_model(config)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        patches = self.vision_tower(inputs["pixel_values"]).last_hidden_state
        return self.multi_modal_projector(patches).flatten(end_dim=1)


class _Gemma4(Tower):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__()
        self.vision_tower = _vision_model(config)
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        pooled = self.vision_tower(inputs["pixel_values"], inputs["image_position_ids"]).last_hidden_state
        return self.embed_vision(pooled)


class _Gemma4Unified(Tower):
    renamed: ClassVar = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
    }

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        super().__init__()
        self.embed_vision = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        positions = inputs["image_position_ids"]
        is_padding = (positions == -1).all(-1)
        return self.embed_vision(inputs["pixel_values"], positions).pooler_output[~is_padding]


TOWERS: dict[str, type[Tower]] = {
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4Unified,
    "idefics3": _Idefics3,
    "qwen3_5": _Qwen,
    "qwen3_5_moe": _Qwen,
    "smolvlm": _Idefics3,
}
