"""What tests/engine/test_state.py cannot show without a real server."""

import pytest
from aiohttp import web

from tests.engine import test_state as in_process
from tests.support.proxy import Proxy, call_id, verdict
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = in_process.POLICY
refund = in_process.refund
charge = in_process.charge


def test_a_named_caller_gets_its_own_verified_state(api, proxy, charge):
    charge["client_secret"] = "hidden-value"
    agent = proxy.agent()
    agent.get("/charges/c")
    write = refund(agent, 5)
    url = proxy.about["gateway"] + "/_checkvalve/state"
    # A busy machine makes the upstream look far, and the read after the write then trails.
    until(lambda: call_id(write) in agent.get(url).text)
    (entry,) = agent.get(url).json()["resources"]
    assert (entry["resource"], entry["params"], entry["call"]) == ("charge", ["c"], call_id(write))
    assert (entry["state"]["refunded"], entry["state"]["client_secret"]) == (5, "***")
    assert 0 <= entry["age"] < 60
    assert proxy.agent().get(url).json()["resources"] == []
    assert proxy.agent(name="other", run=agent.run).get(url).json()["resources"] == []
    assert proxy.agent(name="default", run=None).get(url).status_code == 400
    through_proxy = proxy.agent("proxy", run=agent.run).get(url)
    assert len(through_proxy.json()["resources"]) == 1


def test_state_of_another_api_is_read_with_that_apis_credentials(api, tmp_path):
    desk_policy = """
    credentials: {headers: {Authorization: "Bearer ${env.DESK_KEY}"}}
    resources: {ticket: {read: "GET /tickets/{id}", watch: [note]}}
    """
    shop_policy = """
    actions:
      grant:
        match: POST /grants
        state: {ticket: desk.ticket(args.ticket)}
        rules: [{require: state.ticket.approved}]
    """
    with Api() as desk:
        policies = {"shop": (api.url, shop_policy), "desk": (desk.url, desk_policy)}
        with Proxy(tmp_path, policies, DESK_KEY="desk-secret") as proxy:
            agent = proxy.agent()
            ticket = desk.records["/tickets/1"] = {"approved": False, "note": "a"}
            assert verdict(agent.post("/grants", json={"ticket": 1})) == "blocked"
            assert desk.requests[0].header("Authorization") == "Bearer desk-secret"
            assert agent.key not in str(desk.requests)
            proxy.agent(api="desk", run=agent.run).get("/tickets/1")
            ticket |= {"approved": True, "note": "b"}
            assert verdict(agent.post("/grants", json={"ticket": 1})) == "stale"
            ticket["note"] = "a"
            assert verdict(agent.post("/grants", json={"ticket": 1})) == "allowed"
            assert len(api.effects) == 1


@pytest.mark.parametrize(("reply", "second"), [("itself", "stale"), ("a receipt", "allowed")])
def test_an_edit_just_after_an_own_write_is_not_believed(api, tmp_path, reply, second):
    policy = """
    resources: {doc: {read: "GET /docs/{id}", watch: [lines, status]}}
    actions: {put: {match: "PUT /docs/{id}", state: {doc: doc(path.id)}}}
    """
    doc = {"id": 1, "lines": [], "status": "draft"}

    async def serve(request):
        if request.method == "GET":
            return web.json_response(doc)
        left = doc | await request.json()
        doc.update(left, lines=[*left["lines"], "theirs"] if reply == "itself" else left["lines"])
        return web.json_response(left if reply == "itself" else {"id": 1, "status": "ok"})

    api.handlers["/docs/1"] = serve
    with Proxy(tmp_path, {"shop": (api.url, policy)}) as proxy:
        agent = proxy.agent()
        agent.get("/docs/1")
        agent.put("/docs/1", json={"lines": ["a"]})
        assert verdict(agent.put("/docs/1", json={"lines": ["a", "b"]})) == second
