"""What the store keeps, for how long, and which stores it will not touch."""

import contextlib
import shutil
import sqlite3

import pytest

from checkvalve.engine.state import keys
from checkvalve.engine.state.ledger import Ledger
from checkvalve.store.base import FORMAT
from checkvalve.store.redis import PREFIX
from tests.faults.fleet import only_redis, only_sqlite
from tests.support.proxy import call_id, verdict
from tests.support.stores import events
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
breaker: false
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  thing: {match: POST /things, dedupe: {key: [args.n]}}
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules: [{block: args.amount > 100, reason: Too much.}]
    reconcile:
      read: GET /refunds?charge=${args.charge}
      found: response.body.data.filter(r, r.amount == args.amount)
"""


def query(fleet, sql):
    with contextlib.closing(sqlite3.connect(fleet.database)) as database:
        return database.execute(sql).fetchall()


def lasting(fleet):
    """The keys and indexes that will never expire, beside the fixed few."""
    if fleet.redis:
        client = fleet.redis.client
        found = {
            key.decode().removeprefix(PREFIX) for key in client.scan_iter() if client.ttl(key) == -1
        }
        names = {name.removeprefix("k:") for name in found - {"format", "log", "watched"}}
    else:
        names = {key for (key,) in query(fleet, "SELECT key FROM entries WHERE expires IS NULL")}
        names |= {f"i:{name}" for (name,) in query(fleet, "SELECT name FROM members")}
    # The sweep trims the last one.
    return names - {"key-check", "store-identity", "i:log-trimmed", "i:runs"}


def refund(api, agent, charge, amount=1):
    api.records.setdefault(f"/charges/{charge}", {"refunded": 0})
    agent.get(f"/charges/{charge}")
    return agent.post("/refunds", json={"charge": charge, "amount": amount})


def test_open_calls_outlast_the_retention_and_the_log_does_not(api, fleet):
    proxy = fleet.start("--retention", "1s")
    agent = proxy.agent()
    held = call_id(agent.post("/unlisted", json={}))
    api.fail_next(before="drop")
    unknown = call_id(refund(api, agent, "c"))
    records = fleet.in_store(lambda store: Ledger(store).get_many([held, unknown]))
    needed = {keys.lock(name) for name in records[1].locks}
    for record in records:
        needed |= {
            keys.call(record.id),
            keys.request(record.id),
            *map(keys.open_call, record.claims),
        }
    assert len(needed) == 7 and needed | {"i:queue", "i:due"} <= lasting(fleet)

    def log_is_empty():
        fleet.in_store(lambda store: store.tidy(), retention=1)
        return not events(proxy)

    until(log_is_empty)
    assert [item["id"] for item in proxy.queue()] == [held, unknown]
    assert verdict(refund(api, agent, "c")) == "unknown"
    assert proxy.decide("approve", held)["state"] == "applied"
    proxy.decide("resolve", unknown, outcome="failed")
    assert (lasting(fleet), len(api.effects)) == (set(), 1)


def test_finished_calls_leave_nothing_that_never_expires(api, fleet):
    proxy = fleet.start()
    for n in range(3):
        agent = proxy.agent(run=None if n % 2 else "")
        thing = {"json": {"n": n}, "headers": {"Idempotency-Key": f"key-{n}"}}
        api.fail_next(before=400)
        replies = [agent.post("/things", **thing) for _ in ("failed", "applied", "replayed")]
        replies.append(agent.post("/things", json={"n": n, "other": "payload"}))
        replies += [refund(api, agent, f"a{n}"), refund(api, agent, f"a{n}", 101)]
        api.fail_next(after="drop")
        replies += [refund(api, agent, f"b{n}") for _ in ("unknown", "read back")]
        for verb in ("approve", "deny"):
            proxy.decide(verb, call_id(agent.post("/unlisted", json={"to": verb})))
        assert list(map(verdict, replies)) == [
            *("allowed", "allowed", "replayed", "mismatch"),
            *("allowed", "blocked", "unknown", "replayed"),
        ]
    assert (proxy.stop(), lasting(fleet), len(api.effects)) == (0, set(), 12)


@only_sqlite
def test_sqlite_frees_what_has_expired(api, fleet):
    proxy = fleet.start()
    for n in range(3):
        refund(api, proxy.agent(), f"c{n}")
    proxy.stop()

    async def tidy_next_year(store):
        later = store.now() + 365 * 86400
        store.now = lambda: later
        await store.tidy()

    fleet.in_store(tidy_next_year, retention=30 * 86400)
    left = {key for (key,) in query(fleet, "SELECT key FROM entries")}
    assert left == {"key-check", "store-identity", "store-mark"}
    assert query(fleet, "SELECT count(*) FROM log") == [(0,)]


@only_redis
def test_a_newer_redis_store_is_refused_untouched(fleet):
    client = fleet.redis.client
    client.set(PREFIX + "format", FORMAT + 1)
    client.xadd(PREFIX + "log", {"v": "old enough to be trimmed"}, id="1-1")
    before = {key: client.dump(key) for key in client.scan_iter()}
    assert "Upgrade Checkvalve" in fleet.refusal()
    assert {key: client.dump(key) for key in client.scan_iter()} == before


@only_sqlite
@pytest.mark.parametrize("left", ["closed", "by a crash"])
def test_a_newer_sqlite_store_is_refused_untouched(fleet, tmp_path, left):
    home, newer = fleet.database.parent, tmp_path / "newer"
    newer.mkdir()
    with contextlib.closing(sqlite3.connect(newer / fleet.database.name)) as database:
        database.executescript(
            f"PRAGMA journal_mode = WAL; CREATE TABLE t (c); PRAGMA user_version = {FORMAT + 1}"
        )
        if left == "closed":
            database.close()
        shutil.copytree(newer, home)

    def files():  # -shm is an index that SQLite rebuilds, and holds no data
        return {p.name: p.read_bytes() for p in home.glob("store.*") if p.suffix != ".sqlite-shm"}

    before = files()
    assert "Upgrade Checkvalve" in fleet.refusal()
    assert files() == before
