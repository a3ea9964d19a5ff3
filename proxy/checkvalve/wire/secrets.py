"""All that a request would carry out, apart from the credential that lets it in."""

import contextlib
from collections.abc import Collection
from typing import Any

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Request
from checkvalve.masking.names import TOKEN_PARAMS, may_be_credential
from checkvalve.wire.credentials import bare_token
from checkvalve.wire.payload import Payload

_SIGN_IN_PARAMS = TOKEN_PARAMS | {"key", "x-amz-credential", "awsaccesskeyid"}


def outgoing(request: Request, payload: Payload, credential_headers: Collection[str]) -> list[Any]:
    """Raises Unreadable unless the whole body is at hand."""
    if not isinstance(request.body, bytes):
        raise Unreadable("The body is too large, or is a stream, so secrets() cannot read it.")
    own = _own_headers(request.headers, {name.lower() for name in credential_headers})
    headers = [pair for pair in request.headers.items() if pair not in own]
    query, form = payload.query, payload.form
    if not own:  # then the credential is in one of these places
        if in_params := next((p for p in (*query, *form) if p[0].lower() in _SIGN_IN_PARAMS), None):
            query, form = ([p for p in pairs if p is not in_params] for pairs in (query, form))
        else:
            headers = [pair for pair in headers if pair[0].lower() != "cookie"]
    # In base64 that was not escaped, a `+` has been read as a space.
    unescaped = [v.replace(" ", "+") for _, v in (*query, *form) if isinstance(v, str) and " " in v]
    return [request.origin, request.path, headers, query, form, unescaped, _body(payload)]


def _own_headers(headers: Headers, named: set[str]) -> list[tuple[str, str]]:
    """Those that the policy names, and one more: a second is a way to carry a secret out."""
    likely = [pair for pair in headers.items() if may_be_credential(pair[0])]
    first = min(likely, key=lambda pair: pair[0].lower() != "authorization", default=None)
    own = [pair for pair in headers.items() if pair[0].lower() in named]
    if first and (not own or first[0].lower() == "authorization"):
        own.append(first)
    tokens = {bare_token(value) for _, value in own}
    return own + [pair for pair in likely if bare_token(pair[1]) in tokens]


def _body(payload: Payload) -> Any:
    content = payload.whole()
    if payload.json is not None:
        return payload.json
    if payload.form and all(isinstance(value, str) for _, value in payload.form):
        return None  # its fields are all of it, as there is no file among them
    with contextlib.suppress(Unreadable):
        if isinstance(text := payload.body(), str):
            return text
    return content.decode("latin-1")
