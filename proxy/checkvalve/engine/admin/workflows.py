"""Workflows, as operators see and set them; and their deadlines."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from msgspec.structs import asdict

from checkvalve.core.errors import NotFound, UsageError, WrongState
from checkvalve.core.verdicts import Machine
from checkvalve.engine.admin.items import labels_of
from checkvalve.engine.admin.views import Deadline, Diagram, Item, MachineSheet, MachineView
from checkvalve.engine.context import Context
from checkvalve.engine.guards import workflows as stored_machines
from checkvalve.engine.state import items, keys
from checkvalve.engine.state.ledger import LAST_WRITE_TTL, micros
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.workflows import Workflow, moved
from checkvalve.store.base import Conflict, Expect, Index, Op, Raise, version_of

DEADLINE_PREFIX = "d_"


def _workflow(ctx: Context, name: str) -> Workflow:
    if workflow := ctx.policy.workflows.get(name):
        return workflow
    known = ", ".join(ctx.policy.workflows) or "none"
    raise NotFound(f"there is no workflow {name!r}; the policy has: {known}")


async def _states_in_use(ctx: Context) -> list[tuple[str, str]]:
    named = (
        member.split(" ", 1) for member, _ in await ctx.store.members(keys.STATES, limit=100_000)
    )
    return [
        (w, state)
        for w, state in named
        if await ctx.store.members(keys.in_state(w, state), limit=1)
    ]


async def warnings(ctx: Context) -> list[str]:
    """For a workflow that is gone altogether, no call is judged any more, so none is stuck."""
    return [
        f"the workflow {name} has machines in the state {state}, which the policy no "
        "longer has; their calls are blocked until `checkvalve workflows set`"
        for name, state in await _states_in_use(ctx)
        if (workflow := ctx.policy.workflows.get(name)) and state not in workflow.states
    ]


def _view(ctx: Context, m: Machine) -> MachineView:
    workflow, redactor = ctx.policy.workflows.get(m.workflow), Redactor(ctx.policy)
    m = workflow.as_of(m, ctx.store.now()) if workflow else m
    flow = redactor.fields(m.flow, clip=False, parent="flow")
    in_policy, due_at = (
        (m.state in workflow.states, workflow.due_at(m)) if workflow else (False, None)
    )
    return MachineView(
        m.workflow,
        redactor.key_of(m),
        m.state,
        m.entered_at,
        flow,
        m.visits,
        m.overdue,
        in_policy,
        due_at,
    )


async def machines(ctx: Context) -> list[MachineView]:
    indexes = [keys.in_state(*where) for where in await _states_in_use(ctx)]
    found = [_view(ctx, m) for index in indexes async for m in stored_machines.listed(ctx, index)]
    return sorted(found, key=lambda machine: (machine.workflow, machine.entered_at))


def diagram(ctx: Context, name: str) -> Diagram:
    workflow = _workflow(ctx, name)
    return Diagram(name, workflow.initial, workflow.states, workflow.arrows, ctx.store.now())


async def show(ctx: Context, name: str, key: str) -> MachineSheet:
    outline = diagram(ctx, name)
    machine = (await stored_machines.load(ctx, [(name, key)]))[name, key]
    (lock,) = await ctx.store.read([keys.lock(keys.machine_name((name, key)))])
    fields = asdict(outline) | asdict(_view(ctx, machine))
    fields["key"] = key  # even if it is a secret, the asker knows it
    return MachineSheet(
        **fields, history=machine.history, reserved_by=lock.value.decode() if lock else None
    )


async def _change(
    ctx: Context, name: str, change: Callable[[Machine | None], Machine | None]
) -> None:
    """Raises WrongState while a call has the machine, and Conflict if one was quicker."""
    entry, lock = await ctx.store.read([keys.machine(name), keys.lock(name)])
    if lock:
        raise WrongState(f"call {lock.value.decode()} is moving it; wait, or resolve that call")
    stored = stored_machines.decode(ctx, name, entry) if entry else None
    ops: list[Op] = [Expect(keys.machine(name), version_of(entry)), Expect(keys.lock(name), None)]
    machine = change(stored)
    ops += (
        stored_machines.save(ctx, machine, stored)
        if machine
        else [Index(keys.DEADLINES, name, None)]
    )
    if machine and stored and machine.history[-1:] != stored.history[-1:]:
        # As after another's write, an equal call is now a new step and no retry.
        ops.append(Raise(keys.last_write(name), micros(ctx.store.now()), LAST_WRITE_TTL))
    if any(each and each.overdue for each in (machine, stored)):
        ops.append(items.changed(ctx.store.now(), machine=name))
    await ctx.store.commit(ops)


async def set_state(
    ctx: Context, name: str, key: str, state: str, who: str, why: str
) -> MachineSheet:
    workflow, now = _workflow(ctx, name), ctx.store.now()
    if state not in workflow.states:
        raise UsageError(f"{name} has no state {state!r}; it has: {', '.join(workflow.states)}")

    def change(stored: Machine | None) -> Machine:
        machine = workflow.as_of(stored or workflow.new_machine(key), now)
        # A person has looked, so the count towards `max_visits` starts again.
        return replace(moved(machine, state, now, by=who, why=why), visits={state: 1})

    while True:
        with contextlib.suppress(Conflict):
            await _change(ctx, keys.machine_name((name, key)), change)
            return await show(ctx, name, key)


async def sweep(ctx: Context) -> None:
    """Stores the deadlines that have passed, for the queue. Calls see them without this."""
    now = ctx.store.now()

    def change(stored: Machine | None) -> Machine | None:
        workflow = stored and ctx.policy.workflows.get(stored.workflow)
        if not stored or not workflow or not (stored.history and workflow.due_at(stored)):
            return None
        return workflow.as_of(stored, now)

    for name, _ in await ctx.store.members(keys.DEADLINES, up_to=now):
        try:
            with contextlib.suppress(Conflict):
                await _change(ctx, name, change)
        except WrongState:  # an unknown step stops the deadline too, so it belongs in the queue
            (lock,) = await ctx.store.read([keys.lock(name)])
            if lock and (holder := await ctx.ledger.get(lock.value.decode())):
                await ctx.ledger.surface(holder)


def item_id(machine_name: str) -> str:
    return DEADLINE_PREFIX + machine_name[:16]


async def overdue(ctx: Context) -> list[Item]:
    """As items of the queue. One goes when its machine moves."""
    return await _as_items(ctx, [m async for m in stored_machines.listed(ctx, keys.OVERDUE)])


async def overdue_among(ctx: Context, names: list[str]) -> list[Item]:
    entries = await ctx.store.read(list(map(keys.machine, names))) if names else []
    found = (stored_machines.decode(ctx, n, e) for n, e in zip(names, entries, strict=True) if e)
    return await _as_items(ctx, [machine for machine in found if machine.overdue])


async def overdue_key(ctx: Context, workflow: str, item: str) -> str:
    """The key of an item's entity. The item itself may show it masked."""
    async for m in stored_machines.listed(ctx, keys.OVERDUE):
        if (m.workflow, item_id(stored_machines.name_of(m))) == (workflow, item):
            return m.key
    raise WrongState(f"{item} is not past a deadline of {workflow}; it may have moved on")


async def _as_items(ctx: Context, late: list[Machine]) -> list[Item]:
    labels = await labels_of(ctx, (m.history[-1].get("run") for m in late))
    found: list[Item] = []
    for m in late:
        key, last = Redactor(ctx.policy).key_of(m), m.history[-1]
        workflow = ctx.policy.workflows.get(m.workflow)
        deadline = Deadline(
            id=item_id(stored_machines.name_of(m)),
            kind="deadline",
            state="overdue",
            action=last.get("action"),
            agent=last.get("agent"),
            run=last.get("run"),
            reason=f"In {m.workflow}, {key} has been {m.state} past its deadline.",
            args={"workflow": m.workflow, "key": key, "state": m.state},
            created_at=m.entered_at or 0,
            labels=labels[last.get("run")],
            states=workflow.states if workflow else [],
        )
        found.append(deadline)
    return found
