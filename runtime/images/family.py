"""What each file in `families` tells of its models."""

from typing import NamedTuple, Protocol

from runtime.images.settings import Settings

TOWER_DECIDES = "the model's image encoder was built for another"


class Expansion(NamedTuple):
    """As in `Measured`."""

    text: str
    num_features: int
    grid: tuple[int, int] | None = None


class Family(Protocol):
    """It is built from a config.json and the sources of the settings, and refuses settings that it does not model."""

    placeholder: str  # this and the next three are as in `Sight`
    margin: str
    feature_id: int
    block_tokens: int
    feature: str  # the control string of `feature_id`
    frame: tuple[str, ...]  # the other control strings that every expansion has
    processor_class: str
    max_aspect_ratio: float

    @property
    def settings(self) -> Settings: ...

    def expand(self, width: int, height: int) -> Expansion:
        """What the processor of `transformers` puts in place of the placeholder, for an upright picture."""
