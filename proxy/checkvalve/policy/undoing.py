"""The requests that take a call back, and what must not have changed before they are sent."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from checkvalve.core.address import plain_segments
from checkvalve.core.call import Scope
from checkvalve.core.ids import digest
from checkvalve.core.values import ABSENT, canonical, dig, shown
from checkvalve.core.verdicts import Ref
from checkvalve.masking.masker import Masker
from checkvalve.policy.functions.declared import as_ref
from checkvalve.policy.model import Api, Resource, Undo
from checkvalve.policy.requests import Read
from checkvalve.policy.routes import PROTOCOLS

MOST_REQUESTS = 100

# Every write moves these, the undo of a later call too. They say nothing that other fields do not.
_BOOKKEEPING = re.compile(
    r"(last_?)?(updated|modified|edited).*|_?(etag|version|rev(ision)?)", re.I
)
_LARGEST_FIELD = 2000


@dataclass(frozen=True)
class Snapshot:
    """A resource as a write left it."""

    fields: list[str]  # dotted
    is_whole: bool  # all other fields count too
    values: dict[str, Any] | None  # None if it did not exist

    @staticmethod
    def of(value: Any, fields: list[str], is_whole: bool) -> "Snapshot":
        if value is None:
            return Snapshot(fields, is_whole, None)
        values = {name: found for name in fields if (found := dig(value, name)) is not ABSENT}
        if is_whole:
            rest = _steady(value) if isinstance(value, dict) else {"its value": _steady(value)}
            values = rest | values
        small = {
            name: item if len(canonical(item)) <= _LARGEST_FIELD else f"(long, {digest(item)[:12]})"
            for name, item in values.items()
        }
        return Snapshot(fields, is_whole, small)

    def again(self, value: Any) -> "Snapshot":
        return Snapshot.of(value, self.fields, self.is_whole)

    def changes(self, value: Any, masker: Masker) -> list[str]:
        """Each difference in words."""
        then, now = self.values, self.again(value).values
        if then is None or now is None:
            return [] if then is now else ["it no longer exists" if now is None else "it exists"]
        old, new = masker.mask(then), masker.mask(now)
        return [
            f"{name} was {shown(old.get(name))} and is now {shown(new.get(name))}"
            for name in {**then, **now}
            if canonical(then.get(name)) != canonical(now.get(name))
        ]


def _steady(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _steady(v) for k, v in value.items() if not _BOOKKEEPING.fullmatch(k)}
    return list(map(_steady, value)) if isinstance(value, list) else value


def requests_of(undo: Undo, scope: Scope) -> list[Read]:
    if undo.each is None:
        return [undo.send.fill(scope)]
    items = undo.each.value(scope)
    if not isinstance(items, list) or len(items) > MOST_REQUESTS:
        raise undo.each.failure(f"it is no list of up to {MOST_REQUESTS} items")
    return [undo.send.fill({**scope, "item": item}) for item in items]


def named_unchanged(undo: Undo, scope: Scope) -> Iterator[Ref]:
    for expression in undo.unchanged:
        value = expression.value(scope)
        for item in value if isinstance(value, list) else [value]:
            if ref := as_ref(item):
                yield ref
            elif item is not None:
                raise expression.failure("it must be a resource, a list of them, or null")


def aimed_at(api: Api, request: Read) -> Iterator[Ref]:
    if request.method in PROTOCOLS:
        for resource in api.resources.values():
            read = resource.read.template
            is_alike = read.method == request.method and _same_subject(resource, request)
            if is_alike and (params := resource.read.recognise({}, request.query)):
                typed = {str(value): value for value in request.query.values()}
                yield Ref(api.name, resource.name, params, tuple(typed.get(p, p) for p in params))
        return
    segments = plain_segments(request.path.partition("?")[0])
    # POST /orders/7/cancel is about the order.
    for path in (segments, segments[:-1]) if request.method == "POST" else (segments,):
        for (resource, listing), named in api.resource_router.find("GET", path):
            if not listing and named and named.keys() == set(resource.read.params):
                yield Ref(
                    api.name, resource.name, tuple(map(named.__getitem__, resource.read.params))
                )
                return


def _same_subject(resource: Resource, request: Read) -> bool:
    """Many tools take an `id`, so `delete_note` must also have the name of `note` in it."""
    bare = re.compile(r"[\W_]")
    return bare.sub("", resource.name.lower()) in bare.sub("", request.path.lower())


def fields_at_stake(resource: Resource, undos: Collection[Undo], requests: list[Read]) -> list[str]:
    """The watched fields, and those that the undo writes or restores."""
    names = dict.fromkeys(resource.watch)
    for request in requests:
        for data in (request.query, request.json, request.form):
            names |= dict.fromkeys(data if isinstance(data, dict) else ())
    for expression in (e for undo in undos for e in undo.send.expressions):
        for fields in (expression.reads.get("state") or {}).values():
            names |= dict.fromkeys(fields or ())
    return list(names)
