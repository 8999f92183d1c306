"""Walks the request types of an SDK, and holds the server to a decision about everything that they can express.

The walk names each field, each variant of a union and each literal value by its path, such as
`messages[user].content[tool_result].status=failed`, and makes bodies that differ only there. The decisions:

- served: it changes the job or the reply. Whatever is inside it needs a decision too.
- noticed: it is left out or replaced, and the job has a notice for the caller.
- harmless: neither it nor anything inside it changes the job or the reply. A default value is harmless too.
- refused: it gets a 400 that names it.

A key is a whole path, or the end of one if it starts with `.` or `[`. The longest key that fits wins, but inside
something harmless only a whole path counts. `a{b,c}` stands for `ab` and `ac`. A field that holds nothing but objects
or literals needs no decision if its contents have theirs.
"""

import collections.abc
import json
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from string import Template
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, Union, get_args, get_origin

import pydantic
from msgspec.structs import replace
from typing_extensions import get_type_hints, is_typeddict

from tests.support.chats import events_of

_ABSENT = object()
_PLAIN = {bool: (True, False), int: (2, 3), float: (0.5, 0.25), str: ("one", "two"), dict: ({"a": 1}, {"b": 2})}
_TEXT_KEYS = ("text", "content", "thinking")


class Point(NamedTuple):
    path: str
    key: str | None  # None if it has no decision
    decision: str | None
    before: dict  # a body without it, or with another value in its place
    afters: list[dict]  # bodies with it


@dataclass(kw_only=True)
class Api:
    route: str
    types: list  # the SDK's TypedDicts for a whole body
    base: dict  # a body that works. In a list, `...` is where the walk puts an item; by default that is the end
    served: str
    noticed: str = ""
    harmless: str = ""
    refused: str = ""
    groups: dict = field(default_factory=dict)  # parts of keys, which the decisions name as $name
    examples: dict = field(default_factory=dict)  # by key, where a made-up value will not do: one, or a tuple of two
    beside: dict = field(default_factory=dict)  # by key: fields that the body needs, for this and all inside it
    extensions: dict = field(default_factory=dict)  # values for fields of the body that the SDK lacks

    def problems(self):
        """What has no decision, and the decisions about what is no longer there."""
        undecided = [f"{point.path}: has no decision" for point in self.points if point.decision is None]
        used = {point.key for point in self.points}
        return undecided + [f"{key}: decides nothing" for key in self._decisions if key not in used]

    def violations(self, server, monkeypatch):
        """The decisions that the server does not keep."""
        ask = _asker(server, self.route, monkeypatch)
        found = []
        for point in self.points:
            if point.decision:
                before, *afters = [ask(json.dumps(body)) for body in (point.before, *point.afters)]
                if not _holds(point, before, afters):
                    error = next((each.error for each in (before, *afters) if each.error), "no error")
                    found.append(f"{point.path}: is not {point.decision} ({error})")
        return found

    @cached_property
    def points(self):
        found = {}
        for body_type in self.types:
            for point in self._fields("", body_type, self.base, lambda body: body, None, ()):
                found.setdefault(point.path, point)
        for name, value in self.extensions.items():
            found[name] = self._point(name, None, self.base, [self.base | {name: value}])
        return list(found.values())

    @cached_property
    def _decisions(self):
        decisions = {}
        for decision in ("served", "noticed", "harmless", "refused"):
            text = Template(re.sub("#.*", "", getattr(self, decision))).substitute(self.groups)
            for key in [key for word in text.split() for key in _expand(word)]:
                assert key not in decisions, f"{key} is decided twice"
                decisions[key] = decision
        return decisions

    def _point(self, path, inherited, before, afters):
        key = _best_key(path, self._decisions)
        if inherited and key != path:
            key = None
        beside = {}
        for pattern, fields in self.beside.items():
            if any(path.startswith(each) or (each[0] in ".[" and each in f".{path}") for each in _expand(pattern)):
                beside |= fields

        def complete(body):
            changed = {name: value for name, value in body.items() if value != self.base.get(name)}
            return _without_gaps(body | beside | changed)

        return Point(path, key, self._decisions.get(key, inherited), complete(before), list(map(complete, afters)))

    def _fields(self, path, kind, value, put, inherited, outer):
        """The points inside an object. `put` makes a whole body around a value for that object."""
        for name, (hint, is_required) in _hints(kind).items():
            if name == _tag_field(kind):
                continue

            def put_field(inner, name=name):
                rest = {key: each for key, each in value.items() if key != name}
                return put(rest if inner is _ABSENT else rest | {name: inner})

            place = f"{path}.{name}".lstrip(".")
            yield from self._field(place, hint, value.get(name, _ABSENT), is_required, put_field, inherited, outer)

    def _field(self, path, hint, present, is_required, put, inherited, outer):
        values = self._values(path, hint)

        def put_other(value):
            """A required field cannot be absent, so it is compared with another value."""
            return put(next((each for each in values if each != value), value) if is_required else present)

        is_plain = any(not _choices(path, _item(member) or member) for member in _members(hint))
        point = self._point(path, inherited, put_other(values[0]), [put(each) for each in values])
        if point.key or is_plain:
            yield point
        if point.decision in ("noticed", "refused"):
            return
        inherited = "harmless" if point.decision == "harmless" else None
        items = present if isinstance(present, list) else []
        at = items.index(...) if ... in items else len(items)

        def put_item(item):
            return put([*items[:at], item, *items[at:]])

        for member in _members(hint):
            if item := _item(member):
                yield from self._choices(path, item, put_item, lambda _: put(items), inherited, outer)
            else:
                yield from self._choices(path, member, put, put_other, inherited, outer)

    def _choices(self, path, hint, put, put_other, inherited, outer):
        """The points for each literal and each kind of object that may stand at this path."""
        for place, kind, start in _choices(path, hint):
            value = self._object(place, kind, start) if kind else start
            decision = inherited
            if place != path:
                yield (point := self._point(place, inherited, put_other(value), [put(value)]))
                decision = point.decision
            if kind and kind not in outer and decision not in ("noticed", "refused"):
                passed_on = "harmless" if decision == "harmless" else None
                yield from self._fields(place, kind, value, put, passed_on, (*outer, kind))

    def _values(self, path, hint):
        """Values for a field: its examples, or else some for each type that it may have."""
        if examples := self._examples(path):
            return examples
        values = []
        for member in _members(hint):
            if item := _item(member):
                values += [[each] for each in self._values(path, item)]
            elif choices := _choices(path, member):
                values += [self._object(place, kind, start) if kind else start for place, kind, start in choices]
            else:
                values += _PLAIN.get(get_origin(member) or member, _PLAIN[dict])
        return values

    def _object(self, path, kind, start):
        """The example for this path, or else the smallest object of this type."""
        if (examples := self._examples(path)) and isinstance(examples[0], dict):
            return examples[0]
        needed = {name: hint for name, (hint, is_required) in _hints(kind).items() if is_required and name not in start}
        return start | {name: self._values(f"{path}.{name}", hint)[0] for name, hint in needed.items()}

    def _examples(self, path):
        examples = {key: value for pattern, value in self.examples.items() for key in _expand(pattern)}
        found = examples.get(_best_key(path, examples), ())
        return list(found) if isinstance(found, tuple) else [found]


@cache
def _expand(pattern):
    match = re.search(r"\{([^{}]*)\}", pattern)
    if not match:
        return [pattern]
    options = [pattern[: match.start()] + option + pattern[match.end() :] for option in match[1].split(",")]
    return list(dict.fromkeys(key for option in options for key in _expand(option)))


def _best_key(path, keys):
    ends = [f".{path}"[sign.start() :] for sign in re.finditer(r"[.\[]", f".{path}")]
    return next((key for key in (path, *ends) if key in keys), None)


def _without_gaps(body):
    return {
        name: [item for item in value if item is not ...] if isinstance(value, list) else value
        for name, value in body.items()
    }


@cache
def _hints(kind):
    """The type of each field, and whether it is required."""
    hints = get_type_hints(kind, include_extras=True)
    if "stream" in hints:  # the SDKs have one type with it true, and one with it false
        hints["stream"] = bool
    return {name: (hint, _is_required(hint)) for name, hint in hints.items()}


def _is_required(hint):
    return _is_required(get_args(hint)[0]) if get_origin(hint) is Annotated else get_origin(hint) is Required


def _members(hint):
    """The members of a union, but for None and the SDK's classes for replies. Literals beside `str` only suggest."""
    if get_origin(hint) in (Required, NotRequired, Annotated):
        return _members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        members = [member for each in get_args(hint) for member in _members(each)]
        return [member for member in members if not (str in members and get_origin(member) is Literal)]
    is_reply = isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)
    return [] if hint is NoneType or is_reply else [hint]


def _item(hint):
    """The type of the items, if this is a list."""
    origin = get_origin(hint)
    is_list = origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in str(origin)
    return get_args(hint)[0] if is_list else None


def _literals(hint):
    return [value for member in _members(hint) if get_origin(member) is Literal for value in get_args(member)]


def _tag_field(kind):
    return next((name for name in ("type", "role") if _literals(_hints(kind).get(name, [Any])[0])), None)


def _choices(path, hint):
    """For each literal: its path, None and its value. For each variant of an object: its path, type and tag."""
    choices = [(f"{path}={value}", None, value) for value in _literals(hint)]
    for kind in filter(is_typeddict, _members(hint)):
        if name := _tag_field(kind):
            choices += [(f"{path}[{tag}]", kind, {name: tag}) for tag in _literals(_hints(kind)[name][0])]
        else:
            choices.append((path, kind, {}))
    return choices


class _Outcome(NamedTuple):
    error: str | None
    effect: Any = None  # the jobs and the reply, without what differs from one call to the next
    notices: frozenset = frozenset()


def _asker(server, route, monkeypatch):
    jobs = []
    submit = server.service.submit

    async def record(job):
        jobs.append(job)
        return await submit(job)

    monkeypatch.setattr(server.service, "submit", record)
    monkeypatch.setattr(server.service.codec, "grammar", lambda *_, **__: None)  # a scripted model follows none

    @cache
    def ask(body):
        jobs.clear()
        response = server.http.post(route, content=body)
        if response.status_code == 400:
            return _Outcome(response.json()["error"]["message"])
        if response.status_code != 200:
            return _Outcome(str(response.status_code))
        is_stream = response.headers["content-type"] == "text/event-stream"
        reply = collections.defaultdict(str)  # its shape and its texts, however a stream cut them
        for path, value in _leaves("", events_of(response) if is_stream else response.json()):
            reply[path] += str(value) if path.endswith(_TEXT_KEYS) else ""
        effect = [replace(job, id="", reply_id=None, notices=()) for job in jobs], reply
        return _Outcome(None, effect, frozenset(notice for job in jobs for notice in job.notices))

    return ask


def _leaves(path, value):
    """The path and value of all that is not null in a reply, but for the figures of the cache."""
    if isinstance(value, list):
        for item in value:
            yield from _leaves(path, item)
    elif isinstance(value, dict):
        for name in value.keys() - {"engine"}:
            yield from _leaves(f"{path}.{name}", value[name])
    elif value is not None:
        yield path, value


def _holds(point, before, afters):
    if point.decision == "refused":
        name = re.findall(r"\w+", point.path)[-1]
        return any(name in (after.error or "") and after != before for after in afters)
    if before.error:
        return False
    if point.decision == "harmless":
        return all(after == before for after in afters)
    accepted = [after for after in afters if not after.error]
    if point.decision == "noticed":
        return any(after.notices - before.notices for after in accepted)
    return any(after.effect != before.effect for after in accepted)
