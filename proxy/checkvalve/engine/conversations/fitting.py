"""The rules by which a call fits open proposals, on the values that the two share. No I/O.

A wrong link is worse than none, so a proposal that fits is given up only for one that explains all
that it does, and more.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from checkvalve.engine.conversations.stored import Open

_MOST_VALUES = 500
_LONG = 16  # two texts of this length are seldom equal by chance
_NUMBER = re.compile(r"-?\d{1,30}(\.\d{1,30})?")
_ID = re.compile(r"(?=.*\d)(?=.*[a-z])\S{2,200}|\S{1,64}@\S{1,200}|\d{6,30}")
_NO_ID = re.compile(r"v\d+\w{0,6}|\d{4}-\d\d-\d\dt\S*")  # an API's version, or a time
_ID_FIELD = re.compile(r"(?:^|[_\W])(?i:ids?)\]?$|[a-z]I[dD]s?$")
_READING_TOOL = re.compile(r"(?i)(?:^|__)(get|list|read|search|find|fetch|look_?up|show|view)")


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text and number in one spelling, with its field's name."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        for inner, item in items:
            yield from _leaves(item, inner)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        text = str(value).strip().lower().removeprefix("#")
        if text:
            yield name, _plain(Decimal(text)) if _NUMBER.fullmatch(text) else text


def _values(data: Any) -> list[tuple[str, str]]:
    return list(itertools.islice(_leaves(data), _MOST_VALUES))


def _plain(number: Decimal) -> str:
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _is_id(name: str, text: str) -> bool:
    is_shaped = len(text) <= 300 and _ID.fullmatch(text) and not _NO_ID.fullmatch(text)
    return bool(is_shaped or _ID_FIELD.search(name[-40:]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def text_value(text: str) -> str:
    """Empty for a text so short that it may be equal by chance."""
    return next((_digest(text) for _, text in _values(text) if len(text) >= _LONG), "")


def proposed_values(args: Any) -> tuple[list[list[str]], bool]:
    """Each with its other spellings; and whether one is an id."""
    found, spellings = _values(args), {}
    for name, text in found:
        spellings[text] = [text]
        if _NUMBER.fullmatch(text) and not _is_id(name, text):  # money often goes out in cents
            spellings[text].append(_plain(Decimal(text) * 100))
        elif "/" in text and len(text) <= 300 and " " not in text:  # a URL, or `owner/name`
            spellings[text].append(text.partition("?")[0].rstrip("/").rpartition("/")[2])
    values = [list(map(_digest, each)) for each in spellings.values()]
    return values, any(_is_id(*leaf) for leaf in found)


def ids_in(data: Any) -> list[str]:
    leaves = itertools.islice(_leaves(data), 10 * _MOST_VALUES)
    return list({_digest(text) for name, text in leaves if _is_id(name, text)})


@dataclass
class Shown:
    """The values of a call, as digests."""

    values: set[str] = field(default_factory=set)
    ids: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)  # long ones
    path: set[str] = field(default_factory=set)
    tools: Sequence[str] = ()  # its operations' names
    may_write: bool = False

    @staticmethod
    def of(path: Sequence[str], args: Any, tools: Sequence[str], may_write: bool) -> "Shown":
        shown = Shown(tools=[tool.lower() for tool in tools], may_write=may_write)
        for _, text in (in_path := _values(list(path))):
            shown.ids.update([_digest(text)] if text.isdecimal() else ())
        shown.path = {_digest(text) for _, text in in_path[1:]}  # the first names a collection
        for name, text in (*in_path, *_values(args)):
            shown.values.add(value := _digest(text))
            if _is_id(name, text):
                shown.ids.add(value)
            elif len(text) >= _LONG and " " in text:
                shown.texts.add(value)
        return shown


class Match(NamedTuple):
    proposal: Open
    shared: frozenset[str]  # the call's values that it explains
    is_whole: bool  # the call has every value of the proposal
    is_namesake: bool  # the call is to the tool that was proposed, as with MCP
    by_reply: bool


def _match(call: Shown, proposal: Open, learnt: Iterable[str]) -> Match | None:
    given = [call.values.intersection(spellings) for spellings in proposal.values]
    own, is_whole = frozenset[str]().union(*given), all(given)
    shared, name = own | call.ids.intersection(learnt), proposal.name.lower()
    is_namesake = any(name == tool or name.endswith(f"_{tool}") for tool in call.tools)
    # A small number or a common word proves nothing beside an id that the proposal does not have.
    fits = (
        shared & call.ids
        or (is_whole and is_namesake)
        or (is_whole and shared and not call.ids)
        or (
            shared & (call.texts | call.path) and not proposal.has_id and (is_whole or not call.ids)
        )
    )
    return Match(proposal, shared, is_whole, is_namesake, shared != own) if fits else None


def _beats(call: Shown, one: Match, other: Match) -> bool:
    if one.is_namesake != other.is_namesake:
        return one.is_namesake and one.is_whole and one.shared >= other.shared
    only_reads = [call.may_write and _READING_TOOL.search(m.proposal.name) for m in (one, other)]
    if not one.shared > other.shared:
        return False
    # The other's tool may add a value of its own, such as a status, but hardly an id or a sentence.
    more = one.shared - other.shared
    is_telling = bool(more & (call.ids | call.texts)) and not one.by_reply
    return (
        is_telling
        or one.is_namesake
        or (not other.is_whole and not one.by_reply)
        or bool(only_reads[1] and not only_reads[0])
    )


def best(call: Shown, proposals: Iterable[tuple[Open, Iterable[str]]]) -> list[Match]:
    """Each proposal comes with the ids that its earlier calls' replies had."""
    found = [match for each in proposals if (match := _match(call, *each))]
    kinds = {(m.shared, m.proposal.name, *m[2:]): m for m in found}.values()
    return [match for match in found if not any(_beats(call, kind, match) for kind in kinds)]
