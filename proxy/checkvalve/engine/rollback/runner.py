"""Rolls a run back: freezes it, cancels its holds, waits for its calls, and undoes its writes.

The job is stored until it is done, so any replica takes over one whose process has died. Two at
once do no harm: each waits for an undo that the other has begun.
"""

import asyncio
import contextlib
from typing import Any

from msgspec import Struct

from checkvalve.core import codec
from checkvalve.core.errors import NotFound, StoreError, WrongState
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import shown
from checkvalve.engine.context import Context
from checkvalve.engine.guards.freezes import RollbackJob, freeze_and_roll_back, rolled_back
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.holds.lifecycle import deny
from checkvalve.engine.retries import read_back
from checkvalve.engine.rollback.undoing import (
    Undoing,
    UndoResult,
    prepare,
    touched,
    why_irreversible,
)
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import LEASE
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.runs import events_of, family, lineage
from checkvalve.eventlog import events
from checkvalve.eventlog.events import CallEvent, LoggedFacts, NotUndone
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.routes import READ_METHODS
from checkvalve.store.base import Conflict, Delete, Entry, Expect, Index

SWEEP_EVERY = 1.0
_LOOK_AGAIN = 5.0
_PASSED = "passed"  # in shadow mode, unread
_EARLIER = UndoResult("undone", "By an earlier rollback.")


class CallReport(Struct):
    id: str
    action: str | None
    operation: str | None
    method: str
    url: str
    run: str
    status: str
    reason: str
    requests: list[str]
    args: Any


class Report(Struct):
    """What a rollback has done, or would do."""

    run: str
    complete: bool
    cancelled: list[str]
    calls: list[CallReport]


class Rollback:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._store, self._ledger = ctx, ctx.store, ctx.ledger
        self._running: dict[tuple[str, str], asyncio.Task[Report]] = {}  # by run and job's version

    async def plan(self, run: str, to: str = "") -> Report:
        """Changes nothing."""
        calls, changing = [], set[str]()
        for sent in await self._sent(run, to):
            ending, undoing = await self._prepare(sent)
            if undoing and ending and ending.status == "undo":
                ending = await undoing.foresee(changing)
                changing.update(touched(undoing.note) if ending.status == "undo" else ())
            calls += [self._describe(sent, ending, undoing)] if ending else []
        return _report(run, [record.id for record in await self._holds(run)], calls)

    async def start(self, run: str, to: str, by: str, why: str) -> Report:
        """Returns when it is done. It goes on if the caller leaves."""
        key, asked = keys.rollback(run), RollbackJob(run, by, why, to)
        await self._sent(run, to)  # a mistyped id must freeze nothing
        while not (job := (await self._store.read([key]))[0]):
            with contextlib.suppress(Conflict):
                ops = [Expect(key, None), *freeze_and_roll_back(self._ctx, asked), self._lease(run)]
                job = Entry(await self._store.commit(ops), codec.encode(asked))
                break
        if (theirs := codec.decode(job.value, RollbackJob).to) != to:
            raise WrongState(
                f"{run} is being rolled back to {theirs or 'its start'}; wait for that"
            )
        return await asyncio.shield(self._task(run, job))

    def _lease(self, run: str) -> Index:
        return Index(keys.ROLLBACKS, run, self._store.now() + LEASE)

    def _task(self, run: str, job: Entry) -> asyncio.Task[Report]:
        name = (run, job.version)
        if name not in self._running:
            task = self._running[name] = self._ctx.background.spawn(self._carry_out(run, job))
            task.add_done_callback(lambda _: self._running.pop(name))
        return self._running[name]

    async def sweep(self) -> None:
        """Keeps this process's jobs, and takes on those that nobody has."""
        if self._ctx.background.draining:
            return
        due = await self._store.members(keys.ROLLBACKS, up_to=self._store.now())
        for run in dict.fromkeys([*(run for run, _ in due), *(run for run, _ in self._running)]):
            if job := (await self._store.read([keys.rollback(run)]))[0]:
                with contextlib.suppress(Conflict):
                    await self._store.commit(
                        [Expect(keys.rollback(run), job.version), self._lease(run)]
                    )
                    self._task(run, job)

    async def _carry_out(self, run: str, job: Entry) -> Report:
        asked, calls = codec.decode(job.value, RollbackJob), list[CallReport]()
        cancelled = await self._cancel_holds(run, asked.by)
        try:
            sends = await self._sent(run, asked.to)
        except NotFound:  # its events have passed their retention meanwhile
            sends = []
        for sent in sends:
            await self._settled(sent.call)
        cancelled += await self._cancel_holds(run, asked.by)  # one that found no connection
        for sent in sends:
            if self._ctx.background.draining:
                raise StoreError("the server is stopping; the rollback goes on when one is up")
            with self._ctx.one_policy():
                ending, undoing = await self._prepare(sent)
                if undoing and ending and ending.status == "undo":
                    ending = await undoing.carry_out(asked.by)
                elif (
                    undoing
                    and (now := await self._ledger.get(sent.call))
                    and now.state is State.UNDONE
                ):
                    ending = _EARLIER
                calls += [self._describe(sent, ending, undoing)] if ending else []
        done, key = asked.event(self._ctx, "rolled_back"), keys.rollback(run)
        done.left = [
            NotUndone(call.id, call.status, call.reason) for call in calls if _is_left(call)
        ][:1000]
        frozen = rolled_back(self._ctx, asked, sum(map(_is_left, calls)))
        ended = Delete(key), Index(keys.ROLLBACKS, run, None), events.of_operator(done)
        with contextlib.suppress(Conflict):  # another process has ended it, or it was asked anew
            await self._store.commit([Expect(key, job.version), *ended, frozen])
        return _report(run, cancelled, calls)

    async def _sent(self, run: str, to: str) -> list[CallEvent]:
        """Each call that was sent after `to`, the newest first, with the `kind` that it has now."""
        sends: dict[str, CallEvent] = {}
        states: dict[str, str] = {}
        stop_at, is_known = None, False
        for member in await family(self._store, run):
            async for event in events_of(self._store, member):
                is_known, call, kind = True, event.call, event.kind
                if event.undoes:
                    continue
                if kind in (State.APPLIED, State.UNDONE, State.FAILED):
                    states.setdefault(call, kind)
                if kind == _PASSED and event.method not in READ_METHODS:
                    states[call] = kind
                is_first_send = kind == State.SENDING and event.attempt == 1
                if (is_first_send or states.get(call) == _PASSED) and call not in sends:
                    sends[call], event.kind = event, states.get(call, "")
                    event.facts = LoggedFacts(args=event.args)
                if call == to:
                    stop_at = sends.get(call, event).at
        if not is_known:
            raise NotFound(f"there is no run {run}; `checkvalve runs list` shows the recent ones")
        if to and stop_at is None:
            raise NotFound(f"{to} is no call of {run}; `checkvalve trace {run}` lists them")
        later = (sent for sent in sends.values() if stop_at is None or sent.at > stop_at)
        return sorted(later, key=lambda sent: -sent.at)

    async def _settled(self, call_id: str) -> None:
        record = await self._ledger.get(call_id)
        while record and record.state in OWNED:
            record = await self._ledger.next_version(record, _LOOK_AGAIN)
        if record and record.state is State.UNKNOWN and record.read_back:
            await read_back.run(self._ctx, record)

    async def _prepare(self, sent: CallEvent) -> tuple[UndoResult | None, Undoing | None]:
        record = await self._ledger.get(sent.call)
        if not record or record.state is not State.APPLIED:
            return self._without_undo(sent, record), None
        ending, note = await prepare(self._ctx, record)
        return ending, Undoing(self._ctx, record, note)

    def _without_undo(self, sent: CallEvent, record: Record | None) -> UndoResult | None:
        """For a call that is not applied, or whose record has gone. None if it had no effect."""
        state = record.state if record else sent.kind
        if sent.kind == _PASSED:
            return UndoResult(
                "unknown", "Shadow mode sent it unread, so nothing is known of its effect."
            )
        if state == State.UNDONE:
            return _EARLIER
        if state == State.APPLIED:
            if (action := self._ctx.action(sent.api, sent.action)) and action.undo:
                return UndoResult("too late", "What its undo needs is no longer kept.")
            return UndoResult("irreversible", why_irreversible(self._ctx, sent.api, sent.action))
        if record is None or record.is_read:
            return None
        if state is State.UNKNOWN:
            advice = "Settle it with `checkvalve queue resolve`."
            return UndoResult("unknown", f"Nobody knows whether it landed. {advice}")
        if state is State.SENDING:
            return UndoResult("undo", "It is in flight; what it needs is known once it has ended.")
        return None

    async def _holds(self, run: str) -> list[Record]:
        return [
            record
            async for record in self._ledger.queued()
            if record.state in (State.HELD, State.APPROVED) and run in lineage(record.run)
        ]

    async def _cancel_holds(self, run: str, by: str) -> list[str]:
        cancelled = []
        while holds := await self._holds(run):
            for record in holds:
                with contextlib.suppress(Conflict):
                    await deny(self._ctx, record, by, "The run was rolled back.")
                    cancelled.append(record.id)
        return cancelled

    def _describe(self, sent: CallEvent, ending: UndoResult, undoing: Undoing | None) -> CallReport:
        note = undoing.note if undoing else Note()
        redactor = Redactor(self._ctx.policy, sent.api, known=note.secrets)
        requests = []
        for read in note.requests:
            data = [
                shown(redactor.fields(part)) for part in (read.query, read.json, read.form) if part
            ]
            requests.append(" ".join([read.method, redactor.url(read.path), *data]))
        requests += [f"{m.workflow} {redactor.key_of(m)} back to {m.state}" for m in note.machines]
        what = sent.action, sent.operation, sent.method, sent.url, sent.run
        return CallReport(
            sent.call,
            *what,
            ending.status,
            redactor.text(ending.reason),
            requests,
            redactor.fields(sent.args),
        )


def _is_left(call: CallReport) -> bool:
    return call.status not in ("undo", "undone")


def _report(run: str, cancelled: list[str], calls: list[CallReport]) -> Report:
    return Report(run, not any(map(_is_left, calls)), cancelled, calls)
