"""Whether a model sees images, and which tokens stand for one. This reads only a file's header, never its pixels."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from radix.image_keys import HASH_TOKENS
from runtime.checkpoint.files import read_json
from runtime.checkpoint.gguf.index import is_derived
from runtime.checkpoint.hub import find_tokenizer
from runtime.checkpoint.keys import Keys
from runtime.config import Config
from runtime.errors import ConfigError, InvalidRequestError
from runtime.images import obstacles
from runtime.images.families.gemma3 import Gemma3
from runtime.images.families.gemma4 import Gemma4
from runtime.images.families.qwen3_5 import Qwen
from runtime.images.families.smolvlm import SmolVlm
from runtime.images.family import Family
from runtime.images.header import read_header
from runtime.images.pixels import DECODING_VERSION
from runtime.images.settings import Sources, Values, parse_overrides, read_stored

_FAMILIES: dict[str, Callable[[Keys, Sources], Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4,
    "idefics3": SmolVlm,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "smolvlm": SmolVlm,
}
_TEXT_ONLY_GEMMA3_WIDTHS = 640, 1152  # Gemma 3 270M and 1B
_FRAME_TOKENS = 2  # no family has fewer around its features


class Measured(NamedTuple):
    digest: bytes  # 32 bytes, of the file and of all that decides how it is processed
    text: str  # this and the rest are as in `Expansion`
    num_features: int
    grid: tuple[int, int] | None


class Sight:
    """How one model turns an image into tokens. The attributes are as in `Family`."""

    def __init__(self, model_type: str, family: Family) -> None:
        self.placeholder = family.placeholder
        self.margin = family.margin
        self.feature_id = family.feature_id
        self.block_tokens = family.block_tokens
        self.processor_class = family.processor_class
        self.processor_settings: dict[str, Any] = json.loads(msgspec.json.encode(family.settings))  # its keywords
        self._family = family
        self._processing = json.dumps([DECODING_VERSION, model_type, self.processor_settings], sort_keys=True).encode()

    def measure(self, data: bytes, name: str) -> Measured:
        """Raises `InvalidRequestError`, with `name` first, for a file that is no image or is over a limit."""
        width, height = read_header(data, name).size
        ratio = self._family.max_aspect_ratio
        if max(width, height) / min(width, height) > ratio:
            raise InvalidRequestError(
                f"{name} is {width}x{height} pixels, and this model takes no image with one side over {ratio:g} times "
                "the other; crop it or pad it"
            )
        expansion = self._family.expand(width, height)
        if expansion.num_features + _FRAME_TOKENS < HASH_TOKENS:
            raise InvalidRequestError(
                f"{name} is {width}x{height} pixels, which is too small with this server's image settings; scale it up"
            )
        return Measured(_digest(self._processing, data), *expansion)


class Blindness(NamedTuple):
    """In place of a `Sight`, for a model that sees no images here."""

    reason: str  # why images are not seen, and the fix if there is one. Empty for a model that reads only text


def find_sight(config: Config, folder: Path) -> Sight | Blindness:
    """A model whose vision tower cannot be used still serves text. With --mm-processor-kwargs, that is an error."""
    overrides = parse_overrides(config.mm_processor_kwargs)
    keys = Keys(read_json(folder / "config.json"))
    model_type = keys.get("model_type", str, "")
    if is_derived(folder) and _was_trained_to_see(model_type, keys):
        reason = "a GGUF file holds only the language model; for images, use a safetensors checkpoint"
        if overrides and not config.language_model_only:
            raise ConfigError(reason)
        return Blindness(reason)
    if keys.get("vision_config", Any, None) is None:
        return Blindness("")
    if config.language_model_only:
        return Blindness("the server was started with --language-model-only; start it without")
    try:
        return _open_sight(config, folder, model_type, keys, overrides)
    except ConfigError as obstacle:
        if overrides:  # whoever sets these wants images
            raise
        return Blindness(str(obstacle))


def _was_trained_to_see(model_type: str, keys: Keys) -> bool:
    """For a GGUF file, which does not say whether its model was published with a vision tower."""
    if model_type == "gemma3_text":
        return keys.get("hidden_size", int, 0) not in _TEXT_ONLY_GEMMA3_WIDTHS
    return model_type.removesuffix("_text") in _FAMILIES


def _open_sight(config: Config, folder: Path, model_type: str, keys: Keys, overrides: Values) -> Sight:
    if model_type not in _FAMILIES:
        raise ConfigError(
            f"the image encoder of {model_type} is not supported; for images use SmolVLM, Qwen3.5, Gemma 3 or Gemma 4"
        )
    if config.load_format != "dummy":
        obstacles.check_tower(folder)
    stored = read_stored(folder)
    if stored is None:
        raise ConfigError("the checkpoint has no preprocessor_config.json; copy in that of the original model")
    family = _FAMILIES[model_type](keys, Sources(stored, overrides))
    obstacles.check_control_strings(find_tokenizer(config.tokenizer_path) if config.tokenizer_path else folder, family)
    obstacles.check_extra()  # last, so that nobody installs it in vain
    return Sight(model_type, family)


def _digest(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()
