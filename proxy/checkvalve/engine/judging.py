"""Gathers the facts about a call and its run, and has the policy decide on them."""

import contextlib
from typing import TYPE_CHECKING, NoReturn

from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.verdicts import Decision, Refusal, Verdict
from checkvalve.engine.guards.freezes import lineage
from checkvalve.engine.guards.workflows import machine_name
from checkvalve.engine.request.body import Spooled
from checkvalve.engine.state.rollback_jobs import start_job
from checkvalve.engine.turn import Turn
from checkvalve.policy.decide import decide
from checkvalve.policy.expressions import EvaluationError

if TYPE_CHECKING:
    from checkvalve.engine.parts import Parts


class Judging:
    def __init__(self, parts: "Parts") -> None:
        self._parts = parts
        self._context = parts.context

    async def check_run(self, turn: Turn) -> None:
        """The kill switch, and loops. Plumbing passes, so that MCP calls can be cancelled."""
        call = turn.call
        if all(reading.operation and reading.operation.plumbing for reading in turn.calls):
            return
        if turn.run.outage and (
            call.effect == "write" or turn.action.observes_reply or turn.action.remember
        ):
            raise turn.run.outage
        if turn.run.frozen:
            raise turn.run.frozen
        if call.misfit:
            raise call.misfit
        if isinstance(call.request.body, bytes | Spooled):  # one that streams has no fingerprint
            call.fingerprint = call.fingerprint or self._parts.intake.fingerprint(turn)
            turn.counts_for_loops = True
        if reason := self._parts.loops.why_stopped(turn):
            turn.counts_for_loops = False
            if turn.action.loops and turn.action.loops.then != "block":
                await self._freeze(turn, reason, rolls_back=turn.action.loops.then == "rollback")
            raise Refusal(Verdict.BLOCKED, reason)

    async def _freeze(self, turn: Turn, reason: str, *, rolls_back: bool = False) -> NoReturn:
        run, states = turn.call.run, self._parts.run_states
        if turn.call.shadow:
            raise Refusal(Verdict.FROZEN, reason)
        if rolls_back:
            await self._context.store.commit(
                start_job(self._context, states, run, "policy", reason)
            )
            raise Refusal(Verdict.FROZEN, f"{reason} The run is now frozen, and is rolled back.")
        await self._context.store.commit(states.freeze(run, "policy", reason))
        raise Refusal(Verdict.FROZEN, f"{reason} The run is now frozen.")

    async def judge(self, turn: Turn, *, is_resend: bool = False) -> Decision:
        """lock, re-fetch, decide. Raises the refusal, unless the call is allowed or held."""
        facts, is_write = turn.facts, turn.call.effect == "write"
        facts.machines, facts.used = {}, {}
        takes_turns = is_write or turn.binds_run
        if takes_turns and any(self._context.policy.action(call).remember for call in turn.calls):
            # Otherwise two first calls at once could each bind the run to another value.
            await self._parts.locks.take(turn, [f"memory:{lineage(turn.call.run)[0]}"])
        await self._parts.refetch.load_state(turn, self._parts.locks.take if is_write else None)
        if is_write:
            await self._parts.beliefs.load(turn)
        if takes_turns and (turn.api.reground or (turn.api.reads_run and turn.record.version)):
            turn.run = await self._parts.run_states.load(
                turn.call.run, turn.api
            )  # it may have waited
            if turn.run.outage:
                raise turn.run.outage
            for call in turn.calls:
                call.run_facts = turn.run.facts
        facts.unapproved_model = turn.run.unapproved_model
        facts.blind_writes = 0 if is_resend else turn.run.blind_writes

        decision = turn.decision = decide(self._context.policy, turn.call, facts)
        if decision.needs_more:
            await self._parts.locks.take(turn, map(machine_name, decision.machines))
            facts.machines = await self._parts.machines.load(decision.machines)
            if is_resend:  # it has its share already
                facts.used = {share.counter: -(share.amount or 0) for share in decision.shares}
            else:
                await self._parts.limits.load(turn, decision.shares)
            decision = turn.decision = decide(self._context.policy, turn.call, facts)
        if decision.verdict is Verdict.FROZEN:
            await self._freeze(turn, decision.reason)
        if decision.verdict not in (Verdict.ALLOWED, Verdict.HELD):
            raise Refusal(decision.verdict, decision.reason)
        return decision

    async def look_anyway(self, turn: Turn) -> None:
        """In shadow mode, a write that was stopped early still moves beliefs and needs an undo."""
        assert turn.decision is not None
        scope = turn.decision.scopes[0]
        with contextlib.suppress(Refusal, EvaluationError, Unreadable, StoreError):
            if turn.action.state and not turn.facts.fetched:
                await self._parts.refetch.load_state(turn)
                scope["state"] = turn.facts.state
                await self._parts.beliefs.load(turn)
            for name, expression in turn.action.vars.items():
                scope["vars"][name] = expression.value(scope)
