"""Writes how a request was read into its event, and reads that back to match it again."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET

from checkvalve.core.call import Call, Operation, Scope
from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Request
from checkvalve.core.values import Repeated
from checkvalve.eventlog.events import CallEvent, LoggedReading, LoggedRequest
from checkvalve.eventlog.lost import Lost, NotRecorded, losses, restored, whole
from checkvalve.masking.masker import LONGEST_TEXT
from checkvalve.policy.functions.secrets import KINDS
from checkvalve.policy.model import Action, Api, Policy
from checkvalve.policy.redactor import Redactor
from checkvalve.wire.formtypes import typed
from checkvalve.wire.payload import Payload
from checkvalve.wire.protocols.base import Message

_ENDPOINT = re.compile(r"|.*/(mcp|graphql[^/]*)", re.IGNORECASE)  # of a protocol, below the base
_RUN_FACTS = ("calls", "writes", "model", "labels", "memory")


def write_request(
    call: Call, payload: Payload, message: Message, redactor: Redactor
) -> LoggedRequest:
    policy = redactor.policy
    logged = LoggedRequest(
        time=int(call.time),
        is_write=call.effect == "write",
        overrides=redactor.fields(payload.method_overrides()),
        protocols=sorted(policy.apis[call.api].protocols),
        guess=message.is_guess,
        form=bool(payload.form),
        schema=policy.action(call).schema_name,
        remembered=policy.remembered if call.run_facts else [],
        scanned=KINDS in call.inputs,
        unread=not isinstance(call.request.body, bytes),
    )
    for reading in (call, *call.other_readings) if call.operation or call.other_readings else ():
        op, schema = reading.operation, policy.action(reading).schema_name
        fields = (op.protocol, op.name, op.effect, op.label, op.plumbing) if op else None
        logged.readings.append(LoggedReading(fields, bool(op and op.args is not None), schema))
    if payload.form or payload.query:
        logged.repeated = redactor.fields(list(_repeated(call.inputs, [])))
    if not call.args and call.request.body:
        try:
            payload.inputs({"args"})
        except Unreadable:
            logged.unread = True
    return logged


def _repeated(value: Any, path: list[Any]) -> Iterator[list[Any]]:
    """Where a field was given twice, which JSON would show as an ordinary list."""
    if isinstance(value, Repeated):
        yield path
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, str):
                yield from _repeated(item, [*path, name])


@dataclass
class _RecordedCall(Call):
    proposal: Any = None

    def scope(self) -> Scope:
        scope = super().scope()
        scope["call"]["path"] = restored(self.path, "call.path", computed=True)
        scope["call"]["proposal"] = self.proposal
        return scope


class RecordedRequest:
    """An event in the place of a request, for the engine's matcher. Raises NotRecorded."""

    is_exact = False

    def __init__(self, policy: Policy, event: CallEvent) -> None:
        if not event.facts or not event.facts.request:
            raise NotRecorded("the call", "was too large to record")
        self._policy, self._event = policy, event
        self.facts, self.logged = event.facts, event.facts.request
        self._readings = self.logged.readings or [LoggedReading(None, False, self.logged.schema)]
        self._args = [event.args, *(other.args for other in self.facts.others)]
        self._actions = [event.action, *(other.action for other in self.facts.others)]

    def call(self) -> Call:
        event = self._event
        target = "/" + event.url.split("/", 3)[3]
        if len(target) >= LONGEST_TEXT and "?" not in target:
            raise NotRecorded("the path", "was too long to record")
        request = Request(event.method, "", target, Headers())
        who = event.call, self.logged.time, event.agent, event.api
        call = _RecordedCall(*who, request, event.method, "", "", event.run)
        if (link := event.link) and link.tool is not None:
            args = Lost("call.proposal.args")
            call.proposal = {"id": link.proposal, "name": link.tool, "args": args}
        call.run_facts = {name: Lost(f"run.{name}") for name in _RUN_FACTS}
        if isinstance(self.facts.run, dict):
            call.run_facts = restored(self.facts.run, "run")
        if isinstance(memory := call.run_facts["memory"], dict):
            for name in set(self._policy.remembered) - set(self.logged.remembered):
                memory[name] = Lost(f"run.memory.{name}")
        return call

    def message(self, path: str) -> Message:
        message, operations = Message(), []
        for slot, reading in enumerate(self._readings):
            if reading.operation:
                protocol, name, effect, *rest = reading.operation
                fields: list[Any] = [effect, self._args[slot] if reading.own_args else None, slot]
                operations.append(Operation(protocol, name, *fields, *rest))
        message.operations, message.is_guess = operations, self.logged.guess
        spoken = {operation.protocol for operation in operations}
        then, now = set(self.logged.protocols), self._policy.apis[self._event.api].protocols
        added, below = now - then - spoken, path.removeprefix(self.logged.base).rstrip("/")
        if spoken & then - now or "aws" in added or (added and _ENDPOINT.fullmatch(below)):
            raise NotRecorded("the request", "was read in another protocol")
        return message

    def method_overrides(self) -> list[str]:
        return list(whole(self.logged.overrides, "the method"))

    def _slot(self, call: Call) -> int | None:
        """Which of the recorded readings this one is."""
        if call.operation:
            return int(call.operation.slot)
        by_http = [at for at, reading in enumerate(self._readings) if not reading.own_args]
        return max(by_http, key=lambda at: self._actions[at] == call.action, default=None)

    def inputs(
        self, call: Call, needed: Collection[str], action: Action | None, path: dict[str, str]
    ) -> Scope:
        facts, slot = self.facts, self._slot(call)
        inputs = {"query": restored(facts.query or {}, "query"), "path": restored(path, "path")}
        for name, value in (("headers", facts.headers), ("body", facts.body)):
            if name in needed:
                inputs[name] = Lost(name) if value is UNSET else restored(value, name)
        has_own = slot is not None and self._readings[slot].own_args
        if slot is None or (self.logged.unread and not has_own):
            inputs["args"] = Lost("args")
        else:
            inputs["args"] = restored(self._args[slot], "args")
            is_text = self.logged.form or facts.query
            if facts.body is UNSET and inputs["args"] and not (is_text or has_own):
                inputs["body"] = restored(self._args[slot], "body")  # a JSON object is its own args
        for place in whole(self.logged.repeated, "the list of repeated fields"):
            _mark_repeated(inputs, place)
        if slot is not None and not has_own and not self._has_passed(slot, action):
            inputs["args"] = self._retyped(inputs["args"], action)
        return inputs

    def _has_passed(self, slot: int, action: Action | None) -> bool:
        return self._readings[slot].schema == (action.schema_name if action else "")

    def _retyped(self, args: Any, action: Action | None) -> Any:
        """The fields of a form or query are text until the schema gives them a type."""
        if isinstance(args, Lost):
            return args
        in_query = {name.partition("[")[0] for name in self.facts.query or ()}
        texts = {k: v for k, v in args.items() if self.logged.form or k in in_query}
        again = _as_text(texts)
        if action and action.validator:
            again = typed(again, action.validator.schema)
        return args | _agreed(texts, again, "args")

    def secret_kinds(self, call: Call, api: Api) -> Any:
        return (self.facts.secret_kinds or []) if self.logged.scanned else Lost("secrets()")

    def args_as_written(self, call: Call) -> Any:
        return {} if (slot := self._slot(call)) is None else self._args[slot]

    def is_known_to_fit(self, call: Call, action: Action) -> bool:
        if (slot := self._slot(call)) is not None and self._has_passed(slot, action):
            return True
        for loss in losses(call.args):
            raise loss
        return False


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
