"""Whether a model sees images, and which tokens stand for one. This reads only a file's header, never its pixels."""

from pathlib import Path
from typing import NamedTuple, Protocol

from runtime.config import Config


class Measured(NamedTuple):
    digest: bytes  # 32 bytes, of the file and of all that decides how it is processed
    text: str  # control strings and the text between them. It starts and ends with a control string
    num_features: int  # how often the feature token is in `text`
    grid: tuple[int, int] | None  # as in `PromptImage`


class Sight(Protocol):
    placeholder: str  # what the chat template writes for one image, and `Measured.text` replaces
    margin: str  # plain text that goes before and after `Measured.text`
    feature_id: int  # the token in whose place the model gets a feature
    block_tokens: int  # as `Limits.image_block_tokens`

    def measure(self, data: bytes, name: str) -> Measured:
        """Raises `InvalidRequestError`, with `name` first, for a file that is no image or is over a limit."""


class Blindness(NamedTuple):
    reason: str  # why images are not seen, and the fix if there is one. Empty for a model that reads only text


def find_sight(config: Config, folder: Path) -> Sight | Blindness:
    return Blindness("")
