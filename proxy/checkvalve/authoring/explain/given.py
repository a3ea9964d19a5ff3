"""Evaluates one call on facts that the user gives. Nothing here can commit or send it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.authoring.testing.bench import Bench
from checkvalve.authoring.testing.clock import MemoryStore
from checkvalve.core.call import Caller
from checkvalve.core.errors import Unreadable, UsageError
from checkvalve.core.http import Request
from checkvalve.core.verdicts import Belief, Decision, Facts, Finding, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.evaluate import evaluate
from checkvalve.engine.guards import state
from checkvalve.engine.ports import NotSent, Response, Upstream
from checkvalve.engine.request.parse import parse
from checkvalve.engine.request.routing import find_route
from checkvalve.engine.stages import Judged, Matched
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy.model import Policy
from checkvalve.policy.origins.tracing import Conversation, Piece, Tracer
from checkvalve.policy.trace import Trace


@dataclass(frozen=True)
class Given:
    """What a server would have read from the upstream, or kept in its store."""

    state: dict[str, Any] = field(default_factory=dict)  # by entry, or such as `charge(ch_1)`
    used: dict[str, float] = field(default_factory=dict)
    workflows: dict[str, str] = field(default_factory=dict)
    remembered: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    conversation: list[Piece] = field(default_factory=list)  # for `came_from`


class NeedsState(Exception):
    def __init__(self, entry: str, ref: Ref) -> None:
        self.entry, self.ref = entry, ref


class _Offline:
    async def open(self, request: Request, connect_timeout: float) -> Response:
        raise NotSent("explain has no network")


class GivenFacts:
    """A `FactSource`. The run is taken to have just read every resource."""

    def __init__(self, ctx: Context, matched: Matched, given: Given) -> None:
        self._ctx, self._matched, self._given = ctx, matched, given
        self.facts = Facts(matched.call.time)

    async def begin(self) -> None:
        return

    async def resources(self, entry: str, refs: Sequence[Ref | None], is_list: bool) -> list[Any]:
        given, known = self._given.state, dict[Ref | None, Any]()
        if entry in given:
            values = given[entry] if is_list else [given[entry]]
            if not isinstance(values, list) or len(values) != len(refs):
                raise UsageError(
                    f"--state {entry} must be a list of {len(refs)}, one for each resource"
                )
            known = dict(zip(refs, values, strict=True))
        for ref in filter(None, refs):
            if str(ref) in given or ref in known:
                self.facts.fetched.setdefault(ref, given.get(str(ref), known.get(ref)))
            elif ref not in self.facts.fetched and isinstance(self._ctx.upstream, _Offline):
                raise NeedsState(entry, ref)
        await state.fetch(self._ctx, Access.of(self._matched), refs, self.facts)
        return [ref and self.facts.fetched[ref] for ref in refs]

    async def run(self) -> None:
        pieces = self._given.conversation
        self.facts.origins = Tracer(Conversation(pieces) if pieces else None)
        for ref, value in self.facts.fetched.items() if self._matched.is_write else ():
            watched = self._matched.policy.resource(ref).watched(value)
            self.facts.beliefs[ref] = Belief(watched, self.facts.now, self._matched.call.id)

    async def counters_and_machines(self, decision: Decision) -> None:
        given = self._given
        self.facts.used = {
            share.counter: given.used.get(share.limit, 0) for share in decision.shares
        }
        for name, key in decision.machines:
            new = self._matched.policy.workflows[name].new_machine(key)
            placed = replace(new, state=given.workflows.get(name, new.state), flow=given.remembered)
            self.facts.machines[name, key] = placed

    async def repeats(self, decision: Decision) -> list[Finding]:
        return []


async def judge(
    policy: Policy,
    request: Request,
    caller: Caller,
    given: Given,
    now: float,
    upstream: Upstream | None = None,
) -> tuple[Judged | Exception, Trace]:
    """State that is not given is read from `upstream`. Gives the error if no API takes the call."""
    bench, trace = Bench(policy, MemoryStore(now), upstream or _Offline()), Trace()
    try:
        route = find_route(policy, request)
        caller.check()
    except (Refusal, Unreadable) as error:
        return error, trace
    async with bench.running():
        await bench.label(caller.run or "", given.labels)
        await bench.remember(caller.run or "", given.remembered)
        websocket = "websocket" in request.headers.get("Upgrade", "").lower()
        matched = await parse(bench.ctx, "c_explain", request, route, caller, websocket=websocket)
        judged = await evaluate(matched, GivenFacts(bench.ctx, matched, given), trace=trace)
    if isinstance(judged.stop, UsageError):
        raise judged.stop
    return judged, trace
