"""Turns whatever stopped a call before its send into a refusal."""

import logging

from checkvalve.core.errors import StoreChanged, StoreError, TooLarge, Unreadable
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.state import keys
from checkvalve.engine.state.claims import Claim
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.redactor import Redactor
from checkvalve.store.base import Conflict

log = logging.getLogger(__name__)


def held_up() -> Refusal:
    return Refusal(Verdict.UNAVAILABLE, "Checkvalve was held up, and its checks are too old.")


def _is_freeze(conflict: Conflict) -> bool:
    return conflict.key.startswith(keys.frozen(""))


def is_race(error: object, claim: Claim) -> bool:
    """Another call was quicker to a claim, an intent or a limit, so this one must look again.

    A record that has moved has been taken from us, unless nobody owned it, as for a resend.
    """
    if not isinstance(error, Conflict) or _is_freeze(error):
        return False
    return error.key != keys.call(claim.record.id) or claim.is_resend


def refusal_for(error: Exception, redactor: Redactor | None = None) -> Refusal:
    """Give the redactor if the reason will be stored, or shown to anyone but the call's agent."""
    refusal = _as_refusal(error)
    if redactor:
        is_quoted = isinstance(error, EvaluationError)
        refusal.reason = redactor.error(error) if is_quoted else redactor.text(refusal.reason)
    return refusal


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case EvaluationError():
            return Refusal(Verdict.BLOCKED, str(error))
        case Unreadable():
            return Refusal(
                Verdict.INVALID, str(error), status=413 if isinstance(error, TooLarge) else 400
            )
        case StoreChanged():  # what to do about it is for the operator, and not for an agent
            reason = (
                "Checkvalve's store was emptied, replaced or closed, and waits for its operator."
            )
            return Refusal(Verdict.UNAVAILABLE, reason)
        case StoreError():
            return Refusal(Verdict.UNAVAILABLE, "Checkvalve's store is down.")
        case Conflict() if _is_freeze(error):
            return Refusal(Verdict.FROZEN, "It was frozen while this call was being checked.")
        case Conflict():
            return held_up()
        case NotSent():
            return Refusal(Verdict.UNAVAILABLE, f"The upstream cannot be reached: {error}.")
        case Broken():
            return Refusal(Verdict.INVALID, f"The request did not arrive whole: {error}.")
    log.error("a call failed before it was sent", exc_info=error)
    return Refusal(Verdict.UNAVAILABLE, "Checkvalve had an internal error.")
