"""The servers beyond the router. Each thing that arrives is a line in the file `arrived`."""

import asyncio
import ssl
import sys
from pathlib import Path

from aiohttp import web

folder, addresses = Path(sys.argv[1]), sys.argv[2:]


def note(line):
    with open(folder / "arrived", "a") as file:
        print(line, file=file)


async def handle(request):
    address, port = request.transport.get_extra_info("sockname")[:2]
    note(f"{address} {port} {request.path}")
    return web.Response(text="done")


class Echo(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, sender):
        note("udp")
        self.transport.sendto(data, sender)


async def main():
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(folder / "world.pem")
    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    for address in addresses:
        for port, context in ((80, None), (443, tls), (8000, None)):
            await web.TCPSite(runner, address, port, ssl_context=context).start()
        await asyncio.get_running_loop().create_datagram_endpoint(Echo, (address, 443))
    print("up", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
