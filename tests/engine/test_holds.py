import pytest

from checkvalve.engine.state.ledger import Ledger
from tests.support.in_process import LocalProxy
from tests.support.proxy import call_id, message, verdict
from tests.support.waiting import sleep, until

POLICY = """
holds: {wait: 0s}
redact: [iban]
resources:
  charge: {read: "GET /charges/{id}", watch: [refunded]}
actions:
  refund:
    match: POST /refunds
    state: {charge: charge(args.charge)}
    rules:
      - {hold: args.amount >= 10, reason: "${args.amount} needs a person."}
      - {hold: state.charge.flagged, reason: The charge is flagged.}
      - {block: state.charge.frozen, reason: The charge is frozen.}
    irreversible: The money is gone.
  export:
    match: GET /export
    rules: [{hold: true, reason: Exports are reviewed.}]
  plain:
    match: POST /plain
    rules: [{hold: true}]
"""


@pytest.fixture
def charge(api):
    api.records["/charges/c"] = {"refunded": 0, "flagged": False, "frozen": False}
    return api.records["/charges/c"]


def refund(agent, amount=10, **options):
    return agent.post("/refunds", json={"charge": "c", "amount": amount}, **options)


@pytest.mark.real
def test_retries_of_a_held_call_make_one_item_and_one_effect(api, agent, proxy, charge):
    replies = [refund(agent, headers={"Idempotency-Key": f"k{n}"}) for n in range(4)]
    assert {(r.status_code, verdict(r), call_id(r)) for r in replies} == {
        (428, "held", call_id(replies[0]))
    }
    assert "10 needs a person" in message(replies[0])
    assert "approve" not in message(replies[0])
    (item,) = proxy.queue(agent.run)
    assert (item["kind"], item["action"], item["agent"]) == ("hold", "refund", "agent")
    assert (item["args"], api.writes) == ({"charge": "c", "amount": 10}, [])

    assert proxy.decide("approve", item["id"])["state"] == "applied"
    assert (verdict(refund(agent)), len(api.effects), proxy.queue(agent.run)) == ("replayed", 1, [])
    assert api.effects[0].header("Idempotency-Key") == "k0"


def test_an_approval_covers_only_the_exact_call_once(api, agent, proxy, charge):
    proxy.decide("approve", call_id(refund(agent, 10)))
    assert verdict(refund(agent, 10)) == "replayed"
    assert verdict(refund(agent, 1000)) == "held"
    assert verdict(refund(agent, 1)) == "allowed"
    assert verdict(refund(agent, 10)) == "held"
    assert [r["amount"] for r in api.refunds] == [10, 1]


def test_a_new_finding_holds_it_again_and_a_block_refuses_it(api, agent, proxy, charge):
    held = call_id(refund(agent))
    charge["flagged"] = True
    again = proxy.decide("approve", held)
    assert (again["state"], again["reason"]) == ("held", "The charge is flagged.")
    charge["frozen"] = True
    assert (proxy.decide("approve", held)["verdict"], api.writes) == ("blocked", [])


@pytest.mark.real
def test_ten_approvals_at_once_send_once(api, agent, proxy, charge, pool):
    url = f"/v1/queue/{call_id(refund(agent))}/approve"
    statuses = sorted(r.status_code for r in pool.map(proxy.admin.post, [url] * 10))
    assert (statuses, len(api.effects)) == ([200] + [409] * 9, 1)


def test_a_held_call_keeps_no_lock(api, agent, charge):
    assert [verdict(refund(agent, amount)) for amount in (10, 1)] == ["held", "allowed"]


def test_an_outage_leaves_it_approved_and_it_is_sent_later(api, agent, proxy, charge):
    held = call_id(refund(agent))
    api.fail_next(method="GET", before=500)
    assert (proxy.decide("approve", held)["state"], api.writes) == ("approved", [])
    until(lambda: proxy.item(held)["state"] == "applied")
    assert len(api.effects) == 1


@pytest.mark.real
def test_no_connection_after_approval_does_not_use_the_approval_up(api, proxy):
    held = call_id(proxy.agent().post("/plain", json={}))
    api.go_down()
    try:
        assert proxy.decide("approve", held)["state"] == "approved"
    finally:
        api.listen()
    until(lambda: proxy.item(held)["state"] == "applied")
    assert len(api.effects) == 1


def test_an_approved_write_lifts_the_duplicate_of_one_made_meanwhile(api, agent, proxy, charge):
    held = call_id(agent.post("/plain", json={}))
    refund(agent, 1)
    proxy.decide("approve", held)
    assert verdict(refund(agent, 1)) == "allowed"


def test_a_read_can_be_held_and_its_approval_is_for_one_reply(api, agent, proxy):
    api.records["/export"] = {"rows": 3}
    held = agent.get("/export")
    assert (verdict(held), api.requests) == ("held", [])
    proxy.decide("approve", call_id(held))
    assert agent.get("/export").json() == {"rows": 3}
    assert (verdict(agent.get("/export")), len(api.requests)) == ("held", 1)


REPORTED = """
holds: {wait: 0s, release: retry}
actions:
  mail:
    match: POST /mail
    rules: [{hold: "true"}]
    irreversible: It has been read.
  tag:
    match: POST /tags
    rules: [{hold: "true"}]
    undo: {when: "!has(args.locked)", send: DELETE /tags}
    irreversible: A locked tag stays.
"""


@pytest.fixture
def reported(world, local_api):
    with LocalProxy(world, local_api, REPORTED) as proxy:
        yield proxy


def test_a_call_that_may_have_an_undo_is_not_said_to_have_none(reported):
    held = [call_id(reported.agent().post(path, json={})) for path in ("/mail", "/tags")]
    assert [reported.item(call)["irreversible"] for call in held] == [
        "It has been read.",
        "Only in some cases. A locked tag stays.",
    ]


def test_an_approval_reports_the_outcome_though_its_wait_ends_early(
    world, reported, local_api, monkeypatch
):
    agent, next_version = reported.agent(), Ledger.next_version
    call = call_id(agent.post("/mail", json={}))

    def retry():
        sleep(0.2)
        return verdict(agent.post("/mail", json={}))

    monkeypatch.setattr(
        Ledger,
        "next_version",
        lambda self, record, wait: next_version(self, record, min(wait, 0.05)),
    )
    retried = world.submit(retry)
    assert reported.decide("approve", call)["state"] == "applied"
    assert (retried.result(), len(local_api.effects)) == ("allowed", 1)
