"""Gemma 4: a picture is scaled, in its own shape, to the largest grid that a budget of features allows."""

import math
from typing import Literal

from msgspec.structs import replace

from runtime.checkpoint.keys import Count, Keys
from runtime.images.family import TOWER_DECIDES, Expansion
from runtime.images.settings import Deviation, Mean, Settings, Sources, expect

_START = "<|image>"
_FEATURE = "<|image|>"
_END = "<image|>"


class _Settings(Settings, frozen=True, kw_only=True):
    do_normalize: bool = False
    image_mean: Mean = (0.0, 0.0, 0.0)
    image_std: Deviation = (1.0, 1.0, 1.0)
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4:
    placeholder = _FEATURE
    margin = ""
    feature = _FEATURE
    frame: tuple[str, ...] = (_START, _END)
    processor_class = "Gemma4ImageProcessorPil"
    max_aspect_ratio = math.inf

    def __init__(self, keys: Keys, sources: Sources) -> None:
        self.feature_id = keys.get("image_token_id", int, 258880)
        self.settings = settings = sources.read(_Settings)
        tower = keys.section("vision_config")
        pooling = tower.count("pooling_kernel_size", 3)
        expect("patch_size", settings.patch_size, tower.count("patch_size", 16), TOWER_DECIDES)
        expect("pooling_kernel_size", settings.pooling_kernel_size, pooling, TOWER_DECIDES)
        self._cell = settings.patch_size * pooling

        text = keys.section("text_config")
        if keys.get("model_type", str) == "gemma4_unified":
            text.add_defaults({"use_bidirectional_attention": "vision"})
            # Its own processor needs torchvision. That one joins each cell's patches into one, and so does this.
            self.settings = replace(settings, patch_size=self._cell, pooling_kernel_size=1)
        sees_ahead = text.get("use_bidirectional_attention", str | bool, None) == "vision"
        self.block_tokens = settings.max_soft_tokens + len(self.frame) if sees_ahead else 0

    def expand(self, width: int, height: int) -> Expansion:
        budget = self.settings.max_soft_tokens
        scale = math.sqrt(budget * self._cell**2 / (height * width))
        rows, columns = int(scale * height / self._cell), int(scale * width / self._cell)
        num_features = rows * columns
        if not num_features:  # it is too thin for a row or a column, and is stretched to one
            num_features = min(max(width, height) // min(width, height), budget)
        return Expansion(_START + _FEATURE * num_features + _END, num_features)
