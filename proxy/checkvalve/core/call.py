"""A call, once it has been decoded, identified and matched."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import asdict

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Request
from checkvalve.core.links import Link

Effect = Literal["read", "write"]
Scope = dict[str, Any]

DEFAULT_AGENT = "default"
NAME_RULE = "1 to 128 letters, digits and . _ - @ /"
_NAME = re.compile(r"[\w.@/-]{1,128}")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who a request says it comes from."""

    agent: str = DEFAULT_AGENT
    run: str | None = None
    address: str = ""
    request: str = ""  # the shim's name for the request that the agent's server is working on
    is_derived: bool = False  # the run is a child that a header has made
    link: Link | None = None  # of a proposal, for which Checkvalve itself is the caller

    def check(self) -> None:
        for kind, name in (("agent", self.agent), ("run", self.run)):
            if name is not None and not _NAME.fullmatch(name):
                raise Unreadable(f"The {kind}'s name must be {NAME_RULE}")


@dataclass(frozen=True, slots=True)
class Operation:
    """One thing that a request asks for in a protocol on top of HTTP, such as one tool call."""

    protocol: str
    name: str  # what a policy matches; empty if it cannot name this
    effect: Effect
    args: dict[str, Any] | None  # None: the request's own query and body
    slot: Any = None  # where its part of the reply is
    label: str = ""  # for people, where there is no name
    plumbing: bool = False  # the protocol cannot work without it, as with MCP's `initialize`

    def __str__(self) -> str:
        return (self.label or f"{self.protocol} {self.name}")[:200]


@dataclass(slots=True)
class Call:
    """One reading of a request: who asks for what, under which action."""

    id: str
    time: float
    agent: str
    api: str
    request: Request
    method: str  # the one that the policy was matched with, which may be an override
    path: str  # in plain spelling, below the API's base URL
    base: str  # the base URL that it goes to
    run: str = ""
    identity: str = ""  # a keyed digest, never the credential
    action: str | None = None
    effect: Effect = "write"
    operation: Operation | None = None
    needs_no_action: bool = False  # a resource's read, or part of the protocol itself
    inputs: Scope = field(default_factory=dict)  # args, path, query, body, headers
    run_facts: Scope = field(default_factory=dict)
    shadow: bool = False  # its verdict is recorded, and not enforced
    misfit: Exception | None = None  # how it breaks its action's schema
    fingerprint: str = ""
    sent_at: float | None = None
    # The request's other operations, and other ways to read it. The strictest verdict covers all.
    other_readings: list["Call"] = field(default_factory=list)
    memory_from: str = ""  # of a derived run: the topmost run whose memory it sees
    link: Link | None = None  # to the conversations that may have caused it

    @property
    def args(self) -> dict[str, Any]:
        args: dict[str, Any] = self.inputs.get("args", {})
        return args

    def scope(self) -> Scope:
        """The names that every expression sees."""
        proposal = self.link and self.link.proposal
        return {
            **self.inputs,
            "call": {
                "id": self.id,
                "agent": self.agent,
                "method": self.method,
                "path": self.path,
                "action": self.action,
                "operation": self.operation.name if self.operation else None,
                "time": int(self.time),
                "sent_at": None if self.sent_at is None else int(self.sent_at),
                "proposal": asdict(proposal) if proposal else None,
            },
            "run": {"id": self.run, "root": self.run.partition(".")[0], **self.run_facts},
        }
