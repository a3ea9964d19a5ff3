"""Whose call a request is, and what makes two calls equal. Stored calls are found by these."""

from typing import Any

from checkvalve.core.address import plain_segments
from checkvalve.core.http import Headers
from checkvalve.core.ids import digest
from checkvalve.engine.stages import Matched
from checkvalve.policy.model import Api
from checkvalve.store.vault import Vault
from checkvalve.wire.credentials import credential
from checkvalve.wire.payload import Payload


def identify(vault: Vault, api: Api | None, headers: Headers, payload: Payload, agent: str) -> str:
    parts: Any = None
    if api and api.identity:
        scope = {**payload.inputs(api.identity_reads), "path": {}}
        parts = [expression.value(scope) for expression in api.identity]
        if all(part is None for part in parts):
            raise api.identity[0].failure("an identity cannot be null")
    elif not (api and api.inject):
        parts = credential(headers, [*payload.query, *payload.form])
    return vault.name(parts or agent)


def fingerprint(matched: Matched) -> str:
    call, payload, dedupe = matched.call, matched.payload, matched.action.dedupe
    methods = sorted({call.request.method, *payload.method_overrides()})
    meaning = matched.message.meaning(payload, dedupe.ignore if dedupe else ())
    path = plain_segments(call.request.path)
    return digest(call.identity, matched.base.site, methods, path, meaning)
