"""What an evaluation did, step by step. `explain` shows it; live traffic keeps none."""

from typing import Any, NamedTuple

from checkvalve.core.call import Call, Scope
from checkvalve.core.verdicts import Fired, Machine, Ref
from checkvalve.policy.rules import Rule
from checkvalve.policy.workflows import Transition


class StateRead(NamedTuple):
    call: Call
    name: str
    refs: list[Ref]
    value: Any


class VarSet(NamedTuple):
    call: Call
    name: str
    scope: Scope  # its `vars` has the value, or a `Failed`


class RuleTried(NamedTuple):
    call: Call
    rule: Rule
    scope: Scope
    fired: Fired | None
    failed: bool
    reached: bool  # not after a rule that blocks


class StepTried(NamedTuple):
    machine: Machine
    transition: Transition
    closed: str  # why it is not open


Trace = list[StateRead | VarSet | RuleTried | StepTried]
