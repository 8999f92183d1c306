"""What keeps a model that was trained to see from seeing here. Each check raises a `ConfigError` with the fix."""

import re
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from runtime.checkpoint.files import is_present, missing_weight_files, tensor_headers
from runtime.errors import ConfigError
from runtime.images.family import Family

_TOWER_TENSOR = re.compile(
    r"(model\.)?(vision_model|connector|visual|vision_tower|multi_modal_projector|embed_vision|vision_embedder)\."
)
_FLOATS = ("F32", "F16", "BF16")


class _AddedToken(Struct):
    id: int
    content: str


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


def check_extra() -> None:
    """The `vision` extra's packages are only looked for, because importing them takes seconds."""
    if missing := [name for name in ("PIL", "transformers") if find_spec(name) is None]:
        raise ConfigError(f"images need {' and '.join(missing)}; run pip install 'radixserve[vision]'")


def check_tower(folder: Path) -> None:
    if missing_weight_files(folder):  # only tokens are counted, or the loader will say so
        return
    tower = {name: header for name, header in tensor_headers(folder).items() if _TOWER_TENSOR.match(name)}
    if not tower:
        raise ConfigError("the checkpoint has no weights for its image encoder; use one that has them")
    for name, header in tower.items():
        if header.dtype not in _FLOATS and not name.endswith("position_ids"):
            raise ConfigError(
                f"the checkpoint's image encoder is quantized ({name} is {header.dtype}); "
                "use a checkpoint in which only the language model is"
            )


def check_control_strings(tokenizer_folder: Path, family: Family) -> None:
    path = tokenizer_folder / "tokenizer.json"
    if not is_present(path):  # dummy weights need none
        return
    try:
        added = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile).added_tokens
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path} ({error}); download it again") from None
    ids = {token.content: token.id for token in added}
    for string in (family.feature, *family.frame):
        if string not in ids:
            raise ConfigError(f"the tokenizer lacks {string}, which images need; use the model's original tokenizer")
    if ids[family.feature] != family.feature_id:
        raise ConfigError(
            f"the tokenizer gives {family.feature} the id {ids[family.feature]}, and config.json {family.feature_id}; "
            "use the model's original tokenizer and config"
        )
