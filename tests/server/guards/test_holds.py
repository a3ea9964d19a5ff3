"""What tests/engine/test_holds.py cannot show without a real server."""

import json
import signal
import time

import httpx
import pytest

from tests.engine import test_holds as in_process
from tests.support.proxy import Proxy, call_id, message, verdict
from tests.support.waiting import until

POLICY = in_process.POLICY
refund = in_process.refund
charge = in_process.charge


def test_a_record_edited_while_held_makes_the_approval_stale(api, agent, proxy, charge):
    held = call_id(refund(agent))
    charge["refunded"] = 5
    assert proxy.item(held)["resources"][0]["changes"] == ["refunded was 0 and is now 5"]
    result = proxy.cli("queue", "approve", held)
    assert (result.returncode, api.writes) == (1, [])
    assert "stale" in result.stdout and "refunded was 0 and is now 5" in result.stdout


def test_deny_then_approve_is_an_error(api, agent, proxy, charge):
    held = call_id(refund(agent))
    assert proxy.cli("queue", "deny", held, "--note", "Ask billing.").returncode == 0
    result = proxy.cli("queue", "approve", held)
    assert result.returncode == 1 and "denied" in result.stderr
    retry = refund(agent)
    assert (retry.status_code, verdict(retry), api.writes) == (403, "denied", [])
    assert "Ask billing." in message(retry)


def test_an_unmatched_write_is_held_by_default(api, agent, proxy):
    held = agent.delete("/anything")
    assert (verdict(held), api.writes) == ("held", [])
    api.fail_next(before=404)
    result = proxy.cli("queue", "approve", call_id(held))
    assert result.returncode == 1 and "answered 404" in result.stdout
    retries = [agent.delete("/anything") for _ in "ab"]  # it learns of that, and may then ask anew
    assert [(r.status_code, verdict(r)) for r in retries] == [(404, "replayed"), (428, "held")]


def test_show_has_what_a_reviewer_needs_and_no_secret(api, proxy, charge):
    agent = proxy.agent()
    agent.get("/charges/c")
    refund(agent, 3)
    body = {"charge": "c", "amount": 77, "iban": "DE00-1234"}
    held = call_id(agent.post("/refunds?token=t0ps3cret", json=body))
    charge["flagged"] = True
    sheet = proxy.cli("queue", "show", held).stdout
    for wanted in (
        *(f"POST {api.url}/refunds?token=***", "amount=77", "77 needs a person."),
        *("charge(c)  flagged=true  frozen=false  refunded=3", "The money is gone."),
        *("GET /charges/c", 'refund  charge="c"  amount=3  -> applied 200'),
    ):
        assert wanted in sheet, sheet
    outputs = [sheet, proxy.cli("queue", "show", held, "--json").stdout, json.dumps(proxy.queue())]
    for secret in (agent.key, "DE00-1234", "t0ps3cret"):
        assert not any(secret in output for output in outputs)


def test_an_agents_text_stays_text_in_the_terminal(api, proxy):
    hostile = "\x1b[2J\x9b31m[bold red]x[/] :smile: \u202eevil\nDecide  fake line"
    held = call_id(proxy.agent().post("/plain%1b[0m", json={hostile: hostile}))
    for args in (["list"], ["show", held], ["list", "--json"], ["deny", held]):
        out = proxy.cli("queue", *args).stdout
        assert held in out
        assert all(c.isprintable() or c == "\n" for c in out)
        assert not any(line.startswith("Decide  fake") for line in out.splitlines())
        if args[0] == "show":
            assert "[bold red]x[/] :smile:" in out


def test_the_admin_api_needs_its_token(proxy):
    for method, path in [("GET", "/v1/queue"), ("POST", "/v1/queue/x/approve"), ("GET", "/other")]:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            url = proxy.about["admin"] + path
            assert httpx.request(method, url, headers=headers, trust_env=False).status_code == 401
    for path in ("/healthz", "/readyz"):
        assert httpx.get(proxy.about["admin"] + path, trust_env=False).status_code == 200


def test_an_unknown_id_gets_one_clear_line(proxy):
    result = proxy.cli("queue", "show", "c_nope")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no call c_nope" in result.stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_hold_restart_approve_retry(api, charge, door, own_redis_url, tmp_path, how):
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}, redis=own_redis_url) as proxy:
        agent = proxy.agent(door)
        held = call_id(refund(agent))
        proxy.restart(how)
        assert [i["id"] for i in json.loads(proxy.cli("queue", "list", "--json").stdout)] == [held]
        assert proxy.cli("queue", "approve", held).returncode == 0
        retry = refund(agent)
        assert (verdict(retry), retry.json(), len(api.effects)) == ("replayed", api.refunds[0], 1)
        assert api.effects[0].header("Authorization") == f"Bearer {agent.key}"


def test_approval_is_under_the_policy_of_that_moment(api, charge, tmp_path):
    with Proxy(tmp_path, {"shop": (api.url, POLICY)}) as proxy:
        held = call_id(refund(proxy.agent()))
        proxy.write_policies({"shop": (api.url, "unmatched: {write: block}")})
        proxy.restart()
        assert (proxy.decide("approve", held)["verdict"], api.writes) == ("blocked", [])


def test_a_parked_connection_gets_the_decision(api, charge, door, own_redis_url, tmp_path, pool):
    policy = POLICY.replace("wait: 0s", "wait: 60s")
    with Proxy(tmp_path, {"shop": (api.url, policy)}, redis=own_redis_url) as proxy:
        agent = proxy.agent(door)

        def park(amount):
            waiting = pool.submit(refund, agent, amount)
            return waiting, until(proxy.queue)[0]["id"]

        waiting, held = park(10)
        proxy.decide("approve", held)
        assert (verdict(waiting.result()), waiting.result().json()) == ("allowed", api.refunds[0])
        waiting, held = park(11)
        proxy.decide("deny", held)
        assert verdict(waiting.result()) == "denied"
        waiting, held = park(12)
        charge["refunded"] = 99
        proxy.decide("approve", held)
        assert waiting.result().status_code == 412
        waiting, held = park(13)
        assert proxy.stop() == 0
        assert (verdict(waiting.result()), len(api.effects)) == ("held", 1)


def test_after_expiry_a_call_is_held_anew(api, charge, own_redis_url, tmp_path):
    policy = POLICY.replace("wait: 0s", "wait: 0s, expires: 2s")
    with Proxy(tmp_path, {"shop": (api.url, policy)}, redis=own_redis_url) as proxy:
        agent = proxy.agent()
        left, denied = call_id(refund(agent, 10)), call_id(refund(agent, 11))
        proxy.decide("deny", denied)
        until(lambda: not proxy.queue())
        time.sleep(0.3)
        assert proxy.admin.post(f"/v1/queue/{left}/approve").status_code == 409
        again = [refund(agent, 10), refund(agent, 11)]
        assert list(map(verdict, again)) == ["held", "held"]
        assert not {left, denied} & set(map(call_id, again)) and not api.writes


def test_under_release_retry_an_approval_is_one_pass(
    api, charge, door, own_redis_url, tmp_path, pool
):
    policy = POLICY.replace("wait: 0s", "wait: 2s, release: retry")
    with Proxy(tmp_path, {"shop": (api.url, policy)}, redis=own_redis_url) as proxy:
        agent = proxy.agent(door)
        held = call_id(refund(agent, headers={"Signature": "old"}))
        approval = proxy.cli("queue", "approve", held)
        assert (approval.returncode, "next makes the same call" in approval.stdout) == (0, True)
        proxy.restart()
        assert api.writes == []
        retries = list(pool.map(lambda _: refund(agent, headers={"Signature": "new"}), range(5)))
        assert sorted(map(verdict, retries)) == ["allowed"] + ["replayed"] * 4
        assert set(map(call_id, retries)) == {held}
        assert [seen.header("Signature") for seen in api.effects] == ["new"]

        proxy.decide("approve", call_id(refund(agent, 11)))
        charge["refunded"] = 99
        assert (verdict(refund(agent, 11)), len(api.effects)) == ("stale", 1)
