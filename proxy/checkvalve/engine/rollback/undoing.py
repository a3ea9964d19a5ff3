"""Takes one call back.

Each request of an undo is a write of its own, under an id that follows from the call's. So it has
the same lifecycle as any write, and two rollbacks cannot both send it.
"""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from checkvalve.core.call import Call, Operation
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Headers, Request
from checkvalve.core.ids import new_token
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.spine import Machine
from checkvalve.core.values import rough_duration
from checkvalve.core.verdicts import Decision, Facts, Ref, Refusal, Verdict
from checkvalve.engine.guards.freezes import RunState
from checkvalve.engine.guards.locks import Busy
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.guards.workflows import machine_name
from checkvalve.engine.ports import Nobody
from checkvalve.engine.refusing import held_up
from checkvalve.engine.request.routing import find_route
from checkvalve.engine.rollback.steps import Changed, UndoSteps
from checkvalve.engine.send.commit import with_precondition
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.model import Action
from checkvalve.store.base import Conflict, Delete, Expect
from checkvalve.wire.forms import encode_form
from checkvalve.wire.payload import FORM, Payload
from checkvalve.wire.protocols.base import PLAIN

if TYPE_CHECKING:
    from checkvalve.engine.pipeline import Engine

_LOOK_AGAIN = 5.0


class Ending(NamedTuple):
    status: str  # undo (in a plan), undone, irreversible, unknown, changed, too late or failed
    reason: str = ""


def undo_id(call_id: str, number: int) -> str:
    return f"u_{call_id.partition('_')[2]}" + (f"_{number + 1}" if number else "")


class Undoing:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._context = engine.context
        self._ledger = engine.context.ledger
        self._steps = UndoSteps(engine.context, engine.machines)

    async def prepare(self, record: Record) -> tuple[Ending, Note]:
        """Whether an applied call has an undo that can still be tried."""
        if not record.undo_within:
            return Ending("irreversible", self.why_irreversible(record.api, record.action)), Note()
        note = await self._engine.undo_notes.load(record.id)
        begun = await self._ledger.get(undo_id(record.id, 0))
        is_late = self._context.store.now() - record.sent_at > record.undo_within
        if is_late and not (note and begun and begun.state is State.APPLIED):
            reason = f"It could be undone for {rough_duration(record.undo_within)}."
            return Ending("too late", reason), Note()
        if note is None:
            reason = "Its reply was lost, so there is no telling what it left behind."
            return Ending("unknown", reason), Note()
        return Ending(*note.obstacle or ["undo"]), note

    def why_irreversible(self, api: str, action: str | None) -> str:
        actions = self._context.policy.apis[api].actions if api in self._context.policy.apis else {}
        stated = action in actions and actions[action].irreversible
        return stated or "The policy gave no undo for it."

    async def foresee(self, record: Record, note: Note, skip: set[str]) -> Ending:
        """For the plan. `skip` names what the undo of a later call will change first."""
        last = await self._ledger.get(undo_id(record.id, max(0, len(note.requests) - 1)))
        if last and last.state is State.UNKNOWN:
            return _unsettled(last)
        if last and last.state in (State.SENDING, State.APPLIED):
            return Ending("undo", "Its undo has been sent already.")
        try:
            turn = self._turn(record, note, record)
            await self._check(turn, note, await self._sent_so_far(record, note), skip)
        except Changed as changed:
            return Ending("changed", changed.reason)
        except (Refusal, EvaluationError) as error:
            return Ending("undo", f"It could not be checked for changes yet. {error}")
        unchecked = "The policy names no resource for it, so a change since would not be noticed."
        return Ending("undo", "" if note.snapshots or not note.requests else unchecked)

    async def _sent_so_far(self, record: Record, note: Note) -> int:
        names = [undo_id(record.id, number) for number in range(len(note.requests))]
        parts = await self._ledger.get_many(names)
        return sum(bool(part and part.state is State.APPLIED) for part in parts)

    async def undo(self, record: Record, note: Note, by: str) -> Ending:
        for number in range(len(note.requests)):
            if ending := await self._part(record, note, number):
                return ending
        while record.state is State.APPLIED:
            try:
                ops = await self._steps.back(record, note, by)
                ops.append(Delete(keys.undo(record.id)))
                record = await self._ledger.move(record, State.UNDONE, ops, {"by": by})
            except Conflict:
                record = await self._ledger.get(record.id) or record.changed(state=State.UNDONE)
            except Busy as busy:
                if busy.holder.state is State.UNKNOWN:
                    return _behind(busy.holder)
                await self._ledger.next_version(busy.holder, _LOOK_AGAIN)
            except Changed as changed:
                return Ending("changed", changed.reason)
        return Ending("undone")

    async def _part(self, record: Record, note: Note, number: int) -> Ending | None:
        """None once this request has taken effect."""
        name, tried = undo_id(record.id, number), False
        so_far = f" {number} of its {len(note.requests)} requests were sent." if number else ""
        while True:
            part = await self._ledger.get(name)
            if part and part.state in OWNED:
                await self._ledger.next_version(part, _LOOK_AGAIN)
            elif part and part.state is State.APPLIED:
                return None
            elif part and part.state is State.UNKNOWN:
                await self._ledger.surface(part)
                return _unsettled(part, so_far)
            elif part and tried and part.state is not State.ABANDONED:
                is_changed = part.verdict == Verdict.STALE or part.status == 412
                return Ending("changed" if is_changed else "failed", part.reason + so_far)
            else:
                with contextlib.suppress(Conflict):  # another rollback was quicker
                    if ending := await self._attempt(record, note, number, part):
                        return Ending(ending.status, ending.reason + so_far)
                    tried = True

    async def _attempt(
        self, record: Record, note: Note, number: int, earlier: Record | None
    ) -> Ending | None:
        engine, read = self._engine, note.requests[number]
        unclaimed = earlier.version if earlier else None
        part = Record(
            id=undo_id(record.id, number),
            state=State.CLAIMED,
            api=record.api,
            agent=record.agent,
            run=record.run,
            method=read.method,
            url=note.access["base"],
            created_at=self._context.store.now(),
            keep=record.keep,
            action=record.action,
            undoes=record.id,
            owner=new_token(),
            version=unclaimed,
        )
        try:
            part = await self._ledger.update(part)
            if number:  # another rollback may have sent the request before this one
                note.snapshots = (await engine.undo_notes.load(record.id) or note).snapshots
            turn = self._turn(record, note, part)
            await self._lock_and_check(turn, note, number)
            sent, request = await self._commit(turn, note, number)
            await engine.sending.send(sent, request, Nobody())
        except Exception as error:
            if isinstance(error, Conflict) and part.version == unclaimed:
                raise
            ending = _behind(error.holder) if isinstance(error, Busy) else None
            cause = Refusal(Verdict.HELD, ending.reason) if ending else error
            await engine.refusing.withdraw(part, cause, {})
            if isinstance(error, StoreError):
                raise
            return ending
        finally:
            self._ledger.disown(part.owner)
        if number + 1 < len(note.requests):
            await self._look_again(turn, record, note, note.moved_by(number))
        return None

    def _turn(self, record: Record, note: Note, part: Record) -> Turn:
        """It has the call's address and credential, and none of its action's guards."""
        if not (access := note.access):
            api = self._context.policy.apis.get(record.api)
            if not api or not api.upstreams:
                raise Refusal(Verdict.BLOCKED, f"The policy has no API {record.api} any more.")
            request, base = Request("GET", "", "/", Headers()), api.upstreams[0]
        else:
            headers = Headers([*map(tuple, access["headers"]), ("Content-Type", FORM)])
            tokens = encode_form(dict(access["tokens"])).encode()
            request = Request("POST", access["origin"], access["target"], headers, tokens)
            route = find_route(self._context.policy, request)
            api, base = route.api, route.base
            if (api.name, str(base)) != (record.api, access["base"]):
                raise Refusal(Verdict.BLOCKED, "The API's upstream has changed since this call.")
        now, protocol = self._context.store.now(), access.get("protocol")
        call = Call(part.id, now, record.agent, api.name, request, "POST", "", str(base))
        call.run, call.identity = record.run, access.get("identity", "")
        call.operation = Operation(protocol, "", "write", {}) if protocol else None
        payload, policy = Payload(request, self._context.bounds), self._context.policy.hash
        undo = api.actions[record.action].undo if record.action in api.actions else None
        action = Action("", outcome=undo.outcome if undo else api.default_action.outcome)
        call.inputs = {"secret": note.secrets}  # so that no message quotes them
        turn = Turn(
            call, api, action, base, payload, PLAIN, part, Facts(now), policy, [], RunState()
        )
        turn.decision = Decision(Verdict.ALLOWED)
        return turn

    async def _lock_and_check(self, turn: Turn, note: Note, number: int) -> None:
        """Raises Busy for an unknown call only."""
        while True:
            try:
                await self._engine.locks.take(turn, touched(note))
                return await self._check(turn, note, number, set())
            except Busy as busy:
                if busy.holder.state is State.UNKNOWN:
                    raise
                await self._engine.locks.wait_for(turn, busy.holder)
            except Conflict as conflict:
                if conflict.key == keys.call(turn.record.id):
                    raise

    async def _check(self, turn: Turn, note: Note, number: int, skip: set[str]) -> None:
        policy, call_id = self._context.policy, turn.record.undoes or turn.record.id
        for fields in note.machines:
            if machine_name((fields["workflow"], fields["key"])) not in skip:
                await self._steps.machine_left_by(call_id, Machine(**fields))
        refs = [ref for ref in note.at_stake(number) if keys.resource_name(ref) not in skip]
        for ref in refs:
            if ref.api not in policy.apis or ref.resource not in policy.apis[ref.api].resources:
                raise Refusal(
                    Verdict.BLOCKED, f"The policy has no {ref.resource} to check any more."
                )
        turn.facts.fetched = await self._engine.refetch.fetch_all(turn, refs)
        for ref, value in turn.facts.fetched.items():
            if changes := note.snapshots[ref].changes(value, policy.apis[ref.api].masker):
                raise Changed(note.scrub(f"{ref} has changed since: {'; '.join(changes[:10])}."))

    async def _commit(self, turn: Turn, note: Note, number: int) -> tuple[Turn, Request]:
        engine, read, masker = self._engine, note.requests[number], turn.api.masker
        await engine.beliefs.load(turn)
        request, message = await engine.own_reads.as_write(turn, read)
        self._context.exchanges.check_breaker(turn.api, request.origin)
        operation, now = next(iter(message.operations), None), self._context.store.now()
        call = replace(turn.call, request=request, operation=operation, sent_at=now)
        call.method, call.path = request.method, read.path.partition("?")[0]
        data = next((part for part in (read.json, read.form, read.query) if part), {})
        call.inputs = {**call.inputs, "args": note.scrub(data) if isinstance(data, dict) else {}}
        sent = replace(turn, call=call, message=message)
        request, seen = with_precondition(sent, request), sent.seen()
        seen["facts"].pop("secret", None)
        if not self._ledger.lease_holds(turn.record):
            raise held_up()
        sent.record = await self._ledger.move(
            turn.record,
            State.SENDING,
            details={"verdict": Verdict.ALLOWED, "attempt": 1, **seen},
            method=request.method,
            url=request.origin + masker.target(note.scrub(request.target))[:2000],
            operation=str(operation or ""),
            args=masker.mask(call.args),
            marks=touched(note),
            sent_at=now,
            attempts=1,
        )
        if not self._ledger.lease_holds(sent.record):
            raise held_up()
        return sent, request

    async def _look_again(self, turn: Turn, record: Record, note: Note, refs: list[Ref]) -> None:
        """So that the next request does not take this one's effect for someone else's change."""
        part = await self._ledger.get(turn.record.id)
        if not refs or not part or part.state is not State.APPLIED:
            return
        with contextlib.suppress(Refusal, EvaluationError):
            values = await self._engine.refetch.fetch_all(turn, refs)
            note.snapshots |= {ref: note.snapshots[ref].again(values[ref]) for ref in refs}
            put = self._engine.undo_notes.put(record.id, note, record.undo_within)
            with contextlib.suppress(Conflict):
                await self._context.store.commit(
                    [Expect(keys.call(record.id), record.version), put]
                )


def touched(note: Note) -> list[str]:
    """The names of the locks that an undo takes."""
    machines = [machine_name((fields["workflow"], fields["key"])) for fields in note.machines]
    return [*map(keys.resource_name, note.snapshots), *machines]


def _behind(unknown: Record) -> Ending:
    return Ending("unknown", f"Call {unknown.id} wrote to the same thing, with an unknown outcome.")


def _unsettled(part: Record, more: str = "") -> Ending:
    advice = f"Settle {part.id} with `checkvalve queue resolve`, and roll back again."
    return Ending("unknown", f"Its undo may have landed. {part.reason} {advice}{more}")
