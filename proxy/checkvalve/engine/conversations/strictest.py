"""A call that fits several conversations is judged in each, and the strictest verdict counts."""

from collections.abc import Sequence
from dataclasses import replace

from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.guards.freezes import MustFreeze
from checkvalve.engine.stages import Judged, Matched


def no_freeze(stop: Exception | None) -> Exception | None:
    """A freeze, or a rollback, would hit conversations that did not make the call."""
    if isinstance(stop, MustFreeze):
        return Refusal(Verdict.BLOCKED, stop.reason, is_final=False)
    return stop


def strictest(matched: Matched, each: Sequence[Judged]) -> Judged:
    """As the call's own judgement. It counts against the limits of them all."""
    chosen = max(each, key=lambda judged: (bool(judged.stop), bool(judged.findings)))
    findings = {finding.id: finding for judged in each for finding in judged.findings}
    shares = {share.counter: share for judged in each for share in judged.decision.shares}
    for judged in each:
        chosen.facts.used = judged.facts.used | chosen.facts.used
        chosen.facts.beliefs = judged.facts.beliefs | chosen.facts.beliefs
    return replace(
        chosen,
        call=replace(chosen.call, run=matched.call.run, link=matched.call.link),
        account=matched.account,
        stored=matched.stored,
        alternatives=matched.alternatives,
        sights=matched.sights,
        decision=replace(chosen.decision, shares=list(shares.values())),
        stop=no_freeze(chosen.stop),
        findings=[] if chosen.stop else list(findings.values()),
    )
