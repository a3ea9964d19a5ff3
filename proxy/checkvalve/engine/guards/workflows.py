"""The stored machines of workflows.

A call holds a machine's lock from before it reads it until its outcome is known. That is the
reservation: nothing else moves the machine meanwhile, and an unknown call stops it.
"""

import dataclasses
from collections.abc import AsyncIterator, Sequence

from checkvalve.core.ids import digest
from checkvalve.core.spine import Machine, MachineId
from checkvalve.engine.context import Context
from checkvalve.engine.state import keys
from checkvalve.eventlog import events
from checkvalve.store.base import Entry, Index, Op, Put


def machine_name(machine: MachineId) -> str:
    return digest("machine", *machine)[:24]


class Machines:
    def __init__(self, context: Context) -> None:
        self._context = context

    def decode(self, name: str, entry: Entry) -> Machine:
        return Machine(**self._context.vault.open(keys.machine(name), entry.value)[0])

    async def load(self, wanted: Sequence[MachineId]) -> dict[MachineId, Machine]:
        names = list(map(machine_name, wanted))
        entries = await self._context.store.read([keys.machine(name) for name in names])
        found = {}
        for (title, key), name, entry in zip(wanted, names, entries, strict=True):
            workflow = self._context.policy.workflows[title]
            machine = self.decode(name, entry) if entry else workflow.new_machine(key)
            found[title, key] = workflow.as_of(machine, self._context.store.now())
        return found

    async def listed(self, index: str, up_to: float | None = None) -> AsyncIterator[Machine]:
        store, offset = self._context.store, 0
        while page := await store.members(index, up_to=up_to, offset=offset, limit=500):
            offset += len(page)
            entries = await store.read([keys.machine(name) for name, _ in page])
            for (name, _), entry in zip(page, entries, strict=True):
                if entry:
                    yield self.decode(name, entry)

    def save(self, machine: Machine, old_state: str | None, run: str = "") -> list[Op]:
        """A machine never expires: it would start again from its first state."""
        name, now = machine_name((machine.workflow, machine.key)), self._context.store.now()
        workflow = self._context.policy.workflows.get(machine.workflow)
        last = {"overdue": True} if machine.overdue else machine.history[-1]
        event = {"workflow": machine.workflow, "machine": name, "state": machine.state, **last}
        event |= {"run": run, "policy": self._context.policy.hash}
        sealed = self._context.vault.seal(keys.machine(name), dataclasses.asdict(machine))
        ops: list[Op] = [Put(keys.machine(name), sealed)]
        if old_state:
            ops.append(Index(keys.in_state(machine.workflow, old_state), name, None))
        return [
            *ops,
            Index(keys.in_state(machine.workflow, machine.state), name, now),
            Index(keys.STATES, f"{machine.workflow} {machine.state}", 0),
            Index(keys.DEADLINES, name, workflow.due_at(machine) if workflow else None),
            Index(keys.OVERDUE, name, now if machine.overdue else None),
            events.other("workflow", events.around(run) if run else events.WORKFLOWS, now, event),
        ]

    async def stored_state(self, machine: Machine) -> str | None:
        name = machine_name((machine.workflow, machine.key))
        (entry,) = await self._context.store.read([keys.machine(name)])
        return self.decode(name, entry).state if entry else None
