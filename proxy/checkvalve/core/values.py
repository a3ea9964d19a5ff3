"""Small operations on JSON values, text and durations."""

import json
import re
from decimal import Decimal
from typing import Any, Final

ABSENT: Final = object()

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
compact = json.JSONEncoder(separators=(",", ":")).encode

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h|d)")
_BLANK_LETTERS = frozenset("\u115f\u1160\u3164\uffa0\u2800\u034f")


class Redacted(str):
    """Text that holds no secret: it comes from the redactor, or has only our own words."""


class Repeated(list[Any]):
    """The differing values of a form or query field that no schema declares as a list.

    Servers disagree on which one counts, so an expression may not read it.
    """


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shown(value: Any, width: int = 200) -> str:
    """A value as short JSON, for a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else text[: width - 1] + "…"


def dig(value: Any, dotted: str) -> Any:
    """The field at `a.b.0`, or ABSENT."""
    for name in dotted.split("."):
        if isinstance(value, dict) and name in value:
            value = value[name]
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return ABSENT
    return value


def parse_duration(text: str) -> float:
    match = _DURATION.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is no duration; write 500ms, 30s, 10m, 24h or 7d")
    return float(match[1]) * _SECONDS[match[2]]


def rough_duration(seconds: float) -> str:
    """Seconds in the largest unit that fits twice: 45s, 12m, 3h."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{max(0, int(seconds))}s"


def exact_duration(seconds: float) -> str:
    """For a span that a policy or a person has set: 60h, and never 2d."""
    for unit, least in ("d", 2), ("h", 1), ("m", 1):
        if seconds >= least * _SECONDS[unit] and not seconds % _SECONDS[unit]:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def with_exact_numbers(value: Any) -> Any:
    """A copy in which each number that a float has rounded is text, with the digits as sent."""
    if isinstance(value, dict):
        return {name: with_exact_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(with_exact_numbers, value))
    if isinstance(value, float) and (digits := getattr(value, "exact", "")):
        return str(Decimal(digits).copy_sign(Decimal(value)))
    return value


def printable(text: str) -> str:
    """Text that cannot move the cursor, change colours, reorder or start a line."""
    if text.isprintable() and _BLANK_LETTERS.isdisjoint(text):
        return text
    return "".join(
        c if c.isprintable() and c not in _BLANK_LETTERS else c.encode("unicode_escape").decode()
        for c in text
    )
