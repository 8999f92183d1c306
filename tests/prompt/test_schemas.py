"""Schemas that are not strict always compile, allow what their authors meant, and enforce what can be enforced."""

import json
import random

import jsonschema
import numpy as np
import pytest

from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint
from runtime.prompt.grammars.constraints import constraint_grammar, json_grammar
from runtime.prompt.grammars.matching import compile_grammar, next_mask
from runtime.prompt.grammars.schemas import enforceable, unenforced
from tests.support.grammars import vocabulary
from tests.support.prompts import shared_text

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node", "type": "object"}, "n": INTEGER}}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def matcher_of(schema, lenient=True):
    return compile_grammar(json.dumps({"grammars": [json_grammar(schema, "it", lenient=lenient)]}), vocabulary("bytes"))


def allows(matcher, value):
    matcher = matcher.deep_copy()
    tokens = vocabulary("bytes").greedy_tokenize(json.dumps(value, ensure_ascii=False))
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def written(matcher, seed):
    """A value by a model that picks at random, and likes to close what is open."""
    tokenizer, matcher, rng = vocabulary("bytes"), matcher.deep_copy(), random.Random(seed)
    closers = [tokenizer.eos_token, *(tokenizer.greedy_tokenize(sign)[0] for sign in '}]",@.:')]
    tokens = []
    while not tokens or tokens[-1] != tokenizer.eos_token:
        assert len(tokens) < 3000, "the grammar let the reply run on"
        mask = next_mask(matcher, tokenizer, tokens[-1] if tokens else None)
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        closing = [token for token in closers if allowed[token]]
        tokens.append(int(rng.choice(closing if closing and rng.random() < 0.7 else allowed.nonzero()[0])))
    return json.loads(tokenizer.decode_bytes(tokens[:-1]))


# A property's schema, a value that it must allow, one that it must not, and what the notice names.
SLOPPY = [
    ({"type": "object", "properties": {}}, {"any": 1}, 1, ""),
    ({"type": "object", "properties": {}, "additionalProperties": False}, {}, {"any": 1}, ""),
    ({"anyOf": [{"type": "object", "properties": {"a": {}}}, {"type": "null"}]}, {"a": 1}, {"b": 1}, ""),
    (STRING | {"pattern": r"^(?=.*(\d))(?<!x)[a-z\d]{2}$"}, "a1", "a1b", "pattern"),
    (STRING | {"pattern": ZOD_EMAIL, "format": "email"}, "a@b.cd", "a@b", "pattern"),
    (STRING | {"pattern": r"^\bab{,2}\Z"}, "abb", "abbb", "pattern"),
    (STRING | {"pattern": r"^(a)\1$", "maxLength": 2}, "aa", "aaa", "pattern"),
    (STRING | {"pattern": "(a", "maxLength": 2}, "b", "bbb", "pattern"),
    (STRING | {"pattern": "[z-a]", "maxLength": 2}, "b", "bbb", ""),
    (STRING | {"pattern": "^a$", "minLength": 3}, "bbb", "b", ""),
    (STRING | {"pattern": 5}, "b", 5, "pattern"),
    (STRING | {"format": "binary", "minLength": 1.0}, "b", "", "format"),
    (STRING | {"format": "date"}, "2026-01-31", "soon", ""),
    (STRING | {"minLength": 3, "maxLength": 2}, "b", 1, "maxLength minLength"),
    (STRING | {"maxLength": 2**53, "minLength": "1"}, "b", 1, ""),
    (STRING | {"nullable": True, "enum": ["a"]}, None, "b", ""),
    (STRING | {"enum": [1, 2]}, "1", 1, "enum"),
    (STRING | {"enum": []}, "a", 1, "enum"),
    (STRING | {"not": {"const": "a"}, "if": {}, "then": {}}, "b", 1, "if not"),
    (INTEGER | {"format": "int64", "minimum": 0, "maximum": 2**63 - 1}, 7, -1, ""),
    (INTEGER | {"minimum": 1, "exclusiveMinimum": True, "exclusiveMaximum": False}, 2, 1, ""),
    (INTEGER | {"exclusiveMinimum": 1, "exclusiveMaximum": 2}, 1, "a", ""),
    ({"type": "number", "multipleOf": 1e-12, "maximum": 1}, 0.5, 2, ""),
    ({"type": "str"}, "a", 1, ""),
    ({"type": ["Dict[str, int]", "None"]}, {"a": 1}, 1, ""),
    ({"type": "any", "maxLength": 1}, [1], "ab", "type"),
    ("float", 1.5, "a", ""),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1], ["a"], "uniqueItems"),
    ({"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [1, "a"], [1, "a", 2], ""),
    ({"anyOf": [{"not": {}}, STRING]}, "a", 1, ""),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a", ""),
    ({"allOf": [STRING, INTEGER], "maxLength": 1}, "a", "ab", ""),
    ({"properties": {"a": INTEGER | {"required": True}}, "required": True}, {"a": 1}, {}, ""),
    ({"properties": {"a": {}}, "required": ["a", "gone"], "additionalProperties": False}, {"a": 1}, {}, "required"),
    (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        {"a": 1},
        {"a": ""},
        "propertyNames",
    ),
    ({"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, {"ab": 1}, 1, ""),
    ({"$ref": "https://example.com/schema.json", "type": "string"}, "a", 1, "$ref"),
    ({"$ref": "#/$defs/Gone", "type": "string"}, "a", 1, "$ref"),
    ({"$ref": "#/definitions/Node"}, {"next": {"n": 1}}, {"next": {"n": "a"}}, ""),
    ({"allOf": [{"$ref": "#/$defs/Node"}], "description": "d"}, {"n": 1}, {"other": 1}, ""),
    ({"$ref": "#/$defs/Node", "properties": {"more": {}}, "required": ["more"]}, {"n": 1, "more": 1}, {"n": 1}, ""),
    ({"$ref": "#/properties/other~1one"}, 1, "a", ""),
    ({"$id": "T", "type": "array", "items": {"$ref": "T"}}, [[], [[]]], [1], ""),
    ({"$ref": "#/$defs/Endless"}, {"in": 1}, {}, "$ref"),
    ({"$id": "T", "required": ["a"], "additionalProperties": {"$ref": "T"}}, {"a": {"a": 1}}, {"a": {}}, "$ref"),
    ({"$ref": "#/$defs/Faulty"}, {"a": "b"}, {"a": 1}, ""),
]


@pytest.mark.parametrize(("schema", "good", "bad", "left_out"), SLOPPY, ids=lambda each: json.dumps(each)[:40])
def test_what_can_be_enforced_of_a_sloppy_schema_is(schema, good, bad, left_out):
    definitions = {
        "Node": NODE,
        "Endless": {"type": "object", "properties": {"in": {"$ref": "#/$defs/Endless"}}, "required": ["in"]},
        "Faulty": {"type": "object", "properties": {"a": STRING | {"pattern": "a$b"}}},
    }
    properties = {"it": schema, "other/one": INTEGER}
    tool = {"$schema": "custom", "type": "object", "properties": properties, "required": ["it"], "$defs": definitions}
    before = json.dumps(tool)
    matcher = matcher_of(tool)
    assert [allows(matcher, {"it": value}) for value in (good, bad)] == [True, False]
    assert not allows(matcher, {"it": good, "other/one": "a"})
    assert unenforced(tool) == left_out.split()
    assert json.dumps(tool) == before


@pytest.mark.parametrize("lenient", [False, True])
def test_no_properties_means_no_keys_only_at_the_top_of_a_tool(lenient):
    empty = {"type": "object", "properties": {}}
    assert not allows(matcher_of(empty, lenient), {"a": 1})
    nested = enforceable({"properties": {"a": empty}}, lenient=lenient)["properties"]["a"]
    assert allows(matcher_of(nested, lenient), {"a": 1})
    answer = constraint_grammar(Constraint("json_schema", json.dumps(empty), lenient))
    assert allows(compile_grammar(json.dumps({"grammars": [answer]}), vocabulary("bytes")), {"a": 1})


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        (STRING | {"pattern": "(?=a)"}, "look-around"),
        (STRING | {"format": "binary"}, "binary"),
        ({"type": "str"}, "str"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/Gone"}, "Gone"),
        ({"$schema": DRAFT_4, "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
    ],
)
def test_a_strict_schema_is_refused_by_name(schema, name):
    with pytest.raises(InvalidRequestError, match=f"(?s)it cannot be enforced.*{name}"):
        matcher_of(schema, lenient=False)


def random_schema(rng, depth=0):
    """A valid schema, all of which can be enforced, and a value of it."""
    kind = rng.choice(["integer", "string", "enum", *(["array", "object", "object", "anyOf"] if depth < 3 else [])])
    if kind == "integer":
        value = rng.randrange(-20, 20)
        return INTEGER | {"exclusiveMinimum": value - 1, "maximum": value + rng.randrange(9)}, value
    if kind == "string":
        return STRING | rng.choice([{"maxLength": 3}, {"pattern": "^[a-c]{2}$"}, {"const": "ab"}]), "ab"
    if kind == "enum":
        return {"enum": [None, 2.5, "é", [1]]}, rng.choice([None, 2.5, "é", [1]])
    schemas, values = zip(*(random_schema(rng, depth + 1) for _ in range(rng.randint(1, 3))), strict=True)
    if kind == "anyOf":
        return {"anyOf": list(schemas)}, rng.choice(values)
    if kind == "array":
        return {"type": "array", "prefixItems": schemas[1:], "items": schemas[0], "maxItems": 3}, [
            *values[1:],
            values[0],
        ]
    names = "abc"[: len(values)]
    schema = {"type": "object", "properties": dict(zip(names, schemas, strict=True)), "required": [names[-1]]}
    return schema, dict(zip(names, values, strict=True))


def spoilt(schema, rng, nonsense):
    """With more keywords here and there: comments and what no grammar enforces, or else nonsense."""
    if isinstance(schema, list):
        return [spoilt(each, rng, nonsense) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: spoilt(value, rng, nonsense) for key, value in schema.items()}
    if not schema.keys() & {"type", "enum", "anyOf"}:
        return copy
    if not nonsense:
        return copy | rng.choice([{}, {"if": False, "then": False}, {"format": "own"}, {"not": False}, {"title": "t"}])
    keywords = "type enum const $ref pattern format items prefixItems properties required additionalProperties anyOf "
    keywords += "oneOf allOf patternProperties minimum exclusiveMaximum multipleOf minLength minItems maxItems "
    keywords += "minProperties maxProperties nullable not $defs $id"
    values = [None, True, False, 0, -1, 2, 0.5, 1e300, 10**400, "", "#", "#/properties/a", "(", "a$b", "str", "array"]
    values += [[], {}, ["a", "z"], [False], [{"$ref": "#"}], {"$ref": "#"}, {"a": False}, {"(": 1}, [STRING, INTEGER]]
    return copy | {key: rng.choice(values) for key in rng.sample(keywords.split(), rng.randrange(4))}


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 400), marks=pytest.mark.slow)], ids=str)
def test_random_schemas_against_a_validator(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema, value = json.loads(json.dumps(random_schema(rng)))
        schema = spoilt(schema, rng, nonsense=False)
        validator = jsonschema.Draft202012Validator(schema)
        validator.validate(value)
        matcher = matcher_of(schema)
        assert allows(matcher, value), seed
        validator.validate(written(matcher, seed))

        arguments = written(matcher_of(spoilt(schema, rng, nonsense=True) | {"type": "object"}), seed)
        assert isinstance(arguments, dict), seed


@pytest.mark.slow
def test_the_tools_of_a_real_server_get_valid_arguments():
    for tool in json.loads(shared_text("github-mcp-tools.json")):
        matcher = matcher_of(tool["inputSchema"])
        for seed in range(3):
            jsonschema.validate(written(matcher, seed), tool["inputSchema"])
