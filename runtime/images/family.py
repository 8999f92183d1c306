"""What each file in `families` tells of its models."""

from typing import NamedTuple, Protocol

from runtime.images.settings import Settings

TOWER_DECIDES = "the model's image encoder was built for another"


class Expansion(NamedTuple):
    """What takes the place of an image's placeholder."""

    text: str  # control strings and the text between them. It starts and ends with a control string
    num_features: int  # how often the feature token is in `text`
    grid: tuple[int, int] | None = None  # the features' rows and columns, for a model whose positions follow them


class Family(Protocol):
    """It is built from a config.json and the sources of the settings, and refuses settings that it does not model."""

    placeholder: str  # what the chat template writes for one image
    margin: str  # plain text that goes before and after the expansion
    feature: str  # the control string in whose place the model gets a feature of the image
    feature_id: int  # its token
    frame: tuple[str, ...]  # the other control strings that every expansion has
    block_tokens: int  # the most tokens of one image, if attention runs both ways inside it; else 0
    processor_class: str  # the image processor in `transformers` whose sizes `expand` gives
    max_aspect_ratio: float

    @property
    def settings(self) -> Settings: ...

    def expand(self, width: int, height: int) -> Expansion:
        """What the processor of `transformers` puts in place of the placeholder, for an upright picture."""
