"""What a reply proves about a call."""

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.lifecycle import State
from checkvalve.core.values import Redacted
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Result
from checkvalve.policy.expressions import FAILURES
from checkvalve.wire.protocols.base import Answer


def classify(ctx: Context, sent: Committed, head: Reply, result: Result) -> None:
    """Sets the result's state, and its reason unless it is applied."""
    answered = f"{sent.api.name} answered {head.status}"
    try:
        proof = sent.message.proof(head, result.reply, ctx.bounds)
        # Where the result must be checked, a handle fails that check: the result would pass unseen.
        if proof.task and sent.is_write and not sent.action.checks_reply:
            result.state, result.task, result.quiet = State.UNKNOWN, proof.task, True
            result.reason = Redacted("It runs as a task, which has not ended yet.")
            return
        result.state = _by_policy(ctx, sent, proof.state, head, result.reply)
    except FAILURES as error:
        result.state, reason = State.UNKNOWN, f"{answered}. {sent.redactor.error(error)}"
    else:
        if result.state is State.APPLIED:
            return
        result.quiet, result.continues = proof.quiet, proof.continues
        # An upstream's error may quote the request, credential and all.
        reason = (
            f"{answered}: {sent.redactor.text(proof.detail)}." if proof.detail else f"{answered}."
        )
    result.reason = Redacted(reason)
    if not sent.is_write:  # it has no effect that could be unknown
        result.state = State.FAILED


def _by_policy(
    ctx: Context, sent: Committed, default: State, head: Reply, whole: Reply | None
) -> State:
    outcome = sent.action.outcome
    if not outcome.expressions or not sent.is_write:
        return default
    if not outcome.reads_body:
        answer = Answer(head)
    elif whole is None:
        raise Unreadable("Its body was cut short or is too large.")
    else:
        answer = sent.answer(ctx, whole)
    scope = {**sent.scope(), **answer.scope()}
    says_applied = outcome.applied.holds(scope) if outcome.applied else None
    says_failed = outcome.failed.holds(scope) if outcome.failed else None
    # A condition that the policy gives and that holds outranks the other one's default.
    applied = default is State.APPLIED and not says_failed if says_applied is None else says_applied
    failed = default is State.FAILED and not says_applied if says_failed is None else says_failed
    if applied == failed:
        return State.UNKNOWN
    return State.APPLIED if applied else State.FAILED
