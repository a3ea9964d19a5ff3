"""Asks the engine what a pack makes of a call, with no upstream."""

import asyncio
from functools import cache
from typing import NamedTuple

from checkvalve.authoring.testing.bench import Bench
from checkvalve.authoring.testing.clock import MemoryStore
from checkvalve.authoring.testing.requests import build
from checkvalve.core.call import Caller
from checkvalve.core.http import Headers, Request
from checkvalve.core.verdicts import Refusal
from checkvalve.engine.request.parse import parse
from checkvalve.engine.request.routing import find_route
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source, pack_file


class Fate(NamedTuple):
    action: str | None
    reads: bool  # and so passes
    may_pass: bool  # with some arguments, and no person


@cache
def pack(name):
    return load([Source(f"{name}.yaml", pack_file(name).read_bytes())])


def is_guarded(name, url):
    scheme, _, host, *path = url.split("/", 3)
    try:
        request = Request("GET", f"{scheme}//{host}", f"/{''.join(path)}", Headers())
        return find_route(pack(name), request).api.name == name
    except Refusal:
        return False


def _fate(matched):
    if matched.problem:
        return Fate(None, False, False)
    rules = [rule for action in matched.actions for rule in action.rules]
    is_stopped = any(str(rule.condition) == "true" for rule in rules)
    reads = not (matched.is_write or is_stopped)
    is_named = all(reading.action for reading in matched.calls)
    return Fate(matched.call.action, reads, reads or (is_named and not is_stopped))


def fates(name, steps):
    """For each `call` step of a policy test."""
    policy = pack(name)

    async def match_all():
        bench, found = Bench(policy, MemoryStore(0), None), []
        async with bench.running():
            for step in steps:
                request = build(step, policy)
                route = find_route(policy, request)
                matched = await parse(bench.ctx, "c_1", request, route, Caller("agent", "run"))
                found.append(_fate(matched))
        return found

    return asyncio.run(match_all())
