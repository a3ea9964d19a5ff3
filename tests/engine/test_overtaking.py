"""A call that has waited is not sent after its own retry under a new token."""

import pytest

from checkvalve.authoring.testing.bench import Agent
from checkvalve.core.errors import StoreError
from checkvalve.engine.accounts import lookalikes
from tests.engine.test_accounts import bearer, jwt
from tests.support.in_process import LocalProxy
from tests.support.proxy import call_id, message, verdict
from tests.support.waiting import sleep

POLICY = """
holds: {wait: 0s}
resources:
  doc: {read: "GET /docs/{id}", watch: [title]}
actions:
  ask: {match: POST /ask, rules: [{hold: true}]}
  note: {match: "POST /docs/{id}/notes", state: {doc: doc(path.id)}}
"""
ON_RETRY = POLICY.replace("wait: 0s", "wait: 0s, release: retry")


def overtake(proxy, agent, old, new):
    """Gives the first call's id, once the second has taken effect and its reply was delivered."""
    first, second = (call_id(agent.post("/ask", headers=token)) for token in (old, new))
    proxy.decide("approve", second)
    assert agent.post("/ask", headers=new).json() == {"effect": 1}
    return first


@pytest.mark.real
def test_an_overtaken_call_needs_one_more_approval(api, agent, proxy):
    first = overtake(proxy, agent, bearer(), bearer())
    assert (proxy.decide("approve", first)["state"], len(api.effects)) == ("held", 1)
    assert (proxy.decide("approve", first)["state"], len(api.effects)) == ("applied", 2)


@pytest.mark.real
def test_another_accounts_call_overtakes_nothing(api, agent, proxy):
    first = overtake(proxy, agent, bearer(jwt("ann")), bearer(jwt("bob")))
    assert (proxy.decide("approve", first)["state"], len(api.effects)) == ("applied", 2)


def test_an_approval_that_waits_for_a_retry_is_overtaken_too(world, local_api):
    with LocalProxy(world, local_api, ON_RETRY) as proxy:
        agent, old = proxy.agent(run=None), bearer()
        proxy.decide("approve", first := overtake(proxy, agent, old, bearer()))
        assert "But for its credential" in message(agent.post("/ask", headers=old))
        assert len(local_api.effects) == 1
        proxy.decide("approve", first)
        assert agent.post("/ask", headers=old).json() == {"effect": 2}


@pytest.mark.parametrize("is_behind", [False, True])
def test_a_request_that_is_read_after_its_retry_is_held(world, local_api, local_proxy, is_behind):
    agent, local_api.records["/docs/1"] = local_proxy.agent(), {"title": "a"}
    late, gone = agent.build_request("POST", "/docs/1/notes", headers=bearer()), Agent()
    assert verdict(agent.post("/docs/1/notes", headers=bearer())) == "allowed"
    if is_behind:
        local_api.fail_next(before=500)
        unknown = call_id(agent.post("/docs/1/notes", json={"other": 1}))
    gone.hang_up()
    world.run(local_proxy._call(late, gone))
    if is_behind:
        local_proxy.decide("resolve", unknown, outcome="failed")
    sleep(10)
    assert (len(local_api.effects), len(local_proxy.queue(agent.run))) == (1, 1)


@pytest.mark.parametrize("policy", [POLICY, ON_RETRY], ids=["send", "retry"])
@pytest.mark.parametrize("error", [StoreError, ValueError])
def test_an_approval_outlives_a_failed_look(world, local_api, monkeypatch, policy, error):
    async def fail(*_):
        raise error("unreadable")

    with LocalProxy(world, local_api, policy) as proxy:
        agent = proxy.agent()
        held = call_id(agent.post("/ask"))
        with monkeypatch.context() as broken:
            broken.setattr(lookalikes, "doubts_after_waiting", fail)
            proxy.decide("approve", held)
            if policy is ON_RETRY:
                assert verdict(agent.post("/ask")) == "unavailable"
        proxy._logged.records.clear()  # the bug's traceback
        assert local_api.effects == []
        sleep(20)
        assert not proxy.engine.context.ledger.has_calls
        assert (agent.post("/ask").json(), len(local_api.effects)) == ({"effect": 1}, 1)


@pytest.mark.parametrize("hours", [1, 48, 24 * 100])
def test_a_retry_is_remembered_for_as_long_as_the_hold_lasts(world, local_api, hours):
    policy = POLICY.replace(
        "wait: 0s}", "wait: 0s, expires: 120d}\nreground: {after: 1, then: hold}"
    )
    local_api.records["/docs/1"] = local_api.records["/docs/2"] = {"title": "a"}
    with LocalProxy(world, local_api, policy) as proxy:
        agent, new = proxy.agent(), bearer()
        agent.post("/docs/2/notes")
        first = call_id(agent.post("/docs/1/notes"))
        agent.get("/docs/1", headers=new)
        assert verdict(agent.post("/docs/1/notes", headers=new)) == "allowed"
        sleep(1)
        proxy.store._offset += hours * 3600
        assert (proxy.decide("approve", first)["state"], len(local_api.effects)) == ("held", 2)


@pytest.mark.parametrize("dedupe", ["", "dedupe: {window: 1h, retry: 1m, then: hold}, "])
def test_an_overtaken_approval_is_not_used_under_the_retrys_token(world, local_api, dedupe):
    policy = POLICY.replace("POST /ask, ", f"POST /ask, {dedupe}")
    with LocalProxy(world, local_api, policy) as proxy:
        agent, new = proxy.agent(), bearer()
        first, second = (call_id(agent.post("/ask", headers=token)) for token in (bearer(), new))
        local_api.fail_next(before=401)
        assert proxy.decide("approve", first)["state"] == "approved"
        assert proxy.decide("approve", second)["state"] == "applied"
        assert agent.post("/ask", headers=new).json() == {"effect": 1}
        sleep(90)
        assert (verdict(agent.post("/ask", headers=new)), len(local_api.effects)) == ("held", 1)


@pytest.mark.parametrize("run", ["first", None])
def test_an_overtaken_approval_is_not_used_from_another_run(world, local_api, run):
    with LocalProxy(world, local_api, ON_RETRY) as proxy:
        old = bearer()
        proxy.decide("approve", overtake(proxy, proxy.agent(run=run), old, bearer()))
        reply = proxy.agent().post("/ask", headers=old)
        assert (verdict(reply), len(local_api.effects)) == ("held", 1)


def test_a_second_approval_outlives_its_credential(local_api, local_proxy):
    agent, new = local_proxy.agent(), bearer()
    local_proxy.decide("approve", first := overtake(local_proxy, agent, bearer(), new))
    local_api.fail_next(before=401)
    assert local_proxy.decide("approve", first)["state"] == "approved"
    sleep(90)
    assert agent.post("/ask", headers=new).json() == {"effect": 2}


@pytest.mark.parametrize("policy", [POLICY, ON_RETRY], ids=["send", "retry"])
@pytest.mark.parametrize("hours", [1, 48])
def test_a_late_request_is_held_however_long_it_was_behind(world, local_api, hours, policy):
    local_api.records["/docs/1"] = {"title": "a"}
    with LocalProxy(world, local_api, policy.replace("0s", "0s, expires: 7d")) as proxy:
        agent = proxy.agent()
        late, gone = agent.build_request("POST", "/docs/1/notes", headers=bearer()), Agent()
        assert verdict(agent.post("/docs/1/notes", headers=bearer())) == "allowed"
        local_api.fail_next(before=500)
        unknown = call_id(agent.post("/docs/1/notes", json={"other": 1}))
        gone.hang_up()
        world.run(proxy._call(late, gone))
        proxy.store._offset += hours * 3600
        proxy.decide("resolve", unknown, outcome="failed")
        sleep(10)
        agent.post("/docs/1/notes", headers={"Authorization": late.headers["Authorization"]})
        assert (len(local_api.effects), len(proxy.queue(agent.run))) == (1, 1)


@pytest.mark.parametrize("run", ["first", "second"])
def test_a_call_that_is_held_again_remembers_its_run(world, local_api, run):
    local_api.records["/docs/1"] = {"title": "a"}
    policy = ON_RETRY.replace("doc(path.id)}", "doc(path.id)}, rules: [{hold: true}]")
    with LocalProxy(world, local_api, policy) as proxy:
        agent, later, old, new = proxy.agent(run="first"), proxy.agent(run=run), bearer(), bearer()
        first, second = (call_id(agent.post("/docs/1/notes", headers=t)) for t in (old, new))
        proxy.decide("approve", second)
        assert agent.post("/docs/1/notes", headers=new).json() == {"effect": 1}
        proxy.decide("approve", unknown := call_id(agent.post("/docs/1/notes", json={"a": 1})))
        local_api.fail_next(before=500)
        agent.post("/docs/1/notes", json={"a": 1})
        proxy.decide("approve", first)
        assert verdict(later.post("/docs/1/notes", headers=old)) == "held"
        proxy.decide("resolve", unknown, outcome="failed")
        sleep(10)
        reply = later.post("/docs/1/notes", headers=old)
        assert (verdict(reply), len(local_api.effects)) == ("held", 1)
