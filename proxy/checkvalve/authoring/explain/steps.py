"""An evaluation's trace as a list of steps, with the values that each saw."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from checkvalve.authoring.explain.given import NeedsState
from checkvalve.authoring.explain.quota import Requests, requests_of
from checkvalve.authoring.testing.requests import read_line
from checkvalve.core.address import plain_segments
from checkvalve.core.call import Call, Scope
from checkvalve.core.http import Request
from checkvalve.core.values import exact_duration, shown
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.request.routing import Unguarded
from checkvalve.engine.stages import Judged
from checkvalve.eventlog.origins import redacted
from checkvalve.policy.cel_text import chains
from checkvalve.policy.expressions import Expression, Failed
from checkvalve.policy.limits import number
from checkvalve.policy.model import Policy
from checkvalve.policy.origins import words
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.trace import RuleTried, StateRead, StepTried, Trace, VarSet

ABSENT = "(absent)"


@dataclass(frozen=True)
class Step:
    step: str
    text: str
    result: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    place: str = ""
    stops: bool = False  # it spoke against the call


@dataclass(frozen=True)
class Explanation:
    verdict: str | None  # None: it depends on state that was not given
    reason: str
    steps: list[Step]
    shadow: bool  # the verdict would only be recorded
    requests: list[Requests] = field(default_factory=list)  # if it may be sent


def explain(
    policy: Policy, request: Request, judged: Judged | Exception, trace: Trace
) -> Explanation:
    if isinstance(judged, Judged):
        return _Explainer(judged, trace).explain()
    asked = f"{request.method} {Redactor(policy).url(request.origin + request.target)}"
    if isinstance(judged, Unguarded):
        reason = f"{judged} It passes unguarded, unless the server has --unknown-hosts block."
        return Explanation(Verdict.ALLOWED, reason, [Step("route", asked, "no API")], False)
    refusal = refusal_for(judged)
    return Explanation(
        refusal.verdict, refusal.reason, [Step("route", asked, "no API", stops=True)], False
    )


class _Explainer:
    def __init__(self, judged: Judged, trace: Trace) -> None:
        self._judged, self._trace = judged, trace
        self._policy, self._redactor = judged.policy, judged.redactor

    def explain(self) -> Explanation:
        judged = self._judged
        requests = [] if judged.stop else requests_of(judged)
        return Explanation(*self._verdict(), list(self._steps()), judged.call.shadow, requests)

    def _verdict(self) -> tuple[str | None, str]:
        stop, decision = self._judged.stop, self._judged.decision
        if isinstance(stop, NeedsState):
            read = read_line(self._policy, stop.ref)
            how = f"Give it with --state {stop.entry}=JSON, or let --fetch read it with {read}."
            return None, self._redactor.text(f"It depends on {stop.ref}. {how}")
        refusal = refusal_for(stop, self._redactor) if stop else decision
        return refusal.verdict, refusal.reason

    def _steps(self) -> Iterator[Step]:
        judged, request = self._judged, self._judged.call.request
        asked = (
            f"{request.method} {self._redactor.url(request.origin + request.target, clip=False)}"
        )
        asked = "a proposal in a model's reply" if judged.api.is_model else asked
        yield Step("route", asked, judged.api.name, place=judged.api.file)
        # All from the first step of a workflow on comes after the limits.
        first_step = next(
            (at for at, t in enumerate(self._trace) if isinstance(t, StepTried)), None
        )
        for call in () if judged.problem else judged.calls:
            yield from self._match(call)
            for traced in self._trace[:first_step]:
                if not isinstance(traced, StepTried) and traced.call is call:
                    yield self._traced(traced)
        if isinstance(needs := judged.stop, NeedsState):
            yield Step(
                "state",
                self._redactor.text(f"{needs.entry} = {needs.ref}"),
                "not known",
                stops=True,
            )
        yield from self._origins()
        yield from self._counted()
        yield from map(self._traced, [] if first_step is None else self._trace[first_step:])
        yield from self._grounding()

    def _match(self, call: Call) -> Iterator[Step]:
        api = self._judged.api
        for other, params in api.action_router.find(
            call.method, plain_segments(call.path), call.operation
        ):
            if other.when and other.when.source != "true":
                saw = self._saw(other.when, {**call.scope(), "path": params})
                holds = "true" if other.name == call.action else "false"
                yield Step("match", f"{other.name}, when: {other.when}", holds, saw)
            if other.name == call.action:
                break
        if call.action:
            found = f"the action {call.action}, a {call.effect}"
        elif call.needs_no_action:
            found = "a read that needs no action"
        else:
            found = f"no action, and an unmatched {call.effect} is to {api.unmatched[call.effect]}"
        what = str(call.operation or f"{call.method} {self._redactor.url(call.path)}")
        inputs = {name: value for name in ("path", "args") if (value := call.inputs.get(name))}
        yield Step("match", what, found, self._redactor.fields(inputs))
        if self._policy.action(call).validator:
            yield Step(
                "schema", "args", "do not fit" if call.misfit else "fit", stops=bool(call.misfit)
            )

    def _traced(self, traced: StateRead | VarSet | RuleTried | StepTried) -> Step:
        redactor = self._redactor
        match traced:
            case StateRead(_, name, []):
                return Step("state", f"{name} = null")
            case StateRead(_, name, refs, value):
                origin = "fetched" if self._judged.facts.etags.keys() & set(refs) else "given"
                text = f"{name} = {redactor.text(', '.join(map(str, refs)))}"
                return Step(
                    "state", text, origin, {f"state.{name}": redactor.fields({name: value})[name]}
                )
            case VarSet(call, name, scope):
                expression, value = self._policy.action(call).vars[name], scope["vars"][name]
                text = f"{name} = {expression}"
                if isinstance(value, Failed):
                    return Step(
                        "vars",
                        text,
                        _failed(redactor.error(value.error)),
                        self._saw(expression, scope),
                        stops=True,
                    )
                return Step("vars", text, values={f"vars.{name}": redactor.variables(scope)[name]})
            case RuleTried(_, rule, scope, fired, failed, reached):
                result = "passes" if reached else "not reached"
                if fired:
                    does = "holds the call" if rule.kind == "hold" else "blocks the call"
                    result = "in shadow, " * rule.shadow + (
                        _failed(fired.reason) if failed else f"{does}: {fired.reason}"
                    )
                saw = self._saw(rule.condition, scope) if reached else {}
                return Step(
                    "rule",
                    f"{rule.name} {rule}",
                    result,
                    saw,
                    rule.place,
                    bool(fired) and not rule.shadow,
                )
            case StepTried(machine, step, closed):
                leads = f"{step} leads from {' or '.join(step.sources)} to {step.target}"
                text = f"{machine.workflow} {redactor.key_of(machine)} is {machine.state}; {leads}"
                has_moved = any(
                    s.machine == (machine.workflow, machine.key)
                    for s in self._judged.decision.steps
                )
                return Step(
                    "workflow", text, closed or "open", stops=bool(closed) and not has_moved
                )

    def _origins(self) -> Iterator[Step]:
        asked = self._judged.facts.origins
        for each in words.to_show(redacted(asked.answers if asked else (), self._redactor)):
            seen = words.where(each)
            if each.gap == "conversation":
                seen = "in no conversation; give one with --user-says, --system-says or --result"
            yield Step("seen", shown(each.value, 400), seen, stops=not each.came)

    def _counted(self) -> Iterator[Step]:
        judged = self._judged
        for action, key in judged.decision.intents:
            if dedupe := judged.api.actions[action].dedupe:
                text = f"{action}, key {shown(self._redactor.computed(key))}"
                yield Step("dedupe", text, f"one call in {exact_duration(dedupe.window)}")
        for share in judged.decision.shares:
            limit, used = self._policy.limits[share.limit], judged.facts.used.get(share.counter, 0)
            adds = "what the reply says" if share.amount is None else number(share.amount)
            whose = f" for {self._redactor.text(share.per)}" if share.per else ""
            text = f"{limit.name}{whose}: {number(used)} of {number(limit.max)} used, adds {adds}"
            is_over = limit.is_exceeded(share, used)
            yield Step(
                "limit",
                text,
                f"exceeded, then: {limit.then}" if is_over else "passes",
                stops=is_over,
            )

    def _grounding(self) -> Iterator[Step]:
        judged = self._judged
        for fired in judged.decision.fired:
            if fired.name in ("reground", "approved_models"):
                yield Step(fired.name, fired.reason, stops=True)
        must_read = [
            str(r) for r in judged.facts.beliefs if self._policy.resource(r).must_read is not None
        ]
        if must_read and not judged.stop:
            text = self._redactor.text(", ".join(must_read))
            yield Step("beliefs", text, "taken as just read; else it is stale")

    def _saw(self, expression: Expression, scope: Scope) -> dict[str, Any]:
        visible = {
            **self._redactor.fields({**scope, "vars": {}}),
            "vars": self._redactor.variables(scope),
        }
        saw = {}
        for chain in chains(expression.reads):
            value, depth = visible, 0
            while depth < len(chain) and isinstance(value, dict):
                value, depth = value.get(chain[depth], ABSENT), depth + 1
            saw[".".join(chain[:depth])] = "(failed)" if isinstance(value, Failed) else value
        return saw


def _failed(reason: str) -> str:
    return f"fails: {reason.rpartition('` failed: ')[2]}"
