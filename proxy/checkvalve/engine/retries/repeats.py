"""Answers a connection from the record of a call: an earlier equal one, or its own hold."""

import contextlib

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.loops import Loops
from checkvalve.engine.ports import Client
from checkvalve.engine.reentry import Reentry
from checkvalve.engine.retries.read_back import ReadBack
from checkvalve.engine.send.forward import reply_lost
from checkvalve.engine.send.outcomes import reply_name
from checkvalve.engine.send.relay import stamped
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.replies import Replies, Told
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.store.base import Conflict

_LOOK_AGAIN = 5.0  # in case a wake-up is lost, or the agent has left


class Following:
    def __init__(
        self, context: Context, replies: Replies, readback: ReadBack, reentry: Reentry, loops: Loops
    ) -> None:
        self._context = context
        self._replies = replies
        self._readback = readback
        self._reentry = reentry
        self._loops = loops

    async def follow_own(self, turn: Turn, client: Client) -> None:
        if not await self.follow(turn, turn.record, client):
            reason = "It was approved, and then had no effect."
            raise Refusal(Verdict.UNAVAILABLE, reason, about=turn.call.id)

    async def follow(self, turn: Turn, record: Record, client: Client) -> bool:
        """False if the record ended in a way that leaves the call free to be made afresh."""
        store, ledger = self._context.store, self._context.ledger
        park_until = store.now() + turn.api.hold_wait
        was_parked = read_back = False
        current: Record | None = record
        while current:
            record = current
            try:
                if record.state in OWNED:
                    if not client.connected:
                        return True
                    current = await self._await_change(record)
                elif (
                    record.state is State.APPROVED
                    and record.on_retry
                    and client.connected
                    and store.now() < record.expires_at
                    and turn.policy_hash == self._context.latest_policy.hash
                ):
                    current = await self._reentry.redeem(record, turn, client)
                    if current.state is not State.HELD:
                        return True
                elif record.state in (State.HELD, State.APPROVED):
                    was_parked = True
                    current = await self._park(record, park_until, client)
                elif record.state is State.UNKNOWN and record.read_back and not read_back:
                    read_back = True
                    await self._readback.run(record)
                    current = await ledger.get(record.id)
                elif record.state is State.UNKNOWN:
                    if (obstacle := await self._reentry.resend(record, turn, client)) is None:
                        return True
                    await ledger.surface(record)
                    raise _unknown(record, obstacle)
                else:
                    return await self._conclude(turn, record, client, was_parked)
            except Conflict:
                current = await ledger.get(record.id)
            except StoreError:
                raise _while_down(record) from None
        return False

    async def _await_change(self, record: Record) -> Record | None:
        followed = self._context.followed
        followed[record.id] += 1
        try:
            return await self._context.ledger.next_version(record, _LOOK_AGAIN)
        finally:
            followed[record.id] -= 1
            if not followed[record.id]:
                del followed[record.id]

    async def _park(self, record: Record, until: float, client: Client) -> Record | None:
        if await self._reentry.advance_hold(record):
            return await self._context.ledger.get(record.id)
        left = until - self._context.store.now()
        if record.state is State.APPROVED and not (record.reason or record.on_retry):
            # It is about to be claimed.
            left = max(left, record.due_at - self._context.store.now())
        if left <= 0 or not client.connected or self._context.background.draining:
            raise _held(record)
        return await self._context.ledger.next_version(record, min(left, _LOOK_AGAIN))

    async def _conclude(self, turn: Turn, record: Record, client: Client, was_parked: bool) -> bool:
        own = record.id == turn.call.id
        if record.state is State.DENIED:
            reason = f"Their note: {record.note}" if record.note else "They left no note."
            raise Refusal(Verdict.DENIED, reason, about=record.id)
        if turn.record.created_at < record.settled_at:
            turn.counts_for_loops = False  # it has waited
        is_retry = (
            own or turn.keyed_to == record.id or not (record.awaited and turn.action.repeatable)
        )
        if record.verdict and (was_parked or (record.state is State.APPLIED and is_retry)):
            raise Refusal(Verdict(record.verdict), record.reason, about=record.id)
        if record.state is State.EXPIRED and own:
            raise Refusal(Verdict.HELD, "The hold expired with no decision.", about=record.id)
        if record.state not in (State.APPLIED, State.FAILED):
            return False
        if not is_retry:
            return False  # its own caller was still waiting, so this one is no retry
        reply = await self._replies.load(record, turn.call.request)
        if reply is None and record.state is State.FAILED:
            return False
        if reply is None:
            raise reply_lost(record.id, f". {record.reason}")
        first, again = await self._replies.told(record, turn.call.run)
        if not own:
            await self._log_replay(turn, record, reply, first)
        now = Told(turn.call.run, self._context.store.now())
        verdict = Verdict.ALLOWED if own else Verdict.REPLAYED
        heard = await client.send(stamped(turn.message.from_store(reply), verdict, record.id))
        is_news = first is None or (first.run != now.run and again is None)
        if heard and is_news and (record.state is State.APPLIED or record.failed_unheard):
            self._replies.note_told(record, now, first=first is None)
        return True

    async def _log_replay(self, turn: Turn, first: Record, reply: Reply, told: Told | None) -> None:
        store = self._context.store
        details = {
            "verdict": Verdict.REPLAYED,
            "about": first.id,
            "status": reply.status,
            # What the agent knew of the first call when it made this one.
            "first": {"open": turn.record.created_at < first.settled_at, "told": told and told.run},
            "policy": turn.policy_hash,
            "facts": {"args": turn.api.masker.mask(turn.call.args)},
        }
        with contextlib.suppress(StoreError, Unreadable):
            ops = self._loops.note(turn, reply_name(turn, reply, self._context.bounds))
            replayed = events.append("replayed", turn.record, store.now(), details)
            await store.commit([*ops, replayed, events.repeat(first.id, turn.record, store.now())])


def _held(record: Record) -> Refusal:
    waits = (
        "It is approved, and is sent once this is over: " if record.state is State.APPROVED else ""
    )
    reason = waits + record.reason if record.reason else "It is approved, and about to be sent."
    return Refusal(Verdict.HELD, reason, about=record.id)


def _unknown(record: Record, obstacle: str = "") -> Refusal:
    reason = " ".join(filter(None, [record.reason, record.evidence, obstacle]))
    who = "a read-back or a person" if record.read_back else "a person"
    settles = f"It was not sent again; {who} will settle it."
    return Refusal(Verdict.UNKNOWN, f"{reason} {settles}", about=record.id)


def _while_down(record: Record) -> Refusal:
    """What is known for sure when the store stops answering."""
    if record.state is State.APPLIED:
        return reply_lost(record.id, " for now: Checkvalve's store is down.")
    if record.state is State.HELD:
        return _held(record)
    if record.state in (*OWNED, State.APPROVED, State.UNKNOWN):
        return _unknown(record, "Checkvalve's store is down.")
    return Refusal(Verdict.UNAVAILABLE, "Checkvalve's store is down.", about=record.id)
