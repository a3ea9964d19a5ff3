"""The entry point of the server's other processes: an interceptor, or one more gateway."""

import asyncio
import contextlib
import gc
import os
import sys
from typing import Any

import uvloop

from checkvalve import logs
from checkvalve.core.errors import CheckvalveError
from checkvalve.home import Home
from checkvalve.server.process.children import Parent
from checkvalve.server.process.garbage import start_collecting

_LAST_REPLIES = 0.2  # for the interceptor to pass on what the gateway has just written


async def _interceptor(parent: Parent) -> None:
    from checkvalve.server.proxy import few_addons

    few_addons.skip_the_others()
    from checkvalve.server.proxy import interceptor

    config, sockets = await parent.connect()
    logs.configure(config["log_format"])
    home = Home()
    with home.lock("ca"):
        certificate = interceptor.ensure_ca(home.ca_folder)
        if not home.ca.exists() or home.ca.read_bytes() != certificate:
            home.write(home.ca, certificate, 0o644)
    config["ca_folder"] = str(home.ca_folder)
    server, reroute = await interceptor.start(config, sockets["proxy"])
    start_collecting()
    await parent.obey({"guard": reroute.guard})
    server.close()
    await parent.until_gone()
    await asyncio.sleep(_LAST_REPLIES)
    os._exit(0)  # it has nothing to save, and asyncio would log each open connection as an error


async def _gateway(parent: Parent) -> None:
    from checkvalve.node import Node
    from checkvalve.server.process.policy_files import compile_policy, unpacked
    from checkvalve.server.process.reloading import gateway_orders
    from checkvalve.settings import Settings

    config, sockets = await parent.connect()
    settings = Settings(**config["settings"])
    logs.configure(settings.log_format)
    node = Node(settings, Home(), compile_policy(unpacked(config["sources"]), settings))

    async def report(_: None) -> dict[str, Any]:
        return node.report()

    async with contextlib.AsyncExitStack() as stack:
        await node.start(stack, sockets, config["note_secret"])
        for listener in sockets.values():
            listener.close()  # the node has copies; these would keep the port taken as it drains
        await parent.obey({**gateway_orders(node.engine, settings), "report": report})
        await node.drain()


def main() -> None:
    gc.disable()  # until it has started
    parent = Parent()
    try:
        uvloop.run({"interceptor": _interceptor, "gateway": _gateway}[sys.argv[1]](parent))
    except CheckvalveError as error:
        parent.give_up(str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
