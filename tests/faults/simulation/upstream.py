"""The simulated API: its state, its ledger, and the unreliable network in front of it."""

import asyncio
import contextvars
import json

from checkvalve.core.http import Headers, Reply
from checkvalve.engine.ports import Broken, NotSent
from tests.faults.simulation.clock import EPOCH
from tests.faults.simulation.faults import SEND
from tests.faults.simulation.history import CALL, Read, Send
from tests.faults.simulation.policy import ACCOUNTS, SETTLE, TIMEOUT
from tests.faults.simulation.protocols import Stream

# Checkvalve's own reads carry it too, which tells the upstream whom they are for.
ATTEMPT_HEADER = "User-Agent"


class Bank:
    def __init__(self, world):
        self._world = world
        self._history = world.history
        self._items = []
        self._by_key = {}
        self.resources = {
            f"/accounts/{name}": {"id": name, "version": 0, "balance": 100, "partner": partner}
            for name, partner in ACCOUNTS.items()
        }
        self.resources["/docs/d"] = {"id": "d", "version": 0, "balance": 100}

    def change(self, path, amount, send=None):
        old = self.resources[path]
        new = {**old, "version": old["version"] + 1, "balance": old["balance"] + amount}
        self.resources[path] = new
        self._history.changes.append((path, new["version"], send))

    def read(self, request, attempt, process):
        if value := self.resources.get(request.path):
            now = self._world.loop.time()
            self._history.reads.append(Read(attempt, process, request.path, now, value))
            return 200, value
        source = request.query.removeprefix("source=")
        made = [item for item in self._items if item["action"] == request.path[1:]]
        return 200, [item for item in made if source in ("", item["source"])]

    def write(self, request, send):
        intent, now = send.intent, self._world.loop.time()
        key = request.headers.get("Idempotency-Key") if intent.action == "order" else None
        if key in self._by_key:
            return 200, self._by_key[key]
        expected = request.headers.get("If-Match")
        if expected and expected != _etag(self.resources[request.path]):
            return 412, {}
        send.landed = now
        self._world.note("upstream", "effect of", send.attempt.name, intent.ref)
        self._world.promises.before_effect(send)
        self._world.workflow.before_effect(send)
        self._history.effects.append(send)
        self._world.limits.after_effect()
        for path, sign in zip(intent.resources, (-1, 1), strict=False):
            self.change(path, sign * intent.amount, send)
        item = {"id": f"e{len(self._items)}", "created": int(EPOCH + now), **vars(intent)}
        self._items.append(item)
        if key:
            self._by_key[key] = item
        return 200, item


def _etag(value):
    return f'"{value["version"]}"'


class Response:
    def __init__(self, status, data, cut):
        self._body, self._cut = json.dumps(data).encode(), cut
        headers = Headers({"Content-Type": "application/json"})
        headers["Content-Length"] = str(len(self._body))
        if "version" in data:
            headers["ETag"] = _etag(data)
        self.head = Reply(status, headers)

    async def read(self):
        if self._cut:
            raise Broken("the connection was closed")
        body, self._body = self._body, b""
        return body

    def close(self):
        pass


class Network:
    """One replica's `Upstream`."""

    def __init__(self, world, process):
        self._world = world
        self._process = process

    async def open(self, request, connect_timeout):
        world = self._world
        attempt = world.history.attempts[request.headers[ATTEMPT_HEADER]]
        fate = world.faults.fate(write=request.method != "GET")
        send = None
        if request.method != "GET":
            send = Send(attempt, self._process, CALL.get(), world.loop.time())
            await self._leave(send, fate)
        if fate == "no connection":
            await asyncio.sleep(0.005)
            raise NotSent("connection refused")

        answer = world.loop.create_future()
        arrival, latency = self.timing(fate)

        def serve():
            if "before" in fate or "reject" in fate:
                result = (400 if "reject" in fate else 503), {}
            elif send:
                result = world.bank.write(request, send)
            else:
                result = world.bank.read(request, attempt, self._process)
            if send:
                send.pending = False
            if not answer.done():
                answer.set_result(result)

        world.loop.call_later(arrival, serve, context=contextvars.Context())
        await asyncio.sleep(latency)
        if send and world.faults.strike(self._process, SEND, "after"):
            await asyncio.sleep(0)
        if "lost" in fate or fate == "lands later":
            raise Broken("the connection was closed")
        status, data = await answer
        if request.path in ("/mcp", "/graphql") and status == 200 and fate != "5xx after":
            return Stream(request, data, fate == "cut")
        return Response(*((500, {}) if fate == "5xx after" else (status, data)), fate == "cut")

    async def _leave(self, send, fate):
        world = self._world
        world.note(self._process.name, "sends", send.attempt.name, "as", send.call, fate)
        # In a callback, as the checks read the real store, which needs the loop to stand still.
        checked = world.loop.create_future()

        def check():
            world.promises.before_send(send)
            world.history.sends.append(send)
            world.limits.on_send(send)
            world.workflow.on_send(send)
            if not checked.done():
                checked.set_result(None)

        world.loop.call_soon(check)
        await checked
        # Past the last lease check: no code can stop this request any more.
        struck = world.faults.strike(self._process, SEND, "before")
        send.pending = not (self._process.dead or fate == "no connection")
        if struck:
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                send.pending = False
                raise

    def timing(self, fate):
        """How long until the upstream acts, and until the replica hears of it."""
        rng = self._world.rng
        arrival = rng.uniform(0.002, 0.03)
        if fate == "lands later":
            overdue = rng.random() < 0.1
            return rng.uniform(0.1, 4 * SETTLE if overdue else SETTLE - 0.1), arrival
        if fate == "slow":
            return rng.choice((arrival, 0.9)), rng.uniform(1, TIMEOUT - 0.1)
        if fate.startswith("late"):
            return rng.choice((arrival, SETTLE - 0.1)), TIMEOUT + rng.uniform(0.1, 8)
        return arrival, arrival + rng.uniform(0.002, 0.03)
