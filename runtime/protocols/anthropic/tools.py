"""The tools of a Messages body: those that it declares, and those that its system messages define.

A hosted tool is one that the API itself would run. This server runs none, so it leaves them out, with a notice.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Marker, Tool
from runtime.protocols.anthropic.builtin_tools import BUILT_IN_TOOLS
from runtime.protocols.bodies import MAX_TOOLS, Count, ShortName, check_count
from runtime.protocols.caller import Origin
from runtime.protocols.markers import CacheControl, to_marker

_TOOL_SEARCH = "tool_search_tool"
_HOSTED = ("advisor", "code_execution", _TOOL_SEARCH, "web_fetch", "web_search")  # a type adds a version to these


class ToolParam(Struct, kw_only=True):
    type: str | None = None
    name: ShortName = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    max_characters: Count | None = None  # of the text editor
    max_wait_seconds: Count | None = None  # of the wait tool
    cache_control: CacheControl | None = None

    @property
    def hosted_kind(self) -> str | None:
        return next((kind for kind in _HOSTED if (self.type or "").startswith(kind)), None)


class Toolbox:
    def __init__(self, origin: Origin, declared: Sequence[ToolParam], notices: list[str]) -> None:
        self.tools: list[Tool] = []
        self.left_out: set[str] = set()  # the names of the hosted tools
        self._notices = notices
        if declared and all(param.hosted_kind for param in declared):
            # Such a request is made for the tool's sake, as an agent's web search is. Its answer would be made up.
            raise _not_here(declared[0], "tools.0")
        # With no search to find them, deferred tools would stay hidden for good.
        may_defer = not any(param.hosted_kind == _TOOL_SEARCH for param in declared)
        for index, param in enumerate(declared):
            marker = to_marker(origin, param.cache_control)
            if tool := self._read(param, f"tools.{index}"):
                self.tools.append(replace(tool, deferred=may_defer and bool(param.defer_loading), marker=marker))
            elif marker:
                self._mark_last(marker)
        self._positions = {tool.name: position for position, tool in enumerate(self.tools)}

    def define(self, param: ToolParam, path: str) -> str | None:
        """Add a tool that a message defines, or replace the one of its name. Returns the name, unless it is hosted."""
        tool = self._read(param, path)
        if tool is None:
            return None
        position = self._positions.setdefault(tool.name, len(self.tools))
        if position < len(self.tools):
            earlier = self.tools[position]
            self.tools[position] = replace(tool, deferred=earlier.deferred, marker=earlier.marker)
        else:
            self.tools.append(replace(tool, deferred=True))
            check_count(path, len(self.tools), MAX_TOOLS, "tools")
        return tool.name

    def find(self, name: str, path: str) -> str | None:
        """Check a reference to a tool. Returns the name, unless it is hosted."""
        if name in self._positions:
            return name
        if name in self.left_out:
            return None
        raise InvalidRequestError(f"{path}: {name!r} is neither in `tools`, nor defined by an earlier tool_addition")

    def _mark_last(self, marker: Marker) -> None:
        """The prefix through a tool that is left out is the prefix through the tool before it."""
        if self.tools and not self.tools[-1].marker:
            self.tools[-1] = replace(self.tools[-1], marker=marker)

    def _read(self, param: ToolParam, path: str) -> Tool | None:
        if kind := param.hosted_kind:
            self.left_out.add(param.name)
            self._notices.append(f"the hosted tool {kind} was left out, because this server runs no tools")
            return None
        if param.allowed_callers and "direct" not in param.allowed_callers:
            self._notices.append("allowed_callers: this server runs no code, so the model calls each tool directly")
        name, description, schema = _definition(param, path)
        paragraphs = [description]
        if param.max_characters:
            paragraphs.append(f"A view shows at most {param.max_characters} characters.")
        if param.max_wait_seconds:
            paragraphs.append(f"A wait lasts at most {param.max_wait_seconds} seconds.")
        if param.input_examples:  # no template has a place for them
            paragraphs.append(f"Example inputs: {json.encode(param.input_examples).decode()}")
        return Tool(name, "\n\n".join(filter(None, paragraphs)) or description, schema, strict=bool(param.strict))


def _definition(param: ToolParam, path: str) -> tuple[str, str | None, dict[str, Any]]:
    if built_in := BUILT_IN_TOOLS.get(param.type or ""):
        return param.name or built_in.name, built_in.description, built_in.schema
    if param.type not in (None, "custom"):
        raise _not_here(param, path)
    if not param.name or param.input_schema is None:
        raise InvalidRequestError(f"{path}: a tool needs a name and an input_schema")
    return param.name, param.description, param.input_schema


def _not_here(param: ToolParam, path: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{path}.type: {str(param.type)[:64]!r} is built into the hosted API, and not into this server; "
        "send a custom tool with an input_schema"
    )
