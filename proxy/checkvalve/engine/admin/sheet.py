"""What a reviewer needs to know of one call: all of it, the state now, and what it would do."""

import asyncio
import contextlib
import re
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from checkvalve.core.call import Call
from checkvalve.core.links import Cause, Link
from checkvalve.core.values import as_text, with_exact_numbers
from checkvalve.core.verdicts import Facts, Ref, Refusal, Share, Step, Verdict
from checkvalve.engine import kept as kept_requests
from checkvalve.engine.admin.history import described
from checkvalve.engine.admin.items import leaves
from checkvalve.engine.admin.views import (
    EarlierCall,
    FieldChange,
    PlannedShare,
    PlannedStep,
    ResourceNow,
    Sheet,
    ValueSeen,
)
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import origins
from checkvalve.engine.guards import freezes, limits, state, workflows
from checkvalve.engine.holds.lifecycle import PARTLY_APPROVED
from checkvalve.engine.kept import Kept
from checkvalve.engine.request.parse import revive
from checkvalve.engine.stages import Judged
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.runs import events_of
from checkvalve.eventlog.events import CallEvent, LoggedLink
from checkvalve.eventlog.origins import redacted
from checkvalve.masking.masker import MASK
from checkvalve.policy.decide import decide
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.origins import words
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.staleness import changes
from checkvalve.wire.jsontext import Rounded
from checkvalve.wire.payload import Payload

_RECENT = 6
_EVENTS_SEARCHED = 5000
_FRESH_STATE_TIMEOUT = 5.0
# They say nothing about what a call does. Any other may, as Stripe-Account does.
_ROUTINE_HEADER = re.compile(
    r"accept(-encoding|-language)?|user-agent|host|content-(length|type)|x-request-id|traceparent"
    r"|x-(stripe-client|stainless)-.*",
    re.IGNORECASE,
)


async def sheet_of(ctx: Context, record: Record) -> Sheet:
    frozen, recent = await freezes.in_force(ctx, record.run), await _recent(ctx, record)
    item = asdict(await described(ctx, record))
    sheet = Sheet(**item, now=ctx.store.now(), recent=recent, frozen=next(iter(frozen), None))
    if action := ctx.action(record.api, record.action):
        why = action.irreversible
        sheet.irreversible = f"Only in some cases. {why}" if why and action.undo else why
    if not (found := await kept_requests.load(ctx, record.id)):
        sheet.link, sheet.cause = await _cause_of_sent(ctx, record)
        return sheet
    request, kept = found
    call = Call(record.id, 0, record.agent, record.api, request, request.method, "", kept.base)
    redactor = Redactor.of(ctx.policy, call)
    sheet.link = LoggedLink.of(kept.link)
    if cause := kept.link and kept.link.cause:
        own = redactor.seeing(Payload(request, ctx.bounds).display())
        sheet.cause = Cause(own.text(cause.user), own.text(cause.said), cause.proposal)
    if kept.origins:
        own = redactor.seeing([Payload(request, ctx.bounds).display(), kept.state])
        sheet.origins = [
            ValueSeen(each.value, each.sources, each.came, words.where(each))
            for each in words.to_show(redacted(kept.origins, own))
        ]
    if MASK not in record.url.partition("?")[0]:  # else the policy that masked it may be gone
        sheet.url = redactor.url(request.origin + request.target, clip=False)
    sheet.headers = redactor.headers(request.headers.items())
    sheet.notable_headers = [h for h in sheet.headers if not _ROUTINE_HEADER.fullmatch(h[0])]
    body = Payload(request, ctx.bounds).display() if kept.has_body else "(too large to keep)"
    sheet.body = with_exact_numbers(redactor.fields(body, clip=False, parent="args"))
    with contextlib.suppress(Refusal):
        matched, _ = await revive(ctx, record)
        args = matched.redactor.fields(matched.call.args, clip=False, parent="args")
        sheet.args, judged = args, matched.judged()
        sheet.rounded = [name for name, value in leaves(args) if isinstance(value, Rounded)]
        sheet.exact_args = with_exact_numbers(args) if sheet.rounded else None
        await _add_state(ctx, sheet, judged, kept)
        if not record.sent_at:
            await _add_plan(ctx, sheet, judged, kept)
    return sheet


async def _cause_of_sent(ctx: Context, record: Record) -> tuple[LoggedLink | None, Cause | None]:
    """An unknown call has a kept request only if it has a read-back."""
    key = keys.link(record.id)
    link = await ctx.unseal(key, Link) if key in record.sealed else None
    return LoggedLink.of(link), link.cause if link else None


async def _add_state(ctx: Context, sheet: Sheet, judged: Judged, kept: Kept) -> None:
    sheet.resources = []
    try:
        async with asyncio.timeout(_FRESH_STATE_TIMEOUT):
            await state.load(ctx, judged, judged.facts)
    except (Refusal, TimeoutError, *FAILURES) as error:
        then = Facts(
            0,
            kept.state,
            fetched=dict.fromkeys(r for r in kept.when_held if r.api in ctx.policy.apis),
        )
        redactor = Redactor.of(ctx.policy, judged.call, then)
        sheet.stale_state = redactor.fields(kept.state)
        sheet.state_error = redactor.error(error) or "The upstream did not answer."
        return
    for ref, value in judged.facts.fetched.items():
        resource, redactor = ctx.policy.resource(ref), judged.redactor
        now = resource.watched(value)
        read = {
            k: value[k]
            for k in judged.action.state_fields_read
            if isinstance(value, dict) and k in value
        }
        since_held = changes(
            resource, kept.when_held.get(ref, now), now, ctx.policy.apis[ref.api].masker
        )
        is_target = _is_target(judged, ref)
        deletes = is_target and judged.call.method == "DELETE"
        shown = redactor.text(str(ref)), redactor.fields(value), redactor.fields(read | (now or {}))
        sets = _sets(judged, value) if is_target and not deletes else []
        sheet.resources.append(ResourceNow(*shown, since_held, deletes, sets))


def _is_target(judged: Judged, ref: Ref) -> bool:
    """Only a write to a resource's own path is known to set its fields.

    A refund's `amount` is not its charge's.
    """
    call, read = judged.call, judged.policy.resource(ref).read.fill(ref)
    is_plain_write = judged.is_write and not call.operation and not call.other_readings
    is_same = ref.api == call.api and read.path.rstrip("/") == call.path.rstrip("/")
    return is_plain_write and is_same and read.method == "GET"


def _sets(judged: Judged, resource: Any) -> list[FieldChange]:
    """Each field of the call that the resource lacks, or has with another value."""
    fields, args = resource if isinstance(resource, dict) else {}, judged.call.args
    fields, args = with_exact_numbers(fields), with_exact_numbers(args)
    old, new = (judged.redactor.fields(data, clip=False, parent="args") for data in (fields, args))
    return [
        FieldChange(name, new[name], old.get(name, UNSET))
        for name, value in args.items()
        if name not in fields or as_text(fields[name]) != as_text(value)
    ]


async def _add_plan(ctx: Context, sheet: Sheet, judged: Judged, kept: Kept) -> None:
    """As it was when the call was held; or worked out again, if the policy has changed since."""
    policy, facts, redactor = judged.policy, judged.facts, judged.redactor.seeing(kept.state)
    stood = {(machine.workflow, machine.key): machine for machine in kept.machines}
    steps, shares = [Step(*step) for step in kept.steps], [Share(*share) for share in kept.shares]
    if kept.policy != policy.hash:
        if sheet.state_error:
            facts.state = kept.state
        facts.origins = await origins.tracer(ctx, judged)
        decision = decide(policy, judged.call, facts)
        if decision.needs_more:
            stood = facts.machines = await workflows.load(ctx, decision.machines)
            facts.used = {share.counter: await _used(ctx, share) for share in decision.shares}
            decision = decide(policy, judged.call, facts)
        if decision.verdict not in (Verdict.ALLOWED, Verdict.HELD):
            sheet.plan_error = f"The policy has changed, and would refuse it: {decision.reason}"
            return
        steps, shares = decision.steps, decision.shares
    sheet.steps, sheet.limits = [], []
    for step in steps:
        machine = stood[step.machine]
        target = policy.workflows[machine.workflow].transitions[step.transition].target
        key = redactor.key_of(machine)
        sheet.steps.append(PlannedStep(machine.workflow, key, machine.state, target))
    for share in shares:
        limit, used = policy.limits[share.limit], await _used(ctx, share)
        per = redactor.text(share.per)
        sheet.limits.append(
            PlannedShare(limit.name, per, limit.max, limit.window, used, share.amount)
        )


async def _used(ctx: Context, share: Share) -> float:
    return await limits.used(ctx.store, share.counter, ctx.policy.limits[share.limit].window)


async def _recent(ctx: Context, record: Record) -> list[EarlierCall]:
    """The run's last calls before this one, oldest first, each as its latest event has it."""
    calls: dict[str, EarlierCall] = {}
    async with contextlib.aclosing(events_of(ctx.store, record.run, most=_EVENTS_SEARCHED)) as log:
        async for event in log:
            if (
                event.call == record.id
                or event.at > record.created_at
                or event.kind == PARTLY_APPROVED
            ):
                continue
            if event.call not in calls and len(calls) == _RECENT:
                break
            redactor = Redactor(ctx.policy, event.api)
            entry = calls.setdefault(event.call, _earlier(event, redactor))
            entry.args = entry.args or redactor.fields(event.args, clip=False) or None
    return list(reversed(calls.values()))


def _earlier(e: CallEvent, redactor: Redactor) -> EarlierCall:
    what = e.action, e.operation, e.method, redactor.url(e.url)
    return EarlierCall(e.at, e.call, e.kind, *what, e.verdict, e.status, None)
