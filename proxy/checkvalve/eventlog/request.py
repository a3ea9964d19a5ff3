"""Reads back a call as `engine.evidence` recorded it, and matches it under another policy.

What was masked, clipped or never recorded becomes a `Lost` value, which stops any expression that
reads it. So a verdict never rests on `***`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from checkvalve.core.address import BaseUrl, Segments
from checkvalve.core.call import Call, Operation, Scope
from checkvalve.core.http import Headers, Request
from checkvalve.core.masking import JSON_TEXT, MASK
from checkvalve.core.values import Repeated
from checkvalve.engine.request.matching import Matcher
from checkvalve.engine.request.routing import Route
from checkvalve.engine.turn import Sighting
from checkvalve.eventlog.facts import schema_name
from checkvalve.policy.expressions import Expression, Failed
from checkvalve.policy.model import Action, Api, Policy
from checkvalve.wire.formtypes import typed
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message

Event = dict[str, Any]

_CLIPPED = re.compile(r"… [0-9]+ more\Z")
_LONGEST_TARGET = 2000
_ENDPOINT = re.compile(r"|.*/(mcp|graphql[^/]*)", re.IGNORECASE)  # of a protocol, below the base
_NULL_CHECK = re.compile(r"(?<=\w)(?=\s*[!=]=\s*null\b)")
_RUN_FACTS = ("calls", "writes", "model", "labels", "memory")


class NotRecorded(Exception):
    def __init__(self, fact: str, why: str = "was not recorded") -> None:
        super().__init__(f"{fact} {why}")
        self.fact = fact


class Lost(Failed):
    def __init__(self, fact: str, why: str = "was not recorded") -> None:
        self._problem = fact, why

    @property
    def error(self) -> NotRecorded:  # type: ignore[override]
        return NotRecorded(*self._problem)


def restored(value: Any, name: str, *, computed: bool = False) -> Any:
    """A copy with `Lost` for each part that is not as it was. Computed text may hold a mask."""
    if isinstance(value, dict):
        return {k: restored(v, f"{name}.{k}", computed=computed) for k, v in value.items()}
    if isinstance(value, list):
        if value and isinstance(value[-1], str) and _CLIPPED.match(value[-1]):
            return Lost(name, "was too long to record")
        return [restored(item, name, computed=computed) for item in value]
    if isinstance(value, str):
        if MASK in value and (computed or value == MASK or JSON_TEXT.match(value)):
            return Lost(name, "is masked in the log")
        if value.endswith(" more") and _CLIPPED.search(value):
            return Lost(name, "was too long to record")
    return value


def losses(value: Any) -> Iterator[NotRecorded]:
    if isinstance(value, Lost):
        yield value.error
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from losses(item)


def whole(value: Any, name: str) -> Any:
    for loss in losses(restored(value, name)):
        raise loss
    return value


def spare_null_checks(policy: Policy) -> None:
    """Lets `state.x != null` be decided although a field of x is lost.

    An expression is handed only the fields that it names, so here that check names a made-up one.
    """
    for api in policy.apis.values():
        for action in (api.default_action, *api.actions.values()):
            for expression in action.expressions:
                narrower = _NULL_CHECK.sub(".only_its_presence", expression.source)
                names = list(expression.reads)
                expression._given = Expression(narrower, expression._program, names)._given


class _RecordedCall(Call):
    def scope(self) -> Scope:
        scope = super().scope()
        scope["call"]["path"] = restored(self.path, "call.path", computed=True)
        return scope


class _RecordedPayload(Payload):
    def __init__(self, overrides: list[str]) -> None:
        self._overrides = overrides

    def method_overrides(self) -> list[str]:
        return self._overrides


class Recording(Matcher):
    """The engine's own matcher, with the event in the place of the request."""

    def __init__(self, policy: Policy, api: Api, event: Event) -> None:
        self._policy, self._event = policy, event
        self.facts: Event = event["facts"]
        self.request: Event = self.facts["request"]
        overrides = whole(self.request.get("overrides", []), "the method")
        base = BaseUrl("https", "", None, self.request.get("base", ""))
        super().__init__(Route(api, base), _RecordedPayload(overrides))
        plain = {"operation": None, "own_args": False, "schema": self.request.get("schema", "")}
        shapes = whole(self.request.get("readings", [plain]), "the list of operations")
        given = [{**self.facts, "action": event["action"]}, *self.facts.get("others", ())]
        self.readings = [{**g, **shape} for g, shape in zip(given, shapes, strict=True)]

    def call(self) -> Call:
        """Raises as the engine's matcher does, or NotRecorded."""
        event = self._event
        target = "/" + event["url"].split("/", 3)[3]
        if len(target) >= _LONGEST_TARGET and "?" not in target:
            raise NotRecorded("the path", "was too long to record")
        request = Request(event["method"], "", target, Headers())
        who = event["call"], self.request["time"], event["agent"], event["api"]
        call = _RecordedCall(*who, request, event["method"], "", "", event["run"])
        call.run_facts = self._run_facts()
        found = self.match(call, self._message(request.path)).call
        if found.misfit:
            raise found.misfit
        return found

    def _message(self, path: str) -> Message:
        message = Message()
        message.is_guess = self.request.get("guess", False)
        operations = []
        for slot, reading in enumerate(self.readings):
            if reading["operation"]:
                protocol, name, effect, label, plumbing = reading["operation"]
                args = reading.get("args", {}) if reading["own_args"] else None
                operations.append(Operation(protocol, name, effect, args, slot, label, plumbing))
        message.operations, spoken = operations, {operation.protocol for operation in operations}
        then, now = set(self.request.get("protocols", ())), self._api.protocols
        added = now - then - spoken
        below = path.removeprefix(self._base.path).rstrip("/")
        if spoken & then - now or "aws" in added or (added and _ENDPOINT.fullmatch(below)):
            raise NotRecorded("the request", "was read in another protocol")
        return message

    def _run_facts(self) -> Scope:
        if "run" not in self.facts:
            return {name: Lost(f"run.{name}") for name in _RUN_FACTS}
        run: Scope = restored(self.facts["run"], "run")
        if isinstance(run["memory"], dict):
            for name in set(self._policy.remembered) - set(self.request.get("remembered", ())):
                run["memory"][name] = Lost(f"run.memory.{name}")
        return run

    def _reading(self, call: Call) -> Event | None:
        if call.operation:
            reading: Event = self.readings[call.operation.slot]
            return reading
        by_http = [reading for reading in self.readings if not reading["own_args"]]
        return max(by_http, key=lambda r: r["action"] == call.action, default=None)

    def _inputs(self, call: Call, needed: Any, action: Action | None = None) -> Scope:
        facts, reading = self.facts, self._reading(call)
        inputs = {"query": restored(facts.get("query", {}), "query")}
        for name in {"headers", "body"} & set(needed):
            inputs[name] = restored(facts[name], name) if name in facts else Lost(name)
        if reading is None or (self.request.get("unread") and not reading["own_args"]):
            inputs["args"] = Lost("args")
        else:
            inputs["args"] = restored(reading.get("args", {}), "args")
            is_text = self.request.get("form") or facts.get("query")
            if "body" not in facts and inputs["args"] and not (is_text or reading["own_args"]):
                inputs["body"] = restored(reading["args"], "body")  # a JSON object is its own args
        for path in whole(self.request.get("repeated", []), "the list of repeated fields"):
            _mark_repeated(inputs, path)
        if reading and not reading["own_args"] and reading["schema"] != schema_name(action):
            inputs["args"] = self._retyped(inputs["args"], action)
        return inputs

    def _retyped(self, args: Any, action: Action | None) -> Any:
        """The fields of a form or query are text until the schema gives them a type."""
        if isinstance(args, Lost):
            return args
        in_query = {name.partition("[")[0] for name in self.facts.get("query", ())}
        texts = {k: v for k, v in args.items() if self.request.get("form") or k in in_query}
        again = _as_text(texts)
        if action and action.validator:
            again = typed(again, action.validator.schema)
        return args | _agreed(texts, again, "args")

    def _first_action(self, call: Call, segments: Segments | None) -> Action | None:
        action = super()._first_action(call, segments)
        call.inputs["path"] = restored(call.inputs["path"], "path")
        return action

    def _check_schema(self, call: Call, action: Action) -> None:
        reading = self._reading(call)
        if not reading or reading["schema"] != schema_name(action):  # else it has passed
            for loss in losses(call.args):
                raise loss
            super()._check_schema(call, action)

    def _sightings(self, call: Call, segments: Segments | None) -> list[Sighting]:
        """Any text serves to tell whether the call is a resource's read."""
        inputs, reading = call.inputs, self._reading(call)
        call.inputs = {"args": reading.get("args", {}) if reading else {}}
        try:
            return super()._sightings(call, segments)
        finally:
            call.inputs = inputs

    def _refuse_repeats(self, writes: list[Call]) -> None:
        """They passed this check once, and two that differ may look equal when masked."""


def _mark_repeated(value: Any, path: list[Any]) -> None:
    for step in path[:-1]:
        if not isinstance(value, dict | list) or (isinstance(value, dict) and step not in value):
            return
        value = value[step]
    if isinstance(value, dict) and isinstance(value.get(path[-1]), list):
        value[path[-1]] = Repeated(value[path[-1]])


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return type(value)(map(_as_text, value))
    return value if isinstance(value, str | Lost) else json.dumps(value)


def _agreed(then: Any, now: Any, name: str) -> Any:
    """A value that was given a type no longer says how it was spelt: true may have been `1`."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: _agreed(then[key], now[key], f"{name}.{key}") for key in then}
    if isinstance(then, list) and isinstance(now, list):
        return type(now)(_agreed(old, new, name) for old, new in zip(then, now, strict=True))
    if isinstance(then, str | Lost) or (type(then), then) == (type(now), now):
        return now
    return Lost(name, "was recorded with the type that the old schema gave it")
