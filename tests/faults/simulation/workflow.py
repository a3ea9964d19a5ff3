"""Walks the workflow along the upstream's ledger, and compares the store's machines with that."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import LEASE
from tests.faults.simulation.policy import (
    INITIAL,
    LAPSED,
    LAPSES,
    LAPSES_AFTER,
    MAX_VISITS,
    STEPS,
)

OFF_PATH = "only the workflow's steps"
ASTRAY = "a machine is where the ledger says"

RAN_OUT = "a deadline moved a machine"
REVISITED = "a state had its last visit"
SITUATIONS = (*(f"a machine became {step.to}" for step in STEPS.values()), RAN_OUT, REVISITED)


@dataclass
class _Case:
    state: str = INITIAL  # after its last step; a deadline may have passed since
    amount: int | None = None
    calls: list = field(default_factory=list)  # that moved it
    visits: Counter = field(default_factory=Counter)
    lost: bool = False  # a step landed after a person had called it failed


class Workflow:
    def __init__(self, world):
        self._world = world
        self._history = world.history
        self._cases = defaultdict(_Case)  # by source

    def _step_of(self, send):
        return STEPS.get(send.intent.action) if self._world.plan.extras.workflow else None

    def on_send(self, send):
        """Also for one that will never land: it must have been a legal step when it left."""
        step, intent = self._step_of(send), send.intent
        if not step:
            return
        if step.agents and send.attempt.run not in step.agents:
            self._world.fail(OFF_PATH, f"{send.attempt.run} may not {intent.action}")
        self._check(send, step, self._cases[intent.source])

    def before_effect(self, send):
        if not (step := self._step_of(send)):
            return
        case = self._cases[send.intent.source]
        if send.call in case.calls:
            return  # a resend, which the policy says is safe
        case.lost |= self._world.promises.excused(send)
        self._check(send, step, case)
        case.state = step.to
        case.calls.append(send.call)
        case.visits[step.to] += 1
        if step.remembers:
            case.amount = send.intent.amount
        self._world.outcome.met.add(f"a machine became {step.to}")
        if case.visits[step.to] == MAX_VISITS:
            self._world.outcome.met.add(REVISITED)

    def _check(self, send, step, case):
        if case.lost or send.call in case.calls:
            return
        fail, intent = self._world.fail, send.intent
        what = f"{send.attempt.name}'s {intent.action} of {intent.source}"
        states = self._possible_states(case, send)
        if set(states).isdisjoint(step.origins):
            fail(OFF_PATH, f"{what} came when that was {' or '.join(states)}")
        if step.must_match and intent.amount != case.amount:
            fail(OFF_PATH, f"{what} was for {intent.amount}, and {case.amount} was noted")
        if case.visits[step.to] >= MAX_VISITS:
            fail(OFF_PATH, f"{what} made it {step.to} once too often")

    def _possible_states(self, case, send):
        """A deadline starts between a step's commit and the news that it was applied."""
        if case.state != LAPSES:
            return [case.state]
        history, entered_by = self._history, case.calls[-1]
        asked = history.clearances[send.call].asked
        states = []
        if asked <= history.applied.get(entered_by, asked) + LAPSES_AFTER + LEASE:
            states.append(LAPSES)
        if asked >= history.clearances[entered_by].asked + LAPSES_AFTER:
            states.append(LAPSED)
        return states

    def awaits_deadline(self):
        now = self._world.loop.time()
        return any(
            now < self._history.applied.get(case.calls[-1], 0) + LAPSES_AFTER
            for case in self._cases.values()
            if case.state == LAPSES
        )

    def at_end(self):
        store = self._world.store
        names = [key for key in store.keys if key.startswith(keys.machine(""))]
        entries = zip(names, store.backend.query(store.real.read(names)), strict=True)
        stored = [self._world.vault.open(name, entry.value)[0] for name, entry in entries]
        machines = {machine["key"]: machine for machine in stored}
        for source in sorted({*machines, *self._cases}):
            if not self._cases[source].lost:
                self._compare(source, self._cases[source], machines.get(source, {}))

    def _compare(self, source, case, machine):
        state = LAPSED if case.state == LAPSES else case.state
        visits = machine.get("visits", {})
        for what, found, expected in (
            ("state", machine.get("state", INITIAL), state),
            ("amount", machine.get("flow", {}).get("amount"), case.amount),
            (
                "visits",
                {to: visits[to] for to in visits if to not in (INITIAL, LAPSED)},
                +case.visits,
            ),
        ):
            if found != expected:
                self._world.fail(ASTRAY, f"{source} has the {what} {found}, and not {expected}")
        if LAPSED in visits:
            self._world.outcome.met.add(RAN_OUT)
