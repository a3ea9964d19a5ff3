"""Gives the text of a query or form the types that a JSON Schema names."""

import re
from typing import Any

from checkvalve.core.values import Repeated
from checkvalve.policy.schemas.building import resolve
from checkvalve.policy.schemas.patterns import search
from checkvalve.wire.forms import Echoed
from checkvalve.wire.jsontext import given_twice, number

# No leading zeros: some servers read 010 as eight.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,40})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def typed(fields: dict[str, Any], schema: Any) -> dict[str, Any]:
    result: dict[str, Any] = _typed(fields, "args", [schema], schema)
    return result


def _branches(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """Every schema that may apply to one value."""
    found: list[dict[str, Any]] = []
    pending = list(schemas)
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and not any(schema is known for known in found):
            found.append(schema)
            pending += [
                *schema.get("allOf", ()),
                *schema.get("anyOf", ()),
                *schema.get("oneOf", ()),
            ]
            pending += [schema.get("then"), schema.get("else")]
            pending.append(resolve(root, schema.get("$ref", "")))
    return found


def _types(branches: list[dict[str, Any]]) -> set[str]:
    types: set[str] = set()
    for schema in branches:
        named = schema.get("type", ())
        types.update([named] if isinstance(named, str) else named)
        choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
        types.update(_JSON_TYPES.get(type(choice), "") for choice in choices)
        # Otherwise a bound with no type would pass any text.
        if not named and schema.keys() & _BOUNDS:
            types.add("number")
    return types


def _for_field(schema: dict[str, Any], name: str) -> list[Any]:
    patterns = schema.get("patternProperties", {})
    found = [child for pattern, child in patterns.items() if search(pattern, name)]
    if name in schema.get("properties", ()):
        found.append(schema["properties"][name])
    return found or [schema.get("additionalProperties")]


def _typed(value: Any, name: str, schemas: list[Any], root: Any) -> Any:
    branches = _branches(schemas, root)
    if not branches:
        return value
    types = _types(branches)
    if isinstance(value, Repeated) and "array" not in types:
        raise given_twice(name)
    if isinstance(value, list) and "object" in types and "array" not in types:
        value = {str(index): item for index, item in enumerate(value)}
    elif isinstance(value, Echoed) and "array" in types:
        value = [str(value)] * value.times
    elif not isinstance(value, list) and types - {"null"} == {"array"}:
        value = [value]

    if isinstance(value, dict):
        return {
            key: _typed(item, key, [c for s in branches for c in _for_field(s, key)], root)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_typed(item, name, [s.get("items") for s in branches], root) for item in value]
    return _scalar(value, types) if isinstance(value, str) else value


def _scalar(text: str, types: set[str]) -> Any:
    if types & {"integer", "number"} and _NUMBER.fullmatch(text):
        return number(text)
    if "boolean" in types and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "null" in types and "string" not in types and text in ("", "null"):
        return None
    return text
