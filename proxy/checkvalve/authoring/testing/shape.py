"""Checks a test file against its JSON Schema, and words the errors for the file's author."""

import json
import re
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from checkvalve.core.values import shown
from checkvalve.policy.reading.document import Document, Mistake, Path
from checkvalve.policy.reading.shape import suggestion, types_in_words


def schema_text() -> str:
    return resources.files(__package__).joinpath("schema.json").read_text()


@cache
def _schema() -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(schema_text())
    return schema


@cache
def step_kinds() -> list[str]:
    return [name.removesuffix("_step") for name in _schema()["$defs"] if name.endswith("_step")]


def mistakes_in(document: Document) -> Iterator[Mistake]:
    for error in Draft202012Validator(_schema()).iter_errors(document.data):
        yield from _worded(document, error)


def _worded(document: Document, error: ValidationError) -> Iterator[Mistake]:
    path: Path = tuple(error.absolute_path)
    given: Any = error.instance
    wanted: Any = error.validator_value
    schema: Any = error.schema
    subject = (
        repr(path[-1]) if path and isinstance(path[-1], str) else "this" if path else "the file"
    )
    match error.validator:
        case "anyOf":
            yield from _in_step(document, path, error)
        case "additionalProperties":
            known = schema["properties"]
            free = "|".join(schema.get("patternProperties", ["(?!)"]))
            for key in (key for key in given if key not in known and not re.match(free, key)):
                yield document.mistake((*path, key), f"unknown key {key!r}", suggestion(key, known))
        case "required":
            for key in (key for key in wanted if key not in given):
                hint = schema["properties"][key]["description"]
                yield document.mistake(path, f"{subject} needs {key!r}", hint)
        case "enum":
            hint = suggestion(str(given), wanted)
            if "lost" in wanted:
                hint += " A reply of text is written {$text: ...}."
            yield document.mistake(path, f"{subject} cannot be {shown(given, 60)}", hint)
        case "type":
            cause = f"{subject} must be {types_in_words(wanted)}, not {shown(given, 60)}"
            yield document.mistake(path, cause, schema.get("description", ""))
        case "minItems" | "minProperties":
            yield document.mistake(path, f"{subject} is empty", schema.get("description", ""))
        case "pattern":
            cause = f"{subject} cannot be {shown(given, 60)}"
            yield document.mistake(path, cause, schema["description"])
        case _:
            yield document.mistake(path, f"{subject}: {error.message}")


def _in_step(document: Document, path: Path, error: ValidationError) -> Iterator[Mistake]:
    """Only the errors against the kind of step that was meant."""
    step: Any = error.instance
    kinds = [key for key in step if key in step_kinds()] if isinstance(step, dict) else []
    if len(kinds) > 1:
        cause = f"one step cannot be both {kinds[0]!r} and {kinds[1]!r}"
        yield document.mistake((*path, kinds[1]), cause, "Start each step with '- '.")
    elif not kinds:
        first = next(iter(step), "") if isinstance(step, dict) else ""
        cause = f"unknown step {first!r}" if first else "a step is a mapping, such as call: GET /a"
        yield document.mistake(path, cause, suggestion(first, step_kinds()))
    else:
        for inner in error.context or ():
            if inner.relative_schema_path[0] == step_kinds().index(kinds[0]):
                yield from _worded(document, inner)
