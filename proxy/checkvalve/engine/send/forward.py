"""Sends a committed call, and relays its reply."""

import asyncio
import contextlib
import logging
import math
from dataclasses import dataclass, replace

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.accounts import sign_in
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.guards import limits
from checkvalve.engine.ports import Broken, Client, Nobody, NotSent, Response
from checkvalve.engine.send import cancelling, inspection
from checkvalve.engine.send.cancelling import GiveUp
from checkvalve.engine.send.outcomes import classify
from checkvalve.engine.send.relay import Relay, watcher_for
from checkvalve.engine.send.settle import read_event, settle
from checkvalve.engine.stages import Committed, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.replies import Delivery
from checkvalve.engine.upstream import exchanges
from checkvalve.store.base import Delete, Put
from checkvalve.wire.dialects import render

log = logging.getLogger(__name__)

_LATE_REPLY_WAIT = 600.0


@dataclass(slots=True)
class Forwarded:
    """What came back from the upstream, and what the agent has yet to get."""

    result: Result
    relay: Relay | None = None  # has the reply's last piece; None if no reply came
    heard_at: float = 0.0
    late: asyncio.Task[Response] | None = None  # still waits for a reply that was not in time
    is_stored_error: bool = False  # the agent gets a refusal in its place


def reply_lost(call_id: str, cause: str) -> Refusal:
    reason = f"It took effect, but its reply was lost{cause}"
    return Refusal(Verdict.UNVERIFIED, reason, about=call_id)


async def forward(ctx: Context, sent: Committed, client: Client) -> Forwarded:
    """Raises NotSent, and nothing else."""
    try:
        with cancelling.watching(ctx, sent, client) as give_up:
            breaker = not sent.call.shadow
            request = replace(sent.request, is_harmless=True) if _is_free(sent) else sent.request
            response = await exchanges.start(ctx, sent.api, request, give_up, breaker=breaker)
            if 400 <= response.head.status < 500:
                await _refund_read(ctx, sent)
            return await _receive(ctx, sent, response, client, give_up)
    except NotSent as error:
        if sent.is_tracked or sent.is_write:
            raise
        await _refund_read(ctx, sent)
        return Forwarded(_no_reply(sent, str(error)))
    except Broken as error:
        late = error.late if isinstance(error, exchanges.Silent) else None
        is_stopping = ctx.background.ends_streams and str(error) == exchanges.CANCELLED
        result = _no_reply(sent, "Checkvalve is stopping" if is_stopping else str(error))
        if late and sent.record.attempts > 1:
            wait = max(_LATE_REPLY_WAIT, sent.api.timeout)
            until = str(ctx.store.now() + wait).encode()
            result.ops.append(Put(keys.awaited(sent.call.id), until, wait))
        return Forwarded(result, late=late)
    except Exception:
        log.exception("call %s failed after it was sent", sent.call.id)
        return Forwarded(_no_reply(sent, "an error in Checkvalve"))


def _is_free(sent: Committed) -> bool:
    """A read that no limit or workflow counts, and whose body can be sent again."""
    is_counted = sent.is_tracked or sent.record.charges or sent.action.observes_reply
    return not (sent.is_write or is_counted) and isinstance(sent.request.body, bytes)


def _no_reply(sent: Committed, cause: str) -> Result:
    reason = sent.redactor.text(f"No reply from {sent.api.name}: {cause}.")
    return Result(State.UNKNOWN if sent.is_write else State.FAILED, reason, is_logged=True)


async def _refund_read(ctx: Context, sent: Committed) -> None:
    """The ledger does this for a call that has a record."""
    if not sent.is_tracked and not sent.problem:
        await ctx.commit_once(sent.call.id, [charge.refund() for charge in sent.record.charges])


def _is_kept(sent: Committed, is_checked: bool) -> bool:
    """Whether anything needs the reply once it has passed."""
    has_answer = sent.call.operation and not sent.call.operation.plumbing and not sent.problem
    is_needed = sent.is_tracked or is_checked or has_answer or sent.views or sent.action.remember
    return bool(is_needed) or sign_in.is_exchange(sent)


async def _receive(
    ctx: Context, sent: Committed, response: Response, client: Client, give_up: GiveUp = None
) -> Forwarded:
    head, message, operation = response.head, sent.message, sent.call.operation
    result = Result(State.APPLIED, status=head.status, is_logged=bool(sent.problem))
    is_checked = inspection.needs_whole(sent, head)
    is_kept = _is_kept(sent, is_checked)
    watcher = watcher_for(message, head, is_checked) if is_kept else None
    # An MCP session's stream may rightly be silent for as long as the session lasts.
    is_patient = operation and operation.plumbing and not sent.is_tracked
    relay = Relay(
        response,
        client,
        math.inf if is_patient else sent.api.timeout,
        ctx.bounds.size if is_kept else 0,
        watcher,
        give_up,
        None if is_checked else inspection.stream_reader(ctx, sent, head, result),
        capped=is_checked and not (sent.action.only_summarises or sent.call.shadow),
    )
    proves_by_body = sent.is_tracked and (message.proves_by_body or sent.action.outcome.reads_body)
    if relay.is_small or ((is_checked or proves_by_body) and not watcher):
        await relay.gather()
    # A watched stream passes live, so its head leaves before its outcome is known.
    is_judged_first = (sent.is_tracked or is_checked) and (watcher is None or relay.is_small)
    if is_judged_first:
        await _judge(ctx, sent, relay, result, is_checked)
    if not (is_kept or result.is_logged or relay.whole or relay.is_small or relay.broken):
        logged = await read_event(ctx, sent, result)
        ctx.background.spawn(ctx.store.commit(logged))  # now, as the reply may never end
        result.is_logged = True
    verdict = Verdict.UNKNOWN if _is_unknown(sent, result) else Verdict.ALLOWED
    is_stored_error = _is_stored_error(sent, result)
    await relay.pump(verdict, sent.call.id, withhold=bool(result.withheld) or is_stored_error)
    if not is_judged_first:
        await _judge(ctx, sent, relay, result, is_checked)
    result.reply, result.awaited = relay.whole, client.connected
    result.checksum = None if relay.broken and not sent.is_write else relay.checksum
    result.is_logged |= relay.can_refuse and not result.withheld  # its refusal will be
    if sent.is_tracked and result.reply:
        with contextlib.suppress(Unreadable):
            result.to_replay = message.to_store(result.summary or result.reply, ctx.bounds)
            result.made = sent.answer(ctx, result.reply).value if sent.record.read_back else None
    return Forwarded(result, relay, ctx.store.now(), is_stored_error=is_stored_error)


async def _judge(
    ctx: Context, sent: Committed, relay: Relay, result: Result, is_checked: bool
) -> None:
    result.reply = relay.whole
    if sent.is_tracked or is_checked or sent.action.remember:
        classify(ctx, sent, relay.head, result)
    # An error that the upstream reports is no result, and passes as it is.
    if is_checked and (result.state is State.APPLIED or not (sent.is_write or result.reply)):
        await inspection.inspect(ctx, sent, result)


def _is_unknown(sent: Committed, result: Result) -> bool:
    """A resend that is rejected says nothing about the first attempt."""
    return (result.state is State.UNKNOWN and not result.task) or (
        result.state is State.FAILED and sent.record.attempts > 1
    )


def _is_stored_error(sent: Committed, result: Result) -> bool:
    """An upstream that honours a key replays its 500, and an SDK would retry that in vain.

    One 500 may be a passing fault, so it takes two under the same key.
    """
    is_keyed_resend = sent.record.attempts > 1 and bool(sent.record.upstream_key)
    is_repeated = result.status == sent.record.status == 500
    return is_keyed_resend and is_repeated and _is_unknown(sent, result)


async def deliver(
    ctx: Context, sent: Committed, forwarded: Forwarded, client: Client
) -> Refusal | None:
    """Gives the agent the reply's end, its summary, or word that it was withheld.

    Returns a refusal if the agent has had nothing yet.
    """
    result, relay, call_id, message = forwarded.result, forwarded.relay, sent.call.id, sent.message
    if forwarded.late and sent.is_tracked:
        ctx.background.spawn(_await_late(ctx, sent, forwarded.late), drain=False)
    elif forwarded.late:
        forwarded.late.cancel()
    lost = Refusal(
        Verdict.UNKNOWN, result.reason, status=504 if forwarded.late else 502, about=call_id
    )
    if not sent.is_tracked and (relay is None or (relay.can_refuse and not result.withheld)):
        reason = _no_reply(sent, relay.broken).reason if relay else result.reason
        return (
            Refusal(Verdict.UNKNOWN, reason, status=502)
            if sent.is_write
            else Refusal(Verdict.UNAVAILABLE, reason)
        )
    if forwarded.is_stored_error:
        who = "a read-back or a person" if sent.record.read_back else "a person"
        why = (
            f"{sent.api.name} answered 500 again under the same key, so that is likely its stored "
            f"reply. Stop retrying for now; {who} will settle it."
        )
        return Refusal(Verdict.UNKNOWN, why, about=call_id)
    if relay is None or (relay.can_refuse and _is_unknown(sent, result)):
        return lost
    if result.withheld:
        reply = render(
            Refusal(Verdict.UNVERIFIED, result.withheld), call_id, sent.api.dialect, message
        )
        await relay.replace_with(reply, Verdict.UNVERIFIED, call_id, message)
        return None
    if relay.can_refuse and result.state is State.APPLIED:
        return reply_lost(call_id, f": {relay.broken}.")
    if result.summary:
        is_delivered = await relay.replace_with(result.summary, Verdict.ALLOWED, call_id, message)
    elif relay.is_cut_short and result.state is State.UNKNOWN:
        is_delivered = await relay.finish(
            message.last_words(relay.whole, render(lost, call_id, asked=message))
        )
    else:
        is_delivered = await relay.finish()
    if is_delivered and sent.is_tracked and result.state is State.APPLIED:
        ctx.replies.note_delivery(sent.record, Delivery(sent.call.run, forwarded.heard_at))
    return None


async def _await_late(ctx: Context, sent: Committed, late: "asyncio.Task[Response]") -> None:
    with contextlib.suppress(Broken, NotSent, TimeoutError):
        async with asyncio.timeout(max(_LATE_REPLY_WAIT, sent.api.timeout)):
            response = await late
        await settle(ctx, sent, (await _receive(ctx, sent, response, Nobody())).result)
    if sent.record.attempts > 1:
        await ctx.store.commit([Delete(keys.awaited(sent.call.id))])


async def upgrade(ctx: Context, sent: Committed, client: Client) -> Refusal | None:
    """Relays a WebSocket. Its messages are not checked, so it is logged before it opens."""
    stamp = {VERDICT_HEADER: Verdict.ALLOWED.value, CALL_HEADER: sent.call.id}
    try:
        await ctx.store.commit(await read_event(ctx, sent, Result(State.APPLIED, status=101)))
        sent.unsaved.clear()
        request = exchanges.with_credentials(sent.api, sent.request)
        await client.relay_websocket(request, stamp, limits.socket_meter(ctx, sent))
    except NotSent as error:
        return Refusal(Verdict.UNAVAILABLE, _no_reply(sent, str(error)).reason)
    except (StoreError, Unreadable) as error:
        return refusal_for(error)
    return None
