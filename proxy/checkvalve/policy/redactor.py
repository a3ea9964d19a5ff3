"""The one way by which anything of a call gets into an event, a queue item, a notice or a reason.

A secret is known by its name or its shape: see `masking`. Copies of a named one have other names,
or none, and are found in two ways. An expression's result loses the secrets among the values that
this expression reads. Any other text loses every secret of the call.

Masking must not become a way to hide things from a reviewer. So the policy's own words are never
touched, and a value that the call also shows under an ordinary name does not count as a secret.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from checkvalve.core.address import loose_segments, plain_segments
from checkvalve.core.call import Call, Scope
from checkvalve.core.values import Redacted, as_text
from checkvalve.core.verdicts import Facts, Machine
from checkvalve.masking.masker import LONGEST_TEXT, MASK, SHORTEST_SECRET, Masker, scalars, without
from checkvalve.masking.names import URL_SECRETS
from checkvalve.policy.cel_text import Reads
from checkvalve.policy.expressions import EvaluationError, Expression
from checkvalve.policy.model import Api, Policy
from checkvalve.policy.secret_copies import secret_copies
from checkvalve.policy.templates import Template

_LARGEST_UNREAD_BODY = 64 * 1024
# `Bearer X` and `a=X; b=Y` are quoted as X and Y.
_PART = re.compile(r"(?i)(?:^(?:bearer|basic|token) |[ =](?=[^\s=;,]{8}))([^\s=;,]+)")


@dataclass(frozen=True)
class Redactor:
    """Costs nothing until it is used. With no API, it hides what any API's `redact` names."""

    policy: Policy
    api: str = ""
    call: Call | None = None
    facts: Facts | None = None
    more: Any = None  # other data whose secrets may have been copied, such as a reply
    known: Collection[str] = ()  # values that are secrets under any name

    @staticmethod
    def of(policy: Policy, call: Call, facts: Facts | None = None) -> "Redactor":
        return Redactor(policy, call.api, call, facts)

    def seeing(self, more: Any) -> "Redactor":
        return replace(self, more=more)

    def fields(self, value: Any, *, clip: bool = True, parent: str = "") -> Any:
        """For data that still has its own names, such as arguments, a body or a resource."""
        return without(self._masker.mask(value, clip=clip, parent=parent), self.known)

    def headers(self, headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        return self._masker.headers(headers)

    def computed(self, value: Any, *, parent: str = "") -> Any:
        """For data that was worked out, and so may hold a secret under any name."""
        if not value:
            return value
        return self.fields(without(value, self._copied_into(value)), parent=parent)

    def text(self, text: str) -> Redacted:
        if isinstance(text, Redacted):
            return text
        return Redacted(without(self._masker.free_text(text), self._copied_into(text)))

    def error(self, error: Exception) -> Redacted:
        """An expression's error quotes the policy, and only its detail comes from the call."""
        if not isinstance(error, EvaluationError):
            return self.text(str(error))
        before, _, after = str(error).rpartition(error.detail or "\0")
        return Redacted(before + self.text(error.detail) + after)

    def result(self, expression: Expression, value: Any, scope: Scope) -> Any:
        """For a value that the expression gave in this scope."""
        found: set[str] = set()
        shown = self._masker.mask(self._inputs(expression, scope), clip=False, found=found)
        return self.fields(without(value, _unshown(_with_parts(found), shown)), clip=False)

    def variables(self, scope: Scope) -> Any:
        """The scope's `vars`."""
        made_by, values = self._vars_of(scope), scope.get("vars", {})
        return self.fields({n: self.result(made_by[n], v, scope) for n, v in values.items()})

    def reason(self, template: Template, scope: Scope) -> Redacted:
        parts = (
            part if isinstance(part, str) else as_text(self.result(part, part.value(scope), scope))
            for part in template.parts
        )
        return Redacted("".join(parts))

    def url(self, url: str, *, clip: bool = True) -> Redacted:
        """For a whole URL, or a path with its query."""
        path, mark, query = self._masker.target(url).partition("?")
        if parts := [part for secret in self._path_secrets for part in secret.split("/") if part]:
            start = len(re.findall(r"^(?:\w+://[^/]*)?", path)[0])
            path = path[:start] + "/".join(
                MASK if any(part in unquote(segment) for part in parts) else segment
                for segment in path[start:].split("/")
            )
        shown = without(path + mark + query, self.known)
        return Redacted(shown[: LONGEST_TEXT + path.find("/", 8)] if clip else shown)

    def key_of(self, machine: Machine) -> Redacted:
        is_secret = machine.workflow in secret_copies(self.policy).keys
        return self.text(MASK if is_secret else machine.key)

    def secrets(self) -> set[str]:
        """Those of the call's data, in every spelling, for masking what is made from it later."""
        return _spellings(_unshown(*self._masked_data))

    @cached_property
    def _api(self) -> Api | None:
        return self.policy.apis.get(self.api)

    @cached_property
    def _masker(self) -> Masker:
        masker = self._api.masker if self._api else self.policy.masker
        # A resource of another API has that API's `redact`.
        if others := {ref.api for ref in (self.facts.fetched if self.facts else ())} - {self.api}:
            names = (name for api in others for name in self.policy.apis[api].masker.redact)
            masker = Masker([*masker.redact, *names], masker.scanner)
        hidden = list(secret_copies(self.policy).fields)
        if self.call and (query := self.call.request.query):
            given = {unquote_plus(field.partition("=")[0]) for field in query.split("&")}
            hidden += [(where, n) for where in ("query", "args") for n in URL_SECRETS if n in given]
        return masker.also([*hidden, ("call", "path")] if self._path_secrets else hidden)

    @cached_property
    def _path_secrets(self) -> set[str]:
        """From the patterns alone, as a call may be refused before it is matched."""
        if not (self.call and self._api and self._api.secret_patterns):
            return set()
        api, request = self._api, self.call.request
        named = [call.inputs.get("path", {}) for call in self._calls]
        for read in (plain_segments, loose_segments):
            for path in filter(None, (base.below(read(request.path)) for base in api.upstreams)):
                fitting = [params for _, params in api.resource_router.find(request.method, path)]
                for action, params in api.action_router.find(request.method, path):
                    fitting.append(params)
                    if action.when is None:
                        break
                # A call that nothing names may still go to such a path, or to one below it.
                named += fitting or [
                    pattern.match(pattern.method, path[: len(pattern.segments)]) or {}
                    for pattern in api.secret_patterns
                ]
        values = (value for params in named for n, value in params.items() if api.masker.hides(n))
        return set(scalars(list(values)))

    @property
    def _calls(self) -> list[Call]:
        return [self.call, *self.call.other_readings] if self.call else []

    @cached_property
    def _masked_data(self) -> tuple[set[str], Any]:
        """The secrets of the call's data, and that data as it is shown."""
        found = set(self._path_secrets)
        in_events: list[Any] = [call.inputs for call in self._calls]
        others = [self.more]
        if self.call:
            others.append({"run": self.call.run_facts})
            body = self.call.request.body
            if not self.call.args and isinstance(body, bytes) and len(body) <= _LARGEST_UNREAD_BODY:
                found |= self._masker.secrets_in(body.decode(errors="replace"))
        if facts := self.facts:
            flows = [{"flow": machine.flow} for machine in facts.machines.values()]
            in_events += [facts.state, facts.other_states]
            others += [*facts.fetched.values(), *flows]
        shown, _ = self._masker.mask([in_events, others], clip=False, found=found)
        return found, shown

    @cached_property
    def _all_secrets(self) -> set[str]:
        found = set((self._api.credentials or {}).values() if self._api else ())
        if self.call:
            self._masker.headers(self.call.request.headers.items(), found)
            self._masker.target(self.call.request.target, found)
        return _with_parts(found) | self._masked_data[0]

    def _copied_into(self, value: Any) -> set[str]:
        text = "\n".join(scalars(value))
        long = {secret for secret in self._all_secrets if len(secret) >= SHORTEST_SECRET}
        copied = {secret for secret in _spellings(long) if secret in text}
        return {*self.known, *(copied and _unshown(copied, self._masked_data[1]))}

    def _vars_of(self, scope: Scope) -> dict[str, Expression]:
        action = self._api.actions.get(scope.get("call", {}).get("action")) if self._api else None
        return action.vars if action else {}

    def _inputs(self, expression: Expression, scope: Scope) -> list[Any]:
        """What an expression reads, and what the `vars` that it reads were made from."""
        readers = expression.with_vars(self._vars_of(scope))
        inputs = [_picked(scope, reader.reads) for reader in readers]
        for read in inputs:  # only a secret name says anything here; the rest are copies
            read["vars"] = {n: v for n, v in read.get("vars", {}).items() if self._masker.hides(n)}
        return inputs


def _picked(value: Any, wanted: Reads | None) -> Any:
    if wanted is None or not isinstance(value, dict):
        return value
    return {name: _picked(value[name], below) for name, below in wanted.items() if name in value}


def _with_parts(secrets: set[str]) -> set[str]:
    return secrets | {part for secret in secrets for part in _PART.findall(secret)}


def _unshown(secrets: set[str], shown: Any) -> set[str]:
    in_the_clear = "\n".join(scalars(shown)) if secrets else ""
    return {secret for secret in secrets if secret not in in_the_clear}


def _spellings(secrets: set[str]) -> set[str]:
    """As they stand in a URL, in JSON and in Python's messages."""
    spelt = set(secrets)
    for secret in (secret for secret in secrets if not secret.isalnum() or not secret.isascii()):
        raw = secret.encode(errors="surrogatepass")
        spelt |= {quote(raw, safe=""), quote_plus(raw), repr(secret)[1:-1]}
        spelt |= {json.dumps(secret, ensure_ascii=ascii)[1:-1] for ascii in (True, False)}
    return spelt
