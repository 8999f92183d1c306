"""Puts into a tool's description what a template leaves out of its schema.

A template that writes a tool field by field knows only some shapes. gpt-oss's drops the descriptions inside an array,
and all of `$defs`. The texts that count are names, descriptions and the values to choose from.
"""

from collections.abc import Callable
from typing import Any

from runtime.prompt.grammars.subschemas import mapped
from runtime.prompt.marks import Located, absent_labels, marked, plain_json
from runtime.prompt.templates.printable import redefined
from runtime.prompt.templates.roles import join

_FRAME = ("type", "properties", "required")  # what holds a tool's parameters together


class _Part:
    """One parameter, or the rest of a tool's schema. It marks its texts, so that a rendering shows which are lost."""

    def __init__(self, number: int, hidden_names: frozenset[str]) -> None:
        self.labels: list[str] = []
        self._number = number
        self._hidden_names = hidden_names

    def marked_name(self, name: str) -> str:
        with_marks = self._marked_text(name)
        # With marks, the template would no longer take such a name for a keyword.
        return name if name in self._hidden_names else with_marks

    def marked_schema(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        copy = mapped(schema, self.marked_schema)
        for keyword in "description", "const":
            if keyword in copy:
                copy[keyword] = self._marked_text(str(copy[keyword]))
        if isinstance(copy.get("enum"), list):
            copy["enum"] = [self._marked_text(str(value)) for value in copy["enum"]]
        if isinstance(copy.get("properties"), dict):
            copy["properties"] = {self.marked_name(name): each for name, each in copy["properties"].items()}
        return copy

    def _marked_text(self, text: str) -> str:
        if not text.strip():
            return text
        self.labels.append(f"{self._number}.{len(self.labels)}")
        return marked(text, self.labels[-1])


def with_omissions_told(tool: Located, hidden_names: frozenset[str], render: Callable[[Located], str]) -> Located:
    """The tool as it is, if `render` shows all its texts. `hidden_names` are parameters that it takes for keywords."""
    description = tool["function"].get("description", "")
    schema = tool["function"]["parameters"]
    parameters = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _FRAME}

    parts = {name: _Part(number, hidden_names) for number, name in enumerate(parameters)}
    rest_part = _Part(len(parts), hidden_names)
    probe = schema | rest_part.marked_schema(rest)
    if parts:
        probe["properties"] = {
            part.marked_name(name): part.marked_schema(parameters[name]) for name, part in parts.items()
        }
    labels = [label for part in (*parts.values(), rest_part) for label in part.labels]
    if not labels:
        return tool
    lost = set(absent_labels(labels, render(redefined(tool, description, probe))))

    notes = [
        f"The parameter {name} has this JSON schema: {plain_json(parameters[name])}"
        for name, part in parts.items()
        if lost.intersection(part.labels)
    ]
    if lost.intersection(rest_part.labels):
        notes.append(f"The JSON schema of the parameters also has: {plain_json(rest)}")
    return redefined(tool, join(description, *notes), schema) if notes else tool
