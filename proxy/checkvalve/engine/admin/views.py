"""What reviewers and operators are shown, under the names that it has in the admin API.

A field with a default is left out of the JSON while it has that value.
"""

from typing import Any

from msgspec import UNSET, UnsetType, field

from checkvalve.eventlog.events import Shape


class Item(Shape):
    """A held or unknown call, or a workflow's entity that is past its deadline."""

    id: str
    kind: str  # hold, unknown or deadline
    state: str
    action: str | None
    agent: str | None
    run: str | None
    reason: str
    args: dict[str, Any]
    created_at: float


class CallItem(Item):
    api: str
    operation: str | None
    release: str
    method: str
    url: str
    expires_at: float | None
    sent_at: float | None
    status: int | None
    verdict: str | None
    evidence: str | None
    revision: str
    held_again: bool
    reviewers: list[tuple[str, ...]]
    approvers: list[str]
    needs: str | None
    behind: str | None
    reviewer: str | None
    note: str | None


class EarlierCall(Shape):
    at: float
    call: str
    kind: str
    action: str | None
    operation: str | None
    method: str
    url: str
    verdict: str | None
    status: int | None
    args: Any


class FieldChange(Shape):
    name: str = field(name="field")
    to: Any
    old: Any = field(default=UNSET, name="from")


class ResourceNow(Shape):
    resource: str
    state: Any
    key_fields: dict[str, Any]
    changes: list[str]  # since the call was held
    deletes: bool
    sets: list[FieldChange]


class PlannedStep(Shape):
    workflow: str
    key: str
    origin: str = field(name="from")
    to: str


class PlannedShare(Shape):
    limit: str
    per: str
    max: float
    window: float | None
    used: float
    adds: float | None


class Sheet(CallItem):
    """One call in full, with the state as it is now, and what the call would do."""

    now: float
    recent: list[EarlierCall]
    irreversible: str | UnsetType | None = UNSET
    headers: list[tuple[str, str]] | None = None
    notable_headers: list[tuple[str, str]] | None = None
    body: Any = UNSET
    resources: list[ResourceNow] | None = None
    state_error: str = ""  # why `resources` is empty
    stale_state: Any = UNSET  # and then, the state when it was held
    steps: list[PlannedStep] | None = None
    limits: list[PlannedShare] | None = None


class RunSummary(Shape):
    read: int
    sent: int
    replayed: int
    refused: int
    shadowed: int
    waiting: list[str]


class RunView(Shape):
    id: str
    agent: str | None
    last_at: float | None
    calls: int
    writes: int
    model: str | None
    labels: dict[str, str]
    frozen: Any  # the freeze that stops it, which may be an ancestor's


class BeliefView(Shape):
    api: str
    resource: str
    params: list[str]
    state: Any
    age: float
    call: str


class MachineView(Shape):
    workflow: str
    key: str
    state: str
    entered_at: float | None
    flow: dict[str, Any]
    visits: dict[str, int]
    overdue: bool
    in_policy: bool
    due_at: float | None


class Diagram(Shape):
    workflow: str
    initial: str
    states: list[str]
    arrows: list[tuple[str, str, str]]
    now: float


class MachineSheet(MachineView):
    initial: str
    states: list[str]
    arrows: list[tuple[str, str, str]]
    now: float
    history: list[dict[str, Any]]
    reserved_by: str | None


class CounterView(Shape):
    per: str
    used: float


class Gauge(Shape):
    limit: str
    max: float
    window: float | None
    then: str
    sum: str | None
    per: list[str]
    counters: list[CounterView]
