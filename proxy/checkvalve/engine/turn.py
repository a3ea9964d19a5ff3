"""One call on its way through the engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from checkvalve.core.address import BaseUrl
from checkvalve.core.call import Call, Operation, Scope
from checkvalve.core.http import Request
from checkvalve.core.verdicts import Decision, Facts, Finding, Ref
from checkvalve.engine.state.records import Record
from checkvalve.eventlog.facts import evidence, masked_url
from checkvalve.policy.model import Action, Api, Listing, Resource
from checkvalve.store.base import Op
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message

if TYPE_CHECKING:
    from checkvalve.engine.guards.freezes import RunState


@dataclass(frozen=True, slots=True)
class Sighting:
    """A read by the agent that shows it a resource, or a list of them."""

    resource: Resource
    listing: Listing | None
    path: dict[str, str]
    params: tuple[str, ...]
    operation: Operation | None


@dataclass(slots=True)
class Turn:
    call: Call
    api: Api
    action: Action
    base: BaseUrl
    payload: Payload
    message: Message
    record: Record
    facts: Facts
    policy_hash: str
    sightings: list[Sighting]
    run: "RunState"
    decision: Decision | None = None
    counts_for_loops: bool = False
    sent_as: Request | None = None  # where an approved call cannot go as it came
    findings: list[Finding] = field(default_factory=list)  # from outside the rules
    keyed_to: str = ""  # the earlier call that has this one's Idempotency-Key
    etags: dict[Ref, str] = field(default_factory=dict)
    wanted_locks: list[str] = field(default_factory=list)
    # Both go with the call's next commit. `claim` only if that commit stores its record.
    counts: list[Op] = field(default_factory=list)
    claim: list[Op] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Only the match says which parts of a path are fields to mask.
        self.record.url = masked_url(self)

    @property
    def calls(self) -> list[Call]:
        return [self.call, *self.call.other_readings]

    @property
    def makes_step(self) -> bool:
        return any(call.action and self.api.actions[call.action].workflows for call in self.calls)

    @property
    def binds_run(self) -> bool:
        return any(call.action and self.api.actions[call.action].binds_run for call in self.calls)

    def unsaved(self) -> list[Op]:
        return [*self.claim, *self.counts]

    def saved(self, record: Record) -> None:
        self.record = record
        self.claim, self.counts = [], []

    def scope(self) -> Scope:
        values = self.decision.vars if self.decision else {}
        return {**self.call.scope(), "state": self.facts.state, "vars": values}

    def seen(self) -> dict[str, Any]:
        """For the log: the policy and the facts behind the decision, with no secret in them."""
        return evidence(self)
