"""Works out which resources an action's `state` names, and reads them from the upstream."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from checkvalve.core.address import plain_segments
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.values import as_text, shown
from checkvalve.core.verdicts import Facts, Ref, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.stages import Matched
from checkvalve.engine.upstream import own_requests
from checkvalve.engine.upstream.own_requests import Access
from checkvalve.policy.expressions import FAILURES, Expression
from checkvalve.policy.functions.declared import as_ref
from checkvalve.policy.model import Resource
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.staleness import as_replied
from checkvalve.policy.trace import StateRead, Trace
from checkvalve.wire.hints import retry_after
from checkvalve.wire.protocols.base import Answer

MOST_LISTED = 100
_AT_ONCE = 8

# Is given an entry's name, its resources, and whether the entry is a list. Gives their values.
Values = Callable[[str, Sequence[Ref | None], bool], Awaitable[list[Any]]]


class CredentialRefused(Refusal):
    """The agent gets the 401 that its write would have got, so that its client signs in again."""

    def __init__(self, reason: str, head: Reply) -> None:
        super().__init__(Verdict.BLOCKED, reason, status=401)
        if challenges := head.headers.getall("WWW-Authenticate", []):
            self.headers["WWW-Authenticate"] = ", ".join(challenges)


async def resolve(
    matched: Matched, facts: Facts, values: Values, trace: Trace | None = None
) -> None:
    """Fills in each reading's `state`, an entry at a time, as one may name the next."""
    facts.state, *facts.other_states = states = [dict[str, Any]() for _ in matched.calls]
    written: set[Ref] = set()
    for call, state in zip(matched.calls, states, strict=True):
        named: set[Ref] = set()
        for name, expression in matched.policy.action(call).state.items():
            result = expression.value({**call.scope(), "state": state})
            is_list = isinstance(result, list)
            refs = _refs(expression, result)
            found = await values(name, refs, is_list)
            state[name] = found if is_list else found[0]
            named.update(filter(None, refs))
            if trace is not None:
                trace.append(StateRead(call, name, list(filter(None, refs)), state[name]))
        if call.operation and call.effect == "write":
            # The second would be judged on state that the first is about to change.
            if shared := sorted(map(str, named & written)):
                reason = f"The request holds two writes to {shared[0]}; send them one by one."
                raise Refusal(Verdict.INVALID, reason)
            written |= named


def named_outright(matched: Matched) -> Iterator[Ref]:
    """The resources of the entries that do not depend on another. `resolve` reports any error."""
    for call, action in zip(matched.calls, matched.actions, strict=True):
        for expression in (e for e in action.state.values() if "state" not in e.reads):
            with contextlib.suppress(*FAILURES):
                result = expression.value(call.scope())
                yield from filter(None, _refs(expression, result))


def named_by_now(matched: Matched, facts: Facts) -> tuple[list[Ref], bool]:
    """The resources of the entries that need no more than has been read; and if that is all."""
    refs, is_all = list[Ref](), True
    states = [facts.state, *facts.other_states]
    for call, action, state in zip(matched.calls, matched.actions, states, strict=True):
        for expression in (e for name, e in action.state.items() if name not in state):
            needed = expression.reads.get("state", {})
            if needed is None or not needed.keys() <= state.keys():
                is_all = False
                continue
            try:
                result = expression.value({**call.scope(), "state": state})
                refs += filter(None, _refs(expression, result))
            except FAILURES:  # `resolve` reports it
                return refs, False
    return refs, is_all


def _refs(expression: Expression, result: Any) -> list[Ref | None]:
    values = result if isinstance(result, list) else [result]
    if len(values) > MOST_LISTED:
        raise expression.failure(f"it names more than {MOST_LISTED} resources")
    refs = [as_ref(value) for value in values]
    if any(ref is None and value is not None for ref, value in zip(refs, values, strict=True)):
        raise expression.failure("a state entry must be a resource, a list of them, or null")
    return refs


async def load(ctx: Context, matched: Matched, facts: Facts) -> Facts:
    """The call's `state` as it is now, with no lock."""

    async def values(name: str, refs: Sequence[Ref | None], is_list: bool) -> list[Any]:
        await fetch(ctx, Access.of(matched), [*refs, *named_by_now(matched, facts)[0]], facts)
        return [ref and facts.fetched[ref] for ref in refs]

    await resolve(matched, facts, values)
    return facts


async def fetch(ctx: Context, access: Access, refs: Iterable[Ref | None], into: Facts) -> None:
    """Reads those that the facts do not have yet. Raises a Refusal."""
    new = list(dict.fromkeys(ref for ref in refs if ref and ref not in into.fetched))
    for start in range(0, len(new), _AT_ONCE):
        batch = new[start : start + _AT_ONCE]
        reads = [_fetch(ctx, access, ref) for ref in batch]
        found = (
            await asyncio.gather(*reads, return_exceptions=True) if new[1:] else [await reads[0]]
        )
        for ref, answer in zip(batch, found, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            into.fetched[ref], into.etags[ref] = answer


async def _fetch(ctx: Context, access: Access, ref: Ref) -> tuple[Any, str]:
    api, resource = ctx.policy.apis[ref.api], ctx.policy.resource(ref)
    try:
        answer = await own_requests.ask(ctx, access.to(api), resource.read.fill(ref))
        exists, value = interpret(resource, answer)
    except (NotSent, Broken, Unreadable) as error:
        raise Refusal(Verdict.UNAVAILABLE, f"Could not read {ref}: {error}") from None
    if exists is None:
        status = answer.head.status
        what = str(status) if status >= 300 else "something that is not JSON"
        if status < 300 and answer.error:
            what = f"the error {shown(Redactor(ctx.policy, ref.api).fields(answer.body))}"
        reason = f"Could not read {ref}: {api.name} answered {what}."
        if status == 401 and api is access.api and access.has_credential and not api.inject:
            raise CredentialRefused(reason, answer.head)
        wait = retry_after(answer.head, ctx.store.now())
        is_forbidden = status in (401, 403) and wait is None
        refusal = Refusal(Verdict.BLOCKED if is_forbidden else Verdict.UNAVAILABLE, reason)
        if wait is not None:
            refusal.headers["Retry-After"] = str(math.ceil(wait))
        raise refusal
    return value, answer.head.headers.get("ETag", "")


def interpret(resource: Resource, answer: Answer) -> tuple[bool | None, Any]:
    """Whether the resource exists, or None if the answer does not say; and its value."""
    if resource.missing.holds(answer.scope()) if resource.missing else answer.absent:
        return False, None
    if resource.is_text:
        is_given = 200 <= answer.head.status < 300 and not answer.error
        return (True, {"text": as_text(answer.body)}) if is_given else (None, None)
    return (True, answer.value) if answer.is_data else (None, None)


def as_left(ctx: Context, sent: Matched, ref: Ref, after: Facts, reply: Reply | None) -> Any:
    """The resource as the call's write left it, from a read just after and the reply."""
    value, resource = after.fetched[ref], ctx.policy.resource(ref)
    if reply is None:
        return value
    try:
        replied = sent.answer(ctx, reply).value
    except Unreadable:
        return value
    is_own_path = plain_segments(resource.read.fill(ref).path) == plain_segments(sent.call.path)
    has_moved_on = reply.headers.get("ETag") not in (None, after.etags.get(ref))
    is_it = is_own_path and ref.api == sent.api.name and has_moved_on
    return as_replied(resource, value, replied, is_it=is_it)
