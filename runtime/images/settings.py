"""The settings of a model's image processor: the checkpoint's own, with those of --mm-processor-kwargs over them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from runtime.checkpoint.files import is_present, read_json, read_optional_json
from runtime.checkpoint.keys import Positive
from runtime.errors import ConfigError, suggest

FLAG = "--mm-processor-kwargs"

Values: TypeAlias = dict[str, Any]
Filter: TypeAlias = Annotated[int, Meta(ge=0, le=5)]  # as Pillow numbers its resampling filters
Mean: TypeAlias = tuple[float, float, float]
Deviation: TypeAlias = tuple[Positive, Positive, Positive]

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3


class Settings(Struct, frozen=True, kw_only=True):
    """What every processor takes. A family adds its own, and has the defaults of its class in `transformers`."""

    do_convert_rgb: bool = True
    do_resize: bool = True
    resample: Filter = BICUBIC
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Mean = (0.5, 0.5, 0.5)
    image_std: Deviation = (0.5, 0.5, 0.5)


S = TypeVar("S", bound=Settings)


class Sources(NamedTuple):
    stored: Values
    overrides: Values

    def read(self, kind: type[S], respell: Callable[[Values, Values], Values] = dict.__or__) -> S:
        """`respell` lays one source's values over those so far, for a family that has two names for a setting."""
        defaults = msgspec.to_builtins(kind())
        stored = respell(defaults, _without_nulls(self.stored))
        known = {key: stored[key] for key in defaults}  # files also hold what only other classes read
        values = respell(known, _without_nulls(self.overrides))
        for key in values:
            if key not in defaults:
                hint = suggest(key, defaults) or f"; it takes {', '.join(sorted(defaults))}"
                raise ConfigError(f"{FLAG} has {key!r}, which is no setting of this model's image processor{hint}")
        try:
            settings = msgspec.convert(values, kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"a setting of the image processor is not valid ({error}); set it with {FLAG}") from None
        expect("do_resize", settings.do_resize, True, "only images of some sizes would fit the model")
        return settings


def expect(key: str, value: object, needed: object, why: str) -> None:
    if value != needed:
        raise ConfigError(
            f"the image processor's {key} = {_json(value)} is not supported, as {why}; "
            f"use {FLAG} '{_json({key: needed})}'"
        )


def read_stored(folder: Path) -> Values | None:
    """From the file that `transformers` would take. None if there is none."""
    section = read_optional_json(folder / "processor_config.json").get("image_processor")
    if isinstance(section, dict):
        return section
    path = folder / "preprocessor_config.json"
    return read_json(path) if is_present(path) else None


def parse_overrides(text: str | None) -> Values:
    try:
        values = msgspec.json.decode(text or "{}")
    except msgspec.DecodeError:
        values = None
    if not isinstance(values, dict):
        raise ConfigError(f"""{FLAG} must be a JSON object, like '{{"do_image_splitting": false}}', not {text}""")
    return values


def _without_nulls(values: Values) -> Values:
    """To `transformers`, a switch that is null is off. Other nulls are settings left out, also inside a size."""
    kept: Values = {}
    for key, value in values.items():
        if value is not None:
            kept[key] = _without_nulls(value) if isinstance(value, dict) else value
        elif key.startswith("do_"):
            kept[key] = False
    return kept


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value))
