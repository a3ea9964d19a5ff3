"""Keeps every call moving: those of dead processes, expired holds, and unknown outcomes."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import Redacted
from checkvalve.engine.admin import workflows
from checkvalve.engine.build import Engine
from checkvalve.engine.guards import beliefs
from checkvalve.engine.holds.lifecycle import BEHIND_POLL, expire_if_due, release_if_clear
from checkvalve.engine.resuming import resume
from checkvalve.engine.retries import read_back
from checkvalve.engine.send.settle import return_to_approved, store_outcome
from checkvalve.engine.stages import Result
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
        self._ctx = engine.context
        self._store_error = ""

    def start(self) -> None:
        chores = [
            (RENEW_EVERY, self._ctx.ledger.renew_leases),
            (SWEEP_EVERY, self.sweep),
            (_TIDY_EVERY, self._tidy),
            *self._engine.chores,
        ]
        for every, chore in chores:
            self._ctx.background.spawn(self._repeat(every, chore), drain=False)
        if signer := self._ctx.store.signer:
            sealer = Sealer(self._ctx.store, self._ctx.vault, signer)
            self._ctx.background.spawn(self._keep_sealing(sealer), drain=False)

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
        await self._ctx.store.commit([Put("probe", b"", 60)])

    async def sweep(self) -> None:
        if self._ctx.background.draining:
            return
        try:
            await self._sweep()
            if self._ctx.policy.workflows:
                await workflows.sweep(self._ctx)
            await beliefs.save_unsaved(self._ctx)
        except StoreError as error:
            if not self._store_error:
                log.warning("the store is down, so writes are refused: %s", error)
            self._store_error = str(error)
            return
        if self._store_error:
            log.warning("the store is back")
            self._store_error = ""

    async def _sweep(self) -> None:
        store = self._ctx.store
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
        store, ledger = self._ctx.store, self._ctx.ledger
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
            record = await read_back.postpone(self._ctx, record)
            self._ctx.background.spawn(read_back.run(self._ctx, record), drain=False)
        elif await expire_if_due(self._ctx, record):
            pass
        elif record.state is State.APPROVED:
            self._ctx.background.spawn(resume(self._ctx, record))
            return False
        elif record.behind and (released := await release_if_clear(self._ctx, record)):
            self._ctx.background.spawn(resume(self._ctx, released))
        else:  # still held behind an unknown call
            again = Index(keys.DUE, call_id, store.now() + BEHIND_POLL)
            await store.commit([Expect(keys.call(call_id), record.version), again])
        return True

    async def _take_over(self, record: Record) -> None:
        tx, stopped = self._ctx.ledger.begin(record), "The process that had the call stopped"
        if record.state is State.SENDING:
            state = State.FAILED if record.is_read else State.UNKNOWN
            await store_outcome(
                self._ctx, tx, Result(state, Redacted(f"{stopped} before the reply came."))
            )
        elif record.expires_at:
            await return_to_approved(self._ctx, record)
        else:
            tx.move(State.ABANDONED, Redacted(f"{stopped}."))
            await self._ctx.ledger.commit(tx)

    async def _tidy(self) -> None:
        self._ctx.runs.forget_idle()
        with contextlib.suppress(StoreError):
            await self._ctx.store.tidy()
            await self._ctx.runs.unlist_old()
