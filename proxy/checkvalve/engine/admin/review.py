"""The queue, as reviewers see it and act on it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from checkvalve.core.errors import NotFound, WrongState
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import Redacted
from checkvalve.engine.admin import workflows
from checkvalve.engine.admin.history import described
from checkvalve.engine.admin.items import items_of, revision
from checkvalve.engine.admin.sheet import sheet_of
from checkvalve.engine.admin.views import CallItem, Item
from checkvalve.engine.context import Context
from checkvalve.engine.guards import freezes
from checkvalve.engine.holds import decisions, lifecycle, quorum
from checkvalve.engine.resuming import resume
from checkvalve.engine.send.settle import store_outcome
from checkvalve.engine.stages import Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.store.base import Conflict

_PARKED_AGENT = 0.5


class Review:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._ledger = ctx, ctx.ledger

    async def items(self) -> list[Item]:
        calls = await items_of(self._ctx, [record async for record in self._ledger.queued()])
        return sorted(
            [*calls, *await workflows.overdue(self._ctx)], key=lambda item: item.created_at
        )

    async def is_idle(self) -> bool:
        """No call waits for a person or for a process, and no rollback is under way."""
        indexes = (keys.QUEUE, keys.DUE, keys.OVERDUE, keys.ROLLBACKS)
        return not any([await self._ctx.store.members(name, limit=1) for name in indexes])

    async def _get(self, call_id: str) -> Record:
        if record := await self._ledger.get(call_id):
            return record
        if item := await self._deadline(call_id):
            raise WrongState(f"{item.reason} Move it with `checkvalve workflows set`")
        raise NotFound(f"there is no call {call_id}; see `checkvalve queue list` or `history`")

    async def _deadline(self, item_id: str) -> Item | None:
        items = (
            await workflows.overdue(self._ctx)
            if item_id.startswith(workflows.DEADLINE_PREFIX)
            else []
        )
        return next((item for item in items if item.id == item_id), None)

    async def show(self, call_id: str, reviewer: str | None = None) -> Item:
        """`reviewer` is the name in the token of whoever asks, if it has one."""
        if deadline := await self._deadline(call_id):
            return deadline
        sheet = await sheet_of(self._ctx, record := await self._get(call_id))
        try:
            if record.state is State.HELD:
                await self._check_approval(record, reviewer or "", bool(reviewer))
        except WrongState as refusal:
            sheet.cannot_approve = str(refusal)
        return sheet

    async def _check_approval(self, record: Record, reviewer: str, proven: bool) -> None:
        if record.behind:
            raise WrongState(
                f"{record.id} waits for {record.behind}, whose outcome is unknown; it goes on by "
                f"itself after `checkvalve queue resolve {record.behind}`"
            )
        for freeze in await freezes.in_force(self._ctx, record.run):
            what = "everything" if freeze.run == freezes.EVERYTHING else f"the run {freeze.run}"
            raise WrongState(
                f"{record.id} stays held, as {what} is frozen by {freeze.by}; it can be approved "
                f"after `checkvalve runs resume`. {freeze.why}".strip()
            )
        quorum.check_approver(record, reviewer, proven)

    async def _act(
        self, call_id: str, wanted: State, act: Callable[[Record], Awaitable[Record]]
    ) -> Record:
        while True:
            record = await self._get(call_id)
            if record.state is State.HELD and await lifecycle.expire_if_due(self._ctx, record):
                continue
            if record.state is not wanted:
                raise WrongState(_wrong_state(record, wanted))
            with contextlib.suppress(Conflict):
                return await act(record)

    async def approve(
        self, call_id: str, reviewer: str, note: str, *, proven: bool = False, shown: str = ""
    ) -> CallItem:
        """Returns once the call has an outcome, has been stopped again, or needs another approval.

        `proven`: the name comes from a reviewer's own token. `shown`: the revision that they saw.
        """

        async def act(record: Record) -> Record:
            nonlocal shown
            await self._check_approval(record, reviewer, proven)
            _check_shown(record, reviewer, shown)
            shown = revision(record)  # also if another is quicker, and we come here again
            return await lifecycle.approve(self._ctx, record, reviewer, note)

        approved = await self._act(call_id, State.HELD, act)
        if approved.state is State.HELD:
            return await described(self._ctx, approved)
        await asyncio.shield(self._ctx.background.spawn(resume(self._ctx, approved)))
        until = self._ctx.store.now() + _PARKED_AGENT
        # A connection that is still parked, or `mcp run`, takes it at once. A wait may end early.
        while approved.on_retry and (left := until - self._ctx.store.now()) > 0.001:
            latest = await self._ledger.next_version(approved, left)
            if not latest or latest.version != approved.version:
                break
        record = await self._get(call_id)
        while record.state in OWNED:  # another process is sending it
            record = await self._ledger.next_version(record, 5) or await self._get(call_id)
        return await described(self._ctx, record)

    async def deny(self, call_id: str, reviewer: str, note: str) -> CallItem:
        ctx = self._ctx
        denied = await self._act(
            call_id, State.HELD, lambda r: lifecycle.deny(ctx, r, reviewer, note)
        )
        return await described(ctx, denied)

    async def resolve(self, call_id: str, state: State, reviewer: str, note: str) -> CallItem:
        found = "that it took effect" if state is State.APPLIED else "that it had no effect"
        reason = Redacted(f"A person confirmed {found}." + (f" Their note: {note}" if note else ""))

        async def act(record: Record) -> Record:
            tx = self._ledger.begin(record)
            tx.record.reviewer, tx.record.note = reviewer, note
            made = decisions.Decision("resolved", reviewer, note, tx.now)
            await decisions.keep(self._ctx, tx, made, why=record.reason)
            return await store_outcome(self._ctx, tx, Result(state, reason), reviewer, note)

        return await described(self._ctx, await self._act(call_id, State.UNKNOWN, act))


def _check_shown(record: Record, reviewer: str, shown: str) -> None:
    """With no revision, only the one whose approval met the new reason is taken to know it."""
    current = revision(record)
    if shown == current or (not shown and (not record.approved or reviewer == record.reviewer)):
        return
    raise WrongState(
        f"{record.id} was not approved, as it is now held for a reason that you may not have seen: "
        f"{record.reason} To approve that, give --revision {current}"
    )


def _wrong_state(record: Record, wanted: State) -> str:
    by = f" by {record.reviewer}" if record.reviewer and record.state is State.DENIED else ""
    advice = {
        State.UNKNOWN: "; settle it with `checkvalve queue resolve`",
        State.HELD: "; use `checkvalve queue approve` or `deny`",
    }
    return f"{record.id} is {record.state}{by}, not {wanted}{advice.get(record.state, '')}"
