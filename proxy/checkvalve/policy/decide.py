"""The policy's decision. Pure: the same policy, call and facts always give the same one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from checkvalve.core.call import Call, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.ids import digest
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Decision, Facts, Finding, Fired, Refusal, Share, Step, Verdict
from checkvalve.policy.expressions import FAILURES, Failed, key_text
from checkvalve.policy.model import Policy
from checkvalve.policy.origins import asking
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.rules import Rule
from checkvalve.policy.staleness import why_stale
from checkvalve.policy.trace import RuleTried, StepTried, Trace, VarSet
from checkvalve.policy.workflows import Transition, Workflow

REGROUND = "reground"  # the id of that finding


def decide(policy: Policy, call: Call, facts: Facts, trace: Trace | None = None) -> Decision:
    """The strictest verdict of all the call's readings: block beats stale beats hold.

    `held` comes with every finding, also those that an approval may already cover. Which machines
    and counters matter depends on the call's values; if the facts lack one, the decision has
    `needs_more`, and is to be made again with them. Each step is added to `trace`.
    """
    deciding = _Deciding(policy, call, facts, trace)
    decision = deciding.decision
    try:
        deciding.run()
    except Refusal as stop:
        decision.verdict, decision.reason, decision.findings = stop.verdict, stop.reason, []
    except FAILURES as error:
        decision.verdict = Verdict.INVALID if isinstance(error, Unreadable) else Verdict.BLOCKED
        decision.reason, decision.findings = deciding.redactor.error(error), []
    if decision.findings and not decision.needs_more:
        decision.findings = list(dict.fromkeys(decision.findings))
        decision.verdict = Verdict.HELD
        decision.reason = Redacted(" ".join(finding.reason for finding in decision.findings))
    return decision


@dataclass(slots=True)
class _Ruling:
    """What one list of rules says about a call."""

    block: str | None = None  # the reason
    findings: list[Finding] = field(default_factory=list)
    fired: list[Fired] = field(default_factory=list)
    # A failure blocks too, but a rule's own reason is preferred: `require: state.x != null`
    # explains more than the error of the next expression that reads state.x.
    errors: list[Exception] = field(default_factory=list)


class _Deciding:
    """Fills in one decision. A step that ends it raises; every reason is redacted as it is made."""

    def __init__(self, policy: Policy, call: Call, facts: Facts, trace: Trace | None) -> None:
        self._policy, self._api, self._facts = policy, policy.apis[call.api], facts
        self._readings, self._trace = [call, *call.other_readings], trace
        self.redactor = Redactor.of(policy, call, facts)
        self.decision = Decision(Verdict.ALLOWED)

    def run(self) -> None:
        facts, decision, readings = self._facts, self.decision, self._readings
        states = [facts.state, *(facts.other_states or [{}] * (len(readings) - 1))]
        for call, state in zip(readings, states, strict=True):
            decision.scopes.append({**call.scope(), "state": state, "vars": {}})
            if facts.origins is not None:
                decision.scopes[-1][asking.IN_SCOPE] = facts.origins
            self._apply_action(call, decision.scopes[-1])
        self._name_counters_and_machines()
        if decision.needs_more:
            return
        for number, call in enumerate(readings):
            for workflow in self._policy.action(call).workflows:
                self._take_step(workflow, call, number)
        if machines := [facts.machines[step.machine] for step in decision.steps]:
            # An approval covers a step from where the machine stood, with what it remembered then.
            stood = [[machine.state, machine.flow] for machine in machines]
            decision.findings = [replace(f, id=digest(f.id, stood)) for f in decision.findings]
        self._apply_limits()
        if readings[0].effect == "write":
            self._check_grounding()

    def _stop(self, name: str, verdict: Verdict, reason: str) -> NoReturn:
        self.decision.fired.append(Fired(name, verdict, reason))
        raise Refusal(verdict, Redacted(reason))

    def _hold(self, name: str, finding: Finding) -> None:
        self.decision.fired.append(Fired(name, Verdict.HELD, finding.reason))
        self.decision.findings.append(finding)

    def _enforce(self, ruling: _Ruling) -> None:
        self.decision.fired += ruling.fired
        if ruling.block is not None:
            raise Refusal(Verdict.BLOCKED, Redacted(ruling.block))
        if ruling.errors:
            raise ruling.errors[0]
        self.decision.findings += ruling.findings

    def _apply_action(self, call: Call, scope: Scope) -> None:
        if call.action is None:
            if rules := self._api.default_action.rules:
                self._enforce(self._apply_rules(rules, call, scope, ""))
            verdict = "allow" if call.needs_no_action else self._api.unmatched[call.effect]
            if verdict != "allow":
                shown = call.operation or f"{call.method} {self.redactor.url(call.path)[:200]}"
                reason = f"The policy for {call.api} has no action for {shown}."
                if verdict == "block":
                    self._stop("unmatched", Verdict.BLOCKED, reason)
                what = str(call.operation or f"{call.method} {call.path[:200]}")
                self._hold("unmatched", Finding(digest("unmatched", what), reason))
            return
        action = self._api.actions[call.action]
        errors: list[Exception] = []
        for name, expression in action.vars.items():
            try:
                scope["vars"][name] = expression.value(scope)
            except FAILURES as error:
                scope["vars"][name] = Failed(error)
                errors.append(error)
            if self._trace is not None:
                self._trace.append(VarSet(call, name, dict(scope)))
        ruling = self._apply_rules(action.rules, call, scope, action.name)
        scope["vars"] = {name: v for name, v in scope["vars"].items() if not isinstance(v, Failed)}
        ruling.errors[:0] = errors
        self._enforce(ruling)
        if action.dedupe and action.dedupe.key:
            key = [key_text(part, scope) for part in action.dedupe.key]
            self.decision.intents.append((action.name, key))

    def _apply_rules(self, rules: Sequence[Rule], call: Call, scope: Scope, owner: str) -> _Ruling:
        ruling = _Ruling()
        for rule in rules:
            fired, failed, reached = None, False, ruling.block is None
            try:
                if reached and rule.condition.holds(scope) != (rule.kind == "require"):
                    verdict = Verdict.HELD if rule.kind == "hold" else Verdict.BLOCKED
                    fired = rule.fired(verdict, self.redactor.reason(rule.reason, scope))
            except FAILURES as error:
                fired, failed = rule.fired(Verdict.BLOCKED, self.redactor.error(error)), True
                ruling.errors += [] if rule.shadow else [error]
            if self._trace is not None:
                self._trace.append(RuleTried(call, rule, dict(scope), fired, failed, reached))
            if fired and not (failed or rule.shadow):
                if rule.kind == "hold":
                    ruling.findings.append(self._finding(rule, fired.reason, scope, owner))
                else:
                    ruling = _Ruling(fired.reason, fired=[f for f in ruling.fired if f.shadow])
            ruling.fired += [fired] if fired else []
        return ruling

    def _finding(self, rule: Rule, reason: str, scope: Scope, owner: str) -> Finding:
        """An approval covers the reason as it reads, but for parts that change by the clock."""
        parts, people = rule.reason.expressions, (rule.reviewers, rule.approvals)
        steady = [part for part in parts if not part.reads.keys() & {"call", "run"}]
        read: object = reason
        if len(steady) < len(parts):
            read = [self.redactor.result(part, part.value(scope), scope) for part in steady]
        return Finding(digest(owner, rule.condition.source, read, people), reason, *people)

    def _name_counters_and_machines(self) -> None:
        decision, facts = self.decision, self._facts
        shares: dict[str, Share] = {}
        for number, (call, scope) in enumerate(zip(self._readings, decision.scopes, strict=True)):
            action = self._policy.action(call)
            if call.operation and len(self._readings) > 1 and action.needs_own_reply:
                reason = (
                    f"The result of {call.operation} is checked, so send it in a request alone."
                )
                raise Refusal(Verdict.INVALID, Redacted(reason))
            for limit in action.limits:
                if call.effect == "write" or not limit.writes_only:
                    share = limit.share(scope, number)
                    first = shares.setdefault(share.counter, share)
                    if first is not share and first.amount is not None and share.amount:
                        first.amount += share.amount
            for workflow in action.workflows:
                own = {workflow.machine_of(t, scope) for _, t in _transitions(workflow, call)}
                if again := own & set(decision.machines):
                    reason = (
                        f"The request holds two steps of {min(again)[0]}; send them one by one."
                    )
                    raise Refusal(Verdict.INVALID, Redacted(reason))
                decision.machines += sorted(own)
        decision.shares = list(shares.values())
        decision.needs_more = bool(
            shares.keys() - facts.used.keys() or decision.machines - facts.machines.keys()
        )

    def _take_step(self, workflow: Workflow, call: Call, number: int) -> None:
        """By the first transition that is open and whose rules do not block."""
        scope = self.decision.scopes[number]
        misses: list[tuple[int, str, list[Fired]]] = []  # the nearest has the lowest rank
        for at, transition in _transitions(workflow, call):
            name = workflow.machine_of(transition, scope)
            machine, ruling = self._facts.machines[name], _Ruling()
            why = workflow.why_not(machine, transition, call.agent)
            if self._trace is not None:
                self._trace.append(StepTried(machine, transition, why))
            if not why:
                owner = f"{workflow.name} {transition.action} {transition.target}"
                with_flow = {**scope, "flow": machine.flow}
                ruling = self._apply_rules(transition.rules, call, with_flow, owner)
                if ruling.block is None:
                    self._enforce(ruling)
                    self.decision.steps.append(Step(name, at, number))
                    return
            rank = 0 if not why else 1 if machine.state in transition.sources else 2
            position = workflow.position(replace(machine, key=self.redactor.key_of(machine)))
            misses.append((rank, f"{why or ruling.block} {position}", ruling.fired))
        _, reason, fired = min(misses, key=lambda miss: miss[0])
        if not fired:
            self._stop(f"workflow {workflow.name}", Verdict.BLOCKED, reason)
        self._enforce(_Ruling(reason, fired=fired))

    def _apply_limits(self) -> None:
        stops = []
        for share in self.decision.shares:
            limit, used = self._policy.limits[share.limit], self._facts.used[share.counter]
            if limit.is_exceeded(share, used):
                reason = limit.why_exceeded(replace(share, per=self.redactor.text(share.per)), used)
                if limit.then == "hold":
                    self._hold(f"limit {limit.name}", Finding(share.finding, reason))
                else:
                    stops.append((limit.then != "freeze", reason, f"limit {limit.name}"))
        if stops:
            only_blocks, reason, name = min(stops)
            self._stop(name, Verdict.BLOCKED if only_blocks else Verdict.FROZEN, reason)

    def _check_grounding(self) -> None:
        """Whether the run may still trust what it knows, and the model that it thinks with."""
        facts, reground = self._facts, self._api.reground
        if reason := why_stale(self._policy, facts):
            self._stop("stale", Verdict.STALE, self.redactor.text(reason))
        if reground and facts.blind_writes >= reground.after:
            reason = f"This run has made {facts.blind_writes} writes since it last read a resource."
            if reground.then == "stale":
                advice = "Read the one that you are working on."
                self._stop(REGROUND, Verdict.STALE, f"{reason} {advice}")
            self._hold(REGROUND, Finding(REGROUND, reason))
        if model := facts.unapproved_model:
            reason = f"This run was served by the model {model[:100]}, which is not approved."
            self._hold("approved_models", Finding(f"model {model}", reason))


def _transitions(workflow: Workflow, call: Call) -> list[tuple[int, Transition]]:
    numbered = enumerate(workflow.transitions)
    return [(at, t) for at, t in numbered if (t.api, t.action) == (call.api, call.action)]
