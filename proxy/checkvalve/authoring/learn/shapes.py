"""The shape of the values that were seen in one place. It keeps none of them, only extremes."""

import re
from dataclasses import dataclass, field
from typing import Any

from checkvalve.authoring.draft.naming import is_plural, words
from checkvalve.authoring.learn.paths import looks_fixed
from checkvalve.masking.masker import MASK, Masker

DECIMAL = r"^-?[0-9]{1,15}(\.[0-9]+)?$"

_DEEPEST = 4
_MOST_FIELDS = 60
_ENOUGH_TO_REQUIRE = 3
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_AMOUNTS = {"amount", "total", "price", "cost", "quantity", "qty", "cents", "fee", "credits"}
_FREE_FORM = {"metadata", "by", "map", "env", "per"}
_MASKER = Masker()


def is_amount(name: str) -> bool:
    return bool(_AMOUNTS & set(words(name)[-1:])) or words(name)[:1] == ["amount"]


@dataclass
class Shape:
    count: int = 0
    kinds: set[str] = field(default_factory=set)
    objects: int = 0
    fields: dict[str, "Shape"] = field(default_factory=dict)
    items: "Shape | None" = None
    numbers: int = 0  # also those that came as text, as all do in a form
    least: float = 0
    most: float = 0

    def add(self, value: Any, name: str = "", depth: int = 0) -> None:
        self.count += 1
        # A long number that looks like a card's is logged as text.
        is_masked = isinstance(value, str) and value.startswith(MASK)
        if is_masked or _MASKER.hides(name) or depth > _DEEPEST:
            self.kinds.add("any")
        elif isinstance(value, dict):
            self.kinds.add("object")
            self.objects += 1
            # The keys of `scores` or `metadata` are values too.
            is_map = is_plural(name) or _FREE_FORM & set(words(name))
            for key, item in () if is_map else value.items():
                if looks_fixed(key) and (key in self.fields or len(self.fields) < _MOST_FIELDS):
                    self.fields.setdefault(key, Shape()).add(item, key, depth + 1)
        elif isinstance(value, list):
            self.kinds.add("array")
            for item in value[:100]:
                self.items = self.items or Shape()
                self.items.add(item, "", depth + 1)
        else:
            # A request is read into subclasses of text and of numbers too.
            self.kinds.add(next(word for kind, word in _KINDS.items() if isinstance(value, kind)))
            if is_amount(name) and (number := as_number(value)) is not None:
                self.numbers += 1
                self.least, self.most = min(self.least, number), max(self.most, number)

    @property
    def is_amount(self) -> bool:
        return self.numbers == self.count > 0

    def schema(self) -> dict[str, Any]:
        if "any" in self.kinds or self.kinds <= {"null"}:
            return {}
        kinds = sorted(self.kinds - ({"integer"} if "number" in self.kinds else set()))
        schema: dict[str, Any] = {"type": kinds if len(kinds) > 1 else kinds[0]}
        if self.is_amount and "string" in kinds:  # a form's text becomes a number; JSON's stays
            pattern = DECIMAL if self.least < 0 else DECIMAL.replace("-?", "")
            schema = {"type": ["number", "string"], "pattern": pattern}
        if self.is_amount and self.least >= 0:
            schema["minimum"] = 0
        always = [name for name, shape in self.fields.items() if shape.count == self.objects]
        if always and self.objects >= _ENOUGH_TO_REQUIRE:
            schema["required"] = always
        if self.fields:
            schema["properties"] = {name: shape.schema() for name, shape in self.fields.items()}
        if self.items and (items := self.items.schema()):
            schema["items"] = items
        return schema


def as_number(value: Any) -> float | None:
    is_number = (type(value) is int or isinstance(value, float)) and abs(value) < 10**15
    is_text = isinstance(value, str) and re.fullmatch(DECIMAL, value)
    return float(value) if is_number or is_text else None
