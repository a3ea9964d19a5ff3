"""Finds secrets by their shape or their value, in time linear in the text's size.

One pass of RE2 says which formats occur at all, which for most text is none. Only those are then
located. Encoded parts are decoded together, as one text, so that each costs no scan of its own.
"""

import base64
import binascii
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import re2

from checkvalve.masking.formats import CARD, FORMATS, SHORTEST, is_card_number

CREDENTIAL = "credential"
SHORTEST_CREDENTIAL = 8  # a shorter one would be found in ordinary text

_KINDS = list(FORMATS)
_LAYERS = 2  # such as base64 inside a URL
# A secret stands apart from other letters and digits, unless those end an escape.
_APART = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}}))(?:{})(?:(?<==)|(?![A-Za-z0-9]))"
# A card number is no part of a longer number, a fraction or an id.
_NUMBER_APART = r"(?:(?<![\w.+-])|(?<=\\[nrt])|(?<=[g-z][.-]))(?:{})(?!\w|[.-][0-9a-f])"
# Nor is it four of a row of four-digit numbers, or of an IBAN's groups.
_IN_A_ROW = re.compile(r"(?<=\b[A-Z0-9]{3}[0-9] )[0-9]{4} |[0-9 ]{19} [0-9]{4} [0-9]{4}\b")
_BASE64 = re.compile(r"(?:[\w+/-]{60,}+(?:\r?\n|(?:\\r)?\\n))++[\w+/-]*+|[\w+/-]{11,}+", re.ASCII)
_LINE_BREAK = re.compile(r"[\r\n]|\\[rn]")
_URL_WORD = re.compile(r"[\w.~%+*/-]++", re.ASCII)
_URL_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}|\w\+\w")
_STANDARD = str.maketrans("-_", "+/")
_ASCII_ONLY = bytes(byte if byte < 128 else 0 for byte in range(256))


class Hit(NamedTuple):
    start: int
    end: int
    kind: str


@cache
def _formats_in() -> Callable[[bytes], list[int] | None]:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    formats = re2.Set.SearchSet(options)
    for pattern in FORMATS.values():
        formats.Add(pattern.encode())
    formats.Compile()
    return formats.Match  # type: ignore[no-any-return]


@cache
def _locator(kind: str) -> re.Pattern[str]:
    return re.compile((_NUMBER_APART if kind == CARD else _APART).format(FORMATS[kind]), re.ASCII)


class Scanner:
    """One for each policy. It is filled in while the policy is compiled."""

    def __init__(self) -> None:
        self.shortest = SHORTEST  # no shorter text holds a secret
        self.is_asked = False  # an expression calls `secrets`
        self._credentials: set[str] = set()

    def know(self, credentials: Iterable[str]) -> None:
        self._credentials |= {value for value in credentials if len(value) >= SHORTEST_CREDENTIAL}
        self.shortest = min([SHORTEST, *map(len, self._credentials)])

    def kinds(self, value: Any) -> list[str]:
        """Those in a text, or in the names and values of JSON data."""
        return sorted({hit.kind for hit in self._find("\0".join(_texts(value)), _LAYERS)})

    def to_mask(self, text: str) -> list[Hit]:
        """Every call's values come here, so only a policy that asks pays for decoding."""
        return self._find(text, _LAYERS if self.is_asked else 0)

    def _find(self, text: str, layers: int) -> list[Hit]:
        hits = []
        for number in _formats_in()(text.encode(errors="replace")) or ():
            kind = _KINDS[number]
            hits += [
                Hit(*found.span(), kind)
                for found in _locator(kind).finditer(text)
                if kind != CARD
                or (is_card_number(found[0]) and not _IN_A_ROW.match(text, found.start()))
            ]
        for value in self._credentials:
            if value in text:
                hits += [Hit(*m.span(), CREDENTIAL) for m in re.finditer(re.escape(value), text)]
        if layers:
            # A part that holds a secret as it stands is not masked whole for holding it decoded.
            plain = _blanked(text, hits)
            hits += self._in_urls(plain, layers - 1)
            hits += self._in_base64(plain, layers - 1)
        return hits

    def _in_urls(self, text: str, layers: int) -> Iterator[Hit]:
        if "%" not in text and "+" not in text:
            return
        words = [word for word in _URL_WORD.finditer(text) if _URL_ESCAPE.search(word[0])]
        # `+` is a space in a form, and itself in a path.
        for plus in ("+", "%2B") if words else ():
            decoded = [unquote_plus(word[0].replace("+", plus)) + "\0" for word in words]
            ends = list(accumulate(map(len, decoded)))
            for hit in self._find("".join(decoded), layers):
                yield Hit(*words[bisect_right(ends, hit.start)].span(), hit.kind)

    def _in_base64(self, text: str, layers: int) -> Iterator[Hit]:
        runs = [run for run in _BASE64.finditer(text) if len(run[0]) * 3 >= self.shortest * 4]
        if not runs:
            return
        # Each `A` is six zero bits, so the runs are decoded with NULs between them.
        bare = (_LINE_BREAK.sub("", run[0]) for run in runs)
        padded = [run + "A" * (4 + -len(run) % 4) for run in bare]
        ends, joined = list(accumulate(map(len, padded))), "".join(padded).translate(_STANDARD)
        for shift in range(4):  # in a path or after a prefix, it may begin anywhere in its run
            decoded = binascii.a2b_base64(joined[shift:] + "A" * shift)
            for hit in self._find(decoded.translate(_ASCII_ONLY).decode(), layers):
                yield Hit(*runs[bisect_right(ends, shift + hit.start * 4 // 3)].span(), hit.kind)


def _blanked(text: str, hits: list[Hit]) -> str:
    return replaced(text, hits, lambda hit: "\0" * (hit.end - hit.start)) if hits else text


def replaced(text: str, hits: list[Hit], stand_in: Callable[[Hit], str]) -> str:
    """Of hits that overlap, the later one is cut down to what is left of it."""
    pieces, at = [], 0
    for start, end, kind in sorted(hits, key=lambda hit: (hit.start, -hit.end)):
        if end > at:
            pieces += [text[at:start], stand_in(Hit(max(at, start), end, kind))]
            at = end
    return "".join([*pieces, text[at:]])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield str(name)
            yield from _texts(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, int):
        yield str(value)


def secret_parts(header_value: str) -> list[str]:
    """What is secret in a credential's header: not its scheme, and of `Basic` the password too."""
    scheme, _, token = header_value.partition(" ")
    if scheme.lower() == "basic":
        try:
            user, _, password = base64.b64decode(token).decode().partition(":")
        except ValueError:
            return [token]
        return [token, password or user]
    return [token.strip() or header_value]
