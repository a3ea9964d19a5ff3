"""Workflows, as operators see and set them; and their deadlines."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from checkvalve.core.errors import NotFound, UsageError, WrongState
from checkvalve.core.masking import Masker
from checkvalve.core.spine import Machine
from checkvalve.engine.context import Context
from checkvalve.engine.guards.workflows import Machines, machine_name
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import MARK_TTL, micros
from checkvalve.policy.workflows import Workflow, moved
from checkvalve.store.base import Conflict, Expect, Index, Raise, version_of

View = dict[str, Any]

DEADLINE_PREFIX = "d_"


class WorkflowAdmin:
    def __init__(self, context: Context, machines: Machines) -> None:
        self._context = context
        self._machines = machines

    def _workflow(self, name: str) -> Workflow:
        if workflow := self._context.policy.workflows.get(name):
            return workflow
        known = ", ".join(self._context.policy.workflows) or "none"
        raise NotFound(f"there is no workflow {name!r}; the policy has: {known}")

    async def _states_in_use(self) -> list[tuple[str, str]]:
        store, found = self._context.store, []
        for member, _ in await store.members(keys.STATES, limit=100_000):
            workflow, _, state = member.partition(" ")
            if await store.members(keys.in_state(workflow, state), limit=1):
                found.append((workflow, state))
        return found

    def _is_known(self, workflow: str, state: str) -> bool:
        defined = self._context.policy.workflows.get(workflow)
        return defined is not None and state in defined.states

    async def warnings(self) -> list[str]:
        """For a workflow that is gone altogether, no call is judged any more, so none is stuck."""
        return [
            f"the workflow {workflow} has machines in the state {state}, which the policy no "
            "longer has; their calls are blocked until `checkvalve workflows set`"
            for workflow, state in await self._states_in_use()
            if workflow in self._context.policy.workflows and not self._is_known(workflow, state)
        ]

    def _view(self, machine: Machine) -> View:
        workflow = self._context.policy.workflows.get(machine.workflow)
        machine = workflow.as_of(machine, self._context.store.now()) if workflow else machine
        shown = dataclasses.asdict(machine)
        for masker in [Masker(), *(api.masker for api in self._context.policy.apis.values())]:
            shown["flow"] = masker.mask(shown["flow"], clip=False)
        shown["in_policy"] = self._is_known(machine.workflow, machine.state)
        return {**shown, "due_at": workflow and workflow.due_at(machine)}

    async def machines(self) -> list[View]:
        found = []
        for workflow, state in await self._states_in_use():
            async for machine in self._machines.listed(keys.in_state(workflow, state)):
                found.append({k: v for k, v in self._view(machine).items() if k != "history"})
        return sorted(found, key=lambda machine: (machine["workflow"], machine["entered_at"]))

    async def show(self, name: str, key: str | None) -> View:
        workflow = self._workflow(name)
        outline: View = {"workflow": name, "initial": workflow.initial, "states": workflow.states}
        outline |= {"arrows": workflow.arrows, "now": self._context.store.now()}
        if key is None:
            return outline
        machine = (await self._machines.load([(name, key)]))[name, key]
        (lock,) = await self._context.store.read([keys.lock(machine_name((name, key)))])
        return {**outline, **self._view(machine), "reserved_by": lock and lock.value.decode()}

    async def _change(self, name: str, change: Callable[[Machine | None], Machine | None]) -> None:
        """Raises WrongState while a call has the machine, and Conflict if one was quicker."""
        store = self._context.store
        entry, lock = await store.read([keys.machine(name), keys.lock(name)])
        if lock:
            raise WrongState(f"call {lock.value.decode()} is moving it; wait, or resolve that call")
        stored = entry and self._machines.decode(name, entry)
        ops = [Index(keys.DEADLINES, name, None)]
        expects = [Expect(keys.machine(name), version_of(entry)), Expect(keys.lock(name), None)]
        machine = change(stored)
        saves = self._machines.save(machine, stored.state if stored else None) if machine else ops
        if machine and stored and machine.history[-1:] != stored.history[-1:]:
            # As after another's write, an equal call is now a new step and no retry.
            saves = [*saves, Raise(keys.last_write(name), micros(store.now()), MARK_TTL)]
        await store.commit([*expects, *saves])

    async def set(self, name: str, key: str, state: str, who: str, why: str) -> View:
        workflow, now = self._workflow(name), self._context.store.now()
        if state not in workflow.states:
            raise UsageError(f"{name} has no state {state!r}; it has: {', '.join(workflow.states)}")

        def change(stored: Machine | None) -> Machine:
            machine = workflow.as_of(stored or workflow.new_machine(key), now)
            # A person has looked, so the count towards `max_visits` starts again.
            return dataclasses.replace(
                moved(machine, state, now, by=who, why=why), visits={state: 1}
            )

        while True:
            with contextlib.suppress(Conflict):
                await self._change(machine_name((name, key)), change)
                return await self.show(name, key)

    async def sweep(self) -> None:
        """Stores the deadlines that have passed, for the queue. Calls see them without this."""
        store, now = self._context.store, self._context.store.now()

        def change(stored: Machine | None) -> Machine | None:
            workflow = stored and self._context.policy.workflows.get(stored.workflow)
            if not stored or not workflow or not (stored.history and workflow.due_at(stored)):
                return None
            return workflow.as_of(stored, now)

        for name, _ in await store.members(keys.DEADLINES, up_to=now):
            try:
                with contextlib.suppress(Conflict):
                    await self._change(name, change)
            except WrongState:
                await self._surface_holder(name)

    async def _surface_holder(self, name: str) -> None:
        """An unknown step stops the deadline too, so it cannot stay out of the queue."""
        (lock,) = await self._context.store.read([keys.lock(name)])
        if lock and (holder := await self._context.ledger.get(lock.value.decode())):
            await self._context.ledger.surface(holder)

    async def overdue(self) -> list[View]:
        """As items of the queue. One goes when its machine moves."""
        items = []
        async for machine in self._machines.listed(keys.OVERDUE):
            last = machine.history[-1]
            reason = (
                f"In {machine.workflow}, {machine.key} has been {machine.state} past its deadline."
            )
            items.append(
                {
                    "id": DEADLINE_PREFIX + machine_name((machine.workflow, machine.key))[:16],
                    "kind": "deadline",
                    "state": "overdue",
                    "action": last.get("action"),
                    "agent": last.get("agent"),
                    "run": last.get("run"),
                    "reason": reason,
                    "args": {
                        "workflow": machine.workflow,
                        "key": machine.key,
                        "state": machine.state,
                    },
                    "created_at": machine.entered_at,
                }
            )
        return items
