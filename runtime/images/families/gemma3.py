"""Gemma 3: every picture is squeezed into one square, and gives the same number of features."""

import math

from msgspec import Struct

from runtime.checkpoint.keys import Count, Keys
from runtime.images.family import TOWER_DECIDES, Expansion
from runtime.images.settings import BILINEAR, Filter, Settings, Sources, expect

_START = "<start_of_image>"
_END = "<end_of_image>"


class _Size(Struct, frozen=True, forbid_unknown_fields=True):
    height: Count
    width: Count


class _Settings(Settings, frozen=True, kw_only=True):
    resample: Filter = BILINEAR
    size: _Size = _Size(224, 224)
    do_pan_and_scan: bool = False


class Gemma3:
    placeholder = _START
    margin = "\n\n"
    feature = "<image_soft_token>"
    frame: tuple[str, ...] = (_START, _END)
    processor_class = "Gemma3ImageProcessorPil"
    max_aspect_ratio = math.inf

    def __init__(self, keys: Keys, sources: Sources) -> None:
        self.feature_id = keys.get(keys.spelling("image_token_id", "image_token_index"), int, 262144)
        self.settings = sources.read(_Settings)
        edge = keys.section("vision_config").count("image_size", 224)
        expect("size", self.settings.size, _Size(edge, edge), TOWER_DECIDES)
        expect("do_pan_and_scan", self.settings.do_pan_and_scan, False, "it makes several images of one")
        self._num_features = keys.count("mm_tokens_per_image", 256)
        self.block_tokens = self._num_features + len(self.frame)

    def expand(self, width: int, height: int) -> Expansion:
        return Expansion(_START + self.feature * self._num_features + _END, self._num_features)
