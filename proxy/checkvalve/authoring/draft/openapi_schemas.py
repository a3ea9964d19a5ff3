"""Turns the schemas of a description or a tool into small ones that stand alone.

The result never refuses what the original accepts: where in doubt, it says less.
"""

from typing import Any
from urllib.parse import unquote

from checkvalve.policy.schemas.building import resolve

Schema = dict[str, Any]

_DEEPEST = 4
_LONGEST_CHAIN = 12
_MOST_PARTS = 1000  # references can make a few lines expand without bound
_MOST_CHOICES = 200
_LONGEST_NAME = 100
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_ALSO_INTEGER = ("int-or-string", "int64", "uint64")  # described as text, and sent as either
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def is_true(value: Any) -> bool:
    return value in (True, "True", "TRUE", "yes")


class References:
    """Follows references within one document. No other is ever opened."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self.lost: set[str] = set()

    def follow(self, value: Any) -> dict[str, Any]:
        found = mapping(value)
        for _ in range(_LONGEST_CHAIN):
            if not isinstance(reference := found.get("$ref"), str):
                return found
            if (target := resolve(self._root, unquote(reference))) is None:
                self.lost.add(reference)
            found = mapping(target) | {key: v for key, v in found.items() if key != "$ref"}
        return {}

    def simplified(self, schema: Any, deepest: int = _DEEPEST) -> Schema:
        return _Simplifier(self).of(schema, deepest, _LONGEST_CHAIN)


def types(schema: Schema) -> list[str]:
    named = schema.get("type", [])
    return [named] if isinstance(named, str) else list(named)


class _Simplifier:
    def __init__(self, references: References) -> None:
        self._references = references
        self._parts = _MOST_PARTS

    def of(self, given: Any, depth: int, chain: int) -> Schema:
        self._parts -= 1
        schema = self._references.follow(given)
        is_file = schema.get("format") == "binary"  # which `args` shows as a mapping
        if self._parts < 0 or not chain or is_file:
            return {}
        simple = _own_keywords(schema) | (self._inner(schema, depth - 1) if depth else {})
        for part in sequence(schema.get("allOf")):
            simple = both(simple, self.of(part, depth, chain - 1))
        choices = sequence(schema.get("anyOf") or schema.get("oneOf"))
        simple = both(simple, _either([self.of(choice, depth, chain - 1) for choice in choices]))
        if is_true(schema.get("nullable")) or is_true(schema.get("x-nullable")):
            return or_null(simple)
        return simple

    def _inner(self, schema: Schema, depth: int) -> Schema:
        inner: Schema = {}
        given = mapping(schema.get("properties"))
        required = [
            name
            for name in sequence(schema.get("required"))
            if isinstance(name, str)
            and len(name) <= _LONGEST_NAME
            and not is_true(self._references.follow(given.get(name)).get("readOnly"))
        ]
        if required:
            inner["required"] = list(dict.fromkeys(required))
        named = {name: field for name, field in given.items() if len(name) <= _LONGEST_NAME}
        if named:
            inner["properties"] = {n: self.of(f, depth, _LONGEST_CHAIN) for n, f in named.items()}
        is_whole = len(named) == len(given) and "patternProperties" not in schema
        if schema.get("additionalProperties") is False and is_whole:
            inner["additionalProperties"] = False
        if "prefixItems" not in schema and (
            items := "items" in schema and self.of(schema["items"], depth, _LONGEST_CHAIN)
        ):
            inner["items"] = items
        return inner


def _own_keywords(schema: Schema) -> Schema:
    own: Schema = {}
    named = sequence(schema.get("type")) or [schema.get("type")]
    named = ["null" if name is None and len(named) > 1 else name for name in named]
    if named == ["string"] and schema.get("format") in _ALSO_INTEGER:
        named.append("integer")
    if all(name in _TYPES for name in named):
        own["type"] = named[0] if len(named) == 1 else list(dict.fromkeys(named))
    choices = [schema["const"]] if "const" in schema else sequence(schema.get("enum"))
    if 0 < len(choices) <= _MOST_CHOICES and all(_is_choice(c, types(own)) for c in choices):
        own["enum"] = choices
    for key in _COUNTS:
        if type(schema.get(key)) is int and 0 <= schema[key] < 2**63:
            own[key] = schema[key]
    for key, exclusive in _BOUNDS.items():
        if _is_number(schema.get(key)):
            own[exclusive if schema.get(exclusive) is True else key] = schema[key]
        if _is_number(schema.get(exclusive)):
            own[exclusive] = schema[exclusive]
    return own


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and (value == 0 or 1e-20 < abs(value) < 1e20)


def _is_choice(value: Any, kinds: list[str]) -> bool:
    """Not if it is at odds with the type, as `enum: [1, 2]` for a string is."""
    if isinstance(value, str):
        return len(value) <= _LONGEST_NAME and (not kinds or "string" in kinds)
    return value is None or ((type(value) is bool or _is_number(value)) and kinds != ["string"])


def both(first: Schema, second: Schema) -> Schema:
    if not first or not second:
        return first or second
    merged = second | first
    merged.pop("additionalProperties", None)
    if "required" in merged:
        names = [*first.get("required", ()), *second.get("required", ())]
        merged["required"] = list(dict.fromkeys(names))
    if "properties" in merged:
        ours, theirs = first.get("properties", {}), second.get("properties", {})
        merged["properties"] = {n: both(ours.get(n, {}), theirs.get(n, {})) for n in ours | theirs}
    return merged


def _either(choices: list[Schema]) -> Schema:
    """anyOf also for oneOf: once simplified, two choices may both fit."""
    if not choices or not all(choices):
        return {}
    if all(choice.keys() == {"type"} for choice in choices):
        kinds = list(dict.fromkeys(kind for choice in choices for kind in types(choice)))
        return {"type": kinds if len(kinds) > 1 else kinds[0]}
    return {"anyOf": choices} if len(choices) > 1 else choices[0]


def or_null(schema: Schema) -> Schema:
    loose = dict(schema)
    if "type" in schema:
        loose["type"] = list(dict.fromkeys([*types(schema), "null"]))
    if "enum" in schema and None not in schema["enum"]:
        loose["enum"] = [*schema["enum"], None]
    if "anyOf" in schema:
        loose["anyOf"] = [*schema["anyOf"], {"type": "null"}]
    return loose
