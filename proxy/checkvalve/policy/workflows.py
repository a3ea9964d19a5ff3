"""Workflows: a state machine for each entity, which only the policy's transitions move."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from checkvalve.core.call import Scope
from checkvalve.core.verdicts import Machine, MachineId
from checkvalve.policy.expressions import EvaluationError, Expression, key_text
from checkvalve.policy.rules import Rule

_HISTORY = 100  # steps kept with a machine; the log has them all


@dataclass(frozen=True)
class Transition:
    api: str
    action: str
    route: str  # the request that makes it, as an agent does not see the names of actions
    sources: tuple[str, ...]
    target: str
    key: tuple[Expression, ...]
    agents: tuple[str, ...]
    rules: tuple[Rule, ...]
    remember: dict[str, Expression]

    @cached_property
    def expressions(self) -> list[Expression]:
        in_rules = [expression for rule in self.rules for expression in rule.expressions]
        return [*self.key, *in_rules, *self.remember.values()]

    def __str__(self) -> str:
        return self.action + (f" (by {' or '.join(self.agents)})" if self.agents else "")


@dataclass(frozen=True)
class Deadline:
    after: float
    target: str | None


@dataclass(frozen=True)
class Workflow:
    name: str
    initial: str
    transitions: tuple[Transition, ...]
    deadlines: dict[str, Deadline] = field(default_factory=dict)
    max_visits: int | None = None

    @cached_property
    def arrows(self) -> list[tuple[str, str, str]]:
        """Source, target and label."""
        steps = [(source, t.target, str(t)) for t in self.transitions for source in t.sources]
        timed = [(state, d.target, "deadline") for state, d in self.deadlines.items() if d.target]
        return [*steps, *timed]

    @cached_property
    def states(self) -> list[str]:
        named = [state for source, target, _ in self.arrows for state in (source, target)]
        return list(dict.fromkeys([self.initial, *named]))

    def unreachable(self) -> list[str]:
        reached = {self.initial}
        for _ in self.states:
            reached |= {target for source, target, _ in self.arrows if source in reached}
        return [state for state in self.states if state not in reached]

    def machine_of(self, transition: Transition, scope: Scope) -> MachineId:
        try:
            parts = [key_text(expression, scope) for expression in transition.key]
        except EvaluationError as error:
            raise EvaluationError(
                f"The workflow {self.name} has no key for this call. {error}", error.detail
            ) from None
        return self.name, "/".join(
            part.replace("/", "//") if len(parts) > 1 else part for part in parts
        )

    def new_machine(self, key: str) -> Machine:
        return Machine(self.name, key, self.initial, visits={self.initial: 1})

    def due_at(self, machine: Machine) -> float | None:
        deadline = self.deadlines.get(machine.state)
        if deadline is None or machine.entered_at is None or machine.overdue:
            return None
        return machine.entered_at + deadline.after

    def as_of(self, machine: Machine, now: float) -> Machine:
        """With every deadline that has passed applied, whether or not that has been stored yet."""
        for _ in range(_HISTORY):
            if (due_at := self.due_at(machine)) is None or due_at > now:
                break
            if target := self.deadlines[machine.state].target:
                machine = moved(machine, target, due_at, by="deadline")
            else:
                machine = replace(machine, overdue=True)
        return machine

    def _is_worn_out(self, machine: Machine, state: str) -> bool:
        return self.max_visits is not None and machine.visits.get(state, 0) >= self.max_visits

    def position(self, machine: Machine) -> str:
        """For a refusal: the state, and the steps that are allowed from it."""
        where = f"In the workflow {self.name}, {machine.key[:100]} is {machine.state}"
        if machine.state not in self.states:
            return f"{where}, a state that the policy no longer has; a person must set it."
        steps = [t for t in self.transitions if machine.state in t.sources]
        allowed = [f"{t} at {t.route}" for t in steps if not self._is_worn_out(machine, t.target)]
        return f"{where}. Allowed from there: {'; '.join(dict.fromkeys(allowed)) or 'nothing'}."

    def why_not(self, machine: Machine, transition: Transition, agent: str) -> str:
        """Empty if the transition is open to this agent now."""
        if machine.state not in transition.sources:
            return f"{transition.action} is not allowed now."
        if transition.agents and agent not in transition.agents:
            return f"{transition.action} is not for the agent {agent}."
        if self._is_worn_out(machine, transition.target):
            return f"It has been {transition.target} {self.max_visits} times, the most allowed."
        return ""


def moved(machine: Machine, target: str, at: float, **why: Any) -> Machine:
    entry = {"from": machine.state, "to": target, "at": at, **why}
    return replace(
        machine,
        state=target,
        entered_at=at,
        overdue=False,
        visits={**machine.visits, target: machine.visits.get(target, 0) + 1},
        history=[*machine.history, entry][-_HISTORY:],
    )


def last_move(machine: Machine) -> dict[str, Any]:
    """The newest step or setting that has not been taken back. Deadlines do not count."""
    undone = {entry["undoes"] for entry in machine.history if "undoes" in entry}
    for entry in reversed(machine.history):
        if not ("undoes" in entry or entry.get("call") in undone or entry.get("by") == "deadline"):
            return dict(entry)
    return {}
