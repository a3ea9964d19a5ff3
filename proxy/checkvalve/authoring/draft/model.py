"""A policy in the making: what `init` and `learn` have found out about an API."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from checkvalve.authoring.draft.naming import (
    identifier,
    unused,
    words,
)
from checkvalve.authoring.draft.outline import Outline
from checkvalve.core.address import BaseUrl, is_loopback, plain_segments
from checkvalve.core.errors import UsageError
from checkvalve.policy.compiling.hidden import covering
from checkvalve.policy.routes import PARAMETER, PROTOCOLS, Pattern, Router, split_request

WEBSOCKET = "any_websocket"


@dataclass(frozen=True)
class Ceiling:
    """The most that one call, and all calls of a day, may put in a field."""

    field: str
    value: str  # the expression for it
    each: int
    daily: int | None


@dataclass(frozen=True)
class Recovery:
    """A read-back or an undo, with what its test needs."""

    rule: dict[str, Any]  # as the policy has it
    other: "Endpoint"  # the read that it rests on, or the delete that it sends
    fields: list[str] = field(default_factory=list)  # those that it compares, restores or names
    place: str = ""  # the field of the reply that has the list or the thing
    stamp: dict[str, Any] = field(default_factory=dict)  # a new item's time and author
    notes: list[str] = field(default_factory=list)
    caller: tuple["Endpoint", str] | None = None  # the read that names the caller, and its field


@dataclass(eq=False)
class Endpoint:
    """One kind of call, which becomes one action. Its texts come from outside."""

    name: str
    method: str  # or a protocol
    path: str  # or a tool's or field's name
    is_read: bool
    about: list[str] = field(default_factory=list)
    schema: dict[str, Any] | None = None
    query: frozenset[str] = frozenset()  # the fields of `schema` that go in the URL
    tags: tuple[str, ...] = ()
    is_destructive: bool = False
    is_list: bool = False
    maybe_verb: str = ""  # the path's last parameter, if a verb could stand in its place
    body: Outline = field(default_factory=Outline)  # all that it can be given
    expected: list[str] = field(default_factory=list)  # required, if it is given a body at all
    is_opaque: bool = False  # its body may be one in which no rule sees fields
    takes_json: bool = False
    takes_any_type: bool = False
    reply: Outline = field(default_factory=Outline)
    gives_json: bool = True
    gives_text: bool = False  # or nothing but a status, as a check for membership does
    statuses: frozenset[str] = frozenset()
    upgrades: bool = False  # to a WebSocket, say
    hold: str = ""  # why it always needs a person, if it is not destructive
    held_fields: list[str] = field(default_factory=list)
    reconcile: Recovery | None = None
    undo: Recovery | None = None
    ceilings: list[Ceiling] = field(default_factory=list)
    hourly: int | None = None
    state: dict[str, str] = field(default_factory=dict)

    @property
    def request(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def is_http(self) -> bool:
        return self.method not in PROTOCOLS

    @property
    def pattern(self) -> Pattern:
        """Raises ValueError if a policy cannot name it exactly."""
        if re.search(r"[*?#]|\$\{|%(2[AF]|7[BD])", self.path, re.IGNORECASE):
            raise ValueError("it has a character that a match would read in another way")
        if not self.path.isprintable():
            raise ValueError("it has a control character")
        if self.method == "POST" and re.search(r"/(graphql|mcp)/?$", self.path, re.IGNORECASE):
            raise ValueError("one action there would let every mutation or tool pass")
        return Pattern.parse(*split_request(self.request))

    @property
    def is_held(self) -> bool:
        return self.is_destructive or bool(self.hold)

    @property
    def needs(self) -> list[str]:
        return list(dict.fromkeys([*self.required, *self.expected]))

    @property
    def checks_verb(self) -> bool:
        return bool(self.maybe_verb) and not self.is_read and not self.is_held

    @property
    def properties(self) -> dict[str, Any]:
        return dict((self.schema or {}).get("properties", {}))

    @property
    def required(self) -> list[str]:
        return list((self.schema or {}).get("required", ()))


@dataclass
class Resource:
    read: Endpoint
    params: list[str]
    watch: list[str]
    is_guess: bool  # nothing said which fields it has
    is_text: bool = False  # its reply has no fields, and is compared whole


@dataclass
class Draft:
    api: str
    upstreams: list[str]
    origin: str  # one sentence on where it came from
    endpoints: list[Endpoint] = field(default_factory=list)
    resources: dict[str, Resource] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what was left out, and why
    hourly: int | None = None  # for all writes together

    @property
    def refuses_websockets(self) -> bool:
        """An action for a GET would let one through, which no action at all would not."""
        return any(endpoint.method == "GET" for endpoint in self.endpoints)

    def summary(self) -> dict[str, int]:
        writes = [endpoint for endpoint in self.endpoints if not endpoint.is_read]
        return {
            "total": len(writes),
            "refetch": sum(any(self.resources[n].watch for n in w.state) for w in writes),
            "read_back": sum(bool(w.reconcile) for w in writes),
            "undo": sum(bool(w.undo) for w in writes),
            "held": sum(w.is_held for w in writes),
            "limited": sum(bool(w.hourly) and not w.is_held for w in writes),
        }

    def summary_text(self) -> str:
        return (
            "Writes: {total}. With a re-fetch: {refetch}, a read-back: {read_back}, "
            "an undo: {undo}. Always held: {held}. Sent with no person, up to a limit: {limited}."
        ).format(**self.summary())

    def take(self, endpoints: Iterable[Endpoint]) -> None:
        """Gives each a name of its own, and puts the most exact first: the first match wins."""
        nameable, left_out = [], []
        for endpoint in endpoints:
            try:
                nameable.append((endpoint.pattern, endpoint))
            except ValueError as error:
                self.notes.append(f"No action for {endpoint.request}: {error}.")
                left_out.append(endpoint)
        nameable.sort(key=lambda pair: (_rank(pair[0]), not pair[1].is_destructive))
        router: Router[Endpoint] = Router()
        names = {WEBSOCKET}
        for pattern, endpoint in nameable:
            if earlier := covering(router, pattern):
                self.notes.append(f"{endpoint.request} counts as {earlier[0].request}.")
                earlier[0].is_destructive |= endpoint.is_destructive
                earlier[0].schema = None
                continue
            router.add(pattern, endpoint)
            endpoint.name = unused(identifier(endpoint.name, "call"), names)
            names.add(endpoint.name)
            self.endpoints.append(endpoint)
        for endpoint in left_out:
            for other in passes_as(router, endpoint):
                self.notes.append(f"{other.request} is held, as it also takes {endpoint.request}.")
                other.is_destructive = True


def passes_as(router: Router[Endpoint], write: Endpoint) -> list[Endpoint]:
    """The actions that would take a write that has none of its own."""
    if write.is_read or not write.is_http:
        return []
    path = PARAMETER.sub("\0", re.split("[?#]", write.path)[0])
    return [found for found, _ in router.find(write.method, plain_segments(path))]


def _rank(pattern: Pattern) -> list[tuple[int, int, str]]:
    ranks = []
    for segment in pattern.segments:
        fixed = PARAMETER.sub("", segment)
        kind = 1 if fixed == segment else 4 if "...}" in segment else 2 if fixed else 3
        ranks.append((kind, -len(fixed) if kind == 2 else 0, fixed.lower()))
    # A path that ends with {rest...} also matches all that go on from there.
    return [*ranks, (0 if pattern.rest_at is None else 5, 0, "")]


def base_url(text: str) -> BaseUrl:
    """Raises ValueError. A policy would fill `${env.NAME}` in with a secret."""
    if not text.isprintable() or re.search(r"[{}\s]", text):
        raise ValueError("a base URL has no braces, spaces or control characters")
    return BaseUrl.parse(text)


def given_url(option: str, text: str) -> BaseUrl:
    try:
        return base_url(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None


def as_written(url: BaseUrl) -> str:
    return str(url) + ("/" if url.slash and url.path else "")


def api_name(url: BaseUrl, title: str = "") -> str:
    """`github` for api.github.com; the title where the host says nothing."""
    labels = [label for label in url.host.split(".")[:-1] if label not in ("api", "www", "*")]
    labels = [label for label in labels if label not in ("co", "com", "org", "example")]
    if is_loopback(url.host) or not labels or labels[-1].isdigit():
        kept = [word for word in words(title) if word not in ("api", "the", "rest")]
        return identifier("_".join(kept[:3]), "api")
    return identifier(labels[-1], "api")
