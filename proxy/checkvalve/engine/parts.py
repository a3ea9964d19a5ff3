"""Builds the guards that the pipeline is made of, and connects them."""

from checkvalve.core.http import Bounds
from checkvalve.engine.admin.workflows import WorkflowAdmin
from checkvalve.engine.background import Background
from checkvalve.engine.context import Context
from checkvalve.engine.guards.beliefs import Beliefs
from checkvalve.engine.guards.duplicates import Dedupe
from checkvalve.engine.guards.freezes import RunStates
from checkvalve.engine.guards.limits import Limits
from checkvalve.engine.guards.locks import Locks
from checkvalve.engine.guards.loops import Loops
from checkvalve.engine.guards.reply_checks import Results
from checkvalve.engine.guards.state import Refetch
from checkvalve.engine.guards.undo import UndoNotes
from checkvalve.engine.guards.workflows import Machines
from checkvalve.engine.holds.lifecycle import Holds
from checkvalve.engine.judging import Judging
from checkvalve.engine.ports import Upstream
from checkvalve.engine.reads import Reads
from checkvalve.engine.refusing import Refusing
from checkvalve.engine.request.parse import Intake
from checkvalve.engine.retries.read_back import ReadBack
from checkvalve.engine.send.commit import Committing
from checkvalve.engine.send.forward import Sending
from checkvalve.engine.send.settle import Settling
from checkvalve.engine.state.ledger import Ledger
from checkvalve.engine.state.replies import Replies
from checkvalve.engine.state.runs import Runs
from checkvalve.engine.upstream.exchanges import Exchanges
from checkvalve.engine.upstream.own_requests import OwnReads
from checkvalve.policy.model import Policy
from checkvalve.store.base import Store
from checkvalve.store.vault import Vault


class Parts:
    def __init__(
        self, policy: Policy, store: Store, vault: Vault, upstream: Upstream, bounds: Bounds
    ) -> None:
        exchanges = Exchanges(upstream, bounds.size)
        context = Context(policy, bounds, store, vault, Ledger(store), exchanges, Background())
        replies = self.replies = Replies(context)
        self.context = context
        self.runs = Runs(store)
        self.run_states = RunStates(context)
        self.limits = Limits(context)
        self.loops = Loops(context)
        self.machines = Machines(context)
        self.workflow_admin = WorkflowAdmin(context, self.machines)
        self.intake = Intake(context, self.runs, self.run_states)
        self.dedupe = Dedupe(context, replies)
        self.locks = Locks(context)
        self.own_reads = OwnReads(context)
        self.refetch = Refetch(context, self.own_reads)
        self.beliefs = Beliefs(context, self.refetch)
        self.holds = Holds(context, self.intake)
        self.results = Results(context, self.refetch, self.run_states, self.machines, self.limits)
        self.reads = Reads(
            context, self.beliefs, self.results, self.limits, self.loops, self.run_states
        )
        self.settling = Settling(context, self.beliefs, replies, self.results)
        notes = self.undo_notes = UndoNotes(context, self.refetch)
        self.readback = ReadBack(
            context, self.intake, self.settling, self.own_reads, self.results, notes
        )
        self.committing = Committing(
            context,
            self.intake,
            self.readback,
            self.runs,
            self.run_states,
            self.limits,
            self.results,
            notes,
        )
        self.sending = Sending(
            context, self.settling, self.beliefs, replies, self.results, self.loops, notes
        )
        self.refusing = Refusing(context, self.settling)
        self.judging = Judging(self)
