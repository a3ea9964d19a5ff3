"""Finds a call's action, for each operation in the request and each way to read it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

from checkvalve.core.address import Segments, literal_segments, loose_segments, plain_segments
from checkvalve.core.call import Call, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Request
from checkvalve.core.values import canonical
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.engine.guards.registry import guards_for
from checkvalve.engine.request.routing import Route
from checkvalve.engine.stages import Matched, ResourceView
from checkvalve.engine.state.accounts import Account
from checkvalve.policy.functions.secrets import KINDS
from checkvalve.policy.model import Action, Api, Outcome, Policy
from checkvalve.policy.redactor import Redactor
from checkvalve.policy.routes import READ_METHODS
from checkvalve.policy.schemas.building import why_unfit
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import PLAIN, Message
from checkvalve.wire.secrets import outgoing

# The main reading with the others attached, and what is to be said of the request as a whole.
_Match = tuple[Call, Action, Message, list[ResourceView]]
_NOBODY = Account()


class RequestSource(Protocol):
    """What the matcher reads: a request, or for a replay an event."""

    is_exact: bool  # no value is masked or cut short

    def method_overrides(self) -> list[str]: ...

    def inputs(
        self, call: Call, needed: Collection[str], action: Action | None, path: dict[str, str]
    ) -> Scope: ...

    def secret_kinds(self, call: Call, api: Api) -> Any: ...

    def args_as_written(self, call: Call) -> Any: ...

    def is_known_to_fit(self, call: Call, action: Action) -> bool: ...


@dataclass
class SentRequest:
    """A live request, as the matcher reads it. A replay has a recorded one."""

    payload: Payload
    is_exact: bool = True
    _secret_kinds: list[str] | None = None  # the same for each operation in a batch

    def method_overrides(self) -> list[str]:
        return self.payload.method_overrides()

    def inputs(
        self, call: Call, needed: Collection[str], action: Action | None, path: dict[str, str]
    ) -> Scope:
        if call.operation and call.operation.args is not None:
            return {
                **self.payload.inputs(set(needed) - {"args"}),
                "args": call.operation.args,
                "path": path,
            }
        schema = action.validator.schema if action and action.validator else None
        return {**self.payload.inputs(needed, schema), "path": path}

    def secret_kinds(self, call: Call, api: Api) -> Any:
        if self._secret_kinds is None:
            carried = outgoing(call.request, self.payload, api.credentials or ())
            self._secret_kinds = api.masker.scanner.kinds(carried)
        return self._secret_kinds

    def args_as_written(self, call: Call) -> Any:
        return call.args

    def is_known_to_fit(self, call: Call, action: Action) -> bool:
        return False


def _is_odd(path: str) -> bool:
    return "%" in path or ";" in path or "\\" in path or ".." in path


def only_action(request: Request, route: Route) -> Action | None:
    """The call's action, if the method and path alone settle that."""
    if route.api.protocols or _is_odd(request.path):
        return None
    segments = route.base.below(plain_segments(request.path))
    if route.api.resource_router.find(request.method, segments):
        return None  # its body may say which resource it reads
    found = route.api.action_router.find(request.method, segments)
    return found[0][0] if found and found[0][0].when is None else None


class Matcher:
    def __init__(
        self, policy: Policy, route: Route, source: RequestSource, payload: Payload
    ) -> None:
        self._policy, self._api, self._base = policy, route.api, route.base
        self._source, self._payload = source, payload

    def match(
        self, call: Call, message: Message, account: Account = _NOBODY, *, websocket: bool = False
    ) -> Matched:
        """One enforced operation or reading is enough for the whole request to be enforced."""
        call, action, message, views = self._match(call, message)
        calls = [call, *call.other_readings]
        call.shadow = all(self._action(reading).shadow for reading in calls)
        call.misfit = next((reading.misfit for reading in calls if reading.misfit), None)
        call.effect = "read" if websocket else call.effect
        return Matched(
            call=call,
            policy=self._policy,
            api=self._api,
            base=self._base,
            action=action,
            payload=self._payload,
            message=message,
            account=account,
            views=views,
            guards=guards_for(self._policy, call),
            is_websocket=websocket,
        )

    def _match(self, call: Call, message: Message) -> _Match:
        if message.problem:
            raise message.problem
        plain = self._base.below(plain_segments(call.request.path))
        overrides = [m for m in self._source.method_overrides() if m != call.method]
        is_simple = not overrides and call.method != "HEAD" and not _is_odd(call.request.path)
        if is_simple and not message.operations:
            views = self._read_as(call, plain)
            return call, self._action(call), message, views

        parts = [replace(call, operation=operation) for operation in message.operations]
        views = [
            s for part in parts for s in self._read_as(part, plain, by_path=not message.is_guess)
        ]
        if message.is_guess:
            parts, views = [part for part in parts if part.action], []
            message = message if parts else PLAIN
        readings = [replace(call, method=method) for method in overrides]
        if not parts or message.is_guess:
            readings.append(replace(call))
        for reading in readings:
            seen = self._read_as(reading, plain)
            views = [] if overrides else views + seen
        readings += [] if is_simple else self._guesses(call, plain, overrides, parts + readings)
        return self._combine(parts, readings, message, views)

    def _guesses(
        self, call: Call, plain: Segments | None, overrides: list[str], known: list[Call]
    ) -> list[Call]:
        """Only some servers would route it so, and so these count only if an action names them."""
        paths = {
            self._base.below(read(call.request.path)) for read in (loose_segments, literal_segments)
        }
        odd = sorted(path for path in paths if path and path != plain)
        routes = [(method, path) for method in (*overrides, call.method) for path in odd]
        if call.method == "HEAD" and plain is not None and not any(r.operation for r in known):
            routes.append(("GET", plain))
        guesses: list[Call] = []
        for method, path in routes:
            guess = replace(call, method=method)
            self._read_as(guess, path)
            if guess.action and all(guess.action != other.action for other in known + guesses):
                guesses.append(guess)
        return guesses

    def _action(self, call: Call) -> Action:
        return self._api.default_action if call.action is None else self._api.actions[call.action]

    def _combine(
        self, parts: list[Call], readings: list[Call], message: Message, views: list[ResourceView]
    ) -> _Match:
        """`parts` all happen. Of `readings`, at most one does."""

        def weight(call: Call) -> tuple[Any, ...]:
            action = self._action(call)
            window = action.dedupe.window if action.dedupe else 0
            return call.effect == "write", window, bool(action.state), call.action is not None

        main = max([*parts, *readings], key=weight)
        main.other_readings = [part for part in parts if part is not main] + [
            r for r in readings if r is not main and (r.action is None or r.action != main.action)
        ]
        action = self._action(main)
        writes = [part for part in parts if part.effect == "write"]
        if message.is_batch and len(parts) > 1:  # a read-back gives one reply, not one for each
            action = replace(action, reconcile=None)
        if len(writes) > 1:
            self._refuse_repeats(writes)
            # One call's read-back, key or conditions say nothing about the others in the request.
            action = replace(
                action,
                reconcile=None,
                upstream_key=None,
                outcome=Outcome(),
                dedupe=action.dedupe
                and replace(action.dedupe, ignore=self._ignored_by_all(writes)),
                idempotent=all(self._action(part).idempotent for part in writes),
                repeatable=all(self._action(part).repeatable for part in writes),
            )
        return main, action, message, views if main.effect == "read" else []

    def _ignored_by_all(self, writes: list[Call]) -> tuple[str, ...]:
        rules = [self._action(part).dedupe for part in writes]
        return tuple(
            sorted(set.intersection(*(set(rule.ignore if rule else ()) for rule in rules)))
        )

    def _refuse_repeats(self, writes: list[Call]) -> None:
        said = set()
        for part in writes if self._source.is_exact else ():  # masked, two may only look equal
            assert part.operation
            words = (part.operation.name, canonical(part.operation.args))
            if part.operation.name and words in said and not self._action(part).repeatable:
                reason = f"The request holds the same write, {part.operation}, more than once."
                raise Refusal(Verdict.INVALID, reason)
            said.add(words)

    def _read_as(
        self, call: Call, segments: Segments | None, *, by_path: bool = True
    ) -> list[ResourceView]:
        """Fills in the call's action, inputs and effect, and checks its schema."""
        operation = call.operation
        call.effect = "read" if call.method in READ_METHODS else "write"
        if operation:
            call.effect, call.needs_no_action = operation.effect, operation.plumbing
        if segments is None:
            call.path = "/" + "/".join(plain_segments(call.request.path))
            call.inputs = self._inputs(call, self._api.every_call_reads, None, {})
            return []
        call.path = "/" + "/".join(segments)
        # Rules for the endpoint as a whole must not keep a client from connecting.
        where = segments if by_path and not call.needs_no_action else None
        action = self._first_action(call, where)
        views = self._views(call, where) if self._api.resources else []
        # A list is known by its path alone, which on POST may be that of every write.
        by_name = operation and operation.args is not None
        if any(not s.listing or by_name or call.effect == "read" for s in views):
            call.effect, call.needs_no_action = "read", True
        if action:
            call.effect = action.effect or call.effect
            if action.validator and not self._source.is_known_to_fit(call, action):
                self._check_schema(call, action)
        return views if call.effect == "read" else []

    def _check_schema(self, call: Call, action: Action) -> None:
        def shown_args() -> Any:
            return Redactor.of(self._policy, call).fields(call.args, clip=False, parent="args")

        if why := why_unfit(action.validator, call.args, shown_args):
            call.misfit = Unreadable(why)

    def _first_action(self, call: Call, segments: Segments | None) -> Action | None:
        for action, params in self._api.action_router.find(call.method, segments, call.operation):
            call.action = action.name
            needed = action.when.reads if action.when else action.reads
            call.inputs = self._inputs(call, needed, action, params)
            if action.when is None:
                return action
            if action.when.holds(call.scope()):
                call.inputs.update(self._inputs(call, action.reads, action, params))
                return action
        api = self._api
        needed = api.default_action.reads if call.effect == "write" else api.every_call_reads
        call.action, call.inputs = None, self._inputs(call, needed, None, {})
        return None

    def _inputs(
        self, call: Call, needed: Collection[str], action: Action | None, path: dict[str, str]
    ) -> Scope:
        inputs = self._source.inputs(call, needed, action, path)
        if KINDS in needed:
            inputs[KINDS] = self._source.secret_kinds(call, self._api)
        return inputs

    def _views(self, call: Call, segments: Segments | None) -> list[ResourceView]:
        operation = call.operation
        if operation and operation.protocol == "graphql" and operation.effect == "write":
            return []  # a mutation may have a query's name
        # An operation's arguments are not the HTTP fields that a path's read is recognised by.
        by_path = None if operation and operation.args is not None else segments
        views = []
        for (resource, listing), path in self._api.resource_router.find(
            call.method, by_path, operation
        ):
            params = (
                () if listing else resource.read.recognise(path, self._source.args_as_written(call))
            )
            if params is not None:
                views.append(ResourceView(resource, listing, path, params, operation))
        return views
