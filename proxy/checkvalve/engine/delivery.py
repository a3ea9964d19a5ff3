"""The last step: the agent gets the reply, its summary, or word that it was withheld."""

from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.guards.reply_checks import Checked
from checkvalve.engine.send.relay import Relay
from checkvalve.engine.turn import Turn
from checkvalve.wire.dialects import render


async def deliver(
    turn: Turn, relay: Relay, checked: Checked, last_words: bytes | None = None
) -> bool:
    """Says whether the agent now has the result."""
    call_id, message = turn.call.id, turn.message
    if checked.problem:
        refusal = Refusal(Verdict.UNVERIFIED, checked.problem)
        reply = render(refusal, call_id, turn.api.dialect, message)
        await relay.replace_with(reply, Verdict.UNVERIFIED, call_id, message)
        return False
    if checked.summary:
        return await relay.replace_with(checked.summary, Verdict.ALLOWED, call_id, message)
    return await relay.finish(last_words)
