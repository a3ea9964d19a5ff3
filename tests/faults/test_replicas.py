"""Several processes on one store, and the ways to reach Redis."""

import asyncio
import signal
import time
from collections import Counter
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme

from checkvalve.core.errors import StoreError
from checkvalve.store.base import Put, version_of
from checkvalve.store.redis import RedisStore
from checkvalve.store.vault import Vault
from tests.faults.fleet import (
    PATIENCE,
    SECRET,
    Fleet,
    caught,
    children,
    is_ready,
    meanwhile,
    only_redis,
    same_agent,
)
from tests.faults.sentinel import Watched
from tests.support.ports import free_port
from tests.support.proxy import call_id, verdict
from tests.support.redis_server import RedisServer
from tests.support.stores import events
from tests.support.waiting import until

POLICY = """
holds: {wait: 10m}
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  thing: {match: POST /things}
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules: [{block: args.amount > 100 - state.charge.refunded, reason: Too little is left.}]
"""

PASSWORD = "17/open sesame@#?"
REDIS_PAGE = Path(__file__).parents[2] / "docs" / "redis.md"
ACL = REDIS_PAGE.read_text().partition("## Rights")[2].split("```")[1].split()


def add_user(redis, *more, without=None):
    rules = [rule for rule in (*ACL, *more) if rule != without]
    redis.client.execute_command("ACL", "SETUSER", "valve", "reset", "on", f">{PASSWORD}", *rules)
    return redis.url.replace("://", f"://valve:{quote(PASSWORD, safe='')}@")


def approve_elsewhere(api, holder, reviewer):
    parked = meanwhile(holder.agent(timeout=PATIENCE).post, "/unlisted", json={})
    (item,) = until(reviewer.queue)
    assert api.writes == []
    assert reviewer.decide("approve", item["id"])["state"] == "applied"
    reply = parked.result()
    assert (verdict(reply), call_id(reply), reply.json()) == ("allowed", item["id"], {"effect": 1})
    assert len(api.writes) == 1


def test_workers_share_their_calls(api, fleet, pool):
    proxy = fleet.start("--workers", 2)
    main, (worker,) = proxy.processes()[0], children(proxy, "gateway")
    assert len(children(proxy, "interceptor")) == 2
    agent, verdicts = proxy.agent(), []
    for idle in (main, worker):
        fleet.pause(idle)
        verdicts.append(verdict(same_agent(agent, proxy).post("/things", json={})))
        idle.resume()
    assert (verdicts, len(api.writes)) == (["allowed", "replayed"], 1)

    doors = [proxy.agent(door, run=agent.run, key=agent.key) for door in ("gateway", "proxy")]
    replies = list(pool.map(lambda door: door.post("/things", json={"n": 2}), doors * 25))
    assert Counter(map(verdict, replies)) == {"allowed": 1, "replayed": 49}
    assert len(api.writes) == 2


def test_replicas_share_their_holds_and_locks(api, fleet):
    a, b = fleet.start_two()
    approve_elsewhere(api, a, b)

    api.records["/charges/c"] = {"refunded": 0}
    refund, gate, late = {"charge": "c", "amount": 60}, api.gate_next("before"), b.agent()
    first = caught(gate, a.agent().post, "/refunds", json=refund)
    second = meanwhile(late.post, "/refunds", json=refund)
    with pytest.raises(TimeoutError):
        second.result(0.5)
    gate.open()
    assert [verdict(first.result()), verdict(second.result())] == ["allowed", "blocked"]
    assert len(api.refunds) == 1


def test_another_secret_key_is_named_at_start_up(fleet):
    fleet.database.parent.mkdir()
    fleet.in_store(Vault(SECRET).check_against)
    said = fleet.refusal(secret="some other secret key")
    assert "CHECKVALVE_SECRET_KEY" in said and "some other" not in said


def test_tls_and_a_user_with_the_fewest_rights(api, tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pem = tmp_path / "ca.pem", tmp_path / "redis.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem)
    with (
        RedisServer(tmp_path / "redis", *tls, "--tls-auth-clients", "no") as redis,
        Fleet(tmp_path, api, POLICY, redis) as fleet,
    ):
        fleet.url = (
            add_user(redis).replace("redis:", "rediss:").replace(f":{redis.port}/", f":{port}/")
        )
        assert "certificate verify failed" in fleet.refusal()
        fleet.url += f"?ssl_ca_certs={ca}"
        a, b = fleet.start_two()
        approve_elsewhere(api, a, b)
        assert a.admin.get(f"/v1/runs/{events(a)[0]['run']}/summary").json()["sent"] == 1
        assert a.about["warnings"] == []
        until(lambda: redis.client.exists("{checkvalve}:t:#seals"))  # sealing needs rights too
        assert a.admin.get("/v1/log/size").json()["events"] > 0
        # The client library names itself to Redis, and does not mind being refused.
        refused = {entry["object"] for entry in redis.client.acl_log()}
        assert {name for name in refused if not name.startswith("client")} == set()


@pytest.mark.parametrize("right", ["+getrange", "+del", "+zadd", "+zrem", "+xadd", "+pexpire"])
async def test_a_user_who_could_make_only_half_a_commit_is_refused(redis, right):
    with pytest.raises(StoreError, match=r"can't run this command|no permissions"):
        await RedisStore(add_user(redis, without=right), 60).open()


async def test_a_user_without_the_channel_is_warned(redis):
    store = RedisStore(add_user(redis, without="&checkvalve:changes"), 60)
    (warning,) = await store.open()
    await store.close()
    assert "checkvalve:changes" in warning


@only_redis
def test_the_redis_password_is_in_no_output(fleet):
    good = add_user(fleet.redis)
    wrong = {
        "invalid username-password": good.replace("valve:", "nobody:"),
        "cannot use Redis": good.replace(f":{fleet.redis.port}/", f":{free_port()}/"),
    }
    output = []
    for cause, fleet.url in wrong.items():
        output.append(fleet.refusal())
        assert cause in output[-1]

    fleet.url = fleet.redis.url.replace("://", f"://valve:{PASSWORD}@")  # as pasted, unescaped
    proxy = fleet.start()
    output += [str(proxy.about), proxy.admin.get("/v1/server").text]
    fleet.redis.kill()
    until(lambda: "the store is down" in proxy.log)
    output += [proxy.agent().post("/things").text, proxy.admin.get("/readyz").text]
    output += [proxy.cli("queue", "list").stderr, proxy.log]
    assert [text for text in output if not text or "sesame" in text] == []


def test_behind_sentinel_nothing_is_sent_that_a_failover_could_forget(api, tmp_path):
    with Watched(tmp_path) as redis:
        redis.start()
        redis.sentinels[0].kill()
        add_user(redis.primary, "+wait", "+role")
        redis.url = redis.url.replace("://", f"://valve:{PASSWORD}@")
        with Fleet(tmp_path, api, POLICY, redis) as fleet:
            proxy = fleet.start()
            agent, replicas = proxy.agent(), [server.process for server in redis.servers[1:]]
            for replica in replicas:
                replica.send_signal(signal.SIGSTOP)
                assert (verdict(agent.post("/things", json={})), api.writes) == ("unavailable", [])
            replicas[1].send_signal(signal.SIGCONT)
            until(lambda: is_ready(proxy), PATIENCE)  # once Sentinel has given the other one up
            assert (verdict(agent.post("/things", json={})), len(api.writes)) == ("allowed", 1)

            replicas[0].send_signal(signal.SIGCONT)
            redis.wait_for_replication()
            until(lambda: is_ready(proxy))
            replicas[0].send_signal(signal.SIGSTOP)  # it counts again
            assert verdict(agent.post("/things", json={"n": 2})) == "unavailable"


async def test_a_waiter_is_woken_by_another_replica_also_after_redis_restarts(redis):
    waiter, writer = RedisStore(redis.url, 60), RedisStore(redis.url, 60)
    for store in (waiter, writer):
        await store.open()
    redis.kill()
    redis.start()
    for store in (waiter, writer):
        await asyncio.gather(store.read(["k"]), return_exceptions=True)
    await asyncio.to_thread(
        until, lambda: redis.client.pubsub_numsub("checkvalve:changes")[0][1] == 2
    )

    async def wait_for_a_change():
        while version_of((await waiter.read(["k"]))[0]) is None:
            await waiter.wait("k", None, 3600)

    waiting = asyncio.create_task(wait_for_a_change())
    await asyncio.to_thread(until, lambda: redis.client.zcard("{checkvalve}:watched"))
    await writer.commit([Put("k", b"new", wake=True)])
    assert (await asyncio.wait([waiting], timeout=PATIENCE))[0] == {waiting}
    for store in (waiter, writer):
        await store.close()


async def test_a_pause_while_redis_answers_does_not_set_the_clock_back(redis):
    """Leases are judged by this clock, so it would hide the very pause that they are to show."""
    store = RedisStore(redis.url, 60)
    await store.open()
    for turns in range(8):  # at each step of the exchange
        reading = asyncio.create_task(store.read(["k"]))
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(0.1)  # noqa: ASYNC251
        await reading
        before = time.time()
        assert store.now() > before - 0.05
    await store.close()
