"""Applications for any Python server. Each request makes two calls from a shared thread pool."""

import asyncio
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(2)


def work(path):
    for text in (b"first", b"second"):
        pool.submit(urllib.request.urlopen, os.environ["HELPDESK"] + path, text).result().close()


def wsgi(environ, start_response):
    work(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [b"done"]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await asyncio.to_thread(work, scope["path"])
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"done"})
