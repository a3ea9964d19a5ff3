"""Builds the requests that Checkvalve sends itself."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from checkvalve.core.http import Headers, Request
from checkvalve.core.ids import new_id
from checkvalve.core.values import compact
from checkvalve.policy.requests import Read
from checkvalve.wire.forms import Pairs, encode_form
from checkvalve.wire.payload import FORM
from checkvalve.wire.protocols.mcp import SESSIONLESS, VERSION_HEADER

CLIENT_INFO = {"name": "checkvalve", "version": "1"}

# These describe one request. The others (key, account, API version) describe the client.
_OF_ONE_REQUEST = re.compile(
    r"content-.*|if-.*|.*idempotency.*|.*-method(-override)?|range|digest|repr-digest|prefer"
    r"|accept-encoding|host|x-request-id|sec-websocket-.*|destination|cache-control"
    r"|mcp-name|mcp-param-.*|last-event-id"
)
_META = "io.modelcontextprotocol/"


def client_headers(headers: Headers) -> Headers:
    kept = Headers((n, v) for n, v in headers.items() if not _OF_ONE_REQUEST.fullmatch(n.lower()))
    if "json" not in kept.get("Accept", ""):
        kept.popall("Accept", None)
    return kept


def http_read(
    read: Read, origin: str, base: str, headers: Mapping[str, str], tokens: Pairs
) -> Request:
    request = Request(read.method, origin, base + read.path, Headers(headers))
    request.headers.setdefault("Accept", "application/json")
    request.headers.setdefault("User-Agent", "checkvalve")
    request.headers["Cache-Control"] = "no-cache"
    tokens = [(name, value) for name, value in tokens if not _has_parameter(read.path, name)]
    if query := encode_form({**dict(tokens), **read.query}):
        request.target += ("&" if "?" in request.target else "?") + query
    if read.json is not None:
        request.headers["Content-Type"] = "application/json"
        request.body = compact(read.json).encode()
    elif read.form is not None:
        request.headers["Content-Type"] = FORM
        request.body = encode_form(read.form).encode()
    set_length(request)
    return request


def _has_parameter(target: str, name: str) -> bool:
    return f"?{name}=" in target or f"&{name}=" in target


def set_length(request: Request) -> None:
    """Without it, a body is sent in chunks."""
    if request.body and isinstance(request.body, bytes):
        request.headers["Content-Length"] = str(len(request.body))


def mcp_request(endpoint: Request, method: str, params: dict[str, Any]) -> tuple[Request, Any]:
    """One message to the endpoint, in the revision that its headers name; and that message."""
    headers = endpoint.headers.copy()
    headers["Accept"] = "application/json, text/event-stream"
    if (version := headers.get(VERSION_HEADER, "")) >= SESSIONLESS:
        meta = {"protocolVersion": version, "clientInfo": CLIENT_INFO, "clientCapabilities": {}}
        params = {**params, "_meta": {_META + name: value for name, value in meta.items()}}
        headers["Mcp-Method"] = method
        if "name" in params:
            headers["Mcp-Name"] = params["name"]
    body = {"jsonrpc": "2.0", "method": method, "params": params}
    if not method.startswith("notifications/"):
        body["id"] = new_id("checkvalve")
    return http_read(
        Read("POST", "", json=body), endpoint.origin, endpoint.target, headers, []
    ), body


def graphql_query(read: Read, kind: str = "query") -> dict[str, Any]:
    arguments = ", ".join(f"{name}: {_literal(value)}" for name, value in read.query.items())
    field = f"{read.path}{arguments and f'({arguments})'}{_selection(read.fields)}"
    return {"query": f"{{ {field} }}" if kind == "query" else f"{kind} {{ {field} }}"}


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        # A key that came from an expression must not be able to end the literal.
        names = [name for name in value if re.fullmatch(r"\w+", name, re.ASCII)]
        return "{" + ", ".join(f"{name}: {_literal(value[name])}" for name in names) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value)


def _selection(fields: Sequence[str]) -> str:
    below: dict[str, list[str]] = {}
    for dotted in fields:
        name, _, rest = dotted.partition(".")
        if name.isdecimal():  # an index into a list
            name, _, rest = rest.partition(".")
        if name:
            below.setdefault(name, []).append(rest)
    inner = " ".join(name + _selection(rest) for name, rest in below.items())
    return f" {{ {inner} }}" if inner else ""
