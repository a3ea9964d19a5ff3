"""Sends a request as it is, once. Every helpful habit of the HTTP client is turned off."""

import os
import ssl
from typing import Any

import aiohttp
import certifi
from yarl import URL

from checkvalve.core.errors import CheckvalveError
from checkvalve.core.http import Headers, Reply, Request, end_to_end
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.server.capacity.reply_memory import SMALL_REPLY, reply_space
from checkvalve.server.gateway.aiohttp_private import send_headers_unchanged

LONGEST_HEADER = 64 * 1024
# A write on a pooled connection that the upstream is just closing would be unknown. No common
# server closes an idle connection this early.
_KEEP_ALIVE = 1.0
_HAVE_BODIES = ("POST", "PUT", "PATCH")
_NO_DEFAULTS = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")


def tls_context(extra_ca: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if not context.cert_store_stats()["x509_ca"]:
        context.load_verify_locations(certifi.where())
    try:
        if extra_ca:
            context.load_verify_locations(extra_ca)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise CheckvalveError(f"cannot use --upstream-ca {extra_ca}: {cause}") from None
    return context


def wire_headers(raw: tuple[tuple[bytes, bytes], ...]) -> Headers:
    """With each name spelt as it was sent."""
    return end_to_end((n.decode("latin-1"), v.decode(errors="surrogateescape")) for n, v in raw)


def cause(error: BaseException) -> str:
    """For messages. Not the error's own text, which may hold the URL and so a token."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        detail = getattr(error.certificate_error, "verify_message", "")
        return f"its certificate is not trusted ({detail})"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name was not found"
    if isinstance(error, TimeoutError):
        return "connecting timed out"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, aiohttp.ClientResponseError):
        return "its reply is not valid HTTP"
    return "the connection was closed"


async def _once(request: aiohttp.ClientRequest, handler: Any) -> Any:
    """Left alone, aiohttp sends GET, PUT and DELETE again after a dropped connection."""
    try:
        return await handler(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise NotSent(cause(error)) from None
    except (aiohttp.ClientError, OSError) as error:
        raise Broken(cause(error)) from None


async def _unframed(request: aiohttp.ClientRequest, handler: Any) -> Any:
    request.headers.popall("Content-Length", None)
    return await _once(request, handler)


class _Response:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        headers = wire_headers(response.raw_headers)
        self.head = Reply(response.status, headers, reason=response.reason)
        self._size = 0

    async def read(self) -> bytes:
        content = self._response.content
        if self._size > SMALL_REPLY and not content.is_eof() and (own := reply_space.get()):
            await own.grow_to(self._size)
        try:
            piece = await content.readany()
        except Exception as error:
            raise Broken(cause(error)) from None
        self._size += len(piece)
        return piece

    def close(self) -> None:
        self._response.release()


class HttpUpstream:
    def __init__(self, tls: ssl.SSLContext) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0, keepalive_timeout=_KEEP_ALIVE),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=_NO_DEFAULTS,
            timeout=aiohttp.ClientTimeout(connect=10),
            middlewares=(_once,),
            read_bufsize=SMALL_REPLY,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        send_headers_unchanged(self.session)

    @staticmethod
    def url(request: Request) -> URL:
        return URL(request.origin + request.target, encoded=True)

    async def open(self, request: Request, connect_timeout: float) -> _Response:
        # aiohttp would add `Content-Length: 0`. Where a body is usual, some servers insist on that.
        bare = not request.body and "Content-Length" not in request.headers
        response = await self.session.request(
            request.method,
            self.url(request),
            headers=request.headers,
            data=request.body or None,
            chunked=True if request.body and "Content-Length" not in request.headers else None,
            allow_redirects=False,
            middlewares=(_unframed,) if bare and request.method not in _HAVE_BODIES else None,
            timeout=aiohttp.ClientTimeout(connect=connect_timeout),
        )
        return _Response(response)

    async def close(self) -> None:
        await self.session.close()
