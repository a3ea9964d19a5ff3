import json

import pytest

from tests.commands.review.calls import bearer, held, refund
from tests.support.proxy import Proxy, verdict
from tests.support.redis_server import RedisServer


@pytest.fixture
def approve(proxy, token_of):
    """As a reviewer, with a new token each time."""

    def approve(call, who, **body):
        url = f"/v1/queue/{call}/approve"
        return proxy.admin.post(url, json=body, headers=bearer(token_of(who)))

    return approve


def events_of(proxy, agent):
    log = proxy.admin.get("/v1/log", params={"run": agent.run})
    return [json.loads(line) for line in log.text.splitlines()]


def test_two_people_must_approve_and_each_is_on_record(api, agent, proxy, approve, token_of):
    call = held(refund(agent, 5000))
    first = proxy.cli("queue", "approve", call, "--note", "Fine.", CHECKVALVE_TOKEN=token_of("bob"))
    assert (first.returncode, api.writes) == (0, [])
    assert "approved by bob. Not sent yet: it still needs 1 reviewer." in first.stdout
    assert held(refund(agent, 5000)) == call
    assert (approve(call, "alice").json()["state"], len(api.effects)) == ("applied", 1)
    decisions = [e for e in events_of(proxy, agent) if "reviewer" in e]
    assert [(e["kind"], e["reviewer"], e["note"], e["approvers"]) for e in decisions] == [
        ("partly_approved", "bob", "Fine.", ["bob"]),
        ("approved", "alice", "", ["bob", "alice"]),
    ]


def test_one_person_cannot_count_twice(api, agent, proxy, approve):
    call = held(refund(agent, 5000))
    as_admin = proxy.admin.post(f"/v1/queue/{call}/approve", json={"reviewer": "bob"})
    assert (as_admin.status_code, "their own token" in as_admin.text) == (409, True)
    approve(call, "alice")
    for again in (approve(call, "alice", reviewer="bob"), approve(call, "ALICE")):
        assert (again.status_code, "has approved already" in again.text) == (409, True)
    assert proxy.admin.post(f"/v1/queue/{call}/approve", json={"reviewer": "x"}).status_code == 409
    assert (proxy.item(call)["approvers"], api.writes) == (["alice"], [])


def test_approvals_at_once_count_each_person_once(api, agent, proxy, approve, pool):
    call = held(refund(agent, 5000))
    statuses = pool.map(lambda _: approve(call, "alice").status_code, range(6))
    assert (sorted(statuses), api.writes) == ([200] + [409] * 5, [])
    statuses = pool.map(lambda who: approve(call, who).status_code, "bcdefg")
    assert (sorted(statuses), len(api.effects)) == ([200] + [409] * 5, 1)


def test_each_rule_needs_its_own_reviewers(api, agent, proxy, approve):
    call = held(agent.post("/payouts", json={"abroad": True}))
    assert proxy.item(call)["needs"] == "2 of alice, bob, carol; and dana"
    assert approve(call, "mallory").status_code == 409
    assert approve(call, "alice").json()["needs"] == "bob or carol; and dana"
    assert approve(call, "bob").json()["needs"] == "dana"
    assert (approve(call, "carol").status_code, api.writes) == (409, [])
    assert (approve(call, "dana").json()["state"], len(api.effects)) == ("applied", 1)


def test_one_denial_outweighs_an_approval(api, agent, proxy, approve):
    call = held(refund(agent, 5000))
    approve(call, "alice")
    proxy.decide("deny", call)
    assert approve(call, "bob").status_code == 409
    assert (verdict(refund(agent, 5000)), api.writes) == ("denied", [])


def test_a_change_between_the_approvals_makes_it_stale(api, agent, approve, charge):
    call = held(refund(agent, 5000))
    approve(call, "alice")
    charge["refunded"] = 1
    assert (approve(call, "bob").json()["verdict"], api.writes) == ("stale", [])


def test_a_new_hold_starts_afresh(api, agent, approve, charge):
    call = held(refund(agent, 5000))
    approve(call, "alice")
    charge["disputed"] = True
    again = approve(call, "bob").json()
    assert (again["state"], again["approvers"], again["needs"]) == ("held", [], "2 reviewers")
    assert (approve(call, "bob").json()["state"], api.writes) == ("held", [])
    assert approve(call, "alice", revision=again["revision"]).json()["state"] == "applied"


def test_an_approval_covers_only_what_was_shown(api, agent, proxy, approve, charge):
    call = held(refund(agent, 100))
    shown = proxy.item(call)["revision"]
    charge["flagged"] = True
    assert approve(call, "bob").json()["held_again"]
    for late in (approve(call, "alice"), approve(call, "bob", revision=shown)):
        assert (late.status_code, "The charge is flagged." in late.text) == (409, True)
    assert api.writes == []
    revision = proxy.item(call)["revision"]
    assert proxy.cli("queue", "approve", call, "--revision", revision).returncode == 0
    assert len(api.effects) == 1


def test_under_release_retry_and_redis_the_last_approval_is_one_pass(api, tmp_path):
    policy = """
    holds: {wait: 0s, release: retry}
    actions: {wipe: {match: POST /wipe, rules: [{hold: true, approvals: 2}]}}
    """
    with (
        RedisServer(tmp_path / "redis") as redis,
        Proxy(tmp_path, {"shop": (api.url, policy)}, redis=redis.url) as proxy,
    ):
        agent = proxy.agent()
        call = held(agent.post("/wipe"))

        def approve(who):
            token = proxy.admin.post("/v1/tokens", json={"reviewer": who}).json()["token"]
            return proxy.admin.post(f"/v1/queue/{call}/approve", headers=bearer(token)).json()

        approve("alice")
        assert held(agent.post("/wipe")) == call
        assert (approve("bob")["state"], api.writes) == ("approved", [])
        assert [verdict(agent.post("/wipe")) for _ in "ab"] == ["allowed", "replayed"]
        assert len(api.effects) == 1


def test_the_sheet_says_what_would_change(agent, proxy):
    fields = {"plan": "free", "seats": 5, "iban": "DE22", "note": "new"}
    item = proxy.item(held(agent.patch("/customers/cus_1", json=fields)))
    assert item["resources"][0]["sets"] == [
        {"field": "plan", "from": "team", "to": "free"},
        {"field": "iban", "from": "***", "to": "***"},
        {"field": "note", "to": "new"},
    ]
    assert proxy.item(held(agent.delete("/customers/cus_1")))["resources"][0]["deletes"]

    refund(agent, 30)
    item = proxy.item(held(refund(agent, 200)))
    assert item["resources"][0]["sets"] == []  # the refund's `amount` is not the charge's
    assert [(s["used"], s["adds"], s["max"]) for s in item["limits"]] == [(30, 200, 50000)]

    agent.post("/cases/7/open")
    assert proxy.item(held(agent.post("/cases/7/close")))["steps"] == [
        {"workflow": "case", "key": "7", "from": "open", "to": "closed"}
    ]


def test_an_argument_cannot_hide_the_rest_of_a_tool_call(agent, proxy):
    params = {"name": "send", "arguments": {"params": "harmless", "to": "everyone"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    call = held(agent.post("/mcp", json=body))
    assert '"to": "everyone"' in proxy.cli("queue", "show", call).stdout


def test_gauges_follow_the_counters_and_show_no_redacted_key(agent, proxy):
    def counters(name):
        (limit,) = [x for x in proxy.admin.get("/v1/limits").json() if x["limit"] == f"shop.{name}"]
        return {counter["per"]: counter["used"] for counter in limit["counters"]}

    name = agent.headers["Checkvalve-Agent"]
    assert name not in counters("daily_refunds")
    for amount, total in ((40, 40), (2, 42)):
        refund(agent, amount)
        assert counters("daily_refunds")[name] == total
    before = counters("pings")[""]
    agent.post("/pings")
    assert counters("pings") == {"": before + 1}

    call = held(agent.post("/notes", json={"text": "hi", "iban": "DE44-5555"}))
    assert "DE44" not in json.dumps(proxy.item(call))
    proxy.decide("approve", call)
    assert counters("transfers")["***"] == 1


def test_a_summary_counts_shadowed_calls_and_no_undo(api, agent, proxy):
    agent.patch("/customers/cus_1", json={"seats": 6})
    for path in ("/trials", "/probes"):
        for n in (1, 2, 3):
            agent.post(path, json={"n": n})
    proxy.admin.post(f"/v1/runs/{agent.run}/rollback")
    summary = proxy.admin.get(f"/v1/runs/{agent.run}/summary").json()
    assert (len(api.effects), api.records["/customers/cus_1"]["seats"]) == (7, 5)
    assert [summary[name] for name in ("sent", "shadowed", "refused")] == [6, 3, 1]
