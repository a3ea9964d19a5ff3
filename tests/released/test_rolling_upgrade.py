"""A real replica of the released version and one of this version, on one Redis.

The tests are the steps of one upgrade, and share its servers: the old replica serves alone, then
both do, and at the end the old one is killed.
"""

import itertools
import signal
from types import SimpleNamespace

import pytest

from tests.released import old_code
from tests.support.proxy import Proxy, call_id, checkvalve, verdict
from tests.support.redis_server import RedisServer
from tests.support.stores import wait_for_calls

POLICY = """
holds: {wait: 0s}
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
actions:
  edit: {match: "PATCH /docs/{id}", state: {doc: doc(path.id)}}
  pay:
    match: POST /pay
    rules: [{hold: args.amount == 50}]
    dedupe: {window: 1h, key: [args.invoice]}
    undo: {send: "POST /unpay/${args.invoice}"}
  keyed: {match: POST /keyed, upstream_key: Idempotency-Key}
  spend: {match: POST /spend}
limits:
  spending: {actions: spend, sum: args.amount, per: run.id, max: 100}
"""
INVOICES = itertools.count(1)


def pay(agent, invoice, amount=10, **options):
    return agent.post("/pay", json={"invoice": invoice, "amount": amount}, **options)


def twins(*servers):
    """One agent, as a load balancer would spread it."""
    first = servers[0].agent()
    return [first, *(server.agent(run=first.run, key=first.key) for server in servers[1:])]


@pytest.fixture(scope="module", params=["redis"])  # so that --quick leaves these out
def fleet(shared_api, tmp_path_factory):
    folder, policies = tmp_path_factory.mktemp("upgrade"), {"shop": (shared_api.url, POLICY)}
    released = old_code.unpack(folder / "released")
    with RedisServer(folder / "redis") as redis:
        shared = {"redis": redis.url, "CHECKVALVE_SECRET_KEY": "the key of both versions"}
        with Proxy(folder / "old", policies, **shared, **released) as old:
            agent = old.agent()
            calls = [pay(agent, "paid"), pay(agent, "held", 50)]
            shared_api.fail_next(after="drop")
            calls.append(pay(agent, "lost"))
            assert len(shared_api.effects) == 2
            key = {"CHECKVALVE_SECRET_KEY": shared["CHECKVALVE_SECRET_KEY"]}
            backup = checkvalve(folder, "backup", folder / "before", "--redis", redis.url, **key)
            assert "Calls: 3." in backup.stdout, backup.stderr
            with Proxy(folder / "new", policies, **shared) as new:
                yield SimpleNamespace(old=old, new=new, agent=agent, calls=calls)


@pytest.fixture(params=["old to new", "new to old"])
def pair(request, fleet):
    return (fleet.old, fleet.new) if request.param == "old to new" else (fleet.new, fleet.old)


@pytest.fixture
def invoice():
    return next(INVOICES)


def test_a_new_replica_starts_unasked_and_knows_the_earlier_calls(fleet, api):
    assert fleet.new.about["warnings"] == []
    statuses = [server.admin.get("/v1/waivers").status_code for server in (fleet.old, fleet.new)]
    assert statuses == [404, 200]  # they really are two versions

    agent = fleet.new.agent(run=fleet.agent.run, key=fleet.agent.key)
    again = [pay(agent, "paid"), pay(agent, "held", 50), pay(agent, "lost")]
    assert list(map(verdict, again)) == ["replayed", "held", "unknown"]
    assert list(map(call_id, again)) == list(map(call_id, fleet.calls)) and not api.effects
    assert fleet.new.decide("approve", call_id(again[1]))["state"] == "applied"
    assert verdict(pay(fleet.agent, "held", 50)) == "replayed" and len(api.effects) == 1


# The two versions give the last three different identities.
@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Idempotency-Key": "k"},
        {"X-PagerDuty-Token": "t"},
        {"Authorization": "token t"},
        {"Authorization": "Bearer eyJhbGciOiJIUzI1NiJ9.eyJpc3MiOiJhIiwic3ViIjoiYiJ9.c2ln"},
    ],
)
def test_a_retry_at_the_other_version_is_replayed(pair, api, invoice, headers):
    one, other = twins(*pair)
    first, again = (pay(agent, invoice, headers=headers) for agent in (one, other))
    assert (verdict(again), again.json()) == ("replayed", first.json())
    assert verdict(pay(other, invoice, 11, headers=headers)) == "mismatch"
    assert len(api.effects) == 1


def test_the_pointer_for_old_replicas_stops_no_other_account(fleet, api, invoice):
    agent = fleet.new.agent()
    for amount, headers in enumerate(({"X-PagerDuty-Token": "a"}, {"X-PagerDuty-Token": "b"}, {})):
        assert verdict(pay(agent, invoice, amount, headers=headers)) == "allowed"
    assert len(api.effects) == 3


def test_a_retry_waits_for_a_call_in_flight(pair, api, invoice, threads):
    (one, other), gate = twins(*pair), api.gate_next()
    first = threads.submit(pay, one, invoice)
    gate.wait_until_reached()
    again = threads.submit(pay, other, invoice)
    wait_for_calls(pair[0], one.run, 2)
    gate.open()
    assert (verdict(first.result()), verdict(again.result())) == ("allowed", "replayed")
    assert len(api.effects) == 1


def test_a_hold_is_approved_at_the_other_version(pair, api, invoice):
    one, other = twins(*pair)
    held = call_id(pay(one, invoice, 50))
    assert call_id(pay(other, invoice, 50)) == held and not api.effects
    assert pair[1].decide("approve", held)["state"] == "applied"
    assert pair[0].admin.post(f"/v1/queue/{held}/approve").status_code == 409
    assert [verdict(pay(agent, invoice, 50)) for agent in (one, other)] == ["replayed"] * 2
    assert [seen.header("Authorization") for seen in api.effects] == [f"Bearer {one.key}"]


def test_a_denial_holds_at_both(pair, api, invoice):
    one, other = twins(*pair)
    pair[1].decide("deny", call_id(pay(one, invoice, 50)))
    assert [verdict(pay(agent, invoice, 50)) for agent in (one, other)] == ["denied"] * 2
    assert not api.effects


def test_a_lost_reply_stays_unknown_until_it_is_resolved(pair, api, invoice):
    one, other = twins(*pair)
    api.fail_next(before="drop")
    lost = call_id(pay(one, invoice))
    assert verdict(pay(other, invoice)) == "unknown" and len(api.writes) == 1
    pair[1].decide("resolve", lost, outcome="failed")
    assert [verdict(pay(agent, invoice)) for agent in (other, one)] == ["allowed", "replayed"]
    assert len(api.effects) == 1


def test_a_resend_by_the_other_version_has_the_same_key(pair, api):
    one, other = twins(*pair)
    api.fail_next(before="drop")
    assert verdict(one.post("/keyed", json={})) == "unknown"
    assert other.post("/keyed", json={}).status_code == 200
    first, second = (seen.header("Idempotency-Key") for seen in api.writes)
    assert first and first == second and len(api.effects) == 1


def test_beliefs_freezes_and_undos_are_shared(pair, api, invoice):
    one, other = twins(*pair)
    api.records["/docs/1"] = {"title": "first"}
    one.get("/docs/1")
    api.records["/docs/1"] = {"title": "edited"}
    assert verdict(other.patch("/docs/1", json={"title": "mine"})) == "stale"
    pay(one, invoice)
    for server in reversed(pair):
        assert server.admin.post(f"/v1/runs/{one.run}/rollback").json()["complete"]
    assert verdict(pay(one, next(INVOICES))) == "frozen"
    assert [seen.path for seen in api.effects] == ["/pay", f"/unpay/{invoice}"]


def test_calls_and_approvals_that_race_are_sent_once(fleet, api, threads):
    servers = fleet.old, fleet.new
    agents, invoices = twins(*servers), [next(INVOICES) for _ in range(30)]
    racing = [(agent, n, 50 if n % 3 else 10) for n in invoices for agent in agents * 2]
    replies = list(threads.map(lambda call: pay(*call), racing))
    held = {call_id(reply) for reply in replies if verdict(reply) == "held"}
    assert (len(held), len(api.effects)) == (20, 10)
    approvals = [(server, f"/v1/queue/{call}/approve") for call in held for server in servers]
    statuses = list(threads.map(lambda it: it[0].admin.post(it[1]).status_code, approvals))
    assert sorted(statuses) == [200] * 20 + [409] * 20
    assert len(api.effects) == len({seen.body for seen in api.effects}) == 30

    spends = [(agent, {"amount": 10, "n": n}) for n, agent in enumerate(agents * 10)]
    list(threads.map(lambda it: it[0].post("/spend", json=it[1]), spends))
    assert len(api.effects) == 30 + 10


def test_the_new_replica_takes_over_from_a_killed_old_one(fleet, api, invoice, threads):
    (at_old, at_new), gate = twins(fleet.old, fleet.new), api.gate_next()
    held = call_id(pay(at_old, "left behind", 50))
    cut_off = threads.submit(pay, at_old, invoice)
    gate.wait_until_reached()
    fleet.old.stop(signal.SIGKILL)
    gate.open()
    assert cut_off.exception()
    assert verdict(pay(at_new, invoice)) == "unknown" and len(api.effects) == 1
    assert fleet.new.decide("approve", held)["state"] == "applied" and len(api.effects) == 2
    assert '"ok":true' in fleet.new.admin.get("/v1/log/verify").text.replace(" ", "")

    fleet.old.start()  # the way back
    assert verdict(pay(at_old, "left behind", 50)) == "replayed" and len(api.effects) == 2


def test_a_checkout_without_the_released_commit_says_what_to_do(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)e4fc395.*git fetch --unshallow"):
        old_code.unpack(tmp_path / "code", tmp_path)
