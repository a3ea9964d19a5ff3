"""The way of a call, from top to bottom.

parse -> screen -> duplicates -> evaluate -> enforce -> (refuse | hold | commit) -> forward
-> settle -> deliver

Up to and with `commit`, any error ends in a refusal, and nothing is sent. After it, no answer may
invite the agent to send the call again.
"""

import logging

from checkvalve.core.call import Caller
from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Request
from checkvalve.core.ids import new_id
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine import shadow
from checkvalve.engine.accounts import lookalikes
from checkvalve.engine.context import Context
from checkvalve.engine.conversations.outcomes import Reporter
from checkvalve.engine.conversations.strictest import strictest
from checkvalve.engine.errors import is_race, refusal_for
from checkvalve.engine.evaluate import evaluate, screen
from checkvalve.engine.guards import chaos, duplicates, locks
from checkvalve.engine.holds import waivers
from checkvalve.engine.holds.lifecycle import hold
from checkvalve.engine.live_facts import LiveFacts
from checkvalve.engine.observing import Observed
from checkvalve.engine.ports import Client, NotSent
from checkvalve.engine.proposals import gate, handing
from checkvalve.engine.proposals.judging import Submit
from checkvalve.engine.refusing import refuse
from checkvalve.engine.request.parse import new_claim, parse
from checkvalve.engine.request.routing import find_route
from checkvalve.engine.retries import repeats, tasks
from checkvalve.engine.retries.repeats import Ending
from checkvalve.engine.send import cancelling, tool_lists
from checkvalve.engine.send.commit import commit
from checkvalve.engine.send.forward import deliver, forward, upgrade
from checkvalve.engine.send.relay import refusal_reply
from checkvalve.engine.send.settle import settle
from checkvalve.engine.stages import Committed, Judged, Matched
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.hold_quota import HoldQuota
from checkvalve.engine.upstream import exchanges

log = logging.getLogger(__name__)


async def handle(
    ctx: Context,
    request: Request,
    caller: Caller,
    client: Observed,
    websocket: bool,
    submit: Submit,
) -> None:
    """Answers one request. The proposals in a model's reply come here again, through `submit`."""
    dialect = "generic"
    try:
        route = find_route(ctx.policy, request)
        dialect = route.api.dialect
        caller.check()
    except (Refusal, Unreadable) as error:  # there is no API or no run to log it under
        await client.send(refusal_reply(refusal_for(error), new_id("c"), dialect))
        return
    arrived_at = ctx.store.now()
    matched = await parse(ctx, new_id("c"), request, route, caller, websocket=websocket)
    claim = new_claim(ctx, matched, arrived_at)
    client.record = claim.record
    agent: Client = client
    if matched.follower:
        agent = matched.follower.wrap(ctx, matched, claim.record, agent)
    try:
        cancelling.note(ctx, matched)
        # Each may stand between the reply and the agent. The last one has the reply first.
        receiver = await gate.wrap(ctx, matched, claim.record, agent, submit)
        receiver = tool_lists.wrap(ctx, matched, receiver)
        receiver = chaos.wrap(ctx, matched, receiver)
        refusal = await _serve(ctx, matched, claim, receiver)
    except Exception as error:
        refusal = await refuse(ctx, matched.judged(), claim, error)
    if refusal:
        if isinstance(agent, Reporter):
            agent.refusal = refusal
        await agent.send(refusal_reply(refusal, matched.call.id, dialect, matched.message))


async def _serve(ctx: Context, matched: Matched, claim: Claim, client: Client) -> Refusal | None:
    """Goes round again only when an equal call was quicker, or has ended with no effect."""
    stop, ending = screen(ctx, matched), Ending(again=True)
    while ending.again:
        # Before any re-fetch: the first call has changed the state, and its retry needs its reply.
        earlier = None
        if claim.is_tracked and not stop:
            try:
                earlier = await duplicates.find(ctx, matched, claim)
                if not (earlier or client.connected):
                    claim.doubts = await lookalikes.doubts_after_waiting(
                        ctx, matched, claim, claim.doubts
                    )
            except (Refusal, StoreError) as error:
                stop = error
        if earlier and not (stop := shadow.instead_of(matched, earlier)):
            ending = await repeats.answer_from(ctx, matched, claim, earlier, client, attempt)
        else:
            ending = await attempt(ctx, matched, claim, client, stop)
    if claim.record.state is State.HELD:
        ending = await repeats.await_review(ctx, matched, claim, client, attempt)
    return ending.refusal


async def attempt(
    ctx: Context, matched: Matched, claim: Claim, client: Client, stop: Exception | None = None
) -> Ending:
    """Judges a call, and refuses, holds or sends it. An approved call and a resend start here."""
    exchanges.caller.set(f"{matched.call.agent}+{matched.call.run}")
    try:
        while True:
            judged = matched.judged(stop=stop) if stop else await _judge(ctx, matched, claim)
            plan = await shadow.enforce(ctx, judged, claim)  # shadow mode ends here
            done = await _commit_or_hold(ctx, plan, claim)
            if not (isinstance(done, locks.StartOver) or is_race(done, claim)):
                break
            claim.lost_a_race = True
            if claim.record.version is None or claim.is_resend:
                return Ending(again=True)
        if isinstance(done, Committed):
            done = await send(ctx, done, client)
            if isinstance(done, Refusal) and done.about:  # the call's own record says it
                return Ending(done)
        return Ending(await refuse(ctx, plan, claim, done) if done else None)
    finally:
        ctx.ledger.disown(claim.record.owner)


async def _judge(ctx: Context, matched: Matched, claim: Claim) -> Judged:
    """The live facts queue for each resource's lock before they read it."""
    each: list[Judged] = []
    for one in matched.alternatives or [matched]:
        live = LiveFacts(ctx, one, claim)
        if each:  # the state is the same for all
            live.facts.fetched, live.facts.etags = each[0].facts.fetched, each[0].facts.etags
        each.append(await evaluate(one, live, claim.record.approved, background=ctx.background))
        if each[-1].stop:
            break
    return strictest(matched, each) if matched.alternatives else each[0]


async def _commit_or_hold(ctx: Context, plan: Judged, claim: Claim) -> Committed | Exception | None:
    """Commits the send, or holds the call (None), or says what stops it."""
    try:
        if not plan.stop and not plan.findings:
            return await commit(ctx, plan, claim)
        if plan.stop and not isinstance(plan.stop, locks.Behind):
            raise plan.stop
        if claim.is_resend:
            return Refusal(Verdict.HELD, plan.reason_to_hold)
        if not claim.is_tracked:  # a read, which needs a record after all
            claim.is_tracked = True
            return locks.StartOver()
        if waived := await waivers.apply(ctx, plan, claim):
            return await commit(ctx, plan, claim, waived)
        async with ctx.local(HoldQuota).place(ctx.store, ctx.bounds, claim, plan.call.request):
            await hold(ctx, plan, claim)
    except Exception as error:
        return await shadow.unchecked(ctx, plan, claim, error) or error
    return None


async def send(ctx: Context, sent: Committed, client: Client) -> Refusal | NotSent | None:
    """Gives what is left to answer, if the agent did not get the upstream's reply."""
    try:
        try:
            if sent.is_websocket:
                return await upgrade(ctx, sent, client)
            if sent.api.is_model:
                await handing.hand_over(ctx, sent, client)
                return None
            forwarded = await forward(ctx, sent, client)
        except NotSent as error:
            return error
        tasks.began(ctx, sent, forwarded.result)
        await settle(ctx, sent, forwarded.result)
        await tasks.polled(ctx, sent, forwarded.result)
        return await deliver(ctx, sent, forwarded, client)
    except Exception:
        log.exception("call %s is left to recovery", sent.call.id)
        reason = "Checkvalve had an internal error."
        return Refusal(Verdict.UNKNOWN, reason, status=502, about=sent.call.id)
