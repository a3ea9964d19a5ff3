"""Backups and lost stores, with real servers. Effects are counted at the upstream."""

import json
import shutil
import signal

import pytest
from click.testing import CliRunner

from checkvalve.cli import cli
from checkvalve.core.errors import CheckvalveError
from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.redis_server import RedisServer
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
actions:
  pay:
    match: POST /pay
    rules: [{hold: args.amount == 50}]
    dedupe: {window: 1h, key: [args.invoice]}
    undo: {send: "POST /unpay/${args.invoice}"}
  keyed: {match: POST /keyed, upstream_key: Idempotency-Key}
  spend: {match: POST /spend}
limits:
  spending: {actions: spend, sum: args.amount, per: run.id, max: 100, window: 1h}
"""
KEY = {"CHECKVALVE_SECRET_KEY": "the key of the backups"}


def pay(agent, invoice, amount=10):
    return agent.post("/pay", json={"invoice": invoice, "amount": amount})


def command(server, *args, answer=None, **env):
    """In this process, which spares each command its start."""
    redis = server.args[server.args.index("--redis") + 1] if "--redis" in server.args else None
    env = {"CHECKVALVE_HOME": str(server.home), "CHECKVALVE_REDIS": redis, **server.env, **env}
    return CliRunner().invoke(cli, list(map(str, args)), answer, env, catch_exceptions=False)


def as_json(server, *args):
    return json.loads(command(server, *args, "--json").stdout)


def is_ready(server):
    return server.admin.get("/readyz").status_code == 200


def verified(server, head=""):
    report = server.admin.get("/v1/log/verify", params={"head": head}).text.splitlines()[-1]
    return json.loads(report)


def sealed(server):
    report = until(lambda: (found := verified(server))["unsealed"] == 0 and found)
    assert report["problems"] == []
    return report


def again(agent, server):
    return server.agent(run=agent.run, key=agent.key)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), "--appendonly", "no") as server:
        yield server


@pytest.fixture(scope="module")
def on_sqlite(shared_api, tmp_path_factory):
    with Proxy(tmp_path_factory.mktemp("sqlite"), {"shop": (shared_api.url, POLICY)}, **KEY) as it:
        assert it.about["warnings"] == []
        yield it


@pytest.fixture(scope="module")
def on_redis(shared_api, redis, tmp_path_factory):
    policies = {"shop": (shared_api.url, POLICY)}
    with Proxy(tmp_path_factory.mktemp("replica"), policies, redis=redis.url, **KEY) as it:
        yield it


@pytest.fixture(params=["on_sqlite", "on_redis"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "monday.backup"


def restore(server, file):
    report = as_json(server, "restore", file, "--yes")
    until(lambda: is_ready(server))
    return report


def test_what_may_have_happened_since_a_backup_is_not_sent_again(server, api, file):
    agent, undone = server.agent(), server.agent()
    paid, held, unsent = pay(agent, 1), pay(agent, 2, 50), pay(agent, 3, 50)
    pay(undone, 4)
    agent.post("/spend", json={"amount": 60})
    api.fail_next(before="drop")
    keyed = agent.post("/keyed", json={})
    order = {"action": "shop.pay", "run": "waived", "uses": 1, "for": "1h", "note": "Once."}
    waiver = server.admin.post("/v1/waivers", json=order).raise_for_status().json()["id"]
    head = sealed(server)["head"]
    command(server, "backup", file)
    assert file.stat().st_mode & 0o777 == 0o600

    server.decide("approve", call_id(held))
    server.decide("resolve", call_id(keyed), outcome="failed")
    agent.post("/keyed", json={})
    later = pay(agent, 5)
    agent.post("/spend", json={"amount": 1}, headers={"Idempotency-Key": "later"})
    assert verdict(pay(server.agent(run="waived"), 6, 50)) == "allowed"
    assert server.admin.post(f"/v1/runs/{undone.run}/rollback").json()["complete"]
    sealed(server)
    sent = len(api.writes)

    report = restore(server, file)
    assert {call_id(held), call_id(unsent), call_id(keyed)} <= set(report["unknown"])
    assert report["waivers"] == [waiver] and report["cannot_be_known"]
    assert server.admin.post(f"/v1/queue/{call_id(held)}/approve").status_code == 409
    retried = pay(agent, 2, 50)
    assert verdict(retried) == "unknown" and "may have been sent" in message(retried)
    assert verdict(agent.post("/keyed", json={})) in ("unknown", "replayed")
    assert (pay(agent, 1).json(), pay(agent, 5).json()) == (paid.json(), later.json())
    assert verdict(pay(server.agent(run="waived"), 7, 50)) == "held"
    reused = agent.post("/spend", json={"amount": 2}, headers={"Idempotency-Key": "later"})
    assert verdict(reused) == "mismatch"
    assert "60 is used" in agent.post("/spend", json={"amount": 41}).text
    assert server.admin.post(f"/v1/runs/{undone.run}/rollback").json()["complete"]
    assert len(api.writes) == sent

    server.decide("resolve", call_id(held), outcome="applied")
    server.decide("resolve", call_id(unsent), outcome="failed")
    pay(agent, 2, 50)
    server.decide("approve", call_id(pay(agent, 3, 50)))
    assert [json.loads(seen.body)["invoice"] for seen in api.writes[sent:]] == [3]
    sealed(server)
    assert verified(server, head)["ok"]


def test_a_backup_of_redis_fills_sqlite_and_a_rollback_asks_first(on_redis, on_sqlite, api, file):
    agent = on_redis.agent()
    paid = pay(agent, 1)
    events = sealed(on_redis)["events"]
    assert as_json(on_redis, "backup", file)["events"] == events
    restore(on_sqlite, file)
    assert sealed(on_sqlite)["events"] > events
    assert pay(again(agent, on_sqlite), 1).json() == paid.json()

    rollback = f"/v1/runs/{agent.run}/rollback"
    assert [call["status"] for call in on_sqlite.admin.post(rollback).json()["calls"]] == [
        "unknown"
    ]
    (undo,) = on_sqlite.queue(agent.run)
    assert len(api.effects) == 1
    on_sqlite.decide("resolve", undo["id"], outcome="failed")
    assert on_sqlite.admin.post(rollback).json()["complete"]
    assert [seen.path for seen in api.effects] == ["/pay", "/unpay/1"]


def test_a_move_to_redis_keeps_holds_and_can_be_made_once(on_sqlite, redis, api, file, tmp_path):
    agent = on_sqlite.agent()
    paid, held = pay(agent, 1), pay(agent, 2, 50)
    token = on_sqlite.admin.post("/v1/tokens", json={"reviewer": "ann"}).json()["token"]
    url = redis.url.removesuffix("0") + "1"
    move = "restore", file, "--redis", url, "--move", "--yes"
    command(on_sqlite, "backup", file)
    with pytest.raises(CheckvalveError, match="--final"):
        command(on_sqlite, *move)

    sealed(on_sqlite)
    command(on_sqlite, "backup", file, "--final")
    assert on_sqlite.admin.post(f"/v1/queue/{call_id(held)}/approve").status_code == 503
    assert "Nothing was lost" in command(on_sqlite, *move).stdout
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}, redis=url, **KEY) as moved:
        assert pay(again(agent, moved), 1).json() == paid.json()
        reviewer = {"Authorization": f"Bearer {token}"}
        approved = moved.admin.post(f"/v1/queue/{call_id(held)}/approve", headers=reviewer)
        assert approved.json()["state"] == "applied" and len(api.effects) == 2
        assert len(moved.admin.get(f"/v1/trace/{agent.run}").json()) == 3
        sealed(moved)
    with pytest.raises(CheckvalveError, match="needs a new store"):
        command(on_sqlite, *move)
    assert call_id(held) in as_json(on_sqlite, "store", "accept", "--yes")["unknown"]
    until(lambda: is_ready(on_sqlite))


@pytest.mark.parametrize("loss", ["emptied", "put back"])
def test_a_sqlite_file_that_has_lost_writes_takes_none(on_sqlite, api, file, tmp_path, loss):
    server, agent = on_sqlite, on_sqlite.agent()
    held = pay(agent, 1, 50)
    command(server, "backup", file)
    for part in server.home.glob("store.sqlite*"):
        shutil.copy(part, tmp_path)
    server.decide("approve", call_id(held))
    server.stop(signal.SIGKILL)
    for part in server.home.glob("store.sqlite*"):
        part.unlink()
    (server.home / "store.sqlite").touch()
    for part in tmp_path.glob("store.sqlite*") if loss == "put back" else ():
        shutil.copy(part, server.home)

    server.start()
    assert "checkvalve store accept" in server.about["warnings"][0] and not is_ready(server)
    assert server.admin.post(f"/v1/queue/{call_id(held)}/approve").status_code in (404, 503)
    refused = pay(agent, 2)
    assert verdict(refused) == "unavailable" and "operator" in message(refused)
    assert agent.get("/anything").status_code == 404  # from the upstream
    status = command(server, "store", "status", "--json")
    assert (status.exit_code, json.loads(status.stdout)["problem"]) == (1, loss)
    with pytest.raises(CheckvalveError, match="no backup was made"):
        command(server, "backup", file)
    with pytest.raises(CheckvalveError, match="nothing was changed"):
        command(server, "store", "accept", answer="")
    assert not is_ready(server)

    way_on = ("restore", file) if loss == "emptied" else ("store", "accept")
    told = command(server, *way_on, answer="y\n").stdout
    assert call_id(held) in told and "What cannot be known" in told
    until(lambda: is_ready(server))
    assert verdict(pay(agent, 1, 50)) == "unknown" and len(api.effects) == 1
    assert verdict(pay(agent, 2)) == "allowed"


@pytest.mark.parametrize("loss", ["emptied", "put back"])
def test_a_redis_that_loses_writes_under_a_server_takes_none(on_redis, redis, api, loss):
    agent = on_redis.agent()
    held = pay(agent, 1, 50)
    redis.client.save()
    on_redis.decide("approve", call_id(held))
    pay(agent, 2)
    if loss == "emptied":
        redis.client.flushdb()
    else:
        redis.kill()
        redis.start()
    until(lambda: "operator" in message(pay(agent, 2)))
    assert on_redis.admin.post(f"/v1/queue/{call_id(held)}/approve").status_code in (404, 503)
    assert len(api.effects) == 2 and not is_ready(on_redis)

    # From a machine that has never seen this store.
    elsewhere = {"CHECKVALVE_HOME": str(on_redis.folder / loss)}
    report = json.loads(command(on_redis, "store", "accept", "--yes", "--json", **elsewhere).stdout)
    assert (call_id(held) in report["unknown"]) == (loss == "put back") and report["lost_until"]
    until(lambda: is_ready(on_redis))
    assert verdict(pay(agent, 3)) == "allowed"
    sealed(on_redis)


def test_a_bad_file_is_named_and_changes_nothing(on_sqlite, api, file):
    server = on_sqlite
    command(server, "backup", file)
    good, held = file.read_bytes(), pay(server.agent(), 1, 50)
    assert b"call:" not in good
    for content, cause in [
        (b"", "is no file of"),
        (b"SQLite format 3\0", "store accept"),
        (good[:-1], "cut off"),
        (good[: len(good) // 2], "cut off"),
        (good[:200] + bytes([good[200] ^ 1]) + good[201:], "damaged"),
        (good.replace(b"backup 1", b"backup 2", 1), "newer version"),
    ]:
        file.write_bytes(content)
        with pytest.raises(CheckvalveError, match=cause):
            command(server, "restore", file, "--yes")
    file.write_bytes(good)
    for args, env, cause in [
        (["restore", file], {}, "nothing was changed"),
        (["restore", file], {"CHECKVALVE_SECRET_KEY": "some other secret key"}, "another secret"),
        (["restore", file], {"CHECKVALVE_SECRET_KEY": None}, "needs the servers' key"),
        (["restore", file.with_name("absent")], {}, "cannot read"),
        (["backup", server.home / "admin.token"], {}, "is no backup"),
        (["backup", file.with_name("absent") / "file", "--final"], {}, "cannot write"),
    ]:
        with pytest.raises(CheckvalveError, match=cause):
            command(server, *args, **env)
    assert server.decide("approve", call_id(held))["state"] == "applied"
