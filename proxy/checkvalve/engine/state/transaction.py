"""Collects what one commit changes."""

import copy

from checkvalve.core.lifecycle import LOCKING, OPEN, State, check_transition
from checkvalve.core.values import Redacted
from checkvalve.engine.state.records import NO_REASON, Pending, Record
from checkvalve.eventlog.events import CallEvent
from checkvalve.store.base import Charge, Op, Put


class Transaction:
    """A changed copy of a call's record, and the operations that are stored with it or not at all.

    The copy is shallow, so give a field a new list in place of changing the old one.
    """

    def __init__(self, record: Record, now: float) -> None:
        self.before, self.record, self.now = record, copy.copy(record), now
        self.ops: list[Op] = []
        self.lingering: list[str] = []  # locks that stay for a moment: see `guards.locks`
        self.pending = Pending()
        self.event: CallEvent | None = None

    def add(self, *ops: Op) -> None:
        self.ops += ops

    def charge(self, charge: Charge) -> None:
        """It is given back if the call has no effect."""
        self.record.charges = [*self.record.charges, charge]
        self.ops.append(charge)

    def keep_while_open(self, put: Put) -> None:
        self.record.sealed = sorted({*self.record.sealed, put.key})
        self.ops.append(put)

    def move(self, state: State, reason: Redacted = NO_REASON) -> CallEvent:
        """Makes a transition. Returns its event, for the caller to add to."""
        record = self.record
        check_transition(record.state, state)
        record.state, record.reason, record.due_at = state, reason, 0.0
        if state not in LOCKING:
            record.locks = []
        if state in (State.FAILED, State.APPROVED):
            self.ops += (charge.refund() for charge in record.charges)
            record.charges = []
        if state not in OPEN:
            record.settled_at, record.args = self.now, {}
        event = record.event(state, self.now, reason)
        self.event = None if state is State.CLAIMED else event
        return event
