"""The engine and the admin API in this process, on a virtual clock, with no socket.

`LocalProxy` and `LocalApi` have the methods of `Proxy` and `Api` that need no process, so one test
can run on either pair.
"""

import asyncio
import functools
import json
import logging
import textwrap
import time
import uuid
from types import SimpleNamespace
from unittest import mock

import httpx
from aiohttp import StreamReader
from aiohttp.test_utils import make_mocked_request
from yarl import URL

from checkvalve.authoring.testing.bench import Agent
from checkvalve.authoring.testing.clock import MemoryStore
from checkvalve.core.call import Caller
from checkvalve.core.http import Bounds, Headers, Reply, Request, end_to_end
from checkvalve.engine.admin.tokens import Tokens
from checkvalve.engine.build import Engine
from checkvalve.engine.ports import Broken, NotSent
from checkvalve.engine.recovery import Recovery
from checkvalve.policy.loader import load
from checkvalve.policy.sources import Source
from checkvalve.server.admin.api import Admin
from checkvalve.store.vault import Vault
from tests.support.proxy import Reviewing
from tests.support.upstream import Records

_TRIP = 0.001  # each way, so that calls can overlap


@functools.cache
def _vault():
    return Vault("the key of tests in process")


@functools.lru_cache(maxsize=8)
def policy_of(url, rest):
    text = f"version: 1\napi: shop\nupstream: {url}\n{textwrap.dedent(rest)}"
    return load([Source("shop.yaml", text.encode())])


class _Incoming:
    """As much of aiohttp's request as the handlers use."""

    def __init__(self, request, body):
        url = URL(request.target, encoded=True)
        self.method, self.raw_path, self.headers = request.method, request.target, request.headers
        self.path, self.query, self._body = url.path, url.query, body
        self.raw_headers = [(n.encode(), v.encode()) for n, v in request.headers.items()]
        self.transport = SimpleNamespace(abort=self._drop)
        self.is_dropped = False

    def _drop(self):
        self.is_dropped = True

    async def read(self):
        return self._body

    async def json(self):
        return json.loads(self._body)


class _Outgoing:
    def __init__(self, response):
        self._body = response.body or b""
        headers = Headers({**response.headers, "Content-Length": str(len(self._body))})
        self.head = Reply(response.status, headers)

    async def read(self):
        piece, self._body = self._body, b""
        return piece

    def close(self):
        pass


class LocalApi(Records):
    url = "http://127.0.0.1:9"

    def __init__(self, world):
        started = time.time()
        self.now = lambda: started + world.loop.time()
        self._is_up = True
        self.reset()

    def go_down(self):
        self._is_up = False

    def listen(self):
        self._is_up = True

    async def open(self, request, connect_timeout):
        if not self._is_up:
            raise NotSent("connection refused")
        body = request.body
        incoming = _Incoming(
            request, body if isinstance(body, bytes) else b"".join([p async for p in body])
        )
        await asyncio.sleep(_TRIP)
        response = await asyncio.shield(self.handle(incoming))
        await asyncio.sleep(_TRIP)
        if incoming.is_dropped:
            raise Broken("the connection was closed")
        return _Outgoing(response)


class _Client(httpx.Client):
    def __init__(self, world, serve, **options):
        transport = httpx.MockTransport(lambda request: world.run(serve(request)))
        super().__init__(transport=transport, trust_env=False, **options)


class _Complaints(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)


class LocalProxy(Reviewing):
    def __init__(self, world, api, policy):
        self.world, self._api, self._logged = world, api, _Complaints()
        self.policy = policy_of(api.url, policy)

    def __enter__(self):
        logging.getLogger("checkvalve").addHandler(self._logged)
        self.world.run(self._start())
        headers = {"Authorization": "Bearer admin"}
        self.admin = _Client(self.world, self._ask, base_url="http://127.0.0.1", headers=headers)
        return self

    async def _start(self):
        self.store = MemoryStore(self._api.now())
        await self.store.open()
        self.engine = Engine(self.policy, self.store, _vault(), self._api, Bounds())
        (recovery := Recovery(self.engine)).start()
        tokens = Tokens(self.store, _vault())
        self._app = Admin(self.engine, recovery, tokens, "admin", {}, asyncio.Event()).application()
        self._app.freeze()

    def __exit__(self, *_):
        self.world.run(self.engine.context.background.stop(0))
        self.world.run(self.store.close())
        logging.getLogger("checkvalve").removeHandler(self._logged)
        assert not any(record.exc_info for record in self._logged.records), self.log

    @property
    def log(self):
        return "\n".join(map(self._logged.format, self._logged.records))

    def close_clients(self):
        pass

    def agent(self, door="gateway", *, name="agent", run="", key=""):
        run = f"run-{uuid.uuid4().hex[:12]}" if run == "" else run
        key = f"sk_{uuid.uuid4().hex}" if key == "" else key
        headers = {"Checkvalve-Agent": name}
        headers |= {"Checkvalve-Run": run} if run else {}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        client = _Client(self.world, self._call, base_url=self._api.url, headers=headers)
        client.server, client.name, client.run, client.key = self, name, run, key
        return client

    def hang_up(self, sent, gate):
        agent = Agent()
        self.world.loop.create_task(self._call(sent, agent))
        gate.wait_until_reached()
        agent.hang_up()

    async def _call(self, sent, agent=None):
        agent = agent or Agent()
        caller = Caller(sent.headers["Checkvalve-Agent"], sent.headers.get("Checkvalve-Run"))
        await asyncio.sleep(_TRIP)
        await self.engine.handle(engine_request(sent), caller, agent)
        await asyncio.sleep(_TRIP)
        reply = agent.reply
        body = httpx.ByteStream(reply.body)
        return httpx.Response(reply.status, headers=list(reply.headers.items()), stream=body)

    async def _ask(self, sent):
        target, options = sent.url.raw_path.decode(), {}
        if body := sent.read():
            options["payload"] = payload = StreamReader(mock.Mock(), 2**16, loop=self.world.loop)
            payload.feed_data(body)
            payload.feed_eof()
        request = make_mocked_request(sent.method, target, sent.headers, app=self._app, **options)
        response = await self._app._handle(request)
        return httpx.Response(response.status, content=response.body)


def engine_request(sent):
    """From one of httpx."""
    headers = end_to_end((n.decode(), v.decode()) for n, v in sent.headers.raw)
    return Request(sent.method, LocalApi.url, sent.url.raw_path.decode(), headers, sent.read())
