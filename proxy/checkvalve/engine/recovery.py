"""Keeps every call moving: those of dead processes, expired holds, and unknown outcomes."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.engine.holds.lifecycle import BEHIND_POLL
from checkvalve.engine.pipeline import Engine
from checkvalve.engine.send.settle import Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import RENEW_EVERY
from checkvalve.engine.state.records import Record
from checkvalve.eventlog.seals import SEAL_EVERY, Sealer
from checkvalve.store.base import Conflict, Expect, Index, Put

log = logging.getLogger(__name__)

SWEEP_EVERY = 1.0
_TIDY_EVERY = 30.0
_PAGE = 200


class Recovery:
    """Every process runs this. A commit's version check lets only one of them act on a call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = engine.context
        self._store_error = ""

    def start(self) -> None:
        chores = [
            (RENEW_EVERY, self._context.ledger.renew_leases),
            (SWEEP_EVERY, self.sweep),
            (_TIDY_EVERY, self._tidy),
            *self._engine.chores,
        ]
        for every, chore in chores:
            self._context.background.spawn(self._repeat(every, chore), drain=False)
        if signer := self._context.store.signer:
            sealer = Sealer(self._context.store, self._context.vault, signer)
            self._context.background.spawn(self._keep_sealing(sealer), drain=False)

    async def _keep_sealing(self, sealer: Sealer) -> None:
        try:
            await self._repeat(SEAL_EVERY, sealer.tick)
        except asyncio.CancelledError:
            await sealer.finish()
            raise

    async def _repeat(self, every: float, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await chore()
            except StoreError:
                pass  # `sweep` reports it
            except Exception:
                log.exception("a background chore failed")
            await asyncio.sleep(every)

    async def probe(self) -> None:
        """Raises StoreError unless the store takes a write: a full one still answers reads."""
        await self._context.store.commit([Put("probe", b"", 60)])

    async def sweep(self) -> None:
        if self._context.background.draining:
            return
        try:
            await self._sweep()
            if self._context.policy.workflows:
                await self._engine.workflow_admin.sweep()
            await self._engine.beliefs.save_unsaved()
        except StoreError as error:
            if not self._store_error:
                log.warning("the store is down, so writes are refused: %s", error)
            self._store_error = str(error)
            return
        if self._store_error:
            log.warning("the store is back")
            self._store_error = ""

    async def _sweep(self) -> None:
        store = self._context.store
        now, skipped = store.now(), 0
        while due := await store.members(keys.DUE, up_to=now, offset=skipped, limit=_PAGE):
            moved = await asyncio.gather(*(self._visit(i) for i, _ in due), return_exceptions=True)
            skipped += sum(result is not True for result in moved)
            for result in moved:
                if isinstance(result, BaseException) and not isinstance(result, Conflict):
                    raise result
            if len(due) < _PAGE:
                return

    async def _visit(self, call_id: str) -> bool:
        """Says whether the call has left the page of those that are due."""
        store, ledger = self._context.store, self._context.ledger
        record = await ledger.get(call_id)
        if record is None or not record.due_at:
            version = record.version if record else None
            await store.commit(
                [Expect(keys.call(call_id), version), Index(keys.DUE, call_id, None)]
            )
        elif record.due_at > store.now() or (record.state in OWNED and ledger.is_mine(record)):
            return False
        elif record.state in OWNED:
            await self._take_over(record)
        elif record.state is State.UNKNOWN:
            record = await self._engine.readback.postpone(record)
            self._context.background.spawn(self._engine.readback.run(record), drain=False)
        elif await self._engine.reentry.advance_hold(record):
            pass
        elif record.state is State.APPROVED:
            self._context.background.spawn(self._engine.reentry.resume(record))
            return False
        else:  # still held behind an unknown call
            again = Index(keys.DUE, call_id, store.now() + BEHIND_POLL)
            await store.commit([Expect(keys.call(call_id), record.version), again])
        return True

    async def _take_over(self, record: Record) -> None:
        settling, reason = self._engine.settling, "The process that had the call stopped"
        if record.state is State.SENDING:
            state = State.FAILED if record.is_read else State.UNKNOWN
            await settling.settle(record, Result(state, f"{reason} before the reply came."))
        elif record.expires_at:
            await settling.return_to_approved(record, "", pause=0)
        else:
            await self._context.ledger.move(record, State.ABANDONED, reason=f"{reason}.")

    async def _tidy(self) -> None:
        self._engine.runs.forget_idle()
        with contextlib.suppress(StoreError):
            await self._context.store.tidy()
            await self._engine.runs.unlist_old()
