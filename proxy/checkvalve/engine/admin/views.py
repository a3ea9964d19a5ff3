"""What reviewers and operators are shown, under the names that it has in the admin API.

A field with a default is left out of the JSON while it has that value.
"""

from typing import Any

from msgspec import UNSET, UnsetType, field

from checkvalve.core.links import Cause
from checkvalve.engine.holds.decisions import Decision
from checkvalve.eventlog.events import LoggedLink, Shape, Waiver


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
    labels: dict[str, str]  # its run's


class Deadline(Item):
    states: list[str]  # that its entity can be put into


class CallItem(Item):
    api: str
    subject: str
    amount: str
    exact_args: Any  # if a float has rounded one of `args`: with such numbers as text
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


class PastItem(CallItem):
    """An item with its decisions. Its `state`, `verdict` and `reason` say what came of them."""

    why: str  # it was in the queue
    decisions: list[Decision]
    upstream_error: str | None


class Page(Shape):
    items: list[Item]
    offset: int
    total: int  # that match
    open: int  # in the whole queue


class HistoryPage(Shape):
    items: list[PastItem]
    next: str | None


class NotDenied(Shape):
    id: str
    error: str


class Denials(Shape):
    denied: list[CallItem]
    refused: list[NotDenied]


class WaiverView(Waiver):
    used: int
    state: str  # active, pending, expired, used up or revoked
    needs: list[str]  # for each of its action's rules that it cannot lift, whose approval

    @property
    def is_open(self) -> bool:
        return self.state in ("active", "pending")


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


class ValueSeen(Shape):
    """What `came_from` found when the call was judged."""

    value: Any
    sources: list[str]
    came: bool  # from one of them
    seen: str


class Sheet(PastItem):
    """One call in full, with the state as it is now, and what the call would do."""

    now: float
    recent: list[EarlierCall]
    frozen: Any  # the freeze that stops its run
    cannot_approve: str | None = None  # why whoever asks may not
    link: LoggedLink | None = None
    cause: Cause | None = None  # the agent's own words
    origins: list[ValueSeen] = field(default_factory=list)
    # The arguments that have more digits than the rules could see.
    rounded: list[str] = field(default_factory=list)
    plan_error: str = ""  # why there are no `steps` and `limits`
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
    advice: str = ""


class RunView(Shape):
    id: str
    agent: str | None
    last_at: float | None
    calls: int
    writes: int
    model: str | None
    labels: dict[str, str]
    frozen: Any  # the freeze that stops it, which may be an ancestor's
    own_freeze: Any


class RunSheet(RunView):
    frozen_below: list[Any]  # the freezes of its children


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
    total: int  # of the counters, on all pages
    complete: bool  # false while the log is still being read for counters
