"""Stands in, during a replay, for what the log masked, cut short or never had.

A `Lost` value stops any expression that reads it, so no verdict rests on `***`.
"""

import re
from collections.abc import Iterator
from typing import Any

from checkvalve.masking.masker import MASK
from checkvalve.policy.expressions import Failed

_CLIPPED = re.compile(r"… [0-9]+ more\Z")
_MASKED_FIELD = re.compile(
    rf"""(?:[>=:]\s*["']*|//){re.escape(MASK)}|{re.escape(MASK)}\([a-z-]+\)"""
)


class NotRecorded(Exception):
    def __init__(self, fact: str, why: str = "was not recorded") -> None:
        super().__init__(f"{fact} {why}")
        self.fact = fact


class Lost(Failed):
    def __init__(self, fact: str, why: str = "was not recorded") -> None:
        self._problem = fact, why

    @property
    def error(self) -> NotRecorded:  # type: ignore[override]
        return NotRecorded(*self._problem)


def restored(value: Any, name: str, *, computed: bool = False) -> Any:
    """A copy with `Lost` for each part that is not as it was. Computed text may hold a mask."""
    if isinstance(value, dict):
        return {k: restored(v, f"{name}.{k}", computed=computed) for k, v in value.items()}
    if isinstance(value, list):
        if value and isinstance(value[-1], str) and _CLIPPED.match(value[-1]):
            return Lost(name, "was too long to record")
        return [restored(item, name, computed=computed) for item in value]
    if isinstance(value, str):
        if MASK in value and (computed or value == MASK or _MASKED_FIELD.search(value)):
            return Lost(name, "is masked in the log")
        if value.endswith(" more") and _CLIPPED.search(value):
            return Lost(name, "was too long to record")
    return value


def losses(value: Any) -> Iterator[NotRecorded]:
    if isinstance(value, Lost):
        yield value.error
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from losses(item)


def whole(value: Any, name: str) -> Any:
    for loss in losses(restored(value, name)):
        raise loss
    return value
