"""Fetches the resources that an action's `state` names."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from checkvalve.core.address import plain_segments
from checkvalve.core.call import Call
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Reply
from checkvalve.core.values import shown
from checkvalve.core.verdicts import Ref, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.state import keys
from checkvalve.engine.turn import Turn
from checkvalve.engine.upstream.own_requests import OwnReads
from checkvalve.policy.expressions import Expression
from checkvalve.policy.functions import as_ref
from checkvalve.policy.model import Resource
from checkvalve.policy.staleness import as_replied
from checkvalve.wire.protocols.base import Answer

MOST_LISTED = 100
_AT_ONCE = 8

Locker = Callable[[Turn, Iterable[str]], Awaitable[None]]


def interpret(resource: Resource, answer: Answer) -> tuple[bool | None, Any]:
    """Whether the resource exists, or None if the answer does not say; and its value."""
    if resource.missing.holds(answer.scope()) if resource.missing else answer.absent:
        return False, None
    return (True, answer.value) if answer.is_data else (None, None)


class Refetch:
    def __init__(self, context: Context, own_reads: OwnReads) -> None:
        self._context = context
        self._own_reads = own_reads

    async def load_state(self, turn: Turn, lock: Locker | None = None) -> None:
        """Fills in the turn's facts. Each resource is locked before it is fetched."""
        facts, calls = turn.facts, [turn.call, *turn.call.other_readings]
        facts.fetched = {}
        facts.state, *facts.other_states = states = [dict[str, Any]() for _ in calls]
        written: set[Ref] = set()
        for call, state in zip(calls, states, strict=True):
            entries = turn.api.actions[call.action].state if call.action else {}
            named = await self._load(turn, call, entries, state, lock) if entries else set()
            if call.operation and call.effect == "write":
                # The second would be judged on state that the first is about to change.
                if shared := sorted(map(str, named & written)):
                    reason = f"The request holds two writes to {shared[0]}; send them one by one."
                    raise Refusal(Verdict.INVALID, reason)
                written |= named

    async def _load(
        self,
        turn: Turn,
        call: Call,
        entries: dict[str, Expression],
        state: dict[str, Any],
        lock: Locker | None,
    ) -> set[Ref]:
        fetched, scope = turn.facts.fetched, {**call.scope(), "state": state}
        named: set[Ref] = set()
        for name, expression in entries.items():
            value = expression.value(scope)
            refs = _refs(expression, value if isinstance(value, list) else [value])
            named.update(filter(None, refs))
            new = list(dict.fromkeys(ref for ref in refs if ref and ref not in fetched))
            if lock and new:
                await lock(turn, map(keys.resource_name, new))
            fetched.update(await self.fetch_all(turn, new))
            values = [ref and fetched[ref] for ref in refs]
            state[name] = values if isinstance(value, list) else values[0]
        return named

    async def fetch_all(self, turn: Turn, refs: list[Ref]) -> dict[Ref, Any]:
        if len(refs) == 1:
            return {refs[0]: await self._fetch(turn, refs[0])}
        values: list[Any] = []
        for start in range(0, len(refs), _AT_ONCE):
            fetches = [self._fetch(turn, ref) for ref in refs[start : start + _AT_ONCE]]
            values += await asyncio.gather(*fetches, return_exceptions=True)
            for value in values:
                if isinstance(value, BaseException):
                    raise value
        return dict(zip(refs, values, strict=True))

    def as_left(self, turn: Turn, ref: Ref, value: Any, reply: Reply | None) -> Any:
        """The resource as the call's write left it, from a read just after and the reply."""
        if reply is None:
            return value
        try:
            replied = turn.message.answer(reply, self._context.bounds, turn.call.operation).value
        except Unreadable:
            return value
        resource, etag = self._context.policy.resource(ref), reply.headers.get("ETag")
        is_own_path = plain_segments(resource.read.fill(ref).path) == plain_segments(turn.call.path)
        is_it = is_own_path and ref.api == turn.api.name and etag not in (None, turn.etags.get(ref))
        return as_replied(resource, value, replied, is_it=is_it)

    async def _fetch(self, turn: Turn, ref: Ref) -> Any:
        api, resource = self._context.policy.apis[ref.api], self._context.policy.resource(ref)
        try:
            answer = await self._own_reads.ask(turn, api, resource.read.fill(ref))
            exists, value = interpret(resource, answer)
        except (NotSent, Broken, Unreadable) as error:
            raise _unread(turn, ref, Verdict.UNAVAILABLE, str(error)) from None
        if exists is None:
            status = answer.head.status
            verdict = Verdict.BLOCKED if status in (401, 403) else Verdict.UNAVAILABLE
            what = str(status) if status >= 300 else "something that is not JSON"
            if status < 300 and answer.error:
                what = f"the error {shown(api.masker.mask(answer.body))}"
            raise _unread(turn, ref, verdict, f"{api.name} answered {what}.")
        turn.etags[ref] = answer.head.headers.get("ETag", "")
        return value


def _unread(turn: Turn, ref: Ref, verdict: Verdict, cause: str) -> Refusal:
    reason = f"Could not read {ref}: {cause}"
    return Refusal(verdict, turn.api.masker.scrub(reason, turn.call.inputs))


def _refs(expression: Expression, values: list[Any]) -> list[Ref | None]:
    if len(values) > MOST_LISTED:
        raise expression.failure(f"it names more than {MOST_LISTED} resources")
    refs = [as_ref(value) for value in values]
    if any(ref is None and value is not None for ref, value in zip(refs, values, strict=True)):
        raise expression.failure("a state entry must be a resource, a list of them, or null")
    return refs
