"""Clients and upstreams that take too much, against a server with small limits."""

import asyncio
import contextlib
import gzip
import http.client
import json
import socket
import ssl
import sys
import uuid
from pathlib import Path

import h2.connection
import pytest
import uvloop
from aiohttp import web

from checkvalve.core.call import Caller
from checkvalve.core.http import Headers, Request
from checkvalve.server.capacity.acceptor import Acceptor
from checkvalve.server.capacity.admission import Admission
from checkvalve.server.capacity.connections import LONGEST_HEAD, OpenConnections
from checkvalve.server.capacity.reply_memory import ReplyMemory, ReplySpace
from checkvalve.server.gateway.http_server import HttpServer
from tests.support.proxy import Proxy, message, verdict
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = """
holds: {wait: 60s}
loops: false
actions:
  pay: {match: POST /pay, rules: [{hold: args.n > 10}]}
"""
CALLS, SHARE, BODY, DEPTH = 20, 16, 256 * 1024, 10
MIB = 2**20


@pytest.fixture(scope="module")
def secure(upstream_tls):
    with Api(upstream_tls[0]) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(shared_api, secure, upstream_tls, tmp_path_factory):
    limits = f"--max-calls={CALLS} --max-body={BODY} --max-depth={DEPTH} --max-buffered=1MiB"
    policies = {"shop": (shared_api.url, POLICY), "secure": (secure.url, POLICY)}
    trust = f"--upstream-ca={upstream_tls[1]}"
    with Proxy(tmp_path_factory.mktemp("overload"), policies, trust, *limits.split()) as server:
        before = peak_memory(server)
        yield server
        assert peak_memory(server) - before < 64 * MIB


def peak_memory(proxy):
    if sys.platform != "linux":
        return sum(process.memory_info().rss for process in proxy.processes())
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in proxy.processes())
    return sum(int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses)


def open_calls(proxy):
    lines = proxy.admin.get("/metrics").text.splitlines()
    return next(float(x.split()[1]) for x in lines if x.startswith("checkvalve_open_calls"))


@pytest.fixture
def dial(proxy, api, door):
    """Sends the start of a request. Afterwards every client vanishes, and must leave nothing."""
    sockets = []

    def dial(method, path, rest, agent="noisy"):
        port, base = (proxy.port(door), "/shop" if door == "gateway" else api.url)
        sockets.append(socket.create_connection(("127.0.0.1", port), 20))
        head = f"{method} {base}{path} HTTP/1.1\r\nHost: 127.0.0.1:{api.port}\r\n"
        head += f"Checkvalve-Agent: {agent}\r\n"
        with contextlib.suppress(ConnectionError):
            sockets[-1].sendall(head.encode() + rest)
        return sockets[-1]

    yield dial
    for connection in sockets:
        connection.close()
    for item in proxy.queue():
        proxy.decide("deny", item["id"])
    until(lambda: open_calls(proxy) == 0)


def body(n, size=0):
    content = json.dumps({"n": n, "id": uuid.uuid4().hex}).encode().ljust(size)
    return b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(content) + content


def answer(connection):
    """The status, or None if the connection was closed."""
    reply = http.client.HTTPResponse(connection)
    with contextlib.closing(reply), contextlib.suppress(ConnectionError):
        reply.begin()
        return reply.status
    return None


def test_a_flood_of_holds_takes_only_its_agents_share(proxy, api, dial, door):
    for _ in range(SHARE):
        dial("POST", "/pay", body(99))
    until(lambda: len(proxy.queue()) == SHARE)

    refused = proxy.agent(door, name="noisy").post("/pay", json={"n": 1})
    assert (refused.status_code, verdict(refused)) == (503, "unavailable")
    assert "This agent has too many calls" in message(refused) and not api.effects
    assert verdict(proxy.agent(door, name="quiet").post("/pay", json={"n": 1})) == "allowed"
    assert proxy.decide("approve", proxy.queue()[0]["id"])["state"] == "applied"
    until(lambda: open_calls(proxy) < SHARE)
    assert answer(dial("POST", "/pay", body(1))) == 200


def test_slow_uploads_take_only_their_agents_share_of_memory(proxy, api, dial):
    for _ in range(3):
        dial("POST", "/pay", body(1, BODY)[:-1])
    until(lambda: open_calls(proxy) == 3)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (BODY, b" " * BODY)
    bomb = gzip.compress(b" " * BODY)
    packed = b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(bomb), bomb)
    for rest in (body(1, BODY), chunked, packed):
        assert answer(dial("POST", "/pay", rest)) == 503
    assert answer(dial("POST", "/pay", body(1, BODY // 2), "quiet")) == 200
    assert len(api.effects) == 1


def test_input_passes_at_each_limit_and_not_past_it(proxy, api, dial, door):
    def padded(count, size):
        return b"".join(b"X-%d: %s\r\n" % (n, b"a" * size) for n in range(count)) + body(1)

    def nested(depth):
        fields = {"n": 1, "x": json.loads("[" * (depth - 1) + "]" * (depth - 1))}
        return proxy.agent(door).post("/pay", json=fields).status_code

    assert [answer(dial("POST", "/pay", body(1, BODY + n))) for n in (0, 1)] == [200, 413]
    assert [nested(DEPTH), nested(DEPTH + 1)] == [200, 413]
    assert [answer(dial("POST", "/pay", padded(1, size))) for size in (65500, 65537)] == [200, 400]
    assert [answer(dial("POST", "/pay", padded(count, 1))) for count in (120, 129)] == [200, 400]
    assert answer(dial("POST", "/pay", padded(4, 60000))) == 200
    endless = padded(3 * LONGEST_HEAD // 60000, 60000).partition(b"Content-Type")[0]
    assert answer(dial("POST", "/pay", endless)) is None
    assert len(api.effects) == 5


class Endless:
    """An upstream's reply that flows until it is no longer taken."""

    def __init__(self):
        self.sent, self.is_stuck, self.has_ended = 0, False, False

    async def __call__(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while self.sent < 256 * MIB:
                writing = asyncio.ensure_future(response.write(b"x" * 65536))
                await asyncio.wait([writing], timeout=0.3)
                self.is_stuck |= not writing.done()
                await writing
                self.sent += 65536
        self.has_ended = True
        return response

    def is_held_back(self):
        """Past what the sockets on its way can hold, it would be in the server's memory."""
        until(lambda: self.is_stuck or self.has_ended)
        return self.sent < 100 * MIB


def test_an_endless_reply_waits_for_its_reader_and_ends_when_it_leaves(api, dial):
    stream = api.handlers["/stream"] = Endless()
    reader = dial("GET", "/stream", b"\r\n")
    assert stream.is_held_back()
    reader.close()
    until(lambda: stream.has_ended)
    assert stream.sent < 100 * MIB


def test_an_endless_reply_waits_for_an_http2_window(proxy, secure):
    stream = secure.handlers["/stream"] = Endless()
    tls = ssl.create_default_context(cafile=proxy.home / "ca.pem")
    tls.set_alpn_protocols(["h2"])
    host = f"127.0.0.1:{secure.port}"
    with socket.create_connection(("127.0.0.1", proxy.port("proxy")), 20) as tunnel:
        tunnel.sendall(f"CONNECT {host} HTTP/1.1\r\n\r\n".encode())
        assert answer(tunnel) == 200
        with tls.wrap_socket(tunnel, server_hostname="127.0.0.1") as connection:
            client = h2.connection.H2Connection()
            client.initiate_connection()
            head = {":method": "GET", ":scheme": "https", ":authority": host, ":path": "/stream"}
            client.send_headers(1, list(head.items()), end_stream=True)
            connection.sendall(client.data_to_send())
            assert stream.is_held_back()
            stuck_at = stream.sent
            for number in (None, 1):
                client.increment_flow_control_window(2**30, number)
            connection.sendall(client.data_to_send())
            while stream.sent == stuck_at:
                assert connection.recv(MIB)
    until(lambda: stream.has_ended)


async def test_slow_heads_and_idle_connections_make_way_and_open_calls_do_not():
    connections, begun, finish = (
        OpenConnections(capacity=3, patience=0.05),
        asyncio.Event(),
        asyncio.Event(),
    )

    async def handle(request):
        connections.call_began(request.transport)
        begun.set()
        await finish.wait()
        return web.Response()

    async def connect(first):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(first)
        stack.callback(writer.close)
        return reader

    async def is_closed(reader):
        with contextlib.suppress(ConnectionError):
            return await reader.read() == b""
        return True

    listener = socket.create_server(("127.0.0.1", 0))
    server = Acceptor(listener, HttpServer(handle, connections))
    with contextlib.closing(server), contextlib.ExitStack() as stack:
        stack.callback(asyncio.create_task(connections.watch()).cancel)
        call = await connect(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        await begun.wait()
        assert await is_closed(await connect(b"GET / HTTP/1.1\r\nHo"))
        oldest, *others = [await connect(b"") for _ in range(3)]
        assert await is_closed(oldest) and not any(reader.at_eof() for reader in others)
        finish.set()
        assert await call.readline() == b"HTTP/1.1 200 OK\r\n"


async def test_large_replies_wait_for_room_but_one_of_each_agents_moves_on():
    room = ReplyMemory(100, max_body=50)
    first, leader, last = (ReplySpace(room, "noisy") for _ in range(3))
    await first.grow_to(40)
    await leader.grow_to(40)
    waiting = asyncio.create_task(last.grow_to(10))
    quiet = ReplySpace(room, "quiet")
    await quiet.grow_to(30)
    await asyncio.sleep(0)
    assert not waiting.done()
    await leader.grow_to(51)  # too large to be kept
    await waiting
    for seat in (first, leader, last, quiet):
        seat.leave()
    assert (room.free, room.used, room.leaders) == (100, {}, {})


async def test_a_burst_of_one_agent_lets_anothers_call_start_in_its_midst():
    admission, started = Admission(4096, MIB, MIB), []

    async def call(agent):
        ticket = admission.enter(Caller(agent), Request("GET", "", "/", Headers()))
        if ticket.must_queue:
            await ticket.queue()
        started.append(agent)

    await asyncio.gather(*map(call, ["noisy"] * 2000 + ["quiet"]))
    assert started.index("quiet") < 100 and len(started) == 2001


def test_connections_that_wait_are_accepted_in_a_few_turns_of_the_loop():
    async def turns_to_accept(count):
        accepted, turns = [], 0

        class Protocol(asyncio.Protocol):
            def connection_made(self, transport):
                accepted.append(transport.close())

        listener = socket.create_server(("127.0.0.1", 0), backlog=count)
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            stack.callback(Acceptor(listener, Protocol).close)
            while len(accepted) < count:
                turns += 1
                await asyncio.sleep(0)
        return turns

    assert uvloop.run(turns_to_accept(100)) < 20
