"""The shapes of events, under their names in JSON, and the tags that they are filed by.

A field that has its default is left out. `Any` stands for the agent's or the upstream's own data,
any part of which may be masked.
"""

import re
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from checkvalve.core import codec
from checkvalve.core.links import Link
from checkvalve.core.origins import Origin
from checkvalve.store.base import ASIDE, FORMAT, Append

OPERATORS = "*"  # the tag of events that are no call's, and that bear on any run
TOKENS = f"{OPERATORS}:tokens"
WORKFLOWS = f"{OPERATORS}:workflows"
WAIVERS = f"{OPERATORS}:waivers"
HOSTS = f"{OPERATORS}:hosts"

UNKNOWN_HOST = "unknown_host"  # the kind of event that says where a call went unguarded

_LARGEST = 256 * 1024
_MOST_RUNS = 50
_FIRST_KINDS = frozenset({"read", "refused", "replayed", "held", "sending", "abandoned", "passed"})
# Only for events from before the field `repeats`.
_REPEATS_IN_WORDS = re.compile(
    r"(?:It repeats|It would now repeat|Its Idempotency-Key was used by) call (c_\w+)"
    r"|Call (c_\w+) (?:ran|was sent) with the same intent"
)


class Shape(Struct, omit_defaults=True):
    """The base of all that is stored or served as JSON."""


class LoggedReading(Shape):
    operation: tuple[str, str, str, str, bool] | None  # Operation's fields, less args and slot
    own_args: bool
    schema: str


class LoggedRequest(Shape):
    """What it takes, beside the URL and the facts, to match a call again."""

    began: float = 0.0
    time: int = 0
    is_write: bool = False
    base: str = ""
    overrides: list[str] = []
    protocols: list[str] = []
    guess: bool = False
    form: bool = False
    schema: str = ""  # a digest of the one that the arguments have passed
    remembered: list[str] = []
    unread: bool = False  # the body streamed past, is too large, or cannot be read
    websocket: bool = False
    scanned: bool = False  # the policy asked for `secrets()`
    readings: list[LoggedReading] = []
    repeated: list[Any] = []  # the paths of fields that were given twice


class OtherReading(Shape):
    operation: str
    action: str | None
    args: Any
    state: Any


class LoggedResource(Shape):
    ref: tuple[str, str, list[str]]
    # The reading and the place in its `state` where the value is; None if it does not exist.
    place: list[Any] | None = msgspec.field(name="in")
    read: str = ""
    watch: list[str] | None = None
    when_held: Any = UNSET
    lacks_etag: bool = False

    def __str__(self) -> str:
        return f"{self.ref[1]}({', '.join(self.ref[2])})"


class LoggedBelief(Shape):
    resource: str
    api: str
    watched: dict[str, Any] | None
    read_at: float
    call: str


class LoggedMachine(Shape):
    workflow: str
    key: str
    state: str
    flow: Any
    visits: dict[str, int]
    remembers: list[str]
    call: str | None  # the one that last moved it


class LoggedShare(Shape):
    limit: str
    counter: str
    per: str
    adds: float | None
    used: float | None
    measure: tuple[str | None, float | None]  # the limit's `sum` and `window`


class LoggedFacts(Shape):
    args: Any = None
    path: Any = None
    query: Any = None
    body: Any = UNSET
    headers: Any = UNSET
    secret_kinds: list[str] | None = None  # what `secrets()` found
    run: Any = None
    state: Any = None
    vars: Any = None
    others: list[OtherReading] = []
    blind_writes: int | None = None
    unapproved_model: str = ""
    resources: list[LoggedResource] = []
    beliefs: list[LoggedBelief] = []
    machines: list[LoggedMachine] = []
    limits: list[LoggedShare] = []
    origins: list[Origin] = []  # what `came_from` found
    request: LoggedRequest | None = None
    omitted_bytes: int = 0  # all else was left out for its size

    @property
    def states(self) -> list[Any]:
        return [self.state or {}, *(other.state for other in self.others)]


class LoggedRule(Shape):
    """A rule, limit or workflow that spoke against the call."""

    name: str
    verdict: str
    reason: str
    source: str
    shadow: bool
    place: str | None


class Unenforced(Shape):
    """The verdict that shadow mode only recorded."""

    verdict: str
    reason: str
    about: str | None = None


class FirstCall(Shape):
    """What the agent knew of a call when it repeated it."""

    open: bool
    delivered_to: str | None = msgspec.field(name="told")  # a run


class SummaryUse(Shape):
    used: bool
    lost: str | None
    name: str = ""


class LoggedLink(Shape):
    """How a call was tied to a proposal. It has none of the conversation's text."""

    by: str
    turn: str | None = None  # the model's call that made the proposal
    slots: list[int] = []  # which of that reply's proposals fit
    proposal: str | None = None  # its id, if there is exactly one
    tool: str | None = None
    among: list[str] = []  # the runs that an ambiguous call fits

    @staticmethod
    def of(link: Link | None) -> "LoggedLink | None":
        if link is None:
            return None
        if not (fit := link.fit):
            return LoggedLink(link.by, among=[fit.run for fit in link.fits[:_MOST_RUNS]])
        made = link.proposal
        named = (made.id[:200], made.name[:200]) if made else (None, None)
        return LoggedLink(link.by, fit.turn, fit.slots, *named)


class CallStep(Shape, kw_only=True):
    """One thing that happened to a call. A trace lists these."""

    kind: str
    at: float
    verdict: str | None = None
    reason: str = ""
    status: int | None = None
    attempt: int | None = None
    about: str | UnsetType | None = UNSET  # the earlier call that answered this one
    repeats: str | UnsetType | None = UNSET  # the earlier call for which it was held or refused
    policy: str | None = None
    shadow: Unenforced | None = None
    first: FirstCall | None = None
    link: LoggedLink | None = None
    summary: SummaryUse | None = None
    reviewer: str | None = None
    note: str | None = None
    by: str | None = None
    findings: dict[str, str] | None = None
    approvers: list[str] = []
    waiver: str | None = None
    outcome: str | None = None  # of a late reply
    model: str | None = None
    limit: str | None = None
    counter: str | None = None
    adds: float | None = None
    limits: list[str] = []  # those that a reply did not say its use of


class CallEvent(CallStep, kw_only=True):
    call: str
    run: str
    agent: str
    api: str
    action: str | None
    method: str
    url: str
    operation: str | None = None
    undoes: str | None = None
    decided: str | None = None  # the policy's own verdict, on the first whole decision
    facts: LoggedFacts | None = None
    fired: list[LoggedRule] = []
    beliefs: list[str] = []  # the keys of those that a read gave
    format: int = 0
    position: str = ""

    @property
    def args(self) -> Any:
        return (self.facts and self.facts.args) or {}

    @property
    def earlier(self) -> str | None:
        """The call that this one repeats, however that ended."""
        return self.about or (self.shadow and self.shadow.about) or self.repeats or None


class Grant(Shape):
    """Whose a token is."""

    id: str
    kind: str
    name: str
    created_at: float
    expires_at: float | None


class Waiver(Shape):
    """An approval in advance. None stands for any agent, run, call or number of uses."""

    id: str
    action: str  # API.ACTION
    agent: str | None
    run: str | None
    when: str | None
    uses: int | None
    author: str
    approvers: list[str]  # only those who gave their own token
    note: str
    created_at: float
    expires_at: float
    revoked_by: str | None


class NotUndone(Shape):
    id: str
    status: str
    reason: str


class OperatorEvent(Shape, kw_only=True):
    """What was done to a run, a workflow, a token or the policy; or a call to an unknown host."""

    kind: str
    at: float
    run: str | None = None
    by: str | None = None
    why: str | None = None
    policy: str | None = None
    previous: str | None = None
    labels: dict[str, str] | None = None
    lifted: list[str] | None = None
    left: list[NotUndone] | None = None
    grant: Grant | None = None
    waiver: Waiver | None = None
    count: int | None = None  # of a call's decisions so far
    workflow: str | None = None
    machine: str | None = None
    state: str | None = None
    origin: str | None = msgspec.field(default=None, name="from")
    to: str | None = None  # a state, or the call that a rollback goes back to
    overdue: bool = False
    action: str | None = None
    agent: str | None = None
    call: str | None = None
    undoes: str | None = None
    host: str | None = None  # with its scheme and port
    verdict: str | None = None
    format: int = 0
    position: str = ""


Event = CallEvent | OperatorEvent


def bookmark(call_id: str) -> str:
    """The key that says where a call's events are: when it began, and in which run."""
    return f"where:{call_id}"


def around(run: str) -> str:
    """The tag of what is done to a run, as opposed to its calls."""
    return OPERATORS if run == OPERATORS else OPERATORS + run


def repeats_of(call_id: str) -> str:
    """The tag that lists the later attempts at a call, in whichever run."""
    return f"{ASIDE}repeats:{call_id}"


def _encode(event: Event) -> bytes:
    event.format, event.at = FORMAT, round(event.at, 6)
    return codec.encode(event)


def of_call(event: CallEvent, began: float = 0.0) -> Append:
    text = _encode(event)
    if len(text) > _LARGEST and event.facts:
        text = _encode(msgspec.structs.replace(event, facts=LoggedFacts(omitted_bytes=len(text))))
    if event.kind not in _FIRST_KINDS:
        return Append(text, event.run)
    return Append(text, event.run, (bookmark(event.call), f"{int(began)} {event.run}".encode()))


def of_operator(event: OperatorEvent, tag: str = "") -> Append:
    return Append(_encode(event), tag or around(event.run or OPERATORS))


def repeat(first: str, by: str, now: float) -> Append:
    return of_operator(OperatorEvent(kind="repeat", at=now, by=by), repeats_of(first))


def from_json(data: dict[str, Any]) -> Event:
    if "method" not in data:
        return msgspec.convert(data, OperatorEvent)
    try:
        event = msgspec.convert(data, CallEvent)
    except msgspec.ValidationError:  # a `redact` name or a cut has met the facts' own fields
        event = msgspec.convert({**data, "facts": {"omitted_bytes": 1}}, CallEvent)
    if event.repeats is UNSET and event.kind in ("held", "refused", "sending"):
        reason = event.shadow.reason if event.shadow else event.reason
        for fired in event.fired:  # a rule's reason may hold the agent's own text
            reason = reason.replace(fired.reason, "")
        if found := _REPEATS_IN_WORDS.match(reason.strip()):
            event.repeats = found[found.lastindex or 0]
    return event
