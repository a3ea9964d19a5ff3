"""Every use of mitmproxy's insides, which its addon API does not cover.

`check` fails at start-up if one has gone. pyproject.toml has an upper bound on mitmproxy for this
file's sake.
"""

import asyncio
import collections
import inspect
import logging
from collections.abc import Callable
from typing import Any

from mitmproxy import connection, version
from mitmproxy.addons import proxyserver
from mitmproxy.proxy import context, layers, mode_servers, server
from mitmproxy.proxy.layers.http import _http_h2, _upstream_proxy

from checkvalve.core.errors import CheckvalveError

log = logging.getLogger(__name__)

# Each class, with the attributes that it or its constructor must set.
_NEEDED = {
    proxyserver.Proxyserver: ["connections"],
    mode_servers.ServerInstance: ["make", "handle_stream"],
    server.ConnectionHandler: ["max_conns", "transports"],
    server.ConnectionIO: ["reader", "writer"],
    layers.HttpLayer: ["connections", "streams"],
    _http_h2.BufferedH2Connection: ["stream_buffers"],
    _upstream_proxy.HttpUpstreamProxy: ["receive_handshake_data"],
}


def check() -> None:
    for owner, names in _NEEDED.items():
        known = {*dir(owner), *inspect.get_annotations(owner), *owner.__init__.__code__.co_names}  # type: ignore[misc]
        if missing := [name for name in names if name not in known]:
            raise CheckvalveError(
                f"mitmproxy {version.VERSION} lacks {missing[0]}; install an earlier one"
            )


def stream_handler(mode: str, addon: proxyserver.Proxyserver) -> Any:
    """Serves one accepted connection, given its reader and writer. mitmproxy binds no port."""
    return mode_servers.ServerInstance.make(mode, addon).handle_stream


class _ThroughProxy(_upstream_proxy.HttpUpstreamProxy):
    def receive_handshake_data(self, data: bytes) -> Any:
        is_open, problem = yield from super().receive_handshake_data(data)
        if problem and self.conn.address:  # the agent only sees its tunnel close
            log.warning("no tunnel to %s: %s", self.conn.address[0], problem[:200])
        return is_open, problem


def opaque_tunnel(ends: context.Context, via: tuple[str, int] | None) -> Any:
    """The layer that passes bytes unread, through another proxy if one is given."""
    if not via:
        return layers.TCPLayer(ends, ignore=True)
    outer = _ThroughProxy(ends, connection.Server(address=via), send_connect=True)
    outer.child_layer = layers.TCPLayer(ends, ignore=True)
    return outer


class Connections:
    """A client's connection, and those that mitmproxy opens for it."""

    def __init__(
        self, addon: proxyserver.Proxyserver, client: connection.Client, most: int
    ) -> None:
        by_address = client.transport_protocol, client.peername, client.sockname
        handlers: Any = addon.connections
        self._handler = handlers.get(client.id) or handlers[by_address]
        self._handler.max_conns = collections.defaultdict(lambda: asyncio.Semaphore(most))
        self.transport: asyncio.Transport = self._handler.transports[client].writer.transport

    def wrap_reader(
        self, of: connection.Connection, wrap: Callable[[asyncio.StreamReader], Any]
    ) -> None:
        io = self._handler.transports[of]
        io.reader = wrap(io.reader)


def http2_backlog(layer: layers.HttpLayer, source: connection.Server) -> int:
    """How many bytes from that server wait for the client's window to open."""
    near: Any = layer.connections[layer.context.client]
    return sum(
        len(piece.data)
        for number, pieces in near.h2_conn.stream_buffers.items()
        if (stream := layer.streams.get(number)) and stream.context.server is source
        for piece in pieces
    )
