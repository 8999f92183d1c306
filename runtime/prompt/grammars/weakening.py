"""Reads a schema that is not strict as its author meant it, and keeps what a grammar can enforce of it.

Any JSON object will do as input. The result allows every value that the author would, and has only these keywords:
`type`, `enum`, `anyOf`, `allOf`, `$ref` and `$defs`; `properties`, `required`, `additionalProperties`,
`patternProperties` and counts of keys; `items`, `prefixItems` and their counts; `pattern`, `format` and lengths; bounds
and `multipleOf`. A schema inside it may be `False`. What only llguidance can find wrong is left to `salvage`.
"""

import re
from typing import Any, Literal, TypeAlias

from runtime.prompt.grammars.subschemas import References, walk
from runtime.prompt.patterns import pieces

Node: TypeAlias = dict[str, Any]

FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")

_NAMES_OF_TYPES = {
    "string": "string str text",
    "integer": "integer int long",
    "number": "number float double decimal",
    "boolean": "boolean bool",
    "array": "array list tuple set",
    "object": "object dict map",
    "null": "null none",
}
_TYPES = {name: type for type, names in _NAMES_OF_TYPES.items() for name in names.split()}
_CLASSES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_UNENFORCEABLE = frozenset(
    {"not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_MAX_COUNT = 2**31
_MAX_BOUND = 2**53  # a larger one stands for the range of a machine's type, and llguidance cannot write it
_DEFINITION = "#/$defs/"


class Weakened:
    def __init__(self, root: Node) -> None:
        self.left_out: set[str] = set()  # the keywords that are not enforced, or only in part
        self._references = References(root)
        self._names: dict[int, str] = {}  # by the id of a schema that is referred to
        self._unread: list[tuple[str, Any]] = []

        self.schema = self._keywords(root)
        definitions = {}
        while self._unread:
            name, target = self._unread.pop()
            definitions[name] = self._read(target) or {}
        if definitions:
            self._end_recursions(definitions)
            self.schema["$defs"] = definitions

    def _read(self, given: Any) -> Node | Literal[False]:
        if isinstance(given, str):
            given = {"type": given}
        if not isinstance(given, dict):
            return False if given is False else {}
        if given.get("not") in ({}, True):  # zod's `undefined`, one of the options of an optional value
            return False
        node = self._keywords(given)
        if "$ref" in node:
            node.pop("type", None)  # llguidance takes no keyword beside a reference that leads back to it
        return {"anyOf": [node, {"type": "null"}]} if node and given.get("nullable") is True else node

    def _keywords(self, given: Node) -> Node:
        self.left_out.update(key for key in given.keys() & _UNENFORCEABLE if given[key] is not False)
        typed = self._type(given)
        node = typed | self._values(given, typed) | self._string(given, typed)
        node |= self._number(given) | self._array(given) | self._object(given)
        node |= self._reference(given) | self._combinations(given)
        # The order of the keywords decides that of the keys which they list.
        return {key: node[key] for key in given if key in node} | node

    def _type(self, given: Node) -> Node:
        if "type" not in given:
            return {}
        names = given["type"] if isinstance(given["type"], list) else [given["type"]]
        # The first word counts, as in "List[str]" and "str, optional".
        types = [_TYPES.get(re.split("[^a-z]", str(name).lower(), maxsplit=1)[0]) for name in names]
        if not types or None in types:
            self.left_out.add("type")
            return {}
        types = list(dict.fromkeys(types))
        return {"type": types if len(types) > 1 else types[0]}

    def _values(self, given: Node, typed: Node) -> Node:
        key = "const" if "const" in given else "enum"
        if key not in given:
            return {}
        values = [given[key]] if key == "const" else given[key]
        classes = {each for name in _types_of(typed) for each in _CLASSES[name]}
        if isinstance(values, list) and any(type(_whole(value)) in classes for value in values):
            return {"enum": values}
        self.left_out.add(key)
        return {}

    def _string(self, given: Node, typed: Node) -> Node:
        node = self._counts(given, "minLength", "maxLength")
        if given.get("format") in FORMATS:
            node["format"] = given["format"]
        elif "format" in given and "string" in _types_of(typed):
            self.left_out.add("format")
        if "pattern" in given and (pattern := self._pattern(given["pattern"], "pattern")) is not None:
            node["pattern"] = pattern
        return node

    def _pattern(self, given: Any, keyword: str) -> str | None:
        """Without its look-around and word boundaries. None if it refers back to a group, or its brackets are wrong."""
        parts = pieces(given) if isinstance(given, str) else ["("]
        kept = []
        groups: list[bool] = []  # for each that is open: whether it is, or is in, a look-around
        for part in parts:
            is_hidden = bool(groups) and groups[-1]
            if part == ")" and groups:
                groups.pop()
            elif part == ")" or re.fullmatch(r"\\[1-9k]", part):
                self.left_out.add(keyword)
                return None
            elif part.startswith("(") and not part.endswith(")"):
                groups.append(is_hidden or part in _LOOK_AROUND)
            if not is_hidden:
                kept.append("(?:)" if part in (*_LOOK_AROUND, r"\b", r"\B") else part)
        if groups or kept != parts:
            self.left_out.add(keyword)
        return None if groups else "".join(kept)

    def _number(self, given: Node) -> Node:
        node: Node = {}
        for key, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            bounds: Node = {key: given.get(key), exclusive: given.get(exclusive)}
            if bounds[exclusive] is True:  # draft 4
                bounds = {exclusive: bounds[key]}
            node |= {name: bound for name, bound in bounds.items() if _is_number(bound) and abs(bound) <= _MAX_BOUND}
        if node.get("minimum", -_MAX_BOUND) > node.get("maximum", _MAX_BOUND):
            self.left_out.update(node)
            node = {}
        if _is_number(given.get("multipleOf")) and given["multipleOf"] > 0:
            node["multipleOf"] = given["multipleOf"]
        return node

    def _counts(self, given: Node, least: str, most: str) -> Node:
        counts = {key: _whole(given[key]) for key in (least, most) if key in given}
        counts = {key: count for key, count in counts.items() if type(count) is int and 0 <= count <= _MAX_COUNT}
        if counts.get(least, 0) > counts.get(most, _MAX_COUNT):
            self.left_out.update(counts)
            return {}
        return counts

    def _array(self, given: Node) -> Node:
        node = self._counts(given, "minItems", "maxItems")
        first = given.get("prefixItems")
        rest = given.get("items")
        if isinstance(rest, list):  # a tuple, before draft 2020
            first = rest
            rest = given.get("additionalItems")
        if isinstance(first, list) and first:
            node["prefixItems"] = list(map(self._read, first))
        if rest is not None:
            node["items"] = self._read(rest)
        return node

    def _object(self, given: Node) -> Node:
        node: Node = {}
        listed = given.get("properties")
        if isinstance(listed, dict):
            node["properties"] = {name: self._read(child) for name, child in listed.items()}
        if "additionalProperties" in given:
            node["additionalProperties"] = self._read(given["additionalProperties"])
        if isinstance(patterns := given.get("patternProperties"), dict):
            if all(self._pattern(each, "patternProperties") is not None for each in patterns):
                node["patternProperties"] = {pattern: self._read(child) for pattern, child in patterns.items()}
            else:
                node["additionalProperties"] = {}
        if required := self._required(given, node):
            node["required"] = required
        counts = self._counts(given, "minProperties", "maxProperties")
        if node.get("properties", {}).keys() <= set(required):  # llguidance counts no optional keys
            return node | counts
        self.left_out.update(counts)
        return node

    def _required(self, given: Node, node: Node) -> list[str]:
        listed = node.get("properties", {})
        names = given["required"] if isinstance(given.get("required"), list) else []
        names = [name for name in names if isinstance(name, str)]
        for name in listed:  # draft 3 has a flag in each property
            if isinstance(child := given["properties"][name], dict) and child.get("required") is True:
                names.append(name)
        unlisted = "patternProperties" in node or node.get("additionalProperties")
        possible = [name for name in names if listed.get(name, unlisted) is not False]
        if possible != names:
            self.left_out.add("required")
        return list(dict.fromkeys(possible))

    def _combinations(self, given: Node) -> Node:
        parts = {key: given[key] for key in ("allOf", "anyOf", "oneOf") if isinstance(given.get(key), list)}
        parts = {key: list(map(self._read, options)) for key, options in parts.items() if options}
        if one_of := parts.pop("oneOf", None):  # its options seldom overlap
            if "anyOf" in parts:
                parts.setdefault("allOf", []).append({"anyOf": one_of})
            else:
                parts["anyOf"] = one_of
        if len(parts.get("allOf", ())) == 1 and "anyOf" not in parts:  # how a `$ref` is given a description
            return {"anyOf": parts["allOf"]}
        return parts

    def _reference(self, given: Node) -> Node:
        if "$ref" not in given:
            return {}
        target = self._references.target(given["$ref"]) if isinstance(given["$ref"], str) else None
        if not isinstance(target, dict):
            self.left_out.add("$ref")
            return {}
        if id(target) not in self._names:
            self._names[id(target)] = f"d{len(self._names)}"
            self._unread.append((self._names[id(target)], target))
        return {"$ref": _DEFINITION + self._names[id(target)]}

    def _end_recursions(self, definitions: dict[str, Node]) -> None:
        """A definition of which every value must hold another would let a reply run on for ever. Cut those links."""
        endless = {_DEFINITION + name: node for name, node in definitions.items()}
        users: dict[str, set[str]] = {reference: set() for reference in endless}
        for reference, node in endless.items():
            for inner in walk(node):
                users.get(inner.get("$ref", ""), set()).add(reference)
        unsure = set(endless)
        while unsure:
            reference = unsure.pop()
            if reference in endless and _can_end(endless[reference], endless):
                del endless[reference]
                unsure |= users[reference]
        for node in endless.values():
            for inner in walk(node):
                if inner.get("$ref") in endless:
                    del inner["$ref"]
                    self.left_out.add("$ref")


def _can_end(node: Node | Literal[False], endless: dict[str, Node]) -> bool:
    if node is False or node.get("$ref") in endless:
        return False
    parts = list(node.get("allOf", ()))
    types = _types_of(node)
    if types == ["object"] or "type" not in node:
        unlisted = node.get("additionalProperties") or {}
        parts += [node.get("properties", {}).get(name, unlisted) for name in node.get("required", ())]
    if types == ["array"] and node.get("minItems"):
        parts += [*node.get("prefixItems", ()), node.get("items", {})][: node["minItems"]]
    if "anyOf" in node and not any(_can_end(option, endless) for option in node["anyOf"]):
        return False
    return all(_can_end(part, endless) for part in parts)


def _types_of(node: Node) -> list[Any]:
    types = node.get("type", list(_CLASSES))
    return types if isinstance(types, list) else [types]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _whole(value: Any) -> Any:
    """JSON does not tell 2.0 from 2."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
