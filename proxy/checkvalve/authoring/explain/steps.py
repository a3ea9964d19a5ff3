"""A judged call as a list of steps, with the values that each saw and no secret among them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from checkvalve.authoring.explain.judging import Judged
from checkvalve.authoring.testing.requests import read_line
from checkvalve.core.address import plain_segments
from checkvalve.core.call import Call, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.masking import MASK, Masker
from checkvalve.core.values import rough_duration, shown
from checkvalve.core.verdicts import Decision, Verdict
from checkvalve.engine.request.parse import is_in_shadow
from checkvalve.engine.turn import Turn
from checkvalve.policy.expressions import EvaluationError, Expression, Failed, Reads
from checkvalve.policy.functions import as_ref
from checkvalve.policy.limits import number
from checkvalve.policy.model import Policy
from checkvalve.policy.rules import Rule

_FAILURES = (EvaluationError, Unreadable)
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


class Explainer:
    def __init__(self, policy: Policy, judged: Judged) -> None:
        self._policy = policy
        self._judged = judged
        self._masker = judged.route.api.masker if judged.route else Masker()

    def explain(self) -> Explanation:
        verdict, reason = self._verdict()
        steps, secrets = list(self._steps()), self._secrets()

        def scrub(value: Any) -> Any:
            return self._masker.scrub(value, secrets)

        clean = [
            replace(s, text=scrub(s.text), result=scrub(s.result), values=scrub(s.values))
            for s in steps
        ]
        turn, route = self._judged.turn, self._judged.route
        shadow = (
            turn.call.shadow if turn else bool(route and is_in_shadow(self._judged.request, route))
        )
        return Explanation(verdict, scrub(reason), clean, shadow)

    def _secrets(self) -> list[Any]:
        """Whatever holds one, since a var, a key or a reason may be a copy."""
        judged, headers = self._judged, self._judged.request.headers
        pairs = zip(headers.values(), self._masker.headers(headers.items()), strict=True)
        hidden = [value for value, (_, masked) in pairs if masked == MASK]
        found: list[Any] = [{"secret": [*hidden, *(value.rpartition(" ")[2] for value in hidden)]}]
        if turn := judged.turn:
            found += [call.inputs for call in turn.calls]
            found += [
                turn.facts.state,
                turn.facts.other_states,
                turn.decision and turn.decision.scopes,
            ]
            for ref, value in turn.facts.fetched.items():  # another API has its own `redact`
                found.append(
                    {
                        "secret": list(
                            _masked_leaves(
                                value, self._policy.apis[ref.api].masker.mask(value, clip=False)
                            )
                        )
                    }
                )
        return [*found, judged.call and judged.call.inputs]

    def _verdict(self) -> tuple[str | None, str]:
        judged = self._judged
        if needs := judged.needs:
            read = read_line(self._policy, needs.ref)
            how = f"Give it with --state {needs.entry}=JSON, or let --fetch read it with {read}."
            return None, f"It depends on {needs.ref}. {how}"
        if judged.refusal:
            return judged.refusal.verdict, judged.refusal.reason
        assert judged.turn and judged.turn.decision
        return judged.turn.decision.verdict, judged.turn.decision.reason

    def _steps(self) -> Iterator[Step]:
        judged, request = self._judged, self._judged.request
        asked = f"{request.method} {request.origin}{self._masker.target(request.target)}"
        if not judged.route:
            yield Step("route", asked, "no API", stops=True)
            return
        yield Step("route", asked, judged.route.api.name, place=judged.route.api.file)
        if turn := judged.turn:
            states = [turn.facts.state, *turn.facts.other_states]
            scopes = turn.decision.scopes if turn.decision else []
            for at, call in enumerate(turn.calls):
                yield from self._match(call)
                if turn.call.misfit:
                    continue
                yield from self._state(turn, call, states[at] if at < len(states) else {})
                if turn.decision and at < len(scopes):
                    yield from self._action(call, scopes[at])
            if turn.decision:
                yield from self._after_rules(turn, turn.decision)
        elif judged.call:
            for call in (judged.call, *judged.call.other_readings):
                yield from self._match(call)

    def _match(self, call: Call) -> Iterator[Step]:
        api, action = self._policy.apis[call.api], self._policy.action(call)
        what = str(call.operation or f"{call.method} {call.path}")
        candidates = api.action_router.find(call.method, plain_segments(call.path), call.operation)
        for other, params in candidates:
            if other.when and other.when.source != "true":
                saw = self._saw([other.when], {**call.scope(), "path": params})
                held = "true" if other.name == call.action else "false"
                yield Step("match", f"{other.name}, when: {_source(other.when)}", held, saw)
            if other.name == call.action:
                break
        if call.action:
            found = f"the action {call.action}, a {call.effect}"
        elif call.needs_no_action:
            found = "a read that needs no action"
        else:
            found = f"no action, and an unmatched {call.effect} is to {api.unmatched[call.effect]}"
        inputs = {name: value for name in ("path", "args") if (value := call.inputs.get(name))}
        yield Step("match", what, found, self._masker.mask(inputs))
        if action.validator:
            yield Step(
                "schema", "args", "do not fit" if call.misfit else "fit", stops=bool(call.misfit)
            )

    def _state(self, turn: Turn, call: Call, state: Scope) -> Iterator[Step]:
        for name, expression in self._policy.action(call).state.items():
            if name not in state:
                needs = self._judged.needs
                named = needs.ref if needs else _source(expression)
                yield Step("state", f"{name} = {named}", "not known", stops=True)
                return
            value = expression.value({**call.scope(), "state": state})
            refs = [
                ref for ref in map(as_ref, value if isinstance(value, list) else [value]) if ref
            ]
            origin = "fetched" if self._judged.fetched.intersection(refs) else "given"
            text = f"{name} = {', '.join(map(str, refs)) or 'null'}"
            values = {f"state.{name}": self._masker.mask({name: state[name]})[name]}
            yield Step("state", text, origin, values) if refs else Step("state", text)

    def _action(self, call: Call, decided: Scope) -> Iterator[Step]:
        action, scope = self._policy.action(call), {**decided, "vars": {}}
        for name, expression in action.vars.items():
            text = f"{name} = {_source(expression)}"
            try:
                value = scope["vars"][name] = expression.value(scope)
            except _FAILURES as error:
                scope["vars"][name] = Failed(error)
                yield Step("vars", text, _failed(error), self._saw([expression], scope), stops=True)
            else:
                yield Step(
                    "vars", text, values={f"vars.{name}": self._masker.mask({name: value})[name]}
                )
        yield from self._rules(action.rules, scope)

    def _rules(self, rules: Iterable[Rule], scope: Scope) -> Iterator[Step]:
        is_over = False
        for rule in rules:
            text = f"{rule.name} {rule.kind}: {_source(rule.condition)}"
            if is_over:
                yield Step("rule", text, "not reached", place=rule.place)
                continue
            try:
                fires = rule.condition.holds(scope) != (rule.kind == "require")
                does = "holds the call" if rule.kind == "hold" else "blocks the call"
                result = f"{does}: {rule.reason.text(scope)}" if fires else "passes"
                is_over = fires and rule.kind != "hold" and not rule.shadow
            except _FAILURES as error:
                fires, result = True, _failed(error)
            result = f"in shadow, {result}" if rule.shadow and fires else result
            saw = self._saw([rule.condition], scope)
            yield Step("rule", text, result, saw, rule.place, fires and not rule.shadow)

    def _after_rules(self, turn: Turn, decision: Decision) -> Iterator[Step]:
        for action, key in decision.intents:
            if dedupe := turn.api.actions[action].dedupe:
                lasts = f"one call in {rough_duration(dedupe.window)}"
                yield Step("dedupe", f"{action}, key {shown(key)}", lasts)
        for share in decision.shares:
            limit, used = self._policy.limits[share.limit], turn.facts.used.get(share.counter, 0)
            adds = "what the reply says" if share.amount is None else number(share.amount)
            whose = f" for {share.per}" if share.per else ""
            text = f"{limit.name}{whose}: {number(used)} of {number(limit.max)} used, adds {adds}"
            is_over = bool(limit.why_exceeded(share, used))
            yield Step(
                "limit",
                text,
                f"exceeded, then: {limit.then}" if is_over else "passes",
                stops=is_over,
            )
        yield from self._workflows(turn, decision)
        for fired in decision.fired:
            if fired.name in ("reground", "approved_models"):
                yield Step(fired.name, fired.reason, stops=True)
        must_read = [
            r for r in turn.facts.beliefs if self._policy.resource(r).must_read is not None
        ]
        if must_read and decision.verdict in (Verdict.ALLOWED, Verdict.HELD):
            yield Step(
                "beliefs", ", ".join(map(str, must_read)), "taken as just read; else it is stale"
            )

    def _workflows(self, turn: Turn, decision: Decision) -> Iterator[Step]:
        for name, machine in turn.facts.machines.items():
            workflow = self._policy.workflows[machine.workflow]
            taken = next((step.transition for step in decision.steps if step.machine == name), None)
            for call, scope in zip(turn.calls, decision.scopes, strict=False):
                for at, step in enumerate(workflow.transitions):
                    is_its = (step.api, step.action) == (call.api, call.action)
                    if (
                        not is_its
                        or workflow.machine_of(step, scope) != name
                        or (taken is not None and at > taken)
                    ):
                        continue
                    closed = workflow.why_not(machine, step, call.agent)
                    leads = f"{step} leads from {' or '.join(step.sources)} to {step.target}"
                    text = f"{workflow.name} {machine.key} is {machine.state}; {leads}"
                    yield Step(
                        "workflow", text, closed or "open", stops=bool(closed) and taken is None
                    )
                    if not closed:
                        yield from self._rules(step.rules, {**scope, "flow": machine.flow})

    def _saw(self, expressions: Iterable[Expression], scope: Scope) -> dict[str, Any]:
        visible = {**scope, "headers": dict(self._masker.headers(scope.get("headers", {}).items()))}
        visible["vars"] = {
            n: "(failed)" if isinstance(v, Failed) else v for n, v in scope.get("vars", {}).items()
        }
        visible = self._masker.mask(visible)
        return dict(pair for e in expressions for pair in _read(visible, e.reads, ""))


def _read(value: Any, reads: Reads | None, name: str) -> Iterator[tuple[str, Any]]:
    if reads is None or not isinstance(value, dict):
        yield name, value
        return
    for key, below in reads.items():
        yield from _read(value.get(key, ABSENT), below, f"{name}.{key}".lstrip("."))


def _masked_leaves(value: Any, masked: Any) -> Iterator[Any]:
    if masked == MASK:
        yield value
    elif isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _masked_leaves(value[key], masked[key])


def _source(expression: Expression) -> str:
    return " ".join(expression.source.split())


def _failed(error: Exception) -> str:
    return f"fails: {str(error).rpartition('` failed: ')[2]}"
