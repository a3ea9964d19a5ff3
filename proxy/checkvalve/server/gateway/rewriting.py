"""Keeps a client of the gateway port behind it, as a reverse proxy does.

Wherever a reply's header or OAuth's metadata names the upstream, the client gets the gateway's name
for it. The client then asks for a token for that name, so that is turned back. Other bodies stay.
"""

import contextlib
import json
import logging
import re
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

from aiohttp import web

from checkvalve.core.errors import Unreadable
from checkvalve.core.http import Headers, Reply, Request, media_type
from checkvalve.engine.context import Context
from checkvalve.engine.request.routing import find_route
from checkvalve.server.gateway.addresses import METADATA, Addresses
from checkvalve.server.gateway.client import HttpClient
from checkvalve.server.gateway.upstream import HttpUpstream
from checkvalve.wire.compression import stream_decoder
from checkvalve.wire.payload import FORM
from checkvalve.wire.protocols.oauth import may_ask_for_token

log = logging.getLogger(__name__)

_SMALL = 64 * 1024
_HOLD_ONE_URL = ("location", "content-location", "operation-location")
_URL = re.compile(r"""https?://[^\s"'<>,;]+""", re.IGNORECASE)
_IN_LINK = re.compile(r"(?<=<)[^<>]*+(?=>)")
_IN_REFRESH = re.compile(r"(?i)(?<=url=)[^\s'\"]+")
_RESOURCE = re.compile(r"(?<![^?&])(resource=)([^&]*)")
_ISSUER = re.compile(r"(?<=[?&])(iss=)([^&#]*)")


class _Warned(set[str]):
    """The origins whose links in a body have been logged."""


def is_authorization(incoming: web.BaseRequest) -> bool:
    """The page on which a person signs in."""
    return incoming.method == "GET" and {"response_type", "client_id"} <= incoming.query.keys()


class GatewayClient(HttpClient):
    def __init__(
        self, incoming: web.BaseRequest, upstream: HttpUpstream, ctx: Context, call: Request
    ) -> None:
        """The engine points `call` at the upstream before there is any reply."""
        super().__init__(incoming, upstream)
        scheme = "https" if incoming.headers.get("X-Forwarded-Proto") == "https" else "http"
        self._names = Addresses(ctx.policy, ctx.vault, f"{scheme}://{incoming.host}")
        self._call, self._warned = call, ctx.local(_Warned)
        self._metadata: Reply | None = None  # while it is being gathered
        self._unsearched: Headers | None = None
        self._is_metadata = incoming.method == "GET" and bool(METADATA.search(call.path))

    async def translate(self) -> None:
        """Turns the gateway's names in the request into the upstream's. Raises Broken."""
        call = self._call
        if place := self._names.beyond_the_apis(call.path):
            call.origin, call.target = place[0], place[1] + call.target.removeprefix(call.path)
            call.headers.popall("Host", None)
        if self._is_metadata:
            call.headers.popall("Accept-Encoding", None)
        elif is_authorization(self._request):
            call.target = _RESOURCE.sub(self._resource, call.target)
        elif may_ask_for_token(call.path) and media_type(call.headers) == FORM:
            length = self._request.content_length
            if length and length <= _SMALL and not isinstance(call.body, bytes):
                form = b"".join([piece async for piece in call.body]).decode("latin-1")
                call.body = _RESOURCE.sub(self._resource, form).encode("latin-1")
                call.headers["Content-Length"] = str(len(call.body))

    async def redirect_to_upstream(self) -> None:
        """Raises a Refusal if no policy guards the path."""
        await self.translate()
        find_route(self._names.policy, self._call)
        await super().send(Reply(302, Headers(Location=self._call.origin + self._call.target)))

    def _resource(self, field: re.Match[str]) -> str:
        gateway, url = self._names.gateway, unquote(field[2])
        place = url.startswith(f"{gateway}/") and self._names.inward(url.removeprefix(gateway))
        if not place:
            return field[0]
        is_bare = place[1] == "/" and not url.endswith("/")
        return field[1] + quote(place[0] if is_bare else "".join(place), safe="")

    def _outward(self, reference: str) -> str:
        """A path from the root needs the API's name too. Other relative ones are right already."""
        if reference.startswith("//"):
            url = self._call.origin.partition("//")[0] + reference
        else:
            url = self._call.origin + reference if reference.startswith("/") else reference
        if (named := self._names.outward(url)) == url:
            return reference
        return named if "//" in reference[:8] else named.removeprefix(self._names.gateway)

    def _header(self, name: str, value: str) -> str:
        if name in _HOLD_ONE_URL:
            return _ISSUER.sub(self._issuer, self._outward(value))
        if pattern := {"link": _IN_LINK, "refresh": _IN_REFRESH}.get(name):
            return pattern.sub(lambda url: self._outward(url[0]), value)
        return _URL.sub(lambda url: self._names.outward(url[0]), value) if "://" in value else value

    def _issuer(self, field: re.Match[str]) -> str:
        named = self._names.outward(issuer := unquote(field[2]))
        is_ours = named != issuer and is_authorization(self._request)
        return field[1] + quote(named, safe="") if is_ours else field[0]

    def _head(self, reply: Reply) -> Reply:
        if not self._call.origin:
            return reply
        if self._call.origin not in self._warned and not self._is_metadata:
            self._unsearched = reply.headers
        headers = Headers([(n, self._header(n.lower(), v)) for n, v in reply.headers.items()])
        return Reply(reply.status, headers, reply.body, reply.reason)

    def _in_metadata(self, value: Any, field: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._in_metadata(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._in_metadata(item, field) for item in value]
        if not isinstance(value, str) or field == "scopes_supported":  # a scope is only a name
            return value
        if field == "issuer" and METADATA.fullmatch(self._request.path):
            return self._names.gateway  # it must be the one that the client has asked about
        return self._names.outward(value)

    def _search(self, start: bytes) -> None:
        headers, self._unsearched, origin = self._unsearched, None, self._call.origin
        if headers is None:
            return
        with contextlib.suppress(Unreadable):
            text = stream_decoder(headers, _SMALL)(start[:_SMALL]).replace(b"\\/", b"/")
            if f"{origin}/".encode() in text and origin not in self._warned:
                self._warned.add(origin)
                log.warning(
                    "a reply's body links to %s, and a client that follows such a link goes round "
                    "the gateway; the proxy port has no such gap (this is logged once)",
                    origin,
                )

    async def send(self, reply: Reply) -> bool:
        reply = self._head(reply)
        self._search(reply.body)
        if self._is_metadata and reply.status == 200:
            with contextlib.suppress(ValueError, RecursionError):
                reply.body = json.dumps(self._in_metadata(json.loads(reply.body))).encode()
        return await super().send(reply)

    async def begin(self, head: Reply) -> None:
        if self._is_metadata:
            self._metadata = replace(head, body=b"")
        else:
            await super().begin(self._head(head))

    async def write(self, piece: bytes) -> bool:
        if self._metadata is None:
            if piece:
                self._search(piece)
            return await super().write(piece)
        if len(self._metadata.body) > 16 * _SMALL:
            self.abort()
        else:
            self._metadata.body += piece
        return self.connected

    async def end(self, piece: bytes) -> bool:
        if metadata := self._metadata:
            self._metadata = None
            return await self.send(replace(metadata, body=metadata.body + piece))
        self._search(piece)
        return await super().end(piece)
