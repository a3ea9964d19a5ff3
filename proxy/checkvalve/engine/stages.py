"""A call at each stage of its way, and the steps in which a guard can take part."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, dataclass_transform

from checkvalve.core.address import BaseUrl
from checkvalve.core.call import Call, Effect, Operation, Scope
from checkvalve.core.errors import StoreError
from checkvalve.core.http import Reply, Request
from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted
from checkvalve.core.verdicts import Belief, Decision, Facts, Finding, MachineId, Ref, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Client
from checkvalve.engine.state import keys
from checkvalve.engine.state.accounts import Account
from checkvalve.engine.state.beliefs import Sight
from checkvalve.engine.state.records import NO_REASON, Record
from checkvalve.engine.state.transaction import Transaction
from checkvalve.eventlog.events import CallEvent, LoggedLink, SummaryUse, Unenforced
from checkvalve.eventlog.facts import write_facts, write_fired
from checkvalve.eventlog.request import write_request
from checkvalve.policy.model import Action, Api, Listing, Policy, Resource
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Entry, Op
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Answer, Message

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def _stage(kind: type[T]) -> type[T]:
    """Frozen for the type checker alone. At run time that makes each field slow to set."""
    return dataclass(kind, kw_only=True)


class Follower(Protocol):
    def wrap(self, ctx: Context, matched: "Matched", record: Record, client: Client) -> Client:
        """Gives the client through which the call's conversation learns of its reply."""


class ResourceView(NamedTuple):
    """A read by the agent that shows it a resource, or with `listing` a list of them."""

    resource: Resource
    listing: Listing | None
    path: dict[str, str]
    params: tuple[str, ...]
    operation: Operation | None


@dataclass(frozen=True, slots=True)
class Repeat(Finding):
    """A reason to hold a call that lies in an earlier one."""

    repeats: str = ""


class Names(NamedTuple):
    """What leads to an equal call, beside the fingerprint. Each is empty where it adds nothing."""

    released: str = ""  # the fingerprint that a released version gives this call
    is_shared: bool = False  # it gives that one to different calls too
    first_round: str = ""  # the fingerprint of the call before the upstream asked its question
    content: str = ""  # equal whatever the credential


@_stage
class Matched:
    """A request that has been read, with the action that the policy has for it."""

    call: Call
    policy: Policy
    api: Api
    base: BaseUrl
    action: Action  # says how the request as a whole is deduplicated and settled
    payload: Payload
    message: Message
    account: Account = field(default_factory=Account)
    names: Names = field(default_factory=Names)
    views: list[ResourceView] = field(default_factory=list)
    guards: tuple["Guard", ...] = ()
    stored: Mapping[str, Entry | None] = field(default_factory=dict)  # at the guards' keys
    outage: StoreError | None = None  # why `stored` is empty; a plain read goes on without it
    problem: Exception | None = None  # it could not be read or matched at all
    is_websocket: bool = False
    is_again: bool = False  # after an approval, or for a resend
    sent_as: Request | None = None  # where an approved call cannot go as it came
    secrets: tuple[str, ...] = ()  # values to mask whose names do not give them away
    # Reads that were started beside the re-fetch, by the guard that will need them.
    ahead: dict[str, asyncio.Task[Any]] = field(default_factory=dict)
    # Under --conversations. An ambiguous call's alternatives are itself, in each one that it fits.
    follower: Follower | None = None
    alternatives: Sequence["Matched"] = ()
    sights: list[Sight] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [self.call, *self.call.other_readings]

    @property
    def actions(self) -> list[Action]:
        """Of each reading."""
        return [self.policy.action(call) for call in self.calls]

    @property
    def is_write(self) -> bool:
        return self.call.effect == "write"

    @property
    def needs_order(self) -> bool:
        """Even as a read, it changes what the next call is judged on."""
        return self.is_write or any(a.workflows or a.binds_run for a in self.actions)

    @property
    def is_streamed(self) -> bool:
        """Its body passes unread."""
        return not isinstance(self.call.request.body, bytes) and not self.payload.is_digested

    @property
    def is_large(self) -> bool:
        return self.payload.is_large

    @property
    def is_protocol_only(self) -> bool:
        """Such as MCP's `initialize`, or the cancelling of a call."""
        if not self.call.operation:
            return False
        return all(call.operation and call.operation.plumbing for call in self.calls)

    @cached_property
    def redactor(self) -> Redactor:
        facts = self.facts if isinstance(self, Judged) else None
        return Redactor(self.policy, self.api.name, self.call, facts, known=self.secrets)

    def answer(self, ctx: Context, reply: Reply, call: Call | None = None) -> Answer:
        """The reply as policies see it. Raises Unreadable."""
        return self.message.answer(reply, ctx.bounds, (call or self.call).operation)

    def as_earlier(self, record: Record) -> "Matched":
        """The same request, under the id of the call that it takes up again. It is enforced."""
        call = replace(self.call, id=record.id, sent_at=record.sent_at or None, shadow=False)
        others = [one.as_earlier(record) for one in self.alternatives]
        return replace(self, call=call, is_again=True, alternatives=others)

    def judged(self, facts: Facts | None = None, **more: Any) -> "Judged":
        own = {name: getattr(self, name) for name in _OF_MATCHED}
        return Judged(**own, facts=facts or Facts(self.call.time), **more)


@_stage
class Judged(Matched):
    """A call with its facts, and with what is to become of it: refused, held, or sent."""

    facts: Facts
    decision: Decision = field(default_factory=lambda: Decision(Verdict.ALLOWED))
    nearby: dict[Ref, Belief] = field(default_factory=dict)  # unnamed, and it may change them
    is_decided: bool = False  # the policy had every fact that it needed
    stop: Exception | None = None
    findings: list[Finding] = field(default_factory=list)  # those that no approval covers
    # In shadow mode: what was judged, the verdict not enforced, and the call that it repeats.
    overruled: "tuple[Judged, Unenforced, str | None] | None" = None

    @property
    def reason_to_hold(self) -> Redacted:
        return Redacted(" ".join({f.id: f.reason for f in self.findings}.values()))

    @property
    def repeats(self) -> str | None:
        """The earlier call that is a reason to hold this one."""
        return next(
            (finding.repeats for finding in self.findings if isinstance(finding, Repeat)), None
        )

    def scope(self) -> Scope:
        return {**self.call.scope(), "state": self.facts.state, "vars": self.decision.vars}

    def describe(self, event: CallEvent, record: Record) -> None:
        """Adds to the event what it takes to explain the decision, and to make it again."""
        event.policy, event.link = self.policy.hash, LoggedLink.of(self.call.link)
        if self.overruled:
            judged, event.shadow, event.repeats = self.overruled
            judged.describe(event, record)
        elif not self.problem:
            call, decision, redactor = self.call, self.decision, self.redactor
            event.facts = write_facts(call, self.facts, decision, redactor)
            event.fired = write_fired(self.policy, call, decision) if decision.fired else []
            if self.is_decided and not (record.approved or record.attempts):
                request = write_request(call, self.payload, self.message, redactor)
                request.began, request.base = self.facts.now, self.base.path
                request.websocket = self.is_websocket
                event.decided, event.facts.request = decision.verdict, request

    def committed(
        self,
        record: Record,
        request: Request,
        is_tracked: bool = True,
        unsaved: list[Op] | None = None,
    ) -> "Committed":
        own = {name: getattr(self, name) for name in _OF_JUDGED}
        return Committed(
            **own, record=record, request=request, is_tracked=is_tracked, unsaved=unsaved or []
        )


@_stage
class Committed(Judged):
    """A call that may be sent. If it is tracked, the store says so already."""

    record: Record
    request: Request  # as it leaves
    is_tracked: bool
    unsaved: list[Op]  # to go with the event of a call that is not tracked


_OF_MATCHED, _OF_JUDGED = ([each.name for each in fields(kind)] for kind in (Matched, Judged))


@dataclass(slots=True)
class Result:
    """How a call ended. Each guard adds what it wants stored with that."""

    state: State
    reason: Redacted = NO_REASON
    status: int = 0
    reply: Reply | None = None  # the upstream's, if it came whole
    checksum: int | None = None  # of the reply's body, if there was one
    awaited: bool = False  # the agent was still connected
    quiet: bool = False  # see `Proof` for this and the next
    continues: bool = False
    task: str = ""  # the upstream has taken it on as this task, which is yet to end
    is_stream: bool = False  # its events were inspected one by one
    is_logged: bool = False  # a call that is not tracked has its event already, or gets another

    withheld: Redacted = NO_REASON  # why the agent does not get the reply
    summary: Reply | None = None  # what it gets in its place
    summary_use: SummaryUse | None = None
    unenforced: Unenforced | None = None
    to_replay: Reply | None = None

    after: Facts = field(default_factory=lambda: Facts(0))  # the resources, as read again
    made: Any = None  # what the call made, where the action has a read-back
    has_noted_model: bool = False  # a stream may name its model in every event
    metered: dict[str, float] = field(default_factory=dict)  # so far, by counter
    charged_once: dict[str, list[Op]] = field(default_factory=dict)  # by counter and `once`
    memory: dict[str, Any] = field(default_factory=dict)  # values that only the reply could give
    flows: dict[MachineId, dict[str, Any]] = field(default_factory=dict)  # likewise
    seen: dict[str, Any] = field(default_factory=dict)  # the beliefs from a read, by key
    moved: dict[str, Any] = field(default_factory=dict)  # those that a write has changed
    trailing: asyncio.Task[dict[str, Any]] | None = None  # gives those, if the reply does not wait
    lingering: list[str] = field(default_factory=list)  # the locks that stay until then
    if_applied: list[Op] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # whatever the outcome

    def describe(self, event: CallEvent) -> None:
        event.status, event.summary = self.status or None, self.summary_use
        event.shadow = event.shadow or self.unenforced
        event.beliefs = [key for key in self.seen if not key.startswith(keys.callers_belief(""))]
        if self.withheld:
            event.verdict, event.reason = Verdict.UNVERIFIED, self.withheld


class Inspection(NamedTuple):
    """A successful reply, or one event of it, as each reading's expressions see it."""

    answers: list[Answer]
    scopes: list[Scope]
    is_partial: bool = False


class Guard(NamedTuple):
    """The steps in which a guard takes part, in the order in which a call meets them."""

    # Asked once for each action and effect. If it says no, such calls never meet the guard.
    applies: Callable[[Policy, Api, Action, Effect], object]
    # Read together with all other guards' keys, into `Matched.stored`.
    keys: Callable[[Matched], list[str]] | None = None
    # Raises a Refusal for a call that must not even be answered from an earlier equal one.
    screen: Callable[[Context, Matched], None] | None = None
    # Pure, and after the policy's rules. Raises a Refusal, or gives reasons to hold the call.
    check: Callable[[Judged], list[Finding] | None] | None = None
    # Adds to the commit that comes before the first send.
    commit: Callable[[Context, Judged, Transaction], Awaitable[None]] | None = None
    # Sees a successful reply before the agent does, and may withhold it.
    inspect: Callable[[Context, Committed, Inspection, Result], None] | None = None
    # Adds to the commit that stores the outcome.
    settle: Callable[[Context, Committed, Result], Awaitable[None]] | None = None
    # The same once a call is applied, also on a person's word. It has only the record to go by.
    applied: Callable[[Context, Transaction, Result], Awaitable[None]] | None = None

    reads_streams: bool = False  # `inspect` can also take a stream's events one by one
    outlasts_shadow: bool = False  # it still runs for a call that only shadow mode lets through
