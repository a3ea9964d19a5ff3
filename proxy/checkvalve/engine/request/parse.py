"""From a request to a matched call: its body, protocol, identity, run, action and schema."""

from dataclasses import replace

from checkvalve.core.address import loose_segments, plain_segments
from checkvalve.core.call import Call, Caller
from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Bounds, Request, media_type
from checkvalve.core.ids import new_token
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine import kept
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.guards import duplicates, freezes, tools
from checkvalve.engine.request import child_runs, crowding
from checkvalve.engine.request.body import Spooled, take_in
from checkvalve.engine.request.identity import fingerprints, identify
from checkvalve.engine.request.matching import Matcher, SentRequest, only_action
from checkvalve.engine.request.placing import Placing, alternatives
from checkvalve.engine.request.routing import Route, find_route
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.accounts import Account
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.records import KEEP_MARGIN, Record
from checkvalve.engine.state.runs import run_facts
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.functions.secrets import KINDS
from checkvalve.policy.model import DAY, Action
from checkvalve.store.base import Entry
from checkvalve.wire.compression import too_large
from checkvalve.wire.payload import FORM, MULTIPART, Payload, is_json, is_large
from checkvalve.wire.protocols.base import PLAIN, Message
from checkvalve.wire.protocols.detect import detect
from checkvalve.wire.protocols.grpc import GrpcMessage, is_grpc

_BODY_NAMES = {"args", "body", KINDS}


async def parse(
    ctx: Context,
    call_id: str,
    request: Request,
    route: Route,
    caller: Caller,
    *,
    websocket: bool = False,
    earlier: kept.Kept | None = None,
) -> Matched:
    """Raises nothing: a request that cannot be read or matched has a `problem`.

    A call that was kept `earlier` stays in the run that it was given then.
    """
    api, policy = route.api, ctx.policy
    who = call_id, ctx.store.now(), caller.agent, api.name
    call = Call(*who, request, request.method, "", str(route.base), caller.run or "")
    compute = ctx.background.compute
    payload, message, may_pass, outage = None, PLAIN, False, None
    placing = Placing(ctx, route) if ctx.dividing.divides and not earlier else None
    try:
        _check_reach(request, route)
        may_pass, stamp = not websocket, None
        if placing:
            await placing.copy_question(request)
        if is_grpc(request.headers):  # its body may never end
            payload, message = Payload(request, ctx.bounds), GrpcMessage()
        else:
            payload, stamp = await _take_in(ctx, request, route)
            below = route.base.below(plain_segments(request.path))
            message = await compute(
                payload.is_large, detect, api, below, request, payload, ctx.bounds
            )
        call.time = ctx.store.now()
        call.identity, call.run, account, outage = await identify(
            ctx, api, request.headers, payload, caller
        )
        call.memory_from = earlier.memory_from if earlier else call.run if caller.is_derived else ""
        if stamp is not None:
            caller = replace(caller, request=stamp)
        if placing:
            call, account = await placing.place(call, account, caller, payload, message)
            outage = outage or placing.outage
        elif earlier and earlier.link:
            call.link = earlier.link
        matcher = Matcher(policy, route, SentRequest(payload), payload)
        each = []
        for one, whose in ((call, account), *alternatives(call, account)):
            if api.reads_run:  # an action's `when` may need them
                one.run_facts = await run_facts(
                    ctx.store, ctx.vault, one.run, policy.remembered, one.memory_from
                )
            each.append(
                await compute(payload.is_large, _named, matcher, one, message, whose, websocket)
            )
            if api.pins_tools:
                await tools.look(ctx, each[-1])
        matched = replace(each[0], alternatives=each[1:]) if each[1:] else each[0]
        if call.link and call.link.is_crowded and matched.is_write:
            # Judged in the caller's run alone, it would pass its own conversation's guards.
            reason = "It could be part of too many conversations for each to be checked."
            matched = replace(
                matched, problem=matched.problem or Refusal(Verdict.UNAVAILABLE, reason)
            )
        if not (call.memory_from or earlier or (call.link and call.link.fits)):
            crowding.watch_customers(ctx, matched.call)
    except Exception as error:
        is_whole = payload is not None or isinstance(request.body, bytes | Spooled)
        may_pass &= is_whole and isinstance(error, (Refusal, StoreError, *FAILURES))
        call.shadow, call.effect = may_pass and _is_in_shadow(request, route), "write"
        call.action, call.other_readings, call.misfit = None, [], None
        matched = Matched(
            call=call,
            policy=policy,
            api=api,
            base=route.base,
            action=Action(""),
            payload=payload or Payload(Request("", "", "", request.headers), ctx.bounds),
            message=message,
            guards=(freezes.GUARD,) if call.shadow else (),
            problem=error,
        )
    if placing and placing.following:
        matched = replace(matched, follower=placing.following)
    try:
        if not outage:
            stored = await read_stored(ctx, matched)
            others = [replace(one, stored=stored) for one in matched.alternatives]
            return replace(matched, stored=stored, alternatives=others)
    except StoreError as error:
        outage = error
    return replace(matched, outage=outage)


def _named(
    matcher: Matcher, call: Call, message: Message, account: Account, websocket: bool
) -> Matched:
    matched = matcher.match(call, message, account, websocket=websocket)
    try:
        matched.call.fingerprint, names = fingerprints(matched)
    except Unreadable:
        if not matched.is_protocol_only or matched.is_write:
            raise
        return matched
    return replace(matched, names=names) if matched.is_write else matched


async def read_stored(ctx: Context, matched: Matched) -> dict[str, Entry | None]:
    """All that the call's guards ask for, in one read."""
    each = (matched, *matched.alternatives)
    names = [key for one in each for guard in one.guards if guard.keys for key in guard.keys(one)]
    return dict(zip(names, await ctx.store.read(names), strict=True)) if names else {}


def _check_reach(request: Request, route: Route) -> None:
    readings = (plain_segments, loose_segments)
    if route.api.inject and any(route.base.below(r(request.path)) is None for r in readings):
        raise Refusal(Verdict.BLOCKED, f"This API's key is only for calls below {route.base}.")


async def _take_in(ctx: Context, request: Request, route: Route) -> tuple[Payload, str | None]:
    """A read's body streams past if nothing looks at it. Any other is taken in whole.

    Also gives the shim's stamp, if that came in the body.
    """
    bounds = ctx.bounds
    if not isinstance(request.body, bytes | Spooled):
        action, kind = only_action(request, route), media_type(request.headers)
        is_inspected = action and _BODY_NAMES & (action.reads | route.api.identity_reads)
        if action and action.effect == "read" and not is_inspected and not action.can_hold:
            unread = Payload(request, bounds)
            if kind not in (FORM, MULTIPART) and not unread.method_overrides():
                return unread, None
        has_fields = kind in (FORM, MULTIPART) or is_json(kind)
        must_fit = bool(action and is_inspected and has_fields and not action.shadow)
        if must_fit and int(request.headers.get("Content-Length", 0)) > bounds.size:
            raise too_large(bounds.size)
        body = await take_in(request.body, request.headers, bounds.size, spill=not must_fit)
        if body is None:
            raise too_large(bounds.size)
        request.body = body
    digested = request.body.digested if isinstance(request.body, Spooled) else None
    stamp = child_runs.take_stamp(request)
    payload = await ctx.background.compute(is_large(request), Payload, request, bounds, digested)
    return payload, stamp


def _is_in_shadow(request: Request, route: Route) -> bool:
    """For a request that could not be matched: whether no enforced action could be meant."""
    if route.api.shadow:
        return True
    action = only_action(request, route)
    if not action or not action.shadow or request.method == "HEAD":
        return False
    may_hide_a_method = media_type(request.headers) in (FORM, MULTIPART)
    return not (
        may_hide_a_method or Payload(replace(request, body=b""), Bounds()).method_overrides()
    )


def new_claim(ctx: Context, matched: Matched, arrived_at: float) -> Claim:
    call = matched.call
    record = Record(
        id=call.id,
        state=State.CLAIMED,
        api=call.api,
        agent=call.agent,
        run=call.run,
        method=call.request.method,
        url="",
        created_at=arrived_at,
        keep=DAY + KEEP_MARGIN,
        claims=duplicates.claims_of(matched),
        owner=new_token(),
    )
    name_call(record, matched)
    counts = [] if matched.problem else ctx.runs.arrival(call.run)
    return Claim(ctx.ledger, record, matched.needs_order and not matched.is_websocket, counts)


def name_call(record: Record, matched: Matched) -> None:
    call = matched.call
    record.url = matched.redactor.url(call.request.origin + call.request.target)
    record.action, record.operation = call.action, str(call.operation or "")
    record.is_read = not matched.is_write


async def revive(ctx: Context, record: Record) -> tuple[Matched, kept.Kept]:
    """A kept call, matched again under the current policy. Raises a Refusal or a StoreError."""
    if not (found := await kept.load(ctx, record.id)) or not found[1].has_body:
        raise Refusal(Verdict.BLOCKED, "The request is not stored.")
    route = find_route(ctx.policy, found[0])
    if str(route.base) != found[1].base:
        raise Refusal(Verdict.BLOCKED, "The API's upstream has changed since this call.")
    matched = await parse(
        ctx, record.id, found[0], route, Caller(record.agent, record.run), earlier=found[1]
    )
    if isinstance(matched.problem, StoreError):
        raise matched.problem
    if matched.problem:
        raise refusal_for(matched.problem, matched.redactor)
    account = replace(matched.account, run=found[1].callers_run or record.run)
    return replace(matched.as_earlier(record), account=account), found[1]
