"""Passes an allowed read on. A plain one needs no store, so it also passes during an outage."""

import math
from typing import Any

from checkvalve.core.http import CALL_HEADER, VERDICT_HEADER
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.delivery import deliver
from checkvalve.engine.guards.beliefs import Beliefs
from checkvalve.engine.guards.freezes import RunStates
from checkvalve.engine.guards.limits import Limits
from checkvalve.engine.guards.loops import Loops
from checkvalve.engine.guards.reply_checks import Checked, Results
from checkvalve.engine.ports import Broken, Client, NotSent, Response
from checkvalve.engine.send.metering import Meter, commit_once
from checkvalve.engine.send.outcomes import answer_name, classify
from checkvalve.engine.send.relay import Relay, watcher_for
from checkvalve.engine.state import keys
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.exchanges import Silent, with_credentials
from checkvalve.eventlog import events
from checkvalve.store.base import Charge, Delete, Op


class Reads:
    def __init__(
        self,
        context: Context,
        beliefs: Beliefs,
        results: Results,
        limits: Limits,
        loops: Loops,
        runs: RunStates,
    ) -> None:
        self._context = context
        self._beliefs = beliefs
        self._results = results
        self._limits = limits
        self._loops = loops
        self._runs = runs

    async def _charge(self, turn: Turn) -> list[Charge]:
        """Raises Conflict if another call was quicker to the last of a limit."""
        if charges := self._limits.charges(turn):
            await self._context.store.commit(charges)
        return charges

    async def _refund(self, turn: Turn, charges: list[Charge]) -> None:
        if charges:
            await commit_once(self._context, turn.call.id, [c.refund() for c in charges])

    async def forward(self, turn: Turn, client: Client) -> None:
        charges = await self._charge(turn)
        try:
            response = await self._context.exchanges.start(
                turn.api,
                turn.call.request,
                lambda: not client.connected,
                breaker=not turn.call.shadow,
            )
        except (NotSent, Broken) as error:
            if isinstance(error, Silent):
                error.late.cancel()
            await self._refund(turn, charges if isinstance(error, NotSent) else [])
            raise _no_reply(turn, str(error)) from None
        await self._refund(turn, charges if 400 <= response.head.status < 500 else [])
        await self._relay(turn, response, client)

    async def _relay(self, turn: Turn, response: Response, client: Client) -> None:
        context, head = self._context, response.head
        is_checked = 200 <= head.status < 300 and self._results.needs_whole(turn, head)
        is_plumbing = turn.call.operation and turn.call.operation.plumbing
        keeps = bool(
            turn.sightings
            or is_checked
            or turn.action.remember
            or (turn.call.operation and not is_plumbing)
        )
        watcher = watcher_for(turn.message, head, is_checked) if keeps else None
        meter = (
            Meter(context, self._results, turn, head)
            if not is_checked and Meter.wanted(turn, head)
            else None
        )
        # An MCP session's stream may rightly be silent for as long as the session lasts.
        timeout = math.inf if is_plumbing else turn.api.timeout
        keep = context.bounds.size if keeps else 0
        relay = Relay(
            response,
            client,
            timeout,
            keep,
            watcher,
            lambda: not client.connected,
            meter.feed if meter else None,
            capped=is_checked and not (turn.action.only_summarises or turn.call.shadow),
        )
        if relay.is_small or (is_checked and not watcher):
            await relay.gather()
        is_live = watcher is not None and not relay.is_small
        checked = await self._check(turn, relay) if is_checked and not is_live else Checked()
        logs_first = not (keeps or relay.whole or relay.is_small or relay.broken)
        if logs_first:  # a stream may never end
            self._later(self._event(turn, head.status, {}))
        await relay.pump(Verdict.ALLOWED, turn.call.id, withhold=bool(checked.problem))
        if relay.can_refuse and not checked.problem:
            raise _no_reply(turn, relay.broken)
        if is_checked and is_live:
            checked = await self._check(turn, relay)
        if meter:
            await meter.close()
        await self._record(turn, relay, checked, client, logged=logs_first)
        await deliver(turn, relay, checked)

    async def _check(self, turn: Turn, relay: Relay) -> Checked:
        """An error that the upstream reports is no result, and passes as it is."""
        if relay.whole and not self._succeeded(turn, relay):
            return Checked()
        return await self._results.check(turn, relay.whole)

    def _succeeded(self, turn: Turn, relay: Relay) -> bool:
        return classify(turn, relay.head, relay.whole, self._context.bounds).state is State.APPLIED

    async def _record(
        self, turn: Turn, relay: Relay, checked: Checked, client: Client, *, logged: bool
    ) -> None:
        """What the agent's next call may depend on is stored before it has the reply's end."""
        assert turn.decision is not None
        ops = list(checked.ops)
        if turn.action.remember and not checked.problem and self._succeeded(turn, relay):
            self._results.remembered(turn, checked, turn.decision.scopes, late=False)
            ops += self._runs.remember(turn.call.run, checked.memory)
        if ops:
            await commit_once(self._context, f"{turn.call.id}:result", ops)
        # A reply that the agent never gets must not count as seen.
        reply = relay.whole if turn.sightings and client.connected and not checked.problem else None
        beliefs = await self._beliefs.from_read(turn, reply) if reply else {}
        details = {**checked.details, "beliefs": list(beliefs)} if beliefs else checked.details
        if checked.problem:
            details |= {"verdict": Verdict.UNVERIFIED, "reason": checked.problem}
        notes = (
            []
            if relay.broken
            else self._loops.note(turn, answer_name(turn, relay, self._context.bounds))
        )
        notes += [] if logged else self._event(turn, relay.head.status, details)
        if beliefs:
            await self._beliefs.save(beliefs, [*notes, Delete(keys.blind_writes(turn.call.run))])
        elif notes:
            self._later(notes)

    async def upgrade(self, turn: Turn, client: Client) -> None:
        stamp = {VERDICT_HEADER: Verdict.ALLOWED.value, CALL_HEADER: turn.call.id}
        await self._context.store.commit([*self._limits.charges(turn), *self._event(turn, 101, {})])
        turn.counts = []
        try:
            await client.relay_websocket(with_credentials(turn.api, turn.call.request), stamp)
        except NotSent as error:
            raise _no_reply(turn, str(error)) from None

    def _later(self, ops: list[Op]) -> None:
        self._context.background.spawn(self._context.store.commit(ops))

    def _event(self, turn: Turn, status: int, more: dict[str, Any]) -> list[Op]:
        seen = (turn.decision and turn.decision.overruled) or turn.seen()
        details = {"verdict": Verdict.ALLOWED, "status": status, **seen, **more}
        return [
            *turn.counts,
            events.append("read", turn.record, self._context.store.now(), details),
        ]


def _no_reply(turn: Turn, cause: str) -> Refusal:
    return Refusal(Verdict.UNAVAILABLE, f"No reply from {turn.api.name}: {cause}.")
