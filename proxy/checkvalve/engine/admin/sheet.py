"""What a reviewer needs to know of one call: all of it, the state now, and what it would do."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.masking import MASK, Masker
from checkvalve.core.spine import Share
from checkvalve.core.values import as_text
from checkvalve.core.verdicts import Ref, Refusal
from checkvalve.engine.guards.limits import used
from checkvalve.engine.holds.lifecycle import PARTLY_APPROVED
from checkvalve.engine.pipeline import Engine
from checkvalve.engine.state.records import Record
from checkvalve.engine.turn import Turn
from checkvalve.eventlog import events
from checkvalve.eventlog.facts import masked_args
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.staleness import changes
from checkvalve.wire.payload import Payload

View = dict[str, Any]

_RECENT = 6
_EVENTS_SEARCHED = 5000
_FRESH_STATE_TIMEOUT = 5.0
# They say nothing about what a call does. Any other may, as Stripe-Account does.
_ROUTINE_HEADER = re.compile(
    r"accept(-encoding|-language)?|user-agent|host|content-(length|type)|x-request-id|traceparent"
    r"|x-(stripe-client|stainless)-.*",
    re.IGNORECASE,
)


class Sheets:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = engine.context

    def masked_anew(self, call: View) -> View:
        """`redact` may have grown since the item or event was stored."""
        if not (api := self._context.policy.apis.get(call.get("api") or "")):
            return call
        args, masker = call.get("args"), api.masker
        return call | {
            "args": masker.mask(args, clip=False),
            "reason": masker.scrub(call.get("reason"), args),
            "url": masker.target(call.get("url") or ""),
        }

    async def details(self, record: Record) -> View:
        api = self._context.policy.apis.get(record.api)
        masker = api.masker if api else Masker()
        shown = {"now": self._context.store.now(), "recent": await self._recent(record)}
        if api and (action := api.actions.get(record.action or "")):
            shown["irreversible"] = action.irreversible
        if not (found := await self._engine.intake.kept(record)):
            return shown
        request, kept = found
        shown["url"] = request.origin + masker.target(request.target)
        if MASK in record.url.partition("?")[0]:  # a part of the path is to be redacted
            shown["url"] = record.url
        headers = shown["headers"] = masker.headers(request.headers.items())
        shown["notable_headers"] = [h for h in headers if not _ROUTINE_HEADER.fullmatch(h[0])]
        shown["body"] = masker.mask(Payload(request, self._context.bounds).display(), clip=False)
        if not kept["has_body"]:
            shown["body"] = "(too large to keep)"
        with contextlib.suppress(Refusal):
            turn, _ = await self._engine.intake.revive(record)
            shown["args"] = masked_args(turn, clip=False)
            shown |= await self._fresh_state(turn, kept["state"])
            if not record.sent_at and kept["policy"] == turn.policy_hash:
                sources = [turn.call.inputs, kept["state"]]
                shown["steps"] = list(self._steps(kept, masker, sources))
                shown["limits"] = [
                    await self._share(Share(*share), masker, sources) for share in kept["shares"]
                ]
        return shown

    async def _fresh_state(self, turn: Turn, when_held: dict[str, Any]) -> View:
        policy, masker = self._context.policy, turn.api.masker
        try:
            async with asyncio.timeout(_FRESH_STATE_TIMEOUT):
                await self._engine.refetch.load_state(turn)
        except (Refusal, EvaluationError, Unreadable, TimeoutError) as error:
            problem = str(error) or "The upstream did not answer."
            return {"resources": [], "stale_state": masker.mask(when_held), "state_error": problem}
        fields_read = turn.action.state_fields_read
        resources = []
        for ref, value in turn.facts.fetched.items():
            resource, masker = policy.resource(ref), policy.apis[ref.api].masker
            now = resource.watched(value)
            read = {k: value[k] for k in fields_read if isinstance(value, dict) and k in value}
            before = turn.facts.when_held.get(ref, now)
            is_target = self._is_target(turn, ref)
            deletes = is_target and turn.call.method == "DELETE"
            resources.append(
                {
                    "resource": masker.scrub(str(ref), turn.call.inputs),
                    "state": masker.mask(value),
                    "key_fields": masker.mask(read | (now or {})),
                    "changes": changes(resource, before, now, masker),
                    "deletes": deletes,
                    "sets": _sets(turn, value, masker) if is_target and not deletes else [],
                }
            )
        return {"resources": resources}

    def _is_target(self, turn: Turn, ref: Ref) -> bool:
        """Only a write to a resource's own path is known to set its fields.

        A refund's `amount` is not its charge's.
        """
        call, read = turn.call, self._context.policy.resource(ref).read.fill(ref)
        is_plain_write = call.effect == "write" and not call.operation and not call.other_readings
        is_same = ref.api == call.api and read.path.rstrip("/") == call.path.rstrip("/")
        return is_plain_write and is_same and read.method == "GET"

    def _steps(self, kept: View, masker: Masker, sources: Any) -> Iterator[View]:
        stood = {(m["workflow"], m["key"]): m["state"] for m in kept["machines"]}
        for (workflow, key), transition, _ in kept["steps"]:
            yield {
                "workflow": workflow,
                "key": masker.scrub(key, sources),
                "from": stood[workflow, key],
                "to": self._context.policy.workflows[workflow].transitions[transition].target,
            }

    async def _share(self, share: Share, masker: Masker, sources: Any) -> View:
        limit = self._context.policy.limits[share.limit]
        return {
            "limit": limit.name,
            "per": masker.scrub(share.per, sources),
            "max": limit.max,
            "window": limit.window,
            "used": await used(self._context.store, share.counter, limit.window),
            "adds": share.amount,
        }

    async def _recent(self, record: Record) -> list[View]:
        """The run's last calls before this one, oldest first, each as its latest event has it."""
        calls: dict[str, View] = {}
        async with contextlib.aclosing(events.of_run(self._context.store, record.run)) as log:
            searched = 0
            async for event in log:
                if (searched := searched + 1) > _EVENTS_SEARCHED:
                    break
                if event.get("call") in (None, record.id) or event["at"] > record.created_at:
                    continue
                if event["kind"] == PARTLY_APPROVED:
                    continue
                if event["call"] not in calls and len(calls) == _RECENT:
                    break
                entry = calls.setdefault(event["call"], event)
                entry["args"] = entry.get("args") or event.get("facts", {}).get("args")
        shown = (
            "at",
            "call",
            "kind",
            "action",
            "operation",
            "method",
            "url",
            "verdict",
            "status",
            "args",
        )
        return [
            {name: e.get(name) for name in shown}
            for e in map(self.masked_anew, reversed(calls.values()))
        ]


def _sets(turn: Turn, state: Any, masker: Masker) -> list[View]:
    """Each field of the call that the resource lacks, or has with another value."""
    fields = state if isinstance(state, dict) else {}
    old, new = masker.mask(fields, clip=False), masker.mask(turn.call.args, clip=False)
    return [
        {"field": name, "to": new[name], **({"from": old[name]} if name in old else {})}
        for name, value in turn.call.args.items()
        if name not in fields or as_text(fields[name]) != as_text(value)
    ]
