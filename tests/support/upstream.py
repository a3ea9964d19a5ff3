"""Servers that stand where the tool API would, and count what arrives."""

import asyncio
import hashlib
import json
import socket
import threading
import time
from dataclasses import dataclass

from aiohttp import web

from tests.support.ports import free_port
from tests.support.waiting import until


class Threaded:
    """An aiohttp application on loopback, in a thread, so that tests can be plain functions."""

    def __init__(self, app, tls=None, **options):
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, **options)
        self._tls = tls
        self._socket = socket.create_server(("127.0.0.1", free_port()), backlog=1024)
        self.port = self._socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    def __enter__(self):
        self._thread.start()
        self._run(self._runner.setup())
        self.listen()
        return self

    def listen(self):
        if self._socket.fileno() < 0:
            self._socket = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self._site = web.SockSite(self._runner, self._socket, ssl_context=self._tls, backlog=1024)
        self._run(self._site.start())

    def go_down(self):
        async def close():
            await self._site.stop()
            for connection in self._runner.server.connections:
                connection.force_close()
            await asyncio.sleep(0)  # the sockets close in the loop's next turn

        self._run(close())

    def __exit__(self, *_):
        async def close():
            await self._runner.cleanup()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self._run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@dataclass
class Seen:
    method: str
    target: str
    headers: list
    body: bytes

    def header(self, name):
        return next((v for n, v in self.headers if n.lower() == name.lower()), None)

    @property
    def path(self):
        return self.target.partition("?")[0]


class Gate:
    """Keeps a request waiting until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self._open = threading.Event()

    def wait_until_reached(self):
        until(self.reached.is_set)

    def open(self):
        self._open.set()

    async def passage(self):
        self.reached.set()
        while not self._open.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Records:
    """Does whatever it is asked, and ignores idempotency keys.

    GET PATH gives `records[PATH]`; PUT, PATCH and DELETE change it, and honour If-Match.
    POST /refunds raises the charge's `refunded`; GET /refunds?charge= lists. Other POSTs count.
    `requests` has all that arrived, `effects` the writes that were carried out.
    """

    now = staticmethod(time.time)

    def reset(self):
        self.requests, self.effects, self.refunds = [], [], []
        self.records = {}
        self.handlers = {}  # by path, in place of all the above
        self._faults = []

    def fail_next(self, *, method="write", path=None, before=None, after=None, times=1):
        """`before` or `after` the effect: a status, "drop", or a Gate."""
        self._faults += [(method, path, before, after)] * times

    def clear_faults(self):
        self._faults = []

    def gate_next(self, when="after", **which):
        gate = Gate()
        self.fail_next(**{when: gate}, **which)
        return gate

    @property
    def writes(self):
        return [seen for seen in self.requests if seen.method not in ("GET", "HEAD")]

    def refund(self, charge, amount, **extra):
        made = {"id": f"re_{len(self.refunds) + 1}", "created": int(self.now())}
        self.refunds.append({**made, "charge": charge, "amount": amount, **extra})
        self.records[f"/charges/{charge}"]["refunded"] += amount
        return self.refunds[-1]

    def _take_fault(self, request):
        kind = "GET" if request.method == "GET" else "write"
        for fault in self._faults:
            if fault[0] == kind and fault[1] in (None, request.path):
                self._faults.remove(fault)
                return fault[2:]
        return None, None

    async def _suffer(self, request, fault):
        if isinstance(fault, Gate):
            await fault.passage()
        elif fault == "drop":
            request.transport.abort()
            return web.Response()
        elif fault:
            return web.json_response({"error": f"fault {fault}"}, status=fault)
        return None

    async def handle(self, request):
        headers = [(n.decode(), v.decode("latin-1")) for n, v in request.raw_headers]
        seen = Seen(request.method, request.raw_path, headers, b"")
        self.requests.append(seen)
        if handler := self.handlers.get(request.path):
            return await handler(request)
        seen.body = await request.read()
        before, after = self._take_fault(request)
        if (failure := await self._suffer(request, before)) is not None:
            return failure
        reply = (
            self._get(request) if request.method in ("GET", "HEAD") else self._write(request, seen)
        )
        failure = await self._suffer(request, after)
        return reply if failure is None else failure

    def _etag(self, path):
        return f'"{hashlib.sha256(json.dumps(self.records.get(path)).encode()).hexdigest()[:8]}"'

    def _get(self, request):
        if request.path == "/refunds":
            found = [r for r in self.refunds if r["charge"] == request.query["charge"]]
            return web.json_response({"data": found})
        if request.path not in self.records:
            return web.json_response({"error": "no such record"}, status=404)
        etag = {"ETag": self._etag(request.path)}
        if request.headers.get("If-None-Match") == etag["ETag"]:
            return web.Response(status=304, headers=etag)
        return web.json_response(self.records[request.path], headers=etag)

    def _write(self, request, seen):
        if request.headers.get("If-Match", self._etag(request.path)) != self._etag(request.path):
            return web.json_response({"error": "precondition failed"}, status=412)
        self.effects.append(seen)
        try:
            fields = json.loads(seen.body)
        except ValueError:
            fields = None
        if request.method == "DELETE":
            self.records.pop(request.path, None)
        elif isinstance(fields, dict) and request.method in ("PUT", "PATCH"):
            self.records[request.path] = {**self.records.get(request.path, {}), **fields}
        elif isinstance(fields, dict) and request.path == "/refunds":
            return web.json_response(self.refund(**fields))
        return web.json_response({"effect": len(self.effects)})


class Api(Records, Threaded):
    def __init__(self, tls=None):
        app = web.Application(client_max_size=2**31)
        app.router.add_route("*", "/{path:.*}", self.handle)
        super().__init__(app, tls, auto_decompress=False, max_field_size=65536)
        self.reset()
