"""Sends a committed write, and settles it. From here on, no verdict invites a resend."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply, Request
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.delivery import deliver
from checkvalve.engine.guards.beliefs import Beliefs
from checkvalve.engine.guards.loops import Loops
from checkvalve.engine.guards.reply_checks import Checked, Results
from checkvalve.engine.guards.undo import UndoNotes
from checkvalve.engine.ports import Broken, Client, Nobody, NotSent, Response
from checkvalve.engine.send.metering import Meter
from checkvalve.engine.send.outcomes import answer_name, classify
from checkvalve.engine.send.relay import Relay, watcher_for
from checkvalve.engine.send.settle import Result, Settling
from checkvalve.engine.state import keys
from checkvalve.engine.state.replies import Replies, Told
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.exchanges import Silent
from checkvalve.store.base import Delete
from checkvalve.wire.dialects import render
from checkvalve.wire.protocols.base import Proof

log = logging.getLogger(__name__)

_LATE_REPLY_WAIT = 600.0
_RETRY_GRACE = 2.0  # for the retry that shows a hang-up to have been a broken connection


def reply_lost(call_id: str, cause: str) -> Refusal:
    return Refusal(
        Verdict.UNVERIFIED, f"It took effect, but its reply was lost{cause}", about=call_id
    )


class Sending:
    def __init__(
        self,
        context: Context,
        settling: Settling,
        beliefs: Beliefs,
        replies: Replies,
        results: Results,
        loops: Loops,
        notes: UndoNotes,
    ) -> None:
        self._notes = notes
        self._results = results
        self._loops = loops
        self._context = context
        self._settling = settling
        self._beliefs = beliefs
        self._replies = replies
        self._cancelled_at: dict[str, float] = {}  # for each call in flight that can be cancelled

    def note_cancellations(self, turn: Turn) -> None:
        """A server need not answer a cancelled call, so we stop waiting for that."""
        for name in turn.message.cancels:
            if (key := f"{turn.call.identity} {name}") in self._cancelled_at:
                self._cancelled_at[key] = self._context.store.now()

    async def send(self, turn: Turn, request: Request, client: Client) -> Refusal | None:
        """Raises NotSent and nothing else. Returns what to answer if the agent has no reply yet."""
        names = [f"{turn.call.identity} {name}" for name in turn.message.names]
        self._cancelled_at.update(dict.fromkeys(names, math.inf))
        try:
            return await self._send(turn, request, client, self._cancellation(turn, client, names))
        finally:
            for name in names:
                self._cancelled_at.pop(name, None)

    async def _send(
        self, turn: Turn, request: Request, client: Client, cancelled: Callable[[], bool] | None
    ) -> Refusal | None:
        try:
            response = await self._context.exchanges.start(
                turn.api, request, cancelled, breaker=not turn.call.shadow
            )
            return await self._receive(turn, response, client, cancelled)
        except NotSent:
            raise
        except Exception as error:
            if not isinstance(error, Broken):
                log.exception("call %s failed after it was sent", turn.call.id)
            cause = str(error) if isinstance(error, Broken) else "an error in Checkvalve"
            reason = f"No reply from {turn.api.name}: {cause}."
            late = error.late if isinstance(error, Silent) else None
        is_read = turn.call.effect == "read"
        try:
            await self._report(turn, Result(State.FAILED if is_read else State.UNKNOWN, reason))
        except Exception:
            log.exception("call %s is left to recovery", turn.call.id)
        if late:
            self._context.background.spawn(self._await_late(turn, late), drain=False)
        return Refusal(Verdict.UNKNOWN, reason, status=504 if late else 502, about=turn.call.id)

    def _cancellation(
        self, turn: Turn, client: Client, names: list[str]
    ) -> Callable[[], bool] | None:
        """A write goes on when its agent hangs up, unless that is how its protocol cancels."""
        if not names:
            return None
        by_hanging_up = turn.message.hanging_up_cancels and client.connected
        context, last_wanted = self._context, self._context.store.now()

        def cancelled() -> bool:
            nonlocal last_wanted
            if not by_hanging_up or client.connected or turn.call.id in context.followed:
                last_wanted = context.store.now()
            by_message = max(self._cancelled_at.get(name, math.inf) for name in names)
            return context.store.now() - min(last_wanted, by_message) > _RETRY_GRACE

        return cancelled

    async def _receive(
        self,
        turn: Turn,
        response: Response,
        client: Client,
        cancelled: Callable[[], bool] | None = None,
    ) -> Refusal | None:
        context, record, message, head = self._context, turn.record, turn.message, response.head
        is_checked = self._results.needs_whole(turn, head)
        watcher = watcher_for(message, head, is_checked)
        meter = (
            Meter(context, self._results, turn, head)
            if not is_checked and Meter.wanted(turn, head)
            else None
        )
        relay = Relay(
            response,
            client,
            turn.api.timeout,
            context.bounds.size,
            watcher,
            cancelled,
            meter.feed if meter else None,
            capped=is_checked and not (turn.action.only_summarises or turn.call.shadow),
        )
        needs_body = is_checked or message.proves_by_body or turn.action.outcome.reads_body
        if relay.is_small or (needs_body and not watcher):
            await relay.gather()
        # A live reply's head leaves before its outcome is known.
        is_live = watcher is not None and not relay.is_small
        proof, checked = Proof(State.APPLIED), Checked()
        if not is_live:
            proof, checked = await self._judge(turn, relay, is_checked)
        unknown = proof.state is State.UNKNOWN or (
            proof.state is State.FAILED and record.attempts > 1
        )
        await relay.pump(
            Verdict.UNKNOWN if unknown else Verdict.ALLOWED,
            record.id,
            withhold=bool(checked.problem),
        )
        if is_live:
            proof, checked = await self._judge(turn, relay, is_checked)
        if meter:
            await meter.close()
        heard_at = context.store.now()
        result = self._result(turn, proof, checked, relay, client)
        if turn.call.effect == "read" and client.connected and not checked.problem:
            await self._believe(turn, relay, result)
        if proof.state is State.APPLIED:
            await self._notes.take(turn, relay.whole, checked)
        await self._report(turn, result, relay.whole if proof.state is State.APPLIED else None)

        if relay.can_refuse and proof.state is State.APPLIED and not checked.problem:
            return reply_lost(record.id, f": {relay.broken}.")
        lost = Refusal(Verdict.UNKNOWN, proof.detail, status=502, about=record.id)
        if relay.can_refuse and unknown:
            return lost
        last_words = None
        if relay.is_cut_short and proof.state is State.UNKNOWN:
            last_words = message.last_words(relay.whole, render(lost, record.id, asked=message))
        if await deliver(turn, relay, checked, last_words) and proof.state is State.APPLIED:
            self._replies.note_told(record, Told(turn.call.run, heard_at))
        return None

    async def _judge(self, turn: Turn, relay: Relay, is_checked: bool) -> tuple[Proof, Checked]:
        proof = classify(turn, relay.head, relay.whole, self._context.bounds)
        if is_checked and proof.state is State.APPLIED:
            return proof, await self._results.check(turn, relay.whole)
        return proof, Checked()

    def _result(
        self, turn: Turn, proof: Proof, checked: Checked, relay: Relay, client: Client
    ) -> Result:
        bounds = self._context.bounds
        result = Result(proof.state, proof.detail, relay.head.status, None, client.connected)
        result.quiet, result.continues, result.checked = proof.quiet, proof.continues, checked
        if proof.state is not State.UNKNOWN:
            answer = Verdict.UNVERIFIED if checked.problem else answer_name(turn, relay, bounds)
            result.notes = self._loops.note(turn, answer)
        if whole := relay.whole:
            with contextlib.suppress(Unreadable):
                result.reply = turn.message.to_store(checked.summary or whole, bounds)
                if turn.record.read_back:
                    result.made = turn.message.answer(whole, bounds, turn.call.operation).value
        return result

    async def _believe(self, turn: Turn, relay: Relay, result: Result) -> None:
        """A read that came this way shows the agent as much as any other."""
        if relay.whole and (beliefs := await self._beliefs.from_read(turn, relay.whole)):
            grounded = Delete(keys.blind_writes(turn.call.run))
            result.notes = [*result.notes, *self._beliefs.puts(beliefs), grounded]
            result.checked.details["beliefs"] = list(beliefs)

    async def _report(self, turn: Turn, result: Result, reply: Reply | None = None) -> None:
        """If the store is down, the agent still gets its reply and the record follows later."""
        if result.state is not State.FAILED and not result.checked.problem:
            result.moved = await self._beliefs.after_write(turn, result.checked.after, reply)
        sent = turn.record
        await self._context.background.persist(lambda: self._settling.report(sent, result))

    async def _await_late(self, turn: Turn, late: "asyncio.Task[Response]") -> None:
        with contextlib.suppress(Broken, NotSent, TimeoutError):
            async with asyncio.timeout(max(_LATE_REPLY_WAIT, turn.api.timeout)):
                response = await late
            await self._receive(turn, response, Nobody())
