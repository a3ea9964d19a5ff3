"""The proxy port. It decides nothing: it ends TLS and HTTP/2, and re-routes to the gateway."""

import asyncio
import socket
from pathlib import Path
from typing import Any

from mitmproxy import certs, master, options, platform
from mitmproxy.addons import core, proxyserver, tlsconfig

from checkvalve.server.capacity.acceptor import Acceptor
from checkvalve.server.capacity.connections import OpenConnections
from checkvalve.server.process.listeners import make_room
from checkvalve.server.proxy import mitmproxy_private
from checkvalve.server.proxy.clients import Clients
from checkvalve.server.proxy.reroute import Reroute


def ensure_ca(folder: Path) -> bytes:
    """Makes the certificate authority if there is none, and returns its certificate."""
    name = options.CONF_BASENAME
    if not (folder / f"{name}-dhparam.pem").exists():  # the last file to be written
        folder.mkdir(mode=0o700, exist_ok=True)
        certs.CertStore.create_store(folder, name, 2048, "Checkvalve", "Checkvalve local CA")
    return (folder / f"{name}-ca-cert.pem").read_bytes()


async def start(config: dict[str, Any], listener: socket.socket) -> tuple[Acceptor, Reroute]:
    """Serves on a socket that the main process has bound, and that other workers may share."""
    mitmproxy_private.check()
    proxy = master.Master(options.Options())
    server = proxyserver.Proxyserver()  # type: ignore[no-untyped-call]
    clients = Clients(server, OpenConnections(make_room(config["max_calls"])[1]))
    reroute = Reroute(config, clients)
    addons = [core.Core(), server, clients, reroute, tlsconfig.TlsConfig()]
    proxy.options.update(confdir=config["ca_folder"])  # type: ignore[no-untyped-call]
    proxy.addons.add(*addons)  # type: ignore[no-untyped-call]
    quiet_for = 2**31 - 1  # the gateway has the timeouts; mitmproxy's would cut a long call short
    settings = {
        "server": False,
        "rawtcp": False,
        "connection_strategy": "lazy",
        "upstream_cert": False,
    }
    proxy.options.update_known(**settings, tcp_timeout=quiet_for)  # type: ignore[no-untyped-call]
    await proxy.running()
    regular = mitmproxy_private.stream_handler("regular", server)
    transparent = config["transparent"] and mitmproxy_private.stream_handler("transparent", server)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await (transparent if transparent and _was_redirected(writer) else regular)(reader, writer)

    def protocol() -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), accept)

    return Acceptor(listener, protocol), reroute


def _was_redirected(writer: asyncio.StreamWriter) -> bool:
    """A client that dialled the proxy port itself is an ordinary proxy client."""
    assert platform.original_addr
    try:
        dialled = platform.original_addr(writer.get_extra_info("socket"))
    except OSError:  # the kernel tracks no connection, so it has redirected none
        return False
    return bool(dialled != writer.get_extra_info("sockname")[:2])
