"""`remember`: values that a run keeps from its calls that succeeded, for its later rules."""

from collections.abc import Mapping
from typing import Any

from checkvalve.core.call import Scope
from checkvalve.core.lifecycle import State
from checkvalve.engine.context import Context
from checkvalve.engine.stages import Committed, Guard, Inspection, Judged, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.transaction import Transaction
from checkvalve.policy.expressions import Expression
from checkvalve.store.base import Op


def worked_out(
    named: Mapping[str, Expression], scope: Scope, *, from_reply: bool
) -> dict[str, Any]:
    """Either the values that need the reply, or those that are known before the send."""
    return {
        name: expression.value(scope)
        for name, expression in named.items()
        if bool(expression.reads.keys() & {"response", "after"}) == from_reply
    }


def puts(ctx: Context, run: str, values: dict[str, Any]) -> list[Op]:
    return [
        ctx.vault.put(keys.memory(run, name), [name, v], ctx.keep) for name, v in values.items()
    ]


def _values(judged: Judged, scopes: list[Scope], *, from_reply: bool) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for action, scope in zip(judged.actions, scopes, strict=True):
        values |= worked_out(action.remember, scope, from_reply=from_reply)
    return values


def _check(judged: Judged) -> None:
    """A value that cannot be worked out stops the call."""
    _values(judged, judged.decision.scopes, from_reply=False)


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    tx.pending.memory = _values(plan, plan.decision.scopes, from_reply=False)


def _inspect(ctx: Context, sent: Committed, reply: Inspection, result: Result) -> None:
    result.memory = _values(sent, reply.scopes, from_reply=True)


async def _settle(ctx: Context, sent: Committed, result: Result) -> None:
    if not sent.is_tracked and result.state is State.APPLIED and not result.withheld:
        early = _values(sent, sent.decision.scopes, from_reply=False)
        result.if_applied += puts(ctx, sent.call.run, early | result.memory)


async def _applied(ctx: Context, tx: Transaction, result: Result) -> None:
    if not result.withheld:
        tx.add(*puts(ctx, tx.record.run, tx.pending.memory | result.memory))


GUARD = Guard(
    lambda policy, api, action, effect: action.remember,
    check=_check,
    commit=_commit,
    inspect=_inspect,
    settle=_settle,
    applied=_applied,
)
