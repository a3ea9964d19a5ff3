"""What the store keeps about one write."""

import json
from dataclasses import dataclass, field
from typing import Any

from checkvalve.core.errors import StoreError
from checkvalve.core.lifecycle import QUEUED, State
from checkvalve.core.values import compact
from checkvalve.store.base import FORMAT, Entry


@dataclass
class Record:
    """Holds no secret: the request and the reply are sealed under keys of their own.

    Every default is falsy, and falsy values are not stored.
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
    is_read: bool = False  # a read has a record only if it was held
    args: dict[str, Any] = field(default_factory=dict)  # masked, and only while it is open
    reason: str = ""  # why it is in this state
    verdict: str = ""  # of its refusal; `unverified` if it was applied, and its reply withheld
    due_at: float = 0.0  # when recovery must look at it

    claims: list[str] = field(default_factory=list)  # fingerprints that lead to this call
    intents: list[str] = field(default_factory=list)
    locks: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)  # the path and resources that it writes to
    charges: list[list[Any]] = field(default_factory=list)  # to give back if it has no effect
    undo_within: float = 0.0  # for how long after `sent_at` it can be undone
    undoes: str = ""  # the call that this one takes back
    owner: str = ""  # a token, new each time that a process takes the call on

    expires_at: float = 0.0  # set once it has been held
    findings: dict[str, str] = field(default_factory=dict)
    approved: list[str] = field(default_factory=list)
    reviewers: list[list[str]] = field(default_factory=list)  # the approver must be in each
    approvals: int = 0  # how many different people the hold needs, if more than one
    approvers: list[str] = field(default_factory=list)  # those who have approved so far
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
    sealed: list[str] = field(default_factory=list)  # keys to delete once it is finished

    version: str | None = None  # of the entry that this was read from; None if never stored

    @property
    def is_queued(self) -> bool:
        return self.state in QUEUED and not (self.quiet and self.state is State.UNKNOWN)

    @property
    def failed_unheard(self) -> bool:
        """It was sent after an approval, with no agent there to see it fail."""
        return (
            self.state is State.FAILED
            and bool(self.expires_at and self.status)
            and not self.awaited
        )

    def changed(self, **changes: Any) -> "Record":
        record = object.__new__(Record)
        record.__dict__ = vars(self) | changes
        return record

    def encode(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value}
        fields.pop("version", None)
        return compact({"format": FORMAT, **fields}).encode()

    @staticmethod
    def decode(entry: Entry) -> "Record":
        fields = json.loads(entry.value)
        if fields.pop("format") > FORMAT:
            raise StoreError("a record was written by a newer version of Checkvalve")
        return Record(**{**fields, "state": State(fields["state"]), "version": entry.version})
