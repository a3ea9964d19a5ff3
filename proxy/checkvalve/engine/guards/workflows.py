"""The stored machines of workflows. `decide` picks the steps; a call makes them when it is applied.

A call holds a machine's lock from before it reads it until its outcome is known. So nothing else
moves the machine meanwhile, and an unknown call stops it.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from checkvalve.core.call import Scope
from checkvalve.core.verdicts import Machine, MachineId, Step
from checkvalve.engine.context import Context
from checkvalve.engine.guards.memory import worked_out
from checkvalve.engine.stages import Committed, Guard, Inspection, Judged, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.transaction import Transaction
from checkvalve.eventlog import events
from checkvalve.policy.workflows import Transition, moved
from checkvalve.store.base import Entry, Index, Op


def name_of(machine: Machine) -> str:
    return keys.machine_name((machine.workflow, machine.key))


def decode(ctx: Context, name: str, entry: Entry) -> Machine:
    return ctx.vault.load(keys.machine(name), entry, Machine)


async def load(ctx: Context, wanted: Sequence[MachineId]) -> dict[MachineId, Machine]:
    names, found = list(map(keys.machine_name, wanted)), {}
    entries = await ctx.store.read(list(map(keys.machine, names))) if names else []
    for (title, key), name, entry in zip(wanted, names, entries, strict=True):
        workflow = ctx.policy.workflows[title]
        machine = decode(ctx, name, entry) if entry else workflow.new_machine(key)
        found[title, key] = workflow.as_of(machine, ctx.store.now())
    return found


async def listed(ctx: Context, index: str) -> AsyncIterator[Machine]:
    offset = 0
    while page := await ctx.store.members(index, offset=offset, limit=500):
        offset += len(page)
        entries = await ctx.store.read([keys.machine(name) for name, _ in page])
        for (name, _), entry in zip(page, entries, strict=True):
            if entry:
                yield decode(ctx, name, entry)


def save(ctx: Context, machine: Machine, stored: Machine | None, run: str = "") -> list[Op]:
    """A machine never expires: it would start again from its first state."""
    name, now = name_of(machine), ctx.store.now()
    workflow = ctx.policy.workflows.get(machine.workflow)
    last = {"overdue": True} if machine.overdue else machine.history[-1]
    event = msgspec.convert({**last, "kind": "workflow", "at": now}, events.OperatorEvent)
    event.workflow, event.machine, event.state = machine.workflow, name, machine.state
    event.run, event.policy = run, ctx.policy.hash
    return [
        ctx.vault.put(keys.machine(name), machine),
        *([Index(keys.in_state(machine.workflow, stored.state), name, None)] if stored else ()),
        Index(keys.in_state(machine.workflow, machine.state), name, now),
        Index(keys.STATES, f"{machine.workflow} {machine.state}", 0),
        Index(keys.DEADLINES, name, workflow.due_at(machine) if workflow else None),
        Index(keys.OVERDUE, name, now if machine.overdue else None),
        events.of_operator(event, "" if run else events.WORKFLOWS),
    ]


async def replace_stored(ctx: Context, machine: Machine, run: str = "") -> list[Op]:
    return save(ctx, machine, await ctx.unseal(keys.machine(name_of(machine)), Machine), run)


def _transition(judged: Judged, step: Step) -> Transition:
    return judged.policy.workflows[step.machine[0]].transitions[step.transition]


def _flow(judged: Judged, step: Step, scopes: list[Scope], *, from_reply: bool) -> dict[str, Any]:
    scope = {**scopes[step.reading], "flow": judged.facts.machines[step.machine].flow}
    return worked_out(_transition(judged, step).remember, scope, from_reply=from_reply)


def _check(judged: Judged) -> None:
    """A value that cannot be worked out stops the call."""
    for step in judged.decision.steps:
        _flow(judged, step, judged.decision.scopes, from_reply=False)


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    for step in plan.decision.steps:
        transition, machine = _transition(plan, step), plan.facts.machines[step.machine]
        # A value that only the reply can give must not keep what an earlier visit left.
        flow = {k: v for k, v in machine.flow.items() if k not in transition.remember}
        flow |= _flow(plan, step, plan.decision.scopes, from_reply=False)
        tx.pending.steps.append((replace(machine, flow=flow), transition.target, transition.action))


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    for step in sent.decision.steps:
        result.flows[step.machine] = _flow(sent, step, reply.scopes, from_reply=True)


async def _applied(ctx: Context, tx: Transaction, result: Result) -> None:
    record = tx.record
    for machine, target, action in () if result.withheld else tx.pending.steps:
        machine.flow |= result.flows.get((machine.workflow, machine.key), {})
        cause = {"action": action, "agent": record.agent, "run": record.run, "call": record.id}
        tx.add(*await replace_stored(ctx, moved(machine, target, tx.now, **cause), record.run))


GUARD = Guard(
    lambda policy, api, action, effect: action.workflows,
    check=_check,
    commit=_commit,
    inspect=_inspect,
    applied=_applied,
)
