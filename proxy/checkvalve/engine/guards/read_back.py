"""Prepares for `reconcile`, so that a later read-back cannot take another call's effect for ours.

Before the send it notes the items that match already. Once a call is applied, it notes which items
that call has made. `retries.read_back` uses both.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from checkvalve.core.call import Scope
from checkvalve.core.ids import digest
from checkvalve.core.values import canonical
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine import kept
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.stages import Guard, Judged, Matched, Result
from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import micros
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.transaction import Transaction
from checkvalve.engine.upstream import own_requests
from checkvalve.policy.expressions import FAILURES, names_read
from checkvalve.policy.model import Reconcile
from checkvalve.store.base import Put, Raise
from checkvalve.wire.hints import next_page, time_in
from checkvalve.wire.protocols.base import Answer

NO_ANSWER = (NotSent, Broken, Refusal, *FAILURES)
_BASELINE_TIMEOUT = 3.0  # it stands between the re-fetch and the send
# What someone else makes between that read and the send could pass for the call's effect.
_OLDEST_BASELINE = 0.25
_MARGIN = 5  # seconds by which a `Date` and an item's time may disagree
# Among the names of what matched before the send: no item was left out for its age.
WHOLE_PAGE = "whole page"
_UNIX_TIME = re.compile(r"\b(?:1[6-9]|2[0-9])[0-9]{8}\b")


def rule_of(judged: Matched) -> Reconcile:
    if judged.action.reconcile is None:
        raise Refusal(Verdict.BLOCKED, "The policy has no read-back for it any more.")
    return judged.action.reconcile


def rule_for(ctx: Context, record: Record) -> Reconcile | None:
    """None if the policy has lost it since the call was sent."""
    action = ctx.action(record.api, record.action)
    return action.reconcile if action else None


def item_name(item: Any) -> str:
    return digest(str(item["id"]) if _has_id(item) else [item])


def _has_id(item: Any) -> bool:
    return isinstance(item, dict) and item.get("id") is not None


async def pages(
    ctx: Context,
    judged: Judged,
    timeout: float = own_requests.TIMEOUT,
    first: Answer | None = None,
    *,
    is_known: bool = False,
) -> AsyncGenerator[Scope, None]:
    """Each page's `response`. It ends with no error only once every page was read.

    `is_known`: what the first page held before the send is on record, so it needs no clock.
    """
    page: str | None = ""
    most = rule_of(judged).pages
    for _ in range(most):
        answer = first or await _ask(ctx, judged, judged.scope(), timeout, page or "")
        first = None
        not_before = 0 if is_known and not page else _sent_by_its_clock(ctx, judged, answer)
        yield {"response": {**answer.scope()["response"], "not_before": not_before}}
        if (page := next_page(answer.head, answer.body)) is None:
            return
        if not page:
            raise Broken("its reply has more pages, and does not say how to get them")
    if most < Reconcile.pages:
        raise Broken("its effect is not among the newest items")
    raise Broken(f"its reply has more than {most} pages; narrow `reconcile.read`")


def _sent_by_its_clock(ctx: Context, judged: Judged, answer: Answer) -> int:
    now, at = ctx.store.now(), time_in(answer.head.headers.get("Date", ""))
    ahead = 0 if at is None else at - now
    return int((judged.call.sent_at or now) + ahead) - _MARGIN


async def _ask(ctx: Context, judged: Matched, scope: Scope, timeout: float, page: str) -> Answer:
    rule, access = rule_of(judged), own_requests.Access.of(judged).to(judged.api)
    read = rule.read.fill(scope)
    answer = await own_requests.ask(ctx, access, read, timeout=timeout, breaker=False, page=page)
    status, wanted = answer.head.status, rule.found.reads.get("response") or {}
    # An error holds no items, but proves nothing, unless `found` looks at it.
    if status in (404, 410) and "status" in wanted and not page:
        return answer
    if not 200 <= status < 300:
        raise Broken(f"{judged.api.name} answered {status}")
    if answer.error and "error" not in wanted:
        raise Broken(f"{judged.api.name} answered with an error")
    return answer


def goes_ahead(rule: Reconcile) -> bool:
    """Whether the read before the send can be made without the re-fetch's result."""
    return rule.before and not names_read(rule.read.expressions) & {"state", "vars", "run"}


def ask_ahead(ctx: Context, matched: Matched) -> None:
    """Starts that read beside the re-fetch, once the call has its resources' locks."""

    async def first_page() -> tuple[Answer | None, float]:
        answer, scope = None, replace(matched.call, sent_at=ctx.store.now()).scope()
        with contextlib.suppress(TimeoutError, *NO_ANSWER):
            async with asyncio.timeout(_BASELINE_TIMEOUT + 0.1):
                answer = await _ask(ctx, matched, scope, _BASELINE_TIMEOUT, "")
        return answer, ctx.store.now()

    if _is_used(matched) and goes_ahead(rule_of(matched)):
        matched.ahead[__name__] = ctx.background.spawn(first_page(), drain=False)


async def _baseline(ctx: Context, plan: Judged) -> list[str] | None:
    """It is only extra evidence: without it, ownership and `found` still decide."""
    before: list[str] | None = None
    first = None
    if not rule_of(plan).before:
        return None
    if ahead := plan.ahead.pop(__name__, None):
        first, answered_at = await ahead
        if ctx.store.now() - answered_at > _OLDEST_BASELINE:
            first = None
        elif first is None:
            return None
    reads = rule_of(plan).found.reads
    # The call's time or id rules out the older items of later pages.
    start = [WHOLE_PAGE] if "not_before" in (reads.get("response") or ()) else []
    is_dated = "call" in reads or bool(start)
    with contextlib.suppress(TimeoutError, *NO_ANSWER):
        async with (
            asyncio.timeout(_BASELINE_TIMEOUT + 0.1),
            contextlib.aclosing(
                pages(ctx, plan, _BASELINE_TIMEOUT, first, is_known=True)
            ) as responses,
        ):
            async for response in responses:
                before = [*(before or start), *found(plan, response)]
                if is_dated:
                    break
    return before


def found(judged: Judged, response: Scope) -> dict[str, Any]:
    """The items that may be the call's effect, by name."""
    expression = rule_of(judged).found
    if not isinstance(items := expression.value({**judged.scope(), **response}), list):
        raise expression.failure("it is no list")
    return {item_name(item): item for item in items}


def _is_used(judged: Matched) -> bool:
    return bool(judged.action.reconcile) and isinstance(judged.call.request.body, bytes)


def _check(judged: Judged) -> None:
    """A call for which no read-back could be made is not sent."""
    if _is_used(judged):
        as_sent = replace(judged, call=replace(judged.call, sent_at=judged.call.time))
        rule_of(judged).read.fill(as_sent.scope())


async def _commit(ctx: Context, plan: Judged, tx: Transaction) -> None:
    if not _is_used(plan):
        return
    read = rule_of(plan).read.fill(plan.scope())
    # Calls that ask the same question, but for a time in it, can find each other's items.
    question = _UNIX_TIME.sub(
        "", canonical([read.method, read.path, read.query, read.json, read.form])
    )
    tx.record.read_back = "readback:" + digest(plan.api.name, plan.base.site, question)
    kept.keep(ctx, plan, tx, plan.facts.when_held, await _baseline(ctx, plan))


async def _applied(ctx: Context, tx: Transaction, result: Result) -> None:
    record, made = tx.record, [] if result.made is None else [result.made]
    if not record.read_back:
        return
    rule = rule_for(ctx, record)
    if rule and isinstance(result.made, dict) and rule.id_field in result.made:
        made = [{**result.made, "id": result.made[rule.id_field]}]
    elif isinstance(result.made, dict) and "id" not in result.made:  # as in {"data": {"id": 1}}
        made += [item for item in result.made.values() if isinstance(item, dict)]
    if not any(map(_has_id, made)):
        tx.add(Raise(keys.unowned_item(record.read_back), micros(tx.now), record.keep))
    for item in made:
        tx.add(
            Put(keys.item_owner(record.read_back, item_name(item)), record.id.encode(), record.keep)
        )


GUARD = Guard(
    lambda policy, api, action, effect: action.reconcile and effect == "write",
    check=_check,
    commit=_commit,
    applied=_applied,
)
