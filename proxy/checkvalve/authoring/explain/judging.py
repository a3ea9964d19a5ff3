"""Takes a call as far as its decision. Nothing here can commit or send it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.authoring.testing.bench import Bench
from checkvalve.authoring.testing.clock import MemoryStore
from checkvalve.core.call import Call, Caller
from checkvalve.core.errors import Unreadable, UsageError
from checkvalve.core.http import Request
from checkvalve.core.spine import Machine, MachineId
from checkvalve.core.verdicts import Belief, Ref, Refusal
from checkvalve.engine.context import Context
from checkvalve.engine.guards.beliefs import Beliefs
from checkvalve.engine.guards.state import Refetch
from checkvalve.engine.guards.workflows import Machines
from checkvalve.engine.ports import NotSent, Response, Upstream
from checkvalve.engine.refusing import refusal_for
from checkvalve.engine.request.matching import Matcher
from checkvalve.engine.request.routing import Route, find_route
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.own_requests import OwnReads
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.functions import as_ref
from checkvalve.policy.model import Policy
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message

_STOPS = (Refusal, Unreadable, EvaluationError)


@dataclass(frozen=True)
class Given:
    """What a server would have read from the upstream, or kept in its store."""

    state: dict[str, Any] = field(default_factory=dict)  # by entry, or such as `charge(ch_1)`
    used: dict[str, float] = field(default_factory=dict)
    workflows: dict[str, str] = field(default_factory=dict)
    remembered: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


class NeedsState(Exception):
    def __init__(self, entry: str, ref: Ref) -> None:
        self.entry, self.ref = entry, ref


@dataclass
class Judged:
    """Filled in as far as the call came."""

    request: Request
    route: Route | None = None
    call: Call | None = None
    turn: Turn | None = None
    refusal: Refusal | None = None
    needs: NeedsState | None = None
    fetched: set[Ref] = field(default_factory=set)  # the others were given


class _Offline:
    async def open(self, request: Request, connect_timeout: float) -> Response:
        raise NotSent("explain has no network")


class _GivenState(Refetch):
    def __init__(self, context: Context, given: Given, fetched: set[Ref] | None) -> None:
        super().__init__(context, OwnReads(context))
        self._given = given.state
        self._fetched = fetched

    async def fetch_all(self, turn: Turn, refs: list[Ref]) -> dict[Ref, Any]:
        entry, values = self._entry_in_hand(turn)
        values |= {ref: self._given[str(ref)] for ref in refs if str(ref) in self._given}
        if missing := [ref for ref in refs if ref not in values]:
            if self._fetched is None:
                raise NeedsState(entry, missing[0])
            self._fetched.update(missing)
            values |= await super().fetch_all(turn, missing)
        return {ref: values[ref] for ref in refs}

    def _entry_in_hand(self, turn: Turn) -> tuple[str, dict[Ref, Any]]:
        """The first that has no value yet, with what was given for its resources."""
        states = [turn.facts.state, *turn.facts.other_states]
        name, named = next(
            (name, expression.value({**call.scope(), "state": state}))
            for call, state in zip(turn.calls, states, strict=True)
            for name, expression in self._context.policy.action(call).state.items()
            if name not in state
        )
        if name not in self._given:
            return name, {}
        values = self._given[name]
        if not isinstance(named, list):
            named, values = [named], [values]
        elif not isinstance(values, list) or len(values) != len(named):
            raise UsageError(
                f"--state {name} must be a list of {len(named)}, one for each resource"
            )
        pairs = zip(map(as_ref, named), values, strict=True)
        return name, {ref: value for ref, value in pairs if ref}


class _JustRead(Beliefs):
    async def load(self, turn: Turn) -> None:
        resource, facts = self._context.policy.resource, turn.facts
        facts.beliefs = {
            ref: Belief(resource(ref).watched(value), facts.now, turn.call.id)
            for ref, value in facts.fetched.items()
        }


class _GivenMachines(Machines):
    def __init__(self, context: Context, given: Given) -> None:
        super().__init__(context)
        self._given = given

    async def load(self, wanted: Sequence[MachineId]) -> dict[MachineId, Machine]:
        states, flow = self._given.workflows, self._given.remembered
        return {
            name: replace(machine, state=states.get(machine.workflow, machine.state), flow=flow)
            for name, machine in (await super().load(wanted)).items()
        }


async def judge(
    policy: Policy,
    request: Request,
    caller: Caller,
    given: Given,
    now: float,
    upstream: Upstream | None = None,
) -> Judged:
    """State that is not given is read from `upstream`, if there is one."""
    bench, judged = Bench(policy, MemoryStore(now), upstream or _Offline()), Judged(request)
    engine, context = bench.engine, bench.engine.context
    engine.refetch = _GivenState(context, given, judged.fetched if upstream else None)
    engine.beliefs = _JustRead(context, engine.refetch)
    engine.machines = _GivenMachines(context, given)
    async with bench.running():
        for limit, amount in given.used.items():
            bench.use(limit, amount)
        await bench.label(caller.run or "", given.labels)
        await bench.remember(caller.run or "", given.remembered)
        try:
            await _decide(bench, caller, judged)
        except _STOPS as stop:
            judged.refusal = refusal_for(stop)
        except NeedsState as needs:
            judged.needs = needs
    return judged


async def _decide(bench: Bench, caller: Caller, judged: Judged) -> None:
    intake, request = bench.engine.intake, judged.request
    route = judged.route = find_route(bench.engine.context.policy, request)
    caller.check()
    record = intake.new_record("c_explain", request, route, caller)
    intake.check_reach(request, route)
    payload, message = await intake.decode(request, route)
    try:
        turn = judged.turn = await intake.admit(record, request, route, caller, payload, message)
    except _STOPS:
        who = (record.id, record.created_at, caller.agent, record.api)
        call = Call(*who, request, request.method, "", str(route.base))
        judged.call = _past_schemas(call, route, payload, message)
        raise
    judged.call = turn.call
    await bench.engine.judging.check_run(turn)
    await bench.engine.judging.judge(turn)


def _past_schemas(call: Call, route: Route, payload: Payload, message: Message) -> Call | None:
    """The call with its action, if a schema stopped it: in shadow mode, a misfit is only noted."""
    actions = {name: replace(a, shadow=True) for name, a in route.api.actions.items()}
    lenient = Route(replace(route.api, actions=actions), route.base)
    try:
        return Matcher(lenient, payload).match(call, message).call
    except _STOPS:
        return None
