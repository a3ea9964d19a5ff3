"""Answers a connection from the record of a call: an earlier equal one, or its own hold."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from checkvalve.core.errors import StoreError
from checkvalve.core.http import Reply
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine import kept
from checkvalve.engine.accounts import lookalikes
from checkvalve.engine.context import Context
from checkvalve.engine.errors import refusal_for
from checkvalve.engine.guards import duplicates, loops
from checkvalve.engine.holds.lifecycle import BEHIND_POLL, approve, expire_if_due, is_clear
from checkvalve.engine.ports import Client
from checkvalve.engine.refusing import refuse, withdraw
from checkvalve.engine.retries import read_back, tasks
from checkvalve.engine.send.cancelling import Followed
from checkvalve.engine.send.forward import reply_lost
from checkvalve.engine.send.relay import stamped
from checkvalve.engine.stages import Matched
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim, Waited
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.replies import Delivery
from checkvalve.eventlog import events
from checkvalve.eventlog.events import FirstCall, LoggedFacts, LoggedLink
from checkvalve.store.base import Conflict

_LOOK_AGAIN = 5.0  # in case a wake-up is lost, or the agent has left
# Upstreams keep idempotency keys for a day or more; after that a resend would be a second call.
_KEY_LIFETIME = 23 * 3600.0
_AFTER_A_SEND = (Verdict.UNKNOWN, Verdict.UNVERIFIED)


class Ending(NamedTuple):
    """What is left to do for a connection. With neither, the agent has had its answer."""

    refusal: Refusal | None = None
    again: bool = False  # things have changed, so look at the call afresh


Attempt = Callable[[Context, Matched, Claim, Client], Awaitable[Ending]]  # `pipeline.attempt`


async def answer_from(
    ctx: Context, matched: Matched, claim: Claim, earlier: Record, client: Client, attempt: Attempt
) -> Ending:
    ops, claim.counts = claim.counts, []
    is_keys_first_use = not claim.keyed_to or earlier.id in claim.equals
    if is_keys_first_use and claim.may_see_reply and not matched.action.repeatable:
        ops += duplicates.bind_key(ctx, matched, earlier.id)
    with contextlib.suppress(StoreError):  # the earlier call's answer is right all the same
        await ctx.store.commit(ops)
    ending = await _Follower(ctx, matched, claim, client, attempt).follow(earlier)
    return (
        Ending(await refuse(ctx, matched.judged(), claim, ending.refusal))
        if ending.refusal
        else ending
    )


async def await_review(
    ctx: Context, matched: Matched, claim: Claim, client: Client, attempt: Attempt
) -> Ending:
    ending = await _Follower(ctx, matched, claim, client, attempt).follow(claim.record)
    if ending.again:
        return _refused(
            Verdict.UNAVAILABLE, claim.record, "It was approved, and then had no effect."
        )
    return ending


@dataclass
class _Follower:
    """Watches one record for one connection, until there is something to tell the agent."""

    ctx: Context
    matched: Matched
    claim: Claim
    client: Client
    attempt: Attempt
    was_parked: bool = False
    has_read_back: bool = False

    async def follow(self, record: Record) -> Ending:
        park_until = self.ctx.store.now() + self.matched.api.hold_wait
        while True:
            try:
                if ending := await self._step(record, park_until):
                    return ending
                if not (current := await self.ctx.ledger.get(record.id)):
                    return Ending(again=True)
            except StoreError:
                return _while_down(record)
            record = current

    async def _step(self, record: Record, park_until: float) -> Ending | None:
        """None once the record is worth reading again."""
        ctx, is_here = self.ctx, self.client.connected
        if record.state in OWNED:
            return await self._await_change(record) if is_here else Ending()
        if record.state in (State.HELD, State.APPROVED):
            if await expire_if_due(ctx, record):
                return None
            is_current = self.matched.policy.hash == ctx.latest_policy.hash
            if record.state is State.HELD and await lookalikes.is_held_needlessly(ctx, record):
                with contextlib.suppress(Conflict):
                    await approve(ctx, msgspec.structs.replace(record, on_retry=True), "", "")
                return None
            if record.state is State.APPROVED and record.on_retry and is_here and is_current:
                return await self._use_approval(record)
            return await self._park(record, park_until)
        if record.state is not State.UNKNOWN:
            return await self._conclude(record)
        if self.matched.api.is_model and not record.claims:  # let go, and free to be repeated
            return Ending(again=True)
        if self.claim.may_see_reply and (handle := await tasks.handle_of(ctx, record)):
            return await self._replay(record, handle)
        if record.read_back and not self.has_read_back:
            self.has_read_back = True
            await read_back.run(ctx, record)
            return None
        return await self._resend(record)

    async def _await_change(self, record: Record) -> Ending | None:
        followed = self.ctx.local(Followed)
        followed[record.id] += 1
        try:
            await self.ctx.store.wait(keys.call(record.id), record.version, _LOOK_AGAIN)
        finally:
            followed[record.id] -= 1
            if not followed[record.id]:
                del followed[record.id]
        return None

    async def _park(self, record: Record, until: float) -> Ending | None:
        self.was_parked, store = True, self.ctx.store
        if record.state is State.APPROVED and not (record.reason or record.on_retry):
            until = max(until, record.due_at)  # it is about to be claimed
        elif record.behind and await is_clear(self.ctx, record):
            until += 3 * BEHIND_POLL  # the next sweep releases it
        if until <= store.now() or not self.client.connected or self.ctx.background.draining:
            return _held(record)
        await store.wait(
            keys.call(record.id), record.version, min(until - store.now(), _LOOK_AGAIN)
        )
        return None

    async def _take_over(self, record: Record) -> Claim | None:
        """None if the call has ended meanwhile."""
        claim = Claim.take_over(self.ctx.ledger, record)
        if record.expires_at and (record.approved or record.state is State.APPROVED):
            # The approval is for the state that the reviewer saw, and no other.
            if not (found := await kept.load(self.ctx, record.id)):
                return None
            claim.when_held = found[1].when_held
            claim.waited = found[1].waited or Waited([record.run])
        return claim

    async def _use_approval(self, record: Record) -> Ending | None:
        """Under `release: retry`, the agent's own equal call takes the approved one's place."""
        if not (claim := await self._take_over(record)):
            return None
        tx = claim.begin()
        tx.move(State.CLAIMED)
        matched = self.matched.as_earlier(record)
        # A credential that has tried this approval in vain must not lead to the reply.
        first = record.claims[:2]
        new = [name for name in self.claim.record.claims if name not in first]
        tx.record.claims = [*first, *dict.fromkeys(new)]
        try:
            await claim.save(tx)
            # Only now, so that of two equal calls at least one sees the other's claim.
            claim.doubts = await lookalikes.doubts_after_waiting(
                self.ctx, matched, claim, self.claim.doubts
            )
        except Conflict:
            return None
        except Exception as error:
            refusal = refusal_for(error, matched.redactor)
            await withdraw(self.ctx, claim.record, error)
            self.ctx.ledger.disown(claim.record.owner)  # or its lease is renewed for ever
            return _refused(refusal.verdict, record, refusal.reason)
        ending = await self.attempt(self.ctx, matched, claim, self.client)
        return None if claim.record.state is State.HELD else ending

    async def _resend(self, record: Record) -> Ending | None:
        """Sends this retry as the unknown call, where the policy says that this is safe."""
        action, obstacle = self.matched.action, ""
        is_keyed = action.upstream_key and record.upstream_key
        if action.idempotent or (
            is_keyed and self.ctx.store.now() - record.sent_at < _KEY_LIFETIME
        ):
            if not (claim := await self._take_over(record)):
                return None
            refusal, again = await self.attempt(
                self.ctx, self.matched.as_earlier(record), claim, self.client
            )
            if not refusal or refusal.verdict in _AFTER_A_SEND:
                return None if again else Ending(refusal)
            obstacle = f"A resend was not possible: {refusal.reason}"
        await self.ctx.ledger.surface(record)
        return _unknown(record, obstacle)

    async def _conclude(self, record: Record) -> Ending:
        ctx, matched = self.ctx, self.matched
        is_own = record.id == matched.call.id
        has_waited = self.claim.record.created_at < record.settled_at
        if record.state is State.DENIED:
            reason = f"Their note: {record.note}" if record.note else "They left no note."
            return _refused(Verdict.DENIED, record, reason)
        # A call that may be repeated is no retry if the first one's own agent got the reply.
        is_retry = (
            is_own
            or self.claim.keyed_to == record.id
            or not (record.awaited and matched.action.repeatable)
        )
        is_ours = self.was_parked or (record.state is State.APPLIED and is_retry)
        if record.verdict and is_ours and record.state is not State.EXPIRED:
            return _refused(Verdict(record.verdict), record, record.reason, has_waited)
        if record.state is State.EXPIRED and is_own:
            return _refused(Verdict.HELD, record, "The hold expired with no decision.")
        if record.state not in (State.APPLIED, State.FAILED) or not is_retry:
            return Ending(again=True)
        if not self.claim.may_see_reply or await lookalikes.was_supplanted(ctx, matched, record):
            if record.state is State.FAILED:
                return Ending(again=True)
            reason = (
                f"It took effect as call {record.id}, under another credential. Its reply is kept "
                "back, as the upstream has not yet accepted this one."
            )
            return _refused(Verdict.UNVERIFIED, record, reason)
        if not (reply := await ctx.replies.load(record, matched.call.request)):
            is_lost = record.state is State.APPLIED
            return (
                Ending(reply_lost(record.id, f". {record.reason}"))
                if is_lost
                else Ending(again=True)
            )
        return await self._replay(record, reply)

    async def _replay(self, record: Record, reply: Reply) -> Ending:
        ctx, matched = self.ctx, self.matched
        is_own = record.id == matched.call.id
        has_waited = self.claim.record.created_at < record.settled_at
        first, again = await ctx.replies.deliveries(record, matched.call.run)
        if not is_own:
            await self._log_replay(
                record, reply, FirstCall(has_waited, first.run if first else None)
            )
        now = Delivery(matched.call.run, ctx.store.now())
        verdict = Verdict.ALLOWED if is_own else Verdict.REPLAYED
        was_heard = await self.client.send(
            stamped(matched.message.from_store(reply), verdict, record.id)
        )
        is_news = first is None or (first.run != now.run and again is None)
        if was_heard and is_news and (record.state is State.APPLIED or record.failed_unheard):
            ctx.replies.note_delivery(record, now, first=first is None)
        return Ending()

    async def _log_replay(self, first: Record, reply: Reply, known: FirstCall) -> None:
        ctx, matched, own = self.ctx, self.matched, self.claim.record
        event = own.event("replayed", ctx.store.now())
        event.verdict, event.about, event.status = Verdict.REPLAYED, first.id, reply.status
        event.first, event.policy = known, matched.policy.hash
        event.link = LoggedLink.of(matched.call.link)
        event.facts = LoggedFacts(args=matched.redactor.fields(matched.call.args, parent="args"))
        # One that has waited for the first call's answer is no reaction to it.
        ops = (
            []
            if known.open
            else loops.note(ctx, matched, own.created_at, loops.answer_name(ctx, matched, reply))
        )
        with contextlib.suppress(StoreError):
            await ctx.store.commit(
                [*ops, own.log(event), events.repeat(first.id, own.id, event.at)]
            )


def _refused(verdict: Verdict, record: Record, reason: str, has_waited: bool = False) -> Ending:
    """The reason is the record's, or our own words."""
    is_final = False if has_waited else None
    return Ending(Refusal(verdict, Redacted(reason), about=record.id, is_final=is_final))


def _held(record: Record) -> Ending:
    waits = (
        "It is approved, and is sent once this is over: " if record.state is State.APPROVED else ""
    )
    reason = waits + record.reason if record.reason else "It is approved, and about to be sent."
    return _refused(Verdict.HELD, record, reason)


def _unknown(record: Record, obstacle: str) -> Ending:
    reason = " ".join(filter(None, [record.reason, record.evidence, obstacle]))
    who = "a read-back or a person" if record.read_back else "a person"
    return _refused(
        Verdict.UNKNOWN, record, f"{reason} It was not sent again; {who} will settle it."
    )


def _while_down(record: Record) -> Ending:
    """What is known for sure when the store stops answering."""
    if record.state is State.APPLIED:
        return Ending(reply_lost(record.id, " for now: Checkvalve's store is down."))
    if record.state is State.HELD:
        return _held(record)
    if record.state in (*OWNED, State.APPROVED, State.UNKNOWN):
        return _unknown(record, "Checkvalve's store is down.")
    return _refused(Verdict.UNAVAILABLE, record, "Checkvalve's store is down.")
