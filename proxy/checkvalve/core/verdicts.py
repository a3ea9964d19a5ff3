"""What Checkvalve says about a call, and the facts that it says it on."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from checkvalve.core.origins import Origins

MachineId = tuple[str, str]  # the workflow's name, and the entity's key


class Verdict(StrEnum):
    ALLOWED = "allowed"
    REPLAYED = "replayed"
    BLOCKED = "blocked"
    DENIED = "denied"
    FROZEN = "frozen"
    INVALID = "invalid"
    MISMATCH = "mismatch"
    STALE = "stale"
    HELD = "held"
    UNAVAILABLE = "unavailable"
    UNKNOWN = "unknown"
    UNVERIFIED = "unverified"


_STATUS = {
    Verdict.BLOCKED: 403,
    Verdict.DENIED: 403,
    Verdict.FROZEN: 403,
    Verdict.INVALID: 400,
    Verdict.MISMATCH: 422,
    Verdict.STALE: 412,
    Verdict.HELD: 428,
    Verdict.UNAVAILABLE: 503,
    Verdict.UNKNOWN: 428,
    Verdict.UNVERIFIED: 424,
}
_WORTH_A_RETRY = (Verdict.HELD, Verdict.UNKNOWN, Verdict.UNAVAILABLE, Verdict.FROZEN)


class Refusal(Exception):
    """An answer of Checkvalve's own, in place of the upstream's reply."""

    def __init__(
        self,
        verdict: Verdict,
        reason: str,
        *,
        status: int | None = None,
        about: str | None = None,
        repeats: str | None = None,
        is_final: bool | None = None,
    ) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.reason = reason
        self.status = status or _STATUS.get(verdict, 200)
        self.headers: dict[str, str] = {}  # of the upstream's, that the agent's client must see
        self.about = about  # the call that this one is answered by, and whose id the agent gets
        self.repeats = repeats  # an earlier call that is the cause, though this one is its own
        # Whether it counts as the call's answer, and so as a step of a loop.
        self.is_final = verdict not in _WORTH_A_RETRY if is_final is None else is_final


@dataclass(frozen=True, slots=True)
class Ref:
    """One resource: `charge("ch_1")` of the API `stripe`."""

    api: str
    resource: str
    params: tuple[str, ...]
    values: tuple[Any, ...] = field(default=(), compare=False)  # the parameters, with their types

    def __str__(self) -> str:
        return f"{self.resource}({', '.join(self.params)})"


@dataclass(frozen=True, slots=True)
class Belief:
    """What a run last saw of a resource."""

    watched: dict[str, Any] | None  # None: it saw that the resource does not exist
    read_at: float
    call: str
    is_borrowed: bool = False  # it was read under a credential that may be another account's


@dataclass(frozen=True, slots=True)
class Finding:
    """One reason to hold a call. An approval covers the ids that the reviewer was shown."""

    id: str
    reason: str
    reviewers: tuple[str, ...] = ()  # who may approve it; anyone if none is named
    approvals: int = 1  # by different people


@dataclass(frozen=True, slots=True)
class Fired:
    """A rule, limit or workflow that spoke against a call."""

    name: str  # `stripe.refund#2`, `limit stripe.daily`, `workflow access`, `unmatched`, `stale`
    verdict: Verdict
    reason: str
    source: str = ""  # a rule's kind and condition
    shadow: bool = False  # a rule that is only recorded


@dataclass(slots=True)
class Machine:
    """One entity's place in a workflow."""

    workflow: str
    key: str
    state: str
    entered_at: float | None = None  # None until it has first moved
    flow: dict[str, Any] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    overdue: bool = False


@dataclass(frozen=True, slots=True)
class Step:
    """The transition that a call makes if it is applied."""

    machine: MachineId
    transition: int  # its place in the workflow's list
    reading: int  # which of the call's readings makes it; 0 is the call itself


@dataclass(slots=True)
class Share:
    """What a call adds to one counter of a limit."""

    counter: str
    limit: str
    per: str
    amount: float | None  # None: the reply will say
    reading: int

    @property
    def finding(self) -> str:
        return f"limit {self.counter}"


@dataclass(slots=True)
class Facts:
    """All that a decision may depend on beside the policy and the call."""

    now: float  # when the agent made the call: the time that a hold takes is not its doing
    state: dict[str, Any] = field(default_factory=dict)
    other_states: list[dict[str, Any]] = field(default_factory=list)  # of the other readings
    fetched: dict[Ref, Any] = field(default_factory=dict)
    beliefs: dict[Ref, Belief] = field(default_factory=dict)
    when_held: dict[Ref, dict[str, Any] | None] = field(default_factory=dict)
    machines: dict[MachineId, Machine] = field(default_factory=dict)
    used: dict[str, float] = field(default_factory=dict)  # of each limit's counter
    blind_writes: int = 0  # by the run, since it last read a resource
    unapproved_model: str = ""
    etags: dict[Ref, str] = field(default_factory=dict)  # empty text for a resource that has none
    origins: Origins | None = None  # if an expression asks where a value came from


@dataclass(slots=True)
class Decision:
    """What the policy says about a call, with all that a send would have to store."""

    verdict: Verdict
    reason: str = ""
    findings: list[Finding] = field(default_factory=list)
    fired: list[Fired] = field(default_factory=list)
    scopes: list[dict[str, Any]] = field(default_factory=list)  # what each reading's rules saw
    shares: list[Share] = field(default_factory=list)
    machines: list[MachineId] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    overruled: dict[str, Any] = field(default_factory=dict)  # always empty; released with the type
    needs_more: bool = False  # the facts lack one of those counters or machines
    intents: list[tuple[str, list[str]]] = field(default_factory=list)  # action, `dedupe.key`

    @property
    def vars(self) -> dict[str, Any]:
        values: dict[str, Any] = self.scopes[0]["vars"] if self.scopes else {}
        return values
