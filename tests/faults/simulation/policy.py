"""The simulated API's policy, and the same facts as plain values for the checks."""

import functools
import json
import math
import re
from dataclasses import dataclass

from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source

ORIGIN = "https://bank.example"
TIMEOUT = 10.0  # longer than a lease, so that a slow reply needs renewals
SETTLE = 5.0
FORBIDDEN = 13
HELD_ABOVE = 50
ACCOUNTS = {"a": "b", "b": "a"}  # each with its partner

_RULES = f"""
      - {{block: args.amount == {FORBIDDEN}, reason: That amount is forbidden.}}
      - {{hold: args.amount > {HELD_ABOVE}, reason: That amount needs a person.}}"""
_COVERED = """
      - {block: args.amount > state.source.balance, reason: Not enough is left.}"""
# By amount alone, so that a read-back can meet another call's effect.
_FOUND = "response.body.filter(e, e.amount == args.amount && e.created >= call.sent_at - 5)"

_TEXT = f"""
version: 1
api: bank
upstream: {ORIGIN}
timeout: {TIMEOUT:g}s
loops: false
breaker: {{failures: 3, cooldown: 4s}}

resources:
  account:
    read: GET /accounts/{{id}}
    watch: [version]
  doc:
    read: GET /docs/{{id}}
    watch: [version]
    precondition: etag

actions:
  note:
    match: POST /note
    rules: {_RULES}
  refund:
    match: POST /refund
    state:
      source: account(args.source)
    rules: {_RULES}{_COVERED}
    dedupe: {{window: 24h, key: [args.ref]}}
    reconcile:
      read: GET /refund?source=${{args.source}}
      found: {_FOUND}
  payout:
    match: POST /payout
    rules: {_RULES}
    reconcile:
      read: GET /payout
      found: {_FOUND}
      settle: {SETTLE:g}s
  setting:
    match: PUT /setting
    rules: {_RULES}
    idempotent: true
  order:
    match: POST /order
    state:
      source: account(args.source)
    rules: {_RULES}{_COVERED}
    upstream_key: Idempotency-Key
  edit:
    match: PUT /docs/{{id}}
    state:
      source: doc(path.id)
    rules: {_RULES}{_COVERED}
  transfer:
    match: POST /transfer
    state:
      source: account(args.source)
      target: account(state.source.partner)
    rules: {_RULES}{_COVERED}
"""

ACTIONS = ("note", "refund", "payout", "setting", "order", "edit", "transfer")


@dataclass(frozen=True)
class Limit:
    name: str
    most: int
    actions: tuple = ACTIONS
    sums: bool = False  # the amounts; otherwise it counts calls
    per_source: bool = False
    window: float = math.inf
    then: str = "block"

    def key_of(self, intent):
        """The total that an intent counts in, or None."""
        if intent.action not in self.actions:
            return None
        return intent.source if self.per_source else ""

    def share_of(self, intent):
        return intent.amount if self.sums else 1

    def as_policy(self):
        entry = {"max": self.most, "then": self.then}
        if self.actions != ACTIONS:
            entry["actions"] = self.actions
        if self.sums:
            entry["sum"] = "args.amount"
        if self.per_source:
            entry["per"] = "args.source"
        if self.window < math.inf:
            entry["window"] = f"{self.window:g}s"
        return entry


@dataclass(frozen=True)
class Step:
    origins: tuple
    to: str
    agents: tuple = ()
    remembers: bool = False  # its amount
    must_match: bool = False  # the remembered amount

    def as_policy(self):
        entry = {"from": self.origins, "to": self.to}
        if self.agents:
            entry["agents"] = self.agents
        if self.remembers:
            entry["remember"] = {"amount": "args.amount"}
        if self.must_match:
            entry["rules"] = [{"require": "args.amount == flow.amount", "reason": "Not as noted."}]
        return entry


# One machine for each source. Between them the steps have a read-back, both kinds of resend,
# and a resource's lock or none.
WORKFLOW, INITIAL, MAX_VISITS = "case", "new", 2
STEPS = {
    "note": Step((INITIAL, "noted", "lapsed", "closed"), "noted", remembers=True),
    "refund": Step(("noted",), "refunded", agents=("agent0", "agent1"), must_match=True),
    "order": Step(("refunded",), "ordered", agents=("agent1", "agent2"), must_match=True),
    "setting": Step(("refunded", "ordered"), "closed"),
}
LAPSES, LAPSES_AFTER, LAPSED = "refunded", 4.0, "lapsed"

_WORKFLOW = {
    "key": "args.source",
    "initial": INITIAL,
    "transitions": [{"action": action, **step.as_policy()} for action, step in STEPS.items()],
    "deadlines": {LAPSES: {"after": f"{LAPSES_AFTER:g}s", "to": LAPSED}},
    "max_visits": MAX_VISITS,
}


@dataclass(frozen=True)
class Extras:
    """The parts of the policy that differ between schedules."""

    limits: tuple = ()
    workflow: bool = False
    release: str = "send"
    protocol: str = ""  # in which the agents make their POSTs: "mcp" or "graphql"
    tokens: str = ""  # how they refresh their credentials: "opaque" or "jwt"


def resources_of(action, source):
    """The paths of what an action writes to; the first one pays."""
    if action == "edit":
        return ("/docs/d",)
    if action == "transfer":
        return (f"/accounts/{source}", f"/accounts/{ACCOUNTS[source]}")
    return (f"/accounts/{source}",) if action in ("refund", "order") else ()


def route_of(action):
    return {"edit": ("PUT", "/docs/d"), "setting": ("PUT", "/setting")}.get(
        action, ("POST", f"/{action}")
    )


@functools.cache
def policy(extras):
    parts = {"holds": {"wait": "3s", "expires": "20s", "release": extras.release}}
    if extras.limits:
        parts["limits"] = {limit.name: limit.as_policy() for limit in extras.limits}
    if extras.workflow:
        parts["workflows"] = {WORKFLOW: _WORKFLOW}
    text = _TEXT + "".join(f"{key}: {json.dumps(value)}\n" for key, value in parts.items())
    if extras.protocol:
        text = re.sub(r"match: POST /(\w+)", rf"match: {extras.protocol} \1", text)
    return load([Source("bank.yaml", text.encode())])
