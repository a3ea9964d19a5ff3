"""Shadow mode: every check runs and is recorded, and then the call is sent as it is.

Only a freeze still stops it, as that is a person's switch or another API's enforced policy.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from checkvalve.core.errors import StoreError
from checkvalve.core.http import Request
from checkvalve.core.lifecycle import OWNED, State
from checkvalve.core.verdicts import Decision, Refusal, Verdict
from checkvalve.engine.ports import Broken, Client, NotSent
from checkvalve.engine.refusing import refusal_for
from checkvalve.engine.send.relay import Relay
from checkvalve.engine.state.ledger import is_freeze
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.exchanges import Silent
from checkvalve.eventlog import events
from checkvalve.policy.model import Api
from checkvalve.store.base import Conflict

if TYPE_CHECKING:
    from checkvalve.engine.parts import Parts

_OF_A_REPEAT = {State.UNKNOWN: Verdict.UNKNOWN, State.DENIED: Verdict.DENIED}


def overrule(turn: Turn, verdict: Verdict, reason: str, about: str | None = None) -> None:
    """Notes what would have stopped the call, and leaves nothing that could stop it again."""
    would = {"verdict": verdict, "reason": reason, **({"about": about} if about else {})}
    seen, judged = turn.seen(), turn.decision.scopes if turn.decision else []
    blank = [{**call.scope(), "state": {}, "vars": {}} for call in turn.calls[len(judged) :]]
    turn.decision = Decision(Verdict.ALLOWED, scopes=[*judged, *blank])
    turn.decision.overruled = {**seen, "shadow": would}
    turn.action = replace(turn.action, reconcile=None, upstream_key=None)
    turn.claim = []
    if turn.record.version is None:  # under enforcement, no later call would be its duplicate
        turn.record.claims = []


@contextlib.contextmanager
def overruling(turn: Turn) -> Iterator[None]:
    """In shadow mode, what would stop the call in this block is noted instead."""
    try:
        yield
    except Exception as error:
        is_race = isinstance(error, Conflict) and turn.record.version is None
        if not turn.call.shadow or error is turn.run.frozen or is_freeze(error) or is_race:
            raise
        refusal = refusal_for(error)
        overrule(turn, refusal.verdict, refusal.reason, refusal.about)


def overrules_repeat(turn: Turn, earlier: Record) -> bool:
    """A hold from before shadow mode still stands: its approval would send the call again."""
    if not turn.call.shadow or earlier.state in (State.HELD, State.APPROVED):
        return False
    if turn.action.repeatable and earlier.state in OWNED:
        overrule(turn, Verdict.ALLOWED, f"It would have waited for call {earlier.id}.")
    else:
        verdict = _OF_A_REPEAT.get(earlier.state, Verdict.REPLAYED)
        overrule(turn, verdict, f"It repeats call {earlier.id}.", earlier.id)
    return True


async def pass_unjudged(
    parts: "Parts", api: Api, record: Record, request: Request, client: Client, error: Exception
) -> None:
    """For a request that cannot be read, or recorded. It gets no lifecycle, so no undo either."""
    context, refusal = parts.context, refusal_for(error)
    with contextlib.suppress(StoreError):
        if frozen := (await parts.run_states.load(record.run, api)).frozen:
            raise frozen
    details = {"verdict": Verdict.ALLOWED}
    would = {"shadow": {"verdict": refusal.verdict, "reason": refusal.reason}}
    event = events.append(
        "passed", record, context.store.now(), {**details, **would, "policy": context.policy.hash}
    )
    if not isinstance(error, StoreError):
        with contextlib.suppress(StoreError):
            await context.store.commit([event])
    else:
        context.background.persist_later(lambda: context.store.commit([event]))
    try:
        response = await context.exchanges.start(api, request, breaker=False)
    except NotSent as problem:
        raise refusal_for(problem) from None
    except Broken as problem:
        if isinstance(problem, Silent):
            problem.late.cancel()
        reason = f"No reply from {api.name}: {problem}."
        raise Refusal(Verdict.UNKNOWN, reason, status=502) from None
    relay = Relay(response, client, api.timeout, 0)
    await relay.pump(Verdict.ALLOWED, record.id)
    await relay.finish()
