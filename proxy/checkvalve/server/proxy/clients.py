"""The connections to the proxy port, and the bounds that mitmproxy does not put on them."""

import asyncio
from dataclasses import dataclass, field

from mitmproxy import connection, http
from mitmproxy.addons import proxyserver
from mitmproxy.proxy import layers, mode_specs, server_hooks

from checkvalve.core.proxies import Proxy
from checkvalve.core.verdicts import Refusal
from checkvalve.server.capacity.connections import OpenConnections
from checkvalve.server.proxy.logins import Login
from checkvalve.server.proxy.mitmproxy_private import Connections, http2_backlog

_STREAMS_PER_CLIENT = 256  # mitmproxy's own 5 would let held calls stall an HTTP/2 client
_LARGE_READ = 16 * 1024
_BACKLOG = 1024 * 1024
_MOMENT = 0.002


@dataclass
class Client:
    """What is known of one connection to the proxy port."""

    redirected: bool  # by the network: it does not know of the proxy
    unread: bool  # it has a destination, and its first bytes are yet to be looked at
    own: Connections
    transport: asyncio.Transport
    login: Login = field(default_factory=Login)  # of its tunnel
    tunnelled: bool = False
    deciding: bool = False  # whether its tunnel stays opaque
    opaque: bool = False
    refusal: Refusal | None = None  # why its tunnel was not passed through
    cleared: dict[tuple[str, int], str] = field(default_factory=dict)  # with what to connect to
    passed: tuple[str, int] | None = None  # where its opaque tunnel or its WebSocket leads
    via: Proxy | None = None  # the upstream proxy on the way there
    server_name: str | None = None
    http2: layers.HttpLayer | None = None
    expects_head: bool = True
    calls: set[str] = field(default_factory=set)  # its flows that are with the gateway


class Clients:
    """A mitmproxy addon."""

    def __init__(self, server: proxyserver.Proxyserver, connections: OpenConnections) -> None:
        self.by_id: dict[str, Client] = {}
        self._server = server
        self._connections = connections

    def running(self) -> None:
        self._watching = asyncio.create_task(self._connections.watch())

    def client_connected(self, client: connection.Client) -> None:
        own = Connections(self._server, client, _STREAMS_PER_CLIENT)
        redirected = isinstance(client.proxy_mode, mode_specs.TransparentMode)
        known = self.by_id[client.id] = Client(redirected, redirected, own, own.transport)
        own.wrap_reader(client, lambda reader: _HeadCounter(reader, known, self._connections))
        self._connections.enter(known.transport)

    def client_disconnected(self, client: connection.Client) -> None:
        if known := self.by_id.pop(client.id, None):
            self._connections.leave(known.transport)

    def head_ended(self, client: Client, *, expects_another: bool = False) -> None:
        client.expects_head = expects_another
        self._connections.head_ended(client.transport)

    def call_began(self, client: Client, flow: http.HTTPFlow) -> None:
        client.calls.add(flow.id)
        self._connections.call_began(client.transport)

    def request_ended(self, flow: http.HTTPFlow) -> None:
        if client := self.by_id.get(flow.client_conn.id):
            client.expects_head = not client.http2  # the h2 library has its own limit

    def response(self, flow: http.HTTPFlow) -> None:
        if not flow.websocket and (client := self.by_id.get(flow.client_conn.id)):
            client.calls.discard(flow.id)
            if not client.calls:
                self._connections.call_ended(client.transport)

    error = response

    def server_connected(self, data: server_hooks.ServerConnectionHookData) -> None:
        if (client := self.by_id.get(data.client.id)) and (layer := client.http2):
            client.own.wrap_reader(
                data.server, lambda reader: _PacedReply(reader, layer, data.server)
            )


class _HeadCounter:
    """A client's reader. mitmproxy would gather a request's head without end."""

    def __init__(
        self, reader: asyncio.StreamReader, client: Client, connections: OpenConnections
    ) -> None:
        self._reader = reader
        self._client = client
        self._connections = connections

    async def read(self, size: int) -> bytes:
        data, client = await self._reader.read(size), self._client
        # It may be a body, and the hook that says so is a task which has yet to run.
        if client.expects_head and len(data) >= _LARGE_READ:
            await asyncio.sleep(_MOMENT)
        while client.deciding:  # noqa: ASYNC110
            await asyncio.sleep(_MOMENT)
        if client.expects_head and data.strip():
            self._connections.head_grew(client.transport, len(data))
        return data


class _PacedReply:
    """A server's reader, which waits while its reply piles up for an HTTP/2 client.

    mitmproxy waits for a full socket, but keeps all that a closed window holds back.
    """

    def __init__(
        self, reader: asyncio.StreamReader, layer: layers.HttpLayer, server: connection.Server
    ) -> None:
        self._reader = reader
        self._layer = layer
        self._server = server

    async def read(self, size: int) -> bytes:
        pause = _MOMENT
        while http2_backlog(self._layer, self._server) > _BACKLOG:
            await asyncio.sleep(pause)
            pause = min(1.0, pause * 1.2)
        return await self._reader.read(size)
