"""A stop that loses nothing, and a store that one agent has filled."""

import signal
import subprocess
import tempfile
from pathlib import Path

import redis
from aiohttp import web

from checkvalve.store.base import Put
from checkvalve.store.redis import RedisStore
from tests.support.proxy import Proxy, call_id, verdict
from tests.support.redis_server import RedisServer
from tests.support.stores import events
from tests.support.upstream import Gate
from tests.support.waiting import accepts, until

POLICY = """
holds: {wait: 0s}
actions:
  ask: {match: POST /ask, rules: [{hold: true}]}
  think: {match: POST /think, model: response.body.model}
limits:
  tokens: {actions: think, sum: response.body.used, max: 500}
"""


def test_a_slow_model_call_and_an_endless_stream_are_logged_and_sealed(api, tmp_path, pool):
    gate, endless = Gate(), Gate()

    async def think(request):
        await gate.passage()
        return web.json_response({"model": "m", "used": 7})

    async def news(request):
        return await endless.passage()

    api.handlers |= {"/think": think, "/news": news}
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        agent = proxy.agent("proxy", run="r")
        thought = pool.submit(agent.post, "/think")
        stream = pool.submit(agent.get, "/news", headers={"Accept": "text/event-stream"})
        gate.wait_until_reached()
        endless.wait_until_reached()
        proxy.process.send_signal(signal.SIGTERM)
        assert "Checkvalve is stopping" in stream.result().text
        assert not accepts(proxy.port("gateway"))
        gate.open()
        assert (thought.result().json()["used"], proxy.process.wait(20)) == (7, 0)
        verified = proxy.cli("log", "verify", "--json")
        assert (verified.returncode, '"unsealed": 0' in verified.stdout) == (0, True), (
            verified.stdout
        )
        kinds = sorted(event["kind"] for event in events(proxy, "r"))
        assert kinds == ["charged", "model", "read", "refused"]


def test_a_full_redis_still_takes_a_denial_and_a_freeze(api, tmp_path):
    with (
        RedisServer(tmp_path / "redis") as store,
        Proxy(tmp_path, {"shop": (api.url, POLICY)}, redis=store.url) as proxy,
        redis.Redis.from_url(store.url) as operator,
    ):
        agent = proxy.agent()
        held = call_id(agent.post("/ask", json={}))
        operator.config_set("maxmemory", 1)
        assert verdict(agent.post("/ask", json={"n": 2})) == "unavailable"
        assert "checkvalve_store_up 0" in proxy.admin.get("/metrics").text
        assert proxy.decide("deny", held)["state"] == "denied"
        proxy.admin.post(f"/v1/runs/{agent.run}/freeze").raise_for_status()
        operator.config_set("maxmemory", 0)
        assert verdict(agent.get("/things")) == "frozen"


async def test_redis_on_a_unix_socket():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        command = ["redis-server", "--port", "0", "--unixsocket", f"{folder}/s", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:  # noqa: ASYNC220
            try:
                until(Path(folder, "s").exists)
                await (store := RedisStore(f"unix://{folder}/s", 60)).open()
                await store.commit([Put("a", b"b")])
                assert (await store.read(["a"]))[0].value == b"b"
                await store.close()
            finally:
                server.terminate()
