"""The model families. Each is one file, named after its `model_type`, and is found without being listed anywhere.

A file defines what `Family` lists, mostly with the builders in `standard`. `llama.py` is the plainest example.
"""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol, cast

from runtime.checkpoint.keys import Keys, unsupported
from runtime.model.decoder import Decoder


class Family(Protocol):
    """What a family's file defines."""

    ARCHITECTURE: str  # the class in `transformers`
    DEFAULTS: dict[str, Any]  # what that class takes for a key that config.json leaves out

    def describe(self, keys: Keys) -> Decoder:
        """The model that a config.json stands for. A key that it does not read is refused or reported: see `Keys`."""


def model_types() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]


def find(model_type: str, architectures: Sequence[str]) -> Family:
    """The family of this type. If the config names classes, the family's must be among them."""
    if model_type in model_types():
        family = _import(model_type)
        if not architectures or family.ARCHITECTURE in architectures:
            return family
    stated = ", ".join(architectures) or "(none stated)"
    known = ", ".join(_import(name).ARCHITECTURE for name in model_types())
    raise unsupported(f"the architecture {stated} with the model_type {model_type!r}", known)


def describe(family: Family, keys: Keys) -> Decoder:
    keys.add_defaults(family.DEFAULTS)
    return family.describe(keys)


def _import(model_type: str) -> Family:
    return cast(Family, import_module(f"{__name__}.{model_type}"))
