"""Shadow mode: every check runs and is recorded, and then the call is sent as it is.

Only a freeze still stops it, as that is a person's switch or another API's enforced policy.
"""

import contextlib
from dataclasses import replace

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Decision, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.guards import beliefs, locks, state
from checkvalve.engine.guards.freezes import AlreadyFrozen
from checkvalve.engine.stages import Committed, Judged, Matched
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.records import Record
from checkvalve.eventlog.events import Unenforced
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.model import Action
from checkvalve.store.base import Conflict
from checkvalve.wire.protocols.base import PLAIN

_OF_A_REPEAT = {State.UNKNOWN: Verdict.UNKNOWN, State.DENIED: Verdict.DENIED}
_NOT_LIFTED = (AlreadyFrozen, Conflict, locks.StartOver)


def instead_of(matched: Matched, earlier: Record) -> Refusal | None:
    """What to record in place of answering the call from an earlier one.

    A hold from before shadow mode still stands: its approval would send the call again.
    """
    if not matched.call.shadow or earlier.state in (State.HELD, State.APPROVED):
        return None
    if matched.action.repeatable and earlier.state in OWNED:
        return Refusal(Verdict.ALLOWED, Redacted(f"It would have waited for call {earlier.id}."))
    verdict = _OF_A_REPEAT.get(earlier.state, Verdict.REPLAYED)
    return Refusal(verdict, Redacted(f"It repeats call {earlier.id}."), about=earlier.id)


async def enforce(ctx: Context, judged: Judged, claim: Claim) -> Judged:
    """The plan for a call. In shadow mode, it is one that neither stops nor changes it."""
    if not judged.call.shadow or judged.problem or isinstance(judged.stop, _NOT_LIFTED):
        return judged
    action, request = judged.action, judged.call.request
    own_key = action.upstream_key if request.headers.get(action.upstream_key or "") else None
    action = replace(action, summary=None, upstream_key=own_key)
    plan = replace(judged, action=action, facts=replace(judged.facts, etags={}))
    if not judged.stop and not judged.findings:
        return plan
    would = Refusal(Verdict.HELD, judged.reason_to_hold)
    if isinstance(judged.stop, locks.Behind):
        would.reason = f"The outcome of {judged.stop.unknown.id} is not known."
    elif judged.stop:
        would = refusal_for(judged.stop, judged.redactor)
    scopes = [{**scope, "vars": dict(scope["vars"])} for scope in judged.decision.scopes]
    scopes += [{**call.scope(), "state": {}, "vars": {}} for call in judged.calls[len(scopes) :]]
    plan = replace(
        plan,
        action=replace(action, reconcile=None, upstream_key=None),
        guards=tuple(guard for guard in judged.guards if guard.outlasts_shadow),
        decision=Decision(Verdict.ALLOWED, scopes=scopes),
        stop=None,
        findings=[],
        overruled=(
            judged,
            Unenforced(would.verdict, would.reason, would.about),
            would.repeats or judged.repeats,
        ),
    )
    claim.expects, claim.intents = [], {}
    if claim.record.version is None:  # under enforcement, no later call would be its duplicate
        claim.record.claims = []
    if claim.is_tracked:
        await _look_anyway(ctx, plan)
    return plan


async def _look_anyway(ctx: Context, plan: Judged) -> None:
    """A write that would have been stopped early still moves beliefs, and needs an undo."""
    scope, facts = plan.decision.scopes[0], plan.facts
    with contextlib.suppress(Refusal, StoreError, *FAILURES):
        if plan.action.state and not facts.fetched:
            facts.fetched = {}  # a new dict: the event shares the old one, and shows only that
            scope["state"] = (await state.load(ctx, plan, facts)).state
            facts.etags = {}
            await beliefs.load(ctx, plan, facts)
        for name, expression in plan.action.vars.items():
            scope["vars"][name] = expression.value(scope)


async def unchecked(ctx: Context, plan: Judged, claim: Claim, error: Exception) -> Committed | None:
    """For a request that cannot be read, or recorded. It gets no record, and so no undo either."""
    if not plan.call.shadow or not (error is plan.problem or isinstance(error, StoreError)):
        return None
    would, event = refusal_for(error, plan.redactor), claim.record.event("passed", ctx.store.now())
    event.verdict, event.policy = Verdict.ALLOWED, plan.policy.hash
    event.shadow = Unenforced(would.verdict, would.reason)
    logged = [claim.record.log(event)]
    if isinstance(error, StoreError):
        ctx.background.persist_later(lambda: ctx.store.commit(logged))
    else:
        with contextlib.suppress(StoreError):
            await ctx.store.commit(logged)
    bare = replace(plan, action=Action(""), message=PLAIN, guards=(), views=[], problem=error)
    return bare.committed(claim.record, plan.call.request, is_tracked=False)
