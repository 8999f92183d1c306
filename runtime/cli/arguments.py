"""Splits a command line, or a YAML file of flags, into flags with their values, in the ways of vLLM and SGLang."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from runtime.errors import ConfigError
from runtime.flags import values
from runtime.flags.peers import Alias
from runtime.flags.settings import Flag, FlagReader, Given, Settings

_CONFIG = Flag("config", Alias("config", ""), is_switch=False)


class _Group(NamedTuple):
    """A flag, and the words up to the next one."""

    label: str
    flag: Flag
    keys: list[str]  # those of --flag.key.inner_key
    words: list[str]
    num_own: int  # the words that are surely the flag's; one more might be the model


def read_arguments(reader: FlagReader, args: list[str]) -> Settings:
    """The command line wins over a file that it names with --config."""
    models, groups = _split(reader, args)
    stored = Settings({}, [])
    for group in groups:
        if group.flag is _CONFIG:
            stored = reader.read(_read_file(reader, _one_word(group._replace(words=group.words[:1]))))
    has_model_flag = any(_sets(group, "model_path") for group in groups)
    # The model may also follow a flag. After one that takes several values, it is looked for last.
    for group in sorted(groups, key=_takes_several):
        is_named = models or has_model_flag or (_takes_several(group) and "model_path" in stored.values)
        if len(group.words) > group.num_own and not is_named:
            models.append(group.words.pop())
    own = reader.read(_with_values([group for group in groups if group.flag is not _CONFIG]))
    named = list(dict.fromkeys([*models, *filter(None, [own.values.get("model_path")])]))
    if len(named) > 1:
        raise ConfigError(f"two models are named, {named[0]} and {named[1]}; give only one")
    model = {"model_path": named[0]} if named else {}
    return Settings(stored.values | own.values | model, stored.notices + own.notices)


def _split(reader: FlagReader, args: list[str]) -> tuple[list[str], list[_Group]]:
    """The words ahead of the first flag, and the flags."""
    first_words: list[str] = []
    groups: list[_Group] = []
    for arg in args:
        if arg == "--":
            continue
        written, has_value, value = arg.partition("=")
        label, *keys = written.split(".")
        wants_value = bool(groups) and len(groups[-1].words) < groups[-1].num_own
        if flag := _find(reader, label):
            num_own = 1 if has_value or not flag.is_switch else 0
            groups.append(_Group(label, flag, keys, [value] if has_value else [], num_own))
        elif label.startswith("--") or (label.startswith("-") and not wants_value):  # a value may be -1, or -key
            hint = reader.suggest(label.lstrip("-")) or "; see --help, and `radixserve flags` for vLLM's and SGLang's"
            raise ConfigError(f"there is no flag {label}{hint}")
        else:
            (groups[-1].words if groups else first_words).append(arg)
    return first_words, groups


def _find(reader: FlagReader, label: str) -> Flag | None:
    if not label.startswith("--"):
        return reader.find(label) if label.startswith("-") else None
    name = label.removeprefix("--").replace("_", "-")
    return _CONFIG if name == _CONFIG.name else reader.find(name) or reader.complete(name)


def _sets(group: _Group, setting: str) -> bool:
    return isinstance(group.flag.row, Alias) and group.flag.row.setting == setting


def _takes_several(group: _Group) -> bool:
    is_ours = isinstance(group.flag.row, Alias)
    return _sets(group, "served_model_name") or not (is_ours or group.flag.is_switch)


def _with_values(groups: list[_Group]) -> list[Given]:
    given: dict[str, Given] = {}
    for group in groups:
        value: Any
        if group.keys:
            earlier = given.get(group.flag.name)
            value = _with_key(group, earlier.value if earlier else "{}")
        elif _takes_several(group) and len(group.words) > 1:
            value = group.words
        elif not group.words and (group.flag.is_switch or not isinstance(group.flag.row, Alias)):
            value = True  # a pattern in the table covers some switches too
        else:
            value = _one_word(group)
        given[group.flag.name] = Given(group.label, group.flag, value)
    return list(given.values())


def _one_word(group: _Group) -> str:
    if not group.words:
        raise ConfigError(f"{group.label} needs a value")
    if len(group.words) > group.num_own:
        advice = "; several keys need a file of --tenants" if _sets(group, "api_key") else ""
        raise ConfigError(f"{group.label} takes {'one' if group.num_own else 'no'} value{advice}")
    return group.words[0]


def _with_key(group: _Group, text: Any) -> str:
    """Add the value of --flag.key to the JSON object that the flag has so far."""
    value = _one_word(group)
    with suppress(ValueError, RecursionError):  # then it is a string
        value = json.loads(value)
    try:
        whole = values.read_object(str(text))
    except ValueError as error:
        raise ConfigError(f"{group.label}: {error}") from None
    inner = whole
    for key in group.keys[:-1]:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]
    inner[group.keys[-1]] = value
    return json.dumps(whole)


def _read_file(reader: FlagReader, path: str) -> list[Given]:
    try:
        entries = msgspec.yaml.decode(Path(path).expanduser().read_bytes(), type=dict[str, Any] | None)
    except OSError as error:
        raise ConfigError(f"cannot read --config {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        cause = str(error).partition("\n")[0]  # the next lines quote the file, which may hold a key
        raise ConfigError(f"--config {path} must be YAML, with lines like `max-model-len: 8192` ({cause})") from None
    given = []
    for name, value in (entries or {}).items():
        flag = reader.find(name.replace("_", "-"))
        if flag is None:
            raise ConfigError(f"--config {path}: there is no flag {name}{reader.suggest(name)}")
        if value is not None:
            given.append(Given(f"{name} in {path}", flag, value if isinstance(value, dict | list) else str(value)))
    return given
