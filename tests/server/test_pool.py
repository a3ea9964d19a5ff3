"""Which connection a request gets: on a virtual clock, and then over real sockets."""

import asyncio
import random
import ssl
from types import SimpleNamespace

import pytest

from checkvalve.core.http import Headers, Request
from checkvalve.engine.ports import Broken
from checkvalve.server.gateway import pool
from checkvalve.server.gateway.upstream import HttpUpstream
from tests.support.upstream import Api
from tests.support.virtual import World

TRIP = 0.1


class Far:
    """A host that closes a connection once that has been idle for `patience()` seconds."""

    def __init__(self, patience):
        self.patience, self.now = patience, asyncio.get_running_loop().time
        self.connections, self.pool = [], pool.Pool()
        self.lost = 0

    async def connect(self):
        await asyncio.sleep(2 * TRIP)
        made = SimpleNamespace(until=self.now() + self.patience(), is_ours=True, uses=0)
        made.close = lambda: setattr(made, "is_ours", False)
        made.protocol = SimpleNamespace(
            is_connected=lambda: made.is_ours and self.now() < made.until, should_close=False
        )
        self.connections.append(made)
        return made

    async def call(self, is_read=False):
        """Gives the round trips."""
        began = self.now()
        host = self.pool.hosts.get("far") or self.pool.add("far", True, self.connect)
        connection = host.take(is_read) or await host.connect(self.connect())
        await asyncio.sleep(TRIP)
        self.lost += self.now() >= connection.until
        connection.until, connection.uses = self.now() + self.patience(), connection.uses + 1
        host.give_back(connection)
        return round((self.now() - began) / TRIP)

    async def calls(self, gaps, is_read=False):
        return [await asyncio.sleep(gap) or await self.call(is_read) for gap in gaps]


def on_a_virtual_clock(test):
    def run():
        with World() as world:
            world.run(test())

    return run


@on_a_virtual_clock
async def test_reads_reuse_a_connection_and_writes_after_a_pause_get_spares():
    assert await Far(lambda: 60).calls([3] * 4, is_read=True) == [3, 1, 1, 1]
    far = Far(lambda: 60)
    assert (await far.calls([3] * 10 + [20, 70, 3]))[3:] == [1] * 10
    assert {connection.uses for connection in far.connections} == {0, 1}


@on_a_virtual_clock
async def test_no_write_crosses_a_close_whatever_the_hosts_limit():
    rng = random.Random(1)
    for limit in (1.2, 2, 3, 5, 10, 30):
        far = Far(lambda limit=limit: limit + rng.random())  # as a timer that ticks each second
        await far.calls(max(0, limit + rng.uniform(-1, 2)) for _ in range(150))
        assert (limit, far.lost) == (limit, 0)
        far.pool.close()


@on_a_virtual_clock
async def test_a_host_that_turns_impatient_is_believed():
    far = Far(lambda: 60)
    await far.calls([10] * 8)
    far.patience = lambda: 5
    await far.calls([1.5, 20])
    await far.calls(5.4 + n / 50 for n in range(50))
    assert far.lost == 0


@on_a_virtual_clock
async def test_a_busy_host_gets_no_spare_and_a_quiet_one_is_let_go():
    far = Far(lambda: 60)
    await far.calls([0.2] * 50)
    assert len(far.connections) == 1
    await asyncio.sleep(pool.WARM_FOR + 1)
    assert len(far.connections) < 10
    assert (far.pool.hosts, [c for c in far.connections if c.is_ours]) == ({}, [])


@on_a_virtual_clock
async def test_idle_connections_make_way_at_a_server_that_takes_one_at_a_time():
    far = Far(lambda: 60)
    connect = far.connect

    async def one_at_a_time():
        while any(connection.is_ours for connection in far.connections):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return await connect()

    far.connect = one_at_a_time
    assert (await far.calls([0, 2, 5, 5]))[2:] == [3, 3]


@pytest.mark.parametrize(
    ("is_harmless", "is_pooled", "drops", "arrivals"),
    [(True, True, 1, 2), (True, True, 2, 2), (True, False, 1, 1), (False, True, 1, 1)],
)
async def test_only_a_harmless_request_on_a_pooled_connection_is_sent_again(
    is_harmless, is_pooled, drops, arrivals
):
    upstream = HttpUpstream(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    async def get(path):
        request = Request("GET", api.url, path, Headers(), is_harmless=is_harmless)
        response = await upstream.open(request, 10)
        while await response.read():
            pass
        response.close()
        return response.head.status

    with Api() as api:
        if is_pooled:
            await get("/warm")
        api.fail_next(method="GET", before="drop", times=drops)
        (ending,) = await asyncio.gather(get("/x"), return_exceptions=True)
        await upstream.close()
    assert ending == 404 if arrivals > drops else isinstance(ending, Broken)
    assert sum(seen.path == "/x" for seen in api.requests) == arrivals
