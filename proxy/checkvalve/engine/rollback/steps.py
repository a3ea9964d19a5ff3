"""Takes back the workflow steps of a call that is undone."""

from dataclasses import replace
from typing import Any

from checkvalve.core.spine import Machine
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.locks import Busy
from checkvalve.engine.guards.undo import Note
from checkvalve.engine.guards.workflows import Machines, machine_name
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.policy.workflows import last_move, moved
from checkvalve.store.base import Expect, Op, version_of


class Changed(Refusal):
    """Someone has moved what a call left behind."""

    def __init__(self, reason: str) -> None:
        super().__init__(Verdict.STALE, reason)


class UndoSteps:
    def __init__(self, context: Context, machines: Machines) -> None:
        self._context = context
        self._machines = machines

    async def machine_left_by(self, call_id: str, before: Machine) -> tuple[Machine, Op]:
        name = machine_name((before.workflow, before.key))
        (entry,) = await self._context.store.read([keys.machine(name)])
        machine = self._machines.decode(name, entry) if entry else before
        if (last := last_move(machine)).get("call") != call_id:
            mover = last.get("call") or last.get("by")
            raise Changed(f"In {before.workflow}, {mover} has since made it {machine.state}.")
        return machine, Expect(keys.machine(name), version_of(entry))

    async def back(self, record: Record, note: Note, by: str) -> list[Op]:
        ops: list[Op] = []
        for fields in note.machines:
            before, now = Machine(**fields), self._context.store.now()
            lock = keys.lock(machine_name((before.workflow, before.key)))
            (taken,) = await self._context.store.read([lock])
            if taken and (holder := await self._context.ledger.get(taken.value.decode())):
                raise Busy(holder)
            try:
                machine, expect = await self.machine_left_by(record.id, before)
            except Changed:
                if note.requests:  # they have been sent, and the newer step stands
                    continue
                raise
            why: dict[str, Any] = {"by": by, "why": "rollback", "undoes": record.id}
            # With its old time of entry, so that an approval does not get a new deadline.
            back = replace(
                moved(machine, before.state, now, **why),
                flow=before.flow,
                visits=before.visits,
                entered_at=before.entered_at or now,
            )
            ops += [expect, Expect(lock, version_of(taken))]
            ops += self._machines.save(back, machine.state, record.run)
        return ops
