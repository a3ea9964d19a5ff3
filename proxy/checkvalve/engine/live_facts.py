"""The facts of a live call, from the upstream and the store. Each is locked before it is read."""

from collections.abc import Sequence
from typing import Any

from checkvalve.core.verdicts import Decision, Facts, Finding, Ref
from checkvalve.engine.context import Context
from checkvalve.engine.conversations import origins
from checkvalve.engine.guards import (
    beliefs,
    duplicates,
    limits,
    locks,
    models,
    read_back,
    reground,
    state,
    workflows,
)
from checkvalve.engine.request.parse import read_stored
from checkvalve.engine.stages import Matched
from checkvalve.engine.state.claims import Claim
from checkvalve.engine.state.keys import machine_name, resource_name
from checkvalve.engine.state.runs import lineage, run_facts
from checkvalve.engine.upstream.own_requests import Access


class LiveFacts:
    """A `FactSource`. A resend has been counted once already, so it is judged without its share."""

    def __init__(self, ctx: Context, matched: Matched, claim: Claim) -> None:
        self._ctx, self._matched, self._claim = ctx, matched, claim
        now = ctx.store.now() if claim.is_resend else claim.record.created_at
        self.facts = Facts(now, when_held=claim.when_held)

    async def begin(self) -> None:
        """Takes at once all locks that are known by now, so that the call is in every queue."""
        matched, names = self._matched, []
        if (
            self._claim.is_tracked
            and matched.needs_order
            and any(a.remember for a in matched.actions)
        ):
            # Otherwise two first calls at once could each bind the run to another value.
            names.append(f"memory:{matched.call.memory_from or lineage(matched.call.run)[0]}")
        names += map(resource_name, state.named_outright(matched) if matched.is_write else ())
        if names:
            await locks.take(self._ctx, self._claim, names)

    async def resources(self, entry: str, refs: Sequence[Ref | None], is_list: bool) -> list[Any]:
        """Also reads all else that can be named by now, side by side."""
        if new := [ref for ref in refs if ref and ref not in self.facts.fetched]:
            others, is_last = state.named_by_now(self._matched, self.facts)
            new += (ref for ref in others if ref not in self.facts.fetched)
            if self._matched.is_write:
                await locks.take(self._ctx, self._claim, map(resource_name, new))
                if is_last and not self._claim.is_resend:
                    read_back.ask_ahead(self._ctx, self._matched)
            await state.fetch(self._ctx, Access.of(self._matched), new, self.facts)
        return [ref and self.facts.fetched[ref] for ref in refs]

    async def run(self) -> None:
        ctx, matched, run = self._ctx, self._matched, self._matched.call.run
        stored, api = matched.stored, matched.api
        if matched.is_write and self.facts.fetched:
            await beliefs.load(ctx, matched, self.facts)
        may_have_waited = self._claim.record.version or self._claim.lost_a_race
        if may_have_waited and matched.needs_order and (api.reground or api.reads_run):
            stored = await read_stored(ctx, matched)
            if api.reads_run:
                known = await run_facts(
                    ctx.store, ctx.vault, run, matched.policy.remembered, matched.call.memory_from
                )
                for call in matched.calls:
                    call.run_facts = known
        self.facts.origins = await origins.tracer(ctx, matched)
        self.facts.unapproved_model = models.unapproved(matched, stored)
        self.facts.blind_writes = 0 if self._claim.is_resend else reground.blind_writes(stored, run)

    async def counters_and_machines(self, decision: Decision) -> None:
        if decision.machines and self._claim.is_tracked:
            await locks.take(self._ctx, self._claim, map(machine_name, decision.machines))
        self.facts.machines = await workflows.load(self._ctx, decision.machines)
        for share in decision.shares:
            is_counted = self._claim.is_resend
            total = -(share.amount or 0) if is_counted else await limits.total(self._ctx, share)
            self.facts.used[share.counter] = total

    async def repeats(self, decision: Decision) -> list[Finding]:
        claim = self._claim
        if claim.is_resend:
            return []
        same_intent = await duplicates.same_intent(self._ctx, self._matched, claim, decision)
        return [*filter(None, [claim.repeat]), *claim.doubts, *same_intent]
