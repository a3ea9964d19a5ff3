"""What tests/engine/test_interplay.py cannot show without a real server."""

import asyncio
import contextlib
import json
import zlib

import httpx
import pytest
from aiohttp import web

from tests.engine import test_interplay as in_process
from tests.support.proxy import Proxy
from tests.support.upstream import Api

POLICY = in_process.POLICY
tool = in_process.tool
sent = in_process.sent


@pytest.fixture(scope="module")
def api():
    with Api() as api:
        yield api


@pytest.fixture(scope="module")
def proxy(api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interplay")
    with Proxy(folder, {"shop": (api.url, POLICY)}) as proxy:
        yield proxy


@pytest.mark.parametrize("name", ["bad", "bad_read"])
@pytest.mark.parametrize("form", ["gzip", "sized", "huge"])
def test_no_form_of_stream_shows_a_result_that_fails_its_check(api, proxy, name, form):
    padding = "x" * {"gzip": 0, "sized": 200_000, "huge": 40_000_000}[form]
    result = {"structuredContent": {"a": "SECRET", "b": padding}}
    data = f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result})}\n\n".encode()

    async def stream(request):
        headers, first, last = {"Content-Type": "text/event-stream"}, data, b"\n"
        if form == "gzip":
            packer, headers["Content-Encoding"] = zlib.compressobj(wbits=31), "gzip"
            first, last = packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH), packer.flush()
        elif form == "sized":
            headers["Content-Length"] = str(len(data) + 1)
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            await response.write(first)
            await asyncio.sleep(0.2)
            await response.write(last)
        return response

    api.handlers["/mcp"], seen, before = stream, b"", sent(api, "/mcp")
    with (
        contextlib.suppress(httpx.TransportError),
        proxy.agent().stream("POST", "/mcp", json=tool(name, form=form)) as reply,
    ):
        for piece in reply.iter_bytes():
            seen += piece
    assert (b"SECRET" in seen, sent(api, "/mcp")) == (False, before + 1)
