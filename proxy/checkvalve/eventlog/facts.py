"""Writes the facts of a decision into its event, and reads them back for a replay."""

from collections.abc import Sequence
from typing import Any

from checkvalve.core.call import Call
from checkvalve.core.values import ABSENT, dig
from checkvalve.core.verdicts import Belief, Decision, Facts, Finding, Machine, MachineId, Ref
from checkvalve.eventlog.events import (
    LoggedBelief,
    LoggedFacts,
    LoggedMachine,
    LoggedRequest,
    LoggedResource,
    LoggedRule,
    LoggedShare,
    OtherReading,
)
from checkvalve.eventlog.lost import Lost, NotRecorded, losses, restored
from checkvalve.eventlog.origins import redacted
from checkvalve.policy.limits import Limit
from checkvalve.policy.model import Policy
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.workflows import Workflow, last_move


def write_facts(call: Call, facts: Facts, decision: Decision, redactor: Redactor) -> LoggedFacts:
    policy, computed = redactor.policy, redactor.computed
    given = {**call.inputs, "run": call.run_facts, "state": facts.state}
    logged = LoggedFacts(
        **redactor.fields({n: v for n, v in given.items() if v or n in ("body", "headers")})
    )
    logged.vars = redactor.variables(decision.scopes[0]) if decision.vars else None
    logged.origins = redacted(facts.origins.answers, redactor) if facts.origins else []
    logged.unapproved_model = facts.unapproved_model
    logged.blind_writes = facts.blind_writes if policy.apis[call.api].reground else None
    states = facts.other_states or [{}] * len(call.other_readings)
    for other, state in zip(call.other_readings, states, strict=True):
        shown = redactor.fields({"args": other.args, "state": state})
        logged.others.append(
            OtherReading(str(other.operation or other.method), other.action, **shown)
        )
    if facts.fetched:
        _write_resources(logged, call, facts, redactor)
    for m in facts.machines.values():
        where = m.workflow, computed(m.key), m.state, computed(m.flow, parent="flow"), m.visits
        mover = last_move(m).get("call")
        logged.machines.append(
            LoggedMachine(*where, _remembers(policy.workflows[m.workflow]), mover)
        )
    for s in decision.shares:
        amounts = s.amount, facts.used.get(s.counter), _measure(policy.limits[s.limit])
        logged.limits.append(LoggedShare(s.limit, s.counter, computed(s.per), *amounts))
    return logged


def _write_resources(logged: LoggedFacts, call: Call, facts: Facts, redactor: Redactor) -> None:
    places: dict[int, list[Any]] = {}
    for number, state in enumerate([facts.state, *facts.other_states]):
        for name, value in state.items():
            places[id(value)] = [number, name]
            if isinstance(value, list):
                places |= {id(item): [number, name, at] for at, item in enumerate(value)}
    for ref, value in facts.fetched.items():
        resource = redactor.policy.resource(ref)
        entry = LoggedResource(
            (ref.api, ref.resource, redactor.computed(list(ref.params))),
            None if value is None else places.get(id(value), []),
            str(resource.read.pattern),
            list(resource.watch),
            lacks_etag=facts.etags.get(ref) == "" and "If-Match" not in call.request.headers,
        )
        if ref in facts.when_held:
            entry.when_held = redactor.computed(facts.when_held[ref])
        logged.resources.append(entry)
        if belief := facts.beliefs.get(ref):
            watched = redactor.computed(belief.watched)
            logged.beliefs.append(
                LoggedBelief(str(entry), ref.api, watched, belief.read_at, belief.call)
            )


def write_fired(policy: Policy, call: Call, decision: Decision) -> list[LoggedRule]:
    actions = [policy.action(reading) for reading in (call, *call.other_readings)]
    places = {rule.name: rule.place for action in actions for rule in action.every_rule}
    return [
        LoggedRule(f.name, f.verdict, f.reason, f.source, f.shadow, places.get(f.name))
        for f in decision.fired
    ]


def _measure(limit: Limit) -> tuple[str | None, float | None]:
    """A recorded total stands only for a limit that measures the same."""
    return limit.sum.source if limit.sum else None, limit.window


def _remembers(workflow: Workflow) -> list[str]:
    return sorted({name for step in workflow.transitions for name in step.remember})


class RecordedFacts:
    """An event as a source of facts for `evaluate`, under any policy.

    A rule that needs what is not there raises NotRecorded. Where only a check after the rules needs
    it, the evaluation goes on, and the gap is noted in `doubts`.
    """

    def __init__(self, policy: Policy, call: Call, logged: LoggedFacts, model: str) -> None:
        self._policy, self._call, self._logged = policy, call, logged
        self._request = logged.request or LoggedRequest()
        self.facts = Facts(self._request.began, unapproved_model=model)
        self.doubts: list[NotRecorded] = []

    async def begin(self) -> None:
        return

    async def resources(self, entry: str, refs: Sequence[Ref | None], is_list: bool) -> list[Any]:
        return [ref and self._value(ref, f"state.{entry}") for ref in refs]

    def _entry(self, ref: Ref) -> LoggedResource | None:
        wanted = (
            (ref.api, ref.resource, list(ref.params)),
            str(self._policy.resource(ref).read.pattern),
        )
        return next((e for e in self._logged.resources if (e.ref, e.read) == wanted), None)

    def _value(self, ref: Ref, name: str) -> Any:
        entry, resource = self._entry(ref), self._policy.resource(ref)
        if entry is None or entry.place == []:
            if resource.watch or resource.must_read:
                self.doubts.append(NotRecorded(name))
            return Lost(name)
        value: Any = None if entry.place is None else self._logged.states
        for step in entry.place or ():
            value = value[step] if isinstance(value, dict | list) else value
        self.facts.fetched[ref], self.facts.etags[ref] = value, "" if entry.lacks_etag else "?"
        return restored(value, name)

    async def run(self) -> None:
        if self._call.effect != "write":
            return
        for ref in self.facts.fetched:
            self._believe(ref)
        if self._policy.apis[self._call.api].reground and self._logged.blind_writes is None:
            self.doubts.append(NotRecorded("the run's writes since its last read", "are unknown"))
        self.facts.blind_writes = self._logged.blind_writes or 0

    def _believe(self, ref: Ref) -> None:
        entry, resource = self._entry(ref), self._policy.resource(ref)
        assert entry is not None
        name = f"what the run had read of {ref.resource}"
        if not self._request.is_write and (resource.watch or resource.must_read):
            self.doubts.append(NotRecorded(name))
        for belief in self._logged.beliefs:
            if (belief.api, belief.resource) != (ref.api, str(entry)):
                continue
            watched, now = belief.watched, restored(self.facts.fetched[ref], ref.resource)
            for field in resource.watch:
                if watched is None:
                    break
                gaps = [] if field in (entry.watch or ()) else [NotRecorded(f"{name}.{field}")]
                gaps += losses(restored(watched.get(field), f"{name}.{field}", computed=True))
                gaps += _losses_at(now, field) if field in watched else ()
                if gaps:
                    self.doubts += gaps
                    watched = {k: v for k, v in watched.items() if k != field}
            self.facts.beliefs[ref] = Belief(watched, belief.read_at, belief.call)

    async def counters_and_machines(self, decision: Decision) -> None:
        recorded = {entry.counter: entry for entry in self._logged.limits}
        for share in decision.shares:
            entry, measure = recorded.get(share.counter), _measure(self._policy.limits[share.limit])
            used = entry.used if entry and entry.measure == measure else None
            if used is None:
                self.doubts.append(NotRecorded(f"the total of the limit {share.limit}"))
            self.facts.used[share.counter] = used or 0.0
        self.facts.machines = {name: self._machine(name) for name in decision.machines}

    def _machine(self, name: MachineId) -> Machine:
        for entry in self._logged.machines:
            if (entry.workflow, entry.key) == name and isinstance(entry.flow, dict):
                flow = restored(entry.flow, "flow", computed=True)
                for field in {*_remembers(self._policy.workflows[name[0]])} - {*entry.remembers}:
                    flow[field] = Lost(f"flow.{field}")
                return Machine(*name, entry.state, flow=flow, visits=entry.visits)
        raise NotRecorded(f"the state of the workflow {name[0]}")

    async def repeats(self, decision: Decision) -> list[Finding]:
        return []  # duplicates are not replayed


def _losses_at(value: Any, dotted: str) -> list[NotRecorded]:
    for name in dotted.split("."):
        value = value if isinstance(value, Lost) or value is ABSENT else dig(value, name)
    return list(losses(value))
