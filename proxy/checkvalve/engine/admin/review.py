"""The queue, as reviewers see it and act on it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from checkvalve.core.errors import NotFound, WrongState
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.verdicts import Verdict
from checkvalve.engine.admin.sheet import Sheets
from checkvalve.engine.admin.workflows import DEADLINE_PREFIX
from checkvalve.engine.holds import quorum
from checkvalve.engine.pipeline import Engine
from checkvalve.engine.send.settle import Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.eventlog import events
from checkvalve.store.base import Conflict

View = dict[str, Any]

_PARKED_AGENT = 0.5


def revision(record: Record) -> str:
    """Names what an approval would cover. It changes when the call is held again."""
    return digest(record.id, record.findings, record.approved, record.behind)[:8]


def view(record: Record) -> View:
    unknown = record.state is State.UNKNOWN or bool(record.unknown_at)
    is_held = record.state is State.HELD
    return {
        "id": record.id,
        "kind": "unknown" if unknown else "hold",
        "state": record.state,
        "api": record.api,
        "action": record.action,
        "operation": record.operation or None,
        "release": "retry" if record.on_retry else "send",
        "agent": record.agent,
        "run": record.run,
        "reason": record.reason,
        "args": record.args,
        "method": record.method,
        "url": record.url,
        "created_at": record.created_at,
        "expires_at": None if unknown else record.expires_at or None,
        "sent_at": record.sent_at or None,
        "status": record.status or None,
        "verdict": record.verdict or None,
        "evidence": record.evidence or None,
        "revision": revision(record),
        "held_again": is_held and bool(record.approved),
        "reviewers": list(dict.fromkeys(map(tuple, record.reviewers))),
        "approvers": record.approvers,
        "needs": quorum.in_words(quorum.unmet(record)) or None,
        "behind": record.behind or None,
        "reviewer": record.reviewer or None,
        "note": record.note or None,
    }


class Review:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = engine.context
        self._ledger = engine.context.ledger
        self._sheets = Sheets(engine)

    def _view(self, record: Record) -> View:
        return self._sheets.masked_anew(view(record))

    async def _open_records(self) -> AsyncIterator[Record]:
        ids: dict[str, None] = {}
        while page := await self._context.store.members(keys.QUEUE, offset=len(ids)):
            size = len(ids)
            ids.update(dict.fromkeys(call_id for call_id, _ in page))
            if len(ids) == size:
                break
        ordered = list(ids)
        for start in range(0, len(ordered), 500):
            for record in await self._ledger.get_many(ordered[start : start + 500]):
                if record and record.is_queued:
                    yield record

    async def items(self) -> list[View]:
        calls = [self._view(record) async for record in self._open_records()]
        return sorted(
            calls + await self._engine.workflow_admin.overdue(), key=lambda i: i["created_at"]
        )

    async def is_idle(self) -> bool:
        """No call is open: none waits for a person, and none for a process. Nor a rollback."""
        pages = [
            await self._context.store.members(name, limit=1)
            for name in (keys.QUEUE, keys.DUE, keys.OVERDUE, keys.ROLLBACKS)
        ]
        return not any(pages)

    async def _get(self, call_id: str) -> Record:
        if record := await self._ledger.get(call_id):
            return record
        if item := await self._deadline(call_id):
            raise WrongState(f"{item['reason']} Move it with `checkvalve workflows set`")
        raise NotFound(f"there is no call {call_id}; `checkvalve queue list` shows the open ones")

    async def _deadline(self, item_id: str) -> View | None:
        items = (
            await self._engine.workflow_admin.overdue()
            if item_id.startswith(DEADLINE_PREFIX)
            else []
        )
        return next((item for item in items if item["id"] == item_id), None)

    async def show(self, call_id: str) -> View:
        if item := await self._deadline(call_id):
            return item
        record = await self._get(call_id)
        return self._view(record) | await self._sheets.details(record)

    async def _act(
        self, call_id: str, wanted: State, act: Callable[[Record], Awaitable[Record]]
    ) -> Record:
        while True:
            record = await self._get(call_id)
            with contextlib.suppress(Conflict):
                if record.state is State.HELD and await self._engine.reentry.advance_hold(record):
                    continue
                if record.state is not wanted:
                    raise WrongState(_wrong_state(record, wanted))
                return await act(record)

    async def approve(
        self, call_id: str, reviewer: str, note: str, *, proven: bool = False, shown: str = ""
    ) -> View:
        """Returns once the call has an outcome, has been stopped again, or needs another approval.

        `proven`: the name comes from a reviewer's own token. `shown`: the revision that they saw.
        """

        async def act(record: Record) -> Record:
            nonlocal shown
            if record.behind:
                raise WrongState(
                    f"{call_id} waits for {record.behind}, whose outcome is unknown; it goes on by "
                    f"itself after `checkvalve queue resolve {record.behind}`"
                )
            quorum.check_approver(record, reviewer, proven)
            _check_shown(record, reviewer, shown)
            shown = revision(record)  # also if another is quicker, and we come here again
            return await self._engine.holds.approve(record, reviewer, note)

        approved = await self._act(call_id, State.HELD, act)
        if approved.state is State.HELD:
            return self._view(approved)
        await asyncio.shield(self._context.background.spawn(self._engine.reentry.resume(approved)))
        if approved.on_retry:  # a connection that is still parked takes it at once
            await self._ledger.next_version(approved, _PARKED_AGENT)
        record = await self._get(call_id)
        while record.state in OWNED:  # another process is sending it
            record = await self._ledger.next_version(record, 5) or await self._get(call_id)
        return self._view(record)

    async def deny(self, call_id: str, reviewer: str, note: str) -> View:
        deny = self._engine.holds.deny
        return self._view(await self._act(call_id, State.HELD, lambda r: deny(r, reviewer, note)))

    async def resolve(self, call_id: str, state: State, reviewer: str, note: str) -> View:
        found = "that it took effect" if state is State.APPLIED else "that it had no effect"
        result = Result(
            state, f"A person confirmed {found}." + (f" Their note: {note}" if note else "")
        )

        async def act(record: Record) -> Record:
            record = record.changed(reviewer=reviewer, note=note)
            return await self._engine.settling.settle(record, result, reviewer=reviewer, note=note)

        return self._view(await self._act(call_id, State.UNKNOWN, act))

    async def summary(self, run: str, since: float) -> View:
        """What became of a run's calls since a moment."""
        counts: Counter[str] = Counter()
        shadowed: set[str] = set()
        async with contextlib.aclosing(events.of_run(self._context.store, run)) as log:
            async for event in log:
                if event["at"] < since:
                    break
                counts[_counts_as(event)] += 1
                if _is_shadowed(event):
                    shadowed.add(event["call"])
        waiting = [record.id async for record in self._open_records() if record.run == run]
        return {name: counts[name] for name in ("read", "sent", "replayed", "refused")} | {
            "sent": counts["sent"] - counts["unsent"],
            "shadowed": len(shadowed),
            "waiting": waiting,
        }


def _check_shown(record: Record, reviewer: str, shown: str) -> None:
    """With no revision, only the one whose approval met the new reason is taken to know it."""
    current = revision(record)
    if shown == current or (not shown and (not record.approved or reviewer == record.reviewer)):
        return
    raise WrongState(
        f"{record.id} was not approved, as it is now held for a reason that you may not have seen: "
        f"{record.reason} To approve that, give --revision {current}"
    )


def _is_shadowed(event: events.Event) -> bool:
    """It went through, and would not have without shadow mode."""
    if would := event.get("shadow"):
        return bool(would["verdict"] != Verdict.ALLOWED)
    by_a_rule = any(fired.get("shadow") for fired in event.get("fired", ()))
    return by_a_rule and event["kind"] in (State.SENDING, "read")


def _counts_as(event: events.Event) -> str:
    kind, verdict = event["kind"], event.get("verdict")
    if event.get("undoes"):
        return ""
    if kind == State.SENDING:
        return "sent" if event["attempt"] == 1 else ""
    if kind == "passed":  # unjudged, in shadow mode
        return "read" if event["method"] in ("GET", "HEAD", "OPTIONS") else "sent"
    if kind == State.FAILED and verdict:
        return "unsent"
    if kind in (State.REFUSED, State.DENIED):
        return "" if verdict in (Verdict.HELD, Verdict.UNKNOWN, Verdict.UNVERIFIED) else "refused"
    return str(kind)


def _wrong_state(record: Record, wanted: State) -> str:
    by = f" by {record.reviewer}" if record.reviewer and record.state is State.DENIED else ""
    advice = {
        State.UNKNOWN: "; settle it with `checkvalve queue resolve`",
        State.HELD: "; use `checkvalve queue approve` or `deny`",
    }
    return f"{record.id} is {record.state}{by}, not {wanted}{advice.get(record.state, '')}"
