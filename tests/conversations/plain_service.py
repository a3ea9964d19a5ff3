"""A service that knows nothing of Checkvalve: KIND PORT GUARDED UNGUARDED MCP-COMMAND…"""

import asyncio
import contextlib
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from wsgiref.simple_server import make_server

import httpx
import requests

kind, port, guarded, unguarded, *command = sys.argv[1:]
pool, shared, stack = ThreadPoolExecutor(2), {}, contextlib.AsyncExitStack()


def blocking(who):
    pool.submit(requests.get, f"{guarded}{who}/requests").result()
    with contextlib.suppress(OSError):
        urllib.request.urlopen(f"{guarded}{who}/urllib")
    requests.get(unguarded)


def wsgi(environ, start_response):
    start_response("200 OK", [])
    blocking(environ["PATH_INFO"])
    yield b"done"


async def asgi(scope, receive, send):
    import aiohttp
    from mcp import Client, StdioServerParameters

    if not shared:  # opened inside the first request, and used by all
        server = StdioServerParameters(command=command[0], args=command[1:])
        shared["mcp"] = await stack.enter_async_context(Client(server))
        shared["http"] = httpx.AsyncClient()
    who = scope["path"]
    await asyncio.to_thread(blocking, who)
    await shared["http"].get(f"{guarded}{who}/httpx")
    await shared["http"].get(unguarded)
    async with aiohttp.ClientSession() as session:
        await session.get(f"{guarded}{who}/aiohttp")
    await shared["mcp"].call_tool("get_note", {"who": f"{who}/mcp"})
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"done"})


if kind == "wsgi":
    make_server("127.0.0.1", int(port), wsgi).serve_forever()
else:
    import uvicorn

    uvicorn.run(asgi, host="127.0.0.1", port=int(port), lifespan="off", log_level="error")
