"""Finds the source of a model's chat templates, in the places and the order of `transformers`."""

import os
import re
from pathlib import Path

import msgspec

from runtime.checkpoint.files import is_present, read_json, read_optional_json
from runtime.errors import ConfigError

# Each file with the name of its template. Of two with one name, the later wins.
JINJA_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
# Without those, the first of these that has a `chat_template` counts. The last two belong to an image processor.
JSON_FILES = ("tokenizer_config.json", "processor_config.json", "chat_template.json")

_JSON_OBJECT = re.compile(r'\s*\{\s*"')


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def find_templates(folder: Path, override: str | None) -> dict[str, str]:
    """The Jinja sources by name. `override` is the value of --chat-template."""
    if override is not None:
        return _from_flag(override)
    if found := {name: _read(folder / file) for file, name in JINJA_FILES.items() if is_present(folder / file)}:
        return found
    for file in JSON_FILES:
        if value := read_optional_json(folder / file).get("chat_template"):
            return _by_name(value, folder / file)
    return {}


def _from_flag(flag: str) -> dict[str, str]:
    path = Path(flag).expanduser()
    if not os.path.exists(path):  # unlike path.exists(), it takes a name that is too long, such as a template itself
        raise ConfigError(
            f"--chat-template {flag}: there is no such file. Give the path of a Jinja file; "
            "the names of SGLang's built-in templates are not supported"
        )
    if path.suffix != ".json":
        source = _read(path)
        if not _JSON_OBJECT.match(source):
            return {"default": source}
    value = read_json(path).get("chat_template")
    if not value:
        raise ConfigError(
            f'--chat-template {flag} is JSON with no "chat_template" in it. SGLang\'s JSON kind of template '
            "(roles and separators) is not supported; give a Jinja file, or leave the flag out to use the model's own"
        )
    templates = _by_name(value, path)
    if "default" not in templates:
        raise ConfigError(f'--chat-template {flag} has named templates, but none is named "default"; rename one')
    return templates


def _by_name(value: object, path: Path) -> dict[str, str]:
    try:
        templates = msgspec.convert(value, str | dict[str, str] | list[_NamedTemplate])
    except msgspec.ValidationError as error:
        raise ConfigError(f"chat_template in {path} must be a Jinja text, or a list of named ones: {error}") from None
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {each.name: each.template for each in templates}
    return templates


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ConfigError(f"the chat template {path} is not in UTF-8; save it in that encoding") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; give --chat-template a Jinja file") from None
