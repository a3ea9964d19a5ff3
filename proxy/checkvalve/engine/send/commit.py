"""The last step before a send: one transaction that stores the intent, or nothing."""

from dataclasses import replace
from typing import Any

from checkvalve.core.address import plain_segments
from checkvalve.core.http import Request
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Ref, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.duplicates import Intent
from checkvalve.engine.guards.freezes import RunStates
from checkvalve.engine.guards.limits import Limits
from checkvalve.engine.guards.reply_checks import Results
from checkvalve.engine.guards.undo import KEEP_MARGIN, UndoNotes
from checkvalve.engine.guards.workflows import machine_name
from checkvalve.engine.refusing import held_up
from checkvalve.engine.request.parse import Intake
from checkvalve.engine.retries.read_back import ReadBack
from checkvalve.engine.state import keys
from checkvalve.engine.state.runs import Runs
from checkvalve.engine.turn import Turn

_NAME_ONE_THING = ("PUT", "PATCH", "DELETE")  # with their path; a POST's need not


class Committing:
    def __init__(
        self,
        context: Context,
        intake: Intake,
        readback: ReadBack,
        runs: Runs,
        states: RunStates,
        limits: Limits,
        results: Results,
        notes: UndoNotes,
    ) -> None:
        self._notes = notes
        self._states = states
        self._limits = limits
        self._results = results
        self._context = context
        self._intake = intake
        self._readback = readback
        self._runs = runs

    async def commit(self, turn: Turn, intent: Intent) -> Request:
        """Returns the request to send."""
        call, action, record = turn.call, turn.action, turn.record
        if self._context.background.draining:
            raise Refusal(Verdict.UNAVAILABLE, "Checkvalve is stopping.")
        if not call.shadow:
            self._context.exchanges.check_breaker(turn.api, call.request.origin)
        ops = [*turn.unsaved(), *intent.expects]
        changes: dict[str, Any] = {}
        if call.effect == "write":
            ops.append(self._runs.count(call.run, "writes"))
        if action.upstream_key:
            given = call.request.headers.get(action.upstream_key, "")
            changes["upstream_key"] = given or ("" if call.shadow else call.id)
        if action.reconcile and isinstance(call.request.body, bytes):
            changes["read_back"], before = await self._readback.before_sending(turn)
            changes["sealed"] = sorted({*record.sealed, keys.request(call.id)})
            ops.append(self._intake.keep(turn, turn.facts.when_held, before=before))
        if pending := self._results.pending(turn):
            changes["sealed"] = sorted({*changes.get("sealed", record.sealed), pending.key})
            ops.append(pending)
        if charges := self._limits.charges(turn):
            changes["charges"] = list(map(list, charges))
            ops += charges
        if within := self._notes.window(turn):
            changes |= {"undo_within": within, "keep": max(record.keep, within + KEEP_MARGIN)}
        if intent.names:
            changes |= {"intents": intent.names, "locks": [*record.locks, *intent.names]}
        marks = [
            *map(keys.resource_name, turn.facts.fetched),
            *map(machine_name, turn.facts.machines),
        ]
        if call.method in _NAME_ONE_THING:
            marks.append(digest(call.api, turn.base.site, call.path))
        call.sent_at = self._context.store.now()
        return await self.start_sending(turn, ops, marks=marks, sent_at=call.sent_at, **changes)

    async def start_sending(self, turn: Turn, ops: list[Any], **changes: Any) -> Request:
        ledger, record = self._context.ledger, turn.record
        request = _outgoing(turn, changes.get("upstream_key", record.upstream_key))
        seen = (turn.decision and turn.decision.overruled) or turn.seen()
        if not ledger.lease_holds(record):
            raise held_up()
        changes |= {"args": seen["facts"].get("args", {}), "attempts": record.attempts + 1}
        details = {"verdict": Verdict.ALLOWED, "attempt": changes["attempts"], **seen}
        ops = [*self._states.not_frozen(turn.call.run), *ops]
        turn.saved(await ledger.move(record, State.SENDING, ops, details, **changes))
        # After a pause here, another replica may have called it unknown, and then failed.
        if not ledger.lease_holds(turn.record):
            raise held_up()
        return request


def _outgoing(turn: Turn, upstream_key: str) -> Request:
    """The agent's request, with only the headers that the policy asks to add."""
    request = turn.sent_as or turn.call.request
    if turn.call.shadow:
        return request
    if turn.action.upstream_key and upstream_key:
        request = _with_header(request, turn.action.upstream_key, upstream_key)
    return with_precondition(turn, request)


def with_precondition(turn: Turn, request: Request) -> Request:
    if turn.etags and "If-Match" not in request.headers and (etag := _precondition(turn)):
        return _with_header(request, "If-Match", etag)
    return request


def _with_header(request: Request, name: str, value: str) -> Request:
    headers = request.headers.copy()
    headers[name] = value
    return replace(request, headers=headers)


def _precondition(turn: Turn) -> str | None:
    resources = turn.api.resources
    guarded = [
        ref
        for ref, value in turn.facts.fetched.items()
        if ref.api == turn.api.name and resources[ref.resource].precondition and value is not None
    ]
    if not guarded:
        return None

    def closeness(ref: Ref) -> int:
        path = plain_segments(resources[ref.resource].read.fill(ref).path)
        return len(path) if plain_segments(turn.call.path)[: len(path)] == path else 0

    # Of several, the header can only be about the one whose own path the call writes to.
    ref = max(guarded, key=closeness)
    if not turn.etags[ref]:
        raise Refusal(Verdict.BLOCKED, f"The policy needs an ETag of {ref}, and it has none.")
    return turn.etags[ref]
