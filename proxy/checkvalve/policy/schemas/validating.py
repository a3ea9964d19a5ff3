"""Checks a value against a JSON Schema, in a time that grows only with the value's size.

jsonschema gives the results and the messages, with its costly keywords replaced. For a schema that
uses only keywords on which the two agree, the far quicker jsonschema-rs lets a fitting value by.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import jsonschema_rs
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend
from referencing import Registry

from checkvalve.core.errors import TooLarge
from checkvalve.core.values import compact
from checkvalve.policy.schemas import patterns

Errors = Iterator[ValidationError]

_MOST_ERRORS = 20
_SECONDS = 0.05
_SECONDS_PER_CHARACTER = 1e-5
_NOT_ALIKE = ('"pattern', '"multipleOf"', '"$ref"', '"$dynamicRef"', '"$schema"', '"unevaluated')
_DESCENDING = ("items", "properties", "propertyNames", "additionalItems", "$ref", "$dynamicRef")
_budget: ContextVar["_Budget"] = ContextVar("budget")


class _Budget:
    """Alternatives that refer to themselves, or many slow searches, can still add up."""

    def __init__(self, value: Any) -> None:
        self._value, self._began = value, time.thread_time()

    @cached_property
    def _seconds(self) -> float:
        return _SECONDS + _SECONDS_PER_CHARACTER * min(len(compact(self._value)), 10**6)

    def check(self) -> None:
        if (used := time.thread_time() - self._began) > _SECONDS and used > self._seconds:
            raise TooLarge(
                f"The schema has used up its {self._seconds * 1000:.0f} ms on this value. "
                "One with fewer nested alternatives or simpler patterns needs less."
            )


def _matches(pattern: str, text: str) -> bool:
    _budget.get().check()
    return bool(patterns.search(pattern, text))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> Errors:
    for pattern, below in by_pattern.items() if isinstance(value, dict) else ():
        for name in (name for name in value if _matches(pattern, name)):
            yield from validator.descend(value[name], below, path=name, schema_path=pattern)


def _comparable(value: Any) -> Any:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, _comparable(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    # A number stands as text, as numbers whose hashes collide are easy to make.
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "number", repr(int(value) if value % 1 == 0 else float(value)), ...
    return value


def _unique_items(validator: Any, is_wanted: bool, value: Any, schema: Any) -> Errors:
    if is_wanted and isinstance(value, list) and len(set(map(_comparable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _limited(keyword: Callable[..., Any]) -> Callable[..., Errors]:
    def check(*given: Any) -> Errors:
        _budget.get().check()
        return itertools.islice(keyword(*given) or (), _MOST_ERRORS)

    return check


@cache
def _bounded(kind: Any) -> Any:
    def additional(validator: Any, wanted: Any, value: Any, schema: Any) -> Any:
        if (named := schema.get("patternProperties")) and isinstance(value, dict):
            value = {n: v for n, v in value.items() if not any(_matches(p, n) for p in named)}
            schema = {"properties": schema.get("properties", {})}
        return kind.VALIDATORS["additionalProperties"](validator, wanted, value, schema)

    keywords = {name: kind.VALIDATORS[name] for name in _DESCENDING if name in kind.VALIDATORS}
    keywords |= {"additionalProperties": additional, "patternProperties": _pattern_properties}
    limited = {name: _limited(keyword) for name, keyword in keywords.items()}
    own = {"pattern": _pattern, "uniqueItems": _unique_items}
    return extend(kind, limited | own)  # type: ignore[no-untyped-call]


class Validator:
    def __init__(self, schema: Any, kind: Any) -> None:
        self.schema, self._kind = schema, kind
        if isinstance(schema, dict):  # or a reference to the root would bring the usual class back
            schema = {name: value for name, value in schema.items() if name != "$schema"}
        # An empty registry: a reference is never fetched from the network.
        self._exact, self._bare = _bounded(kind)(schema, registry=Registry()), schema

    @cached_property
    def _quick(self) -> Any:
        text = compact(self._bare)
        if self._kind is Draft202012Validator and not any(word in text for word in _NOT_ALIKE):
            with contextlib.suppress(ValueError):
                return jsonschema_rs.Draft202012Validator(self._bare, validate_formats=False)
        return None

    def errors(self, value: Any) -> list[ValidationError]:
        """The first few. Raises TooLarge."""
        with contextlib.suppress(ValueError):  # it takes only plain JSON data
            if self._quick and self._quick.is_valid(value):
                return []
        _budget.set(_Budget(value))
        return list(itertools.islice(self._exact.iter_errors(value), _MOST_ERRORS))

    def is_valid(self, value: Any) -> bool:
        return not self.errors(value)
