"""`response_schema`, `verify` and `invariants`: a result that fails one is withheld."""

from collections.abc import Iterator

from checkvalve.core.call import Scope
from checkvalve.core.values import Redacted
from checkvalve.engine.context import Context
from checkvalve.engine.guards import freezes
from checkvalve.engine.stages import Committed, Guard, Inspection, Judged, Result
from checkvalve.policy.checks import Expectation
from checkvalve.policy.expressions import FAILURES
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.schemas.building import broken_keyword


def has_invariants(judged: Judged) -> bool:
    return judged.is_write and any(
        judged.policy.resource(r).invariants for r in judged.facts.fetched
    )


def _breach(check: Expectation, scope: Scope, redactor: Redactor) -> str | None:
    """What cannot be evaluated has not been shown to hold."""
    try:
        return None if check.expect.holds(scope) else redactor.reason(check.reason, scope)
    except FAILURES as error:
        return redactor.seeing(scope).error(error)


def _breaches(sent: Committed, reply: Inspection, result: Result) -> Iterator[tuple[str, str]]:
    """What follows from each, and why."""
    for action, answer, scope in zip(sent.actions, reply.answers, reply.scopes, strict=True):
        if action.response_validator and not answer.is_data:
            yield "withhold", "The reply does not fit its schema. It is not JSON."
        elif action.response_validator and (
            at := broken_keyword(action.response_validator, answer.body)
        ):
            yield "withhold", f"The reply does not fit its schema, at `{at}`."
        for check in action.verify:
            if (why := _breach(check, scope, sent.redactor)) is not None:
                yield check.then, why
    for ref, item in result.after.fetched.items() if sent.is_write else ():
        for check in sent.policy.resource(ref).invariants if item is not None else ():
            if (why := _breach(check, {"item": item}, sent.redactor)) is not None:
                yield "freeze", f"{sent.redactor.text(str(ref))}: {why}"


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    if breaches := list(_breaches(sent, reply, result)):
        reason = " ".join(why for _, why in breaches)
        result.withheld = Redacted(f"Its result failed a check, and is withheld. {reason}")
        follows = {then for then, _ in breaches} - {"withhold"}
        if follows and not sent.call.shadow:
            why, rolls_back = f"Call {sent.call.id} failed a check. {reason}", "rollback" in follows
            result.if_applied += freezes.by_policy(ctx, sent.call.run, why, rolls_back=rolls_back)


GUARD = Guard(
    lambda policy, api, action, effect: action.response_validator or action.verify or action.state,
    inspect=_inspect,
)
