"""What the store keeps about one write."""

from typing import Any

import msgspec
from msgspec import Struct

from checkvalve.core import codec
from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import QUEUED, State
from checkvalve.core.values import Redacted, compact
from checkvalve.core.verdicts import Machine
from checkvalve.eventlog import events
from checkvalve.eventlog.events import CallEvent
from checkvalve.store.base import FORMAT, Append, Charge, Entry

NO_REASON = Redacted()
KEEP_MARGIN = 600.0  # a value outlives the last moment at which a decision may need it


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Holds no secret: the request and the reply are sealed under keys of their own.

    A released version refuses a field that it does not know, and may share the store with this one
    during an upgrade. So what is new goes under a key of its own.
    """

    id: str
    state: State
    api: str
    agent: str
    run: str
    method: str
    url: str
    created_at: float
    keep: float  # for how long once it is finished
    action: str | None = None
    operation: str = ""  # such as `mcp cancel_booking`
    is_read: bool = False  # a read has a record only if it was held or had to take a lock
    args: dict[str, Any] = {}  # redacted, and only while it is open
    reason: str = ""  # why it is in this state
    verdict: str = ""  # of its refusal; `unverified` if it was applied, and its reply withheld
    due_at: float = 0.0  # when recovery must look at it

    claims: list[str] = []  # fingerprints that lead to this call
    intents: list[str] = []
    locks: list[str] = []
    # What it writes to. Before the send, set only if it has to wait: it is in their queues.
    resources: list[str] = msgspec.field(default_factory=list, name="marks")
    charges: list[Charge] = []  # to give back if it has no effect
    undo_within: float = 0.0  # for how long after `sent_at` it can be undone
    undoes: str = ""  # the call that this one takes back
    owner: str = ""  # a token, new each time that a process takes the call on

    expires_at: float = 0.0  # set once it has been held
    findings: dict[str, str] = {}
    approved: list[str] = []
    reviewers: list[list[str]] = []  # the approver must be in each
    approvals: int = 0  # how many different people the hold needs, if more than one
    approvers: list[str] = []  # those who have approved so far
    behind: str = ""  # the unknown call that it is held for
    on_retry: bool = False  # an approval waits for the agent's next equal call
    reviewer: str = ""
    note: str = ""
    outages: int = 0

    sent_at: float = 0.0  # of the first attempt
    attempts: int = 0
    upstream_key: str = ""
    status: int = 0
    awaited: bool = False  # its own agent was still connected when the reply came
    settled_at: float = 0.0
    unknown_at: float = 0.0
    quiet: bool = False  # unknown, but kept out of the queue until it is in a call's way
    read_back: str = ""  # the index of all open calls that share its read-back
    read_backs: int = 0
    evidence: str = ""

    sealed: list[str] = []  # keys to delete once it is finished
    format: int = 0
    version: str | None = None  # of the entry that this was read from; None if never stored

    @property
    def is_queued(self) -> bool:
        """For a person."""
        return self.state in QUEUED and not (self.quiet and self.state is State.UNKNOWN)

    @property
    def waits_for(self) -> list[str]:
        """The resources in whose queues it has a place."""
        is_waiting = self.state in (State.CLAIMED, State.APPROVED) or (
            self.state is State.HELD and self.behind
        )
        return self.resources if is_waiting else []

    @property
    def failed_unheard(self) -> bool:
        """It was sent after an approval, with no agent there to see it fail."""
        was_answered = bool(self.expires_at and self.status)
        return self.state is State.FAILED and was_answered and not self.awaited

    def event(self, kind: str, now: float, reason: Redacted = NO_REASON) -> CallEvent:
        return CallEvent(
            kind=kind,
            at=now,
            call=self.id,
            run=self.run,
            agent=self.agent,
            api=self.api,
            action=self.action,
            method=self.method,
            url=self.url,
            operation=self.operation or None,
            undoes=self.undoes or None,
            reason=reason,
        )

    def log(self, event: CallEvent) -> Append:
        return events.of_call(event, self.created_at)

    def encode(self) -> bytes:
        fields = {name: value for name, value in codec.plain(self).items() if value}
        fields.pop("version", None)
        fields["format"] = FORMAT
        return compact(fields).encode()

    @staticmethod
    def decode(entry: Entry) -> "Record":
        try:
            record = codec.decode(entry.value, Record)
        except msgspec.ValidationError as error:
            raise StoreError(f"a record was written by a newer version: {error}") from None
        if record.format > FORMAT:
            raise StoreError("a record was written by a newer version of Checkvalve")
        record.version = entry.version
        return record


class Pending(Struct):
    """What follows if a call is applied. Sealed before the send, as a person may resolve it."""

    memory: dict[str, Any] = {}
    steps: list[tuple[Machine, str, str]] = []  # each with its next state, and the action
