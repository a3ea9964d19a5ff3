"""The JSON Schemas that policies give for `args`."""

import json
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for

from checkvalve.core.values import ABSENT, canonical, dig, shown
from checkvalve.policy.reading.document import Path
from checkvalve.policy.reading.shape import suggestion
from checkvalve.policy.schemas.validating import Validator

_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED_SCHEMAS = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames", "not"),
    *("allOf", "anyOf", "oneOf", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties", "additionalItems"),
)
_NOTES = (
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$comment", "title", "description"),
    *("default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("minContains", "maxContains", "contentEncoding", "contentMediaType", "contentSchema"),
    *("exclusiveMinimum", "exclusiveMaximum"),
)
_ON_THE_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_MOST_APPLIED = 10_000
_LONGEST_CHAIN = 100
_SCHEMA_HINTS = {
    "type": "Types are object, array, string, integer, number, boolean and 'null'.",
    "required": "List the names on the object: required: [a, b].",
    "nullable": "Add 'null' to the type: type: [string, 'null'].",
}


class SchemaMistake(Exception):
    """The first mistake in a schema; `others` has the rest."""

    def __init__(self, path: Path, cause: str, hint: str) -> None:
        self.path, self.cause, self.hint = path, cause, hint
        self.others: list[SchemaMistake] = []


def build_validator(schema: Any) -> Any:
    is_named = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    kind = validator_for(schema, default=Draft202012Validator) if is_named else Draft202012Validator
    if mistakes := list(_mistakes(schema, kind)):
        mistakes[0].others = mistakes[1:]
        raise mistakes[0]
    return Validator(schema, kind)


def _mistakes(schema: Any, kind: Any) -> Iterator[SchemaMistake]:
    keywords = {*kind.VALIDATORS, *_NAMED_SCHEMAS, *_NESTED_SCHEMAS, *_NOTES}
    sizes: dict[int, float] = {}
    for path, part in _subschemas(schema, ()):
        for at, message in _invalid(kind, canonical(_own_keywords(part))):
            hint = _SCHEMA_HINTS.get(str(at[0]), "") if at else ""
            yield SchemaMistake((*path, *at), f"this is not a valid JSON Schema: {message}", hint)
        # JSON Schema ignores a misspelt keyword, and the check would be lost without a word.
        for key in part.keys() - keywords:
            if not key.startswith("x-"):
                hint = _SCHEMA_HINTS.get(key) or suggestion(key, sorted(keywords))
                yield SchemaMistake((*path, key), f"unknown schema keyword {key!r}", hint)
        if not isinstance(reference := part.get("$ref"), str):
            continue
        if not isinstance(resolve(schema, reference), dict | bool):
            hint = "Only references into the same schema work, such as '#/$defs/name'."
            yield SchemaMistake((*path, "$ref"), f"{reference!r} leads nowhere", hint)
        elif _applied(part, schema, sizes, 0) > _MOST_APPLIED:
            hint = "Look for references that contain each other."
            yield SchemaMistake((*path, "$ref"), "the schema expands without bound", hint)
            return


def _own_keywords(part: dict[str, Any]) -> dict[str, Any]:
    """Without the schemas inside it. Checking one is slow, and most are then the same."""
    own = dict(part)
    for key, value in part.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            keeps_names = key == "patternProperties"
            own[key] = {
                name: {} if isinstance(item, dict) else item
                for name, item in value.items()
                if keeps_names or not isinstance(item, dict)
            }
        elif key in _NESTED_SCHEMAS and isinstance(value, dict):
            own[key] = {}
        elif key in _NESTED_SCHEMAS and isinstance(value, list):
            own[key] = [{} if isinstance(item, dict) else item for item in value]
    return own


@lru_cache(maxsize=4096)
def _invalid(kind: Any, text: str) -> list[tuple[Path, str]]:
    meta = kind(kind.META_SCHEMA, format_checker=kind.FORMAT_CHECKER)
    try:
        errors = {tuple(error.path): error.message for error in meta.iter_errors(json.loads(text))}
    except OverflowError:
        return [((), "a pattern is too large")]
    return list(errors.items())


def _applied(part: Any, root: Any, sizes: dict[int, float], depth: int) -> float:
    """How many schemas one value is checked against: without end, if they form a ring."""
    if not isinstance(part, dict):
        return 1
    if id(part) not in sizes:
        sizes[id(part)] = math.inf
        inner = [resolve(root, str(part.get("$ref", "")))]
        for value in map(part.get, _ON_THE_SAME_VALUE):
            inner += value if isinstance(value, list) else [value]
        if depth < _LONGEST_CHAIN:
            sizes[id(part)] = 1 + sum(_applied(p, root, sizes, depth + 1) for p in inner if p)
    return sizes[id(part)]


def resolve(schema: Any, reference: str) -> Any:
    if reference == "#":
        return schema
    if not reference.startswith("#/"):
        return None
    for part in reference[2:].split("/"):
        name = part.replace("~1", "/").replace("~0", "~")
        schema = schema.get(name, ABSENT) if isinstance(schema, dict) else dig(schema, name)
    return None if schema is ABSENT else schema


def _subschemas(schema: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _subschemas(item, (*path, index))
    elif isinstance(schema, dict):
        yield path, schema
        for key in schema.keys() & _NESTED_SCHEMAS:
            yield from _subschemas(schema[key], (*path, key))
        for key in _NAMED_SCHEMAS:
            named = schema.get(key)
            for name, item in named.items() if isinstance(named, dict) else ():
                yield from _subschemas(item, (*path, key, name))


def broken_keyword(validator: Any, value: Any) -> str | None:
    """In the schema's own words, so that it shows nothing of the value."""
    error = best_match(validator.errors(value))
    return None if error is None else ".".join(map(str, error.absolute_schema_path)) or "false"


def why_unfit(validator: Any, args: Any, shown_args: Callable[[], Any]) -> str:
    """The field and the rule that it breaks, with its value as it is in the redacted arguments."""
    if (error := best_match(validator.errors(args))) is None:
        return ""
    field, value = ".".join(map(str, error.absolute_path)), shown_args()
    for step in error.absolute_path:
        value = value[step] if isinstance(value, dict | list) else value
    quoted = repr(error.instance)
    message = error.message.replace(quoted, shown(value, 80), 1)
    return f"`{field}` breaks the schema: {message[:300]}." if field else f"{message[:300]}."
