"""Drafts policies from traffic. Names of routes and fields go into them, and no value."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from checkvalve.authoring.draft.bounds import treat_alike, weighty_subject
from checkvalve.authoring.draft.mcp_tools import reads_by_name
from checkvalve.authoring.draft.model import Ceiling, Draft, Endpoint, api_name, as_written
from checkvalve.authoring.draft.naming import (
    DESTRUCTIVE_WORDS,
    PAYING_WORDS,
    erases,
    identifier,
    is_cel_word,
    is_destructive,
    is_plain_name,
    is_plural,
    last_parameter,
    singular,
    sounds_destructive,
    unused,
)
from checkvalve.authoring.draft.outline import Outline
from checkvalve.authoring.draft.recovery import add_recovery
from checkvalve.authoring.draft.resources import pair_resources
from checkvalve.authoring.learn.paths import template
from checkvalve.authoring.learn.shapes import Shape, as_number, is_amount
from checkvalve.authoring.learn.traffic import Seen
from checkvalve.core import stdio, tools
from checkvalve.core.address import BaseUrl, plain_segments
from checkvalve.policy.routes import PROTOCOLS

_HEADROOM = 2
_LEAST_HOURLY = 10
_MOST_ROUTES = 5000
_VERBS = {"GET": "get", "POST": "create", "PUT": "replace", "PATCH": "update"}


@dataclass
class _Route:
    """All that was seen of one kind of call."""

    is_read: bool = True
    is_readable: bool = True
    args: Shape = field(default_factory=Shape)
    reply: Shape = field(default_factory=Shape)
    by_minute: Counter[int] = field(default_factory=Counter)
    sums_by_hour: dict[str, Counter[int]] = field(default_factory=dict)

    def add(self, seen: Seen) -> None:
        self.is_read &= seen.is_read
        self.is_readable &= seen.args is not None
        self.args.add(seen.args or {})
        if isinstance(seen.reply, dict | list):
            self.reply.add(seen.reply)
        if seen.is_read or seen.is_repeat:
            return
        self.by_minute[int(seen.at // 60)] += 1
        for name, value in (seen.args or {}).items():
            if name in self.args.fields and is_amount(name) and (number := as_number(value)):
                hours = self.sums_by_hour.setdefault(name, Counter())
                hours[int(seen.at // 3600)] += int(number) + bool(number % 1)


@dataclass
class _Api:
    upstreams: dict[BaseUrl, None] = field(default_factory=dict)
    routes: dict[tuple[str, str], _Route] = field(default_factory=dict)
    calls: int = 0
    notes: dict[str, None] = field(default_factory=dict)


def learn(traffic: Iterable[Seen], bases: Mapping[str, Sequence[BaseUrl]]) -> list[Draft]:
    """One draft for each API of the log, or host of a file. `bases` are the known base URLs."""
    apis: dict[str | BaseUrl, _Api] = {}
    for seen in traffic:
        segments = plain_segments(seen.path)
        known = [
            (name, url)
            for name, urls in bases.items()
            for url in urls
            if seen.api in ("", name)
            and url.covers(seen.origin.host, seen.origin.port)
            and url.below(segments) is not None
        ]
        name, base = max(known, key=lambda k: len(k[1].path), default=(seen.api, seen.origin))
        api = apis.setdefault(name or base, _Api())
        if seen.operation and not known and seen.path != "/":
            # A protocol rules at these paths, and at any other only if that is the base URL.
            is_usual = segments[-1:] in (("mcp",), ("graphql",))
            base = base if is_usual else BaseUrl.parse(base.origin + seen.path)
        if seen.api and not known:
            api.notes["If the API's base URL has a path, learn again with --policies."] = None
        protocol, _, operation = seen.operation.partition(" ")
        key = (
            (protocol, operation)
            if protocol
            else (seen.method, template(base.below(segments) or ()))
        )
        if key in api.routes or len(api.routes) < _MOST_ROUTES:
            api.routes.setdefault(key, _Route()).add(seen)
        else:
            api.notes[f"Only the first {_MOST_ROUTES} kinds of call have an action."] = None
        api.upstreams[base] = None
        api.calls += 1
    drafts: dict[str, Draft] = {}
    for owner, api in sorted(apis.items(), key=lambda pair: -pair[1].calls):
        name = unused(owner if isinstance(owner, str) else api_name(owner), drafts)
        drafts[name] = _draft(name, api)
    return list(drafts.values())


def _draft(name: str, api: _Api) -> Draft:
    origin = f"Drafted from recorded calls ({api.calls}), so it knows only what was done there."
    draft = Draft(name, list(map(_upstream, api.upstreams)), origin, notes=list(api.notes))
    endpoints = [_endpoint(*key, route) for key, route in api.routes.items()]
    treat_alike(endpoints)
    draft.take(endpoints)
    for endpoint in draft.endpoints:
        if not endpoint.is_read and not endpoint.is_destructive:
            endpoint.hold = weighty_subject(endpoint)
        if endpoint.is_held:  # perhaps only now, for another operation's sake
            endpoint.hourly, endpoint.ceilings = None, []
    pair_resources(draft, [endpoint for endpoint in draft.endpoints if endpoint.is_read])
    add_recovery(draft, draft.endpoints)
    return draft


def _upstream(url: BaseUrl) -> str:
    if tools.is_model(url.origin):
        return "model"
    return "stdio" if stdio.is_stdio(url.origin) else as_written(url)


def _endpoint(method: str, path: str, route: _Route) -> Endpoint:
    endpoint = Endpoint(path, method, path, route.is_read, [f"Calls seen: {route.args.count}."])
    if method in PROTOCOLS:
        endpoint.is_destructive = sounds_destructive(path)
        if method in ("mcp", "tool") and not route.is_read and reads_by_name(path):
            endpoint.is_read = True
            endpoint.about.append("Tune: only its name says that it changes nothing.")
    else:
        endpoint.name = _name(method, path)
        endpoint.is_read &= not erases(path)
        endpoint.maybe_verb = last_parameter(path)
        endpoint.is_destructive = is_destructive(method, path)
        endpoint.is_list = "array" in route.reply.kinds or is_plural(path.rpartition("/")[2])
        endpoint.reply = Outline(route.reply.schema())
        endpoint.is_opaque = not route.is_readable
    if route.is_readable and route.args.fields and (not endpoint.is_read or method == "mcp"):
        endpoint.schema = route.args.schema()
        endpoint.body = Outline(endpoint.schema)
    if endpoint.is_read:
        endpoint.is_destructive = False
        return endpoint
    ceilings = _ceilings(route) if endpoint.schema else []
    # Where money moves, the amount says which calls need a person.
    if any(ceiling.field in endpoint.required for ceiling in ceilings):
        endpoint.is_destructive = is_destructive(
            method, path, among=DESTRUCTIVE_WORDS - PAYING_WORDS
        )
    if not endpoint.is_destructive:
        endpoint.hourly = max(_LEAST_HOURLY, round_up(_HEADROOM * _peak(route.by_minute, 60)))
        endpoint.ceilings = ceilings
    return endpoint


def _ceilings(route: _Route) -> list[Ceiling]:
    ceilings = []
    for name, hours in route.sums_by_hour.items():
        shape = route.args.fields[name]
        if shape.is_amount and is_plain_name(name) and not is_cel_word(name):
            value = f"double(args.{name})" if "string" in shape.kinds else f"args.{name}"
            each = round_up(shape.most)
            daily = round_up(_HEADROOM * max(each, _peak(hours, 24))) if shape.least >= 0 else None
            ceilings.append(Ceiling(name, value, each, daily))
    return ceilings


def _name(method: str, path: str) -> str:
    parts = path.split("/")
    fixed = [
        singular(part) if "{" in after else part
        for part, after in zip(parts, [*parts[1:], ""], strict=True)
        if part and "{" not in part and part != "api" and not part[1:2].isdigit()
    ][-2:]
    verb = _VERBS.get(method, method)
    if fixed and is_plural(parts[-1]) and method in ("GET", "POST"):
        verb, fixed[-1] = ("list", fixed[-1]) if method == "GET" else (verb, singular(fixed[-1]))
    elif fixed and method == "POST":
        verb = "update" if "{" in parts[-1] else fixed.pop()
    return identifier(" ".join([verb, *fixed]), "call")


def _peak(counts: Mapping[int, int], width: int) -> int:
    """The most in any window of that many steps, wherever in a step it starts."""
    return max((sum(counts.get(at + n, 0) for n in range(width + 1)) for at in counts), default=0)


def round_up(number: float) -> int:
    """To 1, 2 or 5 with zeros."""
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return int(next(step for step in steps if step >= number))
