"""The one way to a verdict. Live traffic, `explain` and `replay` differ only in their facts."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Decision, Facts, Finding, Ref, Refusal, Verdict
from checkvalve.engine.background import Background
from checkvalve.engine.context import Context
from checkvalve.engine.conversations.strictest import no_freeze
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.guards import state
from checkvalve.engine.guards.freezes import AlreadyFrozen, MustFreeze
from checkvalve.engine.stages import Judged, Matched
from checkvalve.policy.decide import decide
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.trace import Trace


class FactSource(Protocol):
    """Fills in `facts` as it is asked, since which ones matter depends on those before."""

    facts: Facts

    async def begin(self) -> None: ...

    async def resources(self, entry: str, refs: Sequence[Ref | None], is_list: bool) -> list[Any]:
        """The values for one entry of `state`."""

    async def run(self) -> None:
        """The run's beliefs, its writes since a read, and its model."""

    async def counters_and_machines(self, decision: Decision) -> None: ...

    async def repeats(self, decision: Decision) -> list[Finding]:
        """What earlier calls have against this one. May raise a Refusal."""


def screen(ctx: Context, matched: Matched) -> Exception | None:
    """What stops a live call at its arrival, even one that an earlier call could answer."""
    stop: Exception | None = None
    try:
        # A frozen agent must still be able to cancel its calls.
        for guard in () if matched.is_protocol_only else matched.guards:
            if guard.screen:
                guard.screen(ctx, matched)
    except AlreadyFrozen as frozen:
        return frozen
    except Refusal as refusal:
        stop = refusal
    needs_store = matched.is_write or matched.action.observes_reply or matched.action.remember
    outage = matched.outage if needs_store and not matched.is_protocol_only else None
    for each in filter(None, (screen(ctx, one) for one in matched.alternatives)):
        if isinstance(each, AlreadyFrozen):
            return each
        stop = stop or no_freeze(each)
    return matched.problem or matched.call.misfit or outage or stop


async def evaluate(
    matched: Matched,
    source: FactSource,
    approved: Collection[str] = (),
    trace: Trace | None = None,
    background: Background | None = None,
) -> Judged:
    """Raises nothing: whatever goes wrong is the result's `stop`."""
    policy, call, facts = matched.policy, matched.call, source.facts
    decision, compute = Decision(Verdict.ALLOWED), (background or Background()).compute
    try:
        if unfit := matched.problem or call.misfit:
            raise unfit
        await source.begin()
        await state.resolve(matched, facts, source.resources, trace)
        await source.run()
        before = len(trace or ())
        decision = await compute(matched.is_large, decide, policy, call, facts, trace)
        if decision.needs_more:
            await source.counters_and_machines(decision)
            del (trace or [])[before:]
            decision = await compute(matched.is_large, decide, policy, call, facts, trace)
    except Exception as error:
        return matched.judged(facts, decision=decision, stop=error)
    judged = matched.judged(facts, decision=decision, is_decided=True)
    try:
        _apply_guards(judged)
        findings = [*decision.findings, *await source.repeats(decision)]
    except Exception as error:
        return replace(judged, stop=error)
    open_findings = [finding for finding in findings if finding.id not in approved]
    return replace(judged, findings=open_findings) if open_findings else judged


def _apply_guards(judged: Judged) -> None:
    """Adds the guards' checks to the policy's decision. Raises it, unless it allows or holds."""
    decision = judged.decision
    if decision.verdict is Verdict.FROZEN:
        raise MustFreeze(decision.reason)
    if decision.verdict not in (Verdict.ALLOWED, Verdict.HELD):
        raise Refusal(decision.verdict, decision.reason)
    try:
        for guard in judged.guards:
            if guard.check and (findings := guard.check(judged)):
                decision.findings += findings
                decision.verdict = Verdict.HELD
                decision.reason = Redacted(" ".join(f.reason for f in decision.findings))
        if judged.is_websocket:
            _check_websocket(judged)
    except (Refusal, *FAILURES) as error:
        refusal = refusal_for(error, judged.redactor)
        decision.verdict, decision.reason, decision.findings = refusal.verdict, refusal.reason, []
        raise refusal from None


def _check_websocket(judged: Judged) -> None:
    if judged.call.action is None or judged.needs_order:
        reason = "The messages of a WebSocket cannot be checked, and no action allows this one."
        raise Refusal(Verdict.BLOCKED, reason)
    if judged.decision.findings:
        reason = f"{judged.decision.reason} A WebSocket cannot be held."
        raise Refusal(Verdict.BLOCKED, Redacted(reason))
