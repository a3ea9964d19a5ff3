"""The interceptor's hooks: a request goes to the gateway, unless it is cleared to pass through.

mitmproxy carries on when a hook raises. So `server_connect` refuses every destination but the
gateway and those that a hook has cleared as its last step.
"""

import asyncio
import collections
import contextlib
import logging
from typing import Any

from mitmproxy import connection, http, tls
from mitmproxy.addons import next_layer
from mitmproxy.net.http.url import parse_authority
from mitmproxy.net.tls import starts_like_tls_record
from mitmproxy.proxy import layer, layers, server_hooks

from checkvalve.core.address import DEFAULT_PORTS, authority
from checkvalve.core.proxies import Proxies, Proxy
from checkvalve.core.verdicts import Refusal, Verdict
from checkvalve.server.note import CHALLENGE, NO_TOKEN, NOTE_HEADER, Note
from checkvalve.server.proxy import logins, mitmproxy_private
from checkvalve.server.proxy.clients import Client, Clients
from checkvalve.server.proxy.destinations import Destinations, own_port_refusal
from checkvalve.server.proxy.logins import Login
from checkvalve.server.proxy.visits import Visits

log = logging.getLogger(__name__)

_BUFFERED = 64 * 1024  # a smaller body goes on in one piece, which is quicker
_LONGEST_HELLO = 64 * 1024
_RECHECK_EVERY = 2.0


class Reroute:
    def __init__(self, config: dict[str, Any], clients: Clients) -> None:
        self._config = config
        self._destinations = Destinations(config)
        self._gateway: tuple[str, int] = ("127.0.0.1", config["ports"]["private"])
        self._secret: str = config["note_secret"]
        self._require_auth: bool = config["require_auth"]
        self._proxies = Proxies(config["upstream_proxy"])
        self._usual_layers = next_layer.NextLayer()
        self._clients = clients
        self._visits = Visits(self._gateway, self._secret)
        # A shim still names its request to these hosts, so they are decrypted to take that off.
        self._once_guarded: list[Destinations] = []

    def running(self) -> None:
        self._reporting = asyncio.create_task(self._visits.report())
        if self._require_auth:
            self._watching = asyncio.create_task(self._close_revoked_tunnels())

    async def guard(self, hosts: dict[str, list[str]]) -> None:
        """Takes a new policy's hosts, and closes what would carry calls to them unseen."""
        if (config := {**self._config, **hosts}) == self._config:
            return
        self._once_guarded += [self._destinations] if config.get("stamps") else []
        self._config, self._destinations = config, Destinations(config)
        await asyncio.gather(*map(self._close_if_guarded, list(self._clients.by_id.values())))

    async def _close_if_guarded(self, client: Client) -> None:
        if not client.passed:
            return
        host, port = client.passed
        names = filter(None, (host, client.server_name))
        guarded = any(self._destinations.is_guarded(name, port) for name in names)
        source = client.transport.get_extra_info("peername")[0]
        if not guarded and self._destinations.checks_addresses(source):
            try:  # it may lead to a guarded host's address
                await self._destinations.clear(
                    client.cleared[host, port], port, source, is_chained=bool(client.via)
                )
            except Refusal:
                guarded = True
        if guarded:
            client.transport.abort()

    def http_connect(self, flow: http.HTTPFlow) -> None:
        client = self._clients.by_id[flow.client_conn.id]
        self._clients.head_ended(client, expects_another=True)
        client.login = Login().updated(flow.request).named(flow.request)
        if self._require_auth and not client.login:
            flow.response = http.Response.make(407, NO_TOKEN, {**CHALLENGE})
        else:  # any other refusal here would reach the agent as "connection error"
            client.tunnelled = client.unread = True

    async def next_layer(self, data: layer.NextLayer) -> None:
        client = self._clients.by_id[data.context.client.id]
        while client.unread:
            judged_by, client.deciding = self._destinations, True
            try:
                client.opaque = await self._stays_opaque(client, data)
            except next_layer.NeedsMoreData:
                return
            finally:
                client.deciding = False
            client.unread = judged_by is not self._destinations  # a reload came meanwhile
        if client.opaque:
            assert data.context.server.address
            client.passed = data.context.server.address[:2]
            self._clients.head_ended(client)
            via = client.via = self._proxies.to(_scheme_of(data), *client.passed)
            data.layer = mitmproxy_private.opaque_tunnel(data.context, via and via[:2])
        else:
            self._usual_layers.next_layer(data)
            if isinstance(data.layer, layers.HttpLayer) and data.context.client.alpn == b"h2":
                client.http2 = data.layer
                self._clients.head_ended(client)

    async def _stays_opaque(self, client: Client, data: layer.NextLayer) -> bool:
        server = data.context.server
        first: bytes = data.data_client()  # type: ignore[no-untyped-call]
        assert server.address
        host, port = server.address[:2]
        if client.redirected and not starts_like_tls_record(first):
            return False  # each request names its own host
        if client.tunnelled and self._destinations.is_guarded(host, port):
            return False
        name = client.server_name = _server_name(first)
        if name and self._destinations.is_guarded(name, port):
            server.address = (name, port)
            return False
        if any(it.is_guarded(host, port) for it in (self._destinations, *self._once_guarded)):
            return False
        try:
            await self._clear(
                client, client.login, data.context.client, _scheme_of(data), host, port
            )
        except Refusal as refusal:
            client.refusal = refusal
            return False
        return True

    async def _clear(
        self,
        client: Client,
        login: Login,
        source: connection.Client,
        scheme: str,
        host: str,
        port: int,
    ) -> str:
        if self._require_auth:
            await logins.check(login, self._gateway, self._secret)
        via = self._proxies.to(scheme, host, port)
        # A redirected client dials an address, and has the name only in its TLS handshake.
        origin = _origin(scheme, (client.redirected and client.server_name) or host, port)
        try:
            address = await self._destinations.clear(
                host, port, source.peername[0], is_chained=bool(via)
            )
        except Refusal as refusal:
            self._visits.note(login, origin, refusal.verdict)
            raise
        self._visits.note(login, origin, Verdict.ALLOWED)
        if via:
            client.cleared[via.host, via.port] = via.host
        client.cleared[host, port] = client.cleared[address, port] = address
        return address

    async def _close_revoked_tunnels(self) -> None:
        """The calls inside an undecrypted tunnel cannot be seen, so there is no next one."""
        while True:
            await asyncio.sleep(_RECHECK_EVERY)
            tunnels = collections.defaultdict(list)
            for client in self._clients.by_id.values():
                if client.opaque:
                    tunnels[client.login].append(client.transport)
            for login, transports in tunnels.items():
                try:
                    await logins.check(login, self._gateway, self._secret)
                except Refusal:
                    for transport in transports:
                        transport.abort()

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        # As servers do. mitmproxy would take the client's first offer.
        if b"h2" in data.client_hello.alpn_protocols:
            data.context.client.alpn = b"h2"

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        request = flow.request
        scheme, host, port = request.scheme, request.host, request.port
        _point(request, "http", *self._gateway)  # first: with no note, the gateway refuses it
        client = self._clients.by_id[flow.client_conn.id]
        self._clients.head_ended(client)
        login = client.login.updated(request)
        _remove(request, "proxy-authorization", "proxy-connection", NOTE_HEADER.lower())
        length = request.headers.get("Content-Length", "")
        request.stream = not (length.isdecimal() and int(length) <= _BUFFERED)
        if request.is_http2 and not length:
            # mitmproxy would write such a body to HTTP/1.1 with no framing, and so lose it.
            request.headers["Transfer-Encoding"] = "chunked"
            request.stream = lambda piece: [piece] if piece else []

        guarded = self._destinations.is_guarded
        if client.redirected and guarded(name := _host_name(request), port):
            host = name
        note = Note(flow.client_conn.peername[0], user=login.user, token=login.token)
        note.can_challenge = not (login or client.redirected or client.tunnelled)
        try:
            own = await self._destinations.own_port(host, port)
            if own not in (None, "gateway"):
                raise own_port_refusal()
            if not own and guarded(host, port):
                note.origin = _origin(scheme, host, port)
            elif not own:
                if client.refusal:  # it was decrypted to be told why, not to be passed on
                    raise client.refusal.with_traceback(None)
                source, via = flow.client_conn, self._proxies.to(scheme, host, port)
                address = await self._clear(
                    client, login.named(request), source, scheme, host, port
                )
                _remove(request, "checkvalve-")
                flow.metadata["passed"] = host, port
                # The name is needed to verify a certificate; the address, to reuse a connection.
                _point(request, scheme, host if scheme == "https" else address, port)
                if via:
                    client.via = via
                    _through(via, flow, host)
                return
        except Refusal as refusal:
            note.refusal = (refusal.verdict, refusal.reason)
        request.headers[NOTE_HEADER] = note.encode(self._secret)
        self._clients.call_began(client, flow)

    def http_connect_upstream(self, flow: http.HTTPFlow) -> None:
        if via := self._clients.by_id[flow.client_conn.id].via:
            flow.request.headers.update(via.headers)

    def server_connect_error(self, data: server_hooks.ServerConnectionHookData) -> None:
        client = self._clients.by_id.get(data.client.id)
        if client and client.via and data.server.address == client.via[:2]:
            log.warning("the upstream proxy %s cannot be reached", client.via)

    def request(self, flow: http.HTTPFlow) -> None:
        self._clients.request_ended(flow)
        if flow.request.is_http2 and flow.request.raw_content == b"":  # it had no body after all
            flow.request.headers.pop("Transfer-Encoding", None)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        assert flow.response
        length = flow.response.headers.get("Content-Length", "")
        small = length.isdecimal() and int(length) <= _BUFFERED
        flow.response.stream = not small and flow.response.status_code != 101

    async def websocket_start(self, flow: http.HTTPFlow) -> None:
        client = self._clients.by_id[flow.client_conn.id]
        self._clients.head_ended(client)
        if flow.id not in client.calls:
            client.passed = flow.metadata["passed"]
            await self._close_if_guarded(client)

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        assert flow.websocket
        del flow.websocket.messages[:-1]  # mitmproxy would keep them all

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        data.server.error = "Checkvalve does not connect there"  # stays if anything below raises
        assert data.server.address
        host, port = data.server.address[:2]
        client = self._clients.by_id[data.client.id]
        if (host, port) == self._gateway:
            if not client.opaque:
                data.server.error = None
        elif address := client.cleared.get((host, port)):
            data.server.address, data.server.error = (address, port), None


def _origin(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{authority(host, None if port == DEFAULT_PORTS.get(scheme) else port)}"


def _scheme_of(tunnel: layer.NextLayer) -> str:
    return "https" if starts_like_tls_record(tunnel.data_client()) else "http"  # type: ignore[no-untyped-call]


def _through(via: Proxy, flow: http.HTTPFlow, host: str) -> None:
    """Plain HTTP goes to the proxy as a whole URL, since few proxies open tunnels to port 80."""
    request = flow.request
    if request.scheme == "https":
        flow.server_conn = connection.Server(address=(host, request.port), via=("http", via[:2]))
        return
    site = authority(host, None if request.port == DEFAULT_PORTS["http"] else request.port)
    request.data.path = b"http://" + site.encode("idna") + request.data.path
    request.headers.update(via.headers)
    _point(request, "http", via.host, via.port)


def _point(request: http.Request, scheme: str, host: str, port: int) -> None:
    """Through `data`, which leaves the Host header as it was sent."""
    request.data.scheme, request.data.host, request.data.port = scheme.encode(), host, port


def _remove(request: http.Request, *prefixes: str) -> None:
    for name in [name for name in request.headers if name.lower().startswith(prefixes)]:
        del request.headers[name]


def _server_name(first: bytes) -> str | None:
    """The SNI, if these bytes begin a TLS handshake."""
    if starts_like_tls_record(first) and len(first) <= _LONGEST_HELLO:
        with contextlib.suppress(ValueError):
            if (hello := layers.tls.parse_client_hello(first)) is None:
                raise next_layer.NeedsMoreData
            return hello.sni
    return None


def _host_name(request: http.Request) -> str:
    try:
        return parse_authority(request.host_header or "", check=True)[0]
    except ValueError:
        return ""
