"""Takes back the workflow steps of a call that is undone."""

from dataclasses import replace

from checkvalve.core.verdicts import Machine, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards import workflows
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.workflows import last_move, moved
from checkvalve.store.base import Expect, version_of


class Changed(Refusal):
    """Someone has moved what a call left behind."""

    def __init__(self, reason: str) -> None:
        super().__init__(Verdict.STALE, reason)


async def left_by(ctx: Context, call_id: str, before: Machine) -> tuple[Machine, Expect]:
    """The machine, if that call's step is still its last."""
    name = workflows.name_of(before)
    (entry,) = await ctx.store.read([keys.machine(name)])
    machine = workflows.decode(ctx, name, entry) if entry else before
    if (last := last_move(machine)).get("call") != call_id:
        mover = last.get("call") or last.get("by")
        raise Changed(f"In {before.workflow}, {mover} has since made it {machine.state}.")
    return machine, Expect(keys.machine(name), version_of(entry))


async def take_back(ctx: Context, tx: Transaction, note: Note, by: str) -> Record | None:
    """Adds the steps back to the transaction, or gives the call that is moving a machine now."""
    for before in note.machines:
        lock = keys.lock(workflows.name_of(before))
        (taken,) = await ctx.store.read([lock])
        if taken and (holder := await ctx.ledger.get(taken.value.decode())):
            return holder
        try:
            machine, as_read = await left_by(ctx, tx.record.id, before)
        except Changed:
            if note.requests:  # they have been sent, and the newer step stands
                continue
            raise
        back = moved(machine, before.state, tx.now, by=by, why="rollback", undoes=tx.record.id)
        # With its old time of entry, so that an approval does not get a new deadline.
        back = replace(
            back, flow=before.flow, visits=before.visits, entered_at=before.entered_at or tx.now
        )
        tx.add(
            as_read,
            Expect(lock, version_of(taken)),
            *workflows.save(ctx, back, machine, tx.record.run),
        )
    return None
