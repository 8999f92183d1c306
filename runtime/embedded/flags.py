"""Keywords of `Engine`, checked as the command line checks its flags."""

import dataclasses
import os
from typing import Any, Literal, get_args, get_origin

import msgspec
import numpy as np

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.http.tenants import suggest


def to_config(flags: dict[str, Any]) -> Config:
    types = {field.name: field.type for field in dataclasses.fields(Config)}
    values = {}
    for keyword, value in flags.items():
        name = "model_path" if keyword == "model" else keyword
        if name not in types:
            raise ConfigError(f"Engine has no keyword {name!r}{suggest(name, types) or '; see radixserve --help'}")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            values[name] = msgspec.convert(value.item() if isinstance(value, np.generic) else value, types[name])
        except msgspec.ValidationError as error:
            is_choice = get_origin(types[name]) is Literal
            problem = f"{value!r} is not one of {', '.join(get_args(types[name]))}" if is_choice else error
            raise ConfigError(f"{name}: {problem}") from None
    return Config(**values)
