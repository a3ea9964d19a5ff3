"""Rolls a run back: freezes it, cancels its holds, waits for its calls, and undoes its writes.

The job is stored until it is done, so any replica takes over one whose process has died. Two at
once do no harm: each waits for an undo that the other has begun.
"""

import asyncio
import contextlib
import json
from typing import TYPE_CHECKING, Any

from checkvalve.core.errors import NotFound, StoreError, WrongState
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.rollback.undoing import Ending, Undoing, touched
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import LEASE
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.rollback_jobs import job_event, start_job
from checkvalve.engine.state.runs import family
from checkvalve.eventlog import events
from checkvalve.policy.routes import READ_METHODS
from checkvalve.policy.undoing import describe
from checkvalve.store.base import Conflict, Delete, Entry, Expect, Index, Put

if TYPE_CHECKING:
    from checkvalve.engine.pipeline import Engine

View = dict[str, Any]

SWEEP_EVERY = 1.0
_LOOK_AGAIN = 5.0
_SHOWN = ("action", "operation", "method", "url", "run")
_PASSED = "passed"  # in shadow mode, unread
_EARLIER = Ending("undone", "By an earlier rollback.")


class Rollback:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._context = engine.context
        self._ledger = engine.context.ledger
        self._undoing = Undoing(engine)
        self._running: dict[tuple[str, str], asyncio.Task[View]] = {}  # by run and job's version

    async def plan(self, run: str, to: str = "") -> View:
        """Changes nothing."""
        calls, changing = [], set[str]()
        for sent in await self._sent(run, to):
            record, note = await self._ledger.get(sent["call"]), Note()
            ending = self._without_undo(sent, record)
            if record and record.state is State.APPLIED:
                ending, note = await self._undoing.prepare(record)
                if ending.status == "undo":
                    ending = await self._undoing.foresee(record, note, changing)
                changing.update(touched(note) if ending.status == "undo" else ())
            if ending:
                calls.append(self._view(sent, ending, note))
        waiting = [record.id for record in await self._holds(run)]
        return _report(run, waiting, calls)

    async def start(self, run: str, to: str, by: str, why: str) -> View:
        """Returns when it is done. It goes on if the caller leaves."""
        store, key = self._context.store, keys.rollback(run)
        await self._sent(run, to)  # a mistyped id must freeze nothing
        while not (job := (await store.read([key]))[0]):
            with contextlib.suppress(Conflict):
                put, *ops = start_job(self._context, self._engine.run_states, run, by, why, to)
                assert isinstance(put, Put)
                mine = Index(keys.ROLLBACKS, run, store.now() + LEASE)
                job = Entry(await store.commit([Expect(key, None), put, *ops, mine]), put.value)
                break
        if (theirs := json.loads(job.value)["to"]) != to:
            raise WrongState(
                f"{run} is being rolled back to {theirs or 'its start'}; wait for that"
            )
        return await asyncio.shield(self._task(run, job))

    def _task(self, run: str, job: Entry) -> asyncio.Task[View]:
        name = (run, job.version)
        if name not in self._running:
            task = self._running[name] = self._context.background.spawn(self._carry_out(run, job))
            task.add_done_callback(lambda _: self._running.pop(name))
        return self._running[name]

    async def sweep(self) -> None:
        """Keeps this process's jobs, and takes on those that nobody has."""
        store = self._context.store
        if self._context.background.draining:
            return
        due = await store.members(keys.ROLLBACKS, up_to=store.now())
        for run in dict.fromkeys([*(run for run, _ in due), *(run for run, _ in self._running)]):
            if job := (await store.read([keys.rollback(run)]))[0]:
                with contextlib.suppress(Conflict):
                    mine = Index(keys.ROLLBACKS, run, store.now() + LEASE)
                    await store.commit([Expect(keys.rollback(run), job.version), mine])
                    self._task(run, job)

    async def _carry_out(self, run: str, job: Entry) -> View:
        asked = json.loads(job.value)
        cancelled = await self._cancel_holds(run, asked["by"])
        try:
            sends = await self._sent(run, asked["to"])
        except NotFound:  # its events have passed their retention meanwhile
            sends = []
        for sent in sends:
            await self._settled(sent["call"])
        cancelled += await self._cancel_holds(run, asked["by"])  # one that found no connection
        calls = []
        for sent in sends:
            if self._context.background.draining:
                raise StoreError("the server is stopping; the rollback goes on when one is up")
            with self._context.one_policy():
                record, note = await self._ledger.get(sent["call"]), Note()
                ending = self._without_undo(sent, record)
                if record and record.state is State.APPLIED:
                    ending, note = await self._undoing.prepare(record)
                    if ending.status == "undo":
                        ending = await self._undoing.undo(record, note, asked["by"])
                    elif (now := await self._ledger.get(record.id)) and now.state is State.UNDONE:
                        ending = _EARLIER
                if ending:
                    calls.append(self._view(sent, ending, note))
        report = _report(run, cancelled, calls)
        left = [
            {k: call[k] for k in ("id", "status", "reason")} for call in calls if _is_left(call)
        ]
        done = job_event(self._context, "rolled_back", asked | {"left": left[:1000]})
        key = keys.rollback(run)
        with contextlib.suppress(Conflict):  # another process has ended it, or it was asked anew
            await self._context.store.commit(
                [Expect(key, job.version), Delete(key), Index(keys.ROLLBACKS, run, None), done]
            )
        return report

    async def _sent(self, run: str, to: str) -> list[events.Event]:
        """Each call that was sent after `to`, the newest first, with the `kind` that it has now."""
        sends: dict[str, events.Event] = {}
        states: dict[str, str] = {}
        stop_at, is_known = None, False
        for member in await family(self._context.store, run):
            async for event in events.of_run(self._context.store, member):
                is_known, call, kind = True, event.get("call"), event["kind"]
                if not call or event.get("undoes"):
                    continue
                if kind in (State.APPLIED, State.UNDONE, State.FAILED):
                    states.setdefault(call, kind)
                if kind == _PASSED and event["method"] not in READ_METHODS:
                    states[call] = kind
                is_first = kind == State.SENDING and event["attempt"] == 1
                if (is_first or states.get(call) == _PASSED) and call not in sends:
                    sends[call] = {n: event.get(n) for n in (*_SHOWN, "call", "api", "at")}
                if call == to:
                    stop_at = sends[call]["at"] if call in sends else event["at"]
        if not is_known:
            raise NotFound(f"there is no run {run}; `checkvalve runs list` shows the recent ones")
        if to and stop_at is None:
            raise NotFound(f"{to} is no call of {run}; `checkvalve trace {run}` lists them")
        later = [s for s in sends.values() if stop_at is None or s["at"] > stop_at]
        later.sort(key=lambda sent: -sent["at"])
        return [{**sent, "kind": states.get(sent["call"])} for sent in later]

    async def _settled(self, call_id: str) -> None:
        record = await self._ledger.get(call_id)
        while record and record.state in OWNED:
            record = await self._ledger.next_version(record, _LOOK_AGAIN)
        if record and record.state is State.UNKNOWN and record.read_back:
            await self._engine.readback.run(record)

    def _without_undo(self, sent: events.Event, record: Record | None) -> Ending | None:
        """For a call that is not applied, or whose record has gone. None if it had no effect."""
        state = record.state if record else sent["kind"]
        if sent["kind"] == _PASSED:
            return Ending(
                "unknown", "Shadow mode sent it unread, so nothing is known of its effect."
            )
        if state == State.UNDONE:
            return _EARLIER
        if state == State.APPLIED:
            api = self._context.policy.apis.get(sent["api"])
            if api and (action := api.actions.get(sent["action"])) and action.undo:
                return Ending("too late", "What its undo needs is no longer kept.")
            return Ending(
                "irreversible", self._undoing.why_irreversible(sent["api"], sent["action"])
            )
        if record is None or record.is_read:
            return None
        if state is State.UNKNOWN:
            advice = "Settle it with `checkvalve queue resolve`."
            return Ending("unknown", f"Nobody knows whether it landed. {advice}")
        if state is State.SENDING:
            return Ending("undo", "It is in flight; what it needs is known once it has ended.")
        return None

    async def _holds(self, run: str) -> list[Record]:
        queued = [name for name, _ in await self._context.store.members(keys.QUEUE, limit=10**7)]
        found = []
        for start in range(0, len(queued), 500):
            found += [
                record
                for record in await self._ledger.get_many(queued[start : start + 500])
                if record
                and record.state in (State.HELD, State.APPROVED)
                and f"{record.run}.".startswith(f"{run}.")
            ]
        return found

    async def _cancel_holds(self, run: str, by: str) -> list[str]:
        cancelled = []
        while holds := await self._holds(run):
            for record in holds:
                with contextlib.suppress(Conflict):
                    await self._engine.holds.deny(record, by, "The run was rolled back.")
                    cancelled.append(record.id)
        return cancelled

    def _view(self, sent: events.Event, ending: Ending, note: Note) -> View:
        api = self._context.policy.apis.get(sent["api"])
        requests = (
            [describe(request, api.masker, note.scrub) for request in note.requests] if api else []
        )
        steps = [f"{m['workflow']} {m['key']} back to {m['state']}" for m in note.machines]
        shown = {name: sent[name] for name in _SHOWN}
        return {
            "id": sent["call"],
            **shown,
            "status": ending.status,
            "reason": note.scrub(ending.reason),
            "requests": note.scrub(requests + steps),
        }


def _is_left(call: View) -> bool:
    return call["status"] not in ("undo", "undone")


def _report(run: str, cancelled: list[str], calls: list[View]) -> View:
    complete = not any(map(_is_left, calls))
    return {"run": run, "complete": complete, "cancelled": cancelled, "calls": calls}
