"""What the names of GGUF files tell: which are the parts of one model, and how that is quantized."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from runtime.errors import ConfigError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"^(mtp|eagle3|dflash|dspark)-|(^|[-_.])mmproj|(^|[-_.])imatrix[^-]*$", re.IGNORECASE)
_TYPE_TAG = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d|B?FP?(16|32)|[MN][XV]FP4)(_[a-z0-9]+)*(?![a-z0-9])", re.IGNORECASE
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def all_parts(name: str) -> list[str]:
    """The files of the model that this one belongs to, in order."""
    match = _PART.search(name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model. Of one that is there both whole and split, that is the whole file."""
    models: dict[str, str] = {}
    for file in sorted(filter(_is_model, files), key=lambda file: (len(all_parts(file)), len(file), file)):
        models.setdefault(_stem(file), all_parts(file)[0])
    return sorted(models.values())


def _is_model(file: str) -> bool:
    """Image encoders, draft models and importance matrices are GGUF files too."""
    *folders, name = file.lower().split("/")
    return is_gguf(name) and "mtp" not in folders and not _NO_MODEL.search(name)


def with_tag(models: list[str], tag: str) -> list[str]:
    """Those that a tag like Q4_K_M, or a file's name, stands for. Q6_K never stands for Q6_K_L."""
    if exact := [model for model in models if _stem(model) == _stem(tag)]:  # two may differ only in case
        return exact
    wanted = _stem(tag).lower()
    for spelling in _stem, _file_stem, _tag, _folder_tag:
        if wanted and (found := [model for model in models if spelling(model).lower() == wanted]):
            return found
    return []


def refusal(repository: str, files: list[str], tag: str) -> ConfigError:
    """For a tag that stands for no model, or for several. It offers none that lacks a part."""
    models = models_among(files)
    complete = [model for model in models if set(all_parts(model)) <= set(files)]
    if not complete:
        return ConfigError(f"{repository} has no complete GGUF model; give its name without a colon, or another")
    found = with_tag(models, tag)
    offered = [model for model in complete if model in found] or complete
    choices = ", ".join(_shortest_tag(model, models) for model in offered)
    problem = "holds GGUF files" if not tag else f"has {'several models' if found else 'no model'} for {tag}"
    return ConfigError(f"{repository} {problem}; give {repository}:TAG, with one of {choices}")


def _shortest_tag(model: str, models: list[str]) -> str:
    tags = _tag(model), _file_stem(model)
    return next((tag for tag in tags if tag and with_tag(models, tag) == [model]), _stem(model))


def _stem(file: str) -> str:
    return _PART.sub("", file)[: -len(".gguf")] if is_gguf(file) else file


def _file_stem(file: str) -> str:
    return PurePosixPath(_stem(file)).name


def _tag(file: str) -> str:
    tags = [match[0] for match in _TYPE_TAG.finditer(_file_stem(file))]
    return tags[-1] if tags else ""


def _folder_tag(file: str) -> str:
    return PurePosixPath(file).parent.name
