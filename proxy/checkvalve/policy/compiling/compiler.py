"""Turns one well-shaped policy file into an Api, and notes each mistake on the way."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from checkvalve.core import stdio, tools
from checkvalve.core.address import BaseUrl
from checkvalve.core.values import parse_duration
from checkvalve.masking.masker import Masker
from checkvalve.masking.names import may_be_credential
from checkvalve.masking.scanner import Scanner, secret_parts
from checkvalve.policy.checks import Summary
from checkvalve.policy.compiling.expressions import (
    CHECKING,
    DECIDING,
    MATCHING,
    SETTLING,
    Fields,
    each,
    optional,
)
from checkvalve.policy.compiling.own_tools import fitted
from checkvalve.policy.compiling.requests import RequestCompiler
from checkvalve.policy.expressions import REQUEST_NAMES, Expression
from checkvalve.policy.model import (
    Action,
    Api,
    Breaker,
    Dedupe,
    Loops,
    Reground,
)
from checkvalve.policy.reading.document import Document, Path
from checkvalve.policy.schemas.building import SchemaMistake, build_validator

_VARIABLE = re.compile(r"\$\{env\.(\w+)\}")


class Compiler(RequestCompiler):
    def __init__(
        self, document: Document, environ: Mapping[str, str], shadow: bool, scanner: Scanner
    ) -> None:
        super().__init__(document)
        self.scanner = scanner
        self._shadow: bool = shadow or self.data.get("shadow", False)
        self.secret_variables: list[str] = []
        self._environ = environ

    def api(self, peers: Sequence["Compiler"], upstream: BaseUrl | None) -> Api:
        """`peers` are all files, this one included: `state` may name their resources."""
        data = self.data
        self._learn_resources(peers)
        written = self._upstreams(required=upstream is None)
        holds, mcp_tools = data.get("holds", {}), data.get("tools", {})
        is_stdio = stdio.base_of(self.name) in written
        if "command" in data and not is_stdio:
            self.note(("command",), "command is for `upstream: stdio`", "Remove it.")
        self._shared_rules = tuple(
            replace(self.rule(at, rule, {"path": ()}, MATCHING), is_top_level=True)
            for at, rule in each(("rules",), data.get("rules", []))
        )
        api = Api(
            name=self.name,
            file=self.document.file,
            upstreams=(upstream,) if upstream else written,
            replaced=written if upstream else (),
            dialect=data.get("dialect", "generic"),
            unmatched={"read": "allow", "write": "hold", **data.get("unmatched", {})},
            identity=self.expressions(("identity",), data.get("identity", []), REQUEST_NAMES),
            timeout=self.span(("timeout",), data.get("timeout", "10m")),
            hold_wait=parse_duration(holds.get("wait", "10s")),
            hold_expires=self.span(("holds", "expires"), holds.get("expires", "24h")),
            hold_release=holds.get("release", "send"),
            credentials=self._credentials(),
            inject=data.get("credentials", {}).get("inject", False),
            masker=Masker(data.get("redact", ()), self.scanner),
            certificate=self._certificate(),
            commands=tuple(data.get("command", ())),
            transcript=data.get("transcript", ""),
            aliases=data.get("aliases", {}),
            pins_tools=mcp_tools.get("pin", False),
            hidden_tools=tuple(mcp_tools.get("hide", ())),
            # One stdio server that has ended says nothing about the next.
            breaker=_breaker(data.get("breaker", False if is_stdio else {})),
            reground=optional(_reground, data.get("reground")),
            approved_models=optional(tuple, data.get("approved_models")),
            shadow=self._shadow,
            default_action=Action(
                "",
                rules=self._shared_rules,
                outcome=self._outcome((), {}, {"state": (), "vars": ()}),
                loops=self._loops({}),
                shadow=self._shadow,
            ),
            resources={name: self._resource(name) for name in self.reads},
            actions={name: self._action(name) for name in data.get("actions", {})},
        )
        return fitted(self, api)

    def _filled(self, path: Path, text: str) -> str:
        def variable(found: re.Match[str]) -> str:
            if not self._environ.get(found[1]):
                self.note(path, f"the variable {found[1]} is not set", "Set it before starting.")
            return self._environ.get(found[1], "")

        return _VARIABLE.sub(variable, text)

    def _upstreams(self, *, required: bool) -> tuple[BaseUrl, ...]:
        if self.data["upstream"] in ("stdio", ["stdio"]):
            return (stdio.base_of(self.name),)
        if self.data["upstream"] in ("model", ["model"]):
            return (tools.base_of(self.name),)
        urls = []
        noted = len(self.mistakes)
        for path, text in each(("upstream",), self.data["upstream"]):
            filled = self._filled(path, text)
            try:
                urls.append(BaseUrl.parse(filled))
            except ValueError as error:
                if filled == text or len(self.mistakes) == noted:
                    self.note(path, str(error), "Write one such as https://api.example.com.")
        if not required:
            del self.mistakes[noted:]
        return tuple(urls)

    def _credentials(self) -> dict[str, str] | None:
        if "credentials" not in self.data:
            return None
        headers = {}
        given = self.data["credentials"]
        if "headers" not in given and (given.get("inject") or "certificate" not in given):
            self.note(("credentials",), "'headers' is missing", "Add it; {} if none is needed.")
        for name, text in given.get("headers", {}).items():
            path = ("credentials", "headers", name)
            self.secret_variables += _VARIABLE.findall(text)
            headers[name] = self._filled(path, text).strip()
            if may_be_credential(name) or name.lower() == "cookie" or _VARIABLE.search(text):
                self.scanner.know(secret_parts(headers[name]))
                self.scanner.know(self._environ.get(n, "").strip() for n in _VARIABLE.findall(text))
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not headers[name].isprintable():
                self.note(path, f"{name!r} cannot be sent as a header", "Remove line breaks.")
        return headers

    def _certificate(self) -> tuple[str, str] | None:
        if not (files := self.data.get("credentials", {}).get("certificate")):
            return None
        folder = os.path.dirname(os.path.abspath(self.document.file))
        cert, key = (
            self._filled(("credentials", "certificate", n), files[n]) for n in ("cert", "key")
        )
        cert, key = (os.path.join(folder, os.path.expanduser(file)) for file in (cert, key))
        return cert, key

    def _action(self, name: str) -> Action:
        path: Path = ("actions", name)
        entry = self.data["actions"][name]
        patterns = tuple(
            self._pattern(at, *self._request(at, text))
            for at, text in each((*path, "match"), entry["match"])
        )
        state: dict[str, Expression] = {}
        values: dict[str, Expression] = {}
        # The two dicts grow as they are compiled, so each entry sees only those before it.
        fields = {"path": {n for p in patterns for n in p.names}, "state": state, "vars": values}
        for key, source in entry.get("state", {}).items():
            state[key] = self._state_entry((*path, "state", key), source, fields)
        for key, source in entry.get("vars", {}).items():
            values[key] = self.expression((*path, "vars", key), source, DECIDING, fields)
        when = None
        if "when" in entry:
            at = (*path, "when")
            when = self.expression(at, entry["when"], MATCHING, fields, condition=True)
        rules = each((*path, "rules"), entry.get("rules", []))
        return Action(
            name=name,
            patterns=patterns,
            when=when,
            effect=entry.get("effect", "read" if "model" in entry else None),
            validator=self._validator((*path, "schema"), entry.get("schema")),
            state=state,
            vars=values,
            rules=(*self._shared_rules, *(self.rule(at, rule, fields) for at, rule in rules)),
            dedupe=self._dedupe((*path, "dedupe"), entry.get("dedupe", False), fields),
            repeatable=entry.get("dedupe") is False,
            outcome=self._outcome(path, entry.get("outcome", {}), fields),
            idempotent=entry.get("idempotent", False),
            upstream_key=entry.get("upstream_key"),
            reconcile=self._reconcile((*path, "reconcile"), entry.get("reconcile"), fields),
            undo=self._undo((*path, "undo"), entry.get("undo"), {**fields, "after": state}),
            irreversible=entry.get("irreversible"),
            shadow=self._shadow or entry.get("shadow", False),
            # A model's calls all differ, and would hide a loop of the tool calls between them.
            loops=None if "model" in entry else self._loops(entry.get("loops", {})),
            **self._after_sending(path, entry, {**fields, "after": state}),
        )

    def _after_sending(self, path: Path, entry: dict[str, Any], fields: Fields) -> dict[str, Any]:
        found: dict[str, Any] = {
            "response_validator": self._validator(
                (*path, "response_schema"), entry.get("response_schema")
            ),
            "verify": self._expectations(
                (*path, "verify"), entry.get("verify", []), fields, CHECKING
            ),
            "remember": {
                name: self.expression((*path, "remember", name), source, CHECKING, fields)
                for name, source in entry.get("remember", {}).items()
            },
        }
        if "model" in entry:
            found["model"] = self.expression((*path, "model"), entry["model"], SETTLING, fields)
        if summary := entry.get("summary"):
            at, kept = (*path, "summary"), summary.get("preserves", [])
            found["summary"] = Summary(
                summary.get("name", str(path[-1])),
                self.expression((*at, "value"), summary["value"], CHECKING, fields),
                self.expressions((*at, "preserves"), kept, (*CHECKING, "summary"), fields),
            )
        return found

    def _loops(self, own: Any) -> Loops | None:
        shared = self.data.get("loops", {})
        if own is False or (shared is False and not own):
            return None
        entry = {**(shared or {}), **own}
        return Loops(**{**entry, "window": parse_duration(entry.get("window", "10m"))})

    def _state_entry(self, path: Path, source: Any, fields: Fields) -> Expression:
        for peer in self._peers:
            call = rf"\b{peer.name.replace('-', '_')}\.\w+\s*\("
            if peer is not self and re.search(call, str(source)) and "credentials" not in peer.data:
                hint = f"Add credentials.headers to {peer.document.file}; {{}} if it needs none."
                self.note(path, f"this call's credential cannot be sent to {peer.name}", hint)
        return self.expression(path, source, self._naming, fields)

    def _validator(self, path: Path, schema: Any) -> Any:
        try:
            return optional(build_validator, schema)
        except SchemaMistake as first:
            for mistake in (first, *first.others):
                self.note((*path, *mistake.path), mistake.cause, mistake.hint)
            return None

    def _dedupe(self, path: Path, entry: Any, fields: Fields) -> Dedupe | None:
        if entry is False:
            return None
        entry = {} if entry is True else entry
        if "scope" in entry and "key" not in entry:
            self.note((*path, "scope"), "scope applies only to a key", "Add key, or remove scope.")
        return Dedupe(
            window=parse_duration(entry.get("window", "24h")),
            ignore=tuple(entry.get("ignore", ())),
            then=entry.get("then", "replay"),
            key=self.expressions((*path, "key"), entry.get("key", []), DECIDING, fields),
            scope=entry.get("scope", "identity"),
            retry=parse_duration(entry.get("retry", "0s")),
        )


def _reground(entry: dict[str, Any]) -> Reground:
    return Reground(entry["after"], entry.get("then", "stale"))


def _breaker(entry: Any) -> Breaker | None:
    if entry is False:
        return None
    breaker = Breaker(entry.get("failures", Breaker.failures))
    return replace(breaker, cooldown=parse_duration(entry.get("cooldown", "30s")))
