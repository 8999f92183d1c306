"""Checks the keywords of `Engine`, as the command line checks its flags."""

import dataclasses
import os
from typing import Any, Literal, get_args, get_origin

import msgspec
import numpy as np

from runtime.config import Config
from runtime.errors import ConfigError, suggest


def to_config(flags: dict[str, Any]) -> Config:
    types = {field.name: field.type for field in dataclasses.fields(Config)}
    values = {}
    for keyword, value in flags.items():
        name = f"{keyword}_path" if keyword in ("model", "tokenizer") else keyword
        if name not in types:
            raise ConfigError(f"Engine has no keyword {name!r}{suggest(name, types) or '; see radixserve --help'}")
        if name == "log_level" and isinstance(value, str):
            value = value.lower()
        values[name] = _convert(name, value, types[name])
    return Config(**values)


def _convert(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.generic):
        value = value.item()
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        if get_origin(kind) is Literal:
            raise ConfigError(f"{name}: {value!r} is not one of {', '.join(get_args(kind))}") from None
        raise ConfigError(f"{name}: {error}") from None
