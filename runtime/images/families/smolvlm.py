"""SmolVLM and Idefics3: square tiles with their rows and columns named, and then the whole picture as one tile."""

import math

from msgspec import Struct

from runtime.checkpoint.keys import Count, Keys
from runtime.errors import ConfigError
from runtime.images.family import Expansion
from runtime.images.settings import FLAG, LANCZOS, Filter, Settings, Sources

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # the processor's own limit, whatever its settings


class _Edge(Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Count


class _Settings(Settings, frozen=True, kw_only=True):
    resample: Filter = LANCZOS
    size: _Edge = _Edge(1456)  # of the picture before it is cut
    max_image_size: _Edge = _Edge(364)  # of a tile
    do_image_splitting: bool = True
    do_pad: bool = True


class SmolVlm:
    placeholder = "<image>"
    margin = ""
    block_tokens = 0
    feature = "<image>"
    frame: tuple[str, ...] = (_AROUND,)  # older tokenizers spell the tiles' names as text
    processor_class = "Idefics3ImageProcessorPil"
    max_aspect_ratio = math.inf

    def __init__(self, keys: Keys, sources: Sources) -> None:
        self.feature_id = keys.get("image_token_id", int, 128257)
        self.settings = sources.read(_Settings)
        self._tile = self.settings.max_image_size.longest_edge
        feature_edge = keys.section("vision_config").count("patch_size", 32) * keys.count("scale_factor", 2)
        if self._tile % feature_edge:
            raise ConfigError(
                f"the image processor's max_image_size must be a multiple of {feature_edge} pixels, "
                f"not {self._tile}; set it with {FLAG}"
            )
        self._tile_features = (self._tile // feature_edge) ** 2

    def expand(self, width: int, height: int) -> Expansion:
        rows, columns = self._tiles(width, height)
        features = self.feature * self._tile_features
        whole = f"{_AROUND}<global-img>{features}{_AROUND}"
        if rows * columns == 1:
            return Expansion(whole, self._tile_features)
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column}>{features}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return Expansion("\n".join([*lines, "", whole]), (rows * columns + 1) * self._tile_features)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns."""
        if not self.settings.do_image_splitting:
            return 1, 1
        width, height = _with_longest_edge(width, height, self.settings.size.longest_edge, multiple=2)
        if max(width, height) > _LONGEST_EDGE:
            width, height = _with_longest_edge(width, height, _LONGEST_EDGE)
        whole_tiles = math.ceil(max(width, height) / self._tile) * self._tile
        width, height = _with_longest_edge(width, height, whole_tiles)
        return math.ceil(height / self._tile), math.ceil(width / self._tile)


def _with_longest_edge(width: int, height: int, edge: int, multiple: int = 1) -> tuple[int, int]:
    """The other edge keeps the shape. It loses its fraction, and then grows to a multiple."""
    ratio = width / height
    is_wide = width >= height
    other = int(edge / ratio if is_wide else edge * ratio)
    other = max(1, other + -other % multiple)
    return (edge, other) if is_wide else (other, edge)
