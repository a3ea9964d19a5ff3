"""Waivers: approvals that are given in advance, for the holds within a scope.

Only a call that would now be held asks for them, so a waiver cannot lift a refusal. Its use is part
of the commit that lets the call go: a counter under a ceiling, and the waiver's version as it was
read. So no replica can use it once too often, or after it was revoked.
"""

import copy
from functools import cache, lru_cache
from typing import NamedTuple

from checkvalve.core.call import Call, Scope
from checkvalve.core.values import Redacted
from checkvalve.engine.context import Context
from checkvalve.engine.holds import decisions, quorum
from checkvalve.engine.stages import Judged, Repeat
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.items import keep_exact
from checkvalve.engine.state.runs import lineage, run_facts
from checkvalve.engine.state.transaction import Transaction
from checkvalve.eventlog.events import Waiver
from checkvalve.policy.compiling.expressions import DECIDING
from checkvalve.policy.expressions import FAILURES, CompileError, Expression, Language
from checkvalve.store.base import Charge, Expect

INDEX = "waivers"  # `ID API.ACTION`, by expiry


class Stored(NamedTuple):
    waiver: Waiver
    used: int
    unchanged: Expect


def key(waiver_id: str) -> str:
    return f"waiver:{waiver_id}"


def _uses_key(waiver_id: str) -> str:
    return f"waiver-uses:{waiver_id}"


@cache
def _language() -> Language:
    return Language(DECIDING)


@lru_cache(maxsize=256)
def condition(source: str) -> Expression:
    """Raises CompileError."""
    return _language().compile(source, condition=True)


async def load(ctx: Context, ids: list[str]) -> list[Stored]:
    names = [name for each in ids for name in (key(each), _uses_key(each))]
    entries = await ctx.store.read(names) if names else []
    return [
        Stored(
            ctx.vault.load(name, entry, Waiver),
            int(float(used.value)) if used else 0,
            Expect(name, entry.version),
        )
        for name, entry, used in zip(names[::2], entries[::2], entries[1::2], strict=True)
        if entry
    ]


async def unexpired(ctx: Context, action: str = "") -> list[Stored]:
    """The one that expires first comes first."""
    listed = await ctx.store.members(INDEX, above=ctx.store.now(), limit=2**31)
    pairs = (member.split(" ", 1) for member, _ in listed)
    return await load(ctx, [name for name, its_action in pairs if action in ("", its_action)])


async def apply(ctx: Context, plan: Judged, claim: Claim) -> Transaction | None:
    """The start of the commit that sends the call, if waivers cover every reason to hold it."""
    call = plan.call
    if plan.stop or any(isinstance(finding, Repeat) for finding in plan.findings):
        return None
    if not call.action or any(other.action != call.action for other in call.other_readings):
        return None
    if not (chosen := await _choose(ctx, plan, claim)):
        return None
    tx, made = claim.begin(), []
    for waiver, _, unchanged in chosen:
        ttl = waiver.expires_at - tx.now + ctx.keep
        uses = Charge(
            _uses_key(waiver.id), call.id, len(plan.calls), tx.now, None, waiver.uses, ttl
        )
        by = ", ".join(waiver.approvers) or waiver.author
        reason = Redacted(f"The waiver {waiver.id} lifted this hold: {plan.reason_to_hold}")
        event = tx.record.event("waived", tx.now, reason)
        event.reviewer, event.note, event.waiver = by, waiver.note, waiver.id
        event.findings = {finding.id: finding.reason for finding in plan.findings}
        tx.add(unchanged, uses, tx.record.log(event))
        made.append(decisions.Decision("waived", by, waiver.note, tx.now, waiver.id))
    tx.record.approved = [*tx.record.approved, *(finding.id for finding in plan.findings)]
    tx.record.reviewer, tx.record.note = made[-1].by, made[-1].note
    args = plan.redactor.fields(call.args, parent="args")
    tx.add(*keep_exact(call.id, args, ctx.keep))
    await decisions.keep(ctx, tx, *made, args=args, why=plan.reason_to_hold)
    return tx


async def _choose(ctx: Context, plan: Judged, claim: Claim) -> list[Stored]:
    """One waiver that is enough, or else several whose approvers are enough together."""
    fitting = [
        stored
        for stored in await unexpired(ctx, f"{plan.call.api}.{plan.call.action}")
        if await _fits(ctx, stored, plan)
    ]

    def is_enough(chosen: list[Stored]) -> bool:
        trial = copy.copy(claim.record)
        quorum.demand(trial, plan.findings)
        names = {name.casefold(): name for each in chosen for name in each.waiver.approvers}
        trial.approvers = list(names.values())
        return bool(chosen) and not quorum.unmet(trial)

    if alone := next((stored for stored in fitting if is_enough([stored])), None):
        return [alone]
    if not is_enough(fitting):
        return []
    for stored in fitting[::-1]:  # none that is not needed may lose a use
        if is_enough(rest := [other for other in fitting if other is not stored]):
            fitting = rest
    return fitting


async def _fits(ctx: Context, stored: Stored, plan: Judged) -> bool:
    waiver, call = stored.waiver, plan.call
    if waiver.revoked_by or (waiver.uses and stored.used + len(plan.calls) > waiver.uses):
        return False
    if waiver.agent not in (None, call.agent) or waiver.run not in (None, *lineage(call.run)):
        return False
    try:
        if waiver.when:
            when = condition(waiver.when)
            for reading, scope in zip(plan.calls, plan.decision.scopes, strict=True):
                if not when.holds(await _widened(ctx, plan, reading, scope, when)):
                    return False
    except (CompileError, *FAILURES):
        return False
    return ctx.store.now() < waiver.expires_at


async def _widened(ctx: Context, plan: Judged, call: Call, scope: Scope, when: Expression) -> Scope:
    """The rules' scope has only what they read. Raises Unreadable if the rest cannot be read."""
    needed = set(when.reads)
    if call.operation and call.operation.args is not None:
        needed.discard("args")
    schema = plan.action.validator.schema if plan.action.validator else None
    wider = plan.payload.inputs(needed, schema) | scope
    if "run" in needed:
        remembered = plan.policy.remembered
        facts = await run_facts(ctx.store, ctx.vault, call.run, remembered, call.memory_from)
        wider["run"] = facts | scope["run"]
    return wider
