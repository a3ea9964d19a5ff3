"""Checks a policy file against its JSON Schema, and words the errors for the file's author."""

import difflib
import json
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from importlib import resources
from operator import getitem
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from checkvalve.core.values import shown
from checkvalve.policy.reading.document import Document, Mistake

_TYPE_WORDS = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "null": "null",
}
_MOST_LISTED = 25
_STAND_INS = {"object": "{}", "array": "[]", "boolean": "false", "string": '"true"'}
_MOST_ROUNDS = 12


def schema_text() -> str:
    return resources.files(__package__).joinpath("schema.json").read_text()


@cache
def _validator() -> Draft202012Validator:
    return Draft202012Validator(json.loads(schema_text()))


def _closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.7)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close := _closest(word, choices):
        return f"Did you mean {close!r}?"
    if len(choices) > _MOST_LISTED:
        choices[_MOST_LISTED:] = [f"and {len(choices) - _MOST_LISTED} more"]
    return f"Known here: {', '.join(choices)}." if choices else "None is defined before this point."


def types_in_words(types: str | list[str]) -> str:
    """Of a schema's `type`."""
    return " or ".join(_TYPE_WORDS[name] for name in ([types] if isinstance(types, str) else types))


def check_shape(document: Document) -> bool:
    """Notes each mistake in the document, and mends its data so that the rest can be checked.

    Says whether the data now has a policy's shape.
    """
    for _ in range(_MOST_ROUNDS):
        errors = list(_validator().iter_errors(document.data))
        # A misspelt key may be the one that is missing, so its mapping is judged again first.
        misspelt = {tuple(e.absolute_path) for e in errors if e.validator == "additionalProperties"}
        errors = [
            e for e in errors if e.validator != "required" or tuple(e.absolute_path) not in misspelt
        ]
        for error in errors:
            if not document.is_mended(tuple(error.absolute_path)):
                document.mistakes += _explain(document, error)
        errors = [error for error in errors if "propertyNames" not in error.absolute_schema_path]
        if not errors or not isinstance(document.data, dict):
            return not errors
        for error in sorted(errors, key=lambda error: -len(error.absolute_path)):
            _mend(document, error)
    return False


def _mend(document: Document, error: ValidationError) -> None:
    path = tuple(error.absolute_path)
    schema: Any = error.schema
    given: Any = error.instance
    if error.validator == "additionalProperties":
        for key in [key for key in given if key not in schema["properties"]]:
            value, meant = given.pop(key), _closest(key, schema["properties"])
            if meant and meant not in given:
                given[meant] = value
                document.renamed((*path, key), (*path, meant))
    elif error.validator == "required":
        for key in set(schema["required"]) - given.keys():
            given[key] = None
            document.mended.add((*path, key))
    else:
        reduce(getitem, path[:-1], document.data)[path[-1]] = _stand_in(error)
        document.mended.add(path)


def _stand_in(error: ValidationError) -> Any:
    """A value that keeps the one rule; later rounds see to the others."""
    wanted: Any = error.validator_value
    if error.validator == "type":
        kind = wanted if isinstance(wanted, str) else wanted[0]
        return json.loads(_STAND_INS.get(kind, "1"))
    if error.validator in ("const", "minimum"):
        return wanted
    if error.validator == "enum":
        return wanted[0]
    if error.validator in ("pattern", "minLength"):
        return "1s" if _is_duration(error.schema) else "x"
    return [None] if error.validator == "minItems" else False


def _is_duration(schema: Any) -> bool:
    return bool(schema == _validator().schema["$defs"]["duration"])  # type: ignore[index]


def _explain(document: Document, error: ValidationError) -> Iterator[Mistake]:
    path = tuple(error.absolute_path)
    name = next((repr(part) for part in reversed(path) if isinstance(part, str)), "the policy")
    schema: Any = error.schema
    wanted: Any = error.validator_value
    given: Any = error.instance
    if error.validator == "additionalProperties":
        for key in given.keys() - schema["properties"].keys():
            hint = suggestion(key, schema["properties"])
            yield document.mistake((*path, key), f"unknown key {key!r} in {name}", hint)
    elif error.validator == "required":
        for key in set(wanted) - given.keys():
            about = schema["properties"][key].get("description", "")
            yield document.mistake(path, f"{name} needs {key!r}", about or f"Add {key}.")
    elif "propertyNames" in error.absolute_schema_path and error.validator == "pattern":
        hint = "Use ASCII letters, digits and _."
        yield document.mistake((*path, given), f"{given!r} cannot be a name", hint)
    elif _is_duration(schema):
        hint = "Write a number and its unit: 500ms, 30s, 10m, 24h or 7d."
        yield document.mistake(path, f"{name} must be a duration, not {shown(given)}", hint)
    elif error.validator in ("enum", "const"):
        choices = wanted if error.validator == "enum" else [wanted]
        hint = suggestion(str(given), map(str, choices))
        if str(given) in map(str, choices):
            hint = f"Write {given} without quotes."
        yield document.mistake(path, f"{name} cannot be {shown(given)}", hint)
    elif error.validator == "type":
        kinds = [wanted] if isinstance(wanted, str) else wanted
        cause = f"{name} must be {types_in_words(wanted)}"
        cause += "" if path[:1] == ("credentials",) else f", not {shown(given, 60)}"
        yield document.mistake(path, cause, _type_hint(kinds, given))
    elif error.validator == "pattern":
        hint = "Use ASCII letters, digits and _, and start with a letter."
        yield document.mistake(path, f"{name} cannot be {shown(given, 60)}", hint)
    elif error.validator == "not":
        yield document.mistake(path, f"{name} cannot be true", "It is on already; remove the key.")
    elif error.validator == "minimum":
        yield document.mistake(path, f"{name} cannot be {given}", f"Give at least {wanted}.")
    else:
        yield document.mistake(path, f"{name} cannot be empty", _type_hint([], None))


def _type_hint(kinds: list[str], given: Any) -> str:
    if given is None:
        return "Give it a value, or remove the key."
    if {"integer", "number"} & set(kinds) and isinstance(given, str):
        return "Write plain digits, such as 10000 or 2.5, with no quotes or separators."
    if "string" in kinds:
        return "Put the value in quotes."
    if "boolean" in kinds:
        return "Only true and false are booleans."
    if "array" in kinds:
        return "Write [a, b], or start each item with '- '."
    return "Check the indentation."
