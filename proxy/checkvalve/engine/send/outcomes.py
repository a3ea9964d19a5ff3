"""What a reply proves about a write."""

import contextlib
import zlib
from dataclasses import replace

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Bounds, Reply
from checkvalve.core.ids import digest
from checkvalve.core.lifecycle import State
from checkvalve.engine.send.relay import Relay
from checkvalve.engine.turn import Turn
from checkvalve.policy.expressions import EvaluationError
from checkvalve.wire.credentials import key_headers
from checkvalve.wire.protocols.base import Answer, Proof


def classify(turn: Turn, head: Reply, whole: Reply | None, bounds: Bounds) -> Proof:
    """The outcome, with the reason as its detail if it is not applied."""
    answered = f"{turn.api.name} answered {head.status}"
    try:
        proof = turn.message.proof(head, whole, bounds)
        state = _by_policy(turn, proof.state, head, whole, bounds)
    except (EvaluationError, Unreadable) as error:
        state = State.FAILED if turn.call.effect == "read" else State.UNKNOWN
        return Proof(state, _scrubbed(turn, f"{answered}. {error}"))
    if state is State.APPLIED:
        return Proof(state)
    if turn.call.effect == "read":  # it has no effect that could be unknown
        state = State.FAILED
    reason = f"{answered}: {proof.detail}." if proof.detail else f"{answered}."
    return replace(proof, state=state, detail=_scrubbed(turn, reason))


def _scrubbed(turn: Turn, text: str) -> str:
    """An upstream's error may quote the request, credential and all."""
    given = [value for _, value in key_headers(turn.call.request.headers)]
    tokens = [
        value.split()[-1] for value in (*given, *(turn.api.credentials or {}).values()) if value
    ]
    return str(turn.api.masker.scrub(text, [turn.call.inputs, {"token": tokens}]))


def _by_policy(
    turn: Turn, default: State, head: Reply, whole: Reply | None, bounds: Bounds
) -> State:
    outcome = turn.action.outcome
    if not outcome.expressions or turn.call.effect == "read":
        return default
    if not outcome.reads_body:
        answer = Answer(head)
    elif whole is None:
        raise Unreadable("Its body was cut short or is too large.")
    else:
        answer = turn.message.answer(whole, bounds, turn.call.operation)
    scope = {**turn.scope(), **answer.scope()}
    says_applied = outcome.applied.holds(scope) if outcome.applied else None
    says_failed = outcome.failed.holds(scope) if outcome.failed else None
    # A condition that the policy gives and that holds outranks the other one's default.
    applied = default is State.APPLIED and not says_failed if says_applied is None else says_applied
    failed = default is State.FAILED and not says_applied if says_failed is None else says_failed
    if applied == failed:
        return State.UNKNOWN
    return State.APPLIED if applied else State.FAILED


def answer_name(turn: Turn, relay: Relay, bounds: Bounds) -> str:
    """Equal for two replies that say the same, whatever their ids."""
    if turn.call.operation and (whole := relay.whole):
        with contextlib.suppress(Unreadable):
            return reply_name(turn, whole, bounds)
    return f"{relay.head.status}:{relay.checksum:x}"


def reply_name(turn: Turn, reply: Reply, bounds: Bounds) -> str:
    if not turn.call.operation or not turn.message.proves_by_body:
        return f"{reply.status}:{zlib.crc32(reply.body):x}"
    said = [turn.message.answer(reply, bounds, op).body for op in turn.message.operations]
    return digest(reply.status, said)[:16]
