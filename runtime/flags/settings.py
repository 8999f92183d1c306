"""Looks flags up in our settings and in the peers' table, and checks their values."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from runtime.config import Config
from runtime.errors import ConfigError, suggest
from runtime.flags.peers import SWITCH, TABLE, Alias, Lacking, Needless, Row
from runtime.flags.values import Instead, Several, json_text, read_object

_BOOLEANS = {"true": True, "false": False}


class Flag(NamedTuple):
    name: str  # in full, and without `no-`
    row: Row
    is_switch: bool
    is_negated: bool = False


class Given(NamedTuple):
    label: str  # as the user wrote it
    flag: Flag
    value: Any


class Settings(NamedTuple):
    values: dict[str, Any]
    notices: list[str]


class FlagReader:
    """Reads the fields of `kind`. With `from_text`, numbers come as text too, as on a command line."""

    def __init__(self, kind: type[Config], *, from_text: bool) -> None:
        self._from_text = from_text
        self._types = get_type_hints(kind)
        self._rows: dict[str, Row] = {}
        self._patterns: list[tuple[str, Row]] = []
        for setting in self._types:
            self._rows[setting.replace("_", "-")] = Alias(setting, "")
        for row in TABLE:
            for name in row.names.split():
                if any(sign in name for sign in "*?"):
                    self._patterns.append((name, row))
                elif isinstance(row, Alias) or name not in self._rows:
                    self._rows[name] = row

    def find(self, name: str) -> Flag | None:
        """`name` has dashes between its words. Only a short flag, like -tp, begins with one."""
        if name.startswith("no-"):
            flag = self.find(name.removeprefix("no-"))
            return flag._replace(is_negated=not flag.is_negated) if flag and flag.is_switch else None
        row = self._rows.get(name) or next((row for each, row in self._patterns if fnmatchcase(name, each)), None)
        if row is None:
            return None
        if isinstance(row, Alias):
            return Flag(name, row, is_switch=self._types[row.setting] is bool and not row.takes_value)
        return Flag(name, row, is_switch=bool(SWITCH.fullmatch(name)))

    def complete(self, start: str) -> Flag | None:
        """The peers take any beginning of a name that leaves no doubt, and their docs use some."""
        names = [name for name in self._rows if name.startswith(start)]
        return self.find(names[0]) if len({self._rows[name] for name in names}) == 1 else None

    def suggest(self, name: str, *, as_keyword: bool = False) -> str:
        names = [each for each in self._rows if not each.startswith("-")]
        if as_keyword:
            return suggest(name, [each.replace("-", "_") for each in names])
        return suggest(name, names).replace("'", "'--", 1)

    def read(self, flags: Iterable[Given]) -> Settings:
        """Of one flag that is given twice the later counts, but two names for one setting must agree."""
        values: dict[str, Any] = {}
        sources: dict[str, str] = {}  # the label of the flag that gave each value
        notices = []
        needless: dict[str, list[str]] = {}  # labels, by reason
        refusals: dict[str, list[str]] = {}  # labels, by advice
        for label, flag, value in {given.flag.name: given for given in flags}.values():
            if flag.is_switch and value is not None:
                value = self._typed(label, value, bool) != flag.is_negated
            match flag.row:
                case Alias() as alias:
                    converted, notice = self._converted(label, value, alias)
                    for setting, each in converted.items():
                        if values.setdefault(setting, each) != each:
                            raise ConfigError(f"{sources[setting]} and {label} set one thing, and disagree; give one")
                        sources[setting] = label
                    if notice:
                        notices.append(f"{label}: {notice}")
                case Needless(reason):
                    needless.setdefault(reason, []).append(label)
                case Lacking(advice, _, unless, harmless_keys):
                    if value is None or value is False or str(value) in unless.split():
                        needless.setdefault("that is the default here", []).append(label)
                    elif _has_only(value, harmless_keys.split()):
                        needless.setdefault("those keys change no answer here", []).append(label)
                    else:
                        refusals.setdefault(advice, []).append(label)
        if refusals:  # all at once, so that one edit of a launch line is enough
            lines = [f"{_listed(labels, 'is', 'are')} not supported: {advice}" for advice, labels in refusals.items()]
            raise ConfigError(". ".join(lines))
        notices += [f"{_listed(labels, 'has', 'have')} no effect: {reason}" for reason, labels in needless.items()]
        return Settings(values, notices)

    def _converted(self, label: str, value: Any, alias: Alias) -> tuple[dict[str, Any], str]:
        """The settings that one flag gives, and its notice."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            result = alias.convert(value) if alias.convert and (value is not None or alias.converts_none) else value
        except ValueError as error:
            raise ConfigError(f"{label}: {error}") from None
        if not isinstance(result, Several):
            only = result if isinstance(result, Instead) else Instead(result)
            result = Several([only], only.notice)
        converted = {}
        for part in result.parts:
            setting = part.setting or alias.setting
            converted[setting] = self._typed(label, part.value, self._types[setting])
        return converted, result.notice

    def _typed(self, label: str, value: Any, kind: Any) -> Any:
        if self._from_text and isinstance(value, str):
            value = _parsed(label, value, kind)
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            for member in kind, *get_args(kind):  # the flag may be optional
                if get_origin(member) is Literal:
                    raise ConfigError(f"{label}: {value!r} is not one of {', '.join(get_args(member))}") from None
            raise ConfigError(f"{label}: {error}") from None


def _parsed(label: str, text: str, kind: Any) -> Any:
    kinds = get_args(kind) or (kind,)
    if bool in kinds:
        if text.lower() not in _BOOLEANS:
            raise ConfigError(f"{label} takes no value")
        return _BOOLEANS[text.lower()]
    for number, expected in (int, "a whole number"), (float, "a number"):
        if number in kinds:
            try:
                return number(text)
            except ValueError:
                raise ConfigError(f"{label} takes {expected}, not {text[:80]!r}") from None
    return text


def _has_only(value: Any, keys: list[str]) -> bool:
    """Whether it is a JSON object with no other keys than these."""
    try:
        return bool(keys) and read_object(str(json_text(value))).keys() <= set(keys)
    except ValueError:
        return False


def _listed(labels: list[str], singular: str, plural: str) -> str:
    return f"{', '.join(labels)} {singular if len(labels) == 1 else plural}"
