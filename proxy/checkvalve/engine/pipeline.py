"""The way of a call.

decode, identify, match, schema -> dedupe -> lock -> re-fetch -> decide -> (hold) -> commit
-> send -> settle
"""

import contextlib
from collections.abc import Awaitable, Callable

from checkvalve.core.call import Caller
from checkvalve.core.errors import StoreError, Unreadable
from checkvalve.core.http import Bounds, Request
from checkvalve.core.ids import new_id
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.guards.duplicates import Intent
from checkvalve.engine.guards.locks import Busy
from checkvalve.engine.observing import Handled, Observed, Observer
from checkvalve.engine.parts import Parts
from checkvalve.engine.ports import Client, Upstream
from checkvalve.engine.reentry import Reentry
from checkvalve.engine.refusing import refusal_for
from checkvalve.engine.request.body import Spooled
from checkvalve.engine.request.parse import is_in_shadow
from checkvalve.engine.request.routing import find_route
from checkvalve.engine.retries.repeats import Following
from checkvalve.engine.rollback import runner as rollback
from checkvalve.engine.rollback.runner import Rollback
from checkvalve.engine.send.chaos import Lossy
from checkvalve.engine.send.relay import stamped
from checkvalve.engine.shadow import overrules_repeat, overruling, pass_unjudged
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import is_freeze
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.model import Policy
from checkvalve.store.base import Conflict, Store
from checkvalve.store.vault import Vault
from checkvalve.wire.dialects import render
from checkvalve.wire.protocols.base import PLAIN

_WAITING = (Verdict.HELD, Verdict.UNKNOWN, Verdict.UNAVAILABLE, Verdict.FROZEN)  # no step of a loop


class Engine(Parts):
    def __init__(
        self, policy: Policy, store: Store, vault: Vault, upstream: Upstream, bounds: Bounds
    ) -> None:
        super().__init__(policy, store, vault, upstream, bounds)
        self.reentry = Reentry(self)
        self.following = Following(
            self.context, self.replies, self.readback, self.reentry, self.loops
        )
        self.rollback = Rollback(self)
        self.observers: list[Observer] = []
        self.chores: list[tuple[float, Callable[[], Awaitable[None]]]] = []  # every so many seconds
        self.chores.append((rollback.SWEEP_EVERY, self.rollback.sweep))

    async def handle(
        self, request: Request, caller: Caller, client: Client, *, websocket: bool = False
    ) -> None:
        """Answers one request. Whatever goes wrong before the send ends in a refusal."""
        started, observed = self.context.store.now(), Observed(client)
        try:
            with self.context.one_policy():
                await self._handle(request, caller, observed, websocket)
        finally:
            answer = observed.record, observed.verdict, observed.status
            handled = Handled(request.headers, *answer, started, self.context.store.now())
            for observer in self.observers:
                observer(handled)

    async def _handle(
        self, request: Request, caller: Caller, client: Observed, websocket: bool
    ) -> None:
        call_id, dialect, message = new_id("c"), "generic", PLAIN
        record = turn = payload = None
        try:
            route = find_route(self.context.policy, request)
            dialect = route.api.dialect
            caller.check()
            record = client.record = self.intake.new_record(call_id, request, route, caller)
            self.intake.check_reach(request, route)
            try:
                payload, message = await self.intake.decode(request, route)
                turn = await self.intake.admit(record, request, route, caller, payload, message)
            except (Unreadable, EvaluationError, Refusal, StoreError) as error:
                is_cut_short = payload is None and not isinstance(request.body, bytes | Spooled)
                if websocket or is_cut_short or not is_in_shadow(request, route):
                    raise
                await pass_unjudged(self, route.api, record, request, client, error)
                return
            message = turn.message
            self.sending.note_cancellations(turn)
            turn.counts = self.runs.arrival(turn.call.run)
            with overruling(turn):
                await self.judging.check_run(turn)
            if websocket:
                await self._upgrade(turn, client)
            elif turn.call.effect == "write" or not await self._read(turn, client):
                await self._write(turn, client)
        except Exception as error:
            refusal = refusal_for(error)
            if turn and refusal.verdict not in _WAITING:
                turn.counts += self.loops.note(turn, refusal.verdict)
            if record and refusal.about != call_id and not isinstance(error, StoreError):
                await self.refusing.log(record, turn, refusal)
            elif turn and turn.counts and turn.record.version:
                self.context.background.spawn(self.context.store.commit(turn.counts))
            about = refusal.about or call_id
            reply = render(refusal, about, dialect, message)
            await client.send(stamped(reply, refusal.verdict, about))

    async def _read(self, turn: Turn, client: Client) -> bool:
        """False if the read must be held or wait its turn, which takes the way of a write."""
        while not (turn.makes_step or turn.binds_run):
            with overruling(turn):
                if (
                    not _is_overruled(turn)
                    and (decision := await self.judging.judge(turn)).findings
                ):
                    if not turn.call.shadow:
                        break
                    raise Refusal(Verdict.HELD, decision.reason)
                self.results.check_memory(turn)
            with contextlib.suppress(Conflict):  # another call was quicker to a limit
                await self.reads.forward(turn, client)
                return True
        return False

    async def _write(self, turn: Turn, client: Client) -> None:
        turn.call.fingerprint = turn.call.fingerprint or self.intake.fingerprint(turn)
        turn.record.claims = [] if _is_overruled(turn) else [turn.call.fingerprint]
        if turn.run.chaos and turn.call.effect == "write":
            client = Lossy(self.context, turn, client)
        while True:
            # Before the re-fetch: the first call changed the state, and its retry needs its reply.
            earlier = None
            with overruling(turn):
                earlier = None if _is_overruled(turn) else await self.dedupe.find_earlier(turn)
            if earlier and not overrules_repeat(turn, earlier):
                await self._join(turn, earlier)
                if await self.following.follow(turn, earlier, client):
                    return
                continue
            with contextlib.suppress(Conflict):  # an equal call was stored first
                await self.attempt(turn, client)
                break
        if turn.record.state is State.HELD:
            await self.following.follow_own(turn, client)

    async def attempt(self, turn: Turn, client: Client) -> None:
        """Holds or sends a claimed call. On any other end, its claim and locks are freed."""
        try:
            request = None
            with overruling(turn):
                request = None if _is_overruled(turn) else await self._hold_or_commit(turn)
            if _is_overruled(turn):
                await self.judging.look_anyway(turn)
                request = await self.committing.commit(turn, Intent())
            refusal = await self.sending.send(turn, request, client) if request else None
        except Exception as error:
            if isinstance(error, Conflict) and turn.record.version is None and not is_freeze(error):
                raise
            if isinstance(error, StoreError) and turn.call.shadow:
                sent = turn.api, turn.record, turn.call.request
                await pass_unjudged(self, *sent, client, error)
                return
            raise await self.refusing.withdraw(turn.record, error, turn.seen()) from None
        finally:
            self.context.ledger.disown(turn.record.owner)
        if refusal:
            raise refusal

    async def _hold_or_commit(self, turn: Turn) -> Request | None:
        while True:
            try:
                decision = await self.judging.judge(turn)
                intent = await self.dedupe.check_intents(turn, decision.intents)
                findings = [*decision.findings, *turn.findings, *intent.findings]
                if unapproved := [f for f in findings if f.id not in turn.record.approved]:
                    self._before_holding(turn, " ".join(f.reason for f in unapproved))
                    await self.holds.place(turn, unapproved)
                    return None
                return await self.committing.commit(turn, intent)
            except Busy as busy:
                if busy.holder.state is State.UNKNOWN:
                    self._before_holding(turn, f"The outcome of {busy.holder.id} is not known.")
                    await self.holds.place_behind(turn, busy.holder)
                    return None
                await self.locks.wait_for(turn, busy.holder)
            except Conflict as conflict:
                is_lost = turn.record.version is None or conflict.key == keys.call(turn.call.id)
                if is_lost or is_freeze(conflict):
                    raise
                # Another call was quicker to a lock, an intent or a limit, and we look again.

    def _before_holding(self, turn: Turn, reason: str) -> None:
        if turn.call.shadow:
            raise Refusal(Verdict.HELD, reason)
        # A rollback cancels the holds that it finds, so none may come after its freeze.
        turn.claim += self.run_states.not_frozen(turn.call.run)

    async def _join(self, turn: Turn, earlier: Record) -> None:
        ops, turn.counts = turn.counts, []
        if not turn.keyed_to and not turn.action.repeatable:
            ops += self.dedupe.bind_key(turn, earlier.id)
        with contextlib.suppress(StoreError):  # the earlier call's answer is right all the same
            await self.context.store.commit(ops)

    async def _upgrade(self, turn: Turn, client: Client) -> None:
        turn.call.effect = "read"
        with overruling(turn):
            if turn.call.action is None or turn.makes_step or turn.binds_run:
                reason = "The messages of a WebSocket cannot be checked"
                raise Refusal(Verdict.BLOCKED, f"{reason}, and no action allows this one.")
            if (decision := await self.judging.judge(turn)).findings:
                raise Refusal(Verdict.BLOCKED, f"{decision.reason} A WebSocket cannot be held.")
        await self.reads.upgrade(turn, client)


def _is_overruled(turn: Turn) -> bool:
    return bool(turn.decision and turn.decision.overruled)
