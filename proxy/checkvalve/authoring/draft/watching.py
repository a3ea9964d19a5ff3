"""Picks a resource's watched fields: what its writes can change, and never ids or times."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from checkvalve.authoring.draft.model import Endpoint
from checkvalve.authoring.draft.naming import is_plain_name, last_parameter, path_shape, snake
from checkvalve.authoring.draft.outline import Outline
from checkvalve.masking.masker import Masker

_FEW = 12
_MOST = 60
_DEEPEST = 3
_STATES = ("status", "state", "phase")
_LABELS = ("login", "slug", "key", "name", "title")
# These never change, or only name something.
_ID = re.compile(r"(^|_)(s|u|uu|gu)?ids?$|_sid_|^(object|api_version)$")
# A link only names something, unless a write sets it, as one does a webhook's address.
_LINK = re.compile(r"(^|_)(urls?|uris?|href|links?)$")
# These change by themselves, and would make writes stale for nothing.
_MOVING = re.compile(
    r"(^|_)(at|time|timestamp|date|count|etag|created|updated|modified|expires)$"
    r"|^date_|_on$|^(resource_version|generation|last_(seen|login|used|active))$"
)
# These are measured, so they count only where a write sets them.
_MEASURED = re.compile(r"^(current|num|average)_|(^|_)(duration|uptime|usage)$")
_PAGING = re.compile(
    r"page|count$|cursor|^(next|prev|total|has_more|start|end|limit|offset|uri|url|meta|links)"
    r"|^(kind|api_version|object)$"
)
_MASKER = Masker()


def watched(read: Endpoint, writes: list[Endpoint], params: list[str]) -> list[str]:
    """The status, and what the writes set. Its other plain fields too, if they are few."""
    shape = path_shape(read.path)
    on_it = [w for w in writes if not w.is_http or path_shape(w.path).startswith(shape)]
    bodies = [write.body for write in on_it]
    if not read.reply.fields:  # a guess: the reply has what the writes send
        given = [name for body in bodies for name, f in _usable(body) if is_steady(f)]
        return [n for n in dict.fromkeys(["status", "state", *given]) if n not in params][:_MOST]
    prefix, reply = unwrapped(read.reply, bodies)
    # A field of the reply's own type is another such thing: its parent, say.
    fields = {n: f for n, f in _usable(reply) if n not in params and f is not reply}
    states = [name for name in _STATES if name in fields and fields[name].is_plain]
    states += [
        f"{name}.{inner}"
        for name in _STATES
        if name in fields
        for inner, field in fields[name].fields.items()
        if inner in _STATES and field.is_plain
    ]
    fields = {name: field for name, field in fields.items() if name not in _STATES}
    written = [
        leaf
        for body in bodies
        for name, field in fields.items()
        if (sent := field_like(_unwrapped_body(body, prefix), name)) and not sent.is_read_only
        for leaf in islice(_leaves(name, field, sent, _DEEPEST), _MOST)
    ]
    key = snake(last_parameter(read.path))  # {issue_number} is the reply's `number`
    fields = {n: f for n, f in fields.items() if not f"_{key}".endswith(f"_{snake(n)}")}
    plain = [n for n, field in fields.items() if field.is_plain and not _MEASURED.search(snake(n))]
    plain = [name for name in plain if not _is_link(name)]
    rest = plain if len(plain) <= _FEW or not written else []
    if written and on_it == writes and not any(n in fields and fields[n].is_plain for n in written):
        rest = []  # all that changes is nested, so the plain fields only say what it is
    if not written and (not plain or any(w.method in ("PUT", "PATCH") for w in on_it)):
        every = (leaf for n, f in fields.items() for leaf in _leaves(n, f, f, _DEEPEST))
        rest = [*rest, *islice((leaf for leaf in every if not _is_link(leaf)), _MOST)]
    naming = {f"metadata.{name}" for name in params}
    names = [name for name in dict.fromkeys([*states, *written, *rest]) if name not in naming]
    names.sort(key=lambda name: name.startswith("metadata."))  # the first to go, if it is too long
    if not names and is_page(reply):  # its items have times in them, so only their number is left
        names = [name for name in ("total_count", "total", "count") if name in reply.fields]
    return [prefix + name for name in names][:_MOST]


def _is_link(dotted: str) -> bool:
    return bool(_LINK.search(snake(dotted)))


def is_page(reply: Outline) -> bool:
    """One list, and beside it only what tells of its pages."""
    others = [field for name, field in reply.fields.items() if not _PAGING.search(snake(name))]
    return len(others) == 1 and "array" in others[0].kinds


def unwrapped(reply: Outline, bodies: list[Outline]) -> tuple[str, Outline]:
    """The thing itself, and the way to it, where a reply is such as {"data": {…}}."""
    inner = [name for name, field in reply.fields.items() if field.fields and is_plain_name(name)]
    sent = {snake(name) for body in bodies for name in body.fields} - set(inner)
    if sent & set(map(snake, reply.fields)):
        return "", reply
    for name in inner:
        if len(reply.fields) == 1 or name in ("data", "result"):
            return f"{name}.", reply.fields[name]
    return "", reply


def _unwrapped_body(body: Outline, prefix: str) -> Outline:
    return body.fields.get(prefix.rstrip("."), body)


def field_like(outline: Outline, name: str) -> Outline | None:
    """Some APIs take FriendlyName, and reply with friendly_name."""
    return next((f for other, f in outline.fields.items() if snake(other) == snake(name)), None)


def _usable(outline: Outline) -> Iterator[tuple[str, Outline]]:
    for name, field in outline.fields.items():
        is_fixed = is_constant(name, outline) or _ID.search(snake(name)) or field.format == "uuid"
        is_nameable = re.fullmatch(r"[A-Za-z_][\w-]{0,60}", name, re.ASCII)
        if is_nameable and not (is_fixed or _moves(name, field) or _MASKER.hides(name)):
            yield name, field


def is_constant(name: str, thing: Outline) -> bool:
    field = thing.fields[name]
    is_its_type = name in ("kind", "apiVersion") and "apiVersion" in thing.fields
    return is_its_type or (len(field.choices) == 1 and not field.is_nullable)


def _moves(name: str, field: Outline) -> bool:
    if field.kinds == {"boolean"}:
        return False
    return bool(_MOVING.search(snake(name))) or field.format.startswith(("date", "unix-time"))


@lru_cache(maxsize=4096)
def is_steady(field: Outline, depth: int = _DEEPEST) -> bool:
    """Nothing in it changes by itself, or is a secret, so it can be compared whole."""
    inner = (field.items if "array" in field.kinds else field).fields
    return not any(
        _moves(name, part) or _MASKER.hides(name) or (depth and not is_steady(part, depth - 1))
        for name, part in inner.items()
    )


def _leaves(path: str, field: Outline, sent: Outline, depth: int) -> Iterator[str]:
    if field.fields and sent.is_plain:  # the write names another thing, and the reply spells it out
        yield from [f"{path}.{label}" for label in _LABELS if label in field.fields][:1]
    elif is_steady(field):
        yield path
    elif depth:
        for name, inner in _usable(field):
            part = field_like(sent, name) if sent.fields else inner
            if part and not part.is_read_only:
                yield from _leaves(f"{path}.{name}", inner, part, depth - 1)
