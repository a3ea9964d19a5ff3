"""Takes one call back.

Each request of an undo is a write of its own, under an id that follows from the call's. So it has
the same lifecycle as any write, and two rollbacks cannot both send it.
"""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from checkvalve.core.call import Call
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Headers, Request
from checkvalve.core.ids import new_token
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.values import exact_duration
from checkvalve.core.verdicts import Facts, Refusal, Verdict
from checkvalve.engine import pipeline
from checkvalve.engine.context import Context
from checkvalve.engine.guards import beliefs, locks, state, undo, workflows
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.ports import Nobody, NotSent
from checkvalve.engine.refusing import withdraw
from checkvalve.engine.request.routing import find_route
from checkvalve.engine.rollback import steps
from checkvalve.engine.rollback.steps import Changed
from checkvalve.engine.send.commit import start_sending
from checkvalve.engine.stages import Committed, Judged
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.records import Record
from checkvalve.engine.upstream import own_requests
from checkvalve.engine.upstream.exchanges import Breakers
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.model import Action
from checkvalve.store.base import Conflict, Delete, Expect
from checkvalve.wire.credentials import credential
from checkvalve.wire.payload import Payload

_LOOK_AGAIN = 5.0


class UndoResult(NamedTuple):
    """What a rollback reports for one call."""

    status: str  # undo (in a plan), undone, irreversible, unknown, changed, too late or failed
    reason: str = ""


def undo_id(call_id: str, number: int) -> str:
    return f"u_{call_id.partition('_')[2]}" + (f"_{number + 1}" if number else "")


def touched(note: Note) -> list[str]:
    """The names of the locks that an undo takes."""
    return [*map(keys.resource_name, note.refs), *map(workflows.name_of, note.machines)]


def why_irreversible(ctx: Context, api: str, name: str | None) -> str:
    action = ctx.action(api, name)
    return (action and action.irreversible) or "The policy gave no undo for it."


async def prepare(ctx: Context, record: Record) -> tuple[UndoResult, Note]:
    """Whether an applied call has an undo that can still be tried."""
    if not record.undo_within:
        return UndoResult("irreversible", why_irreversible(ctx, record.api, record.action)), Note()
    note = await ctx.unseal(keys.undo(record.id), Note)
    begun = await ctx.ledger.get(undo_id(record.id, 0))
    is_late = ctx.store.now() - record.sent_at > record.undo_within
    if is_late and not (note and begun and begun.state is State.APPLIED):
        reason = f"It could be undone for {exact_duration(record.undo_within)}."
        return UndoResult("too late", reason), Note()
    if note is None:
        reason = "Its reply was lost, so there is no telling what it left behind."
        return UndoResult("unknown", reason), Note()
    return UndoResult(*note.obstacle or ["undo"]), note


@dataclass
class Undoing:
    """The undo of one applied call."""

    ctx: Context
    record: Record
    note: Note

    async def foresee(self, skip: set[str]) -> UndoResult:
        """For the plan. `skip` names what the undo of a later call will change first."""
        note = self.note
        names = [undo_id(self.record.id, number) for number in range(len(note.requests))]
        parts = await self.ctx.ledger.get_many(names)
        if (last := parts[-1] if parts else None) and last.state is State.UNKNOWN:
            return _unsettled(last)
        if last and last.state in (State.SENDING, State.APPLIED):
            return UndoResult("undo", "Its undo has been sent already.")
        try:
            await self._check(
                sum(bool(part and part.state is State.APPLIED) for part in parts), skip
            )
        except Changed as changed:
            return UndoResult("changed", changed.reason)
        except (Refusal, EvaluationError) as error:
            return UndoResult("undo", f"It could not be checked for changes yet. {error}")
        unchecked = "The policy names no resource for it, so a change since would not be noticed."
        return UndoResult("undo", "" if note.snapshots or not note.requests else unchecked)

    async def carry_out(self, by: str) -> UndoResult:
        ledger = self.ctx.ledger
        for number in range(len(self.note.requests)):
            if ending := await self._part(number):
                return ending
        record: Record | None = self.record
        while record and record.state is State.APPLIED:
            tx = ledger.begin(record)
            try:
                mover = await steps.take_back(self.ctx, tx, self.note, by)
            except Changed as changed:
                return UndoResult("changed", changed.reason)
            if mover and mover.state is State.UNKNOWN:
                return _behind(mover)
            if mover:
                await ledger.next_version(mover, _LOOK_AGAIN)
                continue
            tx.add(Delete(keys.undo(record.id)))
            tx.move(State.UNDONE).by = by
            try:
                record = await ledger.commit(tx)
            except Conflict:
                record = await ledger.get(record.id)
        return UndoResult("undone")

    async def _part(self, number: int) -> UndoResult | None:
        """None once this request has taken effect."""
        ledger, tried = self.ctx.ledger, False
        so_far = f" {number} of its {len(self.note.requests)} requests were sent." if number else ""
        while True:
            part = await ledger.get(undo_id(self.record.id, number))
            if part and part.state in OWNED:
                await ledger.next_version(part, _LOOK_AGAIN)
            elif part and part.state is State.APPLIED:
                return None
            elif part and part.state is State.UNKNOWN:
                await ledger.surface(part)
                return _unsettled(part, so_far)
            elif part and tried and part.state is not State.ABANDONED:
                is_changed = part.verdict == Verdict.STALE or part.status == 412
                return UndoResult("changed" if is_changed else "failed", part.reason + so_far)
            else:
                with contextlib.suppress(Conflict):  # another rollback was quicker
                    if ending := await self._attempt(number, part):
                        return UndoResult(ending.status, ending.reason + so_far)
                    tried = True

    async def _attempt(self, number: int, earlier: Record | None) -> UndoResult | None:
        ctx, record, unclaimed = self.ctx, self.record, earlier.version if earlier else None
        part = Record(
            id=undo_id(record.id, number),
            state=State.CLAIMED,
            api=record.api,
            agent=record.agent,
            run=record.run,
            method=self.note.requests[number].method,
            url=self.note.access.base,
            created_at=ctx.store.now(),
            keep=record.keep,
            action=record.action,
            undoes=record.id,
            owner=new_token(),
            version=unclaimed,
        )
        claim = Claim(ctx.ledger, part)
        try:
            await claim.save(claim.begin())
            if number:  # another rollback may have sent the request before this one
                stored = await ctx.unseal(keys.undo(record.id), Note)
                self.note.snapshots = (stored or self.note).snapshots
            await locks.take(ctx, claim, touched(self.note))
            sent = await self._commit(claim, number, await self._check(number))
            if isinstance(failure := await pipeline.send(ctx, sent, Nobody()), NotSent):
                raise failure
        except Exception as error:
            if isinstance(error, Conflict) and claim.record.version == unclaimed:
                raise
            ending = _behind(error.unknown) if isinstance(error, locks.Behind) else None
            cause = Refusal(Verdict.HELD, ending.reason) if ending else error
            await withdraw(ctx, claim.record, cause, secrets=tuple(self.note.secrets))
            if isinstance(error, StoreError):
                raise
            return ending
        finally:
            ctx.ledger.disown(part.owner)
        await self._look_again(part.id, number)
        return None

    def _access(self) -> Access:
        """The call's own address and credential."""
        stored, headers = self.note.access, Headers(self.note.access.headers)
        route = find_route(
            self.ctx.policy, Request("POST", stored.origin, stored.target, headers.copy())
        )
        if (route.api.name, str(route.base)) != (self.record.api, stored.base):
            raise Refusal(Verdict.BLOCKED, "The API's upstream has changed since this call.")
        client = headers, stored.tokens, bool(credential(headers, stored.tokens))
        return Access(route.api, route.base, *client, stored.protocol, stored.target)

    async def _check(self, number: int, skip: Collection[str] = ()) -> Facts:
        """Raises Changed, unless all that this request rests on is as the call left it."""
        ctx, note, facts = self.ctx, self.note, Facts(self.ctx.store.now())
        for machine in note.machines:
            if workflows.name_of(machine) not in skip:
                await steps.left_by(ctx, self.record.id, machine)
        refs = note.refs
        left = {refs[at]: note.snapshots[at][1] for at in note.at_stake(number)}
        left = {
            ref: snapshot for ref, snapshot in left.items() if keys.resource_name(ref) not in skip
        }
        for ref in left:
            if (
                ref.api not in ctx.policy.apis
                or ref.resource not in ctx.policy.apis[ref.api].resources
            ):
                raise Refusal(
                    Verdict.BLOCKED, f"The policy has no {ref.resource} to check any more."
                )
        if note.access.base:
            await state.fetch(ctx, self._access(), left, facts)
        for ref, value in facts.fetched.items():
            if changes := left[ref].changes(value, ctx.policy.apis[ref.api].masker):
                raise Changed(f"{ref} has changed since: {'; '.join(changes[:10])}.")
        return facts

    async def _commit(self, claim: Claim, number: int, facts: Facts) -> Committed:
        """The undo's request is a call of no action, whose only guard is the run's beliefs."""
        ctx, record = self.ctx, self.record
        read, access = self.note.requests[number], self._access()
        api, action = access.api, access.api.actions.get(record.action or "")
        request, message = await own_requests.as_write(ctx, access.to(api), read)
        ctx.local(Breakers).check(api, request.origin)
        who = claim.record.id, ctx.store.now(), record.agent, api.name
        path = read.path.partition("?")[0]
        call = Call(
            *who,
            request,
            request.method,
            path,
            str(access.base),
            record.run,
            identity=self.note.access.identity,
        )
        call.operation, call.sent_at = next(iter(message.operations), None), call.time
        data = next((part for part in (read.json, read.form, read.query) if part), {})
        call.inputs = {"args": data if isinstance(data, dict) else {}}
        plan = Judged(
            call=call,
            policy=ctx.policy,
            api=api,
            base=access.base,
            action=Action(
                "", outcome=(action.undo if action and action.undo else api.default_action).outcome
            ),
            payload=Payload(request, ctx.bounds),
            message=message,
            guards=(beliefs.GUARD,),
            secrets=tuple(self.note.secrets),
            facts=facts,
        )
        await beliefs.load(ctx, plan, facts)
        tx = claim.begin()
        tx.record.method, tx.record.operation = request.method, str(call.operation or "")
        tx.record.url = plan.redactor.url(request.origin + request.target)
        tx.record.resources, tx.record.sent_at = touched(self.note), call.time
        return await start_sending(ctx, plan, claim, tx)

    async def _look_again(self, part_id: str, number: int) -> None:
        """So that the next request does not take this one's effect for someone else's change."""
        ctx, note, record, facts = self.ctx, self.note, self.record, Facts(0)
        moved = note.moved_by(number) if number + 1 < len(note.requests) else []
        if (
            not moved
            or not (part := await ctx.ledger.get(part_id))
            or part.state is not State.APPLIED
        ):
            return
        with contextlib.suppress(Refusal, EvaluationError, Conflict):
            refs = note.refs
            await state.fetch(ctx, self._access(), [refs[at] for at in moved], facts)
            for at in moved:
                fields, snapshot = note.snapshots[at]
                note.snapshots[at] = fields, snapshot.again(facts.fetched[refs[at]])
            put = undo.put(ctx, record.id, note, record.undo_within)
            await ctx.store.commit([Expect(keys.call(record.id), record.version), put])


def _behind(unknown: Record) -> UndoResult:
    return UndoResult(
        "unknown", f"Call {unknown.id} wrote to the same thing, with an unknown outcome."
    )


def _unsettled(part: Record, more: str = "") -> UndoResult:
    advice = f"Settle {part.id} with `checkvalve queue resolve`, and roll back again."
    return UndoResult("unknown", f"Its undo may have landed. {part.reason} {advice}{more}")
