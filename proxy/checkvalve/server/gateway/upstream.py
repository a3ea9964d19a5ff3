"""Sends a request as it is, once. Every helpful habit of the HTTP client is turned off.

Only a harmless request is sent again, and only if a connection that had been idle died under it.
"""

import asyncio
import functools
import os
import re
import ssl
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
import certifi
from yarl import URL

from checkvalve.core.errors import CheckvalveError
from checkvalve.core.http import Headers, Reply, Request, end_to_end
from checkvalve.core.proxies import Proxies
from checkvalve.engine.ports import Broken, Buffered, NotSent
from checkvalve.server.capacity.reply_memory import SMALL_REPLY, reply_space
from checkvalve.server.gateway.aiohttp_private import send_headers_unchanged
from checkvalve.server.gateway.pool import Host, Lent, Pool

LONGEST_HEADER = 64 * 1024
_TIMEOUT = aiohttp.ClientTimeout(connect=10)
_HUNG_UP = ("the connection was closed", "connection reset by peer", "broken pipe")
_HAVE_BODIES = ("POST", "PUT", "PATCH")
_NO_DEFAULTS = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")
# What a server says to a client certificate that is missing or will not do. Under TLS 1.3 that
# comes after the request was written, but the server has then read none of it.
_REJECTION = re.compile(r"ALERT_(CERTIFICATE_[A-Z]+|UNKNOWN_CA|(BAD|UNSUPPORTED)_CERTIFICATE)")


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


def with_certificate(extra_ca: str | None, files: tuple[str, str]) -> ssl.SSLContext:
    """Files that were renewed are read again. Raises CheckvalveError."""
    try:
        return _loaded(extra_ca, *files, tuple(os.stat(file).st_mtime_ns for file in files))
    except ssl.SSLError:
        problem = f"{files[0]} and {files[1]} are not a PEM certificate and its key"
    except OSError as error:
        problem = f"{error.filename or files[1]}: {error.strerror}"
    raise CheckvalveError(f"the client certificate cannot be used: {problem}")


@functools.lru_cache(maxsize=64)
def _loaded(extra_ca: str | None, cert: str, key: str, _written: object) -> ssl.SSLContext:
    def no_password() -> str:  # OpenSSL would ask the terminal
        raise CheckvalveError(f"the client certificate cannot be used: {key} has a password")

    context = tls_context(extra_ca)
    context.load_cert_chain(cert, key, no_password)
    return context


def wire_headers(raw: tuple[tuple[bytes, bytes], ...]) -> Headers:
    """With each name spelt as it was sent."""
    return end_to_end([(n.decode("latin-1"), v.decode(errors="surrogateescape")) for n, v in raw])


def _rejection(error: BaseException | None) -> str:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__
    if not (found := _REJECTION.search(getattr(error, "reason", None) or "")):
        return ""
    alert = found[1].lower().replace("_", " ")
    return f"it wants a client certificate that it trusts ({alert}); see credentials.certificate"


def _proxy_refusal(status: int) -> str:
    advice = ", so check the login in --upstream-proxy" if status == 407 else ""
    return f"the upstream proxy refused with {status}{advice}"


def cause(error: BaseException) -> str:
    """For messages. Not the error's own text, which may hold the URL and so a token."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return _proxy_refusal(error.status)
    if rejection := _rejection(error):
        return rejection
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
        response = await handler(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise NotSent(cause(error)) from None
    except (aiohttp.ClientError, OSError) as error:
        raise (NotSent if _rejection(error) else Broken)(cause(error)) from None
    if response.status == 407 and request.proxy and not request.is_ssl():
        response.close()
        raise NotSent(_proxy_refusal(407))
    return response


@dataclass(slots=True)
class _Attempt:
    """What `open` and the connector tell each other, past aiohttp."""

    is_harmless: bool
    was_pooled: bool = False  # if so already, this is the second try, on a new connection


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


class _Connector(aiohttp.TCPConnector):
    """Takes connections from a `Pool`. aiohttp's own stays empty: it has one limit for all."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(ssl=tls, limit=0)
        self.pool = Pool()

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Any:
        if req.proxy and not req.is_ssl():  # aiohttp sends these only with a CONNECT
            req.headers.update(req.proxy_headers or {})
        host = self.pool.hosts.get(req.connection_key) or self._add_host(req)
        attempt = _attempt.get() or _Attempt(is_harmless=False)
        if not attempt.was_pooled and (connection := host.take(attempt.is_harmless)):
            attempt.was_pooled = True
            return Lent(connection, host)
        return Lent(await host.connect(self._new(req, *args, **options)), host)

    def _add_host(self, req: aiohttp.ClientRequest) -> Host:
        """Plain HTTP is mostly near, and its servers may take only one connection at a time."""
        origin, tls = req.url.origin(), req.ssl

        async def open_spare() -> Any:
            bare = aiohttp.ClientRequest("GET", origin, ssl=tls, loop=asyncio.get_running_loop())
            return await self._new(bare, [], _TIMEOUT)

        # A company's proxy would log and count tunnels that nobody has asked for.
        return self.pool.add(req.connection_key, req.is_ssl(), None if req.proxy else open_spare)

    async def _new(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Any:
        """Whatever goes wrong with a proxy before there is a tunnel, nothing has been sent."""
        try:
            return await super().connect(req, *args, **options)
        except (aiohttp.ClientError, OSError) as error:
            if not req.proxy:
                raise
            way = f"through the upstream proxy {req.proxy.host}:{req.proxy.port}"
            is_refusal = isinstance(error, aiohttp.ClientHttpProxyError)
            raise NotSent(cause(error) if is_refusal else f"{way}, {cause(error)}") from None


async def _unframed(request: aiohttp.ClientRequest, handler: Any) -> Any:
    request.headers.popall("Content-Length", None)
    return await _once(request, handler)


class _Response(Buffered):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        headers = wire_headers(response.raw_headers)
        self.head = Reply(response.status, headers, reason=response.reason)
        self._size = 0

    def has_arrived(self) -> bool:
        return self._response.content.is_eof()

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
    def __init__(
        self, tls: ssl.SSLContext, proxies: Proxies | None = None, extra_ca: str | None = None
    ) -> None:
        """`extra_ca` is the one in `tls`, for the APIs that have a client certificate."""
        self._proxies, self._extra_ca = proxies or Proxies(), extra_ca
        self._connector = _Connector(tls)
        self.session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=_NO_DEFAULTS,
            timeout=_TIMEOUT,
            middlewares=(_once,),
            read_bufsize=SMALL_REPLY,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        send_headers_unchanged(self.session)

    @staticmethod
    def url(request: Request) -> URL:
        return URL(request.origin + request.target, encoded=True)

    def way(self, request: Request) -> dict[str, Any]:
        """aiohttp's options for the request's proxy and client certificate. Raises NotSent."""
        options: dict[str, Any] = {}
        if self._proxies.by_scheme:
            url = self.url(request)
            if proxy := self._proxies.to(url.scheme, url.host or "", url.port):
                options = {"proxy": f"http://{proxy}", "proxy_headers": proxy.headers}
        try:
            if request.certificate:
                options["ssl"] = with_certificate(self._extra_ca, request.certificate)
        except CheckvalveError as error:
            raise NotSent(str(error)) from None
        return options

    async def open(self, request: Request, connect_timeout: float) -> _Response:
        token = _attempt.set(attempt := _Attempt(request.is_harmless))
        try:
            try:
                return await self._open(request, connect_timeout)
            except Broken as error:
                if not (attempt.is_harmless and attempt.was_pooled and str(error) in _HUNG_UP):
                    raise
            return await self._open(request, connect_timeout)
        except (NotSent, Broken) as error:
            # Some servers reject a certificate by hanging up, with no word of why.
            if request.certificate and str(error) in _HUNG_UP:
                raise type(error)(f"{error}, perhaps to reject the client certificate") from None
            raise
        finally:
            _attempt.reset(token)

    async def _open(self, request: Request, connect_timeout: float) -> _Response:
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
            **self.way(request),
        )
        return _Response(response)

    async def close(self) -> None:
        self._connector.pool.close()
        await self.session.close()
