"""Qwen3.5 and later: a grid of features in the picture's own shape, with its area kept between two bounds."""

import math

from msgspec import Struct

from runtime.checkpoint.keys import Count, Keys
from runtime.images.family import TOWER_DECIDES, Expansion
from runtime.images.settings import Deviation, Mean, Settings, Sources, Values, expect

_START = "<|vision_start|>"
_FEATURE = "<|image_pad|>"
_END = "<|vision_end|>"
_OLDER_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class _Areas(Struct, frozen=True, forbid_unknown_fields=True):
    """Despite their names, these count pixels."""

    shortest_edge: Count
    longest_edge: Count


class _Settings(Settings, frozen=True, kw_only=True):
    image_mean: Mean = (0.48145466, 0.4578275, 0.40821073)
    image_std: Deviation = (0.26862954, 0.26130258, 0.27577711)
    size: _Areas = _Areas(3136, 1003520)
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    merge_size: Count = 2


class Qwen:
    placeholder = _START + _FEATURE + _END
    margin = ""
    block_tokens = 0
    feature = _FEATURE
    frame: tuple[str, ...] = (_START, _END)
    processor_class = "Qwen2VLImageProcessorPil"
    max_aspect_ratio = 200.0

    def __init__(self, keys: Keys, sources: Sources) -> None:
        self.feature_id = keys.get("image_token_id", int, 248056)
        self.settings = settings = sources.read(_Settings, _lay_over)
        tower = keys.section("vision_config")
        frames = tower.count("temporal_patch_size", 2)
        expect("patch_size", settings.patch_size, tower.count("patch_size", 16), TOWER_DECIDES)
        expect("merge_size", settings.merge_size, tower.count("spatial_merge_size", 2), TOWER_DECIDES)
        expect("temporal_patch_size", settings.temporal_patch_size, frames, TOWER_DECIDES)

    def expand(self, width: int, height: int) -> Expansion:
        rows, columns = self._grid(width, height)
        return Expansion(_START + _FEATURE * (rows * columns) + _END, rows * columns, (rows, columns))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        cell = self.settings.patch_size * self.settings.merge_size
        bounds = self.settings.size
        rows, columns = round(height / cell), round(width / cell)
        area = rows * columns * cell**2
        if area > bounds.longest_edge:
            shrink = math.sqrt(height * width / bounds.longest_edge)
            return max(1, int(height / shrink / cell)), max(1, int(width / shrink / cell))
        if area < bounds.shortest_edge:
            grow = math.sqrt(bounds.shortest_edge / (height * width))
            return math.ceil(height * grow / cell), math.ceil(width * grow / cell)
        return rows, columns


def _lay_over(below: Values, above: Values) -> Values:
    """Each bound can be set alone, and under its older name, which wins within one source."""
    values = below | above
    if isinstance(below["size"], dict) and isinstance(values["size"], dict):
        size = below["size"] | values["size"] | {old: values.pop(old) for old in _OLDER_NAMES if old in values}
        renamed = {new: size.pop(old) for old, new in _OLDER_NAMES.items() if old in size}
        values["size"] = size | renamed
    return values
