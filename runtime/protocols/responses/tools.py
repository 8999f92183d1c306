"""The tools of a request, as the plain functions that a model knows, and the way back from a call to its tool.

A custom tool is a function of one string. A tool in a namespace has the namespace ahead of its name.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Tool, ToolChange
from runtime.protocols.bodies import MAX_BLOCKS, MAX_TOOLS, ShortName, check_count, convert
from runtime.protocols.call import Json
from runtime.protocols.caller import Origin
from runtime.protocols.markers import CacheControl, to_marker
from runtime.protocols.responses.items import ToolEntry, ToolSelector, ToolUpdate

CUSTOM_ARGUMENT = "input"
SEARCH = "tool_search"

_DEFAULT_NAMESPACE = "functions"
_MAX_SCANS = 2 * MAX_TOOLS


class _Definition(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    description: str | None = None
    defer_loading: bool | None = None
    allowed_callers: list[Literal["direct", "programmatic"]] | None = None
    cache_control: CacheControl | None = None


class _Function(_Definition, tag="function"):
    name: ShortName
    parameters: Json | None = None
    strict: bool | None = None


class _FreeText(Struct, tag_field="type", tag="text"):
    pass


class _Grammar(Struct, tag_field="type", tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class _Custom(_Definition, tag="custom"):
    name: ShortName
    format: _FreeText | _Grammar | None = None


class _Search(_Definition, tag=SEARCH):
    execution: Literal["client"]
    parameters: Json | None = None


class _Namespace(Struct, tag_field="type", tag="namespace"):
    name: ShortName
    tools: list[_Function | _Custom]
    description: str = ""


class Callee(NamedTuple):
    """A tool as the client knows it."""

    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool. Some call formats take only identifiers, so there is no dot in it."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


class Toolbox:
    """Follows the tools through one conversation. Those that come later are deferred, which keeps the prefix."""

    def __init__(self, origin: Origin, notices: list[str]) -> None:
        self.tools: dict[str, Tool] = {}  # by the model's name for each
        self.served: list[Any] = []  # the definitions that were not left out, as JSON
        self._origin = origin
        self._notices = notices
        self._callees: dict[str, Callee] = {}
        self._offered: dict[str, None] = {}  # the names that the model has been shown, and may still call
        # A few bytes can name a thousand tools, so the work that they cause is counted.
        self._num_scans = 0
        self._num_changes = 0

    def callee(self, name: str) -> Callee:
        return self._callees.get(name) or Callee("function_call", name)

    def add_to_prefix(self, values: list[Json], path: str) -> None:
        for name in self._define(values, path):
            self.tools[name] = replace(self.tools[name], deferred=False)
            self._offered[name] = None

    def add_here(self, values: list[Json], path: str) -> list[ToolChange]:
        return self._offer(self._define(values, path))

    def add_found(self, values: list[Json], path: str) -> list[str]:
        """The tools that a search has found."""
        names = self._define(values, path, are_found=True)
        self._offered |= dict.fromkeys(names)
        return names

    def update(self, update: ToolUpdate, path: str) -> list[ToolChange]:
        if update.replace is None:
            added = self._entries(update.add or [], f"{path}.add")
            removed = self.select(update.remove or [], f"{path}.remove")
        else:
            added = self._entries(update.replace, f"{path}.replace")
            removed = dict.fromkeys(name for name in self._offered if name not in added)
        removals = [ToolChange(name, is_removal=True) for name in removed if name in self._offered]
        for name in removed:
            self._offered.pop(name, None)
        changes = removals + self._offer(added)
        self._num_changes += len(changes)
        check_count(path, self._num_changes, MAX_BLOCKS, "changes of tools")
        return changes

    def select(self, selectors: list[ToolSelector], path: str) -> dict[str, None]:
        """The model's names for these tools, in order. A hosted tool has none."""
        return dict.fromkeys(name for selector in selectors for name in self._select(selector, path))

    def _select(self, selector: ToolSelector, path: str) -> list[str]:
        if selector.type == "namespace":
            return [name for name, callee in self._scan(path) if callee.namespace == selector.name]
        if selector.type not in ("function", "custom"):
            return [SEARCH] if selector.type == SEARCH and SEARCH in self.tools else []
        name = function_name(selector.name or "", selector.namespace)
        if name in self.tools:
            return [name]
        # `tool_choice` has no field for a namespace, so the bare name will do if only one tool has it.
        namesakes = [each for each, callee in self._scan(path) if name in (callee.name, _dotted(callee))]
        if len(namesakes) != 1:
            raise InvalidRequestError(f"{path}: {name!r} must name exactly one of the tools")
        return namesakes

    def _scan(self, path: str) -> Iterable[tuple[str, Callee]]:
        self._num_scans += 1
        check_count(path, self._num_scans, _MAX_SCANS, "references to a namespace, or to a tool without its namespace")
        return self._callees.items()

    def _entries(self, entries: list[ToolEntry], path: str) -> dict[str, None]:
        defined = self._define([each.definition for each in entries if each.definition], path)
        return dict.fromkeys(defined) | self.select([each.reference for each in entries if each.reference], path)

    def _offer(self, names: Iterable[str]) -> list[ToolChange]:
        new = [name for name in names if name not in self._offered]
        self._offered |= dict.fromkeys(new)
        return [ToolChange(name) for name in new]

    def _define(self, values: list[Json], path: str, *, are_found: bool = False) -> list[str]:
        """Returns the names to show now. A tool waits for a search only if there is one that could find it."""
        check_count(path, len(values), MAX_TOOLS, "tools")
        waits: dict[str, bool] = {}
        for index, value in enumerate(values):
            for definition, namespace in self._read(value, f"{path}.{index}"):
                callee, tool = self._to_function(definition, namespace)
                if tool.name in waits or self._callees.setdefault(tool.name, callee) != callee:
                    raise InvalidRequestError(f"{path}.{index}: two tools would be shown as {tool.name!r}; rename one")
                waits[tool.name] = bool(definition.defer_loading)
                if earlier := self.tools.get(tool.name):
                    tool = replace(tool, deferred=earlier.deferred, marker=earlier.marker)
                self.tools[tool.name] = tool
                check_count(path, len(self.tools), MAX_TOOLS, "tools")
        can_wait = SEARCH in self.tools and not are_found
        return [name for name in waits if not (can_wait and waits[name])]

    def _read(self, value: Json, path: str) -> Iterator[tuple[_Function | _Custom | _Search, str | None]]:
        """Each tool in one entry of a list, with its namespace."""
        kind = convert(value, ToolSelector, path).type
        if kind not in ("function", "custom", "namespace") and (kind, value.get("execution")) != (SEARCH, "client"):
            self._notices.append(f"this server cannot run the tool {kind[:64]}, so the model was not offered it")
            return
        if kind in value and "name" not in value:
            raise InvalidRequestError(f"{path}.{kind}: only chat completions have this; put its fields beside `type`")
        definition: _Function | _Custom | _Search | _Namespace
        definition = convert(value, _Function | _Custom | _Search | _Namespace, path)  # type: ignore[arg-type]
        self.served.append(to_builtins(definition))
        namespace = definition.name if isinstance(definition, _Namespace) else None
        for member in _members(definition) if isinstance(definition, _Namespace) else [definition]:
            if member.allowed_callers == ["programmatic"]:
                self._notices.append("tools that only a hosted program may call were left out")
            else:
                yield member, namespace

    def _to_function(self, definition: _Function | _Custom | _Search, namespace: str | None) -> tuple[Callee, Tool]:
        description = definition.description
        if isinstance(definition, _Custom):
            callee = Callee("custom_tool_call", definition.name, namespace)
            description, parameters = self._describe_custom(definition)
            strict = True  # so that the call has its one string, under the key that it comes back with
        elif isinstance(definition, _Function):
            callee = Callee("function_call", definition.name, namespace)
            parameters = _or_no_parameters(definition.parameters)
            strict = bool(definition.strict)
        else:
            callee = Callee("tool_search_call", SEARCH)
            parameters = _or_no_parameters(definition.parameters)
            strict = False
        name = function_name(callee.name, namespace)
        marker = to_marker(self._origin, definition.cache_control)
        return callee, Tool(name, description, parameters, deferred=True, strict=strict, marker=marker)

    def _describe_custom(self, custom: _Custom) -> tuple[str, Json]:
        """A regex is enforced, as the string's pattern. Lark cannot describe the inside of a JSON string."""
        text: Json = {"type": "string"}
        rule = f"Put the whole text for this tool in `{CUSTOM_ARGUMENT}`."
        match custom.format:
            case _Grammar("regex", pattern):
                text["pattern"] = f"^(?:{pattern})$"
            case _Grammar("lark", grammar):
                rule += f" It must follow this Lark grammar:\n{grammar}"
                self._notices.append(f"the Lark grammar of {custom.name} was shown to the model, but is not enforced")
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return _paragraphs(custom.description, rule), schema


def _members(namespace: _Namespace) -> list[_Function | _Custom]:
    """No template has a place for a namespace's description, so the first tool carries it."""
    if not (namespace.description and namespace.tools):
        return namespace.tools
    first, *rest = namespace.tools
    about = f"About the {namespace.name} tools: {namespace.description}"
    return [replace(first, description=_paragraphs(first.description, about)), *rest]


def _or_no_parameters(parameters: Json | None) -> Json:
    return {"type": "object", "properties": {}} if parameters is None else parameters


def _dotted(callee: Callee) -> str:
    return f"{callee.namespace}.{callee.name}"


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
