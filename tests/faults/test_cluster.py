"""Namespaces, and a real cluster of three shards, on Redis and on Valkey."""

import asyncio
import contextlib
import json
import signal
from collections import Counter

import pytest

from checkvalve.core.errors import StoreError, UsageError
from checkvalve.store.base import Add, Append, Index, Put
from checkvalve.store.redis import RedisStore
from tests.faults.cluster import Cluster, command, namespace_on, slot_of
from tests.faults.fleet import PATIENCE, SECRET, Fleet, caught, meanwhile, same_agent
from tests.faults.test_replicas import add_user, approve_elsewhere
from tests.support.ports import free_port
from tests.support.proxy import checkvalve, verdict
from tests.support.waiting import until

POLICY = """
holds: {wait: 10m}
actions:
  thing: {match: POST /things, dedupe: {window: 24h}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.start()
        yield made


@contextlib.asynccontextmanager
async def opened(url, namespace=None):
    store = RedisStore(url, 60, namespace)
    assert await store.open() == []
    try:
        yield store
    finally:
        await store.close()


async def value(store, key):
    (entry,) = await store.read([key])
    return entry and entry.value


async def test_namespaces_share_nothing_and_the_default_keeps_its_keys(redis):
    async with opened(redis.url) as default, opened(redis.url, "acme") as acme:
        for store, mark in ((default, b"default"), (acme, b"acme")):
            await store.commit([Put("k", mark), Index("i", mark.decode(), 1), Append(mark, "t")])
            await store.wait("k", None, 60)
        for store, mark in ((default, b"default"), (acme, b"acme")):
            assert await value(store, "k") == mark
            assert await store.members("i") == [(mark.decode(), 1)]
            for tag in (None, "t"):
                assert [entry.value for entry in await store.log(tag=tag)] == [mark]
        await asyncio.to_thread(until, lambda: len(redis.client.pubsub_channels()) == 2)
        channels = set(redis.client.pubsub_channels())
    assert channels == {b"checkvalve:changes", b"checkvalve:changes:acme"}
    assert {key.decode() for key in redis.client.scan_iter()} == {
        f"{tag}:{key}"
        for tag in ("{checkvalve}", "{checkvalve:acme}")
        for key in ("format", "log", "watched", "k:k", "i:i", "t:t")
    }


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (("serve", "--pack", "stripe", "--namespace", "a}b"), "letters, digits"),
        (("log", "export", "--namespace", ""), "letters, digits"),
        (("log", "export", "--namespace", "acme"), "--namespace needs --redis"),
    ],
)
def test_a_namespace_that_cannot_be_used_is_refused(tmp_path, args, said):
    ended = checkvalve(tmp_path, *args)
    assert ended.returncode == 2 and said in ended.stderr


@pytest.mark.parametrize(
    ("rest", "said"),
    [
        ("127.0.0.1:1/3", "only database 0"),
        ("127.0.0.1:1?db=3", "only database 0"),
        ("127.0.0.1:1,", "--redis takes"),
        ("127.0.0.1:1?wait_replica=1", "--redis takes"),
        ("127.0.0.1:1?wait_replicas=-1", "--redis takes"),
    ],
)
def test_a_wrong_cluster_url_is_refused(rest, said):
    with pytest.raises(UsageError, match=said):
        RedisStore(f"redis+cluster://{rest}", 60)


async def test_a_cluster_that_cannot_be_used_says_why(cluster, redis):
    elsewhere = cluster.servers[1]
    add_user(elsewhere)
    causes = {
        f"redis+cluster://127.0.0.1:{redis.port}": "cluster support disabled",
        f"redis+cluster://127.0.0.1:{free_port()}": "connecting to 127.0.0.1",
        f"redis+cluster://valve:wrong@127.0.0.1:{elsewhere.port}": "invalid username-password",
        add_user(elsewhere).replace("redis:", "redis+cluster:"): "no permissions",
        elsewhere.url: r"write redis\+cluster://",
    }
    for url, cause in causes.items():
        with pytest.raises(StoreError, match=cause):
            await RedisStore(url, 60).open()
    with pytest.raises(StoreError, match=r"0 of 1 \(see wait_replicas\)"):
        await RedisStore(cluster.url, 60, namespace_on(1)).open()  # a shard with no replica


async def test_each_namespace_lives_on_one_shard(cluster):
    url = f"redis+cluster://127.0.0.1:{free_port()},127.0.0.1:{cluster.servers[2].port}"
    for shard, home in enumerate([cluster.primary, *cluster.servers[1:3]]):
        name = namespace_on(shard)
        async with opened(f"{url}?wait_replicas=0", name) as store:
            await store.commit([Put("k", b""), Append(b"", "t")])
        assert len(home.client.keys(f"{{checkvalve:{name}}}:[kl]*")) == 2


async def test_a_planned_failover_is_followed_with_no_error(cluster):
    for server in cluster.servers:
        url = add_user(server, "+wait", "+role", "+cluster|slots", "+cluster|nodes", "+scan")
    async with opened(url.replace("redis:", "redis+cluster:")) as store:
        await store.commit([Add("n", 1, 60)])
        await store._batcher.submit(("SCAN", 0))
        await asyncio.to_thread(cluster.fail_over)
        await store.commit([Add("n", 1, 60)])
        assert await value(store, "n") == b"2"
        with pytest.raises(StoreError, match="while its keys were being listed"):
            await store._batcher.submit(("SCAN", 1))


async def test_a_commit_fails_unless_every_replica_has_it(cluster):
    for replica in cluster.replicas:
        async with opened(cluster.url) as store:
            replica.process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(StoreError, match="confirmed the write: 1 of 2"):
                    await store.commit([Put("k", b"")])
            finally:
                replica.process.send_signal(signal.SIGCONT)
        await asyncio.to_thread(cluster.wait_until_whole)


async def test_a_namespace_is_unavailable_while_it_is_resharded_and_then_whole(cluster):
    name, (source, target) = namespace_on(2), cluster.servers[2:0:-1]
    slot, to = slot_of(name), command(target, "MYID")

    def move(count):
        keys = command(source, "GETKEYSINSLOT", slot, count)
        source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)

    async with opened(f"{cluster.url}?wait_replicas=0", name) as store:
        await store.commit([Put("a", b"a"), Put("b", b"b")])
        command(target, "SETSLOT", slot, "IMPORTING", command(source, "MYID"))
        command(source, "SETSLOT", slot, "MIGRATING", to)
        for count in (1, 100):
            move(count)
            for work in (
                lambda: store.read(["a", "b", "c"]),
                lambda: store.commit([Put("c", b"c")]),
                lambda: store._batcher.submit(("SCAN", 0)),
            ):
                with pytest.raises(StoreError, match="moving the namespace"):
                    await work()
        for server in (target, source):
            command(server, "SETSLOT", slot, "NODE", to)
        assert [await value(store, key) for key in "abc"] == [b"a", b"b", None]


def test_tenants_do_not_answer_each_others_calls(api, cluster, tmp_path):
    with Fleet(tmp_path, api, POLICY, cluster) as fleet:
        fleet.url += "?wait_replicas=0"
        one, other = (fleet.start("--namespace", name) for name in ("acme", "globex"))
        agent = one.agent()
        replies = [same_agent(agent, proxy).post("/things", json={}) for proxy in (one, other, one)]
        assert (list(map(verdict, replies)), len(api.writes)) == (
            ["allowed", "allowed", "replayed"],
            2,
        )
        exported = other.cli("log", "export", "--redis", fleet.url, "--namespace=globex")
        kinds = [json.loads(line)["kind"] for line in exported.stdout.splitlines()]
        assert kinds.count("sending") == 1 and "replayed" not in kinds


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_each_write_lands_once_across_failovers(api, tmp_path, program):
    with Cluster(tmp_path, program=program) as cluster:
        cluster.start()
        # The URL names only the node that will die, so the others have to be learnt.
        cluster.url = f"redis+cluster://127.0.0.1:{cluster.primary.port}"
        with Fleet(tmp_path, api, POLICY, cluster) as fleet:
            a, b = fleet.start_two()
            approve_elsewhere(api, a, b)
            agent = a.agent(timeout=PATIENCE)

            def insist(proxy, n):
                def answer():
                    said = verdict(same_agent(agent, proxy).post("/things", json={"n": n}))
                    return said != "unavailable" and said

                return until(answer)

            assert insist(a, 0) == "allowed"
            gate = api.gate_next("before")
            in_flight = caught(gate, agent.post, "/things", json={"n": 1})
            dead = cluster.kill_primary()
            assert insist(b, 0) == "replayed"
            retry = meanwhile(insist, b, 1)
            gate.open()
            assert in_flight.result().status_code == 200
            assert retry.result() in ("replayed", "unknown")  # the lease may have run out

            dead.start()
            cluster.wait_until_whole()
            assert insist(a, 2) == "allowed"
            cluster.fail_over("TAKEOVER")
            assert [insist(b, 2), insist(b, 3), insist(a, 3)] == ["replayed", "allowed", "replayed"]
    assert Counter(json.loads(seen.body).get("n") for seen in api.writes) == dict.fromkeys(
        [None, 0, 1, 2, 3], 1
    )


def test_a_backup_moves_a_tenant_to_another_shard(api, cluster, tmp_path):
    old, new = (f"--namespace={namespace_on(shard, 'moving')}" for shard in (1, 0))
    with Fleet(tmp_path, api, POLICY, cluster) as fleet:
        fleet.url += "?wait_replicas=0"
        before = fleet.start(old)
        agent, file = before.agent(), tmp_path / "tenant.backup"
        assert verdict(agent.post("/things", json={})) == "allowed"
        for args in (
            ("backup", "--final", file, old, "--redis", fleet.url),
            ("restore", "--move", "--yes", file, new, "--redis", cluster.url),
        ):
            ended = checkvalve(tmp_path / "operator", *args, CHECKVALVE_SECRET_KEY=SECRET)
            assert ended.returncode == 0, ended.stderr
        cluster.fail_over("TAKEOVER")
        fleet.url = cluster.url
        assert verdict(same_agent(agent, fleet.start(new)).post("/things", json={})) == "replayed"
    assert len(api.writes) == 1
