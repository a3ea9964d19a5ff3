"""decode, identify, match, schema: from a request to a Turn."""

import contextlib
import dataclasses
from dataclasses import replace
from typing import Any

from checkvalve.core.address import loose_segments, plain_segments
from checkvalve.core.call import Call, Caller
from checkvalve.core.errors import TooLarge, Unreadable
from checkvalve.core.http import Bounds, Headers, Request, media_type
from checkvalve.core.ids import digest, new_token
from checkvalve.core.lifecycle import State
from checkvalve.core.verdicts import Decision, Facts, Ref, Refusal, Verdict
from checkvalve.engine.context import Context
from checkvalve.engine.guards.duplicates import claim_keys
from checkvalve.engine.guards.freezes import RunState, RunStates
from checkvalve.engine.request.body import Spooled, take_in
from checkvalve.engine.request.matching import Matcher, is_odd
from checkvalve.engine.request.routing import Route, find_route
from checkvalve.engine.state import keys
from checkvalve.engine.state.records import Record
from checkvalve.engine.state.runs import Runs
from checkvalve.engine.turn import Turn
from checkvalve.policy.expressions import EvaluationError
from checkvalve.policy.model import DAY, Action, Api
from checkvalve.store.base import Conflict, Put
from checkvalve.wire.compression import too_large
from checkvalve.wire.credentials import credential
from checkvalve.wire.payload import FORM, MULTIPART, Payload, is_json
from checkvalve.wire.protocols.base import Message
from checkvalve.wire.protocols.detect import detect
from checkvalve.wire.protocols.grpc import GrpcMessage, is_grpc

_BODY_NAMES = {"args", "body"}
_KEEP_MARGIN = 600.0


def as_refusal(error: Unreadable | EvaluationError) -> Refusal:
    if isinstance(error, EvaluationError):
        return Refusal(Verdict.BLOCKED, str(error))
    return Refusal(Verdict.INVALID, str(error), status=413 if isinstance(error, TooLarge) else 400)


class Intake:
    def __init__(self, context: Context, runs: Runs, states: RunStates) -> None:
        self._states = states
        self._context = context
        self._runs = runs

    def new_record(self, call_id: str, request: Request, route: Route, caller: Caller) -> Record:
        return Record(
            id=call_id,
            state=State.CLAIMED,
            api=route.api.name,
            agent=caller.agent,
            run=caller.run or "",
            method=request.method,
            url=request.origin + route.api.masker.target(request.target)[:2000],
            created_at=self._context.store.now(),
            keep=DAY + _KEEP_MARGIN,
            owner=new_token(),
        )

    def check_reach(self, request: Request, route: Route) -> None:
        readings = (plain_segments, loose_segments)
        if route.api.inject and any(route.base.below(r(request.path)) is None for r in readings):
            raise Refusal(Verdict.BLOCKED, f"This API's key is only for calls below {route.base}.")

    async def decode(self, request: Request, route: Route) -> tuple[Payload, Message]:
        if is_grpc(request.headers):  # its body may never end
            return Payload(request, self._context.bounds), GrpcMessage()
        payload = await self._take_in(request, route)
        below = route.base.below(plain_segments(request.path))
        return payload, detect(route.api, below, request, payload, self._context.bounds)

    async def admit(
        self,
        record: Record,
        request: Request,
        route: Route,
        caller: Caller,
        payload: Payload,
        message: Message,
    ) -> Turn:
        """Completes the record as it learns more, so that a refusal is logged with all of it."""
        api = route.api
        call = Call(
            id=record.id,
            time=self._context.store.now(),
            agent=caller.agent,
            api=api.name,
            request=request,
            method=request.method,
            path="",
            base=str(route.base),
            identity=self.identify(api, request.headers, payload, caller.agent),
        )
        call.run = record.run = await self._runs.name(caller, call.identity)
        run = await self._states.load(call.run, api) if api.reads_run else RunState()
        call.run_facts = run.facts
        found = Matcher(route, payload).match(call, message)
        call, action = found.call, found.action
        record.operation = str(call.operation or "")
        record.action, record.is_read = call.action, call.effect == "read"
        if action.dedupe:
            record.keep = max(record.keep, action.dedupe.window + _KEEP_MARGIN)
        facts = Facts(record.created_at)
        policy = self._context.policy.hash
        turn = Turn(
            call,
            api,
            action,
            route.base,
            payload,
            found.message,
            record,
            facts,
            policy,
            found.sightings,
            run,
        )
        if isinstance(request.body, bytes | Spooled):  # one that streams has no fingerprint
            with contextlib.suppress(Unreadable):  # it is raised again once there is a turn
                call.fingerprint = self.fingerprint(turn)
        if not api.reads_run:  # so one read of the store serves the duplicate check too
            also = claim_keys(turn) if call.fingerprint and call.effect == "write" else []
            turn.run = await self._states.load(call.run, api, also)
        return turn

    async def _take_in(self, request: Request, route: Route) -> Payload:
        bounds = self._context.bounds
        if isinstance(request.body, bytes | Spooled):
            body: bytes | Spooled | None = request.body
        else:
            first = _only_action(request, route)
            inspects = first and _BODY_NAMES & (first.reads | route.api.identity_reads)
            kind = media_type(request.headers)
            if first and first.effect == "read" and not inspects and not first.can_hold:
                live = Payload(request, bounds)
                if kind not in (FORM, MULTIPART) and not live.method_overrides():
                    return live
            doomed = bool(inspects) and (kind in (FORM, MULTIPART) or is_json(kind))
            doomed &= not (first and first.shadow)
            if doomed and int(request.headers.get("Content-Length", 0)) > bounds.size:
                raise too_large(bounds.size)
            body = await take_in(request.body, request.headers, bounds.size, spill=not doomed)
        if body is None:
            raise too_large(bounds.size)
        request.body = body
        return Payload(request, bounds, body.digested if isinstance(body, Spooled) else None)

    def identify(self, api: Api | None, headers: Headers, payload: Payload, agent: str) -> str:
        if api and api.identity:
            scope = {**payload.inputs(api.identity_reads), "path": {}}
            parts: Any = [expression.value(scope) for expression in api.identity]
            if all(part is None for part in parts):
                raise api.identity[0].failure("an identity cannot be null")
        else:
            own = (
                None if api and api.inject else credential(headers, [*payload.query, *payload.form])
            )
            parts = own or agent
        return self._context.vault.name(parts)

    def fingerprint(self, turn: Turn) -> str:
        call = turn.call
        methods = sorted({call.request.method, *turn.payload.method_overrides()})
        ignore = turn.action.dedupe.ignore if turn.action.dedupe else ()
        meaning = turn.message.meaning(turn.payload, ignore)
        path = plain_segments(call.request.path)
        return digest(call.identity, turn.base.site, methods, path, meaning)

    def keep(self, turn: Turn, watched: dict[Ref, Any], before: list[str] | None = None) -> Put:
        """Seals the exact request, credentials and all, with what is needed to pick it up again."""
        request, key = turn.call.request, keys.request(turn.call.id)
        body = request.body if isinstance(request.body, bytes) else None
        if body is None and turn.api.hold_release == "send":  # else the agent brings it again
            raise too_large(self._context.bounds.size)
        head = [request.method, request.origin, request.target, list(request.headers.items())]
        scope, decision = turn.scope(), turn.decision or Decision(Verdict.HELD)
        kept = {
            "request": head,
            "base": turn.call.base,
            "has_body": body is not None,
            "state": scope["state"],
            "vars": scope["vars"],
            "watched": [[r.api, r.resource, r.params, fields] for r, fields in watched.items()],
            "before": before,
            "policy": turn.policy_hash,
            "machines": [dataclasses.asdict(m) for m in turn.facts.machines.values()],
            "steps": [dataclasses.astuple(step) for step in decision.steps],
            "shares": [dataclasses.astuple(share) for share in decision.shares],
        }
        return Put(key, self._context.vault.seal(key, kept, body or b""))

    async def kept(self, record: Record) -> tuple[Request, dict[str, Any]] | None:
        key = keys.request(record.id)
        (entry,) = await self._context.store.read([key])
        if entry is None:
            return None
        kept, body = self._context.vault.open(key, entry.value)
        method, origin, target, headers = kept["request"]
        return Request(method, origin, target, Headers(map(tuple, headers)), body), kept

    async def when_held(self, record: Record) -> dict[Ref, Any]:
        """The watched fields that its reviewer saw."""
        if not (found := await self.kept(record)):
            raise Conflict(keys.call(record.id))  # it is finished
        return _watched(found[1])

    async def revive(self, record: Record) -> tuple[Turn, dict[str, Any]]:
        """A kept call, matched again under the current policy."""
        if not (found := await self.kept(record)) or not found[1]["has_body"]:
            raise Refusal(Verdict.BLOCKED, "The request is not stored.")
        request, kept = found
        route = find_route(self._context.policy, request)
        if str(route.base) != kept["base"]:
            raise Refusal(Verdict.BLOCKED, "The API's upstream has changed since this call.")
        self.check_reach(request, route)
        try:
            caller, decoded = Caller(record.agent, record.run), await self.decode(request, route)
            turn = await self.admit(record.changed(), request, route, caller, *decoded)
        except (Unreadable, EvaluationError) as error:
            raise as_refusal(error) from None
        if turn.call.misfit and record.state is State.CLAIMED:
            raise as_refusal(Unreadable(str(turn.call.misfit)))
        turn.call.sent_at, turn.call.shadow = record.sent_at or None, False
        turn.facts.when_held = _watched(kept)
        return turn, kept


def _watched(kept: dict[str, Any]) -> dict[Ref, Any]:
    return {Ref(api, name, tuple(params)): fields for api, name, params, fields in kept["watched"]}


def is_in_shadow(request: Request, route: Route) -> bool:
    """For a request that could not be matched, and that cannot be read as an enforced action."""
    if route.api.shadow:
        return True
    action = _only_action(request, route)
    if not action or not action.shadow or request.method == "HEAD":
        return False
    may_hide_a_method = media_type(request.headers) in (FORM, MULTIPART)
    return not (
        may_hide_a_method or Payload(replace(request, body=b""), Bounds()).method_overrides()
    )


def _only_action(request: Request, route: Route) -> Action | None:
    """The call's action, if the method and path alone settle that."""
    if route.api.protocols or is_odd(request.path):
        return None
    segments = route.base.below(plain_segments(request.path))
    if route.api.resource_router.find(request.method, segments):
        return None  # its body may say which resource it reads
    found = route.api.action_router.find(request.method, segments)
    return found[0][0] if found and found[0][0].when is None else None
