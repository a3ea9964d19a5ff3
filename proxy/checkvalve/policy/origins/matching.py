"""When a text or a field holds a value.

ASCII case, runs of white space, and a URL's `http(s)://` and final slash do not count. The case of
a URL's path does, as two short links may differ in nothing else.
"""

import re
import string
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

Scalar = str | int | float | bool

# These are top-level domains too, but with no scheme and no path they nearly always name a file.
FILE_ENDINGS = {"md", "py", "sh", "rs", "pl", "so", "zip", "mov"}

_LONGEST = 2000  # no destination is longer, and each character costs time to compile
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_URL = re.compile(r"(?:https?://)?((?:[\w-]++\.)++[\w-]++(?::\d+)?)([/?#]\S*)?", re.I)
_JOINS = r"\w@/+\-"  # beside one of these, a value is part of something longer
# So it is beside an accent, a vowel sign or a character with no width. In each value's pattern,
# these would take long to compile. The range ends before the marks that emoji have.
_MARKS = {c for c in map(chr, range(0x2070)) if unicodedata.category(c) in ("Mn", "Mc", "Cf")}
_STARTS = rf"(?<![{_JOINS}])(?<!\w[.'’%&])(?!(?<=\d,)\d{{3}}(?!\d))"
_ENDS = rf"(?![{_JOINS}]|\.\w|(?<=\d),\d{{3}}(?!\d))"
_URL_ENDS = r"(?![?#&=%~][\w/]|:\d)"


def scalars(value: Any) -> Iterator[Scalar]:
    """Null names nothing, and so is none."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from scalars(item)
    elif value is not None:
        yield value


def to_trace(value: Any) -> list[Scalar | None]:
    """None stands for a value that holds nothing, such as an empty list."""
    return [*scalars(value)] or [None]


def spelt(value: Scalar) -> str:
    """As it is stored and looked for."""
    if isinstance(value, str):
        return " ".join(value.split())
    if isinstance(value, float) and abs(value) < 2**53:
        return str(int(value)) if value.is_integer() else f"{Decimal(repr(float(value))):f}"
    return str(value).lower()


def lower(text: str) -> str:
    """`str.lower` would also turn look-alikes, such as the Kelvin sign, into ASCII letters."""
    return text.lower() if text.isascii() else text.translate(_LOWER)


class Wanted:
    """A value that is being looked for."""

    def __init__(self, value: Scalar) -> None:
        # So large a fraction has lost digits, and may stand for another number.
        text = "" if isinstance(value, float) and not abs(value) < 2**53 else spelt(value)
        text = text if len(text) <= _LONGEST else ""
        self._head, self._tail, self._before, self._after = text, "", "", ""
        if not isinstance(value, str | bool):
            self._after = "0*" if "." in text else r"(?:\.0+)?"
        elif (url := _URL.fullmatch(text)) and not text.replace(".", "").isdecimal():
            self._head, self._tail = url[1], (url[2] or "").removesuffix("/")
            self._before, self._after = "(?ai:https?://)?", "/?" + _URL_ENDS
            if url.start(1) and not self._tail and lower(url[1]).split(".")[-1] in FILE_ENDINGS:
                self._before = "(?ai:https?://)"  # who names report.zip has not named a site
        self.hint = lower(self._head + self._tail)  # in the lower case of all text that holds it

    @cached_property
    def _token(self) -> re.Pattern[str]:
        value = f"(?ai:{re.escape(self._head)}){re.escape(self._tail)}"
        return re.compile(_STARTS + self._before + value + self._after + _ENDS)

    def is_all_of(self, field: str) -> bool:
        return bool(self.hint and self._token.fullmatch(field))

    def is_token_of(self, text: str) -> bool:
        spans = (found.span() for found in self._token.finditer(text)) if self.hint else ()
        return any(_MARKS.isdisjoint(text[at - 1 : at] + text[to : to + 1]) for at, to in spans)
