"""Names each request that the agent's server takes, and puts that name on the calls that it causes.

Only a call that is on its way to Checkvalve gets the name, and Checkvalve takes it off again.
`sitecustomize` applies each of `MENDS` when its module is first imported.
"""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import functools
import json
import os
import re
import sys
from typing import Any
from urllib.parse import urlsplit

_HEADER, _META = "Checkvalve-Request", "checkvalve/request"
_STEERING = json.loads(os.environ["CHECKVALVE_STEERING"])
_PROXY, _GATEWAY = urlsplit(_STEERING["proxy"]), urlsplit(_STEERING["gateway"])

_current = contextvars.ContextVar("checkvalve_request", default="")


def _new_name() -> str:
    return "req_" + os.urandom(8).hex()


def _stamp_for(url: str, proxy_port: int | None) -> str:
    """Empty unless Checkvalve will read the request. It cannot look into other hosts' tunnels."""
    to = urlsplit(url)
    is_guarded = proxy_port == _PROXY.port and any(
        fnmatch.fnmatchcase(to.hostname or "", host) and port in (None, to.port)
        for host, port in _STEERING["stamped"]
    )
    return _current.get() if is_guarded or to.netloc == _GATEWAY.netloc else ""


def _wrap(path: str, replacement: Any) -> Any:
    """A mend that puts `replacement(original)` in the place of a module's function or method."""

    def mend(module: Any) -> None:
        *owners, name = path.split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
            original = getattr(owner, name)
        except AttributeError:
            lacking = f"{module.__name__} has no {path}"
            print(f"checkvalve: {lacking}, so requests are not followed there", file=sys.stderr)
        else:
            setattr(owner, name, functools.wraps(original)(replacement(original)))

    return mend


def _takes_async(original: Any) -> Any:
    async def take(self: Any, scope: Any, *args: Any, **kwargs: Any) -> Any:
        is_start_up = isinstance(scope, dict) and scope.get("type") == "lifespan"
        token = _current.set("" if is_start_up else _new_name())
        try:
            return await original(self, scope, *args, **kwargs)
        finally:
            with contextlib.suppress(ValueError):  # a dropped coroutine is closed elsewhere
                _current.reset(token)

    return take


def _takes(original: Any) -> Any:
    """The name stays until the thread's next request, as a WSGI body is made after the call."""

    def take(*args: Any, **kwargs: Any) -> Any:
        _current.set(_new_name())
        return original(*args, **kwargs)

    return take


def _run_as(name: str, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _current.set(name)
    try:
        return work(*args, **kwargs)
    finally:
        _current.reset(token)


def _hands_over(original: Any) -> Any:
    def hand_over(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (functools.partial(_run_as, _current.get(), args[0]), *args[1:])
        return original(pool, *args, **kwargs)

    return hand_over


@contextlib.contextmanager
def _stamped(transport: Any, request: Any) -> Any:
    """Only for this one send, as a redirect copies the headers."""
    proxy = getattr(getattr(transport, "_pool", None), "_proxy_url", None)
    if stamp := _stamp_for(str(request.url), proxy and proxy.port):
        request.headers[_HEADER] = stamp
    try:
        yield
    finally:
        request.headers.pop(_HEADER, None)


def _httpx_sends(original: Any) -> Any:
    def send(transport: Any, request: Any) -> Any:
        with _stamped(transport, request):
            return original(transport, request)

    return send


def _httpx_sends_async(original: Any) -> Any:
    async def send(transport: Any, request: Any) -> Any:
        with _stamped(transport, request):
            return await original(transport, request)

    return send


def _puts_request(original: Any) -> Any:
    """For urllib, urllib3, requests and boto3 alike."""

    def put(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        original(self, method, url, *args, **kwargs)
        host, port = self.host, self.port
        if self._tunnel_host:
            host, port = self._tunnel_host, self._tunnel_port
        if self._tunnel_host or "://" not in url.partition("?")[0][:8]:
            url = f"//[{host.strip('[]')}]:{port}" if ":" in host else f"//{host}:{port}"
        if stamp := _stamp_for(url, self.port):
            self.putheader(_HEADER, stamp)

    return put


def _aiohttp_makes(original: Any) -> Any:
    def make(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if stamp := _stamp_for(str(self.url), self.proxy and self.proxy.port):
            self.headers[_HEADER] = stamp

    return make


class _StampingStream:
    """A shared MCP connection sends from a task of its own, so the name travels in `_meta`."""

    def __init__(self, stream: Any, needs_stamp: Any) -> None:
        self._stream, self._needs_stamp = stream, needs_stamp

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> Any:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *how: Any) -> Any:
        return await self._stream.__aexit__(*how)

    async def send(self, item: Any) -> None:
        message = getattr(item.message, "root", item.message)
        params = getattr(message, "params", None)
        if isinstance(params, dict) and hasattr(message, "id") and self._needs_stamp():
            meta = {**(params.get("_meta") or {}), _META: _current.get()}
            message.params = {"_meta": meta, **{k: v for k, v in params.items() if k != "_meta"}}
        await self._stream.send(item)


def _is_guarded_command(command: list[str]) -> bool:
    """As `checkvalve mcp child` decides it. Any other server is started with nothing between."""

    def words(text: str) -> str:
        return f" {' '.join(re.findall('[a-z0-9]+', text.lower()))} "

    names = [words(os.path.basename(w)) for w in command if w[:1] != "-" and not os.path.isdir(w)]
    return any(
        any(fnmatch.fnmatchcase(" ".join(command), glob) for glob in globs)
        if globs
        else any(words(api) in name for name in names)
        for api, globs in _STEERING["stdio"].items()
    )


def _mcp_connects(original: Any) -> Any:
    @contextlib.asynccontextmanager
    async def connect(*args: Any, **kwargs: Any) -> Any:
        to = args[0] if args else kwargs.get("url") or kwargs.get("server")
        is_stdio = hasattr(to, "command")
        is_guarded = is_stdio and _is_guarded_command([to.command, *to.args])  # type: ignore[union-attr]

        def needs_stamp() -> bool:
            if is_stdio:
                return bool(is_guarded and _current.get())
            return bool(_stamp_for(str(to), _PROXY.port))

        async with contextlib.AsyncExitStack() as stack:
            token = _current.set("")  # the connection's own tasks belong to no request
            try:
                read, write, *more = await stack.enter_async_context(original(*args, **kwargs))
            finally:
                _current.reset(token)
            yield (read, _StampingStream(write, needs_stamp), *more)

    return connect


def _mend_mcp_http(module: Any) -> None:
    has_new_name = hasattr(module, "streamable_http_client")
    name = "streamable_http_client" if has_new_name else "streamablehttp_client"
    _wrap(name, _mcp_connects)(module)


_HTTPX = [
    _wrap("HTTPTransport.handle_request", _httpx_sends),
    _wrap("AsyncHTTPTransport.handle_async_request", _httpx_sends_async),
]
_UVICORN = [_wrap("RequestResponseCycle.run_asgi", _takes_async)]
# Each wraps a step that is taken once for a request. The application itself is left as it is,
# since servers tell from its type how to call it.
MENDS = {
    "uvicorn.middleware.proxy_headers": [_wrap("ProxyHeadersMiddleware.__call__", _takes_async)],
    "uvicorn.protocols.http.h11_impl": _UVICORN,
    "uvicorn.protocols.http.httptools_impl": _UVICORN,
    "hypercorn.app_wrappers": [
        _wrap(f"{kind}Wrapper.__call__", _takes_async) for kind in ("ASGI", "WSGI")
    ],
    "daphne.server": [_wrap("Server.create_application", _takes)],
    "starlette.applications": [_wrap("Starlette.__call__", _takes_async)],
    "django.core.handlers.asgi": [_wrap("ASGIHandler.__call__", _takes_async)],
    "aiohttp.web_app": [_wrap("Application._handle", _takes_async)],
    "http.server": [_wrap("BaseHTTPRequestHandler.parse_request", _takes)],
    "gunicorn.http.wsgi": [_wrap("create", _takes)],
    "gunicorn.asgi.protocol": [
        _wrap(f"ASGIProtocol._handle_{kind}_request", _takes_async) for kind in ("http", "http2")
    ],
    "waitress.task": [_wrap("WSGITask.execute", _takes)],
    "flask.app": [_wrap("Flask.wsgi_app", _takes)],
    "django.core.handlers.wsgi": [_wrap("WSGIHandler.__call__", _takes)],
    "concurrent.futures.thread": [_wrap("ThreadPoolExecutor.submit", _hands_over)],
    "multiprocessing.pool": [
        _wrap(f"ThreadPool.{name}", _hands_over)
        for name in ("apply_async", "_map_async", "imap", "imap_unordered")
    ],
    "http.client": [_wrap("HTTPConnection.putrequest", _puts_request)],
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "aiohttp.client_reqrep": [_wrap("ClientRequest.__init__", _aiohttp_makes)],
    "mcp.client.streamable_http": [_mend_mcp_http],
    "mcp.client.stdio": [_wrap("stdio_client", _mcp_connects)],
}
