"""Calls that enter the pipeline a second time: an approved one at match, a resend at lock."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from checkvalve.core.errors import StoreError
from checkvalve.core.ids import new_token
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Facts, Refusal, Verdict
from checkvalve.engine.ports import Client, Nobody
from checkvalve.engine.refusing import held_up
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import LEASE
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.store.base import Conflict

if TYPE_CHECKING:
    from checkvalve.engine.pipeline import Engine

# Upstreams keep idempotency keys for a day or more; after that a resend would be a second call.
_KEY_LIFETIME = 23 * 3600.0


class Reentry:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._context = engine.context

    async def advance_hold(self, record: Record) -> bool:
        """Expires a hold, or lets it go once the call in its way is settled. Raises Conflict."""
        holds = self._engine.holds
        if self._context.store.now() >= record.expires_at:
            await holds.expire(record)
        elif record.behind and not await holds.is_in_the_way(record.behind):
            self._context.background.spawn(self.resume(await holds.approve(record, "", "")))
        else:
            return False
        return True

    async def resume(self, approved: Record) -> None:
        """Takes an approved call through every check again, under the current policy."""
        if not approved.on_retry:
            with self._context.one_policy():
                await self._resume(approved)

    async def _resume(self, approved: Record) -> None:
        ledger = self._context.ledger
        record = approved.changed(owner=new_token())
        try:
            record = await ledger.move(record, State.CLAIMED)
            turn, _ = await self._engine.intake.revive(record)
            if stop := turn.run.outage or turn.run.frozen:
                raise stop
            await self._claim_again(turn)
            await self._engine.own_reads.sessions.readdress(turn)
        except Exception as error:
            await self._engine.refusing.withdraw(record, error, {})
            ledger.disown(record.owner)
            return
        with contextlib.suppress(Refusal):  # its record has it, for whoever waits
            await self._engine.attempt(turn, Nobody())

    async def redeem(self, approved: Record, retry: Turn, client: Client) -> Record:
        """Under `release: retry`, the agent's own equal call takes the approved one's place."""
        engine, ledger = self._engine, self._context.ledger
        record = approved.changed(owner=new_token())
        try:
            when_held = await engine.intake.when_held(record)
            record = await ledger.move(record, State.CLAIMED)
        except StoreError as error:
            raise await engine.refusing.withdraw(record, error, {}) from None
        turn = _as_earlier(retry, record, Facts(record.created_at, when_held=when_held))
        await engine.attempt(turn, client)
        return turn.record

    async def _claim_again(self, turn: Turn) -> None:
        """A changed policy may give the call another fingerprint."""
        fingerprint = turn.call.fingerprint = self._engine.intake.fingerprint(turn)
        if other := await self._engine.dedupe.find_earlier(turn):
            raise Refusal(Verdict.BLOCKED, f"It would now repeat call {other.id}.")
        if fingerprint not in turn.record.claims:
            claims = [*turn.record.claims, fingerprint]
            turn.saved(await self._context.ledger.update(turn.record, turn.claim, claims=claims))
        turn.claim = []

    async def resend(self, record: Record, retry: Turn, client: Client) -> str | None:
        """Sends a retry as the unknown call, if that is safe. If not, says what is in the way."""
        engine, now = self._engine, self._context.store.now()
        keyed = retry.action.upstream_key and record.upstream_key
        if not (retry.action.idempotent or (keyed and now - record.sent_at < _KEY_LIFETIME)):
            return ""
        mine = record.changed(owner=new_token())
        turn = _as_earlier(retry, mine, Facts(now))
        try:
            if record.approved:  # for the state that the reviewer saw, and no other
                turn.facts.when_held = await engine.intake.when_held(record)
            decision = await engine.judging.judge(turn, is_resend=True)
            if new := [f for f in decision.findings if f.id not in record.approved]:
                raise Refusal(Verdict.HELD, new[0].reason)
            request = await engine.committing.start_sending(turn, [])
            # An unknown call has no lease that would show a pause since the re-fetch.
            if turn.facts.fetched and self._context.store.now() - now > LEASE:
                raise held_up()
            refusal = await engine.sending.send(turn, request, client)
        except Exception as error:
            if isinstance(error, Conflict) and error.key == keys.call(record.id):
                raise
            refused = await engine.refusing.withdraw(mine, error, {})
            return f"A resend was not possible: {refused.reason}"
        finally:
            self._context.ledger.disown(mine.owner)
        if refusal:
            raise refusal
        return None


def _as_earlier(retry: Turn, record: Record, facts: Facts) -> Turn:
    """The retry's request, under the id and record of the call that it repeats."""
    call = replace(retry.call, id=record.id, sent_at=record.sent_at or None, shadow=False)
    return replace(
        retry,
        call=call,
        record=record,
        facts=facts,
        wanted_locks=[],
        claim=[],
        findings=[],
        counts_for_loops=False,
    )
