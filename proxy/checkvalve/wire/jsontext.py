"""JSON that has exactly one meaning."""

import json
import math
from decimal import Decimal, InvalidOperation
from typing import Any

from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.values import canonical


class Rounded(float):
    """A number that a float cannot hold exactly."""

    exact: str


def too_deep(limit: int) -> TooLarge:
    return TooLarge(
        f"The request is nested more than {limit} levels deep; --max-depth raises that."
    )


def given_twice(name: str) -> Unreadable:
    return Unreadable(f"`{name[:100]}` is given more than once, with different values.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        for name, value in pairs:
            if value is not fields[name] and canonical(value) != canonical(fields[name]):
                raise given_twice(name)
    return fields


def number(text: str) -> int | float:
    """Whole numbers are integers, however they are written."""
    value = float(text)
    try:
        exact = Decimal(text)
    except InvalidOperation:
        value = math.inf
    if not math.isfinite(value):
        raise Unreadable(f"{text[:40]} is not a finite number.")
    if exact == exact.to_integral_value():
        return int(exact)
    if Decimal(repr(value)) == exact:
        return value
    rounded = Rounded(value)
    _, digits, exponent = exact.as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    rounded.exact = f"{significant}e{int(exponent) + len(digits) - len(significant)}"
    return rounded


_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=number, parse_constant=number
).decode


def too_many(what: str, limit: int) -> TooLarge:
    return TooLarge(f"The request has more than {limit} {what}; --max-values raises that.")


def _has_more_values(text: str, limit: int) -> bool:
    """Without building them: a few bytes of text make a hundred of memory."""

    def count(part: str) -> int:
        return part.count(",") + part.count("[") + part.count("{")

    if len(text) <= limit or count(text) <= limit:
        return False
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    if unescaped.count('"') > 4 * limit:  # a value has at most a name and a text
        return True
    return count("".join(unescaped.split('"')[::2])) > limit


def parse_json(text: str, depth: int, values: int = 0) -> Any:
    if values and _has_more_values(text, values):
        raise too_many("JSON values", values)
    try:
        value = _decode(text.removeprefix("\ufeff"))
    except RecursionError:
        raise too_deep(depth) from None
    except json.JSONDecodeError as error:
        raise Unreadable(f"The body is not valid JSON: {error}.") from None
    except ValueError:
        raise Unreadable("The body holds a number with too many digits.") from None
    if text.count("{") + text.count("[") > depth and _is_deeper(value, depth):
        raise too_deep(depth)
    return value


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, dict | list)
        ]
        if not level:
            return False
    return True


def lost_digits(value: Any, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], str]]:
    """Where rounding happened, and what stood there: two such numbers may differ."""
    if isinstance(value, Rounded):
        return [(path, value.exact)]
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [
            lost
            for name, item in items
            if not isinstance(item, str | int)
            for lost in lost_digits(item, (*path, str(name)))
        ]
    return []
