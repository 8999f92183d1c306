"""Joins the headers of a model's GGUF files, and refuses parts that do not belong together."""

from collections.abc import Sequence
from pathlib import Path

from runtime.checkpoint.gguf.reader import Header, damaged, read_part
from runtime.errors import ConfigError


def read_header(paths: Sequence[Path]) -> Header:
    parts = [read_part(path, number) for number, path in enumerate(paths)]
    _check_split(paths, parts)
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    num_listed = sum(len(part.tensors) for part in parts)
    if not len(tensors) == num_listed == parts[0].metadata.get("split.tensors.count", num_listed):
        raise ConfigError(f"the parts of {paths[0]} do not belong together; download them all again")
    rope_factors = {name: values for part in parts for name, values in part.rope_factors.items()}
    return Header(parts[0].metadata, tensors, rope_factors)


def _check_split(paths: Sequence[Path], parts: Sequence[Header]) -> None:
    for number, (path, part) in enumerate(zip(paths, parts, strict=True)):
        stated_number = part.metadata.get("split.no", 0)
        stated_count = part.metadata.get("split.count") or 1
        if not (isinstance(stated_number, int) and isinstance(stated_count, int)):
            raise damaged(path, "split.no or split.count is not a whole number")
        if (stated_number, stated_count) != (number, len(paths)):
            raise ConfigError(
                f"{path} is part {stated_number + 1} of {stated_count} of a model, but its name does not say so; "
                "keep all parts in one folder, named like MODEL-00001-of-00003.gguf"
            )
