"""Reads the server's flags, for the commands that take them all: `serve` and `inspect`."""

import dataclasses
import re
from itertools import pairwise
from typing import Annotated, TypeVar

import tyro

from runtime.config import DEFAULT_MODEL, Config
from runtime.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerFlags(Config):
    model: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """The same as --model-path."""

    def config(self) -> Config:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Config)}
        if self.model is not None:
            if self.model_path not in (DEFAULT_MODEL, self.model):
                raise ConfigError(f"two models are named, {self.model} and {self.model_path}; give only one")
            values["model_path"] = self.model
        return Config(**values)


F = TypeVar("F", bound=ServerFlags)


def parse(kind: type[F], args: list[str], *, prog: str, description: str) -> F:
    return tyro.cli(
        kind,
        prog=prog,
        description=description,
        args=[_respell(before, arg) for before, arg in pairwise(["", *args])],
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def at_revision(model: str | None, revision: str | None) -> str | None:
    """For commands that need no weights: the folder of that revision stands in for the name."""
    if revision is None:
        return model
    if model is None:
        raise ConfigError("--revision needs --model")

    from runtime.checkpoint.hub import find_folder

    return str(find_folder(model, with_weights=False, revision=revision))


def _respell(before: str, arg: str) -> str:
    """Other servers have `--model` and `--tokenizer`, and levels in capitals."""
    if re.fullmatch(r"--log[-_]level", before) or re.match(r"--log[-_]level=", arg):
        return arg.lower()
    return re.sub(r"^--(model|tokenizer)(?=$|=)", r"--\1-path", arg)
