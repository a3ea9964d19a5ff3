"""Decides recorded calls again under another policy, each on the facts that were recorded for it.

One call's new verdict changes nothing for the next: nobody knows what the agent would have done.
"""

import fnmatch
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from checkvalve.core.call import Call
from checkvalve.core.errors import Unreadable
from checkvalve.core.spine import Machine, MachineId
from checkvalve.core.values import ABSENT, dig
from checkvalve.core.verdicts import Belief, Decision, Facts, Fired, Ref, Refusal, Verdict
from checkvalve.engine.guards.freezes import lineage
from checkvalve.engine.refusing import refusal_for
from checkvalve.eventlog.events import resource_label
from checkvalve.eventlog.facts import measure, remembers
from checkvalve.eventlog.request import (
    Event,
    Lost,
    NotRecorded,
    Recording,
    losses,
    restored,
    spare_null_checks,
)
from checkvalve.policy.decide import decide
from checkvalve.policy.expressions import EvaluationError, Expression
from checkvalve.policy.functions import as_ref
from checkvalve.policy.model import Action, Policy

_DECIDING = ("read", "sending", "held", "refused")
_MOST_GAPS = 1000  # a fact's name may be the agent's own text


class _Retrial:
    """One call. A doubt is a fact that is not there, for a check that comes after the rules."""

    def __init__(self, policy: Policy, event: Event, unapproved_model: str) -> None:
        self._policy, self._event = policy, event
        self._facts = Facts(0.0, unapproved_model=unapproved_model)
        self.action: Action | None = None
        self.doubts: list[NotRecorded] = []

    def decide(self) -> Decision:
        if "request" not in self._event["facts"]:
            raise NotRecorded("the call", "was too large to record")
        api = self._policy.apis[self._event["api"]]
        self._recording = Recording(self._policy, api, self._event)
        self._recorded = self._recording.facts
        try:
            call = self._recording.call()
            self.action = self._policy.action(call)
            self._load(call)
        except (Refusal, Unreadable, EvaluationError) as error:
            stop = refusal_for(error)
            name = "schema" if stop.verdict is Verdict.INVALID else "error"
            return Decision(stop.verdict, stop.reason, fired=[Fired(name, stop.verdict, "")])
        decision = decide(self._policy, call, self._facts)
        if decision.needs_more:
            self._load_totals(decision)
            self._facts.machines = {name: self._machine(name) for name in decision.machines}
            decision = decide(self._policy, call, self._facts)
        return decision

    def _load(self, call: Call) -> None:
        facts = self._facts
        facts.now = self._recording.request["began"]
        facts.state, *facts.other_states = map(self._state, [call, *call.other_readings])
        if call.effect != "write":
            return
        for ref in facts.fetched:
            self._load_belief(ref)
        if self._policy.apis[call.api].reground:
            if "blind_writes" not in self._recorded:
                self.doubts.append(
                    NotRecorded("the run's writes since its last read", "are unknown")
                )
            facts.blind_writes = self._recorded.get("blind_writes", 0)

    def _state(self, call: Call) -> dict[str, Any]:
        state: dict[str, Any] = {}
        scope = {**call.scope(), "state": state}
        for name, expression in self._policy.action(call).state.items():
            named = expression.value(scope)
            refs = named if isinstance(named, list) else [named]
            values = [self._fetched(expression, ref, f"state.{name}") for ref in refs]
            state[name] = values if isinstance(named, list) else values[0]
        return state

    def _resource(self, ref: Ref) -> Event | None:
        wanted = [ref.api, ref.resource, list(ref.params)]
        read = str(self._policy.resource(ref).read.pattern)
        entries = self._recorded.get("resources", ())
        return next((e for e in entries if e["ref"] == wanted and e.get("read") == read), None)

    def _fetched(self, expression: Expression, named: Any, name: str) -> Any:
        if named is None:
            return None
        if (ref := as_ref(named)) is None:
            raise expression.failure("a state entry must be a resource, a list of them, or null")
        entry, value = self._resource(ref), ABSENT
        if entry and entry["in"] is None:
            value = None
        elif entry and entry["in"]:
            reading, *path = entry["in"]
            value = self._recording.readings[reading].get("state", {})
            for step in path:
                value = value[step] if isinstance(value, dict | list) else value
        if value is ABSENT:
            resource = self._policy.resource(ref)
            if resource.watch or resource.must_read:
                self.doubts.append(NotRecorded(name))
            return Lost(name)
        self._facts.fetched[ref] = value
        return restored(value, name)

    def _load_belief(self, ref: Ref) -> None:
        entry, resource = self._resource(ref), self._policy.resource(ref)
        assert entry is not None
        name = f"what the run had read of {ref.resource}"
        if not self._recording.request.get("is_write") and (resource.watch or resource.must_read):
            self.doubts.append(NotRecorded(name))
        for belief in self._recorded.get("beliefs", ()):
            if (belief["api"], belief["resource"]) != (ref.api, resource_label(entry)):
                continue
            watched, now = belief["watched"], restored(self._facts.fetched[ref], ref.resource)
            for field in resource.watch if watched is not None else ():
                gaps = [NotRecorded(f"{name}.{field}")] if field not in entry["watch"] else []
                gaps += losses(restored(watched.get(field), f"{name}.{field}", computed=True))
                gaps += _losses_at(now, field) if field in watched else ()
                if gaps:
                    self.doubts += gaps
                    watched = {k: v for k, v in watched.items() if k != field}
            self._facts.beliefs[ref] = Belief(watched, belief["read_at"], belief["call"])

    def _load_totals(self, decision: Decision) -> None:
        recorded = {entry["counter"]: entry for entry in self._recorded.get("limits", ())}
        for share in decision.shares:
            entry = recorded.get(share.counter, {})
            is_same = entry.get("measure") == measure(self._policy.limits[share.limit])
            if not is_same or entry["used"] is None:
                self.doubts.append(NotRecorded(f"the total of the limit {share.limit}"))
            self._facts.used[share.counter] = (is_same and entry["used"]) or 0.0

    def _machine(self, name: MachineId) -> Machine:
        for entry in self._recorded.get("machines", ()):
            if (entry["workflow"], entry["key"]) == name and isinstance(entry["flow"], dict):
                flow = restored(entry["flow"], "flow", computed=True)
                for field in {*remembers(self._policy.workflows[name[0]])} - {*entry["remembers"]}:
                    flow[field] = Lost(f"flow.{field}")
                return Machine(*name, entry["state"], flow=flow, visits=entry["visits"])
        raise NotRecorded(f"the state of the workflow {name[0]}")


def _losses_at(value: Any, dotted: str) -> list[NotRecorded]:
    *parents, last = dotted.split(".")
    for name in parents:
        if isinstance(value, Lost):
            break
        value = dig(value, name)
    return list(losses(value if isinstance(value, Lost) else dig(value, last)))


def _reader(action: Action | None, fact: str) -> str | None:
    """The first of the action's rules or values that names the fact."""
    if action is None:
        return None
    rules = [*action.rules, *(rule for step in action.transitions for rule in step.rules)]
    readers = [(f"vars.{name}", [expression]) for name, expression in action.vars.items()]
    for name, expressions in [*readers, *((rule.name, rule.expressions) for rule in rules)]:
        for expression in expressions:
            reads: Any = expression.reads
            for step in fact.split("."):
                reads = reads.get(step, ABSENT) if isinstance(reads, dict) else reads
            if reads is not ABSENT:
                return name
    return None


class Replay:
    def __init__(self, policy: Policy) -> None:
        spare_null_checks(policy)
        self._policy = policy
        self._calls = self._changed = 0
        self._rules: Counter[tuple[str, str, str]] = Counter()
        self._gaps: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._unguarded: Counter[str] = Counter()
        self._undecided: Counter[str] = Counter()
        self._unapproved: dict[str, tuple[str, float]] = {}  # by run: a model, and since when

    def changes(self, events: Iterable[Event]) -> Iterator[dict[str, Any]]:
        for event in events:
            if event["kind"] == "model" and not self._approves(event["model"], event["api"]):
                self._unapproved.setdefault(event["run"], (event["model"], event["at"]))
            elif "decided" in event and event["kind"] in _DECIDING:
                if event["api"] not in self._policy.apis:
                    self._unguarded[event["api"]] += 1
                elif change := self._retry(event):
                    yield change
            elif event["kind"] in ("refused", "replayed") and not event.get("undoes"):
                self._undecided[event["verdict"]] += 1

    def _approves(self, model: str, api: str) -> bool:
        globs = self._policy.apis[api].approved_models if api in self._policy.apis else None
        return globs is None or any(fnmatch.fnmatchcase(model, glob) for glob in globs)

    def _unapproved_model(self, event: Event) -> str:
        recorded: str = event["facts"].get("unapproved_model", "")
        if event["policy"] == self._policy.hash:
            return recorded
        checking = [
            api.name for api in self._policy.apis.values() if api.approved_models is not None
        ]
        if recorded and checking and not any(self._approves(recorded, api) for api in checking):
            return recorded
        began = event["facts"].get("request", {}).get("began", 0)
        served = filter(None, map(self._unapproved.get, lineage(event["run"])))
        return next((model for model, at in served if at < began), "")

    def _retry(self, event: Event) -> dict[str, Any] | None:
        self._calls += 1
        retrial = _Retrial(self._policy, event, self._unapproved_model(event))
        try:
            decision = retrial.decide()
        except NotRecorded as gap:
            self._note_gap(event, retrial.action, gap, None)
            return None
        # Only a limit that freezes is stronger than a block.
        may_freeze = any(self._policy.limits[s.limit].then == "freeze" for s in decision.shares)
        if retrial.doubts and (
            may_freeze or decision.verdict not in (Verdict.BLOCKED, Verdict.INVALID)
        ):
            self._note_gap(event, retrial.action, retrial.doubts[0], decision.verdict)
            return None
        return None if decision.verdict == event["decided"] else self._change(event, decision)

    def _note_gap(
        self, event: Event, action: Action | None, gap: NotRecorded, otherwise: Verdict | None
    ) -> None:
        if event["policy"] == self._policy.hash:
            return  # the same policy on the same facts, whatever they were
        name = ".".join(filter(None, (event["api"], action.name if action else event["action"])))
        key: tuple[Any, ...] = name, _reader(action, gap.fact), str(gap)
        if key not in self._gaps and len(self._gaps) >= _MOST_GAPS:
            key = name, None, "other facts were not recorded"
        entry = self._gaps.setdefault(
            key,
            {"action": name, "rule": key[1], "problem": key[2], "example": event["call"]}
            | {"calls": 0, "otherwise_changed": 0},
        )
        entry["calls"] += 1
        entry["otherwise_changed"] += otherwise not in (None, event["decided"])

    def _change(self, event: Event, decision: Decision) -> dict[str, Any]:
        was, now = event["decided"], decision.verdict
        began = [f.name for f in decision.fired if f.verdict == now and not f.shadow]
        ceased = [f["name"] for f in event.get("fired", ()) if not f["shadow"]]
        rules = list(dict.fromkeys(ceased if now is Verdict.ALLOWED else began)) or ["error"]
        self._changed += 1
        self._rules.update((rule, was, now) for rule in rules)
        names = ("at", "run", "agent", "api", "action", "operation", "method", "url")
        return {
            "id": event["call"],
            **{name: event.get(name) for name in names},
            "args": event["facts"].get("args", {}),
            "was": was,
            "now": now,
            "rules": rules,
            "reason": decision.reason,
        }

    def summary(self) -> dict[str, Any]:
        return {
            "policy": self._policy.hash,
            "calls": self._calls,
            "changed": self._changed,
            "rules": [
                {"rule": rule, "was": was, "now": now, "calls": calls}
                for (rule, was, now), calls in self._rules.most_common()
            ],
            "not_recorded": sorted(self._gaps.values(), key=lambda gap: -gap["calls"]),
            "no_policy": dict(self._unguarded),
            "stopped_early": dict(self._undecided),
        }
