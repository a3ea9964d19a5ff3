"""Masks the fields of JSON data, headers and URLs by their names, and what the scanner finds."""

import copy
import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote_plus

from checkvalve.masking import names, texts
from checkvalve.masking.formats import CARD
from checkvalve.masking.scanner import Hit, Scanner, replaced

MASK = "***"
LONGEST_TEXT = 2000
SHORTEST_SECRET = 4  # a shorter one would be found inside any text

Found = set[str] | None  # if it is a set, each secret that is masked is added to it

_LONGEST_LIST = 200
_LEAST_CARD = 10**13
_JSON_TEXT = re.compile(r'[\s\[]*\{\s*"')  # such as a form field may hold
_SETTING = {"name", "value"}, {"key", "value"}, {"parameterkey", "parametervalue"}


def _with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is given twice must not hide one of its values from a reviewer."""
    found: dict[str, Any] = {}
    for at, (name, value) in enumerate(pairs):
        found[f"{name}[{at}]" if name in found else name] = value
    return found


class Masker:
    """Knows the usual secrets and a policy's `redact` fields, at any depth."""

    def __init__(self, redact: Iterable[str] = (), scanner: Scanner | None = None) -> None:
        self.redact, self.scanner = tuple(redact), scanner or Scanner()
        self._also: frozenset[tuple[str, str]] = frozenset()
        given = {names.bare(name.rpartition(".")[2]) for name in self.redact}

        @lru_cache(maxsize=4096)
        def hides(name: str) -> bool:
            parts = [*map(names.bare, re.split(r"[.\[]", name)), names.bare(name)]
            return any(part in given or names.is_secret(part) for part in parts)

        self.hides = hides
        self._shown_name = lru_cache(maxsize=4096)(self.free_text)

    def also(self, fields: Collection[tuple[str, str]]) -> "Masker":
        """One that hides these too. Each is a parent's name and a field's."""
        if not fields:
            return self
        wider = copy.copy(self)
        wider._also = self._also.union(fields)
        return wider

    def hides_below(self, parent: str, name: str) -> bool:
        if (parent, name) in self._also:
            return True
        return self.hides(name) or names.is_secret_below(parent, name)

    def mask(self, value: Any, *, clip: bool = True, parent: str = "", found: Found = None) -> Any:
        """A copy without secrets. With `clip`, very long texts and lists are cut short too."""
        if isinstance(value, str):
            may_have_fields = ":" in value or "=" in value or "<" in value
            value = self._text(value, parent, found) if may_have_fields else value
            if len(value) >= self.scanner.shortest:
                value = self.free_text(value)
            more = len(value) - LONGEST_TEXT
            return f"{value[:LONGEST_TEXT]}… {more} more" if clip and more > 0 else value
        if isinstance(value, dict):
            masker = self._beside(value, parent)
            masked = {
                name: _hidden(item, found)
                if masker.hides_below(parent, name)
                else masker.mask(item, clip=clip, parent=name, found=found)
                for name, item in value.items()
            }
            return self._with_names_masked(masked)
        if isinstance(value, list):
            if clip and len(value) > _LONGEST_LIST:
                value = [*value[:_LONGEST_LIST], f"… {len(value) - _LONGEST_LIST} more"]
            return [self.mask(item, clip=clip, parent=parent, found=found) for item in value]
        if isinstance(value, int) and value >= _LEAST_CARD and self.scanner.to_mask(str(value)):
            return self.free_text(str(value))
        return value

    def free_text(self, text: str) -> str:
        """Each secret gives way to the mask and its kind, as in `***(stripe-key)`."""
        hits = self.scanner.to_mask(text)
        return replaced(text, hits, lambda hit: _stand_in(hit, text)) if hits else text

    def _with_names_masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Text that is sent as a form becomes the name of a field."""
        shortest = self.scanner.shortest
        for name in fields:
            if len(name) >= shortest and (len(name) > 100 or self._shown_name(name) != name):
                return _with_repeats([(self.free_text(n), item) for n, item in fields.items()])
        return fields

    def _beside(self, fields: dict[str, Any], parent: str) -> "Masker":
        """For where one field says that another is a secret."""
        if "variables" in fields and isinstance(query := fields.get("query"), str):
            return self.also(
                [("variables", v) for v in texts.in_graphql(query, self.hides_below)[1]]
            )
        if "grant_type" in fields:
            return self.also([(parent, "code"), (parent, "device_code")])
        if len(fields) == 2 and set(map(str.lower, fields)) in _SETTING:  # as in an `env` list
            name, value = sorted(fields, key=str.lower)
            if isinstance(fields[name], str) and self.hides(fields[name]):
                return self.also([(parent, value)])
        return self

    def _text(self, text: str, parent: str, found: Found) -> str:
        if _JSON_TEXT.match(text):
            try:
                inner = json.loads(text, object_pairs_hook=_with_repeats)
                masked = self.mask(inner, clip=False, parent=parent, found=found)
                return text if masked == inner else json.dumps(masked)
            except (ValueError, RecursionError):
                pass
        pieces, at = [], 0
        for start, end in texts.secret_spans(text, self.hides_below):
            if start >= at:
                pieces += [text[at:start], _hidden(text[start:end], found)]
            at = max(at, end)
        return "".join([*pieces, text[at:]])

    def headers(
        self, headers: Iterable[tuple[str, str]], found: Found = None
    ) -> list[tuple[str, str]]:
        return [self._pair(name, value, "headers", found) for name, value in headers]

    def _pair(self, name: str, value: str, parent: str, found: Found) -> tuple[str, str]:
        [pair] = self.mask({name: value}, clip=False, parent=parent, found=found).items()
        return pair  # type: ignore[no-any-return]

    def target(self, target: str, found: Found = None) -> str:
        """A path and query, with their secrets masked and all else as it was spelt."""
        path, _, query = target.partition("?")
        if not query:
            return self.free_text(target)
        fields = [field.partition("=") for field in query.split("&")]
        pairs = [(unquote_plus(name), unquote_plus(value)) for name, _, value in fields]
        masker = self._beside(dict(pairs), "?").also([("?", name) for name in names.URL_SECRETS])
        shown = []
        for (spelt, equals, given), (name, value) in zip(fields, pairs, strict=True):
            masked = masker._pair(name, value, "?", found)[1]
            shown.append(
                spelt + equals + (quote(masked, "*()") if equals and masked != value else given)
            )
        return self.free_text(f"{path}?{'&'.join(shown)}")

    def secrets_in(self, value: Any) -> set[str]:
        found: set[str] = set()
        self.mask(value, clip=False, found=found)
        return found


def _stand_in(hit: Hit, text: str) -> str:
    """What looks like a card may be the payee or an id, which a reviewer must tell from another."""
    number = text[hit.start : hit.end].replace(" ", "").replace("-", "")
    last = number[-4:] if hit.kind == CARD and number.isdecimal() else ""
    return f"{MASK}({hit.kind}){last}"


def _hidden(value: Any, found: Found) -> str:
    if found is not None:
        found.update(scalars(value))
    return MASK


def scalars(value: Any) -> Iterator[str]:
    """Each text and number in JSON data, as text."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from scalars(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool) and value != "":
        yield str(value)


def without(value: Any, secrets: Collection[str]) -> Any:
    """A copy in which these values are masked wherever they stand, also inside a text."""
    if not secrets:
        return value
    longest_first = sorted((s for s in secrets if len(s) >= SHORTEST_SECRET), key=len, reverse=True)

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: scrub(inner) for name, inner in item.items()}
        if isinstance(item, list):
            return list(map(scrub, item))
        if any(text in secrets for text in scalars(item)):
            return MASK
        for secret in longest_first if isinstance(item, str) else ():
            item = item.replace(secret, MASK)
        return item

    return scrub(value)
